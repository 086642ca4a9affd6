"""Formats times, memory sizes, errors and table columns."""

from collections.abc import Iterable, Sequence

from fusedloss.perf.results import CaseResult, ErrorMetric, Row

MIB = 2**20


def format_milliseconds(value: float) -> str:
    """Format `value` with three significant digits, and with at most three decimals."""
    return f"{value:.{sum(value < bound for bound in (0.9995, 9.995, 99.95))}f}"


def format_mebibytes(byte_count: int) -> str:
    """Format `byte_count` in MiB, with one decimal below 10 MiB."""
    return f"{byte_count / MIB:.{int(byte_count / MIB < 9.95)}f}"


def format_error(metric: ErrorMetric) -> str:
    return "nan" if metric["value"] is None else f"{metric['value']:.1e}"


def format_status(record: Row | CaseResult) -> str:
    """Return the status of `record` for display, or "" if it is "ok"."""
    if record["status"] == "failed":
        return f"failed: {record['exception']}"
    return "" if record["status"] == "ok" else record["status"].replace("_", " ")


def align_columns(grid: Iterable[Sequence[str]], alignments: str) -> list[str]:
    """Return the rows of `grid` as indented lines. `alignments` has "<" or ">" for each column."""
    rows = list(grid)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True)]
        for row in rows
    )
    return ["  ".join(["", *row]).rstrip() for row in cells]
