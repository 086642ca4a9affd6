"""Row normalization around a matmul that treats the norms as constants.

If the matmul is in float16, `rescale_rows` first brings the rows into that range. After the matmul's backward pass,
`project_gradient` completes the normalization's Jacobian by removing the gradient's component along each row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.math import floor_power_of_two, reciprocal_or_zero
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    choose_streaming_tile,
    get_column_mask,
    get_contiguous_ptr,
    launch_without_fma,
    load_embeddings,
    load_unnormalized,
    make_embedding_matrix,
    reduce_inverse_norms,
)
from fusedloss.kernels.runtime.language import tl, triton

# The norm of a rescaled row, within a factor of two. Its elements are then in the middle of float16's range at any dim.
_RESCALED_NORM = tl.constexpr(64.0)


class PreparedRows(NamedTuple):
    """The caller's rows, converted to a matmul operand."""

    rows: Tensor  # (N, D), in the matmul's dtype
    inverse_norm: Tensor | None  # (N,), float32, of the converted `rows`; None if they are not to be normalized
    factor: Tensor | None  # (N,), float32: the multiplier of each of the caller's rows; None if they were not rescaled


@triton.jit
def embeddings_rescale_kernel(matrix: EmbeddingMatrix, out: PreparedRows, tile: tl.constexpr) -> None:
    """Multiply each row of `matrix` by a power of two, round it to float16, and write all three fields of `out`.

    Grid: one program for each `tile.block_m` rows.
    """
    row = get_program_rows(tile)
    row_mask = row < matrix.length
    squares = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    amax = squares
    for start in range(0, matrix.dim, tile.block_n):
        x = load_unnormalized(matrix, row, start + tl.arange(0, tile.block_n)[None, :], row_mask)
        squares += x * x
        amax = tl.maximum(amax, tl.abs(x))
    factor = floor_power_of_two(reduce_inverse_norms(squares, amax) * _RESCALED_NORM)  # inf for a NaN inverse norm
    squares = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, matrix.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        rounded = (load_unnormalized(matrix, row, column, row_mask) * factor).to(tl.float16)
        tl.store(get_contiguous_ptr(out.rows, matrix, row, column), rounded, row_mask & get_column_mask(matrix, column))
        squares += rounded.to(tl.float32) * rounded.to(tl.float32)
    tl.store(out.inverse_norm + row, reciprocal_or_zero(tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True))), row_mask)
    tl.store(out.factor + row, factor, row_mask)


def allocate_rescaled_rows(rows: Tensor) -> PreparedRows:
    row_count = rows.shape[0]
    return PreparedRows(
        rows=rows.new_empty(rows.shape, dtype=torch.float16),
        inverse_norm=allocate_float32(rows, row_count),
        factor=allocate_float32(rows, row_count),
    )


def rescale_rows(rows: Tensor) -> PreparedRows:
    """Cast `rows` to float16, after multiplying each by a power of two that makes their norms about equal.

    The directions do not change. The gradient with respect to a dot product contains the inverse norms of both rows,
    and float16's range is too small for it unless they are bounded.
    """
    out, matrix = allocate_rescaled_rows(rows), make_embedding_matrix(rows, None)
    launch_without_fma(embeddings_rescale_kernel, len(rows), choose_streaming_tile(rows, ""), rows, matrix, out)
    return out


@triton.jit
def store_projected_gradient(
    matrix: EmbeddingMatrix,
    row: tl.tensor,
    row_mask: tl.tensor,
    load_gradient: tl.constexpr,
    source: tl.tuple,
    out_ptr: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store `load_gradient(source, row, column, row_mask)`, minus its component along each row of `matrix`.

    Nothing is subtracted if `matrix.inverse_norm` is None. `out_ptr` points to a contiguous tensor. If it is None, the
    result overwrites `source`, which must then be an `EmbeddingMatrix`.
    """
    products = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, matrix.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        products += load_unnormalized(matrix, row, column, row_mask) * load_gradient(source, row, column, row_mask)
    radial = tl.sum(products, 1, keep_dims=True)
    if out_ptr is None:
        tl.debug_barrier()  # other threads may not yet have read the elements that this thread overwrites
    for start in range(0, matrix.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        gradient = load_gradient(source, row, column, row_mask)
        if matrix.inverse_norm is not None:
            inverse_norm = tl.load(matrix.inverse_norm + row, row_mask, 0.0)
            gradient -= load_unnormalized(matrix, row, column, row_mask) * inverse_norm * (radial * inverse_norm)
            # The margin softmax gives an ignored row, which may hold NaN, an inverse norm of 0.
            gradient = tl.where(inverse_norm == 0, 0.0, gradient)
        if out_ptr is None:
            ptr = source.data + row.to(tl.int64) * source.row_stride + column.to(tl.int64) * source.column_stride
        else:
            ptr = get_contiguous_ptr(out_ptr, matrix, row, column)
        tl.store(ptr, gradient, row_mask & get_column_mask(matrix, column))


@triton.jit
def embeddings_project_kernel(
    matrix: EmbeddingMatrix, grad_prepared: EmbeddingMatrix, out_ptr: tl.tensor, tile: tl.constexpr
) -> None:
    """Store `grad_prepared` minus its component along each row of `matrix` at `out_ptr`, or in place if that is None.

    `grad_prepared.inverse_norm` holds `PreparedRows.factor`, so that the load applies the rescaling's chain rule.

    Grid: one program for each `tile.block_m` rows.
    """
    row = get_program_rows(tile)
    store_projected_gradient(matrix, row, row < matrix.length, load_embeddings, grad_prepared, out_ptr, tile)


def project_gradient(prepared: PreparedRows, grad_prepared: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the gradient with respect to the caller's rows, contiguous and in `dtype`.

    `grad_prepared` is the gradient with respect to `prepared.rows`, with their norms treated as constants.
    """
    grad_rows = prepared.rows.new_empty(prepared.rows.shape, dtype=dtype)
    _launch_projection(prepared, grad_prepared, grad_rows)
    return grad_rows


def project_gradient_in_place(prepared: PreparedRows, grad_prepared: Tensor) -> None:
    """Overwrite `grad_prepared`, of any non-overlapping strides, with the result of `project_gradient`."""
    _launch_projection(prepared, grad_prepared, None)


def _launch_projection(prepared: PreparedRows, grad_prepared: Tensor, out: Tensor | None) -> None:
    rows = prepared.rows
    matrices = make_embedding_matrix(rows, prepared.inverse_norm), make_embedding_matrix(grad_prepared, prepared.factor)
    launch_without_fma(embeddings_project_kernel, len(rows), choose_streaming_tile(rows, ""), rows, *matrices, out)
