"""Sorts the distances to an anchor's positives, so that each negative can binary-search them.

A triplet loss then needs log(class size) comparisons for each negative, instead of one for each positive. A positive's
rank is its index in ascending order of distance. Positives at equal distances all get the lowest of their ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.all_pairs.anchor_loss import Pairs, Row, load_pairs
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class SearchWorkspace(NamedTuple):
    """One row for each program. A row is as long as a row of distances, because one class may hold all candidates."""

    distances: Pointer  # (programs, stride), float32
    slots: Pointer  # (programs, stride), int64


class SortedPositives(NamedTuple):
    distances: tl.tensor  # pointer to (count,) float32, in ascending order
    slots: tl.tensor  # pointer to (count,) int64: scratch for the loss function, with one element for each rank
    count: tl.tensor
    first_step: tl.tensor  # the initial step of a binary search: the largest power of two that is at most `count`


def make_search_workspace(buffer: Tensor, stride: int, max_programs: int) -> SearchWorkspace:
    """Return a workspace that aliases the contiguous `buffer`, for as many programs as fit, up to `max_programs`."""
    program_count = min(max_programs, buffer.nbytes // (12 * stride))  # a float32 and an int64 for each column
    rows = buffer.view(-1).view(torch.float32)[: 3 * program_count * stride].view(3 * program_count, stride)
    slots = rows[program_count:].view(torch.int64).view(program_count, stride)
    return SearchWorkspace(rows[:program_count], slots)


@triton.jit
def _compare_and_swap(
    values: tl.tensor, count: tl.tensor, half_size: tl.tensor, xor_mask: tl.tensor, tile: tl.constexpr
) -> None:
    """Run one bitonic sort step: order each index in the first half of a `2 * half_size` block with its XOR partner."""
    for start in range(0, tl.cdiv(count, 2 * half_size) * half_size, tile.width):
        pair = start + tl.arange(0, tile.width)
        low = 2 * pair - (pair & (half_size - 1))
        high = low ^ xor_mask
        low_value, high_value = tl.load(values + low, high < count, 0.0), tl.load(values + high, high < count, 0.0)
        tl.debug_barrier()  # several threads may hold one pair, and all must read it before any writes it
        tl.store(values + low, high_value, low_value > high_value)
        tl.store(values + high, low_value, low_value > high_value)
    tl.debug_barrier()


@triton.jit
def _sort_in_place(values: tl.tensor, count: tl.tensor, tile: tl.constexpr) -> None:
    """Sort `count` values in global memory, because `tl.sort` needs the length at compile time.

    Every step of this bitonic network sorts in ascending order, so `count` need not be a power of two.
    """
    run_length = tl.full([], 1, tl.int32)  # the length of the runs that are already sorted
    while run_length < count:
        _compare_and_swap(values, count, run_length, 2 * run_length - 1, tile)
        half_size = run_length >> 1
        while half_size > 0:
            _compare_and_swap(values, count, half_size, half_size, tile)
            half_size >>= 1
        run_length *= 2


@triton.jit
def sort_positives(row: Row, workspace: SearchWorkspace, stride: tl.tensor, tile: tl.constexpr) -> SortedPositives:
    """Copy the distances to the positives of `row` into this program's row of `workspace`, and sort them."""
    offset = tl.program_id(0).to(tl.int64) * stride
    distances, contains_self = workspace.distances + offset, (row.own >= row.first) & (row.own < row.end)
    count = row.end - row.first - contains_self.to(tl.int32)
    tl.debug_barrier()  # some threads may still be reading the previous anchor's values
    for start in range(row.first, row.end, tile.width):
        pairs = load_pairs(row, start, tile.width)
        index = pairs.column - row.first - (contains_self & (pairs.column > row.own)).to(tl.int32)
        tl.store(distances + index, pairs.distance, pairs.positive)
    tl.debug_barrier()
    _sort_in_place(distances, count, tile)

    first_step = tl.full([], 1, tl.int32)
    while 2 * first_step <= count:
        first_step *= 2
    return SortedPositives(distances, workspace.slots + offset, count, first_step)


@triton.jit
def count_nearer_positives(
    positives: SortedPositives, distance: tl.tensor, mask: tl.tensor, margin: tl.tensor, is_strict: tl.constexpr = False
) -> tl.tensor:
    """Count the positives with `d_ap < distance`, for each `distance` in `mask`. The result is 0 outside `mask`.

    If `margin` is not None, count those with `d_ap - distance + margin <= 0`, which rounding keeps monotonic in `d_ap`.
    `is_strict` replaces that `<=` by `<`.
    """
    count, step = tl.full(distance.shape, 0, tl.int32), positives.first_step
    while step > 0:
        d_ap = tl.load(positives.distances + count + (step - 1), mask & (count + step <= positives.count), INF)
        if is_strict:
            is_nearer = d_ap - distance + margin < 0
        else:
            is_nearer = d_ap < distance if margin is None else d_ap - distance + margin <= 0
        count += tl.where(is_nearer, step, 0)
        step >>= 1
    return count


@triton.jit
def find_ranks(positives: SortedPositives, pairs: Pairs) -> tl.tensor:
    """Return the rank of each positive in `pairs`. A NaN distance breaks the order, but ranks stay within bounds."""
    return tl.minimum(count_nearer_positives(positives, pairs.distance, pairs.positive, None), positives.count - 1)


@triton.jit
def fill_slots(slots: tl.tensor, count: tl.tensor, value: tl.constexpr, tile: tl.constexpr) -> None:
    for start in range(0, count, tile.width):
        index = start + tl.arange(0, tile.width)
        tl.store(slots + index, value, index < count)
    tl.debug_barrier()


@triton.jit
def _combine_minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def scan_slots(
    source: tl.tensor, slots: tl.tensor, count: tl.tensor, carry: tl.tensor, operator: tl.constexpr, tile: tl.constexpr
) -> None:
    """Store the inclusive scan of `source` in `slots`, starting from `carry`.

    `operator` is "sum" or "minimum". `source` may be `slots`.
    """
    tl.debug_barrier()
    for start in range(0, count, tile.width):
        index = start + tl.arange(0, tile.width)
        values = tl.load(source + index, index < count, 0, cache_modifier=".cg").to(carry.dtype)
        if operator == "sum":
            scanned, carry = carry + tl.cumsum(values), carry + tl.sum(values)
        else:
            scanned = tl.minimum(carry, tl.associative_scan(values, 0, _combine_minimum))
            carry = tl.minimum(carry, tl.min(values))
        tl.debug_barrier()  # as in `_compare_and_swap`
        tl.store(slots + index, scanned, index < count)
    tl.debug_barrier()
