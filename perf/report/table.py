"""Formats results as plain-text tables."""

import textwrap

from fusedloss.perf.harness import accuracy
from fusedloss.perf.harness.case import FLOOR, FUSEDLOSS
from fusedloss.perf.report import formatting, stats
from fusedloss.perf.results import CaseResult, Row, Run


def format_versions(run: Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run["environment"]["versions"].items())


def format_environment(run: Run) -> str:
    """Return the GPU, versions and commit of `run`."""
    environment = run["environment"]
    gpu, commit = environment["gpu"], environment["commit"]
    lines = [
        f"{gpu['name']}, {gpu['runtime']}" if gpu else "No GPU in use: the kernels run in Triton's interpreter.",
        format_versions(run),
        *([f"commit {commit}"] if commit else []),
    ]
    return "\n".join(lines)


def format_heading(run: Run) -> str:
    """Return the environment of `run` and the legend of its tables."""
    lines = [
        format_environment(run),
        "Times are medians of forward plus backward, and the spread is half their interquartile range.\n"
        "`of floor` is the lower bound's time over the row's. MiB is peak memory beyond inputs and gradients."
        if run["rounds"]
        else "Nothing is timed.",
        "Errors are relative L2 errors against float64, of the loss and of each input's gradient; * is over the limit.",
    ]
    return "\n".join(lines)


def format_case_table(result: CaseResult) -> str:
    rows = result["rows"]
    if not rows:
        return f"{result['name']}: {formatting.format_status(result) or 'no contender selected'}"
    timed_rows = stats.get_timed_rows(result)
    columns = ["ms", "spread", f"of {FLOOR}", f"/{FUSEDLOSS}", "MiB"] if timed_rows else []
    columns += ["compiles"] if any(row.get("compiles") for row in rows) else []
    columns += dict.fromkeys(f"{name} " for row in rows for name in row["errors"])
    grid = [["contender", *columns, ""]]
    for row in rows:
        cells = _format_cells(row, timed_rows)
        grid.append([row["contender"], *(cells.get(column, "") for column in columns), formatting.format_status(row)])

    lines = [result["name"], *formatting.align_columns(grid, f"<{'>' * len(columns)}<")]
    lines += [f"  {row['contender']} ran with: {row['variant']}." for row in rows if "variant" in row]
    if FLOOR in timed_rows:
        lines.append(f"  The lower bound (floor) is {result['floor']}.")
    if result["note"]:
        lines.append(textwrap.indent(textwrap.fill(result["note"], 110), "  "))
    return "\n".join(lines)


def _format_cells(row: Row, timed_rows: dict[str, Row]) -> dict[str, str]:
    """Map column names to the cells of `row`. Error columns end in a space, which aligns with the "*" marker."""
    cells = {
        f"{name} ": formatting.format_error(error) + (" " if accuracy.is_within_limit(error) else "*")
        for name, error in row["errors"].items()
    }
    if row["extra_bytes"] is not None:
        cells["MiB"] = formatting.format_mebibytes(row["extra_bytes"])
    if stats.is_timed(row):
        median = stats.compute_median(row)
        cells |= {"ms": formatting.format_milliseconds(median), "spread": f"{stats.compute_spread(row):.1%}"}
        cells["compiles"] = str(row.get("compiles", 0))
        if FLOOR in timed_rows:
            cells[f"of {FLOOR}"] = f"{stats.compute_median(timed_rows[FLOOR]) / median:.0%}"
        if FUSEDLOSS in timed_rows:
            cells[f"/{FUSEDLOSS}"] = f"{median / stats.compute_median(timed_rows[FUSEDLOSS]):.2f}"
    return cells
