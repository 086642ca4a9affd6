"""`report.json`, which holds the conditions of a report and the result of each stage that has started."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import torch

from fusedloss.perf import results, schema
from fusedloss.perf.harness import environment
from fusedloss.perf.results import Run

STATE_FILE_NAME = "report.json"
BENCHMARK_STAGES = "benchmark", "sizes"  # each writes the result file `<stage>.json`

StageStatus = Literal["passed", "failed", "stopped", "not run"]


class StageResult(TypedDict):
    status: StageStatus  # a resumed report runs the stages that are "stopped" or "not run"
    detail: str
    failures: list[str]  # the names of failed tests or cases


class Report(TypedDict):
    conditions: Run  # without cases
    cases: list[str]  # the globs of `--cases`
    stages: dict[str, StageResult]


class StageContext(NamedTuple):
    checkout: Path
    directory: Path  # absolute
    device: torch.device
    job_count: int
    cases: Sequence[str]  # globs or names that replace the standard cases
    run_benchmark: Callable[[list[str]], int]  # runs the default command with these additional arguments


def make_result(status: StageStatus, detail: str, failures: Sequence[str] = ()) -> StageResult:
    return StageResult(status=status, detail=detail, failures=list(failures))


def read_report(path: Path) -> Report:
    try:
        report: Report = json.loads(path.read_bytes())
        schema.check_value(report, Report, "")
    except ValueError as error:
        raise ValueError(f"{path} is not a valid report: {error}") from error
    return report


def open_report(directory: Path, conditions: Run, cases: Sequence[str]) -> Report:
    """Return the report in `directory`, or write a new one. Raise `ValueError` if it has other conditions or cases."""
    path = directory / STATE_FILE_NAME
    if not path.exists():
        if directory.exists() and any(directory.iterdir()):
            raise ValueError(f"{directory} is not empty and has no {STATE_FILE_NAME}; name a new directory")
        directory.mkdir(parents=True, exist_ok=True)
        results.write_json(Report(conditions=conditions, cases=list(cases), stages={}), path)
    report = read_report(path)
    differences = environment.list_differences(report["conditions"], conditions)
    if report["cases"] != list(cases):
        differences.append(f"--cases: {report['cases']} against {list(cases)}")
    if differences:
        raise ValueError(f"{directory} was started under other conditions: {'; '.join(differences)}")
    return report


def get_result_path(directory: Path, stage_name: str) -> Path:
    return directory / f"{stage_name}.json"


def read_runs(directory: Path) -> dict[str, Run]:
    """Return the run of each of `BENCHMARK_STAGES` that has written a result file in `directory`."""
    paths = {name: get_result_path(directory, name) for name in BENCHMARK_STAGES}
    return {name: results.read(path) for name, path in paths.items() if path.exists()}
