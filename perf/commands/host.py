"""Print each call's host time and launch count, with a stub of the CUDA driver.

No kernel runs, and no file is written. The default cases are the preset small-calls. Requires gcc.
"""

from argparse import ArgumentParser, Namespace

from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.perf.commands.arguments import add_selection_arguments
from fusedloss.perf.harness.fallback_guard import check_kernels_available
from fusedloss.perf.select import selection


def add_arguments(parser: ArgumentParser) -> None:
    add_selection_arguments(parser)
    nvidia_targets = [name for name, hardware in TARGETS.items() if hardware.backend == "cuda"]
    parser.add_argument("--target", choices=nvidia_targets, default="sm_90", help="default: %(default)s")


def run_command(args: Namespace) -> int:
    check_kernels_available()
    # These import Triton, which the commands on result files must not require.
    from fusedloss.perf.harness.host_time import measure_host_costs
    from fusedloss.perf.report.host_table import format_host_table

    selected_cases = selection.select_cases(args.cases, args.preset or ["small-calls"])
    cases = selection.filter_supported_cases(selected_cases, TARGETS[args.target])
    print(format_host_table(measure_host_costs(cases, args.target), args.target))
    return 0
