"""Creates or resumes the result file of a run."""

from datetime import UTC, datetime
from pathlib import Path

import torch

from fusedloss.perf import results
from fusedloss.perf.harness import environment
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.harness.runner import RunSettings
from fusedloss.perf.results import Run


def make_default_path() -> Path:
    """Return a timestamped file name. It includes microseconds, so that concurrent runs get distinct files."""
    return Path(f"fusedloss-perf-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.json")


def make_run(device: torch.device, rounds: int, commit: str | None) -> Run:
    """Return a run that starts now, and has no cases."""
    return Run(
        format=results.FORMAT,
        version=results.VERSION,
        method=results.METHOD,
        started=format_current_time(),
        finished=None,
        environment=environment.describe_environment(device, commit),
        rounds=rounds,
        cases=[],
    )


def open_run(path: Path, settings: RunSettings, commit: str | None, *, resume: bool) -> Run:
    """Write a new run to `path` and return it.

    If `path` exists, the run takes over its cases with `resume`. Without `resume`, the file is renamed to a backup.
    """
    run = make_run(settings.device, settings.rounds, commit)
    if path.exists() and not path.is_file():
        raise ValueError(f"--output must be a regular file, which {path} is not")
    if path.exists() and resume:
        previous_run = results.read(path)
        if differences := environment.list_differences(previous_run, run):
            raise ValueError(f"--resume: {path} was measured under other conditions: {'; '.join(differences)}")
        run["started"], run["cases"] = previous_run["started"], previous_run["cases"]
    elif path.exists():
        log_progress(f"{path} existed, and was renamed to {results.rename_to_backup(path)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    results.write(run, path)
    return run


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
