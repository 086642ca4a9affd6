"""Measures time, memory and compilations on the current GPU."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fusedloss.kernels.runtime.compat import count_compiled_graphs
from fusedloss.kernels.runtime.language import triton
from fusedloss.perf.harness.case import Step


def measure_seconds_per_call(steps: Sequence[Step]) -> float:
    """Return the mean wall time of `steps`, called without synchronizing between them.

    The host runs ahead of the GPU, as in training, so the slower of the two determines the result.
    """
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for step in steps:
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / len(steps)


def measure_peak_bytes(step: Step) -> int:
    """Return the peak memory that `step` allocates beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - initial_bytes


def get_total_memory_bytes() -> int:
    return torch.cuda.get_device_properties("cuda").total_memory


def get_cache_eviction_bytes() -> int:
    """Return the number of bytes to access so that all older data leaves the L2 cache."""
    return 2 * torch.cuda.get_device_properties("cuda").L2_cache_size


def evict_cache(device: torch.device) -> None:
    torch.zeros(get_cache_eviction_bytes(), dtype=torch.uint8, device=device)


@contextlib.contextmanager
def count_compilations() -> Iterator[list[int]]:
    """Yield a list whose sum, after exit, counts the Triton kernels and torch.compile graphs compiled or loaded."""
    counts: list[int] = []
    graph_count = count_compiled_graphs()

    def record_compilation(**_: Any) -> None:
        counts.append(1)

    with mock.patch.object(triton.knobs.compilation, "listener", record_compilation):
        yield counts
    counts.append(count_compiled_graphs() - graph_count)


def has_fatal_gpu_error() -> bool:
    """Return True after an illegal memory access or a device-side assertion, which make every later call fail."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
