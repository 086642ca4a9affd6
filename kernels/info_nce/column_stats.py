"""The epilogue that computes softmax statistics along both axes of a tile, and the running totals of the columns.

The columns' statistics are a `PartialSoftmaxStats` of the transposed logits, with an entry for each of the N columns.
Part 0 holds the totals of the chunks so far, and each later part belongs to one row of tiles in the current chunk.
"""

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows, get_token_count
from fusedloss.kernels.chunked_linear.logit_tile import (
    LogitBlock,
    compute_logit_tile,
    compute_tile_masks,
    launch_logits_matmul,
)
from fusedloss.kernels.chunked_linear.plan import ChunkPlan
from fusedloss.kernels.chunked_linear.shifts import LogitShifts
from fusedloss.kernels.common.math import INF, LOWEST
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    count_tiles_on_device,
    load_size,
    round_up_to_16,
    split_tile_columns,
)
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import (
    SoftmaxStates,
    allocate_states,
    load_merged_states,
    store_state,
)
from fusedloss.kernels.linear_cross_entropy.epilogues import (
    PartialSoftmaxStats,
    compute_partial_stats,
    store_softmax_sums,
    store_target_logit,
)
from fusedloss.kernels.linear_cross_entropy.finalize import merge_token_stats
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def _store_column_sums(
    stats: PartialSoftmaxStats, part_index: tl.tensor, column_start: tl.tensor, z: tl.tensor, chunk: TokenChunk
) -> None:
    column, column_max = column_start + tl.arange(0, z.shape[1]), tl.maximum(tl.max(z, 0), LOWEST)
    store_softmax_sums(
        stats, part_index, column, column_max, z - column_max[None, :], 0, column < get_token_count(chunk)
    )


@triton.jit
def info_nce_partial_stats_kernel(
    hidden: "Operand",
    weight: "Operand",
    logits: LogitBlock,
    row_stats: PartialSoftmaxStats,
    column_stats: PartialSoftmaxStats,
    tile: tl.constexpr,
) -> None:
    """Store each tile's part of `row_stats` and of `column_stats`, relative to the tile's maxima along that axis.

    Grid: persistent; each program loops over tiles of the block `logits`.
    """
    shape = count_valid_rows(logits.chunk), load_size(logits.class_count)
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0), flatten=True
    ):
        logit_tile = compute_logit_tile(hidden, weight, logits, tile_index, shape, None, tile)
        z = logit_tile.shifted_logits
        if logit_tile.needs_masks | (logit_tile.row_start + tile.block_m > shape[0]):
            is_target, is_padding = compute_tile_masks(logit_tile)
            store_target_logit(logit_tile, is_target, row_stats)
            z = tl.where(is_target | is_padding, -INF, z) + tl.where(logit_tile.row < shape[0], 0.0, -INF)[:, None]

        # With the rows first, the kernel spills registers.
        column_start = logits.class_start + logit_tile.column_start
        part_index = 1 + logit_tile.row_start // tile.block_m
        if column_stats.entropy_sum is None:
            _store_column_sums(column_stats, part_index, column_start, z, logits.chunk)
        else:  # two sums for each column of the whole tile would spill too
            left, right = split_tile_columns(z)
            _store_column_sums(column_stats, part_index, column_start, left, logits.chunk)
            _store_column_sums(column_stats, part_index, column_start + tile.block_n // 2, right, logits.chunk)
        row_max = tl.maximum(tl.max(z, 1), LOWEST)
        store_softmax_sums(row_stats, logit_tile.part_index, logit_tile.row, row_max, z - row_max[:, None], 1, None)


@triton.jit(do_not_specialize=["column_count"])
def info_nce_merge_column_stats_kernel(stats: PartialSoftmaxStats, column_count: int, tile: tl.constexpr) -> None:
    """Merge all parts of `stats` into part 0.

    Grid: one program for each `tile.block_m` columns of the logits.
    """
    column, lane = get_program_rows(tile), tl.arange(0, tile.block_n)[None, :]
    mask = column < column_count
    state = load_merged_states(stats.partials, column, mask, lane)
    if stats.entropy_sum is not None:
        entropy_sum, _ = merge_token_stats(stats, column, mask, lane, state.max)
    tl.debug_barrier()  # another thread may still read part 0
    store_state(stats.partials, 0, column, state, mask)
    if stats.entropy_sum is not None:
        tl.store(stats.entropy_sum + column, entropy_sum, mask)


class ColumnStats:
    """The statistics of each token's column. For each chunk, call `compute_block` on each slice, then `merge_chunk`."""

    def __init__(self, target: Tensor, plan: ChunkPlan, tile: MatmulTile, has_entropy_sum: bool) -> None:
        self._column_count, self._block_m = len(target), tile.block_m
        shape = 1 + plan.chunk_size // tile.block_m, round_up_to_16(len(target))
        partials = allocate_states(target, *shape, with_label_mass=False)
        entropy_sum = allocate_float32(target, *shape) if has_entropy_sum else None
        self._stats = PartialSoftmaxStats(partials, SoftmaxStates(), None, entropy_sum, None)
        for buffer, initial in ((partials.max, LOWEST.value), (partials.sum_exp, 0.0), (entropy_sum, 0.0)):
            if buffer is not None:
                buffer[0] = initial

    def compute_block(
        self,
        hidden: Tensor,
        weight: Tensor,
        logits: LogitBlock,
        row_stats: PartialSoftmaxStats,
        tile: MatmulTile,
        shifts: LogitShifts,
    ) -> None:
        """Do as `compute_partial_stats`, and also store the statistics of the block's columns that have a softmax."""
        end = cdiv(self._column_count, tile.block_n) * tile.block_n  # the later tiles hold only extra negatives
        count = min(max(end - logits.class_start, 0), len(weight))
        if count > 0:
            block, stats = logits._replace(class_count=count), (row_stats, self._stats)
            launch_logits_matmul(info_nce_partial_stats_kernel, hidden, weight[:count], None, block, tile, *stats)
        if count < len(weight):
            block = logits._replace(class_start=logits.class_start + count, class_count=len(weight) - count)
            compute_partial_stats(hidden, weight[count:], block, row_stats, tile, shifts)

    def merge_chunk(self, chunk: TokenChunk) -> None:
        """Add the statistics of `chunk` to the totals."""
        row_tile_count = cdiv(min(chunk.size, self._column_count - chunk.start), self._block_m)
        stats, device_tensor = self._select_parts(1 + row_tile_count), self._stats.partials.max
        tile = choose_rows_tile(device_tensor, 16)
        launch_rows(
            info_nce_merge_column_stats_kernel, self._column_count, tile, device_tensor, stats, self._column_count
        )

    def get_totals(self, target_logit: Tensor) -> PartialSoftmaxStats:
        """Return the merged statistics of all chunks, with the `target_logit` of each column."""
        return self._select_parts(1)._replace(target_logit=target_logit)

    def _select_parts(self, part_count: int) -> PartialSoftmaxStats:
        return self._stats._replace(partials=self._stats.partials._replace(part_count=part_count))
