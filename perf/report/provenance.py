"""Formats the Markdown tables that say what has run on which GPU, and at which commit."""

import re
from collections.abc import Iterable, Mapping, Sequence

from fusedloss.perf.harness import runner
from fusedloss.perf.harness.environment import get_gpu_name
from fusedloss.perf.report.markdown import format_table
from fusedloss.perf.report.table import format_versions
from fusedloss.perf.results import Run

_SHORT_COMMIT_LENGTH = 7


def format_run_table(runs: Mapping[str, Run]) -> str:
    """Return one line for each of `runs`, which is keyed by its file name in perf/runs."""
    grid = [
        [
            f"[{name}](../perf/runs/{name})",
            *format_origin(run),
            str(len(run["cases"])),
            str(run["rounds"]),
            escape_text(format_versions(run)),
        ]
        for name, run in runs.items()
    ]
    return format_table(["File", "Commit", "Card", "Cases", "Rounds", "Versions"], grid, is_numeric=False)


def format_loss_table(runs: Sequence[Run], loss_names: Iterable[str]) -> str:
    """Return one line for each of `loss_names`, with the latest of `runs` in which one of its cases has passed."""
    last_runs = {
        result["loss"]: run
        for run in sorted(runs, key=lambda run: run["started"])
        for result in run["cases"]
        if runner.was_checked(result)
    }
    grid = [
        [f"`{name}`", *(format_origin(last_runs[name]) if name in last_runs else ("never", ""))] for name in loss_names
    ]
    return format_table(["Loss", "Commit", "Card"], grid, is_numeric=False)


def format_origin(run: Run) -> tuple[str, str]:
    """Return the Markdown cells of the commit and the GPU of `run`."""
    commit = run["environment"]["commit"] or "unknown"
    suffix = ", modified" if commit.endswith("-dirty") else ""
    return f"`{commit[:_SHORT_COMMIT_LENGTH].replace('`', '')}`{suffix}", escape_text(get_gpu_name(run))


def escape_text(text: str) -> str:
    """Escape the characters that Markdown would read as markup or HTML."""
    return re.sub(r"[\\`*_\[\]<>&~]", r"\\\g<0>", text)
