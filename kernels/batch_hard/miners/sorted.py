"""Mining on tensor cores, with both sides sorted by label and without a B x B tensor.

After sorting, the positives lie in a band of the distance matrix, and the other tiles need no label comparison. Each
tile updates its anchors' keys (key_buffer.py) with an atomic minimum, whose result does not depend on the order of the
tiles. A non-finite candidate scores -inf, so it is mined and its NaN reaches the loss.

The rows are first split into float16 hi and lo parts (embeddings/gram.py). The cost is 2 B**2 D FLOPs, or three times
that for float32 or centered rows. refinement.py then checks the result.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from fusedloss.kernels.batch_hard.key_buffer import allocate_keys
from fusedloss.kernels.batch_hard.refinement import ApproximateKeys, refine_mined_keys
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import (
    MatmulTile,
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
from fusedloss.kernels.embeddings.gram import (
    SplitRows,
    allocate_split_rows,
    get_hi_lo_offsets,
    split_anchors,
    split_anchors_and_candidates,
    split_rows,
    unscale_dot_products,
)
from fusedloss.kernels.embeddings.keys import reduce_min_key
from fusedloss.kernels.embeddings.pairing import Labels, load_self_offset
from fusedloss.kernels.embeddings.sorting import ClassRanges, LabelSort, get_class_ranges, sort_by_label, sort_part
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.thresholds import get_thresholds


@triton.jit
def compute_same_class_mask(
    classes: ClassRanges, row: tl.tensor, row_mask: tl.tensor, column_start: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """Return the (block_m, block_n) mask of equal labels, for sorted anchors `row` and columns from `column_start`."""
    class_start = tl.load(classes.first + row, row_mask, 0)
    class_size = tl.load(classes.end + row, row_mask, 0) - class_start
    column_base, column_offset = split_column_indices(tile.block_n)
    index_in_class = column_base + (column_offset + (column_start - class_start)[:, None])
    return index_in_class.to(tl.uint32) < class_size[:, None].to(tl.uint32)  # unsigned, to test both bounds at once


@triton.jit
def load_band_bounds(classes: ClassRanges, row_start: tl.tensor, row_count: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """Return the start and end of the columns that contain all positives of the block of anchors at `row_start`."""
    band_start = tl.load(classes.first + row_start)
    return band_start, tl.load(classes.end + tl.minimum(row_start + tile.block_m, row_count) - 1)


@triton.jit
def _mine_tile(
    a: "Operand",
    c: "Operand",
    anchors: SplitRows,
    candidates: SplitRows,
    classes: ClassRanges,
    origin: tl.tuple,
    hi_lo_offsets: tl.tuple,
    key_row_ptr: tl.tensor,
    is_positive: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Update the keys at `key_row_ptr`, (B,), with the hardest positives or negatives of the tile at `origin`."""
    row_start, column_start = origin
    accumulator = matmul(
        a, c, row_start, column_start, 0, candidates.padded_dim // tile.block_k, "a b.T", tile, hi_lo_offsets
    )
    dot = unscale_dot_products(accumulator, anchors, candidates, row_start, column_start)
    row, column_offset = row_start + tl.arange(0, tile.block_m), tl.arange(0, tile.block_n)
    row_mask = row < anchors.length
    half_squared_norm = tl.load(candidates.half_squared_norm + column_start + column_offset)[None, :]
    anchor_index = tl.load(anchors.index + row)
    candidate_index = tl.load(candidates.index + column_start + column_offset)[None, :]
    is_same_class = compute_same_class_mask(classes, row, row_mask, column_start, tile)

    # |c|**2 / 2 - a.c ranks an anchor's candidates as their distances do. The minimum score is selected.
    if is_positive:
        score = tl.where(is_same_class, dot - tl.abs(half_squared_norm), INF)  # a non-finite row still scores -inf
    else:
        score = half_squared_norm - dot
        band_start, band_end = load_band_bounds(classes, row_start, anchors.length, tile)
        if (column_start < band_end) & (band_start < column_start + tile.block_n):  # few tiles contain a positive
            score = tl.where(is_same_class, INF, score)
    if classes.self_offset is not None and (is_positive or classes.self_label_may_differ):
        self_index = anchor_index + load_self_offset(classes.self_offset, anchor_index, row_mask)
        score = tl.where(candidate_index == self_index[:, None], INF, score)
    tl.atomic_min(key_row_ptr + anchor_index, reduce_min_key(score, candidate_index), row_mask, sem="relaxed")


@triton.jit
def batch_hard_mine_sorted_kernel(
    a: "Operand",
    c: "Operand",
    anchors: SplitRows,
    candidates: SplitRows,
    classes: ClassRanges,
    keys_ptr: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Update the approximate keys in the key buffer at `keys_ptr` with each anchor's hardest `candidates`.

    `a` and `c` are `anchors.hi_lo` and `candidates.hi_lo` as matmul operands.

    Grid: persistent programs. They share all tiles for the negatives, then the tiles of the band for the positives.
    """
    offsets, row_count, program_count = get_hi_lo_offsets(candidates), anchors.length, tl.num_programs(0)
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(row_count, candidates.length, tile), program_count, flatten=True
    ):
        origin = get_tile_origin(tile_index, row_count, candidates.length, tile)
        negative_keys_ptr = keys_ptr + row_count
        _mine_tile(a, c, anchors, candidates, classes, origin, offsets, negative_keys_ptr, is_positive=False, tile=tile)

    row_block_count = tl.cdiv(row_count, tile.block_m)
    split_count = tl.cdiv(program_count, row_block_count)  # splits each row block's band, so that no program is idle
    for work_index in range(tl.program_id(0), row_block_count * split_count, program_count):
        row_start = work_index % row_block_count * tile.block_m
        band_start, band_end = load_band_bounds(classes, row_start, row_count, tile)
        first_block = band_start // tile.block_n + work_index // row_block_count
        for column_block in range(first_block, tl.cdiv(band_end, tile.block_n), split_count):
            band_origin = row_start, column_block * tile.block_n
            _mine_tile(a, c, anchors, candidates, classes, band_origin, offsets, keys_ptr, is_positive=True, tile=tile)


@functools.cache
def make_mining_tile(tile: MatmulTile) -> MatmulTile:
    """Transpose `tile` if it uses descriptors, so that a thread holds fewer columns' norms, scales and indices."""
    if not tile.use_descriptors:
        return tile
    return dataclasses.replace(tile, block_m=tile.block_n, block_n=tile.block_m, num_stages=4, group_m=8)


def _choose_part_size(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, tile: MatmulTile) -> int:
    """Return how many `candidates` to mine at a time, in parts of equal size.

    A part fits in `batch_hard_max_part_bytes`, but may always have as many rows as `anchors`.
    """
    row_bytes = 4 * cdiv(anchors.dim, tile.block_k) * tile.block_k + 96  # `hi_lo`, plus the sort and the other fields
    max_part_size = get_thresholds().batch_hard_max_part_bytes // row_bytes
    return cdiv(candidates.length, cdiv(candidates.length, max(max_part_size, anchors.length)))


def _launch_miner(
    anchors: SplitRows, candidates: SplitRows, classes: ClassRanges, keys: Tensor, tile: MatmulTile
) -> None:
    operands = make_operands(anchors.hi_lo, candidates.hi_lo, "a b.T", tile)
    tile_count = count_tiles(anchors.length, candidates.length, tile)
    launch_matmul(batch_hard_mine_sorted_kernel, tile_count, tile, keys, *operands, anchors, candidates, classes, keys)


def _mine_all_candidates(
    anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, labels: Labels, distance: str, keys: Tensor, tile: MatmulTile
) -> ApproximateKeys:
    """Sort and split all `candidates`, and mine them into `keys` in one launch."""
    label_sort = sort_by_label(labels, anchors_are_candidates=anchors is candidates)
    orders = label_sort.anchors, label_sort.candidates
    anchor_rows, candidate_rows = split_anchors_and_candidates(anchors, candidates, orders, distance, tile)
    _launch_miner(anchor_rows, candidate_rows, get_class_ranges(label_sort, labels), keys, tile)
    return ApproximateKeys(
        keys=keys,
        squared_norms=anchor_rows.half_squared_norm,
        anchor_order=anchor_rows.index,
        candidate_order=candidate_rows.index,
        class_start=label_sort.first,
        class_end=label_sort.end,
    )


def _mine_in_parts(
    anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, labels: Labels, distance: str, keys: Tensor, tile: MatmulTile
) -> ApproximateKeys:
    """Sort, split and mine one part of `candidates` at a time into `keys`, reusing the same scratch memory."""
    part_size = _choose_part_size(anchors, candidates, tile)
    anchor_labels, anchor_order = labels.anchors.sort(stable=True)
    first, end = (torch.empty_like(anchor_order, dtype=torch.int32) for _ in range(2))
    part_order = anchor_order.new_empty(part_size)
    classes = get_class_ranges(LabelSort(anchor_order, part_order, first, end), labels)
    anchor_rows = split_anchors(anchors, candidates, anchor_order, distance, tile)
    part_rows = allocate_split_rows(candidates, part_size, anchor_rows.center_id, anchor_rows.is_float32.value, tile)
    for start in range(0, candidates.length, part_size):
        start = min(start, candidates.length - part_size)  # the last part may overlap, which changes no minimum
        order = sort_part(labels.candidates, start, anchor_labels, part_order, first, end)
        split_rows(candidates, anchors, order, part_rows, distance, tile)
        _launch_miner(anchor_rows, part_rows, classes, keys, tile)
    return ApproximateKeys(keys=keys, squared_norms=anchor_rows.half_squared_norm, anchor_order=anchor_rows.index)


def mine_sorted(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, labels: Labels, distance: str) -> Tensor:
    """Return a key buffer with the hardest positive and negative of each of `anchors`."""
    tile, keys = make_mining_tile(choose_matmul_tile(anchors.data, torch.float16)), allocate_keys(labels)
    has_one_part = _choose_part_size(anchors, candidates, tile) == candidates.length
    mine_candidates = _mine_all_candidates if has_one_part else _mine_in_parts
    approximate = mine_candidates(anchors, candidates, labels, distance, keys, tile)
    refine_mined_keys(anchors, candidates, labels, distance, approximate)
    return keys
