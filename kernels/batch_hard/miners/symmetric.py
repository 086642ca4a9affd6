"""Mining of a batch against itself from half the distance matrix: a tile updates the keys of its rows and its columns.

A score here is half the squared distance, including the norms of both rows, so that it is valid for either as the
anchor. Otherwise this is the method of sorted.py, with half the matmul work and a second reduction in each tile.

The three products of hi and lo parts (embeddings/gram.py) are added in an order that depends on which operand a row
belongs to, so equal candidates have bitwise equal scores only within one operand. An anchor therefore has an
`APPROXIMATE` key from the tiles in which it is a row, and a `TRANSPOSED` key from those in which it is a column.
`load_final_key` in key_buffer.py compares the two by their exact distances.
"""

import torch
from torch import Tensor

from fusedloss.kernels.batch_hard.key_buffer import (
    APPROXIMATE,
    NEGATIVE,
    POSITIVE,
    TRANSPOSED,
    allocate_keys,
    get_key_row_ptr,
)
from fusedloss.kernels.batch_hard.miners.sorted import compute_same_class_mask, load_band_bounds, make_mining_tile
from fusedloss.kernels.batch_hard.refinement import NON_FINITE_NORM, ApproximateKeys, refine_mined_keys
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import (
    Operand,
    choose_matmul_tile,
    count_tiles,
    count_tiles_on_device,
    get_tile_origin,
    launch_matmul,
    make_operands,
    matmul,
    split_column_indices,
)
from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix
from fusedloss.kernels.embeddings.gram import SplitRows, split_anchors, unscale_dot_products
from fusedloss.kernels.embeddings.keys import reduce_min_key
from fusedloss.kernels.embeddings.pairing import Labels
from fusedloss.kernels.embeddings.sorting import ClassRanges, get_class_ranges, sort_by_label
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.thresholds import get_thresholds


@triton.jit
def _mine_rows_and_columns(
    a: "Operand",
    c: "Operand",
    anchors: SplitRows,
    classes: ClassRanges,
    origin: tl.tuple,
    keys_ptr: tl.tensor,
    side: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Update the keys on one `side` of both the rows and the columns of the tile at `origin`."""
    row_start, column_start = origin
    hi_lo_offsets = anchors.padded_dim, anchors.padded_dim, 0  # float32 rows always take all three passes
    accumulator = matmul(
        a, c, row_start, column_start, 0, anchors.padded_dim // tile.block_k, "a b.T", tile, hi_lo_offsets
    )
    dot = unscale_dot_products(accumulator, anchors, anchors, row_start, column_start)
    row, column = row_start + tl.arange(0, tile.block_m), column_start + tl.arange(0, tile.block_n)
    row_norm = tl.load(anchors.half_squared_norm + row)[:, None]
    column_norm = tl.load(anchors.half_squared_norm + column)[None, :]
    row_index, column_index = tl.load(anchors.index + row), tl.load(anchors.index + column)
    is_same_class = compute_same_class_mask(classes, row, row < anchors.length, column_start, tile)

    if side == POSITIVE:
        column_base, column_offset = split_column_indices(tile.block_n)
        is_off_diagonal = column_base != (row - column_start)[:, None] - column_offset
        score = tl.where(is_same_class & is_off_diagonal, dot - tl.abs(column_norm) - tl.abs(row_norm), INF)
    else:
        score = tl.maximum(column_norm, NON_FINITE_NORM) - dot + tl.maximum(row_norm, NON_FINITE_NORM)
        # The blocks of `_get_half_matrix_origin` are square, so a tile may start after the last row.
        clamped_row_start = tl.minimum(row_start, anchors.length - 1)
        band_start, band_end = load_band_bounds(classes, clamped_row_start, anchors.length, tile)
        if (column_start < band_end) & (band_start < column_start + tile.block_n):  # few tiles contain a positive
            score = tl.where(is_same_class, INF, score)
    row_keys_ptr = get_key_row_ptr(keys_ptr, anchors, side, APPROXIMATE)
    column_keys_ptr = get_key_row_ptr(keys_ptr, anchors, side, TRANSPOSED)
    tl.atomic_min(
        row_keys_ptr + row_index, reduce_min_key(score, column_index[None, :]), row < anchors.length, sem="relaxed"
    )
    tl.atomic_min(
        column_keys_ptr + column_index,
        reduce_min_key(score, row_index[:, None], axis=0),
        column < anchors.length,
        sem="relaxed",
    )


@triton.jit
def _get_half_matrix_origin(
    tile_index: tl.tensor, block_count: tl.tensor, block_size: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """Return the origin of tile `tile_index`, in a schedule that covers only one of blocks (i, j) and (j, i).

    The matrix has `block_count` x `block_count` square blocks of `block_size`. Each row of blocks takes those from the
    diagonal to the right, wrapping around, so that all rows are equally long. If `block_count` is even, each row in the
    upper half takes one extra block; those are scheduled last.
    """
    height, width = block_count * block_size, (block_count + 1) // 2 * block_size
    is_extra = tile_index >= count_tiles_on_device(height, width, tile)
    tile_index -= tl.where(is_extra, count_tiles_on_device(height, width, tile), 0)
    row_start, column_offset = get_tile_origin(
        tile_index, tl.where(is_extra, width, height), tl.where(is_extra, block_size, width), tile
    )
    column_start = row_start // block_size * block_size + tl.where(is_extra, width, 0) + column_offset
    return row_start, tl.where(column_start < height, column_start, column_start - height)


@triton.jit
def batch_hard_mine_symmetric_kernel(
    a: "Operand", c: "Operand", anchors: SplitRows, classes: ClassRanges, keys_ptr: tl.tensor, tile: tl.constexpr
) -> None:
    """Update the approximate and transposed keys in the key buffer at `keys_ptr` with each anchor's hardest candidates.

    `a` and `c` are both `anchors.hi_lo`, as the two matmul operands.

    Grid: persistent programs. They share half of all tiles for the negatives, then half the band for the positives.
    """
    block_size: tl.constexpr = max(tile.block_m, tile.block_n)
    row_count, program_count = anchors.length, tl.num_programs(0)
    block_count = tl.cdiv(row_count, block_size)
    tile_count = count_tiles_on_device(block_size, block_size, tile) * (
        block_count.to(tl.int64) * (block_count + 1) // 2
    ).to(tl.int32)
    for tile_index in tl.range(tl.program_id(0), tile_count, program_count, flatten=True):
        origin = _get_half_matrix_origin(tile_index, block_count, block_size, tile)
        _mine_rows_and_columns(a, c, anchors, classes, origin, keys_ptr, NEGATIVE, tile)

    row_block_count = tl.cdiv(row_count, tile.block_m)
    split_count = tl.cdiv(program_count, row_block_count)  # splits each row block's band, so that no program is idle
    # The last programs come first, because they had one tile less in the loop above.
    for work_index in range(program_count - 1 - tl.program_id(0), row_block_count * split_count, program_count):
        row_start = work_index % row_block_count * tile.block_m
        _band_start, band_end = load_band_bounds(classes, row_start, row_count, tile)
        first_block = row_start // tile.block_n + work_index // row_block_count
        for column_block in range(first_block, tl.cdiv(band_end, tile.block_n), split_count):
            band_origin = row_start, column_block * tile.block_n
            _mine_rows_and_columns(a, c, anchors, classes, band_origin, keys_ptr, POSITIVE, tile)


def should_mine_symmetric(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix) -> bool:
    """Return True if `anchors` is a large float32 batch that is mined against itself.

    16-bit rows usually take one matmul instead of three, and half of that saves too little. On a GPU with tensor memory
    the kernel would spill registers.
    """
    hardware, thresholds = get_hardware(anchors.data), get_thresholds()
    min_rows, min_dim = thresholds.batch_hard_symmetric_min_rows, thresholds.batch_hard_symmetric_min_dim
    is_large = anchors.length >= min_rows and anchors.dim >= min_dim
    return anchors is candidates and is_large and anchors.data.dtype == torch.float32 and not hardware.has_tensor_memory


def mine_symmetric(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, labels: Labels, distance: str) -> Tensor:
    """Return a key buffer, with transposed keys, of the hardest positive and negative of each of `anchors`."""
    tile = make_mining_tile(choose_matmul_tile(anchors.data, torch.float16))
    keys = allocate_keys(labels, has_transposed_keys=True)
    label_sort = sort_by_label(labels, anchors_are_candidates=True)
    anchor_rows = split_anchors(anchors, candidates, label_sort.anchors, distance, tile)
    operands = make_operands(anchor_rows.hi_lo, anchor_rows.hi_lo, "a b.T", tile)
    arguments = *operands, anchor_rows, get_class_ranges(label_sort, labels), keys
    tile_count = count_tiles(anchors.length, anchors.length, tile)
    launch_matmul(batch_hard_mine_symmetric_kernel, tile_count, tile, keys, *arguments)
    approximate = ApproximateKeys(
        keys=keys,
        squared_norms=anchor_rows.half_squared_norm,
        anchor_order=anchor_rows.index,
        candidate_order=anchor_rows.index,
        class_start=label_sort.first,
        class_end=label_sort.end,
        has_transposed_keys=tl.constexpr(True),
    )
    refine_mined_keys(anchors, candidates, labels, distance, approximate)
    return keys
