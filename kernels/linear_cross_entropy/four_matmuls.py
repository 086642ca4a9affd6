"""The backward of the four-matmul pass: recomputes the logits, and from them the gradients.

It supports every dtype and any grad_outputs. It fits in a small workspace, because it stores G, the gradient with
respect to the logits, for only one slice of the classes at a time. Its forward is the statistics pass.
"""

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.accumulator import GradientAccumulator, SlicedAccumulator
from fusedloss.kernels.chunked_linear.compaction import split_into_chunks
from fusedloss.kernels.chunked_linear.float16_scales import compute_float16_scales
from fusedloss.kernels.chunked_linear.plan import ChunkPlan, plan_slices
from fusedloss.kernels.chunked_linear.token_table import GradCoefficients
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs, compute_coefficient_table
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.grad_epilogue import compute_grad_logits, pad_column_coefficients
from fusedloss.kernels.linear_cross_entropy.scores import compute_score_entries, overwrite_score_entries
from fusedloss.kernels.linear_cross_entropy.types import HeadState


def run_four_matmul_backward(
    context: HeadContext,
    state: HeadState,
    grad_outputs: GradOutputs,
    start_position: int = 0,
    initial: LinearGradients | None = None,
) -> LinearGradients:
    """Return the gradients of the tokens from `start_position` on, added to those of earlier tokens in `initial`."""
    plan, order = plan_slices(context.workload, context.budget), state.order
    if 0 in (context.token_count, context.class_count):
        return GradientAccumulator(context, plan, initial).zero_gradients()
    grad_outputs = grad_outputs._replace(token_weight=context.token_weight)
    row_table = compute_coefficient_table(context.softmax, order, state.token_states, grad_outputs)
    score_entries = None
    if grad_outputs.scores is not None:
        score_entries = compute_score_entries(context, state, grad_outputs.scores, row_table)
    column_table = context.add_column_coefficients(state, grad_outputs, row_table)
    float16_scales = None
    if context.options.dtype == torch.float16:
        float16_scales = compute_float16_scales(order, row_table, column_table, _compute_max_gain(context))
    column_coefficients = pad_column_coefficients(column_table, context.class_count, context.tile)

    gathered_hidden = context.allocate_scratch(plan.chunk_size, context.hidden_size)
    scratch = context.allocate_scratch(plan.chunk_size, plan.slice_size)
    weight_copy, rounding_error = context.allocate_weight_copy(plan), _allocate_rounding_error(context, plan)
    accumulator = SlicedAccumulator(
        context, plan, gathered_hidden, initial=initial, float16_scales=float16_scales, rounding_error=rounding_error
    )
    can_overlap_all_reduce = context.shard is not None and not context.corrects_target_rounding
    for chunk in split_into_chunks(order, plan.chunk_size, start_position):
        chunk_logits = context.gather_chunk(chunk, gathered_hidden)
        accumulator.start_chunk(chunk)
        overlaps_all_reduce = can_overlap_all_reduce and chunk.start == start_position
        target_gradients = None
        if context.corrects_target_rounding:
            target_gradients = row_table[GradCoefficients._fields.index("grad_target"), chunk.start :]
        if rounding_error is not None:
            rounding_error.zero_()
        for logits, weight_slice in context.iterate_slices(chunk_logits, plan.slice_size, weight_copy):
            grad_logits = scratch[:, : round_up_to_16(len(weight_slice))]
            compute_grad_logits(
                gathered_hidden,
                weight_slice,
                grad_logits,
                logits,
                context.tile,
                row_coefficients=row_table,
                column_coefficients=column_coefficients,
                rounding_error=rounding_error,
                has_entropy_grad=grad_outputs.entropy is not None,
            )
            if score_entries is not None:
                overwrite_score_entries(
                    score_entries, grad_logits, logits, accumulator.get_row_scale(chunk), rounding_error
                )
            is_complete = overlaps_all_reduce and logits.class_start + len(weight_slice) == context.class_count
            accumulator.add_slice(
                grad_logits, logits, weight_slice, target_gradients, completes_hidden_gradient=is_complete
            )
        if not overlaps_all_reduce:
            accumulator.finalize_chunk(chunk)
    return accumulator.gradients


def _allocate_rounding_error(context: HeadContext, plan: ChunkPlan) -> Tensor | None:
    """Return None if there are class scales: G includes them, so its rows do not sum to zero."""
    return context.allocate_rounding_error(plan) if context.affine.class_scale is None else None


def _compute_max_gain(context: HeadContext) -> Tensor | float:
    """Return the maximum ratio of the gradient with respect to a dot product to that with respect to its logit."""
    gain: Tensor | float = abs(context.options.softmax.logit_scale)
    for scale in (context.affine.token_scale, context.affine.class_scale):
        gain = gain if scale is None else gain * scale.abs().amax()
    return gain
