"""Runs one launch of an ordinary `@triton.jit` kernel in Triton's interpreter, then restores Triton.

`TRITON_INTERPRET` would do this for a whole process, and only if set before Triton's import. The stock interpreter
also computes bfloat16 on its raw bits, and rounds float8 unlike a GPU. Fixing both requires Triton's private API.
"""

import collections
import dataclasses
import functools
import inspect
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.compiler.code_generator  # noqa: F401  (imported during a launch, it would keep the patched builtins)
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from fusedloss.kernels.runtime.interpreter_fast_paths import Patch, make_fast_path_patches

_stock_cast, _stock_binary_op = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
_stock_atomic, _stock_convert_argument = InterpreterBuilder.create_atomic_rmw, stock._implicit_cvt
_lock = threading.Lock()
_FLOAT8_DTYPES = {tl.float8e5.name: torch.float8_e5m2, tl.float8e4nv.name: torch.float8_e4m3fn}


def _upcast(value: TensorHandle) -> TensorHandle:
    """Convert bfloat16 and float8, which NumPy stores as integers, to float32. Return other dtypes unchanged."""
    name = value.dtype.scalar.name
    if name in _FLOAT8_DTYPES:
        lookup_table = torch.from_numpy(np.arange(256, dtype=np.uint8)).view(_FLOAT8_DTYPES[name]).float()
        return TensorHandle(lookup_table.numpy()[value.data], tl.float32)
    if name == tl.bfloat16.name:
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return value


def _round_to_bfloat16(values: Any) -> TensorHandle:
    """Round to nearest, ties to even."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _round_to_float8(values: Any, dtype: tl.dtype) -> TensorHandle:
    """Round to nearest, ties to even, and saturate."""
    torch_dtype = _FLOAT8_DTYPES[dtype.name]
    maximum = torch.finfo(torch_dtype).max
    rounded = torch.from_numpy(np.array(values, np.float32)).clamp_(-maximum, maximum).to(torch_dtype)
    return TensorHandle(rounded.view(torch.uint8).numpy(), dtype)


def _cast(builder: InterpreterBuilder, value: TensorHandle, dtype: tl.dtype, _rounding: Any = None) -> TensorHandle:
    value = _upcast(value)
    if dtype.scalar.name in _FLOAT8_DTYPES:
        return _round_to_float8(value.data, dtype.scalar)
    return _round_to_bfloat16(value.data) if dtype.scalar == tl.bfloat16 else _stock_cast(builder, value, dtype)


def _apply_binary_op(
    builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, operation: Callable[..., Any]
) -> TensorHandle:
    result = _stock_binary_op(builder, _upcast(left), _upcast(right), operation)
    if result.data.dtype == bool:  # the stock result of a comparison has the dtype of its operands
        return TensorHandle(result.data, tl.int1)
    return _round_to_bfloat16(result.data) if left.dtype.scalar == tl.bfloat16 else result


def _create_dot(
    builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, accumulator: TensorHandle, *rest: Any
) -> TensorHandle:
    if left.dtype.scalar == tl.int8:  # NumPy's integer matmul is slow, and a tile's sums are exact in float32
        sums = left.data.astype(np.float32) @ right.data.astype(np.float32)
        return TensorHandle(accumulator.data + sums.astype(np.int32), tl.int32)
    # Tensor cores accumulate every element in the same order, so equal rows get equal bits. BLAS does not, but its
    # differences in float64 vanish in the rounding that follows.
    sums = _upcast(left).data.astype(np.float64) @ _upcast(right).data.astype(np.float64)
    return TensorHandle(accumulator.data + sums.astype(accumulator.data.dtype), accumulator.dtype.scalar)


def _apply_atomic(builder: InterpreterBuilder, operation: Any, *args: Any) -> TensorHandle:
    """Make the operands contiguous first, since the stock function ignores the strides of a broadcast one."""
    dense = (TensorHandle(np.ascontiguousarray(x.data), x.dtype) if isinstance(x, TensorHandle) else x for x in args)
    return _stock_atomic(builder, operation, *dense)


def _convert_argument(value: Any) -> Any:
    return value if isinstance(value, bool) else _stock_convert_argument(value)  # Triton 3.6 fails on a bool


def _check_assertion(builder: InterpreterBuilder, condition: TensorHandle, message: str) -> None:
    """Implement `tl.device_assert`. A prefix of `message`, as in "IndexError: ...", selects the exception type."""
    if not condition.data.all():
        prefix, _, text = message.partition(": ")
        raise {"IndexError": IndexError, "ValueError": ValueError}.get(prefix, AssertionError)(text or message)


@functools.cache
def _rewrite_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return stock.InterpretedFunction(function).rewrite()


def _call_device_function(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewrite_function(function.fn)(*args, **kwargs)


def _defer_to_tensor(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Make `constexpr * tensor` a tensor, as in compiled code. The stock `method` wraps the result in a `constexpr`."""
    return lambda constant, other: NotImplemented if isinstance(other, tl.tensor) else method(constant, other)


def _add_through_descriptor(descriptor: Any, offsets: Any, tile: tl.tensor) -> None:
    descriptor.store(offsets, descriptor.load(offsets) + tile)


_BUILDER_OVERRIDES = {
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "binary_op": _apply_binary_op,
    "create_atomic_rmw": _apply_atomic,
    "create_dot": _create_dot,
    "create_assert": _check_assertion,
    "get_bf16": lambda builder, value: _round_to_bfloat16([value]),
    # On a GPU these ignore a NaN operand.
    "create_maxnumf": lambda builder, left, right: builder.binary_op(left, right, np.fmax),
    "create_minnumf": lambda builder, left, right: builder.binary_op(left, right, np.fmin),
}
_CONSTANT_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne", "and", "or"


@functools.cache
def _get_patches() -> list[Patch]:
    """Return the owner, name and value of each attribute that turns Triton's language into its interpreter."""
    patches: list[Patch] = []
    recorder = types.SimpleNamespace(set_attr=lambda *patch: patches.append(patch))
    with mock.patch.object(stock, "_LangPatchScope", lambda: recorder):
        stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    builder, operators = stock.interpreter_builder, [f"__{name}__" for name in _CONSTANT_OPERATORS]
    patches += [
        *make_fast_path_patches(patches),
        *((InterpreterBuilder, name, override) for name, override in _BUILDER_OVERRIDES.items()),
        *((tl.constexpr, name, _defer_to_tensor(getattr(tl.constexpr, name))) for name in operators),
        (stock, "_implicit_cvt", _convert_argument),
        (JITFunction, "__call__", _call_device_function),
        (stock.InterpretedFunction, "__call__", _call_device_function),  # replaces JITFunction under TRITON_INTERPRET
        (tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item())),  # for NumPy 2.4 and later
        (tl.core.tensor_descriptor_base, "atomic_add", _add_through_descriptor),
        (builder, "options", dataclasses.replace(builder.options, debug=True)),  # assertions, int32 overflow
    ]
    return list({(id(owner), name): (owner, name, value) for owner, name, value in patches}.values())  # the last wins


def _run_patched(function: Callable[[], None]) -> None:
    """Call `function` under the patches. Applying and undoing them are one C call each, which Ctrl-C cannot split."""
    patches = _get_patches()
    originals = [(owner, name, vars(owner)[name]) for owner, name, _ in patches if name in vars(owner)]
    additions = [(owner, name) for owner, name, _ in patches if name not in vars(owner)]
    apply = itertools.starmap(setattr, patches)
    undo = itertools.chain(apply, itertools.starmap(setattr, originals), itertools.starmap(delattr, additions))
    try:
        collections.deque(apply, 0)
        function()
    finally:
        collections.deque(undo, 0)


@functools.cache
def _get_constexpr_flags(function: Callable[..., Any]) -> list[bool]:
    return [parameter.annotation is tl.constexpr for parameter in inspect.signature(function).parameters.values()]


def interpret(
    kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], order: Callable[[range], Iterable[int]] = iter
) -> None:
    """Run the programs of `kernel` sequentially on CPU tensors, in the given `order` along each axis of `grid`."""

    def run_programs() -> None:
        builder, function, sizes = stock.interpreter_builder, _rewrite_function(kernel.fn), (*grid, 1, 1)[:3]
        flags = _get_constexpr_flags(kernel.fn)
        values = [
            arg if is_constexpr else _convert_argument(arg) for arg, is_constexpr in zip(args, flags, strict=True)
        ]
        builder.set_grid_dim(*sizes)
        for program_id in itertools.product(*(order(range(size)) for size in sizes)):
            builder.set_grid_idx(*program_id)
            function(*values)

    with _lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy warns about the maximum of NaNs
        _run_patched(run_programs)
