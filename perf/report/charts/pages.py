"""Distributes results over figures, and saves them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from fusedloss.perf.report import series, stats
from fusedloss.perf.report.charts import bars, size, style, tradeoff
from fusedloss.perf.results import CaseResult


def save_figures(
    results: Sequence[CaseResult], gpu_name: str, kinds: Sequence[str], output_directory: Path, file_format: str
) -> Iterator[Path]:
    """Save the figures of each of `kinds` to `output_directory`, and yield each path once it is written."""
    timed_results = [result for result in results if stats.get_timed_rows(result)]
    if not timed_results:
        raise ValueError("these results hold no times to plot: only a run on a GPU has them")
    if set(kinds) == {"size"} and not series.find_series(timed_results):
        raise ValueError("no two of these cases differ in one size only; the presets named by-... make such series")
    output_directory.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(style.RC_PARAMS):
        for name, figure in draw_figures(timed_results, gpu_name, kinds):
            path = output_directory / (re.sub(r"[^\w.]+", "-", name) + f".{file_format}")
            figure.savefig(path)
            yield path


def draw_figures(results: Sequence[CaseResult], gpu_name: str, kinds: Sequence[str]) -> Iterator[tuple[str, Figure]]:
    """Yield `(file stem, figure)` for each figure of each of `kinds`."""
    if "size" in kinds:
        yield from ((f"size-{group.name}", size.draw_figure(group, gpu_name)) for group in series.find_series(results))
    if "tradeoff" in kinds:
        for loss in dict.fromkeys(result["loss"] for result in results):
            pages = _paginate(
                f"tradeoff-{loss}", [result for result in results if result["loss"] == loss], tradeoff.MAX_CASE_COUNT
            )
            yield from ((name, tradeoff.draw_figure(page, gpu_name)) for name, page in pages)
    if "bars" in kinds:
        yield from (
            (name, bars.draw_figure(page, gpu_name)) for name, page in _paginate("bars", results, bars.MAX_CASE_COUNT)
        )


def _paginate(name: str, results: Sequence[CaseResult], page_size: int) -> Iterator[tuple[str, Sequence[CaseResult]]]:
    for number, start in enumerate(range(0, len(results), page_size), 1):
        yield name if len(results) <= page_size else f"{name}-{number}", results[start : start + page_size]
