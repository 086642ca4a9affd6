"""Dot products of all anchors with all candidates (pairing.py), on tensor cores and with float32 accuracy.

Each row is scaled by a power of two and split into two float16 parts, hi and lo, which together hold 22 bits. Three
float16 matmuls of the parts then replace one in float32. 16-bit rows fit in the hi part and need only one matmul,
unless they are centered.

|a - c|**2 = |a|**2 + |c|**2 - 2 a.c suffers from cancellation if the rows are close together and far from the origin.
Such a batch is centered: a typical anchor is subtracted from every row. Subtracting an actual row instead of the mean
keeps exact ties exact.
"""

from typing import NamedTuple

import torch

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    choose_distance_tile,
    compute_squared_distance,
    is_zero_row,
    launch_without_fma,
    load_embeddings,
    load_unnormalized,
)
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer

_CENTER_SAMPLE_SIZE = tl.constexpr(8)  # the number of anchors that `choose_center` examines


class SplitRows(NamedTuple):
    """Rows of an `EmbeddingMatrix`, sorted by label and split into hi and lo parts for the tensor cores."""

    hi_lo: Pointer  # (length, 2 * padded_dim), float16: each row is [lo | hi]
    padded_dim: int  # the matrix's `dim`, padded with zeros to a multiple of the matmul's `block_k`
    length: int
    sorted_index: Pointer | None  # (length,), int32: each input row's sorted index; None for a subset of the rows
    # The next three have an element for each sorted index, and are padded to full tiles so that loads need no mask.
    index: Pointer  # int32: the index of the input row
    scale: Pointer  # float32: the row, after any normalization and centering, is (lo + hi) * scale
    # float32: |row|**2 / 2; +inf in the padding; -inf for a non-finite row, whose `hi_lo` is 0. For the cosine
    # distance, 0.5 is added for a zero row, so that it counts as orthogonal to every row.
    half_squared_norm: Pointer
    center_id: Pointer  # scalar, int32: 1 + the index of the anchor that is the center, or 0 if rows are not centered
    is_float32: tl.constexpr  # either side's input is float32; if False, only centered rows have lo parts


@triton.jit
def compute_float16_scale_pair(amax: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the power of two that scales `amax` to about 2**14, and its inverse, from the exponent bits of `amax`."""
    exponent = tl.maximum(amax.to(tl.int32, bitcast=True) >> 23, 32)
    return (268 - exponent << 23).to(tl.float32, bitcast=True), (exponent - 14 << 23).to(tl.float32, bitcast=True)


@triton.jit
def store_hi_lo(lo_ptr: tl.tensor, hi_offset: tl.tensor, x: tl.tensor, mask: tl.tensor, needs_lo: tl.tensor) -> None:
    """Store `x`, rounded to float16, at `lo_ptr + hi_offset` and, if `needs_lo`, the remainder at `lo_ptr`."""
    hi = x.to(tl.float16)
    tl.store(lo_ptr + hi_offset, hi, mask)
    if needs_lo:
        tl.store(lo_ptr, x - hi.to(tl.float32), mask)


@triton.jit
def choose_center(anchors: EmbeddingMatrix, block_size: tl.constexpr) -> tl.tensor:
    """Return the index of the anchor to center on, or -1 unless centering more than halves squared norms on average.

    The center is the anchor with the median norm in an evenly spaced sample. Zero and non-finite rows are excluded
    from the sample, so that neither padding nor outliers determine it.
    """
    sample_index = tl.arange(0, _CENTER_SAMPLE_SIZE)[:, None]
    row = (sample_index.to(tl.int64) * (anchors.length - 1) // (_CENTER_SAMPLE_SIZE - 1)).to(tl.int32)
    squares = tl.full([_CENTER_SAMPLE_SIZE, block_size], 0, tl.float32)
    for start in range(0, anchors.dim, block_size):
        x = load_embeddings(anchors, row, start + tl.arange(0, block_size)[None, :], row >= 0)
        squares = tl.fma(x, x, squares)
    squared_norm = tl.sum(squares, 1, keep_dims=True)
    is_valid = (squared_norm > 0) & (squared_norm < INF)
    squared_norm = tl.where(is_valid, squared_norm, INF)
    rank = tl.sum((tl.trans(squared_norm) <= squared_norm).to(tl.int32), 1, keep_dims=True)
    median = tl.min(tl.where(2 * rank >= tl.sum(is_valid.to(tl.int32)), squared_norm, INF))
    center = tl.max(tl.where(is_valid & (squared_norm == median), row, -1))

    # A row's gain is positive if centering would more than halve its squared norm. The lower bound limits the
    # influence of an outlier to that of a row that is orthogonal to the center and has the same norm.
    other_mask = is_valid & (row != center)
    squared_distance = compute_squared_distance(anchors, row, anchors, row * 0 + center, other_mask, block_size)
    gain = tl.maximum(1 - 2 * squared_distance / squared_norm, -3.0)
    return tl.where(tl.sum(tl.where(other_mask, gain, 0.0)) > 0, center, -1)


@triton.jit
def _load_centered(
    matrix: EmbeddingMatrix,
    anchors: EmbeddingMatrix,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    center: tl.tensor,
) -> tl.tensor:
    """Load elements of `matrix` minus those of `anchors[center]`.

    If `center` is -1, load them unnormalized, so that they stay exact. `SplitRows.scale` then normalizes them.
    """
    if center >= 0:
        x = load_embeddings(matrix, row, column, mask) - load_embeddings(anchors, row * 0 + center, column, mask)
    else:
        x = load_unnormalized(matrix, row, column, mask)
    return x


@triton.jit
def embeddings_split_kernel(
    matrix: EmbeddingMatrix,
    anchors: EmbeddingMatrix,
    order_ptr: tl.tensor,
    out: SplitRows,
    is_anchor_side: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Split the rows of `matrix` whose indices are at `order_ptr`, (out.length,) int64, into `out`.

    If `is_anchor_side`, the kernel chooses the center and writes `out.center_id`; otherwise it reads `out.center_id`.

    Grid: one program for each `tile.block_m` sorted indices, including the padding.
    """
    sorted_index = get_program_rows(tile)
    row_mask = sorted_index < out.length
    row = tl.load(order_ptr + sorted_index, row_mask, 0)
    if is_anchor_side:
        center = choose_center(anchors, min(tile.block_n, 256))
        tl.store(out.center_id, center + 1, tl.program_id(0) == 0)
    else:
        center = tl.load(out.center_id) - 1
    is_centered = center >= 0

    squares = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    amax = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, matrix.dim, tile.block_n):
        x = _load_centered(matrix, anchors, row, start + tl.arange(0, tile.block_n)[None, :], row_mask, center)
        squares, amax = tl.fma(x, x, squares), tl.maximum(amax, tl.abs(x))
    half_squared_norm = 0.5 * tl.sum(squares, 1, keep_dims=True)
    is_finite = half_squared_norm < INF
    float16_scale, scale = compute_float16_scale_pair(tl.max(amax, 1, keep_dims=True))
    if matrix.inverse_norm is not None:
        is_finite &= tl.load(matrix.inverse_norm + row, row_mask, 0.0) < INF
        is_zero = is_zero_row(matrix, row, row_mask)
        scale *= tl.where(is_centered, 1.0, tl.load(matrix.inverse_norm + row, row_mask, 0.0))
        half_squared_norm = tl.where(is_centered, half_squared_norm, 0.5 * (1.0 - is_zero))
        if tile.distance == "cosine":  # a zero row counts as orthogonal to every row
            half_squared_norm += 0.5 * is_zero
    tl.store(out.index + sorted_index, row)
    if out.sorted_index is not None:
        tl.store(out.sorted_index + row, sorted_index, row_mask)
    tl.store(out.scale + sorted_index, tl.where(is_finite & row_mask, scale, 0.0))
    tl.store(
        out.half_squared_norm + sorted_index, tl.where(row_mask, tl.where(is_finite, half_squared_norm, -INF), INF)
    )

    for start in range(0, out.padded_dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        x = tl.where(is_finite, _load_centered(matrix, anchors, row, column, row_mask, center) * float16_scale, 0.0)
        lo_ptr = out.hi_lo + sorted_index.to(tl.int64) * (2 * out.padded_dim) + column
        mask = row_mask & (column < out.padded_dim)
        store_hi_lo(lo_ptr, out.padded_dim, x, mask, out.is_float32 or is_centered)


def allocate_split_rows(
    matrix: EmbeddingMatrix, row_count: int, center_id: torch.Tensor, is_float32: bool, tile: MatmulTile
) -> SplitRows:
    """Allocate an uninitialized `SplitRows` for `row_count` rows of `matrix`, padded for the matmul's `tile`."""
    data, block_size = matrix.data, max(tile.block_m, tile.block_n)
    padded_dim = cdiv(matrix.dim, tile.block_k) * tile.block_k
    padded_row_count = cdiv(row_count, block_size) * block_size
    return SplitRows(
        hi_lo=data.new_empty((row_count, 2 * padded_dim), dtype=torch.float16),
        padded_dim=padded_dim,
        length=row_count,
        sorted_index=data.new_empty(row_count, dtype=torch.int32) if row_count == matrix.length else None,
        index=data.new_empty(padded_row_count, dtype=torch.int32),
        scale=allocate_float32(data, padded_row_count),
        half_squared_norm=allocate_float32(data, padded_row_count),
        center_id=center_id,
        is_float32=tl.constexpr(is_float32),
    )


def split_rows(
    matrix: EmbeddingMatrix,
    anchors: EmbeddingMatrix,
    order: torch.Tensor,
    out: SplitRows,
    distance: str,
    tile: MatmulTile,
) -> SplitRows:
    """Split the rows `order` of `matrix` into `out`, and return `out`.

    Split the anchors before the candidates: their launch chooses the center of both sides.
    """
    data, block_size = matrix.data, max(tile.block_m, tile.block_n)
    # A program takes several rows, because on the anchor side each one also reads the sample of `choose_center`.
    row_tile = choose_distance_tile(data, distance, element_count=2048, max_rows=block_size, max_columns=512)
    arguments = matrix, anchors, order, out, matrix is anchors
    launch_without_fma(embeddings_split_kernel, len(out.index), row_tile, data, *arguments)
    return out


def split_anchors(
    anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, order: torch.Tensor, distance: str, tile: MatmulTile
) -> SplitRows:
    """Choose the center and split the rows `order` of `anchors`. Only the dtype of `candidates` is used."""
    data = anchors.data
    is_float32 = torch.float32 in (data.dtype, candidates.data.dtype)
    center_id = (data.new_empty if anchors.length else data.new_zeros)((), dtype=torch.int32)
    out = allocate_split_rows(anchors, anchors.length, center_id, is_float32, tile)
    return split_rows(anchors, anchors, order, out, distance, tile)


def split_anchors_and_candidates(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    orders: tuple[torch.Tensor, torch.Tensor | None],
    distance: str,
    tile: MatmulTile,
) -> tuple[SplitRows, SplitRows]:
    """Split `anchors` and `candidates` in their respective `orders`. `orders[1]` is None if `anchors is candidates`."""
    anchor_order, candidate_order = orders
    anchor_rows = split_anchors(anchors, candidates, anchor_order, distance, tile)
    if anchors is candidates:
        return anchor_rows, anchor_rows
    assert candidate_order is not None
    out = allocate_split_rows(candidates, candidates.length, anchor_rows.center_id, anchor_rows.is_float32.value, tile)
    return anchor_rows, split_rows(candidates, anchors, candidate_order, out, distance, tile)


@triton.jit
def get_hi_lo_offsets(rows: SplitRows) -> tl.tuple:
    """Return the `hi_lo_offsets` of common/matmul.py: all three passes if `rows` has lo parts, else only hi x hi."""
    first_pass = 0 if rows.is_float32 else tl.where(tl.load(rows.center_id) != 0, 0, 2)
    return rows.padded_dim, rows.padded_dim, first_pass


@triton.jit
def unscale_dot_products(
    accumulator: tl.tensor, anchors: SplitRows, candidates: SplitRows, row_start: tl.tensor, column_start: tl.tensor
) -> tl.tensor:
    """Return the dot products of a tile, by multiplying the matmul's `accumulator` by the scales of both sides."""
    accumulator *= tl.load(anchors.scale + row_start + tl.arange(0, accumulator.shape[0]))[:, None]
    return accumulator * tl.load(candidates.scale + column_start + tl.arange(0, accumulator.shape[1]))[None, :]
