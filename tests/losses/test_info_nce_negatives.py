"""Tests of `false_negative_margin` and `hardness`, on the small-batch kernels and on the head's."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import bfloat16, float16, float32

from fusedloss import info_nce_loss, nn, reference
from fusedloss.kernels.runtime.tools.offline import record_launches
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.contrastive import make_queries_and_keys
from tests.support.inputs import apply_layout, make_leaf, parametrize_tiny_tiles
from tests.support.paths import parametrize_head_path, parametrize_small_and_head_paths
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = parametrize_small_and_head_paths
BOTH_OPTIONS = {"false_negative_margin": -0.1, "hardness": 3.0}


def test_matches_definition():
    def compute_expected_loss(queries, keys, temperature, false_negative_margin, hardness, symmetric):
        similarities, losses = F.normalize(queries) @ F.normalize(keys).T, []
        for matrix, strength in (similarities, hardness), (similarities[:, : len(queries)].T, 0):
            is_negative = ~torch.eye(*matrix.shape, dtype=torch.bool)
            logits = matrix / temperature + strength * matrix.detach() * is_negative
            is_excluded = is_negative & (matrix > matrix.diagonal()[:, None] - false_negative_margin)
            assert 0 < is_excluded.sum() < is_negative.sum()
            losses.append(F.cross_entropy(logits.masked_fill(is_excluded, -torch.inf), torch.arange(len(queries))))
        return sum(losses) / 2

    options = BOTH_OPTIONS | {"temperature": make_leaf(0.1), "symmetric": True}
    assert_accurate(info_nce_loss, *make_queries_and_keys(), reference_fn=compute_expected_loss, **options)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (float32, {"false_negative_margin": 0.1, "reduction": "none", "symmetric": True}),
        (float32, {"hardness": 200.0}),  # far enough above the target's logit for the head to retry
        (float32, {"normalize": False, "false_negative_margin": 1.0, "hardness": 0.5, "reduction": "sum"}),
        (bfloat16, BOTH_OPTIONS | {"key_labels": torch.arange(21) % 5}),
        (float16, BOTH_OPTIONS),
    ],
    ids=["margin", "large hardness", "dot products", "bfloat16 with labels", "float16"],
)
def test_accuracy_with_strided_rows(dtype, options):
    batch = map(apply_layout, make_queries_and_keys(dtype=dtype), ("transposed", "sliced"))
    assert_accurate(info_nce_loss, *batch, temperature=make_leaf(0.2), grad_output=3.0, **options)


@parametrize_tiny_tiles
def test_accuracy_across_tile_boundaries(tiles):
    assert_accurate(info_nce_loss, *make_queries_and_keys(35, 8), temperature=make_leaf(0.1), **BOTH_OPTIONS)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_remaining_negatives_gives_zero(reduction):
    options = {"false_negative_margin": 3.0, "hardness": 1.0, "temperature": make_leaf(0.05), "reduction": reduction}
    assert_all_zero(evaluate_loss(info_nce_loss, *make_queries_and_keys(), **options))


@pytest.mark.parametrize(("margin", "copy_count"), [(0.0, 2), (1e-4, 1)])
def test_copy_of_positive_key_is_excluded_only_by_positive_margin(margin, copy_count):
    keys = torch.randn(20, 64)
    queries = keys + 0.1 * torch.randn(20, 64)
    losses = info_nce_loss(queries, keys.repeat(2, 1), temperature=0.01, false_negative_margin=margin, reduction="none")
    assert_close(losses.exp(), [copy_count] * 20)


def test_nan_key_is_not_masked():
    queries, keys = make_queries_and_keys()
    keys.detach()[-1] = torch.nan
    assert info_nce_loss(queries, keys, **BOTH_OPTIONS).isnan()


def test_empty_batch_gives_zero():
    assert_all_zero(evaluate_loss(info_nce_loss, *make_queries_and_keys(0), symmetric=True, **BOTH_OPTIONS))


@parametrize_head_path
def test_options_add_only_the_thresholds_launch():
    def list_kernel_names(**options):
        with torch.device("cpu"), record_launches("sm_90", lambda variant, grid: variant.source.name) as names:
            evaluate_loss(info_nce_loss, *make_queries_and_keys(dtype=bfloat16), **options)
        return sorted(names)

    assert list_kernel_names(**BOTH_OPTIONS) == sorted([*list_kernel_names(), "info_nce_thresholds_kernel"])


@parametrize_head_path
def test_compiled_matches_eager():
    batch, options = make_queries_and_keys(), BOTH_OPTIONS | {"symmetric": True}
    compiled = evaluate_loss(compile_fullgraph(info_nce_loss), *batch, **options)
    assert_agree(compiled, evaluate_loss(info_nce_loss, *batch, **options))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("hardness", -1.0, ValueError),
        ("hardness", None, TypeError),
        ("false_negative_margin", torch.nan, ValueError),
        ("false_negative_margin", torch.tensor(0.1), TypeError),
    ],
    ids=str,
)
def test_invalid_option_raises(name, value, error):
    with pytest.raises(error, match=name):
        info_nce_loss(*make_queries_and_keys(), **{name: value})
    with pytest.raises(error, match=name):
        nn.InfoNCELoss(**{name: value})


def compare_with_global_batch_on_rank(queries, keys):
    """Compare the losses of ranks with 3 and 6 queries with the reference implementation on all rows."""
    rows, options = [slice(0, 3), slice(3, 9)][dist.get_rank()], BOTH_OPTIONS | {"symmetric": True}
    all_rows = make_leaf(queries, torch.float64), make_leaf(keys, torch.float64)
    local_rows = make_leaf(queries[rows]), make_leaf(keys[rows])
    expected_terms = reference.info_nce_loss(*all_rows, reduction="none", **options)
    loss = info_nce_loss(*local_rows, reduction="sum", group=dist.group.WORLD, **options)
    assert_close(loss, expected_terms[rows].sum())
    gradients = torch.autograd.grad(loss, local_rows), torch.autograd.grad(expected_terms.sum(), all_rows)
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected[rows])


@USES_RANK_POOL
@parametrize_head_path
def test_group_matches_global_batch():
    run_on_ranks(2, compare_with_global_batch_on_rank, *torch.randn(2, 9, 12))
