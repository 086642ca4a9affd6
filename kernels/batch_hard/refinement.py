"""Exact mining, from coordinate differences, of the anchors for which a tensor-core miner may be wrong.

Those miners rank the candidates c of anchor a by |a|**2 + |c|**2 - 2 a.c, with rows taken relative to the center
(embeddings/gram.py). The error is a small fraction of |a|**2 plus a small fraction of the squared distance. The norms
of other rows do not matter: a candidate that nearly ties with the mined one is about as far from the anchor, so its
norm is at most |a| plus that distance. A mined positive or negative is therefore uncertain only if its squared distance
is small relative to |a|**2.

An uncertain negative costs a pass over all candidates. An uncertain positive costs a pass over its class if
`ApproximateKeys` has a `candidate_order`, and else over all labels and the tiles that contain a positive. If there is
neither, the kernel reads only each anchor's keys, norm and index.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch

from fusedloss.kernels.batch_hard.key_buffer import APPROXIMATE, EXACT, POSITIVE, TRANSPOSED, get_key_row_ptr
from fusedloss.kernels.batch_hard.miners.direct import compute_exact_keys
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.embeddings.embedding_matrix import DistanceTile, EmbeddingMatrix
from fusedloss.kernels.embeddings.keys import NO_KEY, unpack_score
from fusedloss.kernels.embeddings.pairing import Labels
from fusedloss.kernels.runtime.hardware import Hardware, cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch

# A non-finite row's `SplitRows.half_squared_norm` is -inf. miners/symmetric.py clamps it to this value in the scores of
# the negatives, because -inf plus the padding's +inf would be NaN.
NON_FINITE_NORM = tl.constexpr(torch.finfo(torch.float32).min)


def compute_refinement_threshold(dim: int) -> float:
    """Return the fraction of |a|**2 below which tensor cores cannot rank a squared distance to a relative 1e-4.

    The constant covers the 22 bits of the operands and float32's rounding. The term in `dim` covers the tensor cores,
    which truncate a few units in the last place for every 16 products that they add. Two nearly tied candidates lose
    nearly the same amount, and only the difference can swap them, so only the difference is covered: a bound on the
    total error, like any fraction above one half, would refine every anchor at a large `dim`. The difference is largest
    for candidates on the line from the center through the anchor. There the relative error may exceed 1e-4 if `dim` is
    over 1024: docs/accuracy.md states the limit.
    """
    return min(1 / 32 + dim / 8192, 0.5)


class ApproximateKeys(NamedTuple):
    """The result of a tensor-core miner, with the order of each side that it sorted by label."""

    keys: Pointer  # the key buffer: see key_buffer.py, which also defines `side` and the kinds of key
    # (B,), float32, in `anchor_order`: |a|**2, which turns a score into a squared distance. A miner may halve both.
    squared_norms: Pointer
    anchor_order: Pointer | None = None  # int32: the input row at each sorted index; None if the side is not sorted
    candidate_order: Pointer | None = None
    class_start: Pointer | None = None  # `ClassRanges.first` and `.end`; None if `candidate_order` is None
    class_end: Pointer | None = None
    has_transposed_keys: tl.constexpr = tl.constexpr(False)  # if True, all scores already include |a|**2


@dataclasses.dataclass(frozen=True)
class _RefinementTile(DistanceTile):
    """A program checks `window_size` anchors, and mines `block_m` of them against `block_candidates` at a time."""

    block_candidates: int
    window_size: int


@triton.jit
def _load_row_index(order_ptr: tl.tensor, sorted_index: tl.tensor, matrix: EmbeddingMatrix) -> tl.tensor:
    """Return the row of `matrix` at `sorted_index`, or an out-of-bounds row if `sorted_index` is out of bounds."""
    if order_ptr is None:
        row = sorted_index
    else:
        row = tl.load(order_ptr + sorted_index, sorted_index < matrix.length, matrix.length)
    return row


@triton.jit
def _refine_anchors(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    approximate: ApproximateKeys,
    sorted_index: tl.tensor,
    side: tl.tensor,
    split_index: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Update the exact keys on one `side` of the anchors at `sorted_index`, from one split of the candidates.

    The split consists of block `split_index` and every `tl.num_programs(1)`-th block after it.
    """
    row_mask, row = sorted_index < anchors.length, _load_row_index(approximate.anchor_order, sorted_index, anchors)
    label = tl.load(labels.anchors + row, row_mask, 0)[:, None]
    begin, end = 0, candidates.length
    if approximate.class_start is not None:
        begin = tl.where(side == POSITIVE, tl.min(tl.load(approximate.class_start + sorted_index, row_mask, end)), 0)
        end = tl.where(side == POSITIVE, tl.max(tl.load(approximate.class_end + sorted_index, row_mask, 0)), end)
    for start in range(begin + split_index * tile.block_candidates, end, tl.num_programs(1) * tile.block_candidates):
        column = start + tl.arange(0, tile.block_candidates)
        candidate = _load_row_index(approximate.candidate_order, column, candidates)[None, :]
        is_same_label = label == tl.load(labels.candidates + candidate, candidate < candidates.length, 0)
        # Skip a tile without a candidate on this side: most tiles contain no positive.
        if tl.max((row_mask[:, None] & (is_same_label == (side == POSITIVE))).to(tl.int32)) > 0:
            positive_key, negative_key = compute_exact_keys(
                anchors, candidates, labels, label, row[:, None], candidate, tile
            )
            key_ptr = get_key_row_ptr(approximate.keys, anchors, side, EXACT) + row
            tl.atomic_min(key_ptr, tl.where(side == POSITIVE, positive_key, negative_key), row_mask, sem="relaxed")


@triton.jit
def batch_hard_refine_kernel(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    approximate: ApproximateKeys,
    threshold: float,
    tile: tl.constexpr,
) -> None:
    """Write an exact key to `approximate.keys` wherever the mined squared distance is below `threshold * |a|**2`.

    Grid: (windows of `tile.window_size` anchors, splits of the candidates). The splits take blocks of
    `tile.block_candidates` round-robin.
    """
    sorted_index = tl.program_id(0) * tile.window_size + tl.arange(0, tile.window_size)
    row_mask, row = sorted_index < anchors.length, _load_row_index(approximate.anchor_order, sorted_index, anchors)
    squared_norm = tl.load(approximate.squared_norms + sorted_index, row_mask, 0.0)
    for side in range(2):
        key = tl.load(get_key_row_ptr(approximate.keys, anchors, side, APPROXIMATE) + row, row_mask, NO_KEY)
        if approximate.has_transposed_keys:
            transposed_ptr = get_key_row_ptr(approximate.keys, anchors, side, TRANSPOSED) + row
            key = tl.minimum(key, tl.load(transposed_ptr, row_mask, NO_KEY))
        score = unpack_score(key)
        squared_distance = tl.where(side == POSITIVE, -score, score)
        if not approximate.has_transposed_keys:
            squared_distance = squared_norm + squared_distance
        # A non-finite row scores at most this. It needs no refinement, since it must stay the mined row.
        non_finite_score = NON_FINITE_NORM / 2 if approximate.has_transposed_keys else -INF
        is_uncertain = ((squared_distance < threshold * squared_norm) & (score > non_finite_score)).to(tl.int32)
        for group in range(tl.cdiv(tl.sum(is_uncertain), tile.block_m)):
            # Compaction: the offset of the r-th uncertain anchor is the number of prefix sums that are at most r.
            rank = group * tile.block_m + tl.arange(0, tile.block_m)
            offset = tl.sum((tl.cumsum(is_uncertain, 0)[None, :] <= rank[:, None]).to(tl.int32), 1)
            uncertain_index = tl.where(
                offset < tile.window_size, tl.program_id(0) * tile.window_size + offset, anchors.length
            )
            # A small class lies entirely in split 0, so each group assigns that split to a different program.
            split_index = (tl.program_id(1) + group) % tl.num_programs(1)
            _refine_anchors(anchors, candidates, labels, approximate, uncertain_index, side, split_index, tile)


@functools.lru_cache(256)
def _choose_refinement_tile(hardware: Hardware, dim: int, distance: str) -> _RefinementTile:
    block_m, max_block_n, element_count = (32, 128, 1 << 20) if hardware.backend == "interpreter" else (16, 32, 1 << 13)
    block_n = choose_block_size(dim, max_block_n)
    sizes = block_m, block_n, min(element_count // (block_m * block_n), 256), 512
    block_m, block_n, block_candidates, window_size = (min(size, hardware.max_block_size) for size in sizes)
    return _RefinementTile(block_m, block_n, distance, block_candidates, window_size)


def refine_mined_keys(
    anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, labels: Labels, distance: str, approximate: ApproximateKeys
) -> None:
    """Write an exact key to `approximate.keys` for each uncertain positive and negative."""
    hardware = get_hardware(approximate.keys)
    tile = _choose_refinement_tile(hardware, anchors.dim, distance)
    window_count = cdiv(anchors.length, tile.window_size)
    # Enough splits to fill the GPU, and to parallelize the work of a single uncertain anchor.
    split_count = max(cdiv(2 * hardware.num_sms, window_count), min(16, hardware.num_sms))
    grid = window_count, min(split_count, cdiv(candidates.length, tile.block_candidates))
    arguments = anchors, candidates, labels, approximate, compute_refinement_threshold(anchors.dim), tile
    # `launch_without_fma` explains why fusion is disabled.
    launch(batch_hard_refine_kernel, grid, approximate.keys, *arguments, num_warps=8, enable_fp_fusion=False)
