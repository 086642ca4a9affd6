"""The arguments that several commands share: case selection, measurement and result files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from fusedloss.perf import results
from fusedloss.perf.harness.environment import get_gpu_name
from fusedloss.perf.harness.globs import matches_any
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.results import CaseResult, Run
from fusedloss.perf.select.presets import PRESETS


def add_selection_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="a loss, a glob such as 'cross_entropy/*', or any name such as mse_loss/100x77/float16 (default: all)",
    )
    parser.add_argument(
        "--preset",
        action="append",
        default=[],
        choices=PRESETS,
        metavar="NAME",
        help="use these cases instead of the standard ones; may be repeated. One of: %(choices)s",
    )


def add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")


def get_device(args: Namespace) -> torch.device:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, but torch.cuda.is_available() is False")
    return torch.device(args.device)


def add_measurement_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that a run and a report share."""
    add_device_argument(parser)
    parser.add_argument(
        "--rounds", type=int, default=7, help="timed rounds; 0 only runs and checks once (default: %(default)s)"
    )
    parser.add_argument(
        "--memory-gib",
        type=float,
        metavar="GIB",
        help="the GPU memory budget of the compiling processes of --jobs (default: most of the GPU's memory)",
    )
    parser.add_argument("--commit", help="the commit to record, for a copy of the source that has no git history")


def check_measurement_arguments(args: Namespace) -> None:
    if args.rounds < 0:
        raise ValueError(f"--rounds must be 0 or more, not {args.rounds}")
    if args.jobs is not None and args.jobs < 1:
        raise ValueError(f"--jobs must be 1 or more, not {args.jobs}")
    if args.memory_gib is not None and not (args.jobs and args.memory_gib > 0):
        raise ValueError(f"--memory-gib is {args.memory_gib}, but must be positive, and needs --jobs")


def add_result_file_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="result files from one GPU model")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help="only these cases, in this order")


def load_result_files(args: Namespace) -> tuple[list[Run], list[CaseResult]]:
    """Return the runs in `args.files`, and their case results that match `args.cases`, in the order of the globs."""
    runs = [results.read(path) for path in args.files]
    if len(gpu_names := set(map(get_gpu_name, runs))) > 1:
        raise ValueError(f"the files come from different GPUs ({', '.join(sorted(gpu_names))}); use `compare` for them")
    if len(set(map(results.get_method, runs))) > 1:
        log_progress("The files were measured by different methods, so their times may not be comparable.")
    results_by_name = {result["name"]: result for run in runs for result in run["cases"]}
    if duplicate_count := sum(len(run["cases"]) for run in runs) - len(results_by_name):
        log_progress(f"Cases that are in several files come from the last file ({duplicate_count}).")
    selected: dict[str, CaseResult] = {}
    for glob in args.cases:
        matched = {name: result for name, result in results_by_name.items() if matches_any(name, [glob])}
        if not matched:
            raise ValueError(f"no case in the files matches {glob!r}")
        selected |= matched
    return runs, list(selected.values())
