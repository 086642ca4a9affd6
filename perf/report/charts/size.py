"""Draws time and memory against size, for one series."""

import math

from matplotlib.figure import Figure

from fusedloss.perf.harness.case import FLOOR
from fusedloss.perf.report import stats
from fusedloss.perf.report.charts import style
from fusedloss.perf.report.series import Series

LABEL_WIDTH_FRACTION = 0.14  # the fraction of the axis that one tick label needs


def draw_figure(series: Series, gpu_name: str) -> Figure:
    figure = Figure(figsize=(9.5, 3.8))
    time_axes, memory_axes = figure.subplots(1, 2, sharex=True)
    sizes, rows_per_size = list(series.results), [stats.get_timed_rows(result) for result in series.results.values()]
    names = style.list_timed_contenders(series.results.values())
    for name in names:
        rows = [timed_rows.get(name) for timed_rows in rows_per_size]  # NaN leaves a gap in the line
        line_style = style.get_line_style(name)
        time_axes.plot(sizes, [stats.compute_median(row) if row else math.nan for row in rows], **line_style)
        lower, upper = zip(
            *(stats.compute_quartiles(row) if row else (math.nan, math.nan) for row in rows), strict=True
        )
        time_axes.fill_between(sizes, lower, upper, color=line_style["color"], alpha=0.15, linewidth=0)
        if name != FLOOR:
            memory_axes.plot(sizes, [style.get_extra_mib(row) if row else math.nan for row in rows], **line_style)

    style.set_log_time_axis(time_axes)
    memory_axes.set_yscale("symlog", linthresh=1, linscale=0.5)
    memory_axes.set_ylim(style.compute_memory_limits(row for rows in rows_per_size for row in rows.values()))
    style.set_decimal_tick_format(memory_axes.yaxis)
    for axes, title in (time_axes, style.TIME_LABEL), (memory_axes, style.MEMORY_LABEL):
        axes.set_xscale("log")
        axes.set_xticks(sizes, _format_tick_labels(sizes), rotation=30 if len(sizes) > 4 else 0)
        axes.set_xticks([], minor=True)
        axes.set_xlabel(f"N: {series.axis}")
        axes.set_title(title, loc="left")
        axes.grid()

    figure.suptitle(f"{series.name} on {gpu_name}", x=0.01, ha="left", fontweight="bold")
    style.add_legend(figure, names, show_lines=True)
    notes = [
        f"At {size:,}, {'; '.join(failures)}."
        for size, result in series.results.items()
        if (failures := style.list_failures(result))
    ]
    if notes:
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", color=style.MUTED_COLOR, fontsize=8, wrap=True)
    return figure


def _format_tick_labels(sizes: list[int]) -> list[str]:
    """Return labels for ascending `sizes` on a log axis. A label that would overlap the previous one is empty."""
    min_ratio = (sizes[-1] / sizes[0]) ** LABEL_WIDTH_FRACTION
    labeled_sizes = sizes[:1]
    for size in sizes[1:]:
        labeled_sizes += [size] * (size >= labeled_sizes[-1] * min_ratio)
    return [f"{size:,}" if size in labeled_sizes else "" for size in sizes]
