"""A pytest plugin that makes a run under pytest-xdist resumable. `external.run_tests` loads it."""

import os
import re
from pathlib import Path

import pytest

from fusedloss.perf.harness.measure import has_fatal_gpu_error

_MISSING_LIBRARY = re.compile(r"ModuleNotFoundError: No module named '(?!(?:fusedloss|tests)\b)")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcome-file", type=Path, help="append a line 'OUTCOME NODE_ID' for each test to this file")
    parser.addoption("--completed-file", type=Path, help="deselect the node IDs in this file, one on each line")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(OutcomeRecorder(config.getoption("--outcome-file")))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # This file does not change during a run, because a restarted worker must collect the same tests as the others.
    completed_ids = set(config.getoption("--completed-file").read_text(encoding="utf-8").splitlines())
    items[:] = [item for item in items if item.nodeid not in completed_ids]


def pytest_runtest_logfinish() -> None:
    if has_fatal_gpu_error():
        os._exit(1)  # pytest-xdist reports this test as failed, and starts a new worker


class OutcomeRecorder:
    """Runs in the controller process, which receives the reports of all workers."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report.outcome, report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record("skipped" if _MISSING_LIBRARY.search(report.longreprtext) else report.outcome, report)

    def _record(self, outcome: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        if outcome == "failed":  # pytest prints tracebacks only at the end, which a stopped run does not reach
            with self._path.with_suffix(".failures.log").open("a", encoding="utf-8") as file:
                file.write(f"=== {report.nodeid}\n{report.longreprtext}\n\n")
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{outcome} {report.nodeid}\n")
