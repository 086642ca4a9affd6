"""Report the changes between two result files that exceed their noise.

The exit status is 1 if fusedloss became slower or less accurate, uses more memory or no longer runs, or if the new run
is incomplete.
"""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusedloss.perf import results
from fusedloss.perf.report.compare import compare_runs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--threshold",
        type=float,
        default=5,
        metavar="PERCENT",
        help="the minimum change in time or memory to report, however low the noise (default: %(default)s)",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="the contenders whose regressions set the exit status (default: fusedloss's)",
    )


def run_command(args: Namespace) -> int:
    if not 0 <= args.threshold < math.inf:
        raise ValueError(f"--threshold must be 0 or more, not {args.threshold}")
    old, new = results.read(args.old), results.read(args.new)
    report, has_failed = compare_runs(old, new, args.contenders, args.threshold / 100)
    print(report)
    return int(has_failed)
