"""Measures memory at PyTorch's allocator, on the CPU or a GPU."""

import gc
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.accuracy import evaluate_loss

MIB = 1 << 20


def measure_peak_bytes(run):
    """Return the peak bytes that `run()` allocates beyond those already live, and its result."""
    gc.collect()  # older tensors freed during the run would hide some of its peak
    if torch.get_default_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = run()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - initial_bytes, result
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")), result


def measure_scratch_bytes(loss, *args, **kwargs):
    """Return the peak bytes of forward and backward of `loss`, excluding the inputs and their gradients."""
    peak_bytes, result = measure_peak_bytes(lambda: evaluate_loss(loss, *args, **kwargs))
    return peak_bytes - sum(gradient.nbytes for gradient in result.gradients.values())


class AllocationCounter(TorchDispatchMode):
    """Sums the bytes of all allocated tensors in `total`, whether or not they are freed."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result) and not (operator.is_view or operator._schema.is_mutable):
            self.total += result.nbytes
        return result
