"""Distances and gradients of near pairs, computed from coordinate differences because a matmul cancels for them.

A pair is "near" if its distance is small relative to its norms (distances.py). Such pairs are rare and usually
concentrated in a few tiles, so these kernels search only the range of the tiles flagged in `AnchorChunk.near_flags`.
"""

import dataclasses
from typing import Literal

from torch import Tensor

from fusedloss.kernels.all_pairs.chunk import AnchorChunk, EmbeddingSet, GradAccumulator, is_near_pair
from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.embeddings.embedding_matrix import (
    UNDERFLOW_THRESHOLD,
    EmbeddingMatrix,
    compute_distance,
    is_zero_row,
    load_embeddings,
)
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import launch


@dataclasses.dataclass(frozen=True)
class NearPairTile:
    block_size: int  # one iteration takes block_size x block_size pairs
    block_dim: int  # and this many of their coordinates
    flag_block_size: int  # one element of `AnchorChunk.near_flags` covers flag_block_size x flag_block_size pairs
    distance: str


def _choose_near_pair_tile(matrix: EmbeddingMatrix, metric: str, matmul_tile: MatmulTile) -> NearPairTile:
    hardware = get_hardware(matrix.data)
    block_size, max_block_dim = (matmul_tile.block_m, 64) if hardware.backend == "interpreter" else (16, 32)
    block_dim = choose_block_size(matrix.dim, min(max_block_dim, hardware.max_block_size))
    return NearPairTile(min(block_size, matmul_tile.block_m), block_dim, matmul_tile.block_m, metric)


@triton.jit
def _find_flagged_range(
    flags_ptr: tl.tensor, flag_stride: tl.tensor, flag_count: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the half-open range of rows or columns that covers every nonzero flag among `flag_count` flags."""
    begin, end = tl.cast(flag_count, tl.int32), 0
    for start in range(0, flag_count, 256):
        index = start + tl.arange(0, 256)
        is_flagged = tl.load(flags_ptr + index * flag_stride, index < flag_count, 0) != 0
        begin = tl.minimum(begin, tl.min(tl.where(is_flagged, index, flag_count)))
        end = tl.maximum(end, tl.max((index + 1) * is_flagged))
    return begin * tile.flag_block_size, end * tile.flag_block_size


@triton.jit
def _load_differences(
    x: EmbeddingSet, i: tl.tensor, y: EmbeddingSet, j: tl.tensor, dim_start: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """Return `x[i] - y[j]` from coordinate `dim_start`, as (len(i), len(j), block_dim). `i` and `j` are input rows."""
    column = dim_start + tl.arange(0, tile.block_dim)[None, :]
    x_rows = load_embeddings(x.matrix, i[:, None], column, i[:, None] >= 0)
    return x_rows[:, None, :] - load_embeddings(y.matrix, j[:, None], column, j[:, None] >= 0)[None, :, :]


@triton.jit
def _compute_squared_distances(
    anchors: EmbeddingSet, i: tl.tensor, candidates: EmbeddingSet, j: tl.tensor, scale: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """Return `|scale * (anchors[i] - candidates[j])|**2`, as (len(i), len(j))."""
    squares = tl.full([tile.block_size, tile.block_size], 0, tl.float32)
    for start in range(0, anchors.matrix.dim, tile.block_dim):
        difference = _load_differences(anchors, i, candidates, j, start, tile) * scale
        squares += tl.sum(difference * difference, 2)
    return squares


@triton.jit
def _store_zero_anchor_distances(
    anchors: EmbeddingSet, i: tl.tensor, chunk: AnchorChunk, row: tl.tensor, tile: tl.constexpr
) -> None:
    """Set the distances from a zero anchor to far unit rows to exactly 1. The centered matmul rounds them unequally."""
    is_zero = is_zero_row(anchors.matrix, i, row < chunk.row_count)
    if tl.max(is_zero) > 0:
        for start in range(tl.program_id(1) * tile.block_size, chunk.stride, tl.num_programs(1) * tile.block_size):
            block_ptr = chunk.distances + row[:, None].to(tl.int64) * chunk.stride + start
            distance_ptr = block_ptr + tl.arange(0, tile.block_size)
            tl.store(distance_ptr, 1.0, (is_zero[:, None] > 0) & (tl.load(distance_ptr) > 0))


@triton.jit
def all_pairs_refine_kernel(
    anchors: EmbeddingSet, candidates: EmbeddingSet, chunk: AnchorChunk, tile: tl.constexpr
) -> None:
    """Replace the marker of each near pair in `chunk.distances` by its exact distance, with the sign bit set.

    If rows are normalized, also correct the far distances of zero anchors, in all tiles.

    Grid: (blocks of `tile.block_size` anchors, programs that divide the columns of a block).
    """
    row_start, tiles_n = tl.program_id(0) * tile.block_size, chunk.stride // tile.flag_block_size
    begin, end = _find_flagged_range(chunk.near_flags + row_start // tile.flag_block_size * tiles_n, 1, tiles_n, tile)
    row = row_start + tl.arange(0, tile.block_size)
    i = tl.load(anchors.split.index + chunk.start + row)
    if anchors.matrix.inverse_norm is not None:
        _store_zero_anchor_distances(anchors, i, chunk, row, tile)
    for column_start in range(begin + tl.program_id(1) * tile.block_size, end, tl.num_programs(1) * tile.block_size):
        column = column_start + tl.arange(0, tile.block_size)
        distance_ptr = chunk.distances + row[:, None].to(tl.int64) * chunk.stride + column[None, :]
        is_near = is_near_pair(tl.load(distance_ptr))
        if tl.max(is_near.to(tl.int32)) > 0:
            j = tl.load(candidates.split.index + column)
            squares = _compute_squared_distances(anchors, i, candidates, j, 1.0, tile)
            pair_i, pair_j = i[:, None] + 0 * j[None, :], j[None, :] + 0 * i[:, None]
            # Adding 0 * squares turns an overflow into NaN.
            distance, _ = compute_distance(
                squares + 0.0 * squares, anchors.matrix, pair_i, candidates.matrix, pair_j, is_near, tile
            )
            if tile.distance == "euclidean":  # the distance may be representable although its square underflows
                is_tiny = is_near & (squares < UNDERFLOW_THRESHOLD)
                if tl.max(is_tiny.to(tl.int32)) > 0:
                    scaled_squares = _compute_squared_distances(
                        anchors, i, candidates, j, 1 / UNDERFLOW_THRESHOLD, tile
                    )
                    distance = tl.where(is_tiny, tl.sqrt_rn(scaled_squares) * UNDERFLOW_THRESHOLD, distance)
            signed_distance = (distance.to(tl.uint32, bitcast=True) | 0x80000000).to(tl.float32, bitcast=True)
            tl.store(distance_ptr, signed_distance, is_near)


def refine_distances(
    anchors: EmbeddingSet, candidates: EmbeddingSet, chunk: AnchorChunk, metric: str, matmul_tile: MatmulTile
) -> None:
    """Compute the distances of the pairs that `chunk.distances` marks as near."""
    tile = _choose_near_pair_tile(anchors.matrix, metric, matmul_tile)
    grid = cdiv(chunk.row_count, tile.block_size), min(8, get_hardware(chunk.distances).num_sms)
    launch(all_pairs_refine_kernel, grid, chunk.distances, anchors, candidates, chunk, tile, enable_fp_fusion=False)


@triton.jit
def _accumulate_near_pairs(
    x: EmbeddingSet,
    y: EmbeddingSet,
    chunk: AnchorChunk,
    coefficients: tl.tensor,
    weighted_sums: tl.tensor,
    x_is_anchor: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Sum along the rows of `chunk` if `x_is_anchor`, else along its columns, for this program's block of `x`."""
    x_start, tiles_n = tl.program_id(0) * tile.block_size, chunk.stride // tile.flag_block_size
    if x_is_anchor:
        begin, end = _find_flagged_range(chunk.near_flags + x_start // tile.flag_block_size * tiles_n, 1, tiles_n, tile)
    else:
        tiles_m = tl.cdiv(chunk.row_count, tile.flag_block_size)
        begin, end = _find_flagged_range(chunk.near_flags + x_start // tile.flag_block_size, tiles_n, tiles_m, tile)
    x_index = x_start + tl.arange(0, tile.block_size)  # relative to the chunk
    x_sorted_row = x_index + (chunk.start if x_is_anchor else 0)
    i = tl.load(x.split.index + x_sorted_row)
    for y_start in range(begin, end, tile.block_size):
        y_index = y_start + tl.arange(0, tile.block_size)
        if x_is_anchor:
            offset = x_index[:, None].to(tl.int64) * chunk.stride + y_index[None, :]
        else:
            offset = y_index[None, :].to(tl.int64) * chunk.stride + x_index[:, None]
        is_near = is_near_pair(tl.load(chunk.distances + offset))
        if tl.max(is_near.to(tl.int32)) > 0:
            g = tl.load(coefficients + offset, is_near, 0.0)[:, :, None]
            j = tl.load(y.split.index + y_index + (0 if x_is_anchor else chunk.start))
            for start in range(tl.program_id(1) * tile.block_dim, x.matrix.dim, tl.num_programs(1) * tile.block_dim):
                terms = tl.where(is_near[:, :, None], g * _load_differences(x, i, y, j, start, tile), 0.0)
                column = start + tl.arange(0, tile.block_dim)[None, :]
                sums_ptr = weighted_sums + x_sorted_row[:, None].to(tl.int64) * x.split.padded_dim + column
                tl.atomic_add(sums_ptr, -tl.sum(terms, 1), column < x.matrix.dim, sem="relaxed")


@triton.jit
def all_pairs_near_gradient_kernel(
    x: EmbeddingSet,
    y: EmbeddingSet,
    chunk: AnchorChunk,
    coefficients: tl.tensor,
    weighted_sums: tl.tensor,
    x_role: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Subtract `coefficient * (x[i] - y[j])` from `weighted_sums[i]` for each near pair of `x[i]` and `y[j]`.

    That adds it to the gradient, in which `GradAccumulator.weighted_sums` is negated. `coefficients` is
    `PairCoefficients.matrix`. `x_role` says whether `x` holds the "anchors", the "candidates" or "both". `y` is the
    other set.

    Grid: (blocks of `tile.block_size` rows of `x`, programs that divide their coordinates).
    """
    if x_role != "candidates":
        _accumulate_near_pairs(x, y, chunk, coefficients, weighted_sums, True, tile)
    if x_role == "both":
        tl.debug_barrier()  # fixes the order in which two threads add to one element
    if x_role != "anchors":
        _accumulate_near_pairs(x, y, chunk, coefficients, weighted_sums, False, tile)


def add_near_gradient(
    x: EmbeddingSet,
    y: EmbeddingSet,
    chunk: AnchorChunk,
    coefficients: Tensor,
    accumulator: GradAccumulator,
    x_role: Literal["anchors", "candidates", "both"],
    metric: str,
    matmul_tile: MatmulTile,
) -> None:
    """Add the near pairs of `chunk` to `accumulator`, which holds the gradient with respect to `x`."""
    tile = _choose_near_pair_tile(x.matrix, metric, matmul_tile)
    row_count = x.matrix.length if x_role == "candidates" else chunk.row_count
    grid = cdiv(row_count, tile.block_size), min(4, cdiv(x.matrix.dim, tile.block_dim))
    arguments = x, y, chunk, coefficients, accumulator.weighted_sums, x_role, tile
    launch(all_pairs_near_gradient_kernel, grid, coefficients, *arguments, enable_fp_fusion=False)
