"""Print the GPU time and launch count of each kernel in fusedloss's forward and backward pass.

Without a GPU, launches are counted and nothing is timed.
"""

from argparse import ArgumentParser, Namespace

from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.perf.commands.arguments import add_device_argument, add_selection_arguments, get_device
from fusedloss.perf.harness.environment import get_device_hardware
from fusedloss.perf.harness.fallback_guard import check_kernels_available
from fusedloss.perf.harness.profiling import UNTIMED_TARGET, profile_case
from fusedloss.perf.report import profile_table
from fusedloss.perf.select import selection


def add_arguments(parser: ArgumentParser) -> None:
    add_selection_arguments(parser)
    add_device_argument(parser)


def run_command(args: Namespace) -> int:
    check_kernels_available()
    device = get_device(args)
    is_gpu = device.type == "cuda"
    hardware = get_device_hardware(device) if is_gpu else TARGETS[UNTIMED_TARGET]
    cases = selection.filter_supported_cases(selection.select_cases(args.cases, args.preset), hardware)
    print(profile_table.format_heading(is_timed=is_gpu))
    for case in cases:
        print(f"\n{profile_table.format_profile_table(case.name, profile_case(case, device))}", flush=True)
    return 0
