"""Evaluates losses with their gradients, and asserts that each is within `error_limit` of its float64 value."""

import contextlib
import functools
import inspect
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from fusedloss import reference
from fusedloss.reference import error_limit, relative_error

KERNEL_OPTIONS = ("inplace_backward", "workspace_mib")  # these affect no result, so a `reference_fn` may lack them
# The arguments that autocast casts.
MATMUL_OPERANDS = ("input", "linear_weight", "linear_bias", "queries", "keys", "embeddings", "centers")
MATMUL_OPERANDS += ("head", "teacher_input", "teacher_head")


class LossAndGradients(NamedTuple):
    outputs: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]  # by argument name

    @property
    def loss(self):
        return self.outputs[0]

    def get_named_tensors(self):
        return {f"output {index}": output for index, output in enumerate(self.outputs)} | self.gradients


def compute_weighted_sum(result):
    """Reduce `result` to a scalar that gives each differentiable element a distinct grad_output, the first 1."""
    elements = torch.cat([output.flatten() for output in tree_leaves(result) if output.requires_grad])
    weights = torch.arange(len(elements), dtype=torch.float32, device=elements.device).cos()
    return (elements * weights).sum()


def run_backward(result, arguments, *, objective=compute_weighted_sum, grad_output=1.0, **grad_options):
    """Differentiate `grad_output * objective(result)` with respect to the `arguments` that require a gradient."""
    outputs = tree_leaves(result)
    leaves = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    gradients = {}
    if any(output.requires_grad for output in outputs):
        scalar = grad_output * objective(result)
        values = torch.autograd.grad(scalar, list(leaves.values()), materialize_grads=True, **grad_options)
        gradients = dict(zip(leaves, values, strict=True))
    return LossAndGradients([output.detach() for output in outputs], gradients)


def evaluate_loss(loss, *args, objective=compute_weighted_sum, grad_output=1.0, autocast=None, **kwargs):
    """Run `loss` forward, under autocast if `autocast` is a dtype, and backward, without synchronizing."""
    with torch.autocast(torch.get_default_device().type, autocast) if autocast else contextlib.nullcontext():
        result = loss(*args, **kwargs)
    return run_backward(result, _bind_arguments(loss, args, kwargs), objective=objective, grad_output=grad_output)


def evaluate_in_float64(reference_fn, arguments, **options):
    """Return `evaluate_loss` of `reference_fn` on float64 copies of `arguments`."""
    return evaluate_loss(reference_fn, **cast_arguments(arguments, torch.float64), **options)


def get_first_output(result):
    return result if torch.is_tensor(result) else result[0]


@contextlib.contextmanager
def use_deterministic_algorithms(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def compile_fullgraph(function):
    """Compile `function` from a clean cache, without graph breaks. Inductor is too slow to use on the CPU."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")


def cast_arguments(arguments, dtype):
    """Return `arguments` with each floating tensor copied to a `dtype` leaf, with the same `requires_grad`."""
    return {
        name: value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
        if _is_floating_tensor(value)
        else value
        for name, value in arguments.items()
    }


def assert_accurate(
    loss,
    *args,
    reference_fn=None,
    objective=compute_weighted_sum,
    grad_output=1.0,
    autocast=None,
    gradient_subsets=None,
    allow_float32_error=False,
    **kwargs,
):
    """Compare `loss(*args, **kwargs)` with the reference implementation in float64, and return its `LossAndGradients`.

    The tolerance is `error_limit` of the first argument's dtype, or of `autocast` if the loss has matmul operands that
    autocast casts. Integer outputs must be equal.

    reference_fn: defaults to the function with the same name in `fusedloss.reference`.
    gradient_subsets: maps an argument's name to an index into its gradient. Those elements are also compared alone.
    allow_float32_error: for values at which float32 cannot meet the tolerance, also accept twice the error of
        `reference_fn` in float32. This always applies to a float16 result, where it is larger only under underflow.
    """
    arguments = _bind_arguments(loss, args, kwargs)
    precision = next(iter(arguments.values())).dtype
    reference_arguments = {name: value for name, value in arguments.items() if name not in KERNEL_OPTIONS}
    if autocast and reference_arguments.keys() & {"linear_weight", "keys", "centers", "head"}:
        precision = autocast
        operands = {name: value for name, value in reference_arguments.items() if name in MATMUL_OPERANDS}
        reference_arguments |= cast_arguments(operands, autocast)
    reference_arguments = cast_arguments(reference_arguments, torch.float64)

    run = functools.partial(evaluate_loss, objective=objective, grad_output=grad_output)
    reference_fn = reference_fn or getattr(reference, loss.__name__)

    def get_compared_tensors(result):
        subsets = {f"{name}, subset": result.gradients[name][index] for name, index in (gradient_subsets or {}).items()}
        return result.get_named_tensors() | subsets

    @functools.cache
    def evaluate_float32_reference():
        return get_compared_tensors(run(reference_fn, **cast_arguments(reference_arguments, torch.float32)))

    result = run(loss, *args, autocast=autocast, **kwargs)
    actual, expected = get_compared_tensors(result), get_compared_tensors(run(reference_fn, **reference_arguments))

    assert all(output.dtype == torch.float32 for output in result.outputs if output.is_floating_point())
    assert all(gradient.dtype == arguments[name].dtype for name, gradient in result.gradients.items())
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        allowance = 0.0
        if value.is_floating_point() and (allow_float32_error or value.dtype == torch.float16):
            allowance = 2 * relative_error(evaluate_float32_reference()[name].to(value.dtype), expected[name])
            assert allowance < float("inf"), f"{name}: the float32 reference is not finite, so it sets no tolerance"
        assert_close(value, expected[name], precision, name=name, allowance=allowance)
    return result


def assert_close(actual, expected, precision=torch.float32, *, name="result", allowance=0.0):
    """Assert that `actual`, computed from `precision` inputs, is within the tolerance or `allowance` of `expected`.

    `expected` may be a tensor, a number or a list.
    """
    if not torch.is_tensor(expected):
        expected = torch.tensor(expected, dtype=torch.float64 if actual.is_floating_point() else torch.int64)
    expected = expected.to(actual.device)
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if expected.is_floating_point():
        error = relative_error(actual, expected)
        limit = max(error_limit(precision), error_limit(actual.dtype), allowance)
        assert error <= limit, f"{name}: relative error {error:.3g} exceeds {limit:.3g}"
    else:
        assert actual.dtype == expected.dtype, f"{name}: dtype {actual.dtype}, not {expected.dtype}"
        assert torch.equal(actual, expected), f"{name}: {actual}, not {expected}"


def assert_agree(actual, expected):
    """Assert that two `LossAndGradients` agree within the tolerance."""
    for name, actual_tensor, expected_tensor in _zip_tensors(actual, expected):
        assert_close(actual_tensor, expected_tensor, name=name)


def assert_identical(actual, expected):
    for name, actual_tensor, expected_tensor in _zip_tensors(actual, expected):
        assert torch.equal(actual_tensor, expected_tensor), f"{name} differs"


def assert_all_zero(result):
    assert result.gradients
    for name, value in result.get_named_tensors().items():
        assert not value.any(), f"{name} is not zero"


def _zip_tensors(actual, expected):
    actual, expected = actual.get_named_tensors(), expected.get_named_tensors()
    assert actual.keys() == expected.keys()
    return [(name, actual[name], expected[name]) for name in actual]


def _bind_arguments(loss, args, kwargs):
    return dict(zip(inspect.signature(loss).parameters, args, strict=False)) | kwargs if args else kwargs


def _is_floating_tensor(value):
    return torch.is_tensor(value) and value.is_floating_point()
