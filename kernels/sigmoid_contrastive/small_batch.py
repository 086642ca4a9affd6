"""SigLIP's terms for a small batch: a binary cross-entropy on each similarity, summed over each row.

Key i is the positive of query i, and all other keys are its negatives.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.math import INF, softplus_and_sigmoid
from fusedloss.kernels.common.reduction import store_fields
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.small_batch.terms import (
    ScalarArgument,
    SimilarityView,
    launch_terms,
    load_scalar,
    load_similarities,
    make_similarity_view,
    store_grad_similarities,
)
from fusedloss.kernels.small_batch.types import SmallBatchInputs, SmallBatchState


class SigmoidParams(NamedTuple):
    """`scale` and `bias` as floats. Each is ignored if the same field of `SmallBatchInputs` is a tensor."""

    scale: float
    bias: float


@triton.jit
def sigmoid_contrastive_terms_kernel(
    view: SimilarityView,
    logit_scale: ScalarArgument,
    logit_bias: ScalarArgument,
    term_table: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store `SmallBatchState.term_table`, and the gradients with respect to the similarities.

    Grid: one program for each `tile.block_m` queries.
    """
    row, scale, bias = get_program_rows(tile), load_scalar(logit_scale), load_scalar(logit_bias)
    loss = tl.full([tile.block_m, 1], 0, tl.float32)
    grad_scale, grad_bias = loss, loss
    for start in range(0, view.column_count, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        similarity = load_similarities(view, row, column)
        logit, sign = tl.fma(similarity, scale, bias), tl.where(column == row, -1.0, 1.0)
        softplus, sigmoid, _, _ = softplus_and_sigmoid(tl.where(column < view.column_count, sign * logit, -INF))
        grad_logit = sign * sigmoid
        store_grad_similarities(view, row, column, grad_logit * scale)
        loss += tl.sum(softplus, 1, keep_dims=True)
        grad_scale += tl.sum(grad_logit * similarity, 1, keep_dims=True)
        grad_bias += tl.sum(grad_logit, 1, keep_dims=True)
    store_fields(term_table, row, view.row_count, (loss, tl.full(row.shape, 1, tl.float32), grad_scale, grad_bias))


def compute_sigmoid_terms(
    batch: SmallBatchInputs, params: SigmoidParams, similarities: Tensor, state: SmallBatchState
) -> None:
    """Store the terms of the (N, M) `similarities`, and their gradients, in `state`."""
    calibration = ScalarArgument(batch.scale, params.scale), ScalarArgument(batch.bias, params.bias)
    view = make_similarity_view(similarities, state.grad_similarities)
    launch_terms(sigmoid_contrastive_terms_kernel, similarities, view, *calibration, state.term_table)
