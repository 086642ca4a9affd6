"""The autograd function and the custom operators of SigLIP's loss on the chunked linear layer."""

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
from fusedloss.kernels.common.reduction import allocate_float32, allocate_loss_outputs
from fusedloss.kernels.sigmoid_contrastive.launchers import run_sigmoid_backward, run_sigmoid_forward
from fusedloss.kernels.sigmoid_contrastive.types import (
    RowGradients,
    SigmoidGradients,
    SigmoidInputs,
    SigmoidOptions,
    SigmoidState,
    allocate_row_totals,
)


class SavedSigmoid(NamedTuple):
    differentiable_inputs: tuple[Tensor, Tensor, Tensor, Tensor]  # saved so that a second derivative raises
    inputs: SigmoidInputs
    options: SigmoidOptions
    state: SigmoidState


class SigmoidContrastive(torch.autograd.Function):
    """The first four arguments receive the gradients. `inputs` holds them detached and prepared for the kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        scale: Tensor,
        bias: Tensor,
        inputs: SigmoidInputs,
        options: SigmoidOptions,
        normalizer: OptionalTensor,
    ) -> Tensor:
        loss, state = _sigmoid_contrastive_forward(inputs, options, normalizer)
        save_state(ctx, SavedSigmoid((queries, keys, scale, bias), inputs, options, state))
        return loss

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedSigmoid, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        grad_rows, grad_calibration = _sigmoid_contrastive_backward(
            saved.inputs, saved.options, saved.state, grad_output
        )
        grad_scale, grad_bias = (None, None) if grad_calibration is None else (grad_calibration[0], grad_calibration[1])
        return grad_rows.queries, grad_rows.keys, grad_scale, grad_bias, None, None, None


def _make_fake_forward_outputs(
    inputs: SigmoidInputs, options: SigmoidOptions, normalizer: OptionalTensor
) -> tuple[Tensor, SigmoidState]:
    target, precomputed = inputs.target, RowGradients()
    loss, denominator = allocate_loss_outputs(target, target.shape, options.reduction)
    if options.has_precomputed_gradients():
        rows = inputs.queries.rows, inputs.keys.rows
        needs_grad = options.needs_query_grad, options.needs_key_grad
        precomputed = RowGradients(
            *allocate_gradients(rows, needs_grad, lambda tensor: torch.empty_like(tensor, dtype=torch.float32))
        )
    return loss, SigmoidState(allocate_row_totals(target, options), denominator, precomputed)


def _make_fake_gradients(inputs: SigmoidInputs, options: SigmoidOptions, *_: Any) -> SigmoidGradients:
    queries, keys = inputs.queries.rows, inputs.keys.rows
    grad_rows = RowGradients(
        queries.new_empty(queries.shape, dtype=options.query_dtype) if options.needs_query_grad else None,
        keys.new_empty(keys.shape, dtype=options.key_dtype) if options.needs_key_grad else None,
    )
    return SigmoidGradients(grad_rows, allocate_float32(queries, 2) if options.needs_calibration_grad else None)


@register_custom_op(_make_fake_forward_outputs)
def _sigmoid_contrastive_forward(
    inputs: SigmoidInputs, options: SigmoidOptions, normalizer: OptionalTensor
) -> tuple[Tensor, SigmoidState]:
    return run_sigmoid_forward(inputs, options, normalizer)


@register_custom_op(_make_fake_gradients)
def _sigmoid_contrastive_backward(
    inputs: SigmoidInputs, options: SigmoidOptions, state: SigmoidState, grad_output: Tensor
) -> SigmoidGradients:
    return run_sigmoid_backward(inputs, options, state, grad_output)
