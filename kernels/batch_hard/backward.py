"""The backward pass. An anchor's term depends on only three rows: the anchor, its positive and its negative."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.batch_hard.table import FIRST_FACTOR_ROW, FIRST_SQUARED_DISTANCE_ROW
from fusedloss.kernels.common.reduction import GradOutput, load_grad_scale, make_grad_output
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    choose_distance_tile,
    compute_distance_gradient,
    get_column_mask,
    get_contiguous_ptr,
    launch_without_fma,
    make_embedding_matrix,
)
from fusedloss.kernels.embeddings.pairing import InverseNorms
from fusedloss.kernels.runtime.language import tl, triton


class BatchHardNeedsGrad(NamedTuple):
    embeddings: bool
    ref_embeddings: bool


class BatchHardSaved(NamedTuple):
    """The state that forward saves for backward."""

    embeddings: Tensor  # (B, D)
    candidates: Tensor | None  # `ref_embeddings`, or forward's `mined_rows`; None if the candidates are `embeddings`
    inverse_norms: InverseNorms  # of `embeddings` and `candidates`
    mined_indices: Tensor | None  # (2, B), int64; None if `candidates` is `mined_rows`, which is in the same order
    table: Tensor  # see `AnchorTable`
    denominator: Tensor | None  # a scalar, if the reduction is a mean
    distance: str
    needs_grad: BatchHardNeedsGrad


class BatchHardGradients(NamedTuple):
    """Contiguous float32 gradients; None for an input that needs none."""

    embeddings: Tensor | None
    ref_embeddings: Tensor | None


@triton.jit
def batch_hard_backward_kernel(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    mined_indices_ptr: tl.tensor,
    table_ptr: tl.tensor,
    grad_output: GradOutput,
    grad_anchors_ptr: tl.tensor,
    grad_candidates_ptr: tl.tensor,
    has_row_per_pair: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Add each term's gradient to the zero-initialized float32 tensors at `grad_anchors_ptr` and `grad_candidates_ptr`.

    They have the shapes of `anchors` and `candidates`. Either may be None, and both may be the same tensor. If
    `has_row_per_pair`, the second is (2 B, D), with a row for each mined index, so that no two anchors add to one row.
    If `mined_indices_ptr` is None, `candidates` is forward's `mined_rows`: anchor i mined its rows i and B + i.

    Grid: one program for each `tile.block_m` anchors.
    """
    row, stride = get_program_rows(tile), tl.cast(anchors.length, tl.int64)
    row_mask = row < anchors.length
    grad_scale = load_grad_scale(grad_output, row, row_mask)
    for start in range(0, anchors.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        grad_anchor = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
        for side in tl.static_range(2):  # the positive, then the negative
            pair_index = side * stride + row
            factor = tl.load(table_ptr + FIRST_FACTOR_ROW * stride + pair_index, row_mask, 0.0)
            is_active = factor != 0
            mined_index = (
                pair_index if mined_indices_ptr is None else tl.load(mined_indices_ptr + pair_index, is_active, 0)
            )
            squared_distance = tl.load(table_ptr + FIRST_SQUARED_DISTANCE_ROW * stride + pair_index, is_active, 0.0)
            factor = tl.where(is_active, factor * grad_scale, 0.0)
            grad_anchor += factor * compute_distance_gradient(
                anchors, row, candidates, mined_index, squared_distance, column, is_active
            )
            if grad_candidates_ptr is not None:
                grad_mined = factor * compute_distance_gradient(
                    candidates, mined_index, anchors, row, squared_distance, column, is_active
                )
                out_row = pair_index if has_row_per_pair else mined_index
                ptr = get_contiguous_ptr(grad_candidates_ptr, anchors, out_row, column)
                tl.atomic_add(ptr, grad_mined, is_active & get_column_mask(anchors, column), sem="relaxed")
        if grad_anchors_ptr is not None:
            ptr = get_contiguous_ptr(grad_anchors_ptr, anchors, row, column)
            tl.atomic_add(ptr, grad_anchor, row_mask & get_column_mask(anchors, column), sem="relaxed")


def launch_backward(saved: BatchHardSaved, grad_output: Tensor, zeroed_gradient: Tensor | None) -> BatchHardGradients:
    """Compute the gradients in `saved.needs_grad`. Forward's `zeroed_gradient`, if any, receives the embeddings'."""
    embeddings, mined_indices, needs_grad = saved.embeddings, saved.mined_indices, saved.needs_grad
    anchors = make_embedding_matrix(embeddings, saved.inverse_norms.embeddings)
    candidates = (
        anchors
        if saved.candidates is None
        else make_embedding_matrix(saved.candidates, saved.inverse_norms.ref_embeddings)
    )

    def allocate_zeros(row_count: int) -> Tensor:
        return embeddings.new_zeros((row_count, anchors.dim), dtype=torch.float32)

    grad_embeddings = zeroed_gradient
    if needs_grad.embeddings and zeroed_gradient is None:
        grad_embeddings = allocate_zeros(anchors.length)
    grad_ref_embeddings = allocate_zeros(candidates.length) if needs_grad.ref_embeddings else None

    def accumulate_gradients(out: Tensor | None, *, has_row_per_pair: bool) -> None:
        inputs = anchors, candidates, mined_indices, saved.table, make_grad_output(grad_output, saved.denominator)
        arguments = *inputs, grad_embeddings, out, has_row_per_pair
        tile = choose_distance_tile(embeddings, saved.distance)
        launch_without_fma(batch_hard_backward_kernel, anchors.length, tile, embeddings, *arguments)

    grad_candidates = grad_embeddings if saved.candidates is None else grad_ref_embeddings
    if grad_candidates is not None and candidates.length > 0 and torch.are_deterministic_algorithms_enabled():
        # Many anchors may mine the same candidate. Atomics add in any order, but `index_add_` is deterministic here.
        assert mined_indices is not None  # forward copies the mined rows only if they need no gradient
        grad_mined_rows = allocate_zeros(2 * anchors.length)
        accumulate_gradients(grad_mined_rows, has_row_per_pair=True)
        grad_candidates.index_add_(0, mined_indices.flatten().clamp_min(0), grad_mined_rows)
    else:
        accumulate_gradients(grad_candidates, has_row_per_pair=False)
    return BatchHardGradients(grad_embeddings, grad_ref_embeddings)
