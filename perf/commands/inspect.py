"""Print each kernel's registers, spills, shared memory and tensor-core instructions, without a GPU.

A digest covers grids, assembly, warps and shared memory. Renaming or moving code does not change it.
"""

from argparse import ArgumentParser, Namespace

from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.perf.commands.arguments import add_selection_arguments
from fusedloss.perf.harness.fallback_guard import check_kernels_available
from fusedloss.perf.select import selection


def add_arguments(parser: ArgumentParser) -> None:
    add_selection_arguments(parser)
    parser.add_argument(
        "--target",
        nargs="+",
        choices=[*TARGETS, "all"],
        default=["sm_90"],
        metavar="GPU",
        help="one or more of: %(choices)s (default: sm_90)",
    )
    parser.add_argument("--digest", action="store_true", help="print only a digest for each case and target")
    parser.add_argument(
        "--ir",
        action="store_true",
        help="digest Triton's IR, not the assembly: much faster, and equal IR gives equal assembly",
    )


def run_command(args: Namespace) -> int:
    check_kernels_available()
    # These import Triton, which the commands on result files must not require.
    from fusedloss.perf.harness.inspection import trace_case
    from fusedloss.perf.report import kernel_table

    selected_cases = selection.select_cases(args.cases, args.preset)
    targets = list(TARGETS) if "all" in args.target else args.target
    for target in targets:
        cases = selection.filter_supported_cases(selected_cases, TARGETS[target], allow_empty=len(targets) > 1)
        if not args.digest:
            print(kernel_table.format_heading(target), end="\n\n")
        for case in cases:
            trace = trace_case(case, target)
            if args.digest:
                print(kernel_table.format_digest_line(trace, from_ir=args.ir), flush=True)
            else:
                print(kernel_table.format_kernel_table(trace, from_ir=args.ir), end="\n\n", flush=True)
    return 0
