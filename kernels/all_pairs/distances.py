"""The distances from a chunk of anchors to all candidates, computed with one matmul.

Tensor cores compute |a|**2 + |c|**2 - 2 a.c. That expression cancels for a "near" pair, whose distance is small
relative to its norms, so this kernel only marks such pairs and near_pairs.py recomputes them. Other pairs are "far".

The losses compare distances, so equal candidates must get bitwise equal distances in every column. Keep the order of
each sum, and the classification as near or far, independent of a pair's position in the matrix.
"""

from fusedloss.kernels.all_pairs.chunk import AnchorChunk, EmbeddingSet, load_self_column
from fusedloss.kernels.all_pairs.near_pairs import refine_distances
from fusedloss.kernels.common.math import INF, positive_sqrt
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    count_tiles,
    count_tiles_on_device,
    get_tile_origin,
    launch_matmul,
    make_operands,
    segmented_matmul,
)
from fusedloss.kernels.embeddings.embedding_matrix import UNDERFLOW_THRESHOLD
from fusedloss.kernels.embeddings.gram import SplitRows, get_hi_lo_offsets, unscale_dot_products
from fusedloss.kernels.runtime.language import tl, triton

# A pair is near if |a - c|**2 <= NEAR_PAIR_RATIO * (|a|**2 + |c|**2). Canceling more than five bits would exceed the
# float32 tolerance.
NEAR_PAIR_RATIO = tl.constexpr(1 / 32)


@triton.jit
def all_pairs_distances_kernel(
    anchor_hi_lo: "Operand",
    candidate_hi_lo: "Operand",
    anchors: SplitRows,
    candidates: SplitRows,
    chunk: AnchorChunk,
    metric: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Multiply `anchor_hi_lo` by `candidate_hi_lo`, and store `chunk.distances` and `chunk.near_flags`.

    The stored value is the distance for a far pair, -1 for a near pair, and 0 for padding and for an anchor itself.
    A pair is also marked as near if it has a non-finite row, or if its squared distance may have underflowed.

    Grid: any number of persistent programs, which loop over the tiles of the chunk.
    """
    k_steps = candidates.padded_dim // tile.block_k
    for tile_index in range(
        tl.program_id(0), count_tiles_on_device(chunk.row_count, candidates.length, tile), tl.num_programs(0)
    ):
        row_start, column_start = get_tile_origin(tile_index, chunk.row_count, candidates.length, tile)
        offsets = get_hi_lo_offsets(candidates)
        scaled_dots = segmented_matmul(
            anchor_hi_lo, candidate_hi_lo, chunk.start + row_start, column_start, 0, k_steps, "a b.T", tile, offsets
        )
        row, column = row_start + tl.arange(0, tile.block_m), column_start + tl.arange(0, tile.block_n)
        anchor_half_norms = tl.load(anchors.half_squared_norm + chunk.start + row)[:, None]
        half_norms = anchor_half_norms + tl.load(candidates.half_squared_norm + column)[None, :]  # +inf in the padding
        dots = unscale_dot_products(scaled_dots, anchors, candidates, chunk.start + row_start, column_start)
        half_square = half_norms - dots
        is_pair = (half_norms < INF) & (column[None, :] != load_self_column(anchors, candidates, chunk, row)[:, None])
        is_near = is_pair & (half_square <= NEAR_PAIR_RATIO * half_norms + UNDERFLOW_THRESHOLD)
        distance = half_square if metric == "cosine" else 2 * half_square
        if metric == "euclidean":
            distance = positive_sqrt(distance)
        distance_ptr = chunk.distances + row[:, None].to(tl.int64) * chunk.stride + column[None, :]
        tl.store(distance_ptr, tl.where(is_near, -1.0, tl.where(is_pair, distance, 0.0)))
        flag_row_ptr = chunk.near_flags + row_start // tile.block_m * (chunk.stride // tile.block_n)
        tl.store(flag_row_ptr + column_start // tile.block_n, tl.max(is_near.to(tl.int32)))


def compute_distances(
    anchors: EmbeddingSet, candidates: EmbeddingSet, chunk: AnchorChunk, metric: str, tile: MatmulTile
) -> None:
    """Fill `chunk.distances`, including the near pairs, and `chunk.near_flags`."""
    operands = make_operands(anchors.split.hi_lo, candidates.split.hi_lo, "a b.T", tile)
    arguments = *operands, anchors.split, candidates.split, chunk, metric
    tile_count = count_tiles(chunk.row_count, chunk.stride, tile)
    launch_matmul(all_pairs_distances_kernel, tile_count, tile, chunk.distances, *arguments)
    refine_distances(anchors, candidates, chunk, metric, tile)
