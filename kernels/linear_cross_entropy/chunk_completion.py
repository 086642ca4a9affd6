"""The three-matmul pass's row-wise steps between its matmuls, in one launch, since launches set a small call's time.

The steps are finalize.py, grad_logits.py for a grad_output of 1, and after the last chunk the loss's reduction.
"""

from typing import NamedTuple

from fusedloss.kernels.chunked_linear.affine import Affine
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, get_token_count
from fusedloss.kernels.chunked_linear.hooks import TargetTransform
from fusedloss.kernels.chunked_linear.shifts import ARRIVAL_COUNT_OFFSET, LogitShifts
from fusedloss.kernels.common.reduction import GradOutput, reduce_loss_kernel
from fusedloss.kernels.common.rows import launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults, linear_cross_entropy_finalize_kernel
from fusedloss.kernels.linear_cross_entropy.grad_logits import (
    GradLogitsBuffers,
    choose_conversion_tile,
    linear_cross_entropy_convert_exponentials_kernel,
)
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class LossTotal(NamedTuple):
    """The float32 scalars that receive the reduced loss, as `reduce_terms` returns them. None without a reduction."""

    loss: Pointer = None
    denominator: Pointer = None  # of a mean


@triton.jit
def linear_cross_entropy_complete_chunk_kernel(
    softmax: SoftmaxParams,
    affine: Affine,
    chunk: TokenChunk,
    partial_stats: PartialSoftmaxStats,
    results: HeadResults,
    token_states: tl.tensor,
    grad_outputs: GradOutputs,
    buffers: GradLogitsBuffers,
    total: LossTotal,
    counters: tl.tensor,
    is_shifted: tl.constexpr,
    target_transform: "TargetTransform | None",
    tile: tl.constexpr,
) -> None:
    """Finalize and convert the rows of `chunk`. At position 0, the last program to finish also stores `total`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    token_weight = grad_outputs.token_weight
    linear_cross_entropy_finalize_kernel(
        softmax, chunk, partial_stats, token_weight, results, token_states, is_shifted, target_transform, tile
    )
    tl.debug_barrier()  # other threads read these rows' losses and `token_states`
    linear_cross_entropy_convert_exponentials_kernel(softmax, affine, chunk, token_states, grad_outputs, buffers, tile)
    if total.loss is not None:
        arrival_count = tl.atomic_add(counters + ARRIVAL_COUNT_OFFSET, 1, sem="acq_rel") + 1
        if (chunk.start == 0) & (arrival_count == tl.num_programs(0)):
            block_size: tl.constexpr = min(tile.block_m * tile.block_n, 512)
            reduce_loss_kernel(results.loss, get_token_count(chunk), grad_outputs.loss.denominator, *total, block_size)


def complete_chunk(
    context: HeadContext,
    chunk: TokenChunk,
    partial_stats: PartialSoftmaxStats,
    shifts: LogitShifts,
    buffers: GradLogitsBuffers,
    output: HeadOutput,
    total: LossTotal,
) -> None:
    """Store the results and token states of `chunk` in `output`, and convert `buffers`. Chunk 0 must run last."""
    token_states = output.state.token_states
    partial_stats, target_transform = context.get_finalize_inputs(chunk, partial_stats)
    launch_rows(
        linear_cross_entropy_complete_chunk_kernel,
        chunk.size,
        choose_conversion_tile(context.softmax, buffers),
        token_states,
        context.softmax,
        context.affine,
        chunk,
        partial_stats,
        output.results,
        token_states,
        GradOutputs(GradOutput(None, output.state.denominator), context.token_weight),
        buffers,
        total,
        shifts.row_count,
        not context.options.needs_token_stats,
        target_transform,
    )
