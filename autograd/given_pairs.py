"""The autograd Functions and custom operators of the losses on given pairs and triplets.

`similar`, (N,), is nonzero for a pair that the loss pulls together and 0 for one that it pushes apart. It is None for
triplets.

`GivenPairs` computes the gradients in backward. `SpeculativeGivenPairs` writes them "speculatively" in forward, for a
predicted `grad_output`, and its backward computes them only if the prediction was wrong or missing. That saves one read
of the inputs: see kernels/common/speculative_gradients.py.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    allocate_gradients,
    deduplicate_inputs,
    forbid_double_backward,
    needs_eager_grad,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.common.speculative_gradients import SpeculativeCall, make_speculative_function
from fusedloss.kernels.common.reduction import allocate_loss_outputs
from fusedloss.kernels.common.speculative_gradients import should_speculate
from fusedloss.kernels.embeddings.embedding_matrix import compute_inverse_norms
from fusedloss.kernels.given_pairs import (
    GivenPairsInputs,
    GivenPairsOptions,
    GivenPairsState,
    PerInputTensors,
    allocate_table,
    launch_backward,
    launch_forward,
)


class GivenPairsSaved(NamedTuple):
    inputs: GivenPairsInputs
    options: GivenPairsOptions
    state: GivenPairsState


def _make_fake_forward_outputs(
    inputs: GivenPairsInputs, options: GivenPairsOptions, similar: OptionalTensor
) -> tuple[Tensor, GivenPairsState]:
    loss, _ = allocate_loss_outputs(inputs.first, (inputs.first.shape[0],), options.reduction)
    inverse_norms = PerInputTensors(*compute_inverse_norms(inputs, options.distance == "cosine", allocate_only=True))
    return loss, GivenPairsState(allocate_table(inputs.first), inverse_norms)


@register_custom_op(_make_fake_forward_outputs)
def _given_pairs_forward(
    inputs: GivenPairsInputs, options: GivenPairsOptions, similar: OptionalTensor
) -> tuple[Tensor, GivenPairsState]:
    return launch_forward(inputs, options, similar)


def _allocate_input_gradients(inputs: GivenPairsInputs, needs_grad: tuple[bool, bool, bool]) -> PerInputTensors:
    """Allocate a gradient for each of `inputs` that `needs_grad`: contiguous, whatever the input's strides."""
    return PerInputTensors(*allocate_gradients(inputs, needs_grad, lambda input: input.new_empty(input.shape)))


@register_custom_op(lambda saved, needs_grad, grad_output: _allocate_input_gradients(saved.inputs, needs_grad))
def _given_pairs_backward(
    saved: GivenPairsSaved, needs_grad: tuple[bool, bool, bool], grad_output: Tensor
) -> PerInputTensors:
    gradients = _allocate_input_gradients(saved.inputs, needs_grad)
    launch_backward(saved.inputs, saved.options, saved.state, grad_output, gradients)
    return gradients


class GivenPairs(torch.autograd.Function):
    """Compute the loss in forward and the gradients in backward. Unlike `SpeculativeGivenPairs`, it can be traced."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        third: OptionalTensor,
        similar: OptionalTensor,
        options: GivenPairsOptions,
    ) -> Tensor:
        inputs = GivenPairsInputs(first, second, third)
        loss, state = _given_pairs_forward(inputs, options, similar)
        save_state(ctx, GivenPairsSaved(inputs, options, state))
        return loss

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: GivenPairsSaved, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        needs_grad_first, needs_grad_second, needs_grad_third, *_ = ctx.needs_input_grad
        gradients = _given_pairs_backward(saved, (needs_grad_first, needs_grad_second, needs_grad_third), grad_output)
        return gradients.first, gradients.second, gradients.third, None, None


SpeculativeGivenPairs = make_speculative_function(
    GivenPairsSaved, allocate_gradients=_allocate_input_gradients, forward=launch_forward, backward=launch_backward
)


def apply_given_pairs(tensors: list[Tensor], similar: OptionalTensor, options: GivenPairsOptions) -> Tensor:
    """Return the loss of `tensors`, each (N, D): two for pairs, or three for triplets.

    Only a large eager call that needs a gradient is speculative. Its loss must be a scalar, because the predicted
    `grad_output` is a single value.
    """
    inputs = GivenPairsInputs(*deduplicate_inputs(*tensors))
    if any(needs_eager_grad(x) for x in tensors) and options.reduction != "none" and should_speculate(*tensors):
        history_key = "pairs" if inputs.third is None else "triplets"
        return SpeculativeGivenPairs.apply(SpeculativeCall(history_key, inputs, options, unsaved=(similar,)), *inputs)
    return GivenPairs.apply(inputs.first, inputs.second, inputs.third, similar, options)
