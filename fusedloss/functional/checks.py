"""Argument checks. Each error names the argument, its value and the requirement.

`name` is the argument's name in the error message. `device_tensor` is another input, whose device `value` must share.
"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.function_utils import needs_eager_grad
from fusedloss.dispatch import get_fallback_reason
from fusedloss.flags import check_flag
from fusedloss.kernels.common.strided import get_storage_span
from fusedloss.kernels.runtime import compat
from fusedloss.types import DISTANCES

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_COUNT = 2**31 - 2**21  # of rows, or of classes: 32-bit indices must not overflow in the last tile


def cache_check[Check: Callable[..., Any]](check: Check) -> Check:
    """Cache the results of `check`, a function of numbers and strings, which repeat in most calls."""
    cached_check = functools.lru_cache(64, typed=True)(check)

    @functools.wraps(check)
    def run_check(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            try:
                return cached_check(*args, **kwargs)
            except TypeError:  # possibly an unhashable value; the uncached check's error names the argument
                pass
        return check(*args, **kwargs)

    return run_check  # type: ignore[return-value]


def is_dtensor(value: Any) -> bool:
    """Return whether `value` is a `DTensor`, without the slow import of that class."""
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def _is_read_by_kernels(value: Tensor) -> bool:
    """Return whether a kernel would read the storage of `value`."""
    return value.numel() > 0 and not compat.is_traced(value) and get_fallback_reason(value) is None


def check_tensor(name: str, value: Any, device_tensor: Tensor | None = None) -> None:
    """Raise unless `value` is a dense, non-distributed tensor whose storage a kernel can read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor")
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor, but must be a local tensor. If the ranks hold different batches, as under FSDP2 or "
            f"replicate(), pass {name}.full_tensor(grad_placements=[Partial('avg')] * {name}.device_mesh.ndim). "
            f"If they shard the classes and the loss takes a group, pass {name}.to_local() and the group"
        )
    # The storage of a wrapper subclass, a `ZeroTensor` or a lazily negated view does not contain the tensor's values.
    if not is_compiling() and (value.is_neg() or compat.has_no_storage(value)) and _is_read_by_kernels(value):
        raise TypeError(
            f"{name} ({type(value).__name__}) has no storage, or has its negative bit set: pass {name}.clone()"
        )
    if device_tensor is not None and value.device != device_tensor.device:
        raise ValueError(
            f"{name} is on device {value.device}, but must be on {device_tensor.device} with the other inputs"
        )


def check_floating_tensor(name: str, value: Any, device_tensor: Tensor | None = None) -> None:
    check_tensor(name, value, device_tensor)
    _check_floating_dtype(name, value)


def _check_floating_dtype(name: str, value: Tensor) -> None:
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {value.dtype}, but must be float32, bfloat16, float16 or float64: cast it with .float()"
        )


def check_real_tensor(name: str, value: Any, device_tensor: Tensor) -> Tensor:
    """Check a target or weight, which may be floating, integer or boolean, and return it.

    float64, NumPy's default, is cast to float32 unless `device_tensor` is float64 too.
    """
    check_tensor(name, value, device_tensor)
    dtype = value.dtype
    if dtype is torch.float64 and device_tensor.dtype is not torch.float64:
        return value.float()
    if dtype.is_floating_point or dtype.is_complex:
        _check_floating_dtype(name, value)
    return value


def check_integer_tensor(name: str, value: Any, device_tensor: Tensor, allow_bool: bool = False) -> None:
    check_tensor(name, value, device_tensor)
    dtype = value.dtype
    if dtype.is_floating_point or dtype.is_complex or (dtype is torch.bool and not allow_bool):
        raise TypeError(f"{name} is {dtype}, but must have an integer dtype: cast it with .long()")


def check_shape(name: str, value: Tensor, expected: Sequence[int], explanation: str) -> None:
    """Raise unless `value` has the shape `expected`. `explanation` ends the error message."""
    if value.shape != expected:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must have shape {tuple(expected)}: {explanation}")


def check_broadcast_shape(**tensors: Tensor) -> torch.Size:
    """Return the shape that `tensors` broadcast to, or raise an error that names them by their keywords."""
    shapes = [value.shape for value in tensors.values()]
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return torch.broadcast_tensors(*(value.detach() for value in tensors.values()))[0].shape
    except RuntimeError:
        description = " and ".join(f"{name} has shape {tuple(value.shape)}" for name, value in tensors.items())
        raise ValueError(f"{description}, but they must broadcast against each other") from None


def broadcast_input(value: Tensor, shape: Sequence[int]) -> Tensor:
    """Expand `value` to `shape`.

    A 16-bit tensor that requires a gradient is upcast first, so that its gradient is summed before it is rounded.
    """
    if value.shape == shape:
        return value
    return (value.float() if value.requires_grad and value.element_size() < 4 else value).expand(shape)


def check_and_expand(name: str, value: Tensor, shape: Sequence[int]) -> Tensor:
    """Expand `value` to `shape`, or raise if it does not broadcast to it."""
    sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.dim() > len(shape) or any(size != 1 and size != expected_size for size, expected_size in sizes):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must broadcast to {tuple(shape)}")
    return value.expand(shape)


def check_ndim(name: str, value: Tensor, min_ndim: int, max_ndim: float, expected: str) -> None:
    """Raise unless `min_ndim <= value.dim() <= max_ndim`. `expected` describes the shape in the error message."""
    if not min_ndim <= value.dim() <= max_ndim:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be {expected}")


def check_scalar(name: str, value: Tensor) -> None:
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be a scalar")


def check_count(name: str, unit: str, value: int, minimum: int = 0) -> None:
    """Raise unless `minimum <= value <= MAX_COUNT`. `unit` is what `value` counts, such as "rows"."""
    if not minimum <= value <= MAX_COUNT:
        raise ValueError(f"{name} has {value} {unit}, but must have from {minimum} to {MAX_COUNT}")


def check_constant(name: str, value: Tensor) -> None:
    if value.requires_grad:
        raise ValueError(f"{name} requires a gradient, but must be a constant: pass {name}.detach()")


def check_weights(
    name: str, value: Tensor | None, device_tensor: Tensor, expected: Sequence[int], explanation: str
) -> Tensor | None:
    """Check optional constant weights of shape `expected`, and return them in a dtype that the kernels read."""
    if value is None:
        return None
    weights = check_real_tensor(name, value, device_tensor)
    check_shape(name, value, expected, explanation)
    check_constant(name, value)
    return weights if weights.is_floating_point() else weights.float()


def check_choice[Choice: str](name: str, value: Any, choices: Sequence[Choice]) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
    return value


def check_distance_options(distance: Any, normalize: Any) -> bool:
    """Check a labeled batch's `distance` and `normalize`, and return whether its rows are normalized."""
    return check_flag("normalize", normalize) | (check_choice("distance", distance, DISTANCES) == "cosine")


def check_integer(name: str, value: Any) -> int:
    if not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    return int(value)


def check_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a float. Raise unless it is finite and `minimum <= value <= maximum`."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    if not (minimum <= value <= maximum and -math.inf < value < math.inf):  # type: ignore[operator]
        raise ValueError(f"{name} is {value}, but must be a finite number from {minimum} to {maximum}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if check_number(name, value) <= 0:
        raise ValueError(f"{name} is {value}, but must be positive")
    return float(value)


def check_temperature(value: float | Tensor, device_tensor: Tensor | None = None) -> float | Tensor:
    """Check and return a temperature: a positive number, or a floating tensor with one element.

    A tensor's value is not read, which would synchronize with the device. If it is not positive, the loss is NaN.
    """
    if not isinstance(value, Tensor):
        return check_positive("temperature", value)
    value = check_real_tensor("temperature", value, value if device_tensor is None else device_tensor)
    _check_floating_dtype("temperature", value)
    check_scalar("temperature", value)
    return value


def check_token_temperatures(value: Tensor, target: Tensor) -> Tensor:
    """Check a constant tensor `temperature`, and return it expanded to the shape of `target`. No value is read."""
    value = check_real_tensor("temperature", value, target)
    _check_floating_dtype("temperature", value)
    check_constant("temperature", value)
    return check_and_expand("temperature", value, target.shape)


def check_inplace_backward(value: Any, name: str, logits: Tensor) -> bool:
    """Check and return the flag `inplace_backward`, with which backward overwrites `logits`."""
    inplace_backward = check_flag("inplace_backward", value)
    if inplace_backward and needs_eager_grad(logits) and logits.numel() and get_storage_span(logits) is None:
        raise ValueError(f"{name} has strides {logits.stride()}, but must not overlap itself with inplace_backward")
    return inplace_backward


def check_vocab_range(value: Any, group: ProcessGroup | None) -> tuple[int, int] | None:
    """Check the optional `vocab_range`, and return it as a tuple. `exchange_class_shards` compares it across ranks."""
    if value is None:
        return None
    if group is None:
        raise ValueError(f"vocab_range is {value!r}, but must be None without a group")
    if not (isinstance(value, (tuple, list)) and len(value) == 2):
        raise TypeError(f"vocab_range is {value!r}, but must be a pair of integers, (start, total)")
    start, total = check_integer("vocab_range[0]", value[0]), check_integer("vocab_range[1]", value[1])
    check_count("vocab_range", "classes in total", total, 1)
    return start, total


def check_workspace_mib(value: float | None) -> float:
    """Return `workspace_mib` as the kernels take it, with 0 for no limit."""
    return 0.0 if value is None else check_positive("workspace_mib", value)


def make_device_scalar(value: float, device_tensor: Tensor) -> Tensor:
    """Return `value` as a float32 scalar on the device of `device_tensor`."""
    if is_compiling():  # Dynamo specializes `new_full` on each new float, but keeps a multiplier symbolic
        return device_tensor.new_ones((), dtype=torch.float32) * value
    return device_tensor.new_full((), value, dtype=torch.float32)


def check_normalizer(value: float | Tensor | None, reduction: str, device_tensor: Tensor) -> Tensor | None:
    """Check the optional `normalizer` of a mean, and return it as a scalar on the device of `device_tensor`."""
    if value is None:
        return None
    if reduction != "mean":
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean' when a normalizer is given")
    if not isinstance(value, Tensor):
        check_number("normalizer", value, 0)
        return make_device_scalar(value, device_tensor)
    check_tensor("normalizer", value)
    check_constant("normalizer", value)
    check_scalar("normalizer", value)
    return value.to(device_tensor.device, non_blocking=device_tensor.is_cuda)
