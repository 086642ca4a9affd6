"""FaceNet's semi-hard triplet loss.

Each positive is matched with the nearest negative that is farther from the anchor than itself. If there is none, it is
matched with the farthest negative. Ties go to the lowest row index in the input. The positive's term is
`max(0, d_ap - d_an + margin)`. A "key" packs a negative's distance and row index into one int64 (embeddings/keys.py).
"""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import (
    AnchorLossSpec,
    AnchorSums,
    Pairs,
    Row,
    add_gradient,
    load_pairs,
    sum_float64,
)
from fusedloss.kernels.all_pairs.sorted_positives import (
    SortedPositives,
    count_nearer_positives,
    fill_slots,
    find_ranks,
    scan_slots,
)
from fusedloss.kernels.common.math import INF, hinge
from fusedloss.kernels.embeddings.keys import NO_KEY, pack_key, unpack_index
from fusedloss.kernels.runtime.language import tl, triton


class SemiHardParameters(NamedTuple):
    margin: float


class SemiHardOptions(NamedTuple):
    count_nonzero: bool  # a mean counts only the terms above 0


@triton.jit
def _pack_negative_keys(row: Row, n: Pairs, sign: tl.constexpr) -> tl.tensor:
    """Return keys that order the negatives in `n` by `sign * distance`, and then by row index in the input."""
    score = tl.where(n.negative, sign * n.distance, INF)
    return pack_key(score, tl.load(row.column_to_input + n.column, n.negative, 0))


@triton.jit
def _find_farthest_key(row: Row, tile: tl.constexpr) -> tl.tensor:
    """Return the key of the farthest negative, or `NO_KEY` if there is no negative."""
    keys = tl.full([tile.width], NO_KEY, tl.int64)
    for start in range(0, row.columns, tile.width):
        keys = tl.minimum(keys, _pack_negative_keys(row, load_pairs(row, start, tile.width), -1.0))
    return tl.min(keys)


@triton.jit
def _compute_terms(
    row: Row,
    p: Pairs,
    semihard_key: tl.tensor,
    farthest_key: tl.tensor,
    parameters: SemiHardParameters,
    options: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the term of each positive in `p` and whether a mean counts it, and add the gradients of those terms.

    The negative is that of `semihard_key`, or that of `farthest_key` where `semihard_key` is `NO_KEY`.
    """
    is_valid = p.positive & (farthest_key != NO_KEY)
    negative_input_row = unpack_index(tl.where(semihard_key == NO_KEY, farthest_key, semihard_key))
    negative_column = tl.load(row.input_to_column + negative_input_row, is_valid, 0)
    d_an = tl.abs(tl.load(row.distances + negative_column, is_valid, 0.0))
    term, gradient = hinge(p.distance - d_an + parameters.margin)
    add_gradient(row, p.column, gradient, is_valid, tile)
    add_gradient(row, negative_column, -gradient, is_valid, tile)
    return tl.where(is_valid, term, 0.0), is_valid & (term > 0) if options.count_nonzero else is_valid


@triton.jit
def semi_hard(row: Row, parameters: SemiHardParameters, options: tl.constexpr, tile: tl.constexpr) -> AnchorSums:
    """Compare each positive with every negative."""
    farthest_key = _find_farthest_key(row, tile)
    losses, counts = tl.full([tile.block_positives], 0, tl.float32), tl.full([tile.block_positives], 0, tl.float32)
    for positive_start in range(row.first, row.end, tile.block_positives):
        p = load_pairs(row, positive_start, tile.block_positives)
        min_keys = tl.full([tile.block_positives, tile.block_negatives], NO_KEY, tl.int64)
        for negative_start in range(0, row.columns, tile.block_negatives):
            n = load_pairs(row, negative_start, tile.block_negatives)
            is_farther = n.distance[None, :] > p.distance[:, None]
            min_keys = tl.minimum(min_keys, tl.where(is_farther, _pack_negative_keys(row, n, 1.0)[None, :], NO_KEY))
        term, is_counted = _compute_terms(row, p, tl.min(min_keys, 1), farthest_key, parameters, options, tile)
        losses, counts = losses + term, counts + is_counted
    return AnchorSums(sum_float64(losses), sum_float64(counts))


@triton.jit
def search_semi_hard(
    row: Row, positives: SortedPositives, parameters: SemiHardParameters, options: tl.constexpr, tile: tl.constexpr
) -> AnchorSums:
    """Compute `semi_hard` by binary search in `positives`.

    `positives.slots` has a slot for each positive, here in descending order of distance. Each negative writes its key,
    by atomic minimum, to the slot of the farthest positive that is nearer than itself. A prefix minimum then propagates
    the key to all nearer positives.
    """
    slots, count = positives.slots, positives.count
    fill_slots(slots, count, NO_KEY, tile)
    # Many negatives are farther than all positives. They are reduced in registers, to avoid contention on slot 0.
    slot_zero_keys = tl.full([tile.width], NO_KEY, tl.int64)
    for start in range(0, row.columns, tile.width):
        n = load_pairs(row, start, tile.width)
        key = _pack_negative_keys(row, n, 1.0)
        slot = count - count_nearer_positives(positives, n.distance, n.negative, None)
        slot_zero_keys = tl.minimum(slot_zero_keys, tl.where(slot == 0, key, NO_KEY))
        tl.atomic_min(slots + slot, key, (slot > 0) & (slot < count), sem="relaxed", scope="cta")
    scan_slots(slots, slots, count, tl.min(slot_zero_keys), "minimum", tile)

    farthest_key = _find_farthest_key(row, tile)
    losses, counts = tl.full([tile.width], 0, tl.float32), tl.full([tile.width], 0, tl.float32)
    for start in range(row.first, row.end, tile.width):
        p = load_pairs(row, start, tile.width)
        semihard_key = tl.load(slots + (count - 1 - find_ranks(positives, p)), p.positive, NO_KEY)
        term, is_counted = _compute_terms(row, p, semihard_key, farthest_key, parameters, options, tile)
        losses, counts = losses + term, counts + is_counted
    return AnchorSums(sum_float64(losses), sum_float64(counts))


SPEC = AnchorLossSpec(semi_hard, SemiHardParameters, SemiHardOptions, AnchorSums, search_function=search_semi_hard)
