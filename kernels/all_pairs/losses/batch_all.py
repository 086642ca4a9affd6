"""Batch-all triplet loss: `max(0, d_ap - d_an + margin)` for each combination of a positive and a negative.

`d_ap` is the distance from the anchor to the positive, and `d_an` that to the negative. A triplet is "selected" if it
is of the kind that `options.triplets` names, and "active" if it is selected and its term is above 0. It is "hard"
if `d_an <= d_ap`, and "semihard" if `d_ap < d_an < d_ap + margin`.

With a `mining_margin`, a triplet is "mined" if `d_an <= d_ap + mining_margin`. The selection is then the mined triplets
("all"), those of them with `d_an <= d_ap` ("hard") or with `d_an > d_ap` ("semihard"), or all the others ("easy").
"""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossSpec, Pairs, Row, add_gradient, load_pairs, sum_float64
from fusedloss.kernels.all_pairs.sorted_positives import (
    SortedPositives,
    count_nearer_positives,
    fill_slots,
    find_ranks,
    scan_slots,
)
from fusedloss.kernels.runtime.language import tl, triton


class BatchAllParameters(NamedTuple):
    margin: float
    mining_margin: float | None


class BatchAllOptions(NamedTuple):
    triplets: str  # which triplets to select: "all", "hard", "semihard" or, with a `mining_margin`, "easy"
    count_nonzero: bool  # a mean counts only the terms above 0
    compute_stats: bool  # if False, the fields of `BatchAllSums` after `terms` are 0


class BatchAllSums(NamedTuple):
    loss: tl.tensor
    terms: tl.tensor
    selected_count: tl.tensor
    active_count: tl.tensor
    positive_distance: tl.tensor  # the sum of d_ap over the selected triplets
    negative_distance: tl.tensor  # the sum of d_an over the selected triplets
    triplet_count: tl.tensor  # this and the next two count all triplets, selected or not
    semihard_count: tl.tensor
    hard_count: tl.tensor


class _TripletBlock(NamedTuple):
    """Each field is (block_positives, block_negatives)."""

    term: tl.tensor  # before the hinge
    is_triplet: tl.tensor
    is_semihard: tl.tensor
    is_hard: tl.tensor
    is_selected: tl.tensor
    is_active: tl.tensor


@triton.jit
def _classify_triplets(p: Pairs, n: Pairs, parameters: BatchAllParameters, options: tl.constexpr) -> _TripletBlock:
    """Combine each positive in `p` with each negative in `n`."""
    d_ap, d_an = p.distance[:, None], n.distance[None, :]
    term, is_triplet = d_ap - d_an + parameters.margin, p.positive[:, None] & n.negative[None, :]
    is_hard, is_semihard = is_triplet & (d_an <= d_ap), is_triplet & (d_an > d_ap) & (term > 0)
    if parameters.mining_margin is None:
        is_selected = (
            is_triplet if options.triplets == "all" else is_hard if options.triplets == "hard" else is_semihard
        )
    else:
        is_mined = d_an - d_ap <= parameters.mining_margin
        is_selected = is_triplet & (~is_mined if options.triplets == "easy" else is_mined)
        if options.triplets == "hard":
            is_selected &= d_an <= d_ap
        elif options.triplets == "semihard":
            is_selected &= d_an > d_ap
    return _TripletBlock(term, is_triplet, is_semihard, is_hard, is_selected, is_selected & (term > 0))


@triton.jit
def batch_all(row: Row, parameters: BatchAllParameters, options: tl.constexpr, tile: tl.constexpr) -> BatchAllSums:
    """Enumerate all triplets of the anchor.

    The positives' gradients come from a loop with positives outermost, and the negatives' from a loop with negatives
    outermost, so that no inner loop reduces across threads.
    """
    zero_block = tl.full([tile.block_positives, tile.block_negatives], 0, tl.float32)
    zero = tl.full([], 0, tl.float64)
    loss, selected_count, active_count = zero, zero, zero
    d_ap_sum, d_an_sum, triplet_count, semihard_count, hard_count = zero, zero, zero, zero, zero
    for positive_start in range(row.first, row.end, tile.block_positives):
        p = load_pairs(row, positive_start, tile.block_positives)
        block_loss, block_selected, block_active = zero_block, zero_block, zero_block
        block_d_an, block_triplets, block_semihard, block_hard = zero_block, zero_block, zero_block, zero_block
        for negative_start in range(0, row.columns, tile.block_negatives):
            n = load_pairs(row, negative_start, tile.block_negatives)
            triplets = _classify_triplets(p, n, parameters, options)
            block_loss += tl.where(triplets.is_active, triplets.term, 0.0)
            block_selected += triplets.is_selected
            block_active += triplets.is_active
            block_d_an += tl.where(triplets.is_selected, n.distance[None, :], 0.0)
            block_triplets += triplets.is_triplet
            block_semihard += triplets.is_semihard
            block_hard += triplets.is_hard
        add_gradient(row, p.column, tl.sum(block_active, 1), p.positive, tile)
        loss += sum_float64(block_loss)
        selected_count += sum_float64(block_selected)
        active_count += sum_float64(block_active)
        if options.compute_stats:
            d_ap_sum += sum_float64(block_selected * p.distance[:, None])
            d_an_sum += sum_float64(block_d_an)
            triplet_count += sum_float64(block_triplets)
            semihard_count += sum_float64(block_semihard)
            hard_count += sum_float64(block_hard)

    for negative_start in range(0, row.columns if tile.is_backward else 0, tile.block_negatives):
        n, block_active = load_pairs(row, negative_start, tile.block_negatives), zero_block
        for positive_start in range(row.first, row.end, tile.block_positives):
            p = load_pairs(row, positive_start, tile.block_positives)
            block_active += _classify_triplets(p, n, parameters, options).is_active
        add_gradient(row, n.column, -tl.sum(block_active, 0), n.negative, tile)
    term_count = active_count if options.count_nonzero else selected_count
    if not options.compute_stats:
        selected_count, active_count = zero, zero
    return BatchAllSums(
        loss, term_count, selected_count, active_count, d_ap_sum, d_an_sum, triplet_count, semihard_count, hard_count
    )


class _RankRanges(NamedTuple):
    """The triplets of each negative, as half-open ranges of the positives' ranks (sorted_positives.py).

    The ranges are empty in a column that is not a negative.
    """

    selected_start: tl.tensor  # the selected triplets are [selected_start, selected_end)
    active_start: tl.tensor  # the active triplets are [active_start, selected_end)
    selected_end: tl.tensor
    semihard_start: tl.tensor  # the semi-hard triplets are [semihard_start, hard_start)
    hard_start: tl.tensor  # the hard triplets are [hard_start, triplet_count)
    triplet_count: tl.tensor


@triton.jit
def _find_rank_ranges(
    positives: SortedPositives, n: Pairs, parameters: BatchAllParameters, options: tl.constexpr
) -> _RankRanges:
    """Binary-search `positives` for each negative in `n`."""
    nonzero_start = count_nearer_positives(positives, n.distance, n.negative, parameters.margin)  # first term above 0
    triplet_count = tl.where(n.negative, positives.count, 0)
    hard_start = triplet_count  # a placeholder, which affects no result unless the search below replaces it
    if (options.triplets == "hard" or options.triplets == "semihard") or options.compute_stats:
        hard_start = count_nearer_positives(positives, n.distance, n.negative, None)
    semihard_start = tl.minimum(nonzero_start, hard_start)
    selected_start = hard_start if options.triplets == "hard" else 0 * triplet_count
    selected_end = hard_start if options.triplets == "semihard" else triplet_count
    if parameters.mining_margin is not None:
        mined_start = count_nearer_positives(positives, n.distance, n.negative, parameters.mining_margin, True)
        if options.triplets == "easy":
            selected_end = mined_start
        else:
            selected_start = tl.minimum(tl.maximum(selected_start, mined_start), selected_end)
    elif options.triplets == "semihard":
        selected_start = semihard_start
    active_start = tl.minimum(tl.maximum(selected_start, nonzero_start), selected_end)
    return _RankRanges(selected_start, active_start, selected_end, semihard_start, hard_start, triplet_count)


@triton.jit
def _sum_range(prefix_sums: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Return the sum over `[start, end)`, from inclusive `prefix_sums`."""
    return tl.load(prefix_sums + end - 1, end > 0, 0.0) - tl.load(prefix_sums + start - 1, start > 0, 0.0)


@triton.jit
def _compute_search_sums(
    row: Row, positives: SortedPositives, parameters: BatchAllParameters, options: tl.constexpr, tile: tl.constexpr
) -> BatchAllSums:
    """Compute the sums from prefix sums of d_ap. These are float64, so that their differences have float32 accuracy."""
    prefix_sums, zero = positives.slots.to(tl.pointer_type(tl.float64)), tl.full([tile.width], 0, tl.float64)
    scan_slots(positives.distances, prefix_sums, positives.count, tl.full([], 0, tl.float64), "sum", tile)
    loss, selected_count, active_count = zero, zero, zero
    d_ap_sum, d_an_sum, triplet_count, semihard_count, hard_count = zero, zero, zero, zero, zero
    for start in range(0, row.columns, tile.width):
        n = load_pairs(row, start, tile.width)
        ranks, d_an = _find_rank_ranges(positives, n, parameters, options), n.distance.to(tl.float64)
        active_length = ranks.selected_end - ranks.active_start
        active_d_ap_sum = _sum_range(prefix_sums, ranks.active_start, ranks.selected_end)
        loss += active_d_ap_sum - active_length * (d_an - parameters.margin)
        selected_count += ranks.selected_end - ranks.selected_start
        active_count += active_length
        if options.compute_stats:
            d_ap_sum += _sum_range(prefix_sums, ranks.selected_start, ranks.selected_end)
            d_an_sum += (ranks.selected_end - ranks.selected_start) * d_an
            triplet_count += ranks.triplet_count
            semihard_count += ranks.hard_start - ranks.semihard_start
            hard_count += ranks.triplet_count - ranks.hard_start
    term_count = tl.sum(active_count if options.count_nonzero else selected_count)
    if not options.compute_stats:
        selected_count, active_count = zero, zero
    return BatchAllSums(
        tl.sum(loss),
        term_count,
        tl.sum(selected_count),
        tl.sum(active_count),
        tl.sum(d_ap_sum),
        tl.sum(d_an_sum),
        tl.sum(triplet_count),
        tl.sum(semihard_count),
        tl.sum(hard_count),
    )


@triton.jit
def _add_search_gradients(
    row: Row, positives: SortedPositives, parameters: BatchAllParameters, options: tl.constexpr, tile: tl.constexpr
) -> None:
    """Add the gradient of each candidate, which is its number of active triplets, negated for a negative.

    `positives.slots` is a difference array: each negative adds 1 at the start of its active range and -1 at the end, so
    the prefix sum at a positive's rank is its number of active triplets.
    """
    slots, count = positives.slots, positives.count
    fill_slots(slots, count, 0, tile)
    # Many ranges start at rank 0. They are counted in registers, to avoid contention on that slot.
    rank_zero_count = tl.full([tile.width], 0, tl.int64)
    for start in range(0, row.columns, tile.width):
        n = load_pairs(row, start, tile.width)
        ranks = _find_rank_ranges(positives, n, parameters, options)
        active_start, active_end = ranks.active_start, ranks.selected_end
        has_active = active_start < active_end
        add_gradient(row, n.column, active_start - active_end, n.negative, tile)
        rank_zero_count += has_active & (active_start == 0)
        tl.atomic_add(slots + active_start, 1, has_active & (active_start > 0), sem="relaxed", scope="cta")
        tl.atomic_add(slots + active_end, -1, has_active & (active_end < count), sem="relaxed", scope="cta")
    scan_slots(slots, slots, count, tl.sum(rank_zero_count), "sum", tile)
    for start in range(row.first, row.end, tile.width):
        p = load_pairs(row, start, tile.width)
        active_count = tl.load(slots + find_ranks(positives, p), p.positive, 0)
        add_gradient(row, p.column, active_count, p.positive, tile)


@triton.jit
def search_batch_all(  # type: ignore[return]  # Triton 3.6 cannot compile `return None`
    row: Row, positives: SortedPositives, parameters: BatchAllParameters, options: tl.constexpr, tile: tl.constexpr
) -> BatchAllSums | None:
    """Compute `batch_all` by binary search in `positives`. Backward returns nothing."""
    if tile.is_backward:
        _add_search_gradients(row, positives, parameters, options, tile)
    else:
        return _compute_search_sums(row, positives, parameters, options, tile)


SPEC = AnchorLossSpec(batch_all, BatchAllParameters, BatchAllOptions, BatchAllSums, search_function=search_batch_all)
