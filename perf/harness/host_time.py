"""Measures the host time of a call with the stub driver. No kernel runs, so the times include no GPU time."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from fusedloss.perf import stub_driver
from fusedloss.perf.harness import variations
from fusedloss.perf.harness.case import FUSEDLOSS, Case, Step
from fusedloss.perf.harness.empty_function import prepare_empty_function
from fusedloss.perf.harness.forward_backward import ForwardBackward
from fusedloss.perf.harness.inspection import trace_case
from fusedloss.perf.harness.progress import log_progress

MAX_ELEMENT_COUNT = 2**26  # limits the product of a case's sizes, because its inputs are built on the CPU
# Per batch size. Launch replay records within this many calls, however many entries its cache already has.
WARM_UP_CALL_COUNT = 20
# Every round times every case, so that a drift in the machine's speed affects all cases equally.
ROUND_COUNT, CALLS_PER_ROUND = 7, 51


class HostCost(NamedTuple):
    """The cost of one forward and backward pass. Counts are means if the batch size varies."""

    name: str
    microseconds: float
    launch_count: float
    operator_count: float  # PyTorch operators, except views and allocations


def measure_host_costs(cases: Sequence[Case], target: str) -> list[HostCost]:
    """Return the cost of an empty autograd Function, followed by that of each of `cases` on `target`.

    The measurement runs in a child process, because the stub driver cannot be uninstalled.
    """
    for case in cases:
        if math.prod(case.shape) > MAX_ELEMENT_COUNT:
            raise ValueError(f"{case.name} is too large: the product of its sizes exceeds {MAX_ELEMENT_COUNT:,}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_in_process, cases, target).result()


def _measure_in_process(cases: Sequence[Case], target: str) -> list[HostCost]:
    try:
        driver = stub_driver.install(target)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    torch.set_num_threads(1)
    empty_step = prepare_empty_function(torch.zeros(256, 512, requires_grad=True))
    with ShapeOnlyMode() as mode:
        empty_step()
    costs = [HostCost("an empty autograd Function", math.nan, driver.launch_count, len(mode.operators))]
    step_lists = [[empty_step]]
    for number, case in enumerate(cases, 1):
        log_progress(f"[{number}/{len(cases)}] {case.name}")
        problem = variations.build_problem(case, torch.device("cpu"))
        steps = ForwardBackward(problem.contenders[FUSEDLOSS], problem).prepare_step_per_batch_size()
        _time_calls(steps, WARM_UP_CALL_COUNT * len(steps))
        initial_launch_count = driver.launch_count
        _time_calls(steps, len(steps))
        operator_count = len(trace_case(case, target).operators)
        launch_count = driver.launch_count - initial_launch_count
        costs.append(HostCost(case.name, math.nan, launch_count / len(steps), operator_count / len(steps)))
        step_lists.append(steps)

    rounds = [
        [statistics.median(_time_calls(steps, CALLS_PER_ROUND)) for steps in step_lists] for _ in range(ROUND_COUNT)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return [cost._replace(microseconds=1e6 * seconds) for cost, seconds in zip(costs, medians, strict=True)]


def _time_calls(steps: Sequence[Step], call_count: int) -> list[float]:
    """Return the duration in seconds of each of `call_count` calls, which cycle through `steps`."""
    durations = []
    for step in itertools.islice(itertools.cycle(steps), call_count):
        start_time = time.perf_counter()
        step()
        durations.append(time.perf_counter() - start_time)
    return durations
