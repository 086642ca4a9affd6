"""The autograd Functions and custom operators of `distillation_loss` and `linear_distillation_loss`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    allocate_gradients,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.precomputed_gradients import consume_or_recompute_gradients, release_saved_buffer
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.reduction import allocate_loss_outputs, scale_in_place
from fusedloss.kernels.distillation.given_logits import (
    DistillationCall,
    DistillationState,
    run_distillation_backward,
    run_distillation_forward,
)
from fusedloss.kernels.distillation.kernels import allocate_row_states, allocate_token_results
from fusedloss.kernels.distillation.linear_heads import (
    LinearDistillationCall,
    LinearDistillationOutput,
    can_precompute_student_gradients,
    run_linear_distillation_backward,
    run_linear_distillation_forward,
)
from fusedloss.kernels.runtime.compat import is_traced
from fusedloss.kernels.runtime.launch_replay import record_and_replay


class SavedDistillation(NamedTuple):
    call: DistillationCall
    state: DistillationState


def _make_fake_forward_outputs(call: DistillationCall, normalizer: OptionalTensor) -> tuple[Tensor, DistillationState]:
    loss, denominator = allocate_loss_outputs(call.student_logits, call.target.shape, call.softmax.reduction)
    return loss, DistillationState(denominator, allocate_row_states(call.target))


@register_custom_op(_make_fake_forward_outputs)
def _distillation_forward(call: DistillationCall, normalizer: OptionalTensor) -> tuple[Tensor, DistillationState]:
    return run_distillation_forward(call, normalizer)


@register_custom_op(lambda saved, grad_output: torch.empty_like(saved.call.student_logits))
def _distillation_backward(saved: SavedDistillation, grad_output: Tensor) -> Tensor:
    return run_distillation_backward(saved.call, saved.state, grad_output)


class Distillation(torch.autograd.Function):
    """Returns the loss. `logits` is `call.student_logits`, passed separately so that autograd tracks it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: DistillationCall, normalizer: OptionalTensor) -> Tensor:
        loss, state = _distillation_forward(call, normalizer)
        save_state(ctx, SavedDistillation(call, state))
        return loss

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedDistillation, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        return _distillation_backward(saved, grad_output), None, None


class SavedLinearDistillation(NamedTuple):
    call: LinearDistillationCall
    term_table: Tensor  # `DistillationResults.term_table`
    denominator: OptionalTensor
    precomputed: LinearGradients


def _make_fake_student_gradients(call: LinearDistillationCall, *_: Any) -> LinearGradients:
    return LinearGradients(*allocate_gradients(call.student.tensors, call.needs_grad))


def _make_fake_linear_forward_outputs(
    call: LinearDistillationCall, normalizer: OptionalTensor, should_precompute: bool
) -> LinearDistillationOutput:
    target = call.target
    loss, denominator = allocate_loss_outputs(target, target.shape, call.reduction)
    gradients = _make_fake_student_gradients(call) if should_precompute else LinearGradients()
    return LinearDistillationOutput(loss, allocate_token_results(target), denominator, gradients)


@register_custom_op(_make_fake_linear_forward_outputs)
def _linear_distillation_forward(
    call: LinearDistillationCall, normalizer: OptionalTensor, should_precompute: bool
) -> LinearDistillationOutput:
    return run_linear_distillation_forward(call, normalizer, should_precompute)


@register_custom_op(_make_fake_student_gradients)
def _linear_distillation_backward(
    call: LinearDistillationCall, term_table: Tensor, denominator: OptionalTensor, grad_output: Tensor
) -> LinearGradients:
    return run_linear_distillation_backward(call, term_table, denominator, grad_output)


@record_and_replay
def _scale_gradients(gradients: LinearGradients, grad_output: Tensor) -> None:
    for gradient in gradients:
        if gradient is not None:
            scale_in_place(gradient, grad_output)


def _finalize_precomputed_gradients(precomputed: LinearGradients, grad_output: Tensor) -> LinearGradients:
    """Move the `precomputed` gradients out of the autograd graph, and multiply them by `grad_output` in place."""
    gradients = LinearGradients(*map(release_saved_buffer, precomputed))
    _scale_gradients(gradients, grad_output)
    return gradients


class LinearDistillation(torch.autograd.Function):
    """Returns the loss, and each token's divergence and entropy, which are not differentiable.

    `hidden`, `weight` and `bias` are `call.student.tensors`, passed separately so that autograd tracks them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: OptionalTensor,
        call: LinearDistillationCall,
        normalizer: OptionalTensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.is_traced = is_traced(hidden)
        # A traced backward copies the precomputed gradients (precomputed_gradients.py), and `workspace_mib` does not
        # account for those copies.
        may_exceed_workspace = ctx.is_traced and call.workspace_mib
        ctx.has_precomputed_gradients = can_precompute_student_gradients(call) and not may_exceed_workspace
        out = _linear_distillation_forward(call, normalizer, ctx.has_precomputed_gradients)
        save_state(ctx, SavedLinearDistillation(call, out.results.term_table, out.denominator, out.gradients))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(out.results.divergence, out.results.entropy)
        return out.loss, out.results.divergence, out.results.entropy

    @staticmethod
    @forbid_double_backward
    def backward(
        ctx: Any, saved: SavedLinearDistillation, grad_output: Tensor, *_: OptionalTensor
    ) -> tuple[OptionalTensor, ...]:
        gradients = consume_or_recompute_gradients(
            ctx,
            saved.precomputed,
            grad_output,
            finalize=lambda: _finalize_precomputed_gradients(saved.precomputed, grad_output),
            recompute=lambda: _linear_distillation_backward(
                saved.call, saved.term_table, saved.denominator, grad_output
            ),
        )
        return *gradients, None, None
