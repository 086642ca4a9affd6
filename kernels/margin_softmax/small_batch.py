"""The margin softmax's terms for a small batch, with embeddings as queries and centers as keys."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.math import exp
from fusedloss.kernels.common.reduction import store_fields
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.common.softmax import (
    SoftmaxGrad,
    SoftmaxOptions,
    SoftmaxParams,
    load_targets,
    make_softmax_params,
)
from fusedloss.kernels.common.strided import StridedView, make_strided_view
from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix
from fusedloss.kernels.margin_softmax.margin import (
    MarginTransform,
    compute_margin_logit,
    compute_versines,
    make_margin_transform,
)
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.small_batch.terms import (
    SimilarityView,
    compute_softmax_terms,
    launch_terms,
    load_similarities,
    make_similarity_view,
)
from fusedloss.kernels.small_batch.types import SmallBatchInputs, SmallBatchState


class MarginSoftmaxParams(NamedTuple):
    labels: Tensor  # (N,): class indices
    scale: float
    arc_margin: float
    cos_margin: float
    ignore_index: int
    label_smoothing: float


@triton.jit
def _compute_accuracy_and_entropy(
    view: SimilarityView,
    row: tl.tensor,
    label: tl.tensor,
    target_logit: tl.tensor,
    scale: tl.tensor,
    softmax_grad: SoftmaxGrad,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return whether `label` is each row's first class with the largest cosine, and the entropy with the margin."""
    target_cosine = load_similarities(view, row, tl.maximum(label, 0))
    entropy_terms = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    outranks_target = tl.full([tile.block_m, tile.block_n], 0, tl.int1)
    for start in range(0, view.column_count, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        cosine, is_class = load_similarities(view, row, column), column < view.column_count
        outranks_target |= is_class & tl.where(column < label, cosine >= target_cosine, cosine > target_cosine)
        nll = (
            softmax_grad.max - tl.where(column == label, target_logit, cosine * scale)
        ) + softmax_grad.log_shifted_sum
        entropy_terms += tl.where(is_class, exp(-nll) * nll, 0.0)
    return tl.max(outranks_target.to(tl.int32), 1, keep_dims=True) == 0, tl.sum(entropy_terms, 1, keep_dims=True)


@triton.jit(debug=True)
def margin_softmax_terms_kernel(
    softmax: SoftmaxParams,
    view: SimilarityView,
    embeddings: EmbeddingMatrix,
    centers: EmbeddingMatrix,
    labels: StridedView,
    margin: MarginTransform,
    term_table: tl.tensor,
    term_stats: "tl.tensor | None",
    tile: tl.constexpr,
) -> None:
    """Store `SmallBatchState.term_table` and any `term_stats`, and the gradients with respect to the similarities.

    Grid: one program for each `tile.block_m` embeddings.
    """
    row = get_program_rows(tile)
    label = load_targets(softmax, labels, row, row < view.row_count)
    is_valid = label >= 0
    # The target's logit comes from its versine, 1 - cosine, because its similarity is too inaccurate: see margin.py.
    logit, derivative = compute_margin_logit(margin, compute_versines(embeddings, row, centers, label, is_valid, tile))
    target = label, logit, derivative
    loss, _, grad = compute_softmax_terms(softmax, view, row, target, margin.scale, 1.0, tile)
    store_fields(term_table, row, view.row_count, (tl.where(is_valid, loss, 0.0), is_valid))
    if term_stats is not None:
        is_correct, entropy = _compute_accuracy_and_entropy(view, row, label, logit, margin.scale, grad, tile)
        cross_entropy = tl.where(is_valid, (grad.max - logit) + grad.log_shifted_sum, 0.0)
        z_loss = tl.full(row.shape, 0, tl.float32)
        stats = is_valid, cross_entropy, z_loss, is_valid & is_correct, tl.where(is_valid, entropy, 0.0)
        store_fields(term_stats, row, view.row_count, stats)


def compute_margin_softmax_terms(
    batch: SmallBatchInputs, params: MarginSoftmaxParams, similarities: Tensor, state: SmallBatchState
) -> None:
    """Store the terms of the (N, C) `similarities`, and their gradients, in `state`."""
    options = SoftmaxOptions(ignore_index=params.ignore_index, label_smoothing=params.label_smoothing)
    softmax = make_softmax_params(options, len(batch.keys), None)
    matrices = state.queries.make_matrix(batch.queries), state.keys.make_matrix(batch.keys)
    margin = make_margin_transform(params.scale, params.arc_margin, params.cos_margin)
    arguments = (
        softmax,
        make_similarity_view(similarities, state.grad_similarities),
        *matrices,
        make_strided_view(params.labels),
        margin,
        state.term_table,
        state.term_stats,
    )
    launch_terms(margin_softmax_terms_kernel, similarities, *arguments)
