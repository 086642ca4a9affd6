"""Groups the results that differ in one size only into series."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedloss.perf.cases import AXES
from fusedloss.perf.harness.case import format_case_name
from fusedloss.perf.results import CaseResult

_SIZE_OPTIONS = "references", "classes"


class Series(NamedTuple):
    name: str  # the case name, with N for the varying size
    axis: str
    results: dict[int, CaseResult]  # keyed by size, in ascending order


def find_series(results: Sequence[CaseResult]) -> list[Series]:
    """Return every series of two or more `results`. A result can belong to several."""
    groups: dict[tuple[str, str], dict[int, CaseResult]] = {}
    for result in results:
        for name, axis, size in _list_series_keys(result):
            groups.setdefault((name, axis), {})[size] = result
    return [Series(*key, dict(sorted(members.items()))) for key, members in groups.items() if len(members) > 1]


def _list_series_keys(result: CaseResult) -> Iterator[tuple[str, str, int]]:
    """Yield `(series name, axis, size)` for each size in the shape and options of `result`."""
    loss, shape, dtype, options = result["loss"], result["shape"], result["dtype"], result["options"]
    axes = dict(enumerate(axis for axis in AXES.get(loss, ()) if axis != "..."))
    for index, size in enumerate(shape):
        name = format_case_name(loss, (*shape[:index], "N", *shape[index + 1 :]), dtype, options)
        yield name, axes.get(index, f"size of dimension {index}"), size
    for key in _SIZE_OPTIONS:
        if key in options:
            yield format_case_name(loss, tuple(shape), dtype, options | {key: "N"}), key, options[key]
