"""Hides a function's operators from the dispatch modes of selective activation checkpointing.

Those modes cache operators' outputs in forward, and return them again, by position, during recomputation. That is valid
only if no output is mutated and both runs call the same operators. Kernels write into their buffers without a version
bump, and replay allocates without the dispatcher, so a launcher must be recomputed as a whole.

A caching mode is indistinguishable from one that only observes, such as a profiler. But checkpointing uses saved-tensor
hooks, so operators are hidden from all modes while such hooks are active, and from none otherwise. The exception is
a fake tensor mode or `make_fx`, under which nothing is hidden.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from torch.compiler import is_compiling

from fusedloss.kernels.runtime import compat


def should_hide_operators() -> bool:
    return compat.count_dispatch_modes() > 0 and compat.has_saved_tensor_hooks() and not compat.has_tracing_mode()


def hide_from_selective_checkpointing[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that mutates tensors or keeps state. Replayed launchers need no such decorator."""

    @functools.wraps(function)
    def call_hidden(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not should_hide_operators():
            return function(*args, **kwargs)
        with compat.disable_dispatch_modes():
            return function(*args, **kwargs)

    return cast(Function, call_hidden)
