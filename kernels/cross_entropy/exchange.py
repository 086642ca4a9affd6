"""Lets the programs that share a long row exchange their softmax states within one launch.

Forward reads a row twice if it also writes the gradient. Unsplit long rows would evict each other from L2 between the
two reads, so each is split among adjacent programs, which start at nearly the same time. Each program scans its span of
classes, publishes the resulting state and polls for the others.

Nothing guarantees that those programs run concurrently. After `max_poll_count` polls, a program therefore scans all
spans itself, which gives bitwise identical results and prevents a deadlock.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.softmax import SoftmaxStates, allocate_states, store_state
from fusedloss.kernels.cross_entropy.plan import CrossEntropyPlan, count_padded_rows
from fusedloss.kernels.cross_entropy.rows import CrossEntropyProblem, RowBlock, locate_rows
from fusedloss.kernels.cross_entropy.scan import scan_rows
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer
from fusedloss.kernels.runtime.thresholds import get_thresholds

MAX_REGISTER_COUNT = 64  # per thread, so that occupancy is high enough to hide the latency of polling


class StateExchange(NamedTuple):
    arrival_counts: Pointer  # (row blocks,), int32, initially 0: the number of spans that have published their states
    max_poll_count: int


def allocate_exchange(plan: CrossEntropyPlan) -> tuple[SoftmaxStates, StateExchange]:
    """Allocate the buffers for the state of each span in `plan`, and the counters that synchronize access to them."""
    logits: Tensor = plan.problem.logits.data
    has_smoothing = plan.problem.params.smoothing is not None
    partials = allocate_states(logits, plan.span_count, count_padded_rows(logits), has_smoothing)
    # The interpreter runs one program at a time, so polling cannot succeed there.
    max_poll_count = get_thresholds().cross_entropy_max_poll_count if logits.is_cuda else 0
    return partials, StateExchange(logits.new_zeros(plan.row_block_count, dtype=torch.int32), max_poll_count)


@triton.jit
def _publish_span(problem: CrossEntropyProblem, rows: RowBlock, partials: SoftmaxStates, tile: tl.constexpr) -> None:
    """Scan span `rows.span_index`, store its state in `partials`, and wait until all threads have stored."""
    store_state(partials, rows.span_index, rows.index, scan_rows(problem, rows, tile, "evict_last"), rows.mask)
    tl.debug_barrier()


@triton.jit
def exchange_states(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    block_index: tl.tensor,
    partials: SoftmaxStates,
    exchange: StateExchange,
    tile: tl.constexpr,
) -> None:
    """Scan this program's span of `rows`, which are block `block_index`. On return, `partials` has all their spans."""
    _publish_span(problem, rows, partials, tile)
    # One thread executes a scalar atomic and broadcasts its result, so all threads agree on the timeout.
    counter = exchange.arrival_counts + block_index
    arrival_count, poll_count = tl.atomic_add(counter, 1, sem="acq_rel") + 1, 0
    while (arrival_count < partials.part_count) & (poll_count < exchange.max_poll_count):
        arrival_count = tl.atomic_add(counter, 0, sem="acquire")
        poll_count += 1
    for span_index in range(tl.where(arrival_count < partials.part_count, partials.part_count, 0)):  # on timeout only
        _publish_span(problem, locate_rows(problem, block_index, tile, span_index), partials, tile)
