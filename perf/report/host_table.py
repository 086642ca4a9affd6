"""Formats host times as a table."""

from collections.abc import Sequence

from fusedloss.perf.harness.host_time import HostCost
from fusedloss.perf.report.formatting import align_columns


def format_host_table(costs: Sequence[HostCost], target: str) -> str:
    """Return a heading and one line for each of `costs`. Ratios are relative to `costs[0]`, the empty Function."""
    grid = [["case", "host us", "/empty", "launches", "operators"]]
    for name, microseconds, *counts in costs:
        ratio = microseconds / costs[0].microseconds
        grid.append([name, f"{microseconds:.0f}", f"{ratio:.1f}", *(f"{count:.3g}" for count in counts)])
    heading = (
        f"Host time only, with a stub driver for {target}. No GPU is used and no kernel runs.\n"
        "Times are medians of forward plus backward on this CPU, and include the PyTorch operators that run on it."
    )
    return "\n".join([heading, "", *align_columns(grid, "<>>>>")])
