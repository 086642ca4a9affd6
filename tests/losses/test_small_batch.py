"""Tests specific to the small-batch path of InfoNCE, SigLIP's loss and the margin softmax.

Each loss's own test module also runs on this path.
"""

import functools
import math

import pytest
import torch

from fusedloss import info_nce_loss, margin_softmax_loss, reference, sigmoid_contrastive_loss
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.offline import compile_launches, record_launches
from tests.support.accuracy import assert_accurate, assert_close, cast_arguments, compile_fullgraph, evaluate_loss
from tests.support.contrastive import make_uninitialized_leaf
from tests.support.inputs import make_leaf, parametrize_dtype, parametrize_tiny_tiles
from tests.support.operators import OperatorRecorder


def make_labels(row_count):
    return torch.zeros(row_count, dtype=torch.int64)


LOSS_FACTORIES = {
    "InfoNCE": lambda row_count: info_nce_loss,
    "symmetric InfoNCE": lambda row_count: functools.partial(
        info_nce_loss,
        symmetric=True,
        temperature=make_uninitialized_leaf(),
        key_labels=torch.zeros(row_count),
        reduction="sum",
    ),
    "SigLIP": lambda row_count: functools.partial(
        sigmoid_contrastive_loss, logit_scale=make_uninitialized_leaf(1), normalize=False, reduction="none"
    ),
    "margin softmax": lambda row_count: functools.partial(margin_softmax_loss, labels=make_labels(row_count)),
}


@pytest.fixture
def _dry_run(monkeypatch):
    """Set up a test whose kernels are intercepted or only compiled."""
    monkeypatch.undo()  # filling new buffers with NaN would count as launches
    with torch.device("cpu"):
        yield


def list_launch_names(loss, queries, keys, autocast=None):
    """Return the names of the kernels and PyTorch operators that forward and backward would launch on an H100."""
    names, grad_output = [], torch.ones(len(queries))
    with (
        override_hardware(TARGETS["sm_90"]),
        intercept_launches(lambda kernel, *_: names.append(kernel.__name__)),
        OperatorRecorder(names),
    ):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            result = loss(queries, keys)
        result.backward(grad_output if result.dim() else grad_output[0])
    return names


@pytest.mark.usefixtures("_dry_run")
@pytest.mark.parametrize("name", LOSS_FACTORIES)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, None), (torch.bfloat16, None), (torch.float32, torch.float16)], ids=str
)
def test_forward_and_backward_take_four_launches(name, dtype, autocast):
    launch_names = list_launch_names(
        LOSS_FACTORIES[name](256),
        make_uninitialized_leaf(256, 512, dtype=dtype),
        make_uninitialized_leaf(256, 512, dtype=dtype),
        autocast,
    )
    assert len(launch_names) == 4, launch_names


@pytest.mark.usefixtures("_dry_run")
@pytest.mark.parametrize(
    ("query_count", "key_count", "dim", "is_small"),
    [(2048, 2048, 512, True), (8, 1024, 1024, True), (8, 2049, 8, False), (8, 1025, 1024, False), (8, 8, 4097, False)],
)
def test_size_threshold_selects_path(query_count, key_count, dim, is_small):
    launch_names = list_launch_names(
        info_nce_loss, make_uninitialized_leaf(query_count, dim), make_uninitialized_leaf(key_count, dim)
    )
    assert ("small_batch_similarities_kernel" in launch_names) == is_small


@pytest.mark.usefixtures("_dry_run")
@pytest.mark.parametrize(("name", "row_count", "dim"), [("InfoNCE", 256, 512), ("symmetric InfoNCE", 251, 301)])
def test_float32_kernels_do_not_spill_on_sm_90(name, row_count, dim):
    with compile_launches("sm_90") as launches:
        evaluate_loss(
            LOSS_FACTORIES[name](row_count),
            make_uninitialized_leaf(row_count, dim),
            make_uninitialized_leaf(row_count, dim),
        )
    assert launches and [launch.name for launch in launches if launch.spilled_bytes] == []


def test_new_sizes_and_temperatures_do_not_recompile():
    compiled = compile_fullgraph(
        lambda queries, keys, temperature: info_nce_loss(queries, keys, temperature=temperature)
    )
    for step, (row_count, temperature) in enumerate([(5, 0.1), (6, 0.2), (17, 0.3), (270, 0.4)]):
        batch = make_leaf(torch.randn(row_count, 8)), make_leaf(torch.randn(row_count + 2 + step, 8))
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            assert_accurate(compiled, *batch, temperature=temperature, reference_fn=reference.info_nce_loss)


@pytest.mark.usefixtures("_dry_run")
@pytest.mark.parametrize("loss", [info_nce_loss, sigmoid_contrastive_loss, margin_softmax_loss])
def test_torch_compile_needs_one_dynamic_graph_per_path(loss):
    compiled = compile_fullgraph(lambda *tensors: loss(*tensors))
    for step, row_count in enumerate([5, 2500, 6, 300, 2048, 2049, 3500, 17]):
        tensors = [make_uninitialized_leaf(row_count, 64), make_uninitialized_leaf(row_count, 64)]
        if loss is margin_softmax_loss:
            tensors.append(make_labels(row_count))
        stance = torch.compiler.set_stance("default" if step < 3 else "fail_on_recompile")
        with stance, record_launches("sm_90", lambda variant, grid: variant.source.name) as kernel_names:
            compiled(*tensors).backward()
        assert ("small_batch_gradients_kernel" in kernel_names) == (row_count <= 2048)


@parametrize_tiny_tiles
@pytest.mark.parametrize("frozen", ["queries", "keys"])
def test_accuracy_with_one_frozen_operand_under_autocast(tiles, frozen):
    batch = {"queries": make_leaf(torch.randn(18, 20)), "keys": make_leaf(torch.randn(35, 20))}
    options = {"temperature": make_leaf([0.1], torch.bfloat16), "symmetric": True, "reduction": "none"}
    assert_accurate(info_nce_loss, **batch | {frozen: batch[frozen].detach()}, **options, autocast=torch.bfloat16)


@parametrize_dtype
@pytest.mark.parametrize("loss", [info_nce_loss, sigmoid_contrastive_loss])
def test_accuracy_with_nearly_parallel_rows(loss, dtype):
    """Most of each gradient is parallel to its row, and is removed by the derivative of the normalization."""
    direction = torch.randn(64)
    assert_accurate(
        loss, *(make_leaf(direction + 0.05 * torch.randn(40, 64), dtype) for _ in range(2)), grad_output=100.0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["InfoNCE", "symmetric InfoNCE", "SigLIP", "margin softmax"])
def test_gradients_are_accurate_when_queries_and_keys_have_orthogonal_offsets(name, dtype):
    """The logits are nearly equal, so each row and column of their gradient sums to nearly zero."""
    loss, options = {
        "InfoNCE": (info_nce_loss, {}),
        "symmetric InfoNCE": (info_nce_loss, {"symmetric": True}),
        "SigLIP": (sigmoid_contrastive_loss, {"logit_bias": -math.log(47)}),
        "margin softmax": (margin_softmax_loss, {"labels": torch.arange(48), "scale": 16.0, "arc_margin": 0.0}),
    }[name]
    query_offset, key_offset = 100 * torch.eye(2).repeat(1, 16)
    queries, keys = (
        make_leaf(torch.randn(48, 32) + query_offset, dtype),
        make_leaf(torch.randn(48, 32) + key_offset, dtype),
    )
    assert_accurate(loss, queries, keys, grad_output=2.0**16, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_are_accurate_at_temperature_1e_minus_10(dtype):
    batch = {"queries": make_leaf(torch.randn(13, 19), dtype), "keys": make_leaf(torch.randn(21, 19), dtype)}
    batch["temperature"] = make_leaf(1e-10)
    actual = evaluate_loss(info_nce_loss, **batch, symmetric=True, grad_output=1e-10)
    expected = evaluate_loss(
        reference.info_nce_loss, **cast_arguments(batch, torch.float64), symmetric=True, grad_output=1e-10
    )
    for name, expected_value in expected.get_named_tensors().items():
        assert_close(actual.get_named_tensors()[name], expected_value, name=name)


@pytest.mark.parametrize("norm", [1e-25, 1e25, math.inf])
def test_norm_outside_the_float32_range_gives_nan(norm):
    queries, keys = torch.randn(5, 8), torch.randn(7, 8)
    keys[6] *= norm
    assert info_nce_loss(queries, keys).isnan() and reference.info_nce_loss(queries, keys).isnan()


@pytest.mark.usefixtures("_dry_run")
def test_large_symmetric_batch_has_no_gradient_copy_and_one_temperature_fill():
    rows = (make_uninitialized_leaf(2304, 512, dtype=torch.float32) for _ in range(2))
    launch_names = list_launch_names(lambda queries, keys: info_nce_loss(queries, keys, symmetric=True), *rows)
    assert "slice_backward.default" not in launch_names and launch_names.count("new_full.default") == 1
