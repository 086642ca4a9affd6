"""Formats the kernel costs of a case as a table."""

from collections.abc import Sequence

from fusedloss.perf.harness.profiling import UNTIMED_TARGET, KernelCost
from fusedloss.perf.report.formatting import align_columns

MAX_NAME_LENGTH = 80  # PyTorch's kernel names include their C++ template arguments


def format_heading(*, is_timed: bool) -> str:
    if is_timed:
        return "GPU time and launches of each kernel in one forward and backward pass, from torch.profiler."
    return (
        f"No GPU in use: nothing is timed. These are the launches of one forward and backward pass on {UNTIMED_TARGET},"
        "\nand its calls of PyTorch operators (aten::)."
    )


def format_profile_table(case_name: str, costs: Sequence[KernelCost]) -> str:
    """Return one line for each of `costs`, and their total. Without times, only launch counts are shown."""
    total_microseconds = sum(cost.microseconds or 0 for cost in costs)
    total = KernelCost("total", sum(cost.launch_count for cost in costs), total_microseconds)
    grid = [["kernel", "launches", *(["us", "share"] if total_microseconds else [])]]
    for name, launch_count, microseconds in [*costs, total]:
        grid.append([name[:MAX_NAME_LENGTH], f"{launch_count:g}"])
        if total_microseconds and microseconds is not None:
            grid[-1] += [f"{microseconds:.1f}", f"{microseconds / total_microseconds:.0%}"]
    return "\n".join([case_name, *align_columns(grid, "<" + ">" * (len(grid[0]) - 1))])
