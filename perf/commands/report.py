"""Validate and benchmark this GPU into one directory, and print one page of failures and gaps.

Run it from the root of a checkout; it needs no network. The same command resumes a stopped report.
The exit status is 1 if anything failed, otherwise 3 if a selected stage was stopped or not run.
"""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusedloss.perf.commands import run
from fusedloss.perf.commands.arguments import add_measurement_arguments, check_measurement_arguments, get_device
from fusedloss.perf.harness import run_file
from fusedloss.perf.harness.fallback_guard import check_kernels_available
from fusedloss.perf.validation import state
from fusedloss.perf.validation.interrupts import interrupt_after
from fusedloss.perf.validation.stages import STAGES, get_stage_result, run_stages
from fusedloss.perf.validation.summary import format_summary

SUMMARY_FILE_NAME = "summary.txt"
INCOMPLETE_EXIT_STATUS = 3
MAX_DEFAULT_JOB_COUNT = 16
MAX_MINUTES = 10**6


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="a new directory, or a report to resume")
    parser.add_argument("--minutes", type=float, help="stop after this time (default: no limit)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, MAX_DEFAULT_JOB_COUNT),
        metavar="N",
        help="the number of processes that compile or run tests (default: %(default)s)",
    )
    parser.add_argument(
        "--stages", nargs="+", choices=STAGES, default=list(STAGES), metavar="NAME", help="only these of: %(choices)s"
    )
    parser.add_argument("--cases", nargs="+", default=[], metavar="CASE", help="replace the standard cases")
    add_measurement_arguments(parser)


def run_command(args: Namespace) -> int:
    check_kernels_available()
    check_measurement_arguments(args)
    if args.minutes is not None and not 0 < args.minutes <= MAX_MINUTES:
        raise ValueError(f"--minutes must be positive and at most {MAX_MINUTES}, not {args.minutes}")
    device, directory = get_device(args), args.directory.resolve()
    run.select_cases_for_device(_parse_run_arguments(args, args.cases))  # raises if `--cases` is invalid
    conditions = run_file.make_run(device, args.rounds if device.type == "cuda" else 0, args.commit)
    report = state.open_report(directory, conditions, args.cases)
    context = state.StageContext(
        checkout=Path.cwd(),
        directory=directory,
        device=device,
        job_count=args.jobs,
        cases=args.cases,
        run_benchmark=lambda argv: run.run_command(_parse_run_arguments(args, argv)),
    )
    with contextlib.suppress(KeyboardInterrupt), interrupt_after(args.minutes and 60 * args.minutes):
        run_stages(report, context, args.stages)

    case_results = [result for stage_run in state.read_runs(directory).values() for result in stage_run["cases"]]
    summary = format_summary(report, case_results)
    (directory / SUMMARY_FILE_NAME).write_text(f"{summary}\n", encoding="utf-8")
    print(f"{summary}\n\nWrote {args.directory / SUMMARY_FILE_NAME}.")
    is_complete = all(get_stage_result(report, name)["status"] in ("passed", "failed") for name in args.stages)
    if not is_complete:
        print("The report is incomplete. The same command resumes it.")
    if any(result["status"] == "failed" or result["failures"] for result in report["stages"].values()):
        return 1
    return 0 if is_complete else INCOMPLETE_EXIT_STATUS


def _parse_run_arguments(args: Namespace, argv: list[str]) -> Namespace:
    """Return the default command's arguments for `argv`, with the measurement options of `args`."""
    parser = ArgumentParser()
    run.add_arguments(parser)
    shared_names = "device", "rounds", "jobs", "memory_gib", "commit"
    parser.set_defaults(add={}, **{name: getattr(args, name) for name in shared_names})
    return parser.parse_args(argv)
