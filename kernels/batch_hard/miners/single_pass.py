"""Mining of a few anchors against many `ref_embeddings`, in one pass over the unsorted candidates.

sorted.py first sorts the candidates and writes them as float16 hi and lo parts, which is worthwhile only if many
anchors use each candidate. Here tiles are centered (embeddings/gram.py) in registers and multiplied with float32
accuracy. That at least doubles the tensor cores' time, but reads the candidates once and stores no copy of them.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from fusedloss.kernels.batch_hard.key_buffer import allocate_keys
from fusedloss.kernels.batch_hard.miners.direct import reduce_hardest_keys
from fusedloss.kernels.batch_hard.refinement import ApproximateKeys, refine_mined_keys
from fusedloss.kernels.common.matmul import MatmulTile, choose_matmul_tile, count_tiles
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix, load_embeddings
from fusedloss.kernels.embeddings.gram import choose_center
from fusedloss.kernels.embeddings.pairing import Labels
from fusedloss.kernels.runtime.hardware import Hardware, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import launch
from fusedloss.kernels.runtime.thresholds import get_thresholds


@triton.jit
def _compute_centered_squared_norms(
    anchors: EmbeddingMatrix, row: tl.tensor, center: tl.tensor, block_size: tl.constexpr
) -> tl.tensor:
    """Return the squared distance of each anchor `row` from anchor `center`, or from the origin if `center` is -1."""
    squares = tl.full([row.shape[0], block_size], 0, tl.float32)
    for start in range(0, anchors.dim, block_size):
        column = start + tl.arange(0, block_size)[None, :]
        a = load_embeddings(anchors, row, column, row < anchors.length)
        a -= load_embeddings(anchors, center, column, center >= 0)
        squares = tl.fma(a, a, squares)
    return tl.sum(squares, 1)


@triton.jit
def batch_hard_mine_single_pass_kernel(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    keys_ptr: tl.tensor,
    squared_norms_ptr: tl.tensor,
    is_cosine: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Update the approximate keys in the key buffer at `keys_ptr` with the hardest candidates of one tile.

    Also store the squared norms of the centered anchors at `squared_norms_ptr`, (B,) float32, for the refinement.

    Grid: one program for each tile of anchors by candidates. Consecutive programs share their candidates.
    """
    row_block_count = tl.cdiv(anchors.length, tile.block_m)
    row_start = tl.program_id(0) % row_block_count * tile.block_m
    column_start = tl.program_id(0) // row_block_count * tile.block_n
    row, candidate = row_start + tl.arange(0, tile.block_m), column_start + tl.arange(0, tile.block_n)
    center = tl.full([1, 1], 0, tl.int32) + choose_center(anchors, 4 * tile.block_k)
    dot = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    squares = tl.full([tile.block_n, tile.block_k], 0, tl.float32)
    for start in range(0, anchors.dim, tile.block_k):
        column = start + tl.arange(0, tile.block_k)[None, :]
        # A masked load instead of `tl.where` would spill registers on sm_80.
        origin = tl.where(center >= 0, load_embeddings(anchors, tl.maximum(center, 0), column, column >= 0), 0.0)
        a = load_embeddings(anchors, row[:, None], column, row[:, None] < anchors.length) - origin
        c = load_embeddings(candidates, candidate[:, None], column, candidate[:, None] < candidates.length) - origin
        dot = tl.dot(a, tl.trans(c), dot, input_precision=tile.precision)
        squares = tl.fma(c, c, squares)
    score = tl.sum(squares, 1)[None, :] - 2 * dot  # the squared distance minus |a|**2
    score += 0.0 * score  # an infinite anchor can score -inf, which would exclude its positives: convert that to NaN
    row_mask = row < anchors.length
    label = tl.load(labels.anchors + row, row_mask, 0)[:, None]
    positive_key, negative_key = reduce_hardest_keys(
        score, anchors, candidates, labels, label, row[:, None], candidate[None, :], is_cosine
    )
    tl.atomic_min(keys_ptr + row, positive_key, row_mask, sem="relaxed")
    tl.atomic_min(keys_ptr + anchors.length + row, negative_key, row_mask, sem="relaxed")
    if column_start == 0:
        norm_ptr = squared_norms_ptr + row
        tl.store(norm_ptr, _compute_centered_squared_norms(anchors, row[:, None], center, tile.block_k), row_mask)


def should_mine_single_pass(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix) -> bool:
    """Return True if sorting and splitting `candidates` would cost more memory traffic or launches than it saves."""
    thresholds = get_thresholds()
    product_count = anchors.length * candidates.length * max(anchors.dim, 128)
    return anchors is not candidates and (
        anchors.length <= thresholds.batch_hard_single_pass_max_anchors
        or product_count <= thresholds.batch_hard_single_pass_max_products
    )


@functools.cache
def _make_single_pass_tile(tile: MatmulTile, hardware: Hardware) -> MatmulTile:
    """Adapt a float32 matmul `tile`. Mining needs float32 accuracy, so it ignores PyTorch's permission to use TF32."""
    precision = "tf32x3" if tile.precision == "tf32" else tile.precision
    num_warps = 8 if hardware.major == 8 else tile.num_warps  # four warps would spill registers
    return dataclasses.replace(tile, block_m=min(tile.block_m, 64), num_warps=num_warps, precision=precision)


def mine_single_pass(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix, labels: Labels, distance: str) -> Tensor:
    """Return a key buffer with the hardest positive and negative of each of `anchors`."""
    keys = allocate_keys(labels)
    tile = _make_single_pass_tile(choose_matmul_tile(anchors.data, torch.float32), get_hardware(anchors.data))
    grid = (count_tiles(anchors.length, candidates.length, tile),)
    squared_norms = allocate_float32(keys, anchors.length)
    arguments = anchors, candidates, labels, keys, squared_norms, distance == "cosine", tile
    launch(
        batch_hard_mine_single_pass_kernel, grid, keys, *arguments, num_warps=tile.num_warps, num_stages=tile.num_stages
    )
    refine_mined_keys(anchors, candidates, labels, distance, ApproximateKeys(keys, squared_norms))
    return keys
