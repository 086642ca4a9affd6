"""Lists the gaps: cases where fusedloss is slower than eager PyTorch, or over 10% slower than torch.compile."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedloss.perf.harness.case import is_fusedloss
from fusedloss.perf.report import formatting, stats
from fusedloss.perf.results import CaseResult, Row

# The largest ratio of fusedloss's time to that of the peer's fastest variant that is not a gap.
MAX_TIME_RATIOS = {"eager": 1.0, "torch.compile": 1.1}


class PeerComparison(NamedTuple):
    """One comparison with a peer. It is reported only if `excess` is above 1."""

    excess: float  # the time divided by the maximum allowed time; infinite if only the peer ran
    case_name: str
    fusedloss_row: Row
    peer_row: Row


def format_gaps(results: Sequence[CaseResult], max_count: int | None = None) -> str:
    """Return the worst `max_count` gaps in `results`, or "" if neither eager nor torch.compile was timed."""
    comparisons = [gap for result in results for gap in _compare_with_strictest_peer(result)]
    if not comparisons:
        return ""
    lines = [
        f"{result['name']}: {row['contender']} compiled {row['compiles']} times after its warm-up."
        for result in results
        for row in result["rows"]
        if is_fusedloss(row["contender"]) and row.get("compiles")
    ]
    gaps = sorted((gap for gap in comparisons if gap.excess > 1), key=lambda gap: -gap.excess)
    if not gaps:
        return "\n".join([*lines, "No gaps: never slower than eager, nor more than 10% slower than torch.compile."])
    lines.append(f"Gaps, worst first: slower than eager, or over 10% slower than torch.compile ({len(gaps)}).")
    header = ["ratio", "case", "contender", "ms", "against", "ms"]
    return "\n".join(lines + formatting.align_columns([header, *map(_format_cells, gaps[:max_count])], "><<><>"))


def _compare_with_strictest_peer(result: CaseResult) -> Iterator[PeerComparison]:
    """Compare each fusedloss row of `result` with the peer that allows it the shortest time."""
    variants = stats.select_fastest_variants(result)
    peers = [(name, variants[name]) for name in MAX_TIME_RATIOS if name in variants and stats.is_timed(variants[name])]
    if not peers:
        return
    max_ms, peer_row = min(
        ((MAX_TIME_RATIOS[name] * stats.compute_median(row), row) for name, row in peers), key=lambda pair: pair[0]
    )
    for row in result["rows"]:
        if is_fusedloss(row["contender"]):
            excess = stats.compute_median(row) / max_ms if stats.is_timed(row) else math.inf
            yield PeerComparison(excess, result["name"], row, peer_row)


def _format_cells(gap: PeerComparison) -> list[str]:
    peer_ms = stats.compute_median(gap.peer_row)
    ratio, fusedloss_cell = "", formatting.format_status(gap.fusedloss_row)
    if stats.is_timed(gap.fusedloss_row):
        fusedloss_ms = stats.compute_median(gap.fusedloss_row)
        ratio, fusedloss_cell = f"{fusedloss_ms / peer_ms:.2f}", formatting.format_milliseconds(fusedloss_ms)
    return [
        ratio,
        gap.case_name,
        gap.fusedloss_row["contender"],
        fusedloss_cell,
        gap.peer_row["contender"],
        formatting.format_milliseconds(peer_ms),
    ]
