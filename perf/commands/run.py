"""Check and time fusedloss against a lower bound (`floor`), eager PyTorch, torch.compile and the installed peers.

Without a GPU, small cases are checked in Triton's interpreter and nothing is timed.
The exit status is 1 if fusedloss fails or exceeds its error limits.
"""

import pickle
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from fusedloss.perf import results
from fusedloss.perf.commands.arguments import (
    add_measurement_arguments,
    add_selection_arguments,
    check_measurement_arguments,
    get_device,
)
from fusedloss.perf.harness import measure, run_file
from fusedloss.perf.harness.case import FLOOR, FUSEDLOSS, OPT_IN_CONTENDERS, Case, Contender, is_fusedloss
from fusedloss.perf.harness.environment import get_device_hardware
from fusedloss.perf.harness.fallback_guard import check_kernels_available
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.harness.runner import RunSettings, has_passed, run_case
from fusedloss.perf.report import gaps, table
from fusedloss.perf.results import Run
from fusedloss.perf.select import selection
from fusedloss.perf.workers.compilation import compile_cases
from fusedloss.perf.workers.isolation import run_case_in_worker
from fusedloss.perf.workers.process import LOG_NAME, Worker

INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, as in a shell


def add_arguments(parser: ArgumentParser) -> None:
    add_selection_arguments(parser)
    parser.add_argument("--list", action="store_true", help="print the names of the selected cases, and run nothing")
    parser.add_argument(
        "--contenders",
        nargs="+",
        metavar="GLOB",
        help=f"default: all but {', '.join(OPT_IN_CONTENDERS)} on a GPU; fusedloss and eager on the CPU",
    )
    add_measurement_arguments(parser)
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="compile in N processes, then measure in one, which is restarted after a crash (default: use no workers)",
    )
    parser.add_argument(
        "--no-check", dest="check", action="store_false", help="skip the float64 reference, which needs much memory"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="the file to write (default: fusedloss-perf-<timestamp>.json)"
    )
    parser.add_argument("--resume", action="store_true", help="keep the cases in the --output file, and run the others")


def run_command(args: Namespace) -> int:
    cases = select_cases_for_device(args)
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    check_kernels_available()
    _check_arguments(args)
    is_gpu = args.device == "cuda"
    settings = RunSettings(
        device=get_device(args),
        rounds=args.rounds if is_gpu else 0,
        contenders=args.contenders or (() if is_gpu else (FUSEDLOSS, "eager")),
        should_check=args.check,
        added_contenders={name: Contender(loss, overwrites_inputs=True) for name, loss in args.add.items()},
    )
    cases = selection.filter_supported_cases(cases, get_device_hardware(settings.device))
    selection.check_contenders(cases, args.contenders or (), settings.added_contenders)
    path = args.output or run_file.make_default_path()
    run = run_file.open_run(path, settings, args.commit, resume=args.resume)
    return run_benchmark(cases, settings, run, path, args.jobs, args.memory_gib)


def run_benchmark(
    cases: Sequence[Case],
    settings: RunSettings,
    run: Run,
    path: Path,
    job_count: int | None = None,
    budget_gib: float | None = None,
) -> int:
    """Run the `cases` that are not yet in `run`, print their tables and a summary, and return the exit status.

    With `job_count`, they are compiled in parallel within `budget_gib` of GPU memory, and measured in a worker.
    """
    print(table.format_heading(run), flush=True)
    completed_names = {result["name"] for result in run["cases"]}
    cases = [case for case in cases if case.name not in completed_names]
    try:
        if job_count:
            log_progress(f"The workers' messages and tracebacks go to {path.with_name(LOG_NAME)}.")
            compile_cases(cases, settings, path.parent, job_count, budget_gib, run_id=run["started"])
            with Worker(path.parent) as worker:
                exit_status = _run_cases(cases, settings, run, path, worker)
        else:
            exit_status = _run_cases(cases, settings, run, path)
    except KeyboardInterrupt:
        exit_status = INTERRUPTED_EXIT_STATUS
    run["finished"] = None if exit_status else run_file.format_current_time()
    results.write(run, path)

    print(f"\nWrote {path}." + ("" if settings.rounds else " Nothing was timed."))
    if exit_status:
        print(f"The run is incomplete. To resume it, add: --output {path} --resume")
    failed_names = [result["name"] for result in run["cases"] if not has_passed(result)]
    for name in failed_names:
        print(f"FAILED: {name}")
    if gap_report := gaps.format_gaps(run["cases"]):
        print(f"\n{gap_report}")
    return exit_status or int(bool(failed_names))


def _run_cases(cases: Sequence[Case], settings: RunSettings, run: Run, path: Path, worker: Worker | None = None) -> int:
    """Append each case's result to `run` and rewrite `path`. Return 1 after a fatal GPU error, else 0."""
    start_time = time.monotonic()
    for number, case in enumerate(cases, 1):
        log_progress(f"[{number}/{len(cases)}, {time.monotonic() - start_time:.0f} s] {case.name}")
        run["cases"].append(run_case_in_worker(worker, case, settings) if worker else run_case(case, settings))
        results.write(run, path)
        print(f"\n{table.format_case_table(run['cases'][-1])}", flush=True)
        if not worker and measure.has_fatal_gpu_error():
            log_progress("That failure left the GPU unusable for this process. With --jobs, a run survives it.")
            return 1
    return 0


def select_cases_for_device(args: Namespace) -> list[Case]:
    """Return the cases that `args` selects, without those too large for the interpreter if `args.device` is the CPU."""
    is_cpu = args.device == "cpu"
    selected_cases = selection.select_cases(args.cases, args.preset, use_cpu_cases=is_cpu)
    cases = [case for case in selected_cases if not is_cpu or selection.is_small_case(case)]
    if skipped_count := len(selected_cases) - len(cases):
        message = f"{skipped_count} of the {len(selected_cases)} selected cases are too large for the CPU"
        if not cases:
            raise ValueError(f"{message}; `--device cuda --list` names them, and `inspect` compiles them")
        log_progress(f"{message}, and are skipped.")
    return cases


def _check_arguments(args: Namespace) -> None:
    check_measurement_arguments(args)
    if args.resume and not args.output:
        raise ValueError("--resume needs --output, the file to continue")
    for name, loss in args.add.items():
        if name == FLOOR or is_fusedloss(name) or not callable(loss):
            raise ValueError(f"add[{name!r}] must be callable, and not named {FLOOR}, {FUSEDLOSS} or {FUSEDLOSS}-*")
        if args.jobs:
            try:
                pickle.dumps(loss)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ValueError(f"with --jobs, add[{name!r}] must be picklable: {error}") from error
