"""Statistics of a result's timed rounds."""

import statistics

import numpy as np

from fusedloss.perf.harness.case import FLOOR, get_base_name, is_fusedloss
from fusedloss.perf.results import CaseResult, Row


def compute_median(row: Row) -> float:
    return statistics.median(row["times_ms"])


def compute_quartiles(row: Row) -> tuple[float, float]:
    lower, upper = np.percentile(row["times_ms"], [25, 75])
    return float(lower), float(upper)


def compute_spread(row: Row) -> float:
    """Return half the interquartile range of the times in `row`, divided by their median."""
    lower, upper = compute_quartiles(row)
    return (upper - lower) / 2 / compute_median(row)


def is_timed(row: Row) -> bool:
    """Return True if `row` has times and did not fail in a later round."""
    return bool(row["times_ms"]) and not row["exception"]


def get_timed_rows(result: CaseResult) -> dict[str, Row]:
    return {row["contender"]: row for row in result["rows"] if is_timed(row)}


def select_fastest_variants(result: CaseResult) -> dict[str, Row]:
    """Map each installed contender's base name to its fastest row or, if none was timed, to its first row.

    This includes fusedloss's rows and the lower bound.
    """
    variants: dict[str, list[Row]] = {}
    for row in result["rows"]:
        if row["status"] != "missing":
            variants.setdefault(get_base_name(row["contender"]), []).append(row)
    return {name: min(filter(is_timed, rows), key=compute_median, default=rows[0]) for name, rows in variants.items()}


def select_fastest_peer(rows: dict[str, Row]) -> Row | None:
    """Return the fastest of the timed `rows` that are neither fusedloss's nor the lower bound."""
    peer_rows = [row for name, row in rows.items() if is_timed(row) and name != FLOOR and not is_fusedloss(name)]
    return min(peer_rows, key=compute_median, default=None)
