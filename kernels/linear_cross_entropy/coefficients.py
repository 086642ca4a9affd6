"""Combines a token's state with its grad_outputs into its `GradCoefficients`.

The gradient with respect to a logit z is

    exp(z - max) * (softmax_factor + entropy_factor * (z - max)) - grad_loss * m

where m is the class's label mass from label smoothing (see common/softmax.py), or 0 without it. The target's entry is
`grad_target` instead, which also includes the derivative of the logit scale and the soft cap.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import undo_temperature
from fusedloss.kernels.chunked_linear.compaction import (
    TokenChunk,
    TokenOrder,
    get_token_count,
    load_token,
    make_full_chunk,
)
from fusedloss.kernels.chunked_linear.token_table import GradCoefficients
from fusedloss.kernels.common.math import INF, LOWEST, exp
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, load_grad_scale, store_fields
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams, scale_and_cap_backward
from fusedloss.kernels.common.strided import StridedView, load_strided
from fusedloss.kernels.linear_cross_entropy.token_state import TokenState, load_token_state
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer


class GradOutputs(NamedTuple):
    """The gradients that autograd passes to backward, and the constant weight of each token's loss."""

    loss: GradOutput
    token_weight: StridedView | None = None
    entropy: StridedView | None = None
    logsumexp: StridedView | None = None
    scores: StridedView | None = None  # (..., K): see scores.py
    score_bound: StridedView | None = None  # each token's sum of the absolute values of `scores`
    temperature: Pointer | None = None  # `Affine.temperature`, by which the gradients above are already divided
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def load_grad_loss(grad_outputs: GradOutputs, token: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """Load the gradient with respect to each token's loss, including the mean's denominator and `token_weight`."""
    grad_loss = load_grad_scale(grad_outputs.loss, token, is_valid)
    if grad_outputs.token_weight is not None:
        grad_loss *= load_strided(grad_outputs.token_weight, token, is_valid)
    return grad_loss


@triton.jit
def compute_token_coefficients(
    softmax: SoftmaxParams, state: TokenState, grad_outputs: GradOutputs, token: tl.tensor, is_valid: tl.tensor
) -> GradCoefficients:
    """Return the coefficients of each `token`. `max` is inf where `is_valid` is False."""
    grad_loss = load_grad_loss(grad_outputs, token, is_valid)
    softmax_factor, grad_target = state.softmax_factor * grad_loss, state.grad_target * grad_loss
    entropy_factor = tl.full(is_valid.shape, 0, tl.float32)
    # With p the softmax, a grad_output g adds g p for the logsumexp, and -g p (log p + entropy) for the entropy.
    target_minus_max = tl.maximum(state.target_logit - state.max, LOWEST)
    if grad_outputs.logsumexp is not None:
        extra_factor = load_strided(grad_outputs.logsumexp, token, is_valid) * exp(-state.log_shifted_sum)
        softmax_factor += extra_factor
        grad_target += extra_factor * exp(target_minus_max)
    if grad_outputs.entropy is not None:
        entropy_factor = -load_strided(grad_outputs.entropy, token, is_valid) * exp(-state.log_shifted_sum)
        extra_factor = entropy_factor * (state.entropy - state.log_shifted_sum)
        softmax_factor += extra_factor
        grad_target += extra_factor * exp(target_minus_max)
        grad_target += entropy_factor * (exp(target_minus_max) * target_minus_max)
    # The lower limit keeps softmax_factor / grad_bound finite.
    non_target_sum = tl.minimum(tl.maximum(state.sum_exp, 2.0**-60), 1.0)
    grad_bound = (
        tl.abs(grad_target)
        + tl.abs(softmax_factor) * non_target_sum
        + tl.abs(entropy_factor)
        + tl.abs(grad_loss * state.label_mass)
    )
    if grad_outputs.score_bound is not None:
        grad_bound += load_strided(grad_outputs.score_bound, token, is_valid)
    target_logit = undo_temperature(grad_outputs.temperature, token, is_valid, state.target_logit)
    grad_target = scale_and_cap_backward(softmax, target_logit, grad_target)
    return GradCoefficients(
        tl.where(is_valid, state.max, INF), softmax_factor, entropy_factor, grad_loss, grad_target, grad_bound
    )


@triton.jit
def linear_cross_entropy_coefficients_kernel(
    softmax: SoftmaxParams,
    chunk: TokenChunk,
    token_states: tl.tensor,
    grad_outputs: GradOutputs,
    table: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store the `GradCoefficients` of `chunk` in `table`, from its `token_states` and `grad_outputs`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    token, target, _ = load_token(chunk, row)
    is_valid = target >= 0
    state = load_token_state(token_states, chunk, row, is_valid)
    store_fields(
        table, row, get_token_count(chunk), compute_token_coefficients(softmax, state, grad_outputs, token, is_valid)
    )


def compute_coefficient_table(
    softmax: SoftmaxParams, order: TokenOrder, token_states: Tensor, grad_outputs: GradOutputs
) -> Tensor:
    """Return the `GradCoefficients` of all tokens as a (fields, positions) table of float32."""
    token_count = len(order.token_index)
    table = allocate_float32(token_states, len(GradCoefficients._fields), token_count)
    launch_rows(
        linear_cross_entropy_coefficients_kernel,
        token_count,
        choose_rows_tile(token_states, 16),
        token_states,
        softmax,
        make_full_chunk(order),
        token_states,
        grad_outputs,
        table,
    )
    return table
