"""Replaces each row's softmax statistics by the mean over its pair of rows, as directions.py requires."""

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, load_token
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import allocate_states, average_states, load_merged_states, store_state
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.finalize import merge_token_stats
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def info_nce_pair_stats_kernel(
    chunk: TokenChunk, stats: PartialSoftmaxStats, out: PartialSoftmaxStats, tile: tl.constexpr
) -> None:
    """Store in `out`, as its only part, the mean of the `stats` of rows 2 i and 2 i + 1 for both of them.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row, lane = get_program_rows(tile), tl.arange(0, tile.block_n)[None, :]
    _, target, _ = load_token(chunk, row)
    is_valid = target >= 0
    state = average_states(
        load_merged_states(stats.partials, row, is_valid, lane),
        load_merged_states(stats.partials, row ^ 1, is_valid, lane),
    )
    store_state(out.partials, 0, row, state, is_valid)
    if stats.entropy_sum is not None:
        entropy_sum, _ = merge_token_stats(stats, row, is_valid, lane, state.max)
        partner_entropy_sum, _ = merge_token_stats(stats, row ^ 1, is_valid, lane, state.max)
        tl.store(out.entropy_sum + row, 0.5 * (entropy_sum + partner_entropy_sum), is_valid)


def average_pair_stats(chunk: TokenChunk, stats: PartialSoftmaxStats) -> PartialSoftmaxStats:
    """Return the averaged `stats`. `chunk` must start at an even position, and no token may be ignored."""
    device_tensor = stats.target_logit
    out = stats._replace(
        partials=allocate_states(device_tensor, 1, chunk.size, with_label_mass=False),
        entropy_sum=None if stats.entropy_sum is None else allocate_float32(device_tensor, 1, chunk.size),
    )
    tile = choose_rows_tile(device_tensor, 64)
    launch_rows(info_nce_pair_stats_kernel, chunk.size, tile, device_tensor, chunk, stats, out)
    return out
