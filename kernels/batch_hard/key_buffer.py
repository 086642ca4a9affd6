"""The buffer in which the tensor-core miners and the refinement accumulate each anchor's minimum keys.

A key packs a score and a candidate index (embeddings/keys.py). A negative's score increases with its distance and a
positive's decreases, so the hardest candidate has the minimum key. The buffer has a column for each anchor, and two
rows, `POSITIVE` and `NEGATIVE`, for each kind of key:

    APPROXIMATE  from a miner's dot products on tensor cores
    EXACT        from coordinate differences, only for the anchors that refinement.py mines again
    TRANSPOSED   a second approximate key, which only miners/symmetric.py writes
"""

from torch import Tensor

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix, compute_squared_distance, is_zero_row
from fusedloss.kernels.embeddings.keys import NO_KEY, pack_key, unpack_index
from fusedloss.kernels.embeddings.pairing import Labels
from fusedloss.kernels.runtime.language import tl, triton

POSITIVE, NEGATIVE = tl.constexpr(0), tl.constexpr(1)  # the values of a `side`
APPROXIMATE, EXACT, TRANSPOSED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the values of a `kind`


def allocate_keys(labels: Labels, has_transposed_keys: bool = False) -> Tensor:
    """Return a key buffer filled with `NO_KEY`: (4, B) int64, or (6, B) if `has_transposed_keys`."""
    return labels.anchors.new_full((6 if has_transposed_keys else 4, len(labels.anchors)), NO_KEY.value)


@triton.jit
def get_key_row_ptr(keys_ptr: tl.tensor, anchors: EmbeddingMatrix, side: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    return keys_ptr + (2 * kind + side) * tl.cast(anchors.length, tl.int64)


@triton.jit
def _rescore_key(
    key: tl.tensor, anchors: EmbeddingMatrix, row: tl.tensor, side: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """Return `key` with its score recomputed from coordinate differences. `anchors` must also be the candidates."""
    mined_index = unpack_index(key)
    squared_distance = compute_squared_distance(anchors, row, anchors, mined_index, mined_index >= 0, tile.block_n)
    if tile.distance == "cosine":  # a zero row counts as orthogonal to every row
        squared_distance += is_zero_row(anchors, mined_index, mined_index >= 0)
    score = tl.where(squared_distance < INF, -squared_distance if side == POSITIVE else squared_distance, -INF)
    return tl.where(mined_index >= 0, pack_key(score, mined_index), NO_KEY)


@triton.jit
def load_final_key(
    keys_ptr: tl.tensor,
    anchors: EmbeddingMatrix,
    row: tl.tensor,
    side: tl.constexpr,
    has_transposed_keys: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Load the key of each anchor `row` on one `side`: the exact key if there is one, else the approximate key."""
    key = tl.load(get_key_row_ptr(keys_ptr, anchors, side, APPROXIMATE) + row, row < anchors.length, NO_KEY)
    if has_transposed_keys:  # the two scores were rounded differently, so comparing them would not detect a tie
        transposed_ptr = get_key_row_ptr(keys_ptr, anchors, side, TRANSPOSED) + row
        transposed_key = tl.load(transposed_ptr, row < anchors.length, NO_KEY)
        key = _rescore_key(key, anchors, row, side, tile)
        key = tl.minimum(key, _rescore_key(transposed_key, anchors, row, side, tile))
    exact_key = tl.load(get_key_row_ptr(keys_ptr, anchors, side, EXACT) + row, row < anchors.length, NO_KEY)
    return tl.where(exact_key == NO_KEY, key, exact_key)
