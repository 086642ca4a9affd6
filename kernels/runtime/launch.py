"""The single entry point for launching kernels: compiled for GPU tensors, interpreted for CPU tensors."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedloss.kernels.runtime.compat import tree_leaves
from fusedloss.kernels.runtime.language import HAS_TRITON, JITFunction
from fusedloss.kernels.runtime.warnings import warn_if_slow_to_interpret

if HAS_TRITON:
    from fusedloss.kernels.runtime.interpreter import interpret

Interceptor = Callable[[JITFunction, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]

# A named tuple's field that is a `torch.Tensor` on the host, and a pointer to its first element inside a kernel.
type Pointer = Any

# A kernel argument that nests tuples ends in the field `tuple_fix: int = TRITON_36_TUPLE_FIX`. Triton 3.6 infers a
# tuple's type when it substitutes the last compile-time constant, which this 1 is. Otherwise inner tuples are untyped.
TRITON_36_TUPLE_FIX = 1


class _Interception(threading.local):
    interceptor: Interceptor | None = None


interception = _Interception()


def launch(kernel: JITFunction, grid: tuple[int, ...], device_tensor: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel[grid](*args, **options)` on the current stream of the device of `device_tensor`."""
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", True)
    options["sanitize_overflow"] = False  # else `debug=True`, set for assertions, also checks every integer operation
    if interception.interceptor:
        interception.interceptor(kernel, grid, args, options)
    else:
        start_kernel(kernel, grid, args, options, device_tensor.get_device())


def run_on_cpu(kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Interpret one launch. perf/stub_driver and the tests, as in tests/support/checked.py, replace this function."""
    max_element_count = max(leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    # A program may loop over tiles, so the tile count is also estimated as one per 2**15 tensor elements.
    warn_if_slow_to_interpret(max(math.prod(grid), max_element_count >> 15))
    interpret(kernel, grid, args)


def start_kernel(
    kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], device_index: int
) -> Any:
    """Launch on GPU `device_index`, or on the CPU if it is -1. Return the compiled kernel, or None if interpreted."""
    if device_index < 0:
        return run_on_cpu(kernel, grid, args, options)
    with torch.cuda.device(device_index):
        return kernel[grid](*args, **options)


@contextlib.contextmanager
def intercept_launches(interceptor: Interceptor) -> Iterator[None]:
    """Pass this thread's launches to `interceptor` instead of running them."""
    previous, interception.interceptor = interception.interceptor, interceptor
    try:
        yield
    finally:
        interception.interceptor = previous
