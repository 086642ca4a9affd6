"""The autograd Functions of the element-wise losses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    allocate_gradients,
    deduplicate_inputs,
    forbid_double_backward,
    get_fast_apply,
    needs_eager_grad,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.common.speculative_gradients import SpeculativeCall, make_speculative_function
from fusedloss.kernels import elementwise as kernels
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.speculative_gradients import should_speculate
from fusedloss.kernels.elementwise import ElementwiseGradients, ElementwiseInputs, ElementwiseOptions


class ElementwiseSaved(NamedTuple):
    inputs: ElementwiseInputs
    options: ElementwiseOptions
    state: OptionalTensor  # the denominator of a weighted mean


def _make_fake_forward_outputs(inputs: ElementwiseInputs, options: ElementwiseOptions) -> tuple[Tensor, OptionalTensor]:
    input = inputs.input
    loss = kernels.allocate_losses(input) if options.reduction == "none" else allocate_float32(input)
    return loss, allocate_float32(input) if kernels.is_weighted_mean(inputs, options) else None


@register_custom_op(_make_fake_forward_outputs)
def _elementwise_forward(inputs: ElementwiseInputs, options: ElementwiseOptions) -> tuple[Tensor, OptionalTensor]:
    return kernels.elementwise_forward(inputs, options)


def _allocate_gradients(inputs: ElementwiseInputs, needs_grad: tuple[bool, bool]) -> ElementwiseGradients:
    return ElementwiseGradients(*allocate_gradients(inputs, needs_grad))


@register_custom_op(lambda saved, needs_grad, grad_output: _allocate_gradients(saved.inputs, needs_grad))
def _elementwise_backward(
    saved: ElementwiseSaved, needs_grad: tuple[bool, bool], grad_output: Tensor
) -> ElementwiseGradients:
    gradients = _allocate_gradients(saved.inputs, needs_grad)
    kernels.elementwise_backward(saved.inputs, saved.options, saved.state, grad_output, gradients)
    return gradients


class Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weights: tuple[OptionalTensor, OptionalTensor],
        options: ElementwiseOptions,
    ) -> Tensor:
        inputs = ElementwiseInputs(input, target, *weights)
        loss, denominator = _elementwise_forward(inputs, options)
        save_state(ctx, ElementwiseSaved(inputs, options, denominator))
        return loss

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: ElementwiseSaved, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        needs_input_grad, needs_target_grad = ctx.needs_input_grad[:2]
        gradients = _elementwise_backward(saved, (needs_input_grad, needs_target_grad), grad_output)
        return gradients.input, gradients.target, None, None


SpeculativeElementwise = make_speculative_function(
    ElementwiseSaved,
    allocate_gradients=_allocate_gradients,
    forward=kernels.elementwise_forward,
    backward=kernels.elementwise_backward,
)


def apply_elementwise(inputs: ElementwiseInputs, options: ElementwiseOptions) -> Tensor:
    """Return the differentiable loss of `inputs`, with a speculative gradient where that is faster.

    kernels/common/speculative_gradients.py explains that gradient.
    """
    input, target, weight, pos_weight = inputs
    needs_only_input_grad = needs_eager_grad(input) and not target.requires_grad
    if needs_only_input_grad and options.reduction != "none" and should_speculate(input):
        return get_fast_apply(SpeculativeElementwise)(
            SpeculativeCall(options.loss_name, inputs, options), input, target
        )
    if target is input:  # this check costs less host time than the call
        input, target = deduplicate_inputs(input, target)
    return get_fast_apply(Elementwise)(input, target, (weight, pos_weight), options)
