"""Backward for a small batch: sums of row differences, weighted by the coefficients that small.py saved."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.all_pairs.small import choose_pair_tile
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, load_grad_scale
from fusedloss.kernels.common.rows import get_block_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    get_column_mask,
    get_contiguous_ptr,
    load_embeddings,
)
from fusedloss.kernels.embeddings.normalization import store_projected_gradient
from fusedloss.kernels.embeddings.pairing import InverseNorms, LabeledBatch, Labels, make_anchors_and_candidates
from fusedloss.kernels.runtime.hardware import cdiv, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer, launch


class _PairWeights(NamedTuple):
    """The factors of a pair's weight: its coefficient, and the `grad_output` of its anchor."""

    coefficients: Pointer  # (anchor_count, candidate_count), float32
    anchor_count: int
    candidate_count: int
    labels: Labels
    grad_output: GradOutput
    negative_grad_output: GradOutput | None  # replaces `grad_output` for negative pairs in the "balanced" reduction
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _load_weights(weights: _PairWeights, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Return the weights of the pairs of anchors `i` and candidates `j`, or 0 where an index is out of range."""
    i_mask, j_mask = i < weights.anchor_count, j < weights.candidate_count
    scale = load_grad_scale(weights.grad_output, i, i_mask)
    if weights.negative_grad_output is not None:
        labels = weights.labels
        is_positive = tl.load(labels.anchors + i, i_mask, 0) == tl.load(labels.candidates + j, j_mask, 0)
        scale = tl.where(is_positive, scale, load_grad_scale(weights.negative_grad_output, i, i_mask))
    mask = i_mask & j_mask
    return tl.where(mask, scale * tl.load(weights.coefficients + i * weights.candidate_count + j, mask, 0.0), 0.0)


@triton.jit
def _sum_weighted_differences(
    x: EmbeddingMatrix,
    y: EmbeddingMatrix,
    weights: _PairWeights,
    row: tl.tensor,
    column: tl.tensor,
    x_role: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Return the sum over all rows of `y` of `weight * (x[row] - y[y_row])`, as (block_m, block_n).

    `x_role` says whether `x` holds the "anchors", the "candidates" or "both". `y` is the other set.
    """
    row, column = row[:, :, None], column[:, None, :]
    x_values = load_embeddings(x, row, column, row < x.length)
    sums = tl.full([tile.block_m, tile.block_pairs, tile.block_n], 0, tl.float32)
    for start in range(0, y.length, tile.block_pairs):
        y_row = start + tl.arange(0, tile.block_pairs)[None, :, None]
        weight = _load_weights(weights, y_row, row) if x_role == "candidates" else _load_weights(weights, row, y_row)
        if x_role == "both":
            weight += _load_weights(weights, y_row, row)
        sums = tl.fma(weight, x_values - load_embeddings(y, y_row, column, y_row < y.length), sums)
    return tl.sum(sums, 1)


@triton.jit
def _load_tangential_gradient(source: tl.tuple, row: tl.tensor, column: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Load the gradient with respect to the normalized `row`, subtract its radial component, and divide by the norm."""
    matrix, grad_normalized, radial = source[0], source[1], source[2]
    gradient_ptr = get_contiguous_ptr(grad_normalized, matrix, row, column)
    gradient = tl.load(gradient_ptr, row_mask & get_column_mask(matrix, column), 0.0)
    gradient -= radial * load_embeddings(matrix, row, column, row_mask)
    return gradient * tl.load(matrix.inverse_norm + row, row_mask, 0.0)


@triton.jit
def _store_gradient(
    x: EmbeddingMatrix,
    y: EmbeddingMatrix,
    weights: _PairWeights,
    block_index: tl.tensor,
    grad_x: tl.tensor,
    grad_normalized: tl.tensor,
    x_role: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute one block of rows of `grad_x`. `grad_normalized` is float32 scratch, or None if `x` is not normalized."""
    row = get_block_rows(block_index, tile)
    row_mask, dots = row < x.length, tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, x.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        sums = _sum_weighted_differences(x, y, weights, row, column, x_role, tile)
        destination = grad_x if grad_normalized is None else grad_normalized
        tl.store(get_contiguous_ptr(destination, x, row, column), sums, row_mask & get_column_mask(x, column))
        dots += sums * load_embeddings(x, row, column, row_mask)
    if grad_normalized is not None:  # the radial component is projected out twice, for the reason in finalize.py
        tl.debug_barrier()
        source = x, grad_normalized, tl.sum(dots, 1, keep_dims=True)
        store_projected_gradient(x, row, row_mask, _load_tangential_gradient, source, grad_x, tile)


@triton.jit
def all_pairs_small_gradient_kernel(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    weights: _PairWeights,
    gradients: tl.tuple,
    scratch: tl.tuple,
    anchor_role: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store the (anchor, candidate) `gradients` that are not None. Each needs its `scratch` if rows are normalized.

    Grid: one program for each `tile.block_m` rows that need a gradient, with the anchors first.
    """
    block_index = tl.program_id(0)
    if gradients[0] is not None:
        if block_index * tile.block_m < anchors.length:
            _store_gradient(anchors, candidates, weights, block_index, gradients[0], scratch[0], anchor_role, tile)
        block_index -= tl.cdiv(anchors.length, tile.block_m)
    if gradients[1] is not None:  # noqa: SIM102  (only this condition is known at compile time)
        if block_index >= 0:
            _store_gradient(candidates, anchors, weights, block_index, gradients[1], scratch[1], "candidates", tile)


def run_small_backward(
    batch: LabeledBatch,
    norms: InverseNorms,
    coefficients: Tensor,
    grad_output: GradOutput,
    negative_grad_output: GradOutput | None,
    needs_grad: tuple[bool, bool],
) -> tuple[Tensor | None, ...]:
    """Return the gradients with respect to `embeddings` and `ref_embeddings`, or None where `needs_grad` is False."""
    anchors, candidates, labels = make_anchors_and_candidates(batch, norms)
    inputs = zip((anchors.data, candidates.data), needs_grad, strict=True)
    gradients = tuple(data.new_empty(data.shape) if is_needed else None for data, is_needed in inputs)
    scratch = tuple(
        allocate_float32(gradient, *gradient.shape) if gradient is not None and batch.normalize else None
        for gradient in gradients
    )
    weights = _PairWeights(coefficients, anchors.length, candidates.length, labels, grad_output, negative_grad_output)
    tile = choose_pair_tile(get_hardware(coefficients), anchors.dim, "")
    grid = (sum(cdiv(len(gradient), tile.block_m) for gradient in gradients if gradient is not None),)
    arguments = anchors, candidates, weights, gradients, scratch, "both" if anchors is candidates else "anchors", tile
    launch(all_pairs_small_gradient_kernel, grid, coefficients, *arguments, num_warps=8, enable_fp_fusion=False)
    return gradients
