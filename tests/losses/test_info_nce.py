"""Tests of `info_nce_loss`. Each runs on the small-batch kernels and on the head's, unless it selects one path.

On the head's path, a symmetric loss uses the column softmax. With `group`, or unreduced in float16, it makes two calls.
"""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import bfloat16, float16, float32

from fusedloss import info_nce_loss, nn, reference, sigmoid_contrastive_loss
from fusedloss.kernels.runtime.tools.offline import record_launches
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    cast_arguments,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.contrastive import make_queries_and_keys, make_uninitialized_leaf, parametrize_by_path
from tests.support.inputs import (
    apply_layout,
    make_gpu_param,
    make_leaf,
    parametrize_invalid_arguments,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.paths import parametrize_head_path, parametrize_small_and_head_paths
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = parametrize_small_and_head_paths
parametrize_symmetric = pytest.mark.parametrize("symmetric", [False, True], ids=["asymmetric", "symmetric"])


def assert_accurate_info_nce(queries, keys, **options):
    """Also check the extra keys' gradient separately, because the positive keys dominate the keys' gradient."""
    extra_keys = {"keys": slice(len(queries), None)}
    return assert_accurate(info_nce_loss, queries, keys, gradient_subsets=extra_keys, **options)


def test_matches_clip_loss_with_learned_log_scale():
    def compute_clip_loss(images, texts, log_scale):
        logits, target = log_scale.exp() * F.normalize(images) @ F.normalize(texts).T, torch.arange(len(images))
        return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2

    def compute_fused_loss(images, texts, log_scale):
        return info_nce_loss(images, texts, temperature=(-log_scale).exp(), symmetric=True)

    batch, log_scale = make_queries_and_keys(extra_key_count=0), make_leaf(math.log(1 / 0.07))
    assert_accurate(compute_fused_loss, *batch, log_scale, reference_fn=compute_clip_loss)


@pytest.mark.parametrize(
    ("path", "tiles", "dtype", "symmetric"),
    [
        ("small", "tiny", float32, True),
        ("small", "h100", float32, True),
        ("small", "h100", bfloat16, False),
        ("head", "tiny", float32, False),
        ("head", "tiny", bfloat16, True),
    ],
    indirect=["path", "tiles"],
    ids=str,
)
def test_accuracy_across_tile_boundaries(tiles, dtype, symmetric):
    batch = make_queries_and_keys(35, dtype=dtype)
    assert_accurate_info_nce(*batch, symmetric=symmetric, temperature=make_leaf(0.05))


@pytest.mark.parametrize(("autocast", "query_dtype"), [(bfloat16, bfloat16), (float16, float32)], ids=str)
def test_autocast_equals_explicit_cast(autocast, query_dtype):
    queries, keys = make_queries_and_keys()
    result = assert_accurate_info_nce(make_leaf(queries, query_dtype), keys, autocast=autocast)
    assert result.loss == info_nce_loss(make_leaf(queries, autocast), make_leaf(keys, autocast))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 7, 4), float32),
        ((3, 8, 700), float32),
        make_gpu_param((1001, 129, 0), float32),
        make_gpu_param((64, 128, 55_000), bfloat16),
        make_gpu_param((8192, 768, 0), bfloat16),
    ],
    ids=str,
)
def test_accuracy_at_extreme_shapes(shape, dtype):
    assert_accurate_info_nce(*make_queries_and_keys(*shape, dtype=dtype), symmetric=True, temperature=make_leaf(0.05))


@parametrize_by_path(
    "shape, query_layout, key_layout, normalize, symmetric, reduction",
    both=[
        ((5, 3, 0), "transposed", "sliced", False, False, "none"),
        ((20, 40, 20), "sliced", "odd offset", False, True, "mean"),
        ((13, 19, 8), "cropped", "transposed", True, False, "sum"),
    ],
    small_only=[((16, 32, 1), "odd offset", "cropped", False, True, "sum")],
)
def test_accuracy_with_strides_and_options(shape, query_layout, key_layout, normalize, symmetric, reduction):
    batch = map(apply_layout, make_queries_and_keys(*shape), (query_layout, key_layout))
    options = {"normalize": normalize, "symmetric": symmetric, "reduction": reduction}
    assert_accurate_info_nce(*batch, temperature=make_leaf(2.0), grad_output=3.0, **options)


@parametrize_by_path(
    "dtype, offset, symmetric", both=[(float32, 1000, False), (bfloat16, 100, True)], small_only=[(float32, 10, True)]
)
def test_unnormalized_rows_with_large_offset(dtype, offset, symmetric):
    batch = (make_leaf(torch.randn(row_count, 24) + offset, dtype) for row_count in (37, 50))
    assert_accurate_info_nce(*batch, normalize=False, symmetric=symmetric, allow_float32_error=True)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_offset_shared_by_all_keys_cancels_in_the_query_gradient(dtype):
    queries, keys = make_leaf(0.3 * torch.randn(32, 32), dtype), make_leaf(torch.randn(64, 32) + 100, dtype)
    assert_accurate_info_nce(queries, keys, normalize=False, temperature=1.0, grad_output=1024.0)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_clip_loss_on_unit_rows_that_share_a_direction(dtype):
    batch = (make_leaf(F.normalize(torch.randn(1, 64) + 0.1 * torch.randn(128, 64)), dtype) for _ in range(2))
    assert_accurate_info_nce(*batch, normalize=False, symmetric=True, temperature=0.07, grad_output=1024.0)


def test_direction_shared_by_normalized_keys_cancels_in_the_query_gradient():
    keys = (torch.randn(64, 32) + 100) * 2.0 ** torch.randint(-8, 8, (64, 1))
    assert_accurate_info_nce(make_leaf(torch.randn(32, 32), bfloat16), make_leaf(keys, bfloat16))


@parametrize_by_path(
    "loss, norm",
    both=[(info_nce_loss, 1e-25), (sigmoid_contrastive_loss, 1e25)],
    small_only=[(info_nce_loss, 1e25), (sigmoid_contrastive_loss, 1e-25)],
)
def test_norm_outside_the_float32_range_gives_nan_under_float16_autocast(loss, norm):
    queries, keys = (rows.detach() for rows in make_queries_and_keys())
    keys[-1] *= norm
    assert evaluate_loss(loss, queries, keys, autocast=float16).loss.isnan()


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_symmetric_loss_at_low_temperature(dtype):
    batch = (make_leaf(torch.randn(row_count, 24), dtype) for row_count in (37, 50))
    assert_accurate_info_nce(*batch, temperature=1e-3, symmetric=True, allow_float32_error=True)


@pytest.mark.parametrize("temperature", [1e-4, 1e-8])
def test_symmetric_bfloat16_loss_at_very_low_temperature(temperature):
    batch = make_queries_and_keys(dtype=bfloat16)
    assert_accurate(info_nce_loss, *batch, temperature=make_leaf(temperature), symmetric=True)


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@parametrize_head_path
def test_tensor_temperature_below_the_minimum_gives_nan(dtype):
    batch = make_queries_and_keys(dtype=dtype)
    result = evaluate_loss(info_nce_loss, *batch, temperature=make_leaf(1e-10), symmetric=True)
    assert all(value.isnan().all() for value in result.get_named_tensors().values())


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_unreduced_loss_accepts_grad_output_with_stride_0(dtype):
    assert_accurate_info_nce(*make_queries_and_keys(dtype=dtype), symmetric=True, reduction="none", objective=torch.sum)


@parametrize_by_path(
    "temperature, key_weight, dtype",
    both=[(0.01, 0.3, float32), (0.05, 3.0, bfloat16)],
    small_only=[(0.05, 3.0, float32)],
)
def test_accuracy_with_low_entropy_softmax(temperature, key_weight, dtype):
    batch = make_queries_and_keys(dtype=dtype, key_weight=key_weight)
    assert_accurate_info_nce(*batch, temperature=make_leaf(temperature), symmetric=True, allow_float32_error=True)


def test_single_pair_gives_zero():
    batch = make_queries_and_keys(1, extra_key_count=0)
    result = evaluate_loss(info_nce_loss, *batch, symmetric=True, temperature=make_leaf(0.05))
    for value in result.get_named_tensors().values():
        assert_close(value, torch.zeros_like(value))


@parametrize_head_path  # an empty batch never takes the small-batch path
def test_no_queries_and_no_keys_give_zero():
    batch = make_queries_and_keys(0, extra_key_count=0)
    assert_all_zero(evaluate_loss(info_nce_loss, *batch, symmetric=True, temperature=make_leaf(0.05)))


def test_identical_rows_give_log_of_row_count():
    rows = torch.randn(1, 19).expand(21, 19)
    assert_close(info_nce_loss(rows[:13], rows, symmetric=True), (math.log(21) + math.log(13)) / 2)


def test_same_tensor_as_queries_and_keys():
    def make_self_loss(loss):
        return lambda rows: loss(rows, rows, temperature=0.5)

    rows, _ = make_queries_and_keys()
    assert_accurate(make_self_loss(info_nce_loss), rows, reference_fn=make_self_loss(reference.info_nce_loss))


@pytest.mark.parametrize(("dtype", "query_scale", "key_scale"), [(float16, 70.0, 70.0), (float32, 1e6, 1e-9)], ids=str)
def test_normalize_accepts_large_and_small_norms(dtype, query_scale, key_scale):
    queries, keys = make_queries_and_keys()
    assert_accurate_info_nce(make_leaf(query_scale * queries, dtype), make_leaf(key_scale * keys, dtype))


@pytest.mark.parametrize(
    ("dtype", "factor", "symmetric"), [(float16, 1e-6, True), (float16, 1e4, False), (bfloat16, 1e-12, True)], ids=str
)
def test_outlier_norm_does_not_affect_gradients_of_other_rows(dtype, factor, symmetric):
    queries, keys = (rows.detach() for rows in make_queries_and_keys())
    queries[0] *= factor
    keys[1] *= factor
    batch = {"queries": make_leaf(queries, dtype), "keys": make_leaf(keys, dtype)}
    actual = evaluate_loss(info_nce_loss, **batch, symmetric=symmetric)
    expected = evaluate_loss(reference.info_nce_loss, **cast_arguments(batch, torch.float64), symmetric=symmetric)
    for name in batch:  # the gradients of the two scaled rows may overflow float16
        assert_close(actual.gradients[name][2:], expected.gradients[name][2:], name=name)


def test_float16_autocast_normalizes_rows_outside_the_float16_range():
    queries, keys = (
        make_leaf(rows.half() * 2.0 ** torch.randint(-30, 30, (len(rows), 1))) for rows in make_queries_and_keys()
    )
    batch = {"queries": queries, "keys": keys}
    actual = evaluate_loss(info_nce_loss, **batch, autocast=float16)
    expected = evaluate_loss(reference.info_nce_loss, **cast_arguments(batch, torch.float64))
    for name, rows in batch.items():
        norms = rows.detach().norm(dim=1, keepdim=True)
        assert_close(actual.gradients[name] * norms, expected.gradients[name] * norms, float16, name=name)


def test_outlier_grad_output_does_not_affect_float16_gradients_of_other_queries():
    options = {"reduction": "none", "objective": lambda losses: losses[1:].sum() + 1e12 * losses[0]}
    subsets = {"queries": slice(1, None)}
    assert_accurate(info_nce_loss, *make_queries_and_keys(), autocast=float16, gradient_subsets=subsets, **options)


@parametrize_by_path(
    "temperature, key_weight, symmetric, dtype",
    both=[(0.07, 0.45, False, float16), (0.01, 0.6, True, bfloat16)],
    small_only=[(0.01, 0.3, True, float16)],
)
def test_temperature_gradient_has_float32_accuracy_with_16_bit_rows(temperature, key_weight, symmetric, dtype):
    batch = make_queries_and_keys(64, 64, 0, dtype=dtype, key_weight=key_weight)
    options = {"temperature": make_leaf(temperature), "symmetric": symmetric}
    expected = evaluate_loss(reference.info_nce_loss, *(rows.double() for rows in batch), **options)
    with_frozen_rows = evaluate_loss(info_nce_loss, *(rows.detach() for rows in batch), **options)
    assert_close(with_frozen_rows.gradients["temperature"], expected.gradients["temperature"], allowance=1e-4)
    assert_accurate_info_nce(*batch, **options)


@pytest.mark.parametrize(
    ("path", "autocast", "has_labels"),
    [("small", float16, True), ("head", float16, False), ("head", bfloat16, True)],
    indirect=["path"],
    ids=str,
)
def test_compiled_call_with_learned_temperature_under_autocast_matches_eager(autocast, has_labels):
    def compute_halved_loss(**arguments):
        return info_nce_loss(**arguments).div_(2)

    queries, keys = make_queries_and_keys()
    arguments = {"queries": queries, "keys": keys, "temperature": make_leaf([0.07])}
    arguments["key_labels"] = torch.arange(21) % 4 if has_labels else None
    expected = evaluate_loss(compute_halved_loss, **arguments, autocast=autocast)
    assert_agree(evaluate_loss(compile_fullgraph(compute_halved_loss), **arguments, autocast=autocast), expected)


def test_float64_temperature_is_cast_to_float32():
    batch = [rows.detach() for rows in make_queries_and_keys()]
    actual, expected = (
        evaluate_loss(info_nce_loss, *batch, temperature=make_leaf(0.25, dtype)) for dtype in (torch.float64, float32)
    )
    assert actual.loss == expected.loss and actual.gradients["temperature"] == expected.gradients["temperature"]


def test_zero_row_normalizes_to_zero_and_has_zero_gradient():
    queries, keys = make_queries_and_keys()
    queries.detach()[2] = keys.detach()[5] = 0
    gradients = assert_accurate_info_nce(queries, keys, symmetric=True).gradients
    assert not gradients["queries"][2].any() and not gradients["keys"][5].any()


@pytest.mark.parametrize("row", [0, -1], ids=["positive key", "extra key"])
def test_nan_key_gives_nan_loss(row):
    queries, keys = make_queries_and_keys()
    keys.detach()[row, 18] = math.nan
    assert info_nce_loss(queries, keys).isnan()


def test_optimizer_updates_module_temperature():
    module, batch = nn.InfoNCELoss(temperature=torch.nn.Parameter(torch.tensor(0.05))), make_queries_and_keys()
    expected = evaluate_loss(reference.info_nce_loss, *(rows.double() for rows in batch), temperature=make_leaf(0.05))
    module(*batch).backward()
    torch.optim.SGD(module.parameters(), lr=1e-3).step()
    assert_close(module.temperature.detach(), 0.05 - 1e-3 * expected.gradients["temperature"])


KEY_INDICES_BY_RANK = [[0, 1, 2, 3, 13, 14, 15], [16], [*range(4, 13), *range(17, 21)]]  # keys 0 to 12 have queries


def evaluate_labeled_loss_on_rank(queries, keys, labels, symmetric):
    def compute_local_loss(queries, keys):
        indices = torch.tensor(KEY_INDICES_BY_RANK[dist.get_rank()])
        options = {"key_labels": labels[indices], "symmetric": symmetric, "group": dist.group.WORLD}
        return info_nce_loss(queries[indices[indices < len(queries)]], keys[indices], **options)

    return evaluate_loss(compute_local_loss, queries, keys)


class TestKeyLabels:
    def test_duplicates_are_excluded_from_negatives(self):
        rows, labels = torch.ones(5, 3), torch.tensor([7, 7, 8, 7, 9])  # all logits are equal
        row_losses, column_losses = torch.tensor([3.0, 3, 5]).log(), torch.tensor([2.0, 2, 3]).log()
        for loss in (info_nce_loss, reference.info_nce_loss):
            losses = loss(rows[:3], rows, key_labels=labels, temperature=1.0, symmetric=True, reduction="none")
            assert_close(losses, (row_losses + column_losses) / 2)

    @pytest.mark.parametrize(
        ("dtype", "reduction"), [(float32, "none"), (bfloat16, "none"), (float16, "mean")], ids=str
    )
    def test_symmetric_loss_with_extra_keys(self, dtype, reduction):
        options = {"key_labels": torch.arange(21) % 4, "temperature": make_leaf(0.05), "reduction": reduction}
        assert_accurate_info_nce(*make_queries_and_keys(dtype=dtype), symmetric=True, **options)

    @pytest.mark.parametrize("tiles", ["tiny", "h100"], indirect=True)
    def test_accuracy_across_tile_boundaries(self, tiles):
        batch, labels = make_queries_and_keys(20, extra_key_count=15, dtype=bfloat16), torch.arange(35) // 18
        assert_accurate_info_nce(*batch, key_labels=labels, symmetric=True)

    @pytest.mark.parametrize(
        "make_labels",
        [
            lambda index: (index % 3) << 40,
            lambda index: (index % 3 - 2).to(torch.int8)[:, None],
            lambda index: index % 2 == 0,
            lambda index: (index % 3 / 2).where(index % 5 > 0, math.nan),
        ],
        ids=["above 32 bits", "negative int8 column", "boolean", "floating with NaN"],
    )
    def test_label_dtypes(self, make_labels):
        """The label dtype affects only the mask, which the loss shows without a backward pass."""
        batch = (rows.detach() for rows in make_queries_and_keys())
        assert_accurate(info_nce_loss, *batch, key_labels=make_labels(torch.arange(21)), reduction="none")

    @pytest.mark.parametrize("dtype", [float32, float16], ids=str)
    def test_single_label_gives_zero(self, dtype):
        options = {"key_labels": torch.zeros(21), "temperature": make_leaf(0.05), "symmetric": True}
        assert_all_zero(evaluate_loss(info_nce_loss, *make_queries_and_keys(dtype=dtype), **options))

    @parametrize_symmetric
    @parametrize_head_path
    def test_labels_add_no_launches_and_at_most_1_mib(self, monkeypatch, symmetric):
        monkeypatch.undo()  # filling new buffers with NaN would write gigabytes

        def measure_launches_and_scratch(labels):
            with record_launches("sm_90", lambda variant, grid: (variant.source.name, grid)) as launches:
                return launches, measure_scratch_bytes(info_nce_loss, *batch, key_labels=labels, symmetric=symmetric)

        with torch.device("cpu"):
            batch = [make_uninitialized_leaf(32_768, 768, dtype=bfloat16) for _ in range(2)]
            launches, scratch_bytes = measure_launches_and_scratch(torch.arange(32_768))
            unlabeled_launches, unlabeled_scratch_bytes = measure_launches_and_scratch(None)
        assert launches == unlabeled_launches
        assert scratch_bytes <= unlabeled_scratch_bytes + MIB

    @USES_RANK_POOL
    @parametrize_symmetric
    @parametrize_head_path
    def test_labels_are_compared_across_ranks(self, symmetric):
        with torch.device("cpu"):
            batch, labels = make_queries_and_keys(), torch.arange(21) % 4
            results = run_on_ranks(len(KEY_INDICES_BY_RANK), evaluate_labeled_loss_on_rank, *batch, labels, symmetric)
            options = {"key_labels": labels, "symmetric": symmetric}
            expected = evaluate_loss(reference.info_nce_loss, *(rows.double() for rows in batch), **options)
        for name, expected_value in expected.get_named_tensors().items():
            rank_mean = sum(result.get_named_tensors()[name] for result in results) / len(results)
            assert_close(rank_mean, expected_value, name=name)


@pytest.mark.gpu
@parametrize_symmetric
@parametrize_head_path
def test_scratch_memory_is_under_half_of_the_logits_size(symmetric):
    batch = make_queries_and_keys(32_768, 768, 0, dtype=bfloat16)
    assert measure_scratch_bytes(info_nce_loss, *batch, symmetric=symmetric) < 1024 * MIB


@parametrize_invalid_arguments(
    {
        "queries: 1-D": lambda: {"queries": torch.randn(19)},
        "keys: fewer than the queries": lambda: {"keys": torch.randn(12, 19)},
        "keys: dim mismatch": lambda: {"keys": torch.randn(21, 18)},
        "keys: dtype mismatch": lambda: {"keys": torch.randn(21, 19).bfloat16()},
        "key_labels: length of the queries": lambda: {"key_labels": torch.arange(13)},
        "temperature: zero": lambda: {"temperature": 0.0},
        "temperature: negative": lambda: {"temperature": -0.1},
        "temperature: not a scalar": lambda: {"temperature": torch.ones(2)},
        "reduction: unknown": lambda: {"reduction": "average"},
    }
)
@parametrize_head_path
def test_error_names_invalid_argument(name, change):
    queries, keys = make_queries_and_keys()
    with raises_argument_error(name):
        info_nce_loss(**{"queries": queries, "keys": keys} | change())
