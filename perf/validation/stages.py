"""The stages of a report, most valuable first, and the loop that runs them."""

import contextlib
import functools
import json
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from fusedloss.perf import results
from fusedloss.perf.harness import runner
from fusedloss.perf.harness.case import Case
from fusedloss.perf.harness.profiling import profile_case
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.report import profile_table
from fusedloss.perf.select import parsing
from fusedloss.perf.validation import external, state
from fusedloss.perf.validation.state import Report, StageContext, StageResult, make_result
from fusedloss.perf.workers.process import Worker

# The excluded test repeats the others serially in the interpreter, so it is left to the last stage.
_KERNEL_TESTS = "-m", "fast", "-k", "not test_calls_run_every_kernel", "tests/runtime", "tests/losses"

StageFunction = Callable[[StageContext, str], StageResult]


class Stage(NamedTuple):
    description: str
    run: StageFunction  # takes the context and the stage's name
    summarize: StageFunction | None = None  # returns the result so far, after an interrupt


def run_stages(report: Report, context: StageContext, stage_names: Collection[str]) -> None:
    """Run those of `stage_names` that have neither passed nor failed, and save each result in `report` and on disk."""

    def save_result(name: str, result: StageResult) -> None:
        report["stages"][name] = result
        results.write_json(report, context.directory / state.STATE_FILE_NAME)

    start_time = time.monotonic()
    for number, (name, stage) in enumerate(STAGES.items(), 1):
        if name not in stage_names or get_stage_result(report, name)["status"] in ("passed", "failed"):
            continue
        log_progress(f"Stage {number}/{len(STAGES)}, {time.monotonic() - start_time:.0f} s: {stage.description}")
        if name in state.BENCHMARK_STAGES:
            report["stages"].pop("profile", None)  # it must also cover the cases that this stage adds
        save_result(name, make_result("stopped", "interrupted"))  # remains if this process is killed
        try:
            result = stage.run(context, name)
        except KeyboardInterrupt:
            if stage.summarize:
                partial_result = stage.summarize(context, name)
                save_result(name, make_result("stopped", partial_result["detail"], partial_result["failures"]))
            raise
        except Exception as error:  # the later stages are independent of this one
            log_progress(traceback.format_exc())
            result = make_result("stopped", f"raised {type(error).__name__}")
        save_result(name, result)
        log_progress(f"  {name}: {result['status']}; {result['detail']}")


def get_stage_result(report: Report, stage_name: str) -> StageResult:
    return report["stages"].get(stage_name, make_result("not run", "not started"))


def _run_benchmark(context: StageContext, stage_name: str, selection: Sequence[str]) -> StageResult:
    path = state.get_result_path(context.directory, stage_name)
    with path.with_suffix(".txt").open("a", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        context.run_benchmark([*selection, "--output", str(path), "--resume"])
    if not results.read(path)["finished"]:
        raise KeyboardInterrupt  # the command has caught it, to save its file
    return _summarize_benchmark(context, stage_name)


def _run_standard_cases(context: StageContext, stage_name: str) -> StageResult:
    return _run_benchmark(context, stage_name, context.cases)


def _run_training_sizes(context: StageContext, stage_name: str) -> StageResult:
    if context.device.type != "cuda":
        return make_result("not run", "needs a GPU")
    return _run_benchmark(context, stage_name, ["--preset", "training-sizes"])


def _summarize_benchmark(context: StageContext, stage_name: str) -> StageResult:
    run = state.read_runs(context.directory).get(stage_name)
    if run is None:
        return make_result("not run", "no case has started")
    failures = [result["name"] for result in run["cases"] if not runner.has_passed(result)]
    passed_count = sum(map(runner.was_checked, run["cases"]))
    detail = f"cases: {passed_count} passed, {len(failures)} failed"
    if unchecked_count := len(run["cases"]) - passed_count - len(failures):
        detail += f", {unchecked_count} out of memory"
    status: state.StageStatus = "failed" if failures else "passed" if passed_count else "not run"
    return make_result(status, detail + ("" if run["rounds"] else "; nothing was timed"), failures)


def _run_profiles(context: StageContext, stage_name: str) -> StageResult:
    """Profile the cases that passed the benchmark stages. `<stage>.json` maps each finished case to its table."""
    is_gpu, path = context.device.type == "cuda", state.get_result_path(context.directory, stage_name)
    case_results = [result for run in state.read_runs(context.directory).values() for result in run["cases"]]
    cases = parsing.parse_case_names(result["name"] for result in case_results if runner.was_checked(result))
    if not cases:
        return make_result("not run", "no benchmark case has passed")
    tables: dict[str, str | None] = json.loads(path.read_bytes()) if path.exists() else {}  # None if the case failed
    try:
        with Worker(context.directory) as worker:
            for number, case in enumerate(cases, 1):
                if case.name not in tables:
                    log_progress(f"[{number}/{len(cases)}] {case.name}")
                    tables[case.name] = worker.run_task(functools.partial(_format_profile, case, context.device)).value
                    results.write_json(tables, path)
    finally:
        blocks = profile_table.format_heading(is_timed=is_gpu), *filter(None, tables.values())
        path.with_suffix(".txt").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    if failures := [name for name, table in tables.items() if table is None]:
        return make_result("failed", f"cases: {len(tables) - len(failures)} profiled, {len(failures)} failed", failures)
    if not is_gpu:
        return make_result("not run", f"needs a GPU; {stage_name}.txt has only launch counts")
    return make_result("passed", f"cases: {len(tables)} profiled, see {stage_name}.txt")


def _format_profile(case: Case, device: torch.device, announce: Callable[[str], None]) -> str:
    table = profile_table.format_profile_table(case.name, profile_case(case, device))
    runner.release_resources(device)
    return table


def _make_test_stage(description: str, *arguments: str) -> Stage:
    return Stage(description, functools.partial(external.run_tests, arguments=arguments), external.summarize_tests)


STAGES = {
    "kernels": _make_test_stage("every kernel against float64", *_KERNEL_TESTS),
    "benchmark": Stage("the standard benchmark, with all installed peers", _run_standard_cases, _summarize_benchmark),
    "sizes": Stage("the benchmark's preset training-sizes", _run_training_sizes, _summarize_benchmark),
    "profile": Stage("each case's time by kernel", _run_profiles),
    "tail": Stage("the training test of the 8-bit tail", external.run_tail_training),
    "sanitizer": Stage("compute-sanitizer's memcheck on small cases", external.run_sanitizer),
    "suite": _make_test_stage("the rest of the test suite", "-m", "not targets and not download", "tests"),
}
