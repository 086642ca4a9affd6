"""Formats the final page of a report: each stage's status, the failures and the worst gaps."""

from collections.abc import Sequence

from fusedloss.perf.harness.case import FUSEDLOSS, is_fusedloss
from fusedloss.perf.report import formatting, gaps, stats, table
from fusedloss.perf.results import CaseResult
from fusedloss.perf.validation.stages import STAGES, get_stage_result
from fusedloss.perf.validation.state import Report

MAX_LIST_LENGTH = 10


def format_summary(report: Report, case_results: Sequence[CaseResult]) -> str:
    stages = {name: get_stage_result(report, name) for name in STAGES}
    grid = [[name, result["status"], result["detail"]] for name, result in stages.items()]
    failures = [f"  {name}: {failure}" for name, result in stages.items() for failure in result["failures"]]
    peer_failures = [
        f"  {result['name']}: {row['contender']} {formatting.format_status(row)}"
        for result in case_results
        for row in result["rows"]
        if row["status"] == "failed" and not is_fusedloss(row["contender"])
    ]
    missing_peers = {
        row["contender"] for result in case_results for row in result["rows"] if row["status"] == "missing"
    }
    blocks = [
        table.format_environment(report["conditions"]),
        "\n".join(formatting.align_columns(grid, "<<<")),
        _format_list("Failures", failures),
        _format_list("Peers that failed", peer_failures),
        f"Peers that are not installed: {', '.join(sorted(missing_peers))}." if missing_peers else "",
        _format_list("Slower than the fastest peer, worst first", _list_slower_cases(case_results)),
        gaps.format_gaps(case_results, MAX_LIST_LENGTH) or "No gaps are known: PyTorch was not timed.",
    ]
    return "\n\n".join(filter(None, blocks))


def _list_slower_cases(case_results: Sequence[CaseResult]) -> list[str]:
    """Return a line with the ratio of the times for each case in which a peer is faster than fusedloss."""
    comparisons = []
    for result in case_results:
        rows = stats.get_timed_rows(result)
        if FUSEDLOSS in rows and (peer_row := stats.select_fastest_peer(rows)):
            ratio = stats.compute_median(rows[FUSEDLOSS]) / stats.compute_median(peer_row)
            comparisons.append((ratio, result["name"], peer_row["contender"]))
    grid = [[f"{ratio:.2f}", *names] for ratio, *names in sorted(comparisons, reverse=True) if ratio > 1]
    return formatting.align_columns(grid, "><<")


def _format_list(title: str, lines: Sequence[str]) -> str:
    omitted = [f"  and {len(lines) - MAX_LIST_LENGTH} more"] if len(lines) > MAX_LIST_LENGTH else []
    return "\n".join([f"{title} ({len(lines)}):", *lines[:MAX_LIST_LENGTH], *omitted]) if lines else ""
