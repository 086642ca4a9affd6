"""Fills a run's compiler caches by running cases in parallel workers, within a GPU memory budget."""

import contextlib
import functools
import math
import multiprocessing.connection
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from fusedloss.perf.cases import AXES
from fusedloss.perf.harness import measure, runner
from fusedloss.perf.harness.case import Case
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.workers import caches
from fusedloss.perf.workers.process import Worker

GIB = 2**30
WORKER_BYTES = GIB  # a worker's CUDA context and library workspaces
DEFAULT_BUDGET_FRACTION = 0.85  # of the GPU's memory
_FLOAT32_LOGIT_LOSSES = "linear_distillation_loss", "linear_token_stats", "training_step"  # as their peers compute them
_COLUMN_OPTIONS = "references", "keys"  # these set the column count of a distance matrix


def estimate_peak_bytes(case: Case) -> int:
    """Estimate the GPU memory that compiling `case` needs, from its inputs and its matrix of logits or distances."""
    axes, itemsize = AXES.get(case.loss, ()), case.dtype.itemsize
    if len(axes) == 3 and axes[-1] != "...":  # a linear head: rows x width x classes
        row_count, width, class_count = case.shape
        bytes_per_logit = 8 if case.loss in _FLOAT32_LOGIT_LOSSES else 3 * itemsize // 2
        return (row_count * bytes_per_logit + width * 5 * itemsize) * class_count
    input_bytes = math.prod(case.shape) * 5 * itemsize
    if axes[1:] != ("dimension",):
        return input_bytes
    return input_bytes + 8 * case.shape[0] * max(case.shape[0], *(case.options.get(key, 0) for key in _COLUMN_OPTIONS))


def compile_cases(
    cases: Sequence[Case],
    settings: runner.RunSettings,
    output_directory: Path,
    job_count: int,
    budget_gib: float | None,
    run_id: str,
) -> None:
    """Compile `cases` in up to `job_count` workers, then stop them and discard what they autotuned.

    The estimates of the running cases sum to at most `budget_gib`. A case that exceeds the budget runs alone.
    Failures are ignored here, because measuring the case records them.
    The cases that an earlier call with the same `run_id` has finished are skipped.
    """
    record_path = caches.get_cache_directory(output_directory) / f"compiled-{urllib.parse.quote(run_id, safe='')}.txt"
    record_path.parent.mkdir(exist_ok=True)
    record_path.touch()
    compiled_names = set(record_path.read_text(encoding="utf-8").splitlines())
    cases = [case for case in cases if case.name not in compiled_names]
    budget_bytes = math.inf if budget_gib is None else budget_gib * GIB
    if budget_gib is None and settings.device.type == "cuda":
        budget_bytes = DEFAULT_BUDGET_FRACTION * measure.get_total_memory_bytes()
    job_count = int(max(1, min(job_count, len(cases), budget_bytes / 2 / WORKER_BYTES)))
    budget_bytes = max(0, budget_bytes - job_count * WORKER_BYTES)
    # Largest first, so that the small cases fill the remaining memory and the last workers finish together.
    pending = sorted(((estimate_peak_bytes(case), case) for case in cases), key=lambda job: -job[0])
    running: dict[Worker, tuple[int, Case]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(caches.discard_autotune_results, output_directory)  # runs after the workers have exited
        record_file = stack.enter_context(record_path.open("a", buffering=1, encoding="utf-8"))
        workers = [stack.enter_context(Worker(output_directory)) for _ in range(job_count)]
        while pending or running:
            for worker in workers:
                free_bytes = budget_bytes - sum(size for size, _ in running.values())
                job = next((job for job in pending if job[0] <= free_bytes or not running), None)
                if job and worker not in running:
                    pending.remove(job)
                    running[worker] = job
                    worker.submit(functools.partial(runner.compile_case, job[1], settings))
            multiprocessing.connection.wait([worker.connection for worker in running], timeout=1)
            for worker in list(running):
                if task_result := worker.poll_result():
                    _, case = running.pop(worker)
                    record_file.write(f"{case.name}\n")
                    suffix = f": {task_result.exception}" if task_result.exception else ""
                    finished_count = len(cases) - len(pending) - len(running)
                    log_progress(f"[compiled {finished_count}/{len(cases)}] {case.name}{suffix}")
