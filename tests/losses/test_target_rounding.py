"""Gradients of the embedding losses on 16-bit rows, where the queries share one direction and the keys another.

Each row and column of the gradient with respect to the logits then sums to nearly zero, so the shared directions
cancel, but they multiply any rounding error in those sums.
"""

import functools
import math

import pytest
import torch
import torch.distributed as dist

from fusedloss import info_nce_loss, margin_softmax_loss, reference, sigmoid_contrastive_loss
from tests.support.accuracy import assert_accurate, assert_close, cast_arguments, compile_fullgraph, evaluate_loss
from tests.support.inputs import make_leaf, parametrize_mean_and_none
from tests.support.paths import parametrize_head_path, parametrize_small_and_head_paths, shrink_tiles
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = parametrize_small_and_head_paths

ROW_COUNT = 72
GRAD_OUTPUT = 3e4  # keeps float16 gradients in the normal range
LOSSES = {
    "InfoNCE": (info_nce_loss, {}),
    "symmetric InfoNCE": (info_nce_loss, {"symmetric": True}),
    "SigLIP": (sigmoid_contrastive_loss, {"logit_bias": -math.log(ROW_COUNT - 1)}),
}
parametrize_loss_name = pytest.mark.parametrize("name", LOSSES)


def make_rows(dtype, extra_key_count=0):
    """Return queries and keys with a cosine of 0.998 within each side, and of 0 between the sides."""
    query_offset, key_offset = 32 * torch.eye(2).repeat(1, 16)
    queries, keys = torch.randn(ROW_COUNT, 32), torch.randn(ROW_COUNT + extra_key_count, 32)
    return make_leaf(queries + query_offset, dtype), make_leaf(keys + key_offset, dtype)


def assert_accurate_gradients(loss, queries, keys, **options):
    """Check `loss` with the same grad_output for all terms, without which the columns would not sum to zero."""
    assert_accurate(loss, queries, keys, objective=torch.mean, grad_output=GRAD_OUTPUT, **options)


@pytest.mark.parametrize(
    ("name", "reduction", "dtype"),
    [
        ("InfoNCE", "mean", torch.bfloat16),
        ("InfoNCE", "none", torch.float16),
        ("symmetric InfoNCE", "mean", torch.float16),
        ("symmetric InfoNCE", "none", torch.bfloat16),
        ("SigLIP", "mean", torch.float16),
        ("SigLIP", "none", torch.bfloat16),
    ],
    ids=str,
)
def test_gradients_are_accurate(name, reduction, dtype):
    loss, options = LOSSES[name]
    assert_accurate_gradients(loss, *make_rows(dtype), reduction=reduction, **options)


@parametrize_head_path
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("InfoNCE", torch.bfloat16),
        ("InfoNCE", torch.float16),
        ("symmetric InfoNCE", torch.bfloat16),
        ("symmetric InfoNCE", torch.float16),
        ("SigLIP", torch.bfloat16),
        ("SigLIP", torch.float16),
    ],
    ids=str,
)
def test_gradients_are_accurate_in_several_chunks(name, dtype):
    loss, options = LOSSES[name]
    with shrink_tiles(32):  # chunks and slices have at most 64 rows
        assert_accurate_gradients(loss, *make_rows(dtype), **options)


@parametrize_head_path
@parametrize_loss_name
@pytest.mark.parametrize("frozen_side", ["queries", "keys"])
def test_gradient_is_accurate_with_one_side_frozen(name, frozen_side):
    loss, options = LOSSES[name]
    queries, keys = make_rows(torch.bfloat16)
    (queries if frozen_side == "queries" else keys).requires_grad_(False)
    assert_accurate_gradients(loss, queries, keys, **options)


@parametrize_head_path
@parametrize_loss_name
def test_gradients_are_accurate_with_column_major_rows_under_torch_compile(name):
    loss, options = LOSSES[name]
    rows = (tensor.detach().T.contiguous().T.requires_grad_() for tensor in make_rows(torch.bfloat16))
    assert_accurate_gradients(functools.wraps(loss)(compile_fullgraph(loss)), *rows, **options)


@parametrize_head_path
def test_gradients_are_accurate_with_extra_keys_and_key_labels():
    key_labels = torch.arange(ROW_COUNT + 1) // 2
    assert_accurate_gradients(info_nce_loss, *make_rows(torch.bfloat16, 1), key_labels=key_labels, symmetric=True)


@parametrize_head_path
@parametrize_mean_and_none
def test_gradients_are_accurate_without_normalization(reduction):
    options = {"normalize": False, "temperature": 2000.0, "reduction": reduction}
    assert_accurate_gradients(info_nce_loss, *make_rows(torch.bfloat16), **options)


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("mean", torch.bfloat16), ("mean", torch.float16), ("none", torch.bfloat16)], ids=str
)
def test_margin_softmax_gradients_are_accurate_with_repeated_labels(reduction, dtype):
    options = {"labels": torch.randint(ROW_COUNT, (ROW_COUNT,)), "arc_margin": 0.0, "cos_margin": 0.35}
    assert_accurate_gradients(margin_softmax_loss, *make_rows(dtype), scale=16.0, reduction=reduction, **options)


def compute_local_gradients(name, queries, keys):
    loss, options = LOSSES[name]
    local_rows = (make_leaf(rows.chunk(2)[dist.get_rank()], rows.dtype) for rows in (queries, keys))
    return evaluate_loss(loss, *local_rows, group=dist.group.WORLD, **options).gradients


@USES_RANK_POOL
@parametrize_head_path
@parametrize_loss_name
def test_gradients_are_accurate_with_process_group(name):
    loss, options = LOSSES[name]
    with torch.device("cpu"):
        queries, keys = make_rows(torch.bfloat16)
        gradients_by_rank = run_on_ranks(2, compute_local_gradients, name, queries, keys)
        float64_rows = cast_arguments({"queries": queries, "keys": keys}, torch.float64)
        expected = evaluate_loss(getattr(reference, loss.__name__), **float64_rows, **options)
    for side, gradient in expected.gradients.items():
        actual = torch.cat([gradients[side] for gradients in gradients_by_rank]) / 2
        assert_close(actual, gradient, torch.bfloat16, name=side)
