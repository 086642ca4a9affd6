"""Decides where the files of a report go in perf/runs, and formats the table of the published reports."""

import re
from collections.abc import Sequence
from pathlib import Path

from fusedloss.perf import results
from fusedloss.perf.harness.environment import get_gpu_name
from fusedloss.perf.report import markdown, provenance
from fusedloss.perf.results import Run
from fusedloss.perf.validation import state
from fusedloss.perf.validation.stages import STAGES, get_stage_result

REPORTS_DIRECTORY_NAME = "reports"  # in perf/runs, for each published `report.json`


def add_report(report_directory: Path, runs_directory: Path) -> None:
    """Copy the timed result files and the state of a report to `runs_directory`.

    The files directly in `runs_directory` share one GPU model, so those of another move to a directory of its name.
    """
    report = state.read_report(report_directory / state.STATE_FILE_NAME)
    conditions = report["conditions"]
    runs = {name: run for name, run in state.read_runs(report_directory).items() if run["cases"] and run["rounds"]}
    if not (conditions["environment"]["gpu"] and runs):
        raise ValueError(f"{report_directory} has no times to publish: only a report from a GPU has them")
    for path in list(runs_directory.glob("*.json")):
        if get_gpu_name(run := results.read(path)) != get_gpu_name(conditions):
            (runs_directory / _make_gpu_slug(run)).mkdir(exist_ok=True)
            path.replace(runs_directory / _make_gpu_slug(run) / path.name)
    # A later report sorts after an earlier one, so that its cases take precedence in `show perf/runs/*.json`.
    stem = f"{_make_gpu_slug(conditions)}-{re.sub(r'[^0-9]', '', conditions['started'])[:14]}"
    for name, run in runs.items():
        results.write(run, runs_directory / f"{stem}-{name}.json")
    (runs_directory / REPORTS_DIRECTORY_NAME).mkdir(exist_ok=True)
    results.write_json(report, runs_directory / REPORTS_DIRECTORY_NAME / f"{stem}.json")


def read_all_runs(runs_directory: Path) -> list[Run]:
    """Return the published runs of every GPU."""
    paths = sorted(runs_directory.rglob("*.json"))
    return [results.read(path) for path in paths if path.parent.name != REPORTS_DIRECTORY_NAME]


def format_stage_table(runs_directory: Path) -> str:
    """Return the result of each stage in the latest published report of each GPU."""
    reports = map(state.read_report, sorted((runs_directory / REPORTS_DIRECTORY_NAME).glob("*.json")))
    latest_reports = {get_gpu_name(report["conditions"]): report for report in reports}.values()
    grid: list[Sequence[str]] = [
        [
            f"`{name}`",
            *provenance.format_origin(report["conditions"]),
            provenance.escape_text("{status}; {detail}".format_map(get_stage_result(report, name))),
        ]
        for report in latest_reports
        for name in STAGES
    ]
    return markdown.format_table(
        ["Stage", "Commit", "Card", "Result"], grid or [["all", "never", "", ""]], is_numeric=False
    )


def _make_gpu_slug(run: Run) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", get_gpu_name(run).lower())) or "gpu"
