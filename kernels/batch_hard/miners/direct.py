"""Mining from coordinate differences, which is accurate at any scale but costs 3 B**2 D FLOPs without tensor cores.

The time of a small batch is launch overhead, so `mine_directly` runs inside the forward kernel. For a large batch,
refinement.py calls `compute_exact_keys` only for the anchors for which the tensor cores are not accurate enough.
"""

import functools

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.embeddings.embedding_matrix import DistanceTile, EmbeddingMatrix, is_zero_row, load_embeddings
from fusedloss.kernels.embeddings.keys import NO_KEY, reduce_min_key
from fusedloss.kernels.embeddings.pairing import Labels, load_self_offset
from fusedloss.kernels.runtime.hardware import Hardware, choose_block_size
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.thresholds import get_thresholds


@triton.jit
def reduce_hardest_keys(
    score: tl.tensor,
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    label: tl.tensor,
    row: tl.tensor,
    candidate: tl.tensor,
    is_cosine: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys of each anchor's farthest positive and nearest negative in one tile of unsorted candidates.

    `row` and `label` are the anchors' indices and labels, (M, 1), and `candidate` is the candidates' indices, (1, N).
    `score`, (M, N), is the squared distance minus any per-anchor constant. The minimum key is selected, so the key of a
    positive holds `-score`. A NaN or +inf `score` gets the minimum key, whether its candidate is a positive or a
    negative, so that a NaN reaches the loss.
    """
    mask = candidate < candidates.length
    if is_cosine:  # a zero row counts as orthogonal to every row
        score += is_zero_row(candidates, candidate, mask)
    is_same_label = label == tl.load(labels.candidates + candidate, mask, 0)
    if labels.self_offset is not None:
        mask = mask & (candidate != row + load_self_offset(labels.self_offset, row, row < anchors.length))
    positive_score = tl.where(score < INF, -score, -INF)
    negative_score = tl.where(score < INF, score, -INF)
    positive_score = tl.where(mask & is_same_label, positive_score, INF)
    negative_score = tl.where(mask & ~is_same_label, negative_score, INF)
    return reduce_min_key(positive_score, candidate), reduce_min_key(negative_score, candidate)


@triton.jit
def compute_exact_keys(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    label: tl.tensor,
    row: tl.tensor,
    candidate: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `reduce_hardest_keys` of squared distances that are summed from coordinate differences."""
    candidate_mask = candidate < candidates.length
    squares = tl.full([tile.block_m, candidate.shape[1], tile.block_n], 0, tl.float32)
    for start in range(0, anchors.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, None, :]
        difference = load_embeddings(candidates, candidate[:, :, None], column, candidate_mask[:, :, None])
        difference -= load_embeddings(anchors, row[:, :, None], column, row[:, :, None] < anchors.length)
        squares = tl.fma(difference, difference, squares)
    score = tl.sum(squares, 2)
    return reduce_hardest_keys(score, anchors, candidates, labels, label, row, candidate, tile.distance == "cosine")


@triton.jit
def mine_directly(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    row: tl.tensor,
    block_candidates: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys of the hardest positive and negative among all `candidates` of each anchor `row`, (M, 1)."""
    label = tl.load(labels.anchors + row, row < anchors.length, 0)
    min_positive_key = tl.full([tile.block_m], NO_KEY, tl.int64)
    min_negative_key = tl.full([tile.block_m], NO_KEY, tl.int64)
    for start in range(0, candidates.length, block_candidates):
        candidate = start + tl.arange(0, block_candidates)[None, :]
        positive_key, negative_key = compute_exact_keys(anchors, candidates, labels, label, row, candidate, tile)
        min_positive_key = tl.minimum(min_positive_key, positive_key)
        min_negative_key = tl.minimum(min_negative_key, negative_key)
    return min_positive_key[:, None], min_negative_key[:, None]


def should_mine_directly(anchors: EmbeddingMatrix, candidates: EmbeddingMatrix) -> bool:
    """Return True if `mine_directly` takes less time than the additional launches of the other miners."""
    # The lower bounds count a narrow row as 128 columns, and too few anchors to fill the GPU as 512.
    reads_per_program = candidates.length * max(anchors.dim, 128)
    max_products = get_thresholds().batch_hard_direct_max_products
    return 0 in (anchors.length, candidates.length) or reads_per_program * max(anchors.length, 512) <= max_products


@functools.lru_cache(256)
def choose_direct_tile(hardware: Hardware, dim: int, distance: str) -> tuple[DistanceTile, int]:
    """Return the `tile` and `block_candidates` of `mine_directly`."""
    block_m, max_block_n, element_count = (32, 256, 1 << 18) if hardware.backend == "interpreter" else (2, 64, 8192)
    block_n = choose_block_size(dim, min(max_block_n, hardware.max_block_size))
    block_candidates = min(element_count // (block_m * block_n), 256, hardware.max_block_size)
    return DistanceTile(block_m, block_n, distance), block_candidates
