"""Tests of `sigmoid_contrastive_loss`. Each runs on the small-batch and the chunked path, unless it selects one.

The chunked path precomputes its gradients in forward, except in float16 and for `reduction="none"`.
"""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import bfloat16, float16, float32

from fusedloss import reference, sigmoid_contrastive_loss
from fusedloss.kernels.chunked_linear.plan import ChunkPlan
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from fusedloss.kernels.sigmoid_contrastive import launchers
from tests.support.accuracy import (
    assert_accurate,
    assert_all_zero,
    assert_close,
    cast_arguments,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.contrastive import make_queries_and_keys, make_uninitialized_leaf
from tests.support.inputs import (
    apply_layout,
    make_leaf,
    parametrize_dtype,
    parametrize_invalid_arguments,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.paths import parametrize_head_path, parametrize_small_and_head_paths
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = parametrize_small_and_head_paths
SEPARATED_PAIRS = {"key_weight": 5.0, "dim": 128, "scale": 60.0, "bias": -40.0}  # options of `make_inputs`


def make_inputs(*shape, scale=10.0, bias=-10.0, **options):
    """Return keyword arguments: the rows of `make_queries_and_keys`, and a learned scale and bias."""
    queries, keys = make_queries_and_keys(*shape, **options)
    return {"queries": queries, "keys": keys, "logit_scale": make_leaf(scale), "logit_bias": make_leaf(bias)}


def assert_accurate_sigmoid(tensors, **options):
    """Also check the extra keys' gradient separately, because the positive keys dominate the keys' gradient."""
    extra_keys = {"keys": slice(len(tensors["queries"]), None)} if tensors["keys"].requires_grad else None
    return assert_accurate(sigmoid_contrastive_loss, gradient_subsets=extra_keys, **tensors, **options)


def test_matches_closed_form_value():
    loss = sigmoid_contrastive_loss(3 * torch.eye(2, 3), torch.eye(3), logit_scale=4.0, logit_bias=-1.0)
    assert_close(loss, math.log1p(math.exp(-3)) + 2 * math.log1p(math.exp(-1)))


@pytest.mark.parametrize(
    ("query_count", "dtype", "reduction", "normalize"),
    [(200, float32, "mean", True), (40, bfloat16, "sum", False), (40, float16, "none", True)],
    ids=str,
)
@parametrize_head_path
def test_all_strips_of_masked_and_unmasked_tiles(query_count, dtype, reduction, normalize):
    """With 530 keys, there are tiles with targets, tiles with padding, and tiles with neither."""
    tensors = make_inputs(query_count, extra_key_count=530 - query_count, dtype=dtype, scale=10.0 if normalize else 0.5)
    assert_accurate_sigmoid(tensors, reduction=reduction, normalize=normalize, grad_output=64.0)


@parametrize_tiny_tiles
@parametrize_dtype
def test_multiple_chunks_and_slices(tiles, dtype, monkeypatch):
    monkeypatch.setattr(
        launchers,
        "plan_full_vocabulary",
        lambda *_: ChunkPlan(chunk_size=16, slice_size=16, has_float32_weight_sum=False),
    )
    assert_accurate_sigmoid(make_inputs(19, 9, 2, dtype=dtype, bias=-3.0), grad_output=3.0)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_scale_and_bias_gradients_have_float32_accuracy_with_16_bit_rows(dtype):
    tensors = make_inputs(60, dtype=dtype, bias=-5.0)
    actual, expected = (
        evaluate_loss(sigmoid_contrastive_loss, **tensors),
        evaluate_loss(reference.sigmoid_contrastive_loss, **cast_arguments(tensors, torch.float64)),
    )
    for name in ("logit_scale", "logit_bias"):
        assert_close(actual.gradients[name], expected.gradients[name], name=name)


@pytest.mark.parametrize(
    ("dtype", "input_options"),
    [
        pytest.param(float32, SEPARATED_PAIRS, id="float32, all pairs correct"),
        pytest.param(float16, SEPARATED_PAIRS, id="float16, all pairs correct"),
        pytest.param(bfloat16, {"key_weight": -5.0, "scale": 117.0, "bias": -13.0}, id="positives misclassified"),
        pytest.param(float16, {"scale": 0.0}, id="zero scale"),
        pytest.param(float16, {"scale": -3.0, "bias": 200.0}, id="negative scale and large bias"),
    ],
)
def test_accuracy_with_extreme_logits(dtype, input_options):
    """A scale of 60 amplifies a similarity's float32 rounding error to about the tolerance, in eager PyTorch too."""
    assert_accurate_sigmoid(make_inputs(dtype=dtype, **input_options), allow_float32_error=input_options["scale"] == 60)


@pytest.mark.parametrize(
    "input_options",
    [{"bias": -17.0}, SEPARATED_PAIRS | {"scale": 50.0, "bias": -30.0}],
    ids=["low bias", "all pairs correct"],
)
def test_float16_with_underflowing_sigmoids_and_overflowing_grad_output(input_options):
    assert_accurate_sigmoid(make_inputs(**input_options), autocast=float16, grad_output=1e9)


def test_float16_gradient_of_query_with_much_smaller_grad_output_does_not_underflow():
    weights = torch.tensor([1.0] + 12 * [1e12])
    options = {"reduction": "none", "autocast": float16, "objective": lambda terms: (terms * weights).sum()}
    assert_accurate(sigmoid_contrastive_loss, gradient_subsets={"queries": 0}, **make_inputs(), **options)


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_zero_rows_and_no_queries(dtype):
    tensors = make_inputs(dtype=dtype, bias=-2.0)
    tensors["queries"].detach()[1] = tensors["keys"].detach()[2] = 0
    assert_accurate_sigmoid(tensors)
    for extra_key_count in (0, 3):
        assert_all_zero(
            evaluate_loss(sigmoid_contrastive_loss, **make_inputs(0, extra_key_count=extra_key_count, dtype=dtype))
        )


@pytest.mark.parametrize(
    ("path", "dtype"), [("small", float16), ("head", bfloat16), ("head", float16)], indirect=["path"], ids=str
)
def test_same_tensor_as_queries_and_keys_compiles_without_graph_break(dtype):
    def make_self_loss(loss):
        return lambda rows: loss(rows, rows, logit_bias=-4.0, normalize=False, logit_scale=0.2, reduction="none")

    compiled = compile_fullgraph(make_self_loss(sigmoid_contrastive_loss))
    assert_accurate(
        compiled,
        reference_fn=make_self_loss(reference.sigmoid_contrastive_loss),
        rows=make_leaf(torch.randn(5, 19), dtype),
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "reduction", "frozen_names"),
    [
        ((1, 2, 1), float32, "transposed", "sum", ["logit_scale"]),
        ((13, 140, 8), bfloat16, "sliced", "mean", ["queries", "logit_bias"]),
        ((70, 19, 5), float32, "cropped", "none", ["keys", "logit_scale", "logit_bias"]),
        ((16, 32, 60), float16, "odd offset", "sum", ["queries", "keys"]),
    ],
    ids=str,
)
def test_accuracy_with_strides_and_frozen_inputs(shape, dtype, layout, reduction, frozen_names):
    tensors = {name: apply_layout(tensor, layout) for name, tensor in make_inputs(*shape, dtype=dtype).items()}
    assert_accurate_sigmoid(tensors | {name: tensors[name].detach() for name in frozen_names}, reduction=reduction)


@parametrize_invalid_arguments(
    {
        "keys: fewer than the queries": lambda: {"keys": torch.zeros(12, 19)},
        "keys: dim mismatch": lambda: {"keys": torch.zeros(13, 18)},
        "keys: dtype mismatch": lambda: {"keys": torch.zeros(13, 19).half()},
        "logit_scale: infinite": lambda: {"logit_scale": math.inf},
        "logit_scale: not a scalar": lambda: {"logit_scale": torch.ones(2)},
        "logit_bias: None": lambda: {"logit_bias": None},
        "reduction: unknown": lambda: {"reduction": "max"},
    }
)
@parametrize_head_path
def test_error_names_invalid_argument(name, change):
    with raises_argument_error(name):
        sigmoid_contrastive_loss(**make_inputs() | change())


@contextlib.contextmanager
def intercept_sm_90_launches(record=lambda *_: None):
    """Plan launches as for an H100, and pass them to `record` instead of running them."""
    with torch.device("cpu"), override_hardware(TARGETS["sm_90"]), intercept_launches(record):
        yield


def make_uninitialized_rows(row_count, dtype=bfloat16):
    return make_uninitialized_leaf(row_count, 768, dtype=dtype)


def count_launches_and_matmuls(query_count, key_count, dtype, **options):
    """Return the launch count of forward and backward, and the number of matmuls over all pairs."""
    launches = []
    with ShapeOnlyMode(), intercept_sm_90_launches(lambda kernel, grid, args, _: launches.append((kernel, args))):
        queries, keys = make_uninitialized_rows(query_count, dtype), make_uninitialized_rows(key_count, dtype)
        evaluate_loss(sigmoid_contrastive_loss, queries, keys, **options)
    pair_count = 0
    for kernel, args in launches:
        arguments = dict(zip(kernel.arg_names, args, strict=True))
        if kernel.__name__ == "sigmoid_contrastive_classify_kernel":
            chunk, class_count = arguments["logits"].chunk, arguments["logits"].class_count
        # A gradient's matmul may be launched in several modes, of which only one runs.
        elif kernel.__name__.endswith("_gradient_kernel") and arguments.get("mode", "write") == "write":
            chunk, class_count = args[3:5]  # both gradient kernels take these after their three matrices
        else:
            continue
        pair_count += min(chunk.size, query_count - chunk.start) * class_count
    return len(launches), pair_count / (query_count * key_count)


@pytest.mark.parametrize(
    ("query_count", "key_count", "dtype", "reduction", "matmul_count"),
    [
        (32_768, 32_768, bfloat16, "mean", 3),
        (4096, 1_000_000, bfloat16, "sum", 3),
        (32_768, 32_768, bfloat16, "none", 4),
        (32_768, 32_768, float16, "mean", 4),
    ],
    ids=str,
)
@parametrize_head_path
def test_matmul_count_at_production_sizes(query_count, key_count, dtype, reduction, matmul_count):
    assert count_launches_and_matmuls(query_count, key_count, dtype, reduction=reduction)[1] == matmul_count


@parametrize_head_path
def test_single_chunk_takes_at_most_12_launches():
    assert count_launches_and_matmuls(256, 256, bfloat16)[0] <= 12


@parametrize_head_path
def test_scratch_memory_at_batch_size_32768(monkeypatch):
    monkeypatch.undo()  # filling new buffers with NaN would write gigabytes
    with intercept_sm_90_launches():
        tensors = make_inputs() | {"queries": make_uninitialized_rows(32_768), "keys": make_uninitialized_rows(32_768)}
        assert 96 * MIB < measure_scratch_bytes(sigmoid_contrastive_loss, **tensors) <= 768 * MIB


QUERY_COUNTS, KEY_COUNTS = [9, 0, 5], [11, 3, 5]  # by rank


def evaluate_loss_on_rank(tensors):
    rank = dist.get_rank()
    local_rows = {
        name: make_leaf(tensors[name].split(sizes)[rank])
        for name, sizes in [("queries", QUERY_COUNTS), ("keys", KEY_COUNTS)]
    }
    return evaluate_loss(sigmoid_contrastive_loss, **tensors | local_rows, group=dist.group.WORLD)


@USES_RANK_POOL
@parametrize_head_path
def test_mean_over_uneven_ranks_matches_global_batch():
    def compute_global_loss(queries, keys, **options):
        return reference.sigmoid_contrastive_loss(
            queries, torch.cat([keys[:9], keys[14:], keys[9:14]]), **options
        )  # the positive keys first

    with torch.device("cpu"):
        tensors = make_inputs(sum(QUERY_COUNTS), extra_key_count=sum(KEY_COUNTS) - sum(QUERY_COUNTS), bias=-4.0)
        results = [result.get_named_tensors() for result in run_on_ranks(3, evaluate_loss_on_rank, tensors)]
        expected = evaluate_loss(compute_global_loss, **cast_arguments(tensors, torch.float64))
    for name, expected_value in expected.get_named_tensors().items():
        rank_values = [result[name] for result in results]
        assert_close(
            (torch.cat(rank_values) if expected_value.dim() else sum(rank_values)) / 3, expected_value, name=name
        )
