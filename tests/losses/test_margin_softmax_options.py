"""Tests of the margin softmax's `ignore_index`, `label_smoothing` and `return_stats`, on both of its paths."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import bfloat16, float16, float32

from fusedloss import margin_softmax_loss, reference
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    assert_identical,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.inputs import make_leaf, parametrize_tiny_tiles
from tests.support.paths import parametrize_head_path, parametrize_small_and_head_paths
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = parametrize_small_and_head_paths
ALL_OPTIONS = {"label_smoothing": 0.1, "return_stats": True}


def make_inputs(row_count=12, dtype=float32, ignore_index=-100):
    """Return a batch in which every third row is ignored, and the margin changes the prediction of many others."""
    centers, labels = torch.randn(37, 19), torch.randint(1, 37, (row_count,))
    embeddings = 0.7 * centers[labels] + torch.randn(row_count, 19)
    labels[1::3] = ignore_index
    return make_leaf(embeddings, dtype), make_leaf(centers * (0.1 + 30 * torch.rand(37, 1)), dtype), labels


def test_matches_torch_cross_entropy():
    def compute_expected(embeddings, centers, labels, ignore_index, label_smoothing, **_):
        cosines, is_valid = F.normalize(embeddings) @ F.normalize(centers).T, labels != ignore_index
        logits = 64 * (cosines - 0.35 * F.one_hot(labels, len(centers)).double())
        loss = F.cross_entropy(logits, labels, ignore_index=ignore_index, label_smoothing=label_smoothing)
        logits, cosines, labels = logits.detach()[is_valid], cosines[is_valid], labels[is_valid]
        accuracy = (cosines.argmax(1) == labels).double().mean()
        assert accuracy > (logits.argmax(1) == labels).double().mean()
        entropy = torch.special.entr(logits.softmax(1)).sum(1).mean()
        return loss, (is_valid.sum(), F.cross_entropy(logits, labels), 0 * accuracy, accuracy, entropy)

    options = ALL_OPTIONS | {"ignore_index": 0, "arc_margin": 0, "cos_margin": 0.35}
    assert_accurate(margin_softmax_loss, *make_inputs(ignore_index=0), reference_fn=compute_expected, **options)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (float32, ALL_OPTIONS | {"reduction": "none"}),
        (float32, {"return_stats": True, "cos_margin": 0.5}),  # the head's matmul applies so large a margin itself
        (float32, {"return_stats": True, "arc_margin": 2.0, "cos_margin": -1.3, "reduction": "none"}),
        (bfloat16, {"label_smoothing": 0.5}),
        (float16, ALL_OPTIONS | {"reduction": "sum"}),
    ],
    ids=["unreduced", "large margin", "margin of either sign", "bfloat16", "float16"],
)
def test_accuracy_with_ignored_rows(dtype, options):
    assert_accurate(margin_softmax_loss, *make_inputs(dtype=dtype), grad_output=3.0, **options)


@parametrize_tiny_tiles
def test_accuracy_across_chunks(tiles):
    assert_accurate(margin_softmax_loss, *make_inputs(54), cos_margin=0.3, **ALL_OPTIONS)


@pytest.mark.parametrize("cos_margin", [0.0, 0.5])
def test_tied_cosines_predict_first_class(cos_margin):
    centers, options = torch.eye(2, 4).repeat(2, 1), {"cos_margin": cos_margin, "return_stats": True}
    _, stats = margin_softmax_loss(centers[[0, 1, 1, 2]], centers, torch.tensor([0, 1, 1, 2]), **options)
    assert stats.accuracy == 0.75


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_nan_in_ignored_row_changes_nothing(dtype):
    embeddings, centers, labels = make_inputs(dtype=dtype)
    expected = evaluate_loss(margin_softmax_loss, embeddings, centers, labels, **ALL_OPTIONS)
    embeddings.detach()[labels == -100] = torch.nan
    assert_identical(evaluate_loss(margin_softmax_loss, embeddings, centers, labels, **ALL_OPTIONS), expected)


def test_all_rows_ignored_gives_zero():
    embeddings, centers, labels = make_inputs()
    assert_all_zero(evaluate_loss(margin_softmax_loss, embeddings, centers, labels.fill_(-100), **ALL_OPTIONS))


@parametrize_head_path
def test_compiled_matches_eager():
    batch = make_inputs()
    compiled = evaluate_loss(compile_fullgraph(margin_softmax_loss), *batch, **ALL_OPTIONS)
    assert_agree(compiled, evaluate_loss(margin_softmax_loss, *batch, **ALL_OPTIONS))


def compare_with_unsharded_on_rank(embeddings, centers, labels):
    rank, options = dist.get_rank(), ALL_OPTIONS | {"ignore_index": 0, "cos_margin": 0.3}
    rows, classes = [slice(0, 5), slice(5, None)][rank], [slice(0, 13), slice(13, None)][rank]
    all_inputs = make_leaf(embeddings, torch.float64), make_leaf(centers, torch.float64)
    local_inputs = make_leaf(embeddings[rows]), make_leaf(centers[classes])
    expected_loss, expected_stats = reference.margin_softmax_loss(*all_inputs, labels, **options)
    loss, stats = margin_softmax_loss(*local_inputs, labels[rows], group=dist.group.WORLD, **options)
    (loss + expected_loss).backward()
    for actual, expected in zip((loss, *stats), (expected_loss, *expected_stats), strict=True):
        assert_close(actual, expected)
    assert_close(local_inputs[0].grad, 2 * all_inputs[0].grad[rows])  # DDP divides by the number of ranks
    assert_close(local_inputs[1].grad, all_inputs[1].grad[classes])


@USES_RANK_POOL
@parametrize_head_path
def test_group_matches_unsharded_result():
    with torch.device("cpu"):
        run_on_ranks(2, compare_with_unsharded_on_rank, *make_inputs(ignore_index=0))
