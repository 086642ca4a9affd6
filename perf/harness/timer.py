"""Times one row of a case: a warm-up, then one burst of calls in each round."""

import itertools
import math
from collections.abc import Callable

import torch

from fusedloss.perf.harness import measure
from fusedloss.perf.harness.case import Step
from fusedloss.perf.harness.input_pool import InputPool, NamedInputs
from fusedloss.perf.results import Row

WARM_UP_STEPS = 3  # the first compiles, and cross_entropy needs two to predict a constant `grad_output`
BURST_SECONDS = 0.02
# A single long call would run at boost clocks, which a GPU does not sustain in training.
SUSTAINED_CALLS, SUSTAINED_SECONDS = 5, 0.1
MIN_ROUND_COUNT, TIME_BUDGET_MS = 3, 600  # a contender gets no more rounds once it has reached both


class Timer:
    def __init__(self, row: Row, pool: InputPool, prepare: Callable[[NamedInputs], Step]) -> None:
        """Warm up, and choose the number of calls per burst. `prepare` turns inputs from `pool` into a step."""
        self.row, self._pool, self._prepare = row, pool, prepare
        row_counts = [*[None] * WARM_UP_STEPS, *pool.list_warm_up_row_counts()]
        seconds = min(
            measure.measure_seconds_per_call([prepare(pool.get_call_inputs(row_count))]) for row_count in row_counts
        )
        call_count = math.ceil(max(BURST_SECONDS / seconds, min(SUSTAINED_CALLS, SUSTAINED_SECONDS / seconds)))
        self._call_count = pool.limit_call_count(call_count)

    @property
    def is_done(self) -> bool:
        times = self.row["times_ms"]
        is_over_budget = len(times) >= MIN_ROUND_COUNT and sum(times) * self._call_count >= TIME_BUDGET_MS
        return bool(self.row["exception"]) or is_over_budget

    def run_round(self, device: torch.device) -> None:
        step_cycle = itertools.cycle(map(self._prepare, self._pool.get_burst_inputs(self._call_count)))
        steps = list(itertools.islice(step_cycle, self._call_count))
        measure.evict_cache(device)
        with measure.count_compilations() as compilation_counts:
            seconds = measure.measure_seconds_per_call(steps)
        self.row["times_ms"].append(round(1e3 * seconds, 5))
        self.row["calls_per_round"] = self._call_count
        self.row["compiles"] = self.row.get("compiles", 0) + sum(compilation_counts)
