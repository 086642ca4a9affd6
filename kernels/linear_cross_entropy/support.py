"""The kernels of `support_ids`, which run before and after the head: see fusedloss/functional/support.py.

A slot is an index into a token's ids. An alternative is a class of the token's support other than its target.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.math import INF, exp
from fusedloss.kernels.common.reduction import allocate_float32, store_fields
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import (
    SoftmaxOptions,
    SoftmaxParams,
    SoftmaxState,
    compute_token_loss,
    make_empty_state,
    make_softmax_params,
    merge_states,
)
from fusedloss.kernels.common.strided import StridedView, load_strided, make_optional_strided_view, make_strided_view
from fusedloss.kernels.runtime.language import JITFunction, tl, triton


class SupportSlots(NamedTuple):
    """Both are (..., K) and contiguous."""

    ids: Tensor  # int64: each class once, and -1 in the other slots
    is_alternative: Tensor  # bool


class SupportResults(NamedTuple):
    """All are float32."""

    log_prob: Tensor  # (...): the target's, over the support
    log_mass: Tensor  # (...): the log of the support's total probability
    softmax_grad: Tensor  # (3, tokens): the first three fields of each token's `SoftmaxGrad`


@triton.jit
def _get_slots(
    row: tl.tensor, row_count: tl.tensor, start: tl.tensor, slot_count: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's slots from `start` on, their offsets in a contiguous tensor, and their in-bounds mask."""
    slot = start + tl.arange(0, tile.block_n)[None, :]
    return slot, row.to(tl.int64) * slot_count + slot, (row < row_count) & (slot < slot_count)


@triton.jit
def support_slots_kernel(
    sorted_ids: tl.tensor,
    source_slots: tl.tensor,
    support_count: int,
    targets: StridedView,
    ignore_index: int,
    out: SupportSlots,
    row_count: int,
    slot_count: int,
    tile: tl.constexpr,
) -> None:
    """Store `out`. An id belongs to the support if its `source_slots` is below `support_count`.

    Grid: one program for each `tile.block_m` tokens.
    """
    row = get_program_rows(tile)
    target = load_strided(targets, row, row < row_count).to(tl.int64)
    for start in range(0, slot_count, tile.block_n):
        slot, offset, mask = _get_slots(row, row_count, start, slot_count, tile)
        ids = tl.load(sorted_ids + offset, mask, -1)
        previous_ids = tl.load(sorted_ids + offset - 1, mask & (slot > 0), -1)
        is_first = (ids != previous_ids) & (ids >= 0) & (target != ignore_index)
        is_in_support = tl.load(source_slots + offset, mask, 0) < support_count
        tl.store(out.ids + offset, tl.where(is_first, ids, -1), mask)
        tl.store(out.is_alternative + offset, is_first & is_in_support & (ids != target), mask)


@triton.jit
def _load_alternatives(
    slot_log_probs: tl.tensor, is_alternative: tl.tensor, offset: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Load the alternatives' log-probabilities, and -inf for the other slots."""
    return tl.where(tl.load(is_alternative + offset, mask, 0) != 0, tl.load(slot_log_probs + offset, mask, 0.0), -INF)


@triton.jit
def support_forward_kernel(
    softmax: SoftmaxParams,
    log_prob: StridedView,
    slot_log_probs: tl.tensor,
    is_alternative: tl.tensor,
    out: SupportResults,
    row_count: int,
    slot_count: int,
    tile: tl.constexpr,
) -> None:
    """Store `out`: a cross-entropy whose logits are the log-probabilities of the target and of the alternatives.

    Grid: one program for each `tile.block_m` tokens.
    """
    row = get_program_rows(tile)
    row_mask, state = row < row_count, make_empty_state(row)
    zeros = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, slot_count, tile.block_n):
        _, offset, mask = _get_slots(row, row_count, start, slot_count, tile)
        logits = _load_alternatives(slot_log_probs, is_alternative, offset, mask)
        state = merge_states(state, SoftmaxState(logits, zeros + 1, zeros, zeros), 1)
    loss, grad = compute_token_loss(softmax, state, 0 * row, load_strided(log_prob, row, row_mask), row_mask, False)
    tl.store(out.log_prob + row, 0.0 - loss, row_mask)  # negating would give -0.0 for ignored tokens
    tl.store(out.log_mass + row, grad.max + grad.log_shifted_sum, row_mask)
    store_fields(out.softmax_grad, row, row_count, (grad.max, grad.softmax_factor, grad.grad_target_logit))


@triton.jit
def support_backward_kernel(
    slot_log_probs: tl.tensor,
    is_alternative: tl.tensor,
    softmax_grad: tl.tensor,
    grad_log_prob: "StridedView | None",
    grad_log_mass: "StridedView | None",
    grad_target: tl.tensor,
    grad_slots: tl.tensor,
    row_count: int,
    slot_count: int,
    tile: tl.constexpr,
) -> None:
    """Store the gradients with respect to the log-probabilities of the target and of the slots.

    Grid: one program for each `tile.block_m` tokens.
    """
    row = get_program_rows(tile)
    row_mask, zeros = row < row_count, tl.full(row.shape, 0, tl.float32)
    grad_mass = zeros if grad_log_mass is None else load_strided(grad_log_mass, row, row_mask)
    # `log_mass` is the loss plus the target's logit, and `log_prob` is minus the loss.
    grad_loss = grad_mass if grad_log_prob is None else grad_mass - load_strided(grad_log_prob, row, row_mask)
    row_max = tl.load(softmax_grad + row, row_mask, 0.0)
    factor = grad_loss * tl.load(softmax_grad + row_count + row, row_mask, 0.0)
    grad_target_logit = tl.load(softmax_grad + row_count + row_count + row, row_mask, 0.0)
    tl.store(grad_target + row, grad_loss * grad_target_logit + grad_mass, row_mask)
    for start in range(0, slot_count, tile.block_n):
        _, offset, mask = _get_slots(row, row_count, start, slot_count, tile)
        logits = _load_alternatives(slot_log_probs, is_alternative, offset, mask)
        tl.store(grad_slots + offset, exp(logits - row_max) * factor, mask)


def _launch_tokens(kernel: JITFunction, slots: Tensor, *arguments: object) -> None:
    """Launch `kernel(*arguments, row_count, slot_count, tile)` on the tokens of `slots`, (..., K)."""
    sizes = slots.shape[:-1].numel(), slots.shape[-1]
    launch_rows(kernel, sizes[0], choose_rows_tile(slots, sizes[1]), slots, *arguments, *sizes)


def allocate_support_slots(ids: Tensor) -> SupportSlots:
    return SupportSlots(ids.new_empty(ids.shape, dtype=torch.int64), ids.new_empty(ids.shape, dtype=torch.bool))


def mark_support_slots(
    sorted_ids: Tensor, source_slots: Tensor, support_count: int | None, target: Tensor, ignore_index: int
) -> SupportSlots:
    """Return the slots for the results of a stable sort of each token's `support_count` ids and then its other ids.

    `support_count` is never None. Its annotation lets it be a symbolic size in the operator's schema.
    """
    out, sort_results = allocate_support_slots(sorted_ids), (sorted_ids.contiguous(), source_slots.contiguous())
    arguments = support_count, make_strided_view(target), ignore_index, out
    _launch_tokens(support_slots_kernel, sorted_ids, *sort_results, *arguments)
    return out


def allocate_support_results(log_prob: Tensor) -> SupportResults:
    shapes = log_prob.shape, log_prob.shape, (3, log_prob.numel())
    return SupportResults(*(allocate_float32(log_prob, *shape) for shape in shapes))


def compute_support_results(log_prob: Tensor, slot_log_probs: Tensor, is_alternative: Tensor) -> SupportResults:
    """Normalize `log_prob`. It and `slot_log_probs` are over all classes."""
    out, softmax = allocate_support_results(log_prob), make_softmax_params(SoftmaxOptions(), 1, None)
    inputs = make_strided_view(log_prob), slot_log_probs.contiguous(), is_alternative.contiguous()
    _launch_tokens(support_forward_kernel, slot_log_probs, softmax, *inputs, out)
    return out


def allocate_support_gradients(slot_log_probs: Tensor) -> tuple[Tensor, Tensor]:
    shape = slot_log_probs.shape
    return allocate_float32(slot_log_probs, *shape[:-1]), allocate_float32(slot_log_probs, *shape)


def compute_support_gradients(
    slot_log_probs: Tensor,
    is_alternative: Tensor,
    softmax_grad: Tensor,
    grad_log_prob: Tensor | None,
    grad_log_mass: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the gradients with respect to the first two arguments of `compute_support_results`."""
    out = allocate_support_gradients(slot_log_probs)
    saved = slot_log_probs.contiguous(), is_alternative.contiguous(), softmax_grad.contiguous()
    grad_outputs = map(make_optional_strided_view, (grad_log_prob, grad_log_mass))
    _launch_tokens(support_backward_kernel, slot_log_probs, *saved, *grad_outputs, *out)
    return out
