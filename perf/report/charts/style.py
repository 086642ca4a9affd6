"""The colors, markers and axis formats that all figures share."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from fusedloss.perf.harness.case import COMPILED, FLOOR, FUSEDLOSS, MODULE, get_base_name, is_fusedloss
from fusedloss.perf.report import formatting, stats
from fusedloss.perf.results import CaseResult, Row

TIME_LABEL, MEMORY_LABEL = "Time (ms)", "Memory beyond inputs and gradients (MiB)"
MUTED_COLOR = "#555555"

RC_PARAMS: Any = {
    "text.parse_math": False,  # user-defined contender names may contain dollar signs
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED_COLOR,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.titlesize": 10,
    "figure.labelsize": 9,
    "legend.frameon": False,
    "savefig.dpi": 130,
    "svg.fonttype": "none",
}

# Mostly the Okabe-Ito palette, which most color-blind readers can distinguish. Markers differ too.
_COLORS_AND_MARKERS = {
    FUSEDLOSS: ("#0072b2", "o"),
    MODULE: ("#0072b2", "<"),
    COMPILED: ("#0072b2", ">"),
    "eager": ("#8c8c8c", "s"),
    "torch.compile": ("#e69f00", "^"),
    "liger": ("#009e73", "D"),
    "pytorch-metric-learning": ("#cc79a7", "v"),
    "sentence-transformers": ("#cc79a7", "*"),
    "quack": ("#d55e00", "P"),
    "cut-cross-entropy": ("#56b4e9", "X"),
    "torch-chunked": ("#8a7b00", "p"),
    "trl": ("#882255", "d"),
    "torchvision": ("#009e73", "h"),
}
_FALLBACK_COLORS, _FALLBACK_MARKERS = ("#332288", "#000000", "#117733", "#aa4499"), "*8H"


def get_line_style(contender: str) -> dict[str, Any]:
    """Return the keyword arguments of `Axes.plot` for `contender`. Non-default variants get hollow markers."""
    if contender == FLOOR:
        return {"color": "black", "linestyle": "--", "linewidth": 1}
    name_hash = zlib.crc32(get_base_name(contender).encode())
    fallback = (
        _FALLBACK_COLORS[name_hash % len(_FALLBACK_COLORS)],
        _FALLBACK_MARKERS[name_hash % len(_FALLBACK_MARKERS)],
    )
    color, marker = _COLORS_AND_MARKERS.get(get_base_name(contender), fallback)
    is_default_variant = contender == get_base_name(contender) and contender not in (MODULE, COMPILED)
    return {
        "color": color,
        "marker": marker,
        "markersize": 9 if contender.endswith("-tuned") else 6,
        "markerfacecolor": color if is_default_variant else "none",
        "linestyle": "-" if is_default_variant else ":",
        "linewidth": 2 if contender == FUSEDLOSS else 1.3,
        "zorder": 3 if is_fusedloss(contender) else 2,
    }


def list_timed_contenders(results: Iterable[CaseResult]) -> list[str]:
    """Return the names of the timed contenders in `results`, with `FLOOR` last."""
    names = dict.fromkeys(name for result in results for name in stats.get_timed_rows(result))
    return sorted(names, key=FLOOR.__eq__)


def add_legend(figure: Figure, names: Sequence[str], *, show_lines: bool) -> None:
    overrides: dict[str, Any] = {} if show_lines else {"linestyle": ""}
    handles = [Line2D([], [], **get_line_style(name) | ({} if name == FLOOR else overrides)) for name in names]
    figure.legend(handles, names, loc="outside right center")


def get_extra_mib(row: Row) -> float:
    return (row["extra_bytes"] or 0) / formatting.MIB


def list_failures(result: CaseResult) -> list[str]:
    """Return the status of each installed contender that has no data point in `result`."""
    rows = [row for row in result["rows"] if row["exception"] and row["status"] != "missing"]
    return [f"{row['contender']}: {formatting.format_status(row)}" for row in rows]


def set_log_time_axis(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    set_decimal_tick_format(axes.yaxis)


def compute_memory_limits(rows: Iterable[Row]) -> tuple[float, float]:
    """Return the limits in MiB of a symlog axis. It is linear below 1 MiB, because many contenders use 0 MiB."""
    sizes = [get_extra_mib(row) for row in rows if row["contender"] != FLOOR] or [0]
    return min(sizes) / 4 if min(sizes) > 4 else -0.25, 4 * max(1, *sizes)


def set_decimal_tick_format(axis: Axis) -> None:
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(NullFormatter())
