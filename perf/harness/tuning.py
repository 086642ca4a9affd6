"""Finds the fastest of a contender's configurations, such as a chunked head's chunk sizes."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from fusedloss.perf.harness import measure
from fusedloss.perf.harness.case import BenchmarkProblem, Contender
from fusedloss.perf.harness.forward_backward import ForwardBackward

_CALL_COUNT = 3  # per configuration; the first call may compile


def list_candidates(contender: Contender) -> list[Contender]:
    """Return `contender` bound to each of its `configs`, or `contender` itself if it has none."""
    return [_bind_config(contender, config) for config in contender.configs] or [contender]


def choose_config(contender: Contender, problem: BenchmarkProblem, *, is_timed: bool) -> Contender:
    """Return `contender` bound to the fastest of its `configs` on `problem`, or to the first if not `is_timed`."""
    candidates = list_candidates(contender)
    if len(candidates) == 1 or not is_timed:
        return candidates[0]
    return min(candidates, key=functools.partial(_measure_seconds, problem))


def _bind_config(contender: Contender, config: Mapping[str, Any]) -> Contender:
    def get_variant() -> str:
        implementation = [contender.get_variant()] if contender.get_variant else []
        return ", ".join([*implementation, *(f"{name}={value}" for name, value in config.items())])

    return contender._replace(loss=functools.partial(contender.loss, **config), configs=(), get_variant=get_variant)


def _measure_seconds(problem: BenchmarkProblem, contender: Contender) -> float:
    """Return the shortest time of one call, or infinity if the call runs out of memory."""
    forward_backward = ForwardBackward(contender, problem)
    with contextlib.suppress(torch.OutOfMemoryError):
        return min(
            measure.measure_seconds_per_call([forward_backward.prepare_step(forward_backward.pool.get_call_inputs())])
            for _ in range(_CALL_COUNT)
        )
    return math.inf
