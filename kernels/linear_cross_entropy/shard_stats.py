"""Packs the softmax statistics that ranks exchange when the classes are sharded: a few numbers for each token."""

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, load_token
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import PointerOperand, make_pointer_operand, round_up_to_16
from fusedloss.kernels.common.reduction import allocate_float32, store_fields
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams, SoftmaxStates, VocabShard, load_merged_states
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.finalize import merge_token_stats
from fusedloss.kernels.linear_cross_entropy.types import HeadOptions
from fusedloss.kernels.runtime.language import tl, triton

SHARD_STAT_COUNT = 9  # the row count of the table that `linear_cross_entropy_shard_stats_kernel` stores


@triton.jit
def linear_cross_entropy_shard_stats_kernel(
    chunk: TokenChunk,
    partial_stats: PartialSoftmaxStats,
    class_start: int,
    class_count: int,
    table: PointerOperand,
    tile: tl.constexpr,
) -> None:
    """Merge the parts of `partial_stats` into `table`, (SHARD_STAT_COUNT, chunk), with a column for each token.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row, lane = get_program_rows(tile), tl.arange(0, tile.block_n)[None, :]
    _, target, row_mask = load_token(chunk, row)
    is_valid = target >= 0
    target_logit = tl.load(partial_stats.target_logit + row, is_valid & (target < class_count), -INF)
    non_target = load_merged_states(partial_stats.partials, row, is_valid, lane)
    smoothing, entropy_sum, argmax = non_target, non_target.sum_exp, target
    if partial_stats.smoothing.max is not None:
        smoothing = load_merged_states(partial_stats.smoothing, row, is_valid, lane)
    if partial_stats.entropy_sum is not None:
        entropy_sum, argmax = merge_token_stats(partial_stats, row, is_valid, lane, non_target.max)
        argmax += tl.where(argmax < class_count, class_start, 0)
    argmax = argmax.to(tl.float32, bitcast=True)
    fields = (
        target_logit,
        non_target.max,
        non_target.sum_exp,
        smoothing.max,
        smoothing.sum_exp,
        smoothing.label_mass,
        smoothing.weighted_gap,
        entropy_sum,
        argmax,
    )
    store_fields(table.data, tl.where(row_mask, row, table.row_stride), table.row_stride, fields)


def allocate_shard_stats(device_tensor: Tensor, token_count: int) -> Tensor:
    return allocate_float32(device_tensor, SHARD_STAT_COUNT, round_up_to_16(token_count))


def count_shard_bytes(token_count: int, grad_hidden_size: int, shard: VocabShard) -> int:
    """Return the bytes of the exchanged tables and of the float32 gradient of the hidden states.

    All ranks' tables exist twice while they are transposed. `grad_hidden_size` is 0 if that gradient is not needed.
    """
    return 4 * token_count * (SHARD_STAT_COUNT * (2 * shard.world_size + 1) + grad_hidden_size)


def reduce_partial_stats(
    chunk: TokenChunk, partial_stats: PartialSoftmaxStats, class_start: int, class_count: int, table: Tensor
) -> None:
    """Merge the parts of this rank's `class_count` classes from `class_start` into the first columns of `table`."""
    arguments = chunk, partial_stats, class_start, class_count, make_pointer_operand(table)
    launch_rows(linear_cross_entropy_shard_stats_kernel, chunk.size, choose_rows_tile(table, 64), table, *arguments)


def unpack_shard_stats(tables: Tensor, softmax: SoftmaxParams, options: HeadOptions) -> PartialSoftmaxStats:
    """Return `tables`, (ranks, SHARD_STAT_COUNT, tokens), as one chunk's statistics with a part for each rank."""
    world_size, _, token_count = tables.shape
    has_smoothing, has_token_stats = softmax.smoothing is not None, options.needs_token_stats
    target_logit, row_max, sum_exp, *smoothing_fields, entropy_sum, argmax = tables.transpose(0, 1).contiguous()
    return PartialSoftmaxStats(
        partials=SoftmaxStates(max=row_max, sum_exp=sum_exp, part_count=world_size, row_count=token_count),
        smoothing=SoftmaxStates._make([*smoothing_fields, world_size, token_count])
        if has_smoothing
        else SoftmaxStates(),
        target_logit=target_logit.amax(0),  # -inf on the ranks that do not hold the target
        entropy_sum=entropy_sum if has_token_stats else None,
        argmax=argmax.view(torch.int32) if has_token_stats else None,
    )
