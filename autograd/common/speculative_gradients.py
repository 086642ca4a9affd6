"""The Function of a memory-bound loss whose forward also writes its gradients, for a predicted `grad_output`.

kernels/common/speculative_gradients.py explains the method. Only large eager calls use this Function; the others use
the loss's regular Function, at no additional cost. `make_speculative_function` takes launchers with these signatures:

    allocate_gradients(inputs, needs_grad) -> gradients, an annotated record of uninitialized tensors
    forward(inputs, options, *unsaved, gradients, prediction) -> (loss, state)
    backward(inputs, options, state, grad_output, gradients, prediction)

In a repeated backward, `prediction` is None and `gradients` is uninitialized.
"""

import typing
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import OptionalTensor, forbid_double_backward, save_state
from fusedloss.kernels.common.speculative_gradients import Prediction, get_grad_output_history, make_prediction
from fusedloss.kernels.runtime.launch_replay import record_and_replay


class SpeculativeCall(NamedTuple):
    """The Function's first argument. The others are the differentiable inputs, in the order of their gradients."""

    history_key: Hashable  # calls with equal keys share a history of `grad_output` values
    inputs: tuple[OptionalTensor, ...]
    options: tuple[Any, ...]
    unsaved: tuple[OptionalTensor, ...] = ()  # tensors that only forward reads


def make_speculative_function(
    saved_type: type,
    *,
    allocate_gradients: Callable[..., Any],
    forward: Callable[..., tuple[Tensor, Any]],
    backward: Callable[..., None],
) -> type[torch.autograd.Function]:
    """Return the Function for these launchers. `saved_type` is a record with `inputs`, `options` and `state`."""
    gradients_type = typing.get_type_hints(allocate_gradients)["return"]

    class SpeculativeSaved(NamedTuple):
        regular: saved_type  # type: ignore[valid-type]
        gradients: gradients_type  # type: ignore[valid-type]
        predicted_grad_output: Tensor

    @record_and_replay
    def launch_forward(
        call: SpeculativeCall, needs_grad: tuple[bool, ...], history: Tensor
    ) -> tuple[Tensor, Any, Any, Tensor]:
        prediction, gradients = make_prediction(history), allocate_gradients(call.inputs, needs_grad)
        loss, state = forward(call.inputs, call.options, *call.unsaved, gradients, prediction)
        return loss, state, gradients, prediction.value

    launch_backward = record_and_replay(backward)

    class SpeculativeFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: SpeculativeCall, first_input: Tensor, *other_inputs: OptionalTensor) -> Tensor:
            ctx.history = get_grad_output_history(first_input.device, call.history_key)
            ctx.needs_grad = ctx.needs_input_grad[1:]
            loss, state, gradients, predicted_grad_output = launch_forward(call, ctx.needs_grad, ctx.history)
            regular = saved_type(inputs=call.inputs, options=call.options, state=state)
            save_state(ctx, SpeculativeSaved(regular, gradients, predicted_grad_output))
            return loss

        @staticmethod
        @forbid_double_backward
        def backward(ctx: Any, saved: SpeculativeSaved, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
            regular: Any = saved.regular
            speculative: Any = saved.gradients
            # Autograd may keep and modify a gradient. So the speculative ones are returned only once, and as `.data`,
            # which has a separate version counter. A second backward, after `retain_graph`, allocates new ones.
            if ctx.history is not None:
                prediction, ctx.history = Prediction(ctx.history, saved.predicted_grad_output), None
                gradients = speculative._make([None if grad is None else grad.data for grad in speculative])
            else:
                prediction, gradients = None, allocate_gradients(regular.inputs, ctx.needs_grad)
            launch_backward(regular.inputs, regular.options, regular.state, grad_output, gradients, prediction)
            return None, *gradients

    return SpeculativeFunction
