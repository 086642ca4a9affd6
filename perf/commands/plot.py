"""Plot time and memory from result files.

`size` plots both against size, for cases that differ in one size only. `tradeoff` plots time against memory, and
`bars` plots both for each peer's fastest variant.
"""

import importlib.util
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from fusedloss.perf.commands.arguments import add_result_file_arguments, load_result_files
from fusedloss.perf.harness.environment import get_gpu_name

CHART_KINDS = "size", "tradeoff", "bars"


def add_arguments(parser: ArgumentParser) -> None:
    add_result_file_arguments(parser)
    parser.add_argument("--kind", nargs="+", choices=CHART_KINDS, default=CHART_KINDS, help="default: all")
    parser.add_argument("--output", type=Path, default=Path("fusedloss-perf-plots"), metavar="DIRECTORY")
    parser.add_argument("--format", choices=["png", "svg", "pdf"], default="png")


def run_command(args: Namespace) -> int:
    for path in save_charts(args):
        print(path, flush=True)
    return 0


def save_charts(args: Namespace) -> Iterator[Path]:
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("plot needs matplotlib: pip install matplotlib, or fusedloss with its extra `plot`")
    from fusedloss.perf.report.charts.pages import save_figures

    runs, case_results = load_result_files(args)
    return save_figures(case_results, get_gpu_name(runs[0]), args.kind, args.output, args.format)
