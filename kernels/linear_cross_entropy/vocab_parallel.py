"""The three-matmul and per-token passes for a weight whose classes are sharded across ranks.

All ranks loop over the same chunks, and use the same shift for a token. Each then holds its columns of the
E = exp(z - shift) that a single GPU would compute. That takes three all-gathers for each chunk, of a few numbers for
each token: the initial shifts, the raised shifts (see chunked_linear/shifts.py) and the partial statistics.
"""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.plan import ChunkPlan, LinearWorkload
from fusedloss.kernels.chunked_linear.shifts import RETRY_COUNT_OFFSET, LogitShifts
from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.shard_stats import (
    allocate_shard_stats,
    reduce_partial_stats,
    unpack_shard_stats,
)
from fusedloss.kernels.linear_cross_entropy.three_matmuls import ExtraClasses


def compute_plan_key(context: HeadContext) -> int:
    """Return a key that is equal on ranks for which `plan_common_chunks` gives the same chunks."""
    return zlib.crc32(repr((_make_common_workload(context, 0), context.budget)).encode())


def plan_common_chunks(
    context: HeadContext, planner: Callable[[LinearWorkload, int | None], ChunkPlan | None]
) -> ChunkPlan | None:
    """Return the plan of `planner`. On a shard, it has the largest shard's chunks, and one slice of all classes."""
    if context.shard is None:
        return planner(context.workload, context.budget)
    plan = planner(_make_common_workload(context, context.shard.max_size), context.budget)
    return None if plan is None else plan._replace(slice_size=context.class_count)


def _make_common_workload(context: HeadContext, class_count: int) -> LinearWorkload:
    """The default budget excludes a copy of the weight, so there the ranks' weights may differ in alignment."""
    copies_weight = context.workload.copies_weight and context.budget is not None
    return context.workload._replace(class_count=class_count, copies_weight=copies_weight)


class RemoteClasses(ExtraClasses):
    """The other ranks' classes. `ShardedHead` sums the gradient of the hidden states across ranks."""

    def __init__(self, context: HeadContext, shard: VocabShard) -> None:
        self.context, self.shard = context, shard

    def synchronize_shifts(self, shifts: LogitShifts) -> None:
        """Use the shift of the rank that holds the target. The other ranks initialized theirs to `MIN_SHIFT`."""
        shifts.initial.copy_(self.shard.all_gather(shifts.initial).amax(0))
        shifts.raised.copy_(shifts.initial)

    def compute_exponentials(
        self, chunk: TokenChunk, gathered_hidden: Tensor, partial_stats: PartialSoftmaxStats, shifts: LogitShifts
    ) -> bool:
        """Schedule a retry through the last row whose shift another rank raised higher than this rank did."""
        max_shift = self.shard.all_gather(shifts.raised).amax(0)
        row_counts = torch.arange(1, chunk.size + 1, device=max_shift.device)
        shifts.row_count[RETRY_COUNT_OFFSET.value] = (row_counts * (max_shift > shifts.raised)).amax()
        shifts.raised.copy_(max_shift)
        return True

    def merge_partial_stats(self, chunk: TokenChunk, partial_stats: PartialSoftmaxStats) -> PartialSoftmaxStats:
        table = allocate_shard_stats(chunk.token_index, chunk.size)
        reduce_partial_stats(chunk, partial_stats, self.shard.start, self.context.class_count, table)
        return unpack_shard_stats(self.shard.all_gather(table), self.context.softmax, self.context.options)
