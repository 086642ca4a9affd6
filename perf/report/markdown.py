"""Formats results as the Markdown tables of the docs, with one line for each case."""

from collections.abc import Sequence

from fusedloss.perf.harness.case import FUSEDLOSS
from fusedloss.perf.report import formatting, stats
from fusedloss.perf.results import CaseResult, Row


def format_speed_table(results: Sequence[CaseResult]) -> str:
    """Return a table of "ms (MiB)" for each contender's fastest variant, and the speedup over the fastest peer."""
    variants_per_case = [stats.select_fastest_variants(result) for result in results]
    columns = list(dict.fromkeys(name for rows in variants_per_case for name in rows))
    grid = [
        [
            label,
            *(
                _format_time_and_memory(rows[name]) if name in rows else formatting.format_status(result)
                for name in columns
            ),
            _format_speedup(rows),
        ]
        for label, result, rows in zip(_format_case_labels(results), results, variants_per_case, strict=True)
    ]
    return format_table(["case", *columns, "speed-up"], grid)


def format_error_table(results: Sequence[CaseResult]) -> str:
    """Return a table of the errors of each contender's default variant."""
    errors_per_case = [
        {row["contender"]: row["errors"] for row in result["rows"] if row["errors"]} for result in results
    ]
    columns = list(dict.fromkeys(name for result in results for name in stats.select_fastest_variants(result)))
    columns = [name for name in columns if any(name in rows for rows in errors_per_case)]
    grid = []
    for label, rows in zip(_format_case_labels(results), errors_per_case, strict=True):
        for index, output_name in enumerate(
            dict.fromkeys(output_name for errors in rows.values() for output_name in errors)
        ):
            cells = (
                formatting.format_error(rows[name][output_name]) if output_name in rows.get(name, {}) else ""
                for name in columns
            )
            grid.append(["" if index else label, output_name, *cells])
    return format_table(["case", "of", *columns], grid)


def _format_case_labels(results: Sequence[CaseResult]) -> list[str]:
    """Return the case names of `results`, without the loss if all have the same one."""
    has_single_loss = len({result["loss"] for result in results}) == 1
    return [f"`{result['name'].partition('/')[2] if has_single_loss else result['name']}`" for result in results]


def _format_time_and_memory(row: Row) -> str:
    if not stats.is_timed(row):
        return formatting.format_status(row)
    memory = "" if row["extra_bytes"] is None else f" ({formatting.format_mebibytes(row['extra_bytes'])})"
    return (
        f"{formatting.format_milliseconds(stats.compute_median(row))}{memory} {formatting.format_status(row)}".rstrip()
    )


def _format_speedup(rows: dict[str, Row]) -> str:
    peer_row = stats.select_fastest_peer(rows)
    if not (peer_row and FUSEDLOSS in rows and stats.is_timed(rows[FUSEDLOSS])):
        return ""
    return f"{stats.compute_median(peer_row) / stats.compute_median(rows[FUSEDLOSS]):.2f}"


def format_table(header: Sequence[str], grid: Sequence[Sequence[str]], *, is_numeric: bool = True) -> str:
    """Return a Markdown table. If `is_numeric`, all columns but the first are aligned to the right."""
    header_line, *body_lines = (
        "| " + " | ".join(cell.replace("|", r"\|").replace("\n", " ") for cell in row) + " |" for row in [header, *grid]
    )
    return "\n".join([header_line, "|---|" + ("--:|" if is_numeric else "---|") * (len(header) - 1), *body_lines])
