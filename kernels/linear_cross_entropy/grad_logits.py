"""Converts a stored E = exp(z - shift) into G, the gradient with respect to the logits z, up to one factor per row.

Without label smoothing or `scales_exponentials`, only the target's entry of E is written. The row factor is applied
where that is cheap: to the gathered hidden states for the weight's gradient, and after the matmul for the gradient of
the hidden states.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, apply_affine_scales, load_affine, undo_temperature
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, load_token, sum_parts
from fusedloss.kernels.common.math import exp, reciprocal_or_zero
from fusedloss.kernels.common.matmul import PointerOperand, make_pointer_operand
from fusedloss.kernels.common.reduction import allocate_float32, store_fields
from fusedloss.kernels.common.rows import RowsTile, choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams, compute_label_mass, scale_and_cap_backward
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs, compute_token_coefficients, load_grad_loss
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.token_state import load_token_state
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer


class GradLogitsBuffers(NamedTuple):
    exponentials: PointerOperand  # (chunk, classes): modified in place
    gathered_hidden: PointerOperand | None  # (chunk, hidden size): multiplied by the row factor in place
    shift: Pointer  # (chunk,), float32: the shift in E = exp(z - shift)
    rounding_error: Pointer | None  # (parts, chunk), float32: of the exponentials' row sums
    part_count: int | None  # of `rounding_error`
    row_outputs: Pointer  # (2, chunk), float32: receives each row's factor and its total rounding error
    target_gradients: Pointer | None  # (chunk,), float32: receives the targets' entries, before `Affine`'s scales
    local_class_count: int | None  # this rank's class count, if the weight is sharded
    # Multiply E by the row factor and `Affine`'s scales, which costs a pass over E. The stored row factor is then 1.
    scales_exponentials: tl.constexpr
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _rescale_exponentials(
    softmax: SoftmaxParams,
    affine: Affine,
    chunk: TokenChunk,
    exponentials: PointerOperand,
    class_count: tl.tensor,
    row: tl.tensor,
    is_valid: tl.tensor,
    in_place_scale: tl.tensor,
    smoothing_scale: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """Replace E by (`in_place_scale` * E - `smoothing_scale` * `compute_label_mass`) times the scales of `affine`.

    Return the sum of each row's rounding errors, each divided by its class scale if there is one.
    """
    error = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, exponentials.columns, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        ptr = exponentials.data + row.to(tl.int64) * exponentials.row_stride + column
        mask = is_valid & (column < exponentials.columns)
        exact = tl.load(ptr, mask, 0.0).to(tl.float32) * in_place_scale
        if softmax.smoothing is not None:
            exact -= smoothing_scale * compute_label_mass(softmax, 0.0, column, column < class_count)
        affine_values = load_affine(affine, chunk, row, column, column < class_count)
        exact = apply_affine_scales(affine, affine_values, exact)
        rounded = exact.to(exponentials.data.dtype.element_ty)
        tl.store(ptr, rounded, mask)
        if affine.class_scale is None:
            error += rounded.to(tl.float32) - exact
        else:
            error += (rounded.to(tl.float32) - exact) * reciprocal_or_zero(affine_values.class_scale)
    tl.debug_barrier()  # these stores must precede another thread's store of the target's entry
    return tl.sum(error, 1, keep_dims=True)


@triton.jit
def linear_cross_entropy_convert_exponentials_kernel(
    softmax: SoftmaxParams,
    affine: Affine,
    chunk: TokenChunk,
    token_states: tl.tensor,
    grad_outputs: GradOutputs,
    buffers: GradLogitsBuffers,
    tile: tl.constexpr,
) -> None:
    """Update `buffers` from `token_states` and `grad_outputs`, so that G is the row factor times E.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    dtype: tl.constexpr = buffers.exponentials.data.dtype.element_ty
    token, target, _ = load_token(chunk, row)
    is_valid = target >= 0
    class_count, has_target = softmax.class_count, is_valid
    if buffers.local_class_count is not None:
        class_count, has_target = buffers.local_class_count, is_valid & (target < buffers.local_class_count)
    state = load_token_state(token_states, chunk, row, is_valid)
    # The target's entry is stored divided by the row factor, which the z-loss or the logsumexp's grad_output can
    # cancel to exactly zero. A negligible nonzero factor is then substituted.
    if grad_outputs.logsumexp is None:
        softmax_factor = tl.where(
            state.softmax_factor == 0, state.grad_target * 2.0**-30 * exp(-state.log_shifted_sum), state.softmax_factor
        )
    else:
        coefficients = compute_token_coefficients(softmax, state, grad_outputs, token, is_valid)
        min_factor = coefficients.grad_bound * 2.0**-30 * exp(-state.log_shifted_sum)
        softmax_factor = tl.where(
            tl.abs(coefficients.softmax_factor) < min_factor, min_factor, coefficients.softmax_factor
        )
    # The softmax term of G is exp_factor * E. It includes the loss's grad_output only if the logsumexp has one too.
    exp_factor = softmax_factor * exp(tl.load(buffers.shift + row, is_valid, 0.0) - state.max)
    row_factor = (
        exp_factor * load_grad_loss(grad_outputs, token, is_valid) if grad_outputs.logsumexp is None else exp_factor
    )
    in_place_scale = tl.full(row.shape, 1, tl.float32)
    if buffers.scales_exponentials:
        row_factor, in_place_scale = in_place_scale, row_factor

    if grad_outputs.logsumexp is None:
        if buffers.scales_exponentials:  # `exp_factor` may underflow, if a joint softmax's other row has the maximum
            target_entry = state.grad_target * load_grad_loss(grad_outputs, token, is_valid)
        else:
            target_entry = tl.where(exp_factor == 0, 0.0, state.grad_target / exp_factor)
        target_logit = undo_temperature(affine.temperature, token, is_valid, state.target_logit)
        target_entry = scale_and_cap_backward(softmax, target_logit, target_entry)
    else:
        target_entry = tl.where(exp_factor == 0, 0.0, coefficients.grad_target / exp_factor) * in_place_scale
    if buffers.target_gradients is not None:
        tl.store(buffers.target_gradients + row, target_entry, is_valid)
    target_affine, row_error = load_affine(affine, chunk, row, target, has_target), tl.full(row.shape, 0, tl.float32)
    if buffers.part_count is not None:
        stored_error = sum_parts(buffers.rounding_error, buffers.part_count, chunk, row, is_valid)
        row_error = apply_affine_scales(affine, target_affine, stored_error * in_place_scale)
    if buffers.scales_exponentials or softmax.smoothing is not None:
        smoothing_scale = (
            scale_and_cap_backward(softmax, state.target_logit, reciprocal_or_zero(exp_factor)) * in_place_scale
        )
        rescale_error = _rescale_exponentials(
            softmax,
            affine,
            chunk,
            buffers.exponentials,
            class_count,
            row,
            is_valid,
            in_place_scale,
            smoothing_scale,
            tile,
        )
        row_error += rescale_error if affine.class_scale is None else rescale_error * target_affine.class_scale
        if softmax.smoothing is not None:
            smoothing_entry = -smoothing_scale * compute_label_mass(softmax, 0.0, target, has_target)
            smoothing_entry = apply_affine_scales(affine, target_affine, smoothing_entry)
            row_error -= smoothing_entry.to(dtype).to(tl.float32) - smoothing_entry
    target_entry = apply_affine_scales(affine, target_affine, target_entry)
    if buffers.local_class_count is not None:
        target_entry = tl.where(has_target, target_entry, 0.0)
    row_error += target_entry.to(dtype).to(tl.float32) - target_entry
    target_ptr = buffers.exponentials.data + row.to(tl.int64) * buffers.exponentials.row_stride + target
    tl.store(target_ptr, target_entry, has_target)
    store_fields(buffers.row_outputs, row, chunk.size, (row_factor, row_error))

    if buffers.gathered_hidden is not None:
        for start in range(0, buffers.gathered_hidden.columns, tile.block_n):
            column = start + tl.arange(0, tile.block_n)[None, :]
            ptr = buffers.gathered_hidden.data + row.to(tl.int64) * buffers.gathered_hidden.row_stride + column
            mask = is_valid & (column < buffers.gathered_hidden.columns)
            tl.store(ptr, tl.load(ptr, mask, 0.0) * row_factor, mask)


def make_grad_logits_buffers(
    context: HeadContext,
    exponentials: Tensor,
    gathered_hidden: Tensor,
    shift: Tensor,
    rounding_error: Tensor | None,
    target_gradients: Tensor | None = None,
) -> GradLogitsBuffers:
    """Return the record of these buffers, with `row_outputs` allocated."""
    scales_exponentials = context.config.has_float32_gradients
    scales_hidden = context.options.needs_grad.weight and not scales_exponentials
    return GradLogitsBuffers(
        exponentials=make_pointer_operand(exponentials),
        gathered_hidden=make_pointer_operand(gathered_hidden) if scales_hidden else None,
        shift=shift,
        rounding_error=rounding_error,
        part_count=None if rounding_error is None else len(rounding_error),
        row_outputs=allocate_float32(shift, 2, len(exponentials)),
        target_gradients=target_gradients,
        local_class_count=None if context.shard is None else context.class_count,
        scales_exponentials=tl.constexpr(scales_exponentials),
    )


def split_row_outputs(row_outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the row factors, (chunk,), and of the total rounding errors, (1, chunk)."""
    return row_outputs[0], row_outputs[1:]


def choose_conversion_tile(softmax: SoftmaxParams, buffers: GradLogitsBuffers) -> RowsTile:
    """Return a wide tile if the conversion makes a pass over E."""
    column_count = 2048 if softmax.smoothing or buffers.scales_exponentials.value else 256
    return choose_rows_tile(buffers.shift, column_count, element_count=2048)


def convert_exponentials_to_grad_logits(
    context: HeadContext, chunk: TokenChunk, token_states: Tensor, grad_outputs: GradOutputs, buffers: GradLogitsBuffers
) -> None:
    """Convert `buffers.exponentials` in place."""
    arguments = context.softmax, context.affine, chunk, token_states, grad_outputs, buffers
    tile = choose_conversion_tile(context.softmax, buffers)
    launch_rows(linear_cross_entropy_convert_exponentials_kernel, chunk.size, tile, token_states, *arguments)
