"""Faster equivalents of the hottest functions of Triton's interpreter. They change no result and skip no check.

On small tiles the interpreter spends nearly all its time on deriving and validating types, not in NumPy. These
functions run the stock code once for each combination of types, and cache what it derives.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

type Patch = tuple[Any, str, Any]  # the arguments of `setattr`

_stock_init_block_type, _stock_init_tensor = tl.block_type.__init__, tl.tensor.__init__
_stock_get_numpy_dtype, _stock_broadcast = stock._get_np_dtype, TritonSemantic.broadcast_impl_value
_stock_compare_dtypes = tl.dtype.__eq__

# Triton's types are keyed by `name`, which includes a block's shape: they are slow to hash, or unhashable.
_block_type_attributes: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensor_attributes: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, np.dtype] = {}


def _init_block_type(block_type: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
    key = element_ty.name, *sizes, *map(type, sizes)
    if key not in _block_type_attributes:
        _stock_init_block_type(block_type, element_ty, shape)
        _block_type_attributes[key] = vars(block_type)
    block_type.__dict__ = _block_type_attributes[key]


def _init_tensor(tensor: tl.tensor, handle: TensorHandle, type: tl.dtype) -> None:
    if type.name not in _tensor_attributes:
        _stock_init_tensor(tensor, None, type)
        _tensor_attributes[type.name] = vars(tensor)
    tensor.__dict__ = _tensor_attributes[type.name].copy()
    tensor.handle = handle


def _compare_dtypes(left: tl.dtype, right: Any) -> bool:
    return left.name == right.name if type(right) is tl.dtype else _stock_compare_dtypes(left, right)


def _get_numpy_dtype(dtype: tl.dtype) -> np.dtype:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _stock_get_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]


def _broadcast(semantic: TritonSemantic, left: tl.tensor, right: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if left.handle.data.shape == right.handle.data.shape and left.type.is_block() == right.type.is_block():
        return left, right
    return _stock_broadcast(semantic, left, right)


def _check_overflow(semantic: TritonSemantic, left: tl.tensor, right: tl.tensor, operation: Any) -> None:
    dtype = left.type.scalar
    if dtype.int_bitwidth < 64:
        exact = getattr(operator, operation.__name__)(left.handle.data.astype(np.int64), right.handle.data)
        if exact.min() < dtype.get_int_min_value() or exact.max() > dtype.get_int_max_value():
            raise OverflowError(f"{dtype} overflows in {operation.__name__}")


# Elementwise operations, as direct NumPy calls. Results are in C order, like the stock ones: the layout of an array
# decides the order of the additions in `np.sum`.

type NumpyFunction = Callable[..., np.ndarray]

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "invert": np.invert}
_FLOAT_FUNCTIONS = _ARITHMETIC | _COMPARISONS | {"truediv": np.divide}
_INTEGER_FUNCTIONS = _ARITHMETIC | _COMPARISONS | _BITWISE | {"mod": np.fmod}
_FLOAT_TYPES, _INTEGER_TYPES = {"int", "float", "fp32"}, {"int", "int32", "int64"}  # of Python's numbers, and Triton's


def _apply_int32_ufunc(ufunc: np.ufunc, left: Any, right: Any) -> np.ndarray:
    exact = ufunc(left, right, dtype=np.int64, order="C")
    result = exact.astype(np.int32)
    if np.count_nonzero(result != exact):
        raise OverflowError(f"int32 overflows in {ufunc.__name__}")
    return result


def _divide_toward_zero(left: Any, right: Any) -> np.ndarray:
    return np.floor_divide(left - np.fmod(left, right), right, order="C")


def _offset_pointers(element_bytes: int, pointers: np.ndarray, offsets: Any) -> np.ndarray:
    return np.add(pointers, np.multiply(offsets, element_bytes, dtype=np.int64).view(np.uint64), order="C")


def _get_type_name(operand: Any) -> str:
    if type(operand) is not tl.tensor:
        return type(operand).__name__
    # The stock interpreter stores some arguments in a narrower array than their type, which NumPy would not promote.
    return operand.dtype.name if operand.handle.data.dtype == _get_numpy_dtype(operand.dtype) else "mismatched"


def _choose_numpy_function(name: str, operands: list[Any]) -> NumpyFunction | None:
    """Return the NumPy form of the operation `name`, or None unless NumPy promotes `operands` as Triton does."""
    first, *others = map(_get_type_name, operands)
    types = {first, *others}
    if name == "where":
        values = set(others)
        is_equivalent = (values <= _FLOAT_TYPES or values <= _INTEGER_TYPES) and not values <= {"int", "float"}
        return (lambda *arrays: np.ascontiguousarray(np.where(*arrays))) if is_equivalent else None
    if name == "add" and "pointer" in first and others[0] in _INTEGER_TYPES:
        return functools.partial(_offset_pointers, max(1, operands[0].dtype.element_ty.primitive_bitwidth // 8))
    if name in _ARITHMETIC and types <= {"int", "int32"}:
        return functools.partial(_apply_int32_ufunc, _ARITHMETIC[name])
    if name == "floordiv" and types <= _INTEGER_TYPES:
        return _divide_toward_zero
    for supported_types, ufuncs in (
        (_FLOAT_TYPES, _FLOAT_FUNCTIONS),
        (_INTEGER_TYPES, _INTEGER_FUNCTIONS),
        ({"int1"}, _BITWISE),
    ):
        if types <= supported_types and name in ufuncs:
            return functools.partial(ufuncs[name], order="C")
    return None


def _is_32_bit_number(value: Any) -> bool:
    """Return True if Triton converts `value` to int32 or float32 as NumPy does. Triton drops the sign of -0.0."""
    if type(value) is float:
        return 1e-37 < abs(value) < 1e38 or math.isinf(value) or (value == 0 and math.copysign(1, value) > 0)
    return type(value) is int and abs(value) < 2**31


def _make_fast_operation(name: str, stock_function: Callable[..., Any], is_reflected: bool = False) -> Any:
    """Wrap `stock_function` so that it calls NumPy directly, for operand types that it has accepted before."""
    cache: dict[tuple[Any, ...], tuple[NumpyFunction | None, tl.dtype]] = {}

    def apply_operation(*args: Any, **kwargs: Any) -> Any:
        operands, arrays = [], []
        signature: list[Any] = []
        for arg in reversed(args) if is_reflected else args:
            operand = arg.value if type(arg) is tl.constexpr else arg
            operands.append(operand)
            if type(operand) is tl.tensor:
                arrays.append(operand.handle.data)
                signature += operand.type.name, operand.handle.data.dtype
            elif _is_32_bit_number(operand):
                arrays.append(operand)
                signature += type(operand), None
            else:
                return stock_function(*args, **kwargs)
        if kwargs:
            return stock_function(*args, **kwargs)
        if (entry := cache.get(key := tuple(signature))) is None:
            result_type = stock_function(*args).type
            entry = cache[key] = _choose_numpy_function(name, operands), result_type
        function, result_type = entry
        if function is None:
            return stock_function(*args)
        return tl.tensor(TensorHandle(function(*arrays), result_type.scalar), result_type)

    return apply_operation


def make_fast_path_patches(stock_patches: list[Patch]) -> list[Patch]:
    """Return the patches to apply after `stock_patches`, which turn Triton's language into its interpreter."""
    methods = {name: value for owner, name, value in stock_patches if owner is tl.tensor}
    where = next(value for owner, name, value in stock_patches if owner is tl and name == "where")
    operators = {*_FLOAT_FUNCTIONS, *_INTEGER_FUNCTIONS, "floordiv"}
    return [
        *((tl.tensor, f"__{name}__", _make_fast_operation(name, methods[f"__{name}__"])) for name in operators),
        *(
            (tl.tensor, f"__r{name}__", _make_fast_operation(name, methods[f"__r{name}__"], True))
            for name in _ARITHMETIC
        ),
        (tl, "where", _make_fast_operation("where", where)),
        (tl.tensor, "__init__", _init_tensor),
        (tl.block_type, "__init__", _init_block_type),
        (tl.dtype, "__eq__", _compare_dtypes),
        (stock, "_get_np_dtype", _get_numpy_dtype),
        (TritonSemantic, "binary_op_sanitize_overflow_impl", _check_overflow),
        (TritonSemantic, "broadcast_impl_value", _broadcast),
    ]
