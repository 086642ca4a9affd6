"""The statistics pass: one matmul that computes each token's results and state, and stores no logits.

A call without gradients runs only this pass. It is also the forward of the four-matmul pass.
"""

from collections.abc import Callable, Iterator

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, TokenOrder, make_full_chunk, split_into_chunks
from fusedloss.kernels.chunked_linear.plan import ChunkPlan
from fusedloss.kernels.chunked_linear.shifts import NO_SHIFTS, allocate_shifts
from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats, compute_partial_stats
from fusedloss.kernels.linear_cross_entropy.shard_stats import (
    allocate_shard_stats,
    reduce_partial_stats,
    unpack_shard_stats,
)
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput


def run_statistics_pass(context: HeadContext, plan: ChunkPlan, output: HeadOutput) -> None:
    """Store the results and token states in `output`."""
    for chunk, partial_stats in iterate_chunk_stats(context, plan, output.state.order):
        context.finalize_chunk(chunk, partial_stats, output)


def run_sharded_statistics_pass(context: HeadContext, plan: ChunkPlan, output: HeadOutput, shard: VocabShard) -> None:
    """Store the results and token states in `output`, for a weight of which this rank holds `shard`.

    Ranks exchange their statistics once, for all tokens, because uneven shards may have different chunk sizes.
    """
    order = output.state.order
    table = allocate_shard_stats(order.token_index, context.token_count)
    for chunk, partial_stats in iterate_chunk_stats(context, plan, order):
        reduce_partial_stats(chunk, partial_stats, shard.start, context.class_count, table[:, chunk.start :])
    all_rank_stats = unpack_shard_stats(shard.all_gather(table), context.softmax, context.options)
    context.finalize_chunk(make_full_chunk(order), all_rank_stats, output)


def iterate_chunk_stats(
    context: HeadContext, plan: ChunkPlan, order: TokenOrder, compute_block: Callable[..., None] = compute_partial_stats
) -> Iterator[tuple[TokenChunk, PartialSoftmaxStats]]:
    """Yield each chunk with its partial statistics over all local classes. The next chunk overwrites them."""
    gathered_hidden = context.allocate_scratch(plan.chunk_size, context.hidden_size)
    partial_stats = context.allocate_partial_stats(plan)
    weight_copy = context.allocate_weight_copy(plan)
    shifts = allocate_shifts(gathered_hidden, plan.chunk_size) if context.shifts_statistics else NO_SHIFTS
    # No logits are stored, so slices save memory only if the weight is copied.
    slice_size = context.class_count if weight_copy is None else plan.slice_size
    for chunk in split_into_chunks(order, plan.chunk_size):
        chunk_logits = context.gather_chunk(chunk, gathered_hidden, shifts)
        for logits, weight_slice in context.iterate_slices(chunk_logits, slice_size, weight_copy):
            compute_block(gathered_hidden, weight_slice, logits, partial_stats, context.tile, shifts)
        yield chunk, partial_stats
