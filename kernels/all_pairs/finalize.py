"""Converts the `GradAccumulator` of the anchors or the candidates to the gradient of that input."""

from torch import Tensor

from fusedloss.kernels.all_pairs.chunk import EmbeddingSet, GradAccumulator
from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    choose_distance_tile,
    get_column_mask,
    launch_without_fma,
    load_embeddings,
)
from fusedloss.kernels.embeddings.normalization import store_projected_gradient
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def _load_gradient(source: tl.tuple, row: tl.tensor, column: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Return the gradient with respect to input `row`, treating its norm as a constant.

    The row is read from its high and low parts, which hold the values that the matmuls used: normalized and centered.
    """
    matrix, split, accumulator, sorted_row = source[0], source[1], source[2], source[3]
    offset, mask = sorted_row.to(tl.int64) * split.padded_dim + column, row_mask & get_column_mask(matrix, column)
    lo_ptr = split.hi_lo + sorted_row.to(tl.int64) * (2 * split.padded_dim) + column
    lo_mask = mask if split.is_float32 else mask & (tl.load(split.center_id) != 0)
    centered = tl.load(lo_ptr, lo_mask, 0.0).to(tl.float32)
    centered += tl.load(lo_ptr + split.padded_dim, mask, 0.0).to(tl.float32)
    coefficient_sum = tl.load(accumulator.coefficient_sums + sorted_row).to(tl.float32)
    gradient = coefficient_sum * (centered * tl.load(split.scale + sorted_row))
    gradient -= tl.load(accumulator.weighted_sums + offset, mask, 0.0)
    if matrix.inverse_norm is not None:
        gradient *= tl.load(matrix.inverse_norm + row, row_mask, 0.0)
    return gradient


@triton.jit
def _load_tangential_gradient(source: tl.tuple, row: tl.tensor, column: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Return `_load_gradient` minus its component along the row. `source[4]` is its dot product with the unit row."""
    matrix, radial = source[0], source[4]
    return _load_gradient(source, row, column, row_mask) - radial * load_embeddings(matrix, row, column, row_mask)


@triton.jit
def all_pairs_finalize_gradient_kernel(
    embeddings: EmbeddingSet, accumulator: GradAccumulator, gradient: tl.tensor, tile: tl.constexpr
) -> None:
    """Read `accumulator`, backpropagate through any normalization, and store `gradient`, (rows, dim), in input order.

    Grid: one program for each `tile.block_m` sorted rows.
    """
    sorted_row, matrix = get_program_rows(tile), embeddings.matrix
    row_mask, row = sorted_row < matrix.length, tl.load(embeddings.split.index + sorted_row)
    source = matrix, embeddings.split, accumulator, sorted_row
    if matrix.inverse_norm is None:
        store_projected_gradient(matrix, row, row_mask, _load_gradient, source, gradient, tile)
    else:
        # The gradient from an antiparallel or zero candidate is almost parallel to the row. One projection leaves a
        # rounding error as large as the tangential component, so the radial component is projected out twice.
        dots = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
        for start in range(0, matrix.dim, tile.block_n):
            column = start + tl.arange(0, tile.block_n)[None, :]
            dots += load_embeddings(matrix, row, column, row_mask) * _load_gradient(source, row, column, row_mask)
        tangential_source = matrix, embeddings.split, accumulator, sorted_row, tl.sum(dots, 1, keep_dims=True)
        store_projected_gradient(matrix, row, row_mask, _load_tangential_gradient, tangential_source, gradient, tile)


def finalize_gradient(embeddings: EmbeddingSet, accumulator: GradAccumulator, matmul_tile: MatmulTile) -> Tensor:
    """Return the gradient with respect to `embeddings`, in the row order and dtype of the input."""
    data = embeddings.matrix.data
    gradient, tile = data.new_empty(data.shape), choose_distance_tile(data, "", max_rows=matmul_tile.block_m)
    launch_without_fma(all_pairs_finalize_gradient_kernel, len(data), tile, data, embeddings, accumulator, gradient)
    return gradient
