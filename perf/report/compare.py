"""Finds the changes between two runs that exceed their noise."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedloss.perf.harness import environment
from fusedloss.perf.harness.case import FUSEDLOSS, OPT_IN_CONTENDERS
from fusedloss.perf.harness.globs import check_contender_globs, matches_any
from fusedloss.perf.report import stats
from fusedloss.perf.report.formatting import (
    MIB,
    align_columns,
    format_error,
    format_mebibytes,
    format_milliseconds,
    format_status,
)
from fusedloss.perf.results import CaseResult, ErrorMetric, Row, Run

FUSEDLOSS_GLOBS = FUSEDLOSS, f"{FUSEDLOSS}-*"
# Multiplies the sum of the two runs' `stats.compute_spread`. The product is about five standard errors of a difference
# of medians of 7 rounds.
NOISE_FACTOR = 3
MIN_ROUND_COUNT = 3  # fewer rounds give no estimate of the noise
MEMORY_TOLERANCE_BYTES = 2 * MIB  # PyTorch's allocator may return a block this much larger than requested
# A change in either direction is reported if the larger error exceeds this multiple of the smaller one, and this
# fraction of its limit.
ERROR_FACTOR, ERROR_LIMIT_FRACTION = 2, 0.1


class Change(NamedTuple):
    is_regression: bool
    metric: str
    old: str
    new: str
    relative_change: str = ""


def compare_runs(old: Run, new: Run, contenders: Sequence[str], threshold: float) -> tuple[str, bool]:
    """Return a report, and whether `new` fails: it is incomplete, or a gated contender regressed or is missing.

    `contenders` are globs that select the gated contenders. If it is empty, fusedloss's rows are gated, and its opt-in
    variants may be missing. A regression in the status of a whole case always fails. `threshold` is the minimum
    relative change in time or memory.
    """
    old_cases, new_cases = ({result["name"]: result for result in run["cases"]} for run in (old, new))
    common_names = [name for name in old_cases if name in new_cases]
    if not common_names:
        raise ValueError("the two files have no case in common")
    known_names = [contender for name in common_names for contender in _index_rows(old_cases[name])]
    check_contender_globs(contenders or [f"{FUSEDLOSS}*"], known_names, "the old file's cases")
    gated_globs, optional_names = (contenders, ()) if contenders else (FUSEDLOSS_GLOBS, OPT_IN_CONTENDERS)

    sections: dict[str, list[list[str]]] = {"Regressions": [], "Improvements": [], "Other contenders": []}
    for name in common_names:
        for contender, change in _compare_case(old_cases[name], new_cases[name], threshold):
            title = "Regressions" if change.is_regression else "Improvements"
            is_gated = not contender or matches_any(contender, gated_globs)
            sections[title if is_gated else "Other contenders"].append([name, contender, *change[1:]])
        for contender in _list_missing_contenders(old_cases[name], new_cases[name]):
            if matches_any(contender, gated_globs) and contender not in optional_names:
                sections["Regressions"].append([name, contender, "status", "ran", "not run", ""])

    header = ["case", "contender", "", "old", "new", "change"]
    blocks = [[f"The runs differ in {difference}." for difference in environment.list_differences(old, new)]]
    blocks += [[f"{title}:", *align_columns([header, *grid], "<<<>><")] for title, grid in sections.items() if grid]
    blocks += [
        _format_unmatched("old", old_cases, new_cases),
        _format_unmatched("new", new_cases, old_cases),
        _format_untimed_count(old_cases, new_cases, common_names, gated_globs),
    ]
    runs = {"old": old, "new": new}
    blocks.append([f"The {side} run is incomplete." for side, run in runs.items() if not run["finished"]])
    regression_count = len(sections["Regressions"])
    blocks.append([f"Cases compared: {len(common_names)}. Regressions: {regression_count}."])
    return "\n\n".join("\n".join(block) for block in blocks if block), bool(regression_count) or not new["finished"]


def _index_rows(result: CaseResult) -> dict[str, Row]:
    return {row["contender"]: row for row in result["rows"]}


def _list_missing_contenders(result: CaseResult, other_result: CaseResult) -> list[str]:
    """Return the contenders of `result` that `other_result` lacks; empty if `other_result` failed as a whole."""
    return [
        name for name in _index_rows(result) if name not in _index_rows(other_result) and other_result["status"] == "ok"
    ]


def _format_unmatched(side: str, cases: dict[str, CaseResult], other_cases: dict[str, CaseResult]) -> list[str]:
    """Return lines that list the cases and contenders in `cases` that `other_cases` lacks."""
    lines = []
    for name, result in cases.items():
        if name not in other_cases:
            lines.append(f"  {name}")
        elif missing_names := _list_missing_contenders(result, other_cases[name]):
            lines.append(f"  {name}: {', '.join(missing_names)}")
    return [f"Only in the {side} file:", *lines] if lines else []


def _format_untimed_count(
    old_cases: dict[str, CaseResult],
    new_cases: dict[str, CaseResult],
    common_names: list[str],
    gated_globs: Sequence[str],
) -> list[str]:
    """Return a line that counts the cases with too few rounds to compare times, if there are any."""

    def list_comparable_contenders(result: CaseResult) -> set[str]:
        return {
            name
            for name, row in _index_rows(result).items()
            if matches_any(name, gated_globs) and _has_enough_rounds(row)
        }

    case_count = sum(
        not list_comparable_contenders(old_cases[name]) & list_comparable_contenders(new_cases[name])
        for name in common_names
    )
    if not case_count:
        return []
    return [f"Times were not compared in {case_count} cases, which lack {MIN_ROUND_COUNT} rounds in each file."]


def _has_enough_rounds(row: Row) -> bool:
    return stats.is_timed(row) and len(row["times_ms"]) >= MIN_ROUND_COUNT


def _compare_case(old: CaseResult, new: CaseResult, threshold: float) -> Iterator[tuple[str, Change]]:
    """Yield `(contender, change)` pairs. The contender is "" for a change in the status of the case itself."""
    yield from (("", change) for change in _compare_status(old, new))
    new_rows = _index_rows(new)
    for name, row in _index_rows(old).items():
        if name in new_rows:
            changes = *_compare_status(row, new_rows[name]), *_compare_time(row, new_rows[name], threshold)
            changes += *_compare_memory(row, new_rows[name], threshold), *_compare_errors(row, new_rows[name])
            yield from ((name, change) for change in changes)


def _compare_status(old: Row | CaseResult, new: Row | CaseResult) -> Iterator[Change]:
    if old["status"] != new["status"]:
        yield Change(new["status"] != "ok", "status", format_status(old) or "ok", format_status(new) or "ok")


def _compare_time(old: Row, new: Row, threshold: float) -> Iterator[Change]:
    if _has_enough_rounds(old) and _has_enough_rounds(new):
        old_ms, new_ms = stats.compute_median(old), stats.compute_median(new)
        noise = NOISE_FACTOR * (stats.compute_spread(old) + stats.compute_spread(new))
        if max(old_ms, new_ms) / min(old_ms, new_ms) - 1 > max(noise, threshold):
            relative_change = f"{new_ms / old_ms - 1:+.0%}, noise {noise:.0%}"
            yield Change(
                new_ms > old_ms, "ms", format_milliseconds(old_ms), format_milliseconds(new_ms), relative_change
            )


def _compare_memory(old: Row, new: Row, threshold: float) -> Iterator[Change]:
    old_bytes, new_bytes = old["extra_bytes"], new["extra_bytes"]
    if old_bytes is None or new_bytes is None:
        return
    if abs(new_bytes - old_bytes) > max(MEMORY_TOLERANCE_BYTES, threshold * min(old_bytes, new_bytes)):
        relative_change = f"{new_bytes / old_bytes - 1:+.0%}" if old_bytes else ""
        yield Change(
            new_bytes > old_bytes, "MiB", format_mebibytes(old_bytes), format_mebibytes(new_bytes), relative_change
        )


def _compare_errors(old: Row, new: Row) -> Iterator[Change]:
    for name, old_error in old["errors"].items():
        if new_error := new["errors"].get(name):
            min_error, max_error = sorted(map(_get_error_value, (old_error, new_error)))
            if max_error > max(ERROR_FACTOR * min_error, ERROR_LIMIT_FRACTION * new_error["limit"]):
                yield Change(
                    _get_error_value(new_error) == max_error,
                    f"{name} error",
                    format_error(old_error),
                    format_error(new_error),
                )


def _get_error_value(error: ErrorMetric) -> float:
    return math.inf if error["value"] is None else error["value"]
