"""What every autograd Function uses: custom ops for torch.compile, saved state, and a wrapper for backward.

A record is a named tuple, which may nest others: see flatten.py.
"""

import functools
import typing
from collections.abc import Callable
from types import GenericAlias
from typing import Any

import torch
from torch.compiler import is_compiling

from fusedloss.autograd.common.flatten import FlattenSpec, OptionalTensor, make_flatten_spec
from fusedloss.autograd.common.saved_tensor_hooks import restore_tensors, take_snapshots
from fusedloss.kernels.runtime import compat
from fusedloss.kernels.runtime.compat import is_traced
from fusedloss.kernels.runtime.launch_replay import make_replay_fn
from fusedloss.kernels.runtime.warnings import EAGER_MODE_HINT

_SCHEMA_TYPES = {torch.Tensor: "Tensor", OptionalTensor: "Tensor?", int: "int", float: "float", bool: "bool"}
_SCHEMA_TYPES |= {str: "str", int | None: "SymInt?", float | None: "float?", torch.dtype: "ScalarType"}
_SAVED_STATE_SPECS: dict[type, FlattenSpec] = {}  # by the type of each Function's saved state


def register_custom_op[Launcher: Callable[..., Any]](
    fake_impl: Callable[..., Any], *, has_collectives: bool = False
) -> Callable[[Launcher], Launcher]:
    """Decorate a launcher so that it is one custom op if `is_traced`, and otherwise skips the dispatcher.

    Both paths use launch replay, so the launcher must meet the requirements of `launch_replay.record_and_replay`. It
    takes tensors, scalars and records of them. It returns newly allocated tensors or None, alone or in records. Its
    annotations define the operator's schema. `fake_impl` takes the same arguments, and allocates what the launcher
    would return. A launcher that `has_collectives` is never replayed, because a recording would omit them.
    """

    def register_launcher(launcher: Any) -> Any:
        *parameter_types, return_type = typing.get_type_hints(launcher).values()
        inputs, outputs = make_flatten_spec(GenericAlias(tuple, tuple(parameter_types))), make_flatten_spec(return_type)
        get_first_tensor, flatten_inputs, unflatten_outputs = inputs.get_first_tensor, inputs.flatten, outputs.unflatten
        run_launcher = (lambda args: launcher(*args)) if has_collectives else make_replay_fn(launcher, flatten_inputs)
        tensor_count, has_single_output = len(inputs.tensor_types), len(outputs.tensor_types) == 1
        assert not outputs.other_types, f"{launcher.__name__} must return only tensors, not {outputs.other_types}"

        def make_flat_function(function: Callable[..., Any]) -> Callable[..., Any]:
            def call_flat(*values: Any) -> Any:
                results, _ = outputs.flatten(function(*inputs.unflatten(values[:tensor_count], values[tensor_count:])))
                return results[0] if has_single_output else results

            return call_flat

        leaf_types = *inputs.tensor_types, *inputs.other_types
        parameters = ", ".join(f"{_SCHEMA_TYPES[hint]} a{index}" for index, hint in enumerate(leaf_types))
        schema = f"({parameters}) -> ({', '.join(['Tensor?'] * len(outputs.tensor_types))})"
        name = f"fusedloss::{launcher.__name__.lstrip('_')}"
        operator = torch.library.custom_op(
            name, make_flat_function(lambda *args: run_launcher(args)), mutates_args=(), schema=schema
        )
        operator.register_fake(make_flat_function(fake_impl))

        @functools.wraps(launcher)
        def call_launcher(*args: Any) -> Any:
            if not is_traced(get_first_tensor(args)):
                return run_launcher(args)
            tensors, others = flatten_inputs(args)
            results = operator(*tensors, *others)
            return unflatten_outputs((results,) if has_single_output else results, ())

        return call_launcher

    return register_launcher


def get_fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply`, without the Python wrapper that PyTorch 2.11 adds for `setup_context` and `torch.func`.

    That wrapper more than doubles the cost of `apply`; PyTorch 2.16 has moved it to C. No Function here has a
    `setup_context`, and calls under a transform run the reference implementations.
    """
    return function.apply if is_compiling() else super(torch.autograd.Function, function).apply  # type: ignore[misc]


def save_state(ctx: Any, state: Any) -> None:
    """Save the record `state` for backward, whose `saved` parameter must be annotated with the type of `state`."""
    tensors, ctx.saved_others = _SAVED_STATE_SPECS[type(state)].flatten(state)
    ctx.save_for_backward(*tensors)
    ctx.snapshots = take_snapshots(tensors) if not is_compiling() and compat.has_saved_tensor_hooks() else None


def allocate_gradients(
    inputs: tuple[Any, ...], needs_grad: tuple[bool, ...], allocate: Callable[[Any], Any] | None = None
) -> Any:
    """Return `allocate(input)`, or None where `needs_grad` is False, for the first `len(needs_grad)` of `inputs`.

    By default a gradient is uninitialized, and has the layout of its input.
    """
    allocate = allocate or torch.empty_like
    return tuple(allocate(input) if is_needed else None for input, is_needed in zip(inputs, needs_grad, strict=False))


def deduplicate_inputs(*tensors: Any) -> list[Any]:
    """Replace repeated `tensors` by views, since torch.compile rejects one tensor as two inputs of a Function."""
    inputs: list[Any] = []
    for tensor in tensors:
        inputs.append(tensor.view_as(tensor) if tensor is not None and any(tensor is x for x in inputs) else tensor)
    return inputs


def needs_eager_grad(input: torch.Tensor) -> bool:
    """Return True if `input` needs a gradient and is not traced. torch.compile plans memory itself."""
    return input.requires_grad and torch.is_grad_enabled() and not is_traced(input)


class _DoubleBackwardGuard(torch.autograd.Function):
    """Makes `gradient` depend on `sources` in the autograd graph, and raises if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *grad_output: torch.Tensor) -> None:
        raise RuntimeError(f"fusedloss's kernels do not support double backward. Eager PyTorch does: {EAGER_MODE_HINT}")


def _materialize(grad_output: OptionalTensor) -> OptionalTensor:
    """Return `grad_output` as a tensor that a kernel can read.

    Autograd may pass one that is sparse, has its negative bit set, or is a zero tensor or wrapper without storage.
    """
    if grad_output is None or not (
        grad_output.layout != torch.strided or grad_output.is_neg() or compat.has_no_storage(grad_output)
    ):
        return grad_output
    return grad_output.to_dense().clone()


def forbid_double_backward(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Decorate `backward(ctx, saved, *grad_output)` so that its results raise an error if they are differentiated.

    `saved` is the record that forward passed to `save_state`. PyTorch's `once_differentiable` would return constants
    for a loss, whose `grad_output` requires no gradient, so second derivatives would silently be zero.
    """
    saved_type = typing.get_type_hints(backward)["saved"]
    spec = _SAVED_STATE_SPECS[saved_type] = make_flatten_spec(saved_type)
    unflatten, unflatten_unchecked = spec.unflatten, spec.unflatten_unchecked

    def run_eager_backward(ctx: Any, grad_output: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors, ctx = ctx.saved_tensors, compat.unwrap_context(ctx)
        restored = tensors if ctx.snapshots is None else restore_tensors(tensors, ctx.snapshots)
        saved = unflatten_unchecked(restored, ctx.saved_others)
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *map(_materialize, grad_output))
        with torch.no_grad():
            gradients = backward(ctx, saved, *map(_materialize, grad_output))
        return tuple(
            grad if grad is None else _DoubleBackwardGuard.apply(grad, *tensors, *grad_output) for grad in gradients
        )

    run_untraced_backward = compat.disable_compile(run_eager_backward)

    def dispatch_backward(ctx: Any, *grad_output: torch.Tensor) -> tuple[Any, ...]:
        if grad_output[0] is None and all(gradient is None for gradient in grad_output):
            return (None,) * len(ctx.needs_input_grad)
        if not is_compiling():
            return run_eager_backward(ctx, grad_output)
        if compat.is_traced_context(ctx):
            return backward(ctx, unflatten(ctx.saved_tensors, ctx.saved_others), *grad_output)
        # Forward ran eagerly, and saved state that only an eager backward can use.
        return run_untraced_backward(ctx, grad_output)

    return dispatch_backward
