"""Draws time against memory, with one panel for each case."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.perf.harness.case import FLOOR
from fusedloss.perf.report import stats
from fusedloss.perf.report.charts import style
from fusedloss.perf.results import CaseResult

MAX_COLUMN_COUNT, MAX_CASE_COUNT = 3, 12
MAX_DECADE_COUNT = 4  # the number of tick labels that fit below a panel


def draw_figure(results: Sequence[CaseResult], gpu_name: str) -> Figure:
    """Draw `results`, which must all have the same loss."""
    column_count = 2 if len(results) == 4 else min(MAX_COLUMN_COUNT, len(results))
    row_count = cdiv(len(results), column_count)
    figure = Figure(figsize=(max(7.5, 2 + 3.1 * column_count), 0.8 + 2.6 * row_count))
    for index, result in enumerate(results, 1):
        _draw_panel(figure.add_subplot(row_count, column_count, index), result)
    figure.suptitle(f"{results[0]['loss']} on {gpu_name}", x=0.01, ha="left", fontweight="bold")
    figure.supxlabel(f"{style.MEMORY_LABEL}; lower left is better")
    figure.supylabel(style.TIME_LABEL)
    style.add_legend(figure, style.list_timed_contenders(results), show_lines=False)
    return figure


def _draw_panel(axes: Axes, result: CaseResult) -> None:
    timed_rows = stats.get_timed_rows(result)
    for name, row in timed_rows.items():
        line_style = style.get_line_style(name)
        if name == FLOOR:
            axes.axhline(stats.compute_median(row), **line_style)
        else:
            line_style |= {"markersize": line_style["markersize"] + 1, "clip_on": False}  # a marker may lie on the axis
            axes.plot(style.get_extra_mib(row), stats.compute_median(row), **line_style)
            axes.vlines(style.get_extra_mib(row), *stats.compute_quartiles(row), color=line_style["color"], linewidth=1)
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    axes.set_xlim(style.compute_memory_limits(timed_rows.values()))
    axes.set_xticks(_choose_memory_ticks(*axes.get_xlim()))
    style.set_decimal_tick_format(axes.xaxis)
    axes.set_ylim(0, 1.12 * max(stats.compute_quartiles(row)[1] for row in timed_rows.values()))
    axes.set_title(textwrap.fill(result["name"].partition("/")[2].replace("/", ", "), 42), loc="left")
    axes.set_xlabel(textwrap.fill("; ".join(style.list_failures(result)), 50), color=style.MUTED_COLOR, fontsize=8)
    axes.grid()


def _choose_memory_ticks(low: float, high: float) -> list[int]:
    decades = [10**power for power in range(len(str(int(high)))) if 10**power >= low]
    return ([0] if low < 0 else []) + decades[:: cdiv(len(decades), MAX_DECADE_COUNT)]
