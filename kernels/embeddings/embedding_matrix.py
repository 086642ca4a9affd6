"""A strided matrix of embeddings as a kernel argument, with its inverse norms and exact distances between its rows.

Distances are computed from coordinate differences, so they stay accurate however close two rows are. A kernel that
relies on this must be compiled without fusion of multiplies and adds: see `launch_without_fma`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedloss.kernels.common.math import INF, hinge, reciprocal_or_zero
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import RowsTile, choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import JITFunction, tl, triton
from fusedloss.kernels.runtime.launch import Pointer

UNDERFLOW_THRESHOLD = tl.constexpr(2.0**-100)  # a smaller sum of squares may have lost terms to underflow


class EmbeddingMatrix(NamedTuple):
    """A matrix with one embedding in each row, and any strides."""

    data: Pointer  # (length, dim), of any float dtype
    length: int  # the row count
    dim: int
    row_stride: int
    column_stride: int
    # (length,), float32, 0 for a zero row. `load_embeddings` multiplies each row by it; None disables normalization.
    inverse_norm: Pointer | None
    alignment: tl.constexpr  # a common factor of `dim` and `row_stride`, which lets the compiler vectorize loads


@dataclasses.dataclass(frozen=True)
class DistanceTile(RowsTile):
    """A `RowsTile` that also specializes its kernel on the kind of distance."""

    distance: str  # "euclidean", "squared" (Euclidean) or "cosine" (1 - similarity); "" if the kernel does not read it


@functools.cache
def _make_distance_tile(tile: RowsTile, distance: str) -> DistanceTile:
    return DistanceTile(tile.block_m, tile.block_n, distance)


def choose_distance_tile(
    embeddings: torch.Tensor, distance: str, element_count: int = 1024, max_rows: int = 64, max_columns: int = 4096
) -> DistanceTile:
    """Return a tile of about `element_count` elements that spans a row of `embeddings`, up to `max_columns`."""
    column_count = min(embeddings.shape[1], max_columns)
    return _make_distance_tile(choose_rows_tile(embeddings, column_count, element_count, max_rows), distance)


def choose_streaming_tile(embeddings: torch.Tensor, distance: str) -> DistanceTile:
    """Return the tile for a kernel that reads all rows of `embeddings` in order.

    In a transposed matrix, neighboring rows share memory sectors, and a tile of few rows would waste most of each
    sector. Such a matrix gets a square tile, if it has enough rows to fill the GPU with those tiles.
    """
    if embeddings.stride(0) == 1 and len(embeddings) >= 32 * get_hardware(embeddings).num_sms:
        return choose_distance_tile(embeddings, distance, max_columns=32)
    return choose_distance_tile(embeddings, distance)


def launch_without_fma(
    kernel: JITFunction, row_count: int, tile: RowsTile, device_tensor: torch.Tensor, *args: Any, num_warps: int = 4
) -> None:
    """Call `launch_rows` with the compiler's fusion of multiplies and adds disabled.

    In `a * inverse_norm_a - b * inverse_norm_b`, a fused multiply-add would round only one of the products, and the
    distance between equal rows would not be 0.
    """
    launch_rows(kernel, row_count, tile, device_tensor, *args, num_warps=num_warps, enable_fp_fusion=False)


def make_embedding_matrix(embeddings: torch.Tensor, inverse_norm: torch.Tensor | None) -> EmbeddingMatrix:
    """Describe `embeddings`, (N, D), for a kernel, which normalizes the rows unless `inverse_norm` is None."""
    (length, dim), (row_stride, column_stride) = embeddings.shape, embeddings.stride()
    # Triton detects multiples of 16 itself. `alignment` declares the smaller factors, such as 4 for 100 columns.
    alignment = math.gcd(dim, row_stride, 16) if column_stride == 1 else 1
    return EmbeddingMatrix(
        embeddings, length, dim, row_stride, column_stride, inverse_norm, tl.constexpr(alignment % 16 or 1)
    )


@triton.jit
def _hint_alignment(matrix: EmbeddingMatrix, size: tl.tensor) -> tl.tensor:
    """Return `size` unchanged, in a form that proves to the compiler that `matrix.alignment` divides it."""
    return size // matrix.alignment * matrix.alignment


@triton.jit
def get_column_mask(matrix: EmbeddingMatrix, column: tl.tensor) -> tl.tensor:
    return column < _hint_alignment(matrix, matrix.dim)


@triton.jit
def get_contiguous_ptr(base_ptr: tl.tensor, matrix: EmbeddingMatrix, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return pointers into a contiguous tensor at `base_ptr` with `matrix.dim` columns, such as a gradient."""
    return base_ptr + row.to(tl.int64) * _hint_alignment(matrix, matrix.dim) + column


@triton.jit
def load_unnormalized(matrix: EmbeddingMatrix, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load elements of `matrix` as float32, with 0 where `mask` is False or `column` is out of bounds."""
    row_ptr = matrix.data + row.to(tl.int64) * _hint_alignment(matrix, matrix.row_stride)
    ptr = row_ptr + column.to(tl.int64) * matrix.column_stride
    return tl.load(ptr, mask & get_column_mask(matrix, column), 0.0).to(tl.float32)


@triton.jit
def load_embeddings(matrix: EmbeddingMatrix, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load elements as `load_unnormalized` does, and multiply them by `matrix.inverse_norm` unless it is None."""
    x = load_unnormalized(matrix, row, column, mask)
    if matrix.inverse_norm is not None:
        x *= tl.load(matrix.inverse_norm + row, mask, 0.0)
    return x


@triton.jit
def is_zero_row(matrix: EmbeddingMatrix, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return 1.0 for each `row` that normalizes to zero instead of a unit vector, else 0.0."""
    return (tl.load(matrix.inverse_norm + row, mask, 1.0) == 0).to(tl.float32)


@triton.jit
def reduce_inverse_norms(squares: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Return each row's inverse norm, from its partial sums of `squares` and its partial absolute maxima, `amax`.

    A zero row gets 0. A row whose squared norm is outside float32's range gets NaN, so that it is not mistaken for a
    zero row.
    """
    squared_norm, row_amax = tl.sum(squares, 1, keep_dims=True), tl.max(amax, 1, keep_dims=True)
    # If `row_amax` is at least 2**-63, its square is a normal float32.
    is_in_range = (squared_norm < INF) & ((row_amax >= 2.0**-63) | (row_amax == 0))
    return tl.where(is_in_range, reciprocal_or_zero(tl.sqrt_rn(squared_norm)), float("nan"))


@triton.jit
def store_inverse_norms(matrix: EmbeddingMatrix, inverse_norm_ptr: tl.tensor, tile: tl.constexpr) -> None:
    """Compute the inverse norms of this program's rows of `matrix`, and store them at `inverse_norm_ptr`."""
    row = get_program_rows(tile)
    squares = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    amax = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, matrix.dim, tile.block_n):
        x = load_unnormalized(matrix, row, start + tl.arange(0, tile.block_n)[None, :], row < matrix.length)
        squares, amax = tl.fma(x, x, squares), tl.maximum(amax, tl.abs(x))
    inverse_norm = reduce_inverse_norms(squares, amax)
    tl.store(inverse_norm_ptr + row, inverse_norm, row < matrix.length)


@triton.jit
def embeddings_inverse_norm_kernel(matrix: EmbeddingMatrix, inverse_norm_ptr: tl.tensor, tile: tl.constexpr) -> None:
    """Store the inverse norm of each row of `matrix` at `inverse_norm_ptr`, (length,) float32.

    Grid: one program for each `tile.block_m` rows.
    """
    store_inverse_norms(matrix, inverse_norm_ptr, tile)


def compute_inverse_norms(
    tensors: Sequence[torch.Tensor | None], normalize: bool, allocate_only: bool = False
) -> list[torch.Tensor | None]:
    """Return the float32 inverse row norms of each of `tensors`, or None if it is None or `normalize` is False.

    With `allocate_only`, no kernel is launched and the results are uninitialized.
    """
    norms = [allocate_float32(rows, rows.shape[0]) if normalize and rows is not None else None for rows in tensors]
    for rows, inverse_norm in zip(tensors, norms, strict=True):
        if rows is not None and inverse_norm is not None and not allocate_only:
            tile, matrix = choose_streaming_tile(rows, "cosine"), make_embedding_matrix(rows, None)
            launch_without_fma(embeddings_inverse_norm_kernel, len(rows), tile, rows, matrix, inverse_norm)
    return norms


@triton.jit
def compute_squared_distance(
    a: EmbeddingMatrix,
    i: tl.tensor,
    b: EmbeddingMatrix,
    j: tl.tensor,
    mask: tl.tensor,
    block_size: tl.constexpr,
    scale: tl.constexpr = 1.0,
) -> tl.tensor:
    """Return `|scale * (a[i] - b[j])|**2`, or NaN where it is not finite, reading `block_size` columns at a time.

    `i`, `j`, `mask` and the result are (rows, 1).
    """
    squares = tl.full([mask.shape[0], block_size], 0, tl.float32)
    for start in range(0, a.dim, block_size):
        column = start + tl.arange(0, block_size)[None, :]
        difference = (load_embeddings(a, i, column, mask) - load_embeddings(b, j, column, mask)) * scale
        squares = tl.fma(difference, difference, squares)
    squared_distance = tl.sum(squares, 1, keep_dims=True)
    return squared_distance + 0.0 * squared_distance


@triton.jit
def compute_distance(
    squared_distance: tl.tensor,
    a: EmbeddingMatrix,
    i: tl.tensor,
    b: EmbeddingMatrix,
    j: tl.tensor,
    mask: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Convert the `squared_distance` between `a[i]` and `b[j]` to `tile.distance`, and return it with a factor.

    The gradient of the distance with respect to `a[i]` is `factor * (a[i] - b[j])`, for rows after any normalization.
    """
    if tile.distance == "euclidean":
        distance = tl.sqrt_rn(squared_distance)
        factor = reciprocal_or_zero(distance)
    elif tile.distance == "squared":
        distance, factor = squared_distance, 2.0
    else:  # 1 - cosine is half the squared distance of unit rows; a zero row counts as orthogonal to every row
        distance, factor = 0.5 * (squared_distance + is_zero_row(a, i, mask) + is_zero_row(b, j, mask)), 1.0
    return distance, factor


@triton.jit
def compute_distance_gradient(
    a: EmbeddingMatrix,
    i: tl.tensor,
    b: EmbeddingMatrix,
    j: tl.tensor,
    squared_distance: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return elements `column` of the gradient of `squared_distance / 2` with respect to the unnormalized `a[i]`."""
    gradient = load_embeddings(a, i, column, mask) - load_embeddings(b, j, column, mask)
    if a.inverse_norm is not None:
        radial = 0.5 * (squared_distance + is_zero_row(b, j, mask))  # dot(a[i], gradient), since a[i] has norm 1
        gradient = (gradient - load_embeddings(a, i, column, mask) * radial) * tl.load(a.inverse_norm + i, mask, 0.0)
    return gradient


@triton.jit
def compute_contrastive_term(
    distance: tl.tensor, is_similar: tl.tensor, margin: tl.tensor, positive_margin: tl.tensor, squared: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each pair's contrastive loss, and its derivative with respect to `distance`.

    The loss is `max(0, distance - positive_margin)` where `is_similar`, and `max(0, margin - distance)` elsewhere.
    `squared` squares it.
    """
    term, derivative = hinge(tl.where(is_similar, distance - positive_margin, margin - distance))
    if squared:
        term, derivative = term * term, 2 * term
    return term, tl.where(is_similar, derivative, -derivative)
