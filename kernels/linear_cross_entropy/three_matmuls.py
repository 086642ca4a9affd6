"""The three-matmul pass: computes the loss and its gradients in forward, and the logits only once.

For each chunk it stores E = exp(z - shift), where z is a logit and the shift is usually the target's logit (see
chunked_linear/shifts.py). Once the target's entry is set, E is the gradient with respect to the logits up to one factor
for each row, so the gradient matmuls follow immediately. That requires a scalar grad_output, and a dtype with float32's
range for E. The last matmul of the weight's gradient is deferred to backward, where it applies the grad_output without
another pass over that gradient. If there is only one chunk, so is the scatter of the hidden states' gradient.
"""

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.accumulator import FactoredAccumulator, start_hidden_all_reduce
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, TokenOrder, make_chunk, split_into_chunks
from fusedloss.kernels.chunked_linear.gradient_matmuls import launch_weight_gradient_matmul
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock
from fusedloss.kernels.chunked_linear.plan import ChunkPlan
from fusedloss.kernels.chunked_linear.scatter import NO_CENTER_TERM, CenterTerm, scatter_hidden_gradient
from fusedloss.kernels.chunked_linear.shifts import LogitShifts, allocate_shifts
from fusedloss.kernels.chunked_linear.target_rounding import WeightCorrection, correct_target_rounding
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.reduction import allocate_float32, scale_in_place
from fusedloss.kernels.linear_cross_entropy.chunk_completion import LossTotal, complete_chunk
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats, compute_exponentials
from fusedloss.kernels.linear_cross_entropy.grad_logits import make_grad_logits_buffers, split_row_outputs
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput, PrecomputedGradients


class ExtraClasses:
    """Classes that share the context's softmax but are computed separately: the quantized ones, or other ranks'.

    The pass calls these methods in order: the first once, and the others for each chunk. This base class adds no
    classes.
    """

    has_center_term = False  # whether `add_hidden_gradient` may return one

    def extend_partial_stats(
        self, partial_stats: PartialSoftmaxStats, rounding_error: Tensor | None
    ) -> tuple[PartialSoftmaxStats, PartialSoftmaxStats]:
        """Return the statistics that the context's classes write, and the statistics of all classes."""
        return partial_stats, partial_stats

    def synchronize_shifts(self, shifts: LogitShifts) -> None:
        """Optionally overwrite the `shifts` that `gather_chunk` initialized."""

    def compute_exponentials(
        self, chunk: TokenChunk, gathered_hidden: Tensor, partial_stats: PartialSoftmaxStats, shifts: LogitShifts
    ) -> bool:
        """Compute the extra classes' statistics. Return True if `shifts` may have been raised, which needs a retry."""
        return False

    def merge_partial_stats(self, chunk: TokenChunk, partial_stats: PartialSoftmaxStats) -> PartialSoftmaxStats:
        """Return the statistics from which `chunk` is finalized."""
        return partial_stats

    def add_hidden_gradient(self, chunk: TokenChunk, parts: Tensor | None) -> CenterTerm:
        """Add the extra classes' terms to `parts`, the partial sums of the gradient of the hidden states."""
        return NO_CENTER_TERM

    def add_weight_and_bias_gradients(self, chunk: TokenChunk, gathered_hidden: Tensor, row_factor: Tensor) -> None:
        """Accumulate those gradients. If the weight needs one, `gathered_hidden` already includes `row_factor`."""


NO_EXTRA_CLASSES = ExtraClasses()


def compute_chunk_exponentials(
    context: HeadContext,
    chunk: TokenChunk,
    gathered_hidden: Tensor,
    weight: Tensor,
    exponentials: Tensor,
    shifts: LogitShifts,
    stats: PartialSoftmaxStats,
    rounding_error: Tensor | None,
    extra_classes: ExtraClasses,
) -> LogitBlock:
    """Gather `chunk`, and run `compute_exponentials` and its retries with the same shifts as `extra_classes`."""
    logits = context.gather_chunk(chunk, gathered_hidden, shifts)

    def run_attempt(attempt_shifts: LogitShifts) -> None:
        compute_exponentials(
            gathered_hidden, weight, exponentials, logits, attempt_shifts, stats, rounding_error, context.tile
        )

    extra_classes.synchronize_shifts(shifts)
    run_attempt(shifts)
    run_attempt(shifts.get_retry_shifts())
    if extra_classes.compute_exponentials(chunk, gathered_hidden, stats, shifts):
        run_attempt(shifts.get_retry_shifts())
    return logits


def run_three_matmul_pass(
    context: HeadContext,
    plan: ChunkPlan,
    output: HeadOutput,
    total: LossTotal,
    extra_classes: ExtraClasses = NO_EXTRA_CLASSES,
) -> PrecomputedGradients:
    """Store the results and token states in `output` and `total`, and return the gradients for a grad_output of 1.

    The weight's gradient lacks the chunk at position 0, which runs last, until `finalize_gradients` adds it.
    """
    state, needs_weight_grad = output.state, context.options.needs_grad.weight
    accumulator = FactoredAccumulator(context, plan)
    gathered_hidden = context.allocate_scratch(plan.chunk_size, context.hidden_size)
    exponentials = context.allocate_scratch(plan.chunk_size, context.class_count)
    stats = context.allocate_partial_stats(plan)
    weight = context.get_weight_slice(0, context.class_count, context.allocate_weight_copy(plan))
    rounding_error = torch.empty_like(stats.partials.sum_exp) if context.tracks_rounding_error else None
    stats, all_class_stats = extra_classes.extend_partial_stats(stats, rounding_error)
    shifts = allocate_shifts(exponentials, plan.chunk_size)
    target_gradients = allocate_float32(exponentials, plan.chunk_size) if context.corrects_weight_gradient else None
    buffers = make_grad_logits_buffers(
        context, exponentials, gathered_hidden, shifts.raised, rounding_error, target_gradients
    )
    row_factor, total_error = split_row_outputs(buffers.row_outputs)
    defers_scatter = needs_weight_grad and plan.chunk_size >= context.token_count and not extra_classes.has_center_term

    for chunk in split_into_chunks(state.order, plan.chunk_size):
        logits = compute_chunk_exponentials(
            context, chunk, gathered_hidden, weight, exponentials, shifts, stats, rounding_error, extra_classes
        )
        complete_chunk(
            context, chunk, extra_classes.merge_partial_stats(chunk, all_class_stats), shifts, buffers, output, total
        )
        accumulator.add_chunk(
            exponentials,
            logits,
            weight,
            gathered_hidden,
            row_factor,
            total_error,
            weight_chunk=chunk if chunk.start > 0 else None,  # `finalize_gradients` runs the matmul at position 0
            target_gradients=target_gradients,
            add_extra_classes=extra_classes.add_hidden_gradient,
            defers_scatter=defers_scatter,
        )
        extra_classes.add_weight_and_bias_gradients(chunk, gathered_hidden, row_factor)
    if not needs_weight_grad:
        return PrecomputedGradients(accumulator.gradients)
    precomputed = PrecomputedGradients(
        accumulator.gradients, exponentials, gathered_hidden, target_gradients=target_gradients
    )
    if not defers_scatter or accumulator.hidden_parts is None:
        return precomputed
    return precomputed._replace(hidden_parts=accumulator.hidden_parts, row_outputs=buffers.row_outputs)


def finalize_gradients(
    context: HeadContext, precomputed: PrecomputedGradients, order: TokenOrder, grad_output: Tensor | None = None
) -> LinearGradients:
    """Run the deferred steps, multiply the gradients by the scalar `grad_output` in place, and return them."""
    finalize_hidden_gradient(context, precomputed, order, grad_output)
    start_hidden_all_reduce(context, precomputed.gradients)
    finalize_parameter_gradients(context, precomputed, order, grad_output)
    return precomputed.gradients


def finalize_hidden_gradient(
    context: HeadContext, precomputed: PrecomputedGradients, order: TokenOrder, grad_output: Tensor | None
) -> None:
    """Do as `finalize_gradients`, for the hidden states."""
    gradient, parts, row_outputs = precomputed.gradients.hidden, precomputed.hidden_parts, precomputed.row_outputs
    if gradient is None or parts is None or row_outputs is None:
        _scale_gradient(gradient, grad_output)
        return
    row_factor, total_error = split_row_outputs(row_outputs)
    weight, chunk, dtype = context.operands.weight, make_chunk(order, 0, len(row_factor)), context.config.dtype
    scatter_hidden_gradient(parts, total_error, row_factor, weight, chunk, gradient, dtype, grad_output=grad_output)


def finalize_parameter_gradients(
    context: HeadContext, precomputed: PrecomputedGradients, order: TokenOrder, grad_output: Tensor | None
) -> None:
    """Do as `finalize_gradients`, for the weight and the bias."""
    gradient, exponentials, gathered_hidden = (
        precomputed.gradients.weight,
        precomputed.exponentials,
        precomputed.gathered_hidden,
    )
    _scale_gradient(precomputed.gradients.bias, grad_output)
    if gradient is None or exponentials is None or gathered_hidden is None:
        _scale_gradient(gradient, grad_output)
        return
    chunk = make_chunk(order, 0, len(exponentials))
    launch_weight_gradient_matmul(
        exponentials,
        gathered_hidden,
        gradient,
        chunk,
        context.active_class_count,
        context.tile,
        factor=grad_output,
        rescale=grad_output is not None,
    )
    if precomputed.target_gradients is not None:
        correction = WeightCorrection(gradient, gathered_hidden, grad_output)
        logits = context.make_logit_block(chunk)
        correct_target_rounding(exponentials, logits, precomputed.target_gradients, weight_correction=correction)


def _scale_gradient(gradient: Tensor | None, grad_output: Tensor | None) -> None:
    if gradient is not None and grad_output is not None:
        scale_in_place(gradient, grad_output)
