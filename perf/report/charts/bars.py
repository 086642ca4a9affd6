"""Draws the time and memory of each contender's fastest variant as bars, with two panels for each case."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusedloss.perf.harness.case import FLOOR, is_fusedloss
from fusedloss.perf.report import formatting, stats
from fusedloss.perf.report.charts import style
from fusedloss.perf.results import CaseResult, Row

MAX_CASE_COUNT = 8


def draw_figure(results: Sequence[CaseResult], gpu_name: str) -> Figure:
    rows_per_case = [
        [row for name, row in stats.select_fastest_variants(result).items() if name != FLOOR] for result in results
    ]
    heights = [max(1, len(rows)) for rows in rows_per_case]
    figure = Figure(figsize=(8, 0.6 + 0.34 * len(results) + 0.175 * sum(heights)))
    grid = figure.subplots(len(results), 2, squeeze=False, height_ratios=heights)
    for (time_axes, memory_axes), result, rows in zip(grid, results, rows_per_case, strict=True):
        times = [stats.compute_median(row) if stats.is_timed(row) else 0 for row in rows]
        _draw_panel(time_axes, rows, times, [f"{formatting.format_milliseconds(value)} ms" for value in times])
        memory_labels = [f"{formatting.format_mebibytes(row['extra_bytes'] or 0)} MiB" for row in rows]
        _draw_panel(memory_axes, rows, [style.get_extra_mib(row) * stats.is_timed(row) for row in rows], memory_labels)
        time_axes.set_yticks(range(len(rows)), [row["contender"] for row in rows])
        time_axes.set_title(result["name"].replace("/", ", "), loc="left", fontweight="bold", pad=4)
        floor_row = stats.get_timed_rows(result).get(FLOOR)
        if (
            floor_row and stats.compute_median(floor_row) > max(times, default=0) / 40
        ):  # closer to the axis, the line would hide a short bar
            time_axes.axvline(stats.compute_median(floor_row), **style.get_line_style(FLOOR))
    grid[-1, 0].set_xlabel("Time; a dashed line is the lower bound", loc="left", color=style.MUTED_COLOR)
    grid[-1, 1].set_xlabel("Memory beyond inputs and gradients", loc="left", color=style.MUTED_COLOR)
    figure.suptitle(
        f"{gpu_name}, fastest measured variant of each peer. Shorter is better.", color=style.MUTED_COLOR, fontsize=9
    )
    return figure


def _draw_panel(axes: Axes, rows: Sequence[Row], values: Sequence[float], labels: Sequence[str]) -> None:
    colors = [style.get_line_style(row["contender"])["color"] for row in rows]
    bars = axes.barh(range(len(rows)), values, height=0.78, color=colors)
    labels = [
        f"{label * stats.is_timed(row)} {formatting.format_status(row)}".strip()
        for label, row in zip(labels, rows, strict=True)
    ]
    for text, row in zip(axes.bar_label(bars, labels, padding=4), rows, strict=True):
        text.set_fontweight("bold" if is_fusedloss(row["contender"]) else "normal")
    axes.set(xlim=(0, 1.3 * max([*values, 1e-9])), ylim=(max(1, len(rows)) - 0.5, -0.5), xticks=[], yticks=[])
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)
