"""Records launchers and replays them, to save host time, which dominates below a millisecond of GPU time.

A launcher is a Python function that allocates tensors and launches kernels. What it does depends only on its tensors'
layouts (shape, strides, dtype and 16-byte alignment), its other arguments and a few settings. When those repeat, one
call is recorded: its PyTorch calls and its launches, with the tensors as parameters. Later calls run only those, and
skip the launcher's logic and Triton's dispatch. Unlike a CUDA graph, a replay allocates as usual and accepts new
addresses.

Replay is disabled if FUSEDLOSS_REPLAY is 0 at import, if PyTorch lacks a private name that it needs, for tensors on a
GPU other than the current one, and while a Triton launch hook, a dispatch mode or `intercept_launches` must see every
call.
"""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedloss.kernels.runtime.compat import REPLAY_API, count_dispatch_modes, disable_dispatch_modes
from fusedloss.kernels.runtime.dispatch_modes import should_hide_operators
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import TensorDescriptor, triton
from fusedloss.kernels.runtime.launch import intercept_launches, interception, start_kernel
from fusedloss.kernels.runtime.thresholds import get_thresholds

# Flattens nested arguments into their tensors, of which some may be None, and their other values.
_Flatten = Callable[[tuple[Any, ...]], tuple[Sequence[Tensor | None], tuple[Any, ...]]]
_api: Any = REPLAY_API
_MATMUL_SETTINGS = torch.backends.cuda.matmul
_SCALAR_TYPES = {type(None), bool, int, float, str}
_STREAM = object()  # a placeholder for the stream of the replaying call

ENABLED = REPLAY_API is not None and os.environ.get("FUSEDLOSS_REPLAY") != "0"
MAX_CACHE_ENTRIES = 256  # for each launcher


class _Recording(torch.overrides.TorchFunctionMode):
    """Runs a launcher once, and generates the source of an equivalent function of the stream and the tensors."""

    def __init__(self, device_index: int) -> None:
        super().__init__()
        self.device_index = device_index
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}  # the generated function's globals
        self.tensors: list[Tensor] = []  # the arguments, then each result. Index i is the variable `t{i}`
        self.tensor_indices: dict[int, int] = {}  # into `tensors`, by `id`

    def record(
        self, launcher: Callable[..., Any], args: tuple[Any, ...], flatten: _Flatten
    ) -> tuple[Any, Callable[..., Any]]:
        """Return the result of `launcher(*args)`, and the function that replays it."""
        args = _detach_tensors(args)  # two arguments may be the same tensor now, and different ones in a later call
        arguments = [tensor for tensor in flatten(args)[0] if tensor is not None]
        signature = f"def replay(stream, {self._declare_variables(arguments)}):"
        with _api.with_torch_function(), self, intercept_launches(self._record_launch):
            result = launcher(*args)
        exec("\n    ".join([signature, *self.lines, f"return {self.make_source(result)}"]), self.constants)
        return result, self.constants.pop("replay")

    def make_source(self, value: Any, for_launch: bool = False) -> str:
        """Return the source of an expression for `value`.

        With `for_launch`, tensors become addresses, since Triton queries the driver for each non-integer pointer.
        """
        if value is _STREAM:
            return "stream"
        if isinstance(value, Tensor):
            return f"t{self.tensor_indices[id(value)]}" + (".data_ptr()" if for_launch else "")
        if isinstance(value, TensorDescriptor):
            template = self._declare_constant(_replace_base(value, None))
            return f"{self._declare_constant(_replace_base)}({template}, {self.make_source(value.base)})"
        if not isinstance(value, (tuple, list)) or isinstance(value, torch.Size):
            return self._declare_constant(value)
        items = "".join(self.make_source(item, for_launch) + ", " for item in value)
        if hasattr(value, "_fields") and not for_launch:
            return f"{self._declare_constant(tuple.__new__)}({self._declare_constant(type(value))}, ({items}))"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        if not (function.__name__ == "__setitem__" or (outputs and isinstance(outputs[0], Tensor))):
            return result  # a metadata query, which the cache key determines
        # These allocations take about three times the host time of their replacement.
        if function.__name__ in ("new_empty", "new_empty_strided", "empty_like"):
            function = _api.empty_on_gpu if result.is_cuda else _api.empty_on_cpu
            args, kwargs = (tuple(result.shape), result.stride(), result.dtype), {}
        arguments = [*map(self.make_source, args), *(f"{name}={self.make_source(kwargs[name])}" for name in kwargs)]
        call = f"{self._declare_constant(function)}({', '.join(arguments)})"
        trailing_comma = "," if isinstance(result, tuple) else ""
        self.lines.append(call if result is None else f"{self._declare_variables(outputs)}{trailing_comma} = {call}")
        return result

    def _record_launch(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        with _api.without_torch_function():
            binary = start_kernel(kernel, grid, args, options, self.device_index)
        if binary is None:  # it was interpreted
            self.lines.append(
                self._declare_constant(start_kernel)
                + self.make_source((kernel, grid, args, options, self.device_index))
            )
            return
        self._declare_constant(binary)  # Triton unloads a compiled kernel that is no longer referenced
        handles = binary.function, binary.packed_metadata, None, None, None  # and no launch hooks
        function, arguments = _resolve_launch_call(binary, (*(*grid, 1, 1)[:3], _STREAM, *handles, *args))
        self.lines.append(self._declare_constant(function) + self.make_source(arguments, for_launch=True))

    def _declare_constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):  # Python builds a tuple of literals only once
            return repr(value)
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _declare_variables(self, tensors: Sequence[Tensor]) -> str:
        for tensor in tensors:
            self.tensor_indices[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return ", ".join(map(self.make_source, tensors))


def _resolve_launch_call(binary: Any, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return the C function and arguments that `binary.run(*args)` calls.

    If each launch needs scratch memory or instrumentation, which `binary.run` prepares, return `binary.run` and `args`.
    """
    features = "global_scratch_size", "profile_scratch_size", "instrumentation_mode"
    if any(getattr(binary.metadata, feature, None) for feature in features):
        return binary.run, args
    calls, launcher_copy = [], copy.copy(binary.run)
    launcher_copy.launch = lambda *arguments: calls.append(arguments)
    launcher_copy(*args)
    return binary.run.launch, calls[0]


def _replace_base(descriptor: TensorDescriptor, base: Tensor | None) -> TensorDescriptor:
    """Return a copy of `descriptor` with `base`. Skip the constructor's checks, which the recorded call passed."""
    result = object.__new__(TensorDescriptor)
    vars(result).update(vars(descriptor), base=base)
    return result


def _detach_tensors(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value) if hasattr(value, "_fields") else tuple, map(_detach_tensors, value))
    return value.detach() if isinstance(value, Tensor) else value


class _CacheEntry:
    """A launcher's state for one cache key: the layouts of the tensors, the other arguments, and the settings."""

    def __init__(self) -> None:
        self.call_count = 0  # before the recording
        self.initial_miss_count = 0  # the cache's miss count when this entry was created
        self.replay: Callable[..., Any] | None = None

    def should_record(self, miss_count: int) -> bool:
        """Count a call, and return True if it should be recorded. `miss_count` is the cache's total so far.

        Recording costs as much as ten replays save, and under a stream of new keys most entries are evicted sooner. So
        the more misses have occurred since this entry was created, the more calls it needs before it is recorded.
        """
        self.initial_miss_count = self.initial_miss_count or miss_count
        self.call_count += 1
        return self.call_count > min(1 + (miss_count - self.initial_miss_count) // 4, 16)


def _flatten_arguments(args: tuple[Any, ...]) -> tuple[list[Tensor], tuple[Any, ...]]:
    """Return the tensors and the other values in `args`, which may nest tuples in any way."""
    tensors: list[Tensor] = []
    others: list[Any] = []
    _collect_leaves(args, tensors, others)
    return tensors, tuple(others)


def _collect_leaves(args: tuple[Any, ...], tensors: list[Tensor], others: list[Any]) -> None:
    for arg in args:
        if type(arg) in _SCALAR_TYPES:
            others.append(arg)
        elif isinstance(arg, tuple):
            others.append(type(arg))  # a launcher may call a record's methods
            _collect_leaves(arg, tensors, others)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
            others.append(Tensor)  # marks the tensor's position
        else:
            others.append(arg)


def _has_launch_hooks() -> bool:
    """Return True if a profiler has set a Triton launch hook. Each setting is a hook chain, a function or None."""
    runtime = triton.knobs.runtime
    enter_hook, exit_hook = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook))


def record_and_replay[Launcher: Callable[..., Any]](launcher: Launcher) -> Launcher:
    """Decorate `launcher` so that repeated calls are replayed.

    `launcher` takes and returns tensors and hashable values, in nested tuples. It must not read tensor values, nor any
    PyTorch setting except the matmul precision and the deterministic-algorithms flag. Every tensor that it allocates
    stays alive until the call returns, so it should allocate outside its loops.
    """
    run_launcher = make_replay_fn(launcher, _flatten_arguments)
    return functools.wraps(launcher)(lambda *args: run_launcher(args))  # type: ignore[return-value]


def make_replay_fn(launcher: Callable[..., Any], flatten: _Flatten) -> Callable[[tuple[Any, ...]], Any]:
    """Return `record_and_replay(launcher)` as a function of one argument tuple, which `flatten` flattens."""
    get_entry = functools.lru_cache(MAX_CACHE_ENTRIES)(lambda *key: _CacheEntry())

    def run_launcher(args: tuple[Any, ...]) -> Any:
        if count_dispatch_modes():
            if not should_hide_operators():
                return launcher(*args)
            with disable_dispatch_modes():
                return run_launcher(args)
        if not ENABLED or interception.interceptor or _has_launch_hooks():
            return launcher(*args)
        optional_tensors, others = flatten(args)
        tensors: list[Tensor] = []
        key = [others, torch.are_deterministic_algorithms_enabled(), _MATMUL_SETTINGS.fp32_precision]
        for tensor in optional_tensors:
            if tensor is None:
                key.append(None)
            else:
                tensors.append(tensor)
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() & 15
        device_index = tensors[0].get_device()
        if device_index >= 0 and device_index != torch.cuda.current_device():
            return launcher(*args)
        entry = get_entry(device_index, get_hardware(tensors[0]), get_thresholds(), *key)
        if entry.replay:
            return entry.replay(
                0 if device_index < 0 else triton.runtime.driver.active.get_current_stream(device_index), *tensors
            )
        if not entry.should_record(get_entry.cache_info().misses):
            return launcher(*args)
        result, entry.replay = _Recording(device_index).record(launcher, args, flatten)
        return result

    return run_launcher
