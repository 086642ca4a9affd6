"""Measures each kernel's GPU time and launch count in fusedloss's forward and backward pass."""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from fusedloss.perf.harness import variations
from fusedloss.perf.harness.case import FUSEDLOSS, Case, Step
from fusedloss.perf.harness.fallback_guard import forbid_eager_fallback
from fusedloss.perf.harness.forward_backward import ForwardBackward
from fusedloss.perf.harness.timer import WARM_UP_STEPS

PROFILED_STEP_COUNT = 3
UNTIMED_TARGET = "sm_90"  # the GPU whose launches are counted if there is no GPU


class KernelCost(NamedTuple):
    """The cost of one kernel in one forward and backward pass."""

    name: str
    launch_count: float
    microseconds: float | None  # of all its launches; None without a GPU


def profile_case(case: Case, device: torch.device) -> list[KernelCost]:
    """Return the cost of each kernel of `case`. If `device` is the CPU, only count launches on `UNTIMED_TARGET`."""
    if device.type == "cpu":
        return _count_launches(case)
    with forbid_eager_fallback():
        problem = variations.build_problem(case, device)
        forward_backward = ForwardBackward(problem.contenders[FUSEDLOSS], problem)
        return profile_step(forward_backward.prepare_step(forward_backward.pool.get_call_inputs()))


def profile_step(step: Step) -> list[KernelCost]:
    """Return the cost of each GPU kernel of `step`, including PyTorch's kernels, slowest first."""
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_STEP_COUNT):
            step()
        torch.cuda.synchronize()
    durations = defaultdict(list)
    for event in profiler.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            durations[event.name].append(event.device_time)
    if not durations:
        raise ValueError("torch.profiler recorded no GPU kernel; it needs CUPTI, and no other profiler attached")
    return [
        KernelCost(name, len(times) / PROFILED_STEP_COUNT, sum(times) / PROFILED_STEP_COUNT)
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]


def _count_launches(case: Case) -> list[KernelCost]:
    from fusedloss.perf.harness.inspection import trace_case  # imports Triton

    fixed_options = {key: value for key, value in case.options.items() if key != "varying"}
    trace = trace_case(Case(case.build, case.shape, case.dtype, fixed_options), UNTIMED_TARGET)
    names = [launch.variant.source.name for launch in trace.launches] + [f"aten::{name}" for name in trace.operators]
    return [KernelCost(name, count, None) for name, count in Counter(names).items()]
