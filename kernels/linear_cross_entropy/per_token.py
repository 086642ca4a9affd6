"""Avoids the fourth matmul for `reduction="none"`, where each token's grad_output is known only in backward.

That grad_output is one more factor on each row of E = exp(z - shift): see three_matmuls.py. So forward saves E for as
many tokens as fit in the workspace, and backward recomputes only the other tokens' logits. If only the hidden states
need a gradient, forward can instead run the three-matmul pass for a grad_output of 1, and backward scales the rows of
the result: two matmuls at any size.
"""

import functools

from torch import Tensor

from fusedloss.kernels.chunked_linear.accumulator import FactoredAccumulator
from fusedloss.kernels.chunked_linear.compaction import (
    TokenChunk,
    TokenOrder,
    load_token,
    make_chunk,
    make_full_chunk,
    split_into_chunks,
)
from fusedloss.kernels.chunked_linear.plan import (
    ChunkPlan,
    LinearWorkload,
    estimate_peak_bytes,
    get_min_chunk_size,
    list_chunk_plans,
    plan_slices,
)
from fusedloss.kernels.chunked_linear.shifts import NO_SHIFTS, allocate_shifts
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.strided import StridedView, get_row_offset, load_strided, make_strided_view
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs, compute_coefficient_table
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import compute_partial_stats
from fusedloss.kernels.linear_cross_entropy.grad_logits import (
    convert_exponentials_to_grad_logits,
    make_grad_logits_buffers,
    split_row_outputs,
)
from fusedloss.kernels.linear_cross_entropy.scores import compute_score_entries, overwrite_score_entries
from fusedloss.kernels.linear_cross_entropy.three_matmuls import ExtraClasses, compute_chunk_exponentials
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput, HeadState, PrecomputedGradients
from fusedloss.kernels.linear_cross_entropy.vocab_parallel import plan_common_chunks
from fusedloss.kernels.runtime.language import tl, triton


def save_exponentials(
    context: HeadContext, plan: ChunkPlan, output: HeadOutput, extra_classes: ExtraClasses
) -> PrecomputedGradients:
    """Store the results and token states in `output`, and return E for the chunk at position 0, which runs last."""
    gathered_hidden = context.allocate_scratch(plan.chunk_size, context.hidden_size)
    exponentials = context.allocate_scratch(plan.chunk_size, context.class_count)
    stats, shifts = context.allocate_partial_stats(plan), allocate_shifts(exponentials, plan.chunk_size)
    weight = context.get_weight_slice(0, context.class_count, context.allocate_weight_copy(plan))
    rounding_error = context.allocate_rounding_error(plan)
    *recomputed_chunks, saved_chunk = split_into_chunks(output.state.order, plan.chunk_size)
    stats_shifts = shifts if context.shifts_statistics else NO_SHIFTS
    for chunk in recomputed_chunks:
        logits = context.gather_chunk(chunk, gathered_hidden, stats_shifts)
        compute_partial_stats(gathered_hidden, weight, logits, stats, context.tile, stats_shifts)
        context.finalize_chunk(chunk, extra_classes.merge_partial_stats(chunk, stats), output)
    compute_chunk_exponentials(
        context, saved_chunk, gathered_hidden, weight, exponentials, shifts, stats, rounding_error, extra_classes
    )
    stats = extra_classes.merge_partial_stats(saved_chunk, stats)
    context.finalize_chunk(saved_chunk, stats, output, is_shifted=not context.options.needs_token_stats)
    return PrecomputedGradients(
        exponentials=exponentials, gathered_hidden=gathered_hidden, shift=shifts.raised, rounding_error=rounding_error
    )


def compute_saved_chunk_gradients(
    context: HeadContext, state: HeadState, saved: PrecomputedGradients, grad_outputs: GradOutputs
) -> LinearGradients:
    """Return the gradients of the chunk at position 0, and overwrite `saved`. `grad_outputs.entropy` must be None."""
    plan = plan_common_chunks(context, plan_saved_exponentials)
    order, exponentials, gathered_hidden = state.order, saved.exponentials, saved.gathered_hidden
    assert plan is not None and exponentials is not None and gathered_hidden is not None and saved.shift is not None
    grad_outputs = grad_outputs._replace(token_weight=context.token_weight)
    chunk = make_chunk(order, 0, plan.chunk_size)
    logits = context.make_logit_block(chunk)
    buffers = make_grad_logits_buffers(context, exponentials, gathered_hidden, saved.shift, saved.rounding_error)
    convert_exponentials_to_grad_logits(context, chunk, state.token_states, grad_outputs, buffers)
    row_factor, total_error = split_row_outputs(buffers.row_outputs)
    if grad_outputs.scores is not None:
        table = compute_coefficient_table(context.softmax, order, state.token_states, grad_outputs)
        score_entries = compute_score_entries(context, state, grad_outputs.scores, table)
        overwrite_score_entries(
            score_entries, exponentials, logits, row_factor, None if saved.rounding_error is None else total_error
        )

    weight, weight_chunk = None, chunk
    if context.options.needs_grad.hidden:
        weight = context.get_weight_slice(0, context.class_count, context.allocate_weight_copy(plan))
    chunk_size = plan.chunk_size
    if chunk_size < context.token_count:
        # The matmul assumes that the chunks at higher positions have initialized the weight's gradient, but here they
        # run afterwards. With the order truncated to this chunk, it overwrites that gradient.
        saved_order = TokenOrder(
            order.token_index[:chunk_size], order.target[:chunk_size], order.valid_token_count.clamp(max=chunk_size)
        )
        weight_chunk = make_full_chunk(saved_order)
    accumulator = FactoredAccumulator(context, plan)
    accumulator.add_chunk(
        exponentials,
        logits,
        weight,
        gathered_hidden,
        row_factor,
        total_error,
        weight_chunk=weight_chunk,
        completes_hidden_gradient=chunk_size >= context.token_count,
    )
    return accumulator.gradients


@triton.jit
def linear_cross_entropy_scale_rows_kernel(
    gradient: StridedView, hidden_size: int, chunk: TokenChunk, grad_output: StridedView, tile: tl.constexpr
) -> None:
    """Multiply each non-ignored token's row of `gradient` by its `grad_output`, in place.

    Grid: one program for each `tile.block_m` tokens.
    """
    token, target, _ = load_token(chunk, get_program_rows(tile))
    scale, row_ptr = load_strided(grad_output, token, target >= 0), gradient.data + get_row_offset(gradient, token)
    for start in range(0, hidden_size, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        ptr, mask = row_ptr + column.to(tl.int64) * gradient.step, (target >= 0) & (column < hidden_size)
        tl.store(ptr, tl.load(ptr, mask, 0.0).to(tl.float32) * scale, mask)


def scale_hidden_gradient(gradient: Tensor, order: TokenOrder, grad_output: Tensor) -> None:
    """Apply each token's `grad_output`, in place, to a `gradient` that was computed for a grad_output of 1."""
    hidden_size = gradient.shape[-1]
    launch_rows(
        linear_cross_entropy_scale_rows_kernel,
        len(order.token_index),
        choose_rows_tile(gradient, hidden_size),
        gradient,
        make_strided_view(gradient, gradient.dim() - 1),
        hidden_size,
        make_full_chunk(order),
        make_strided_view(grad_output),
    )


@functools.lru_cache(1024)
def plan_saved_exponentials(workload: LinearWorkload, budget: int | None) -> ChunkPlan | None:
    """Return the plan with the largest chunk whose E fits in `budget`, or None if that chunk is too small."""
    step, has_float32_sum = workload.tile.block_m, plan_slices(workload, budget).has_float32_weight_sum
    min_chunk_size = get_min_chunk_size(workload)
    # As in `plan_full_vocabulary`, the default budget excludes a cast of the weight and a float32 sum of its gradient.
    counted_workload = workload._replace(copies_weight=False) if budget is None else workload
    for chunk_size in range(list_chunk_plans(workload)[0].chunk_size, max(min_chunk_size, 1) - 1, -step):
        plan = ChunkPlan(chunk_size, workload.class_count, has_float32_sum and chunk_size < workload.token_count)
        peak_bytes = estimate_peak_bytes(
            counted_workload,
            plan._replace(has_float32_weight_sum=False) if budget is None else plan,
            is_single_pass=True,
        )
        if peak_bytes <= (budget or workload.default_budget):
            return plan
    return None
