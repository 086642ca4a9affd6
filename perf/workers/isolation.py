"""Runs a case in a worker, so that a crash costs only the row that caused it."""

import functools

from fusedloss.perf.harness import runner
from fusedloss.perf.harness.case import Case
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.results import CaseResult
from fusedloss.perf.workers.process import Worker


def run_case_in_worker(worker: Worker, case: Case, settings: runner.RunSettings) -> CaseResult:
    """Return the result of `case`. After a contender crashes, the case is repeated without it in a new process.

    A crash outside of any contender, such as in the reference implementation, fails the whole case.
    """
    crashes: dict[str, str] = {}
    while True:
        task_result = worker.run_task(functools.partial(runner.run_case, case, settings._replace(crashes=crashes)))
        if not task_result.exception:
            return task_result.value
        log_progress(f"  {task_result.contender or case.name}: {task_result.exception}")
        if task_result.contender is None:
            result = runner.make_case_result(case)
            result["status"], result["exception"] = "failed", task_result.exception
            return result
        crashes[task_result.contender] = task_result.exception
