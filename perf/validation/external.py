"""The stages that run another program. Each appends that program's output to `<stage>.log`."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fusedloss.perf.cases import list_case_names
from fusedloss.perf.harness.environment import get_device_hardware
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.validation.state import StageContext, StageResult, get_result_path, make_result
from fusedloss.perf.workers import caches

PROGRESS_INTERVAL_SECONDS = 15
KERNEL_TEST_FILE = "tests/runtime/test_every_kernel.py"
TAIL_SCRIPT = "examples/tail_training.py"
# Sizes that are not multiples of a tile, on the paths that the preset small-calls does not reach.
RAGGED_CASES = (
    "linear_cross_entropy/1000x520x5025/bfloat16/ignored=0.3",
    "batch_hard_triplet_loss/3100x260/float32",
    "batch_hard_triplet_loss/50x100/float32/references=9001",
    "supcon_loss/1100x100/float32",
    "sigmoid_contrastive_loss/2100x100/bfloat16",
    "info_nce_loss/2100x100/bfloat16/symmetric",
)


def run_tests(context: StageContext, stage_name: str, *, arguments: Sequence[str]) -> StageResult:
    """Run the tests that pytest's `arguments` select, except those that any stage of the report has recorded."""
    if reason := _find_missing(context, KERNEL_TEST_FILE, "pytest", "xdist", "hypothesis"):
        return make_result("not run", reason)
    completed_path = context.directory / "completed-tests.txt"
    completed_ids = [node_id for path in context.directory.glob("*.outcomes") for node_id in _read_outcomes(path)]
    completed_path.write_text("\n".join(completed_ids), encoding="utf-8")
    outcome_path = _get_outcome_path(context, stage_name)
    outcome_path.touch()
    command = [
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"),
        *("-p", "no:cacheprovider", "-p", "fusedloss.perf.validation.pytest_plugin"),
        *("-n", str(context.job_count), "--dist=load", "--maxschedchunk=4", "--max-worker-restart=50"),
        *(f"--outcome-file={outcome_path}", f"--completed-file={completed_path}", *arguments),
    ]
    exit_status = _run_program(
        context, stage_name, command, get_progress=lambda: summarize_tests(context, stage_name)["detail"]
    )
    result = summarize_tests(context, stage_name)
    if exit_status not in (0, 1, 5):  # 1 means failures or collection errors, and 5 that no test was left
        result["status"] = "stopped"
        result["detail"] += f"; pytest ended early with status {exit_status}, see {stage_name}.log"
    return result


def summarize_tests(context: StageContext, stage_name: str) -> StageResult:
    """Return the result of the tests that `stage_name` has recorded so far."""
    outcomes = _read_outcomes(_get_outcome_path(context, stage_name))
    counts = Counter(outcomes.values())
    return make_result(
        "failed" if counts["failed"] else "passed" if counts["passed"] else "not run",
        f"tests: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped",
        [node_id for node_id, outcome in outcomes.items() if outcome == "failed"],
    )


def run_tail_training(context: StageContext, stage_name: str) -> StageResult:
    if not (context.device.type == "cuda" and get_device_hardware(context.device).has_float8):
        return make_result("not run", "needs a GPU with float8 tensor cores")
    if reason := _find_missing(context, TAIL_SCRIPT, "matplotlib", "tokenizers", "tqdm", "transformers"):
        return make_result("not run", reason)
    command = [sys.executable, TAIL_SCRIPT, "--plot", str(context.directory / f"{stage_name}.png")]
    exit_status = _run_program(context, stage_name, command)
    if "tail='8bit' is ignored" in (context.directory / f"{stage_name}.log").read_text("utf-8", "replace"):
        return make_result("not run", "this GPU runs the exact head for tail='8bit'")
    return _make_program_result(stage_name, exit_status)


def run_sanitizer(context: StageContext, stage_name: str) -> StageResult:
    if context.device.type != "cuda":
        return make_result("not run", "needs a GPU")
    if not shutil.which("compute-sanitizer"):
        return make_result("not run", "compute-sanitizer is not on PATH")
    command = [
        *("compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"),
        *(sys.executable, "-m", "fusedloss.perf", *list_case_names("small_calls"), *RAGGED_CASES),
        *("--rounds", "0", "--contenders", "fusedloss", "--no-check"),
        *("--output", str(get_result_path(context.directory, stage_name))),
    ]
    # The caching allocator would hide an access beyond a tensor inside one of its larger blocks.
    exit_status = _run_program(context, stage_name, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    return _make_program_result(stage_name, exit_status)


def _make_program_result(stage_name: str, exit_status: int) -> StageResult:
    return make_result("failed" if exit_status else "passed", f"exit status {exit_status}, see {stage_name}.log")


def _find_missing(context: StageContext, checkout_file: str, *module_names: str) -> str | None:
    """Return a message if `checkout_file` or one of `module_names` is missing."""
    if not (context.checkout / checkout_file).is_file():
        return f"{checkout_file} is missing; run from the root of a checkout"
    missing_names = [name for name in module_names if not importlib.util.find_spec(name)]
    return f"not installed: {', '.join(missing_names)}" if missing_names else None


def _get_outcome_path(context: StageContext, stage_name: str) -> Path:
    return context.directory / f"{stage_name}.outcomes"


def _read_outcomes(path: Path) -> dict[str, str]:
    """Map each node ID in `path` to its last outcome: a failure in teardown follows the outcome of the call."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {node_id: outcome for outcome, _, node_id in (line.partition(" ") for line in lines)}


def _run_program(
    context: StageContext,
    stage_name: str,
    command: Sequence[str],
    variables: Mapping[str, str] = {},
    get_progress: Callable[[], str] = lambda: "running",
) -> int:
    """Run `command` in the checkout with the environment `variables`, and return its exit status.

    Its process group is killed on return or interrupt, so that no process keeps GPU memory.
    """
    environment = {
        **os.environ,
        **caches.make_environment(context.directory),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(context.checkout), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "TRITON_STORE_BINARY_ONLY": "0",  # the tests read the assembly
        **variables,
    }
    start_time = time.monotonic()
    with (
        (context.directory / f"{stage_name}.log").open("ab") as log_file,
        subprocess.Popen(
            command,
            cwd=context.checkout,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            process_group=0,
        ) as process,
    ):
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(PROGRESS_INTERVAL_SECONDS)
                log_progress(f"  [{stage_name}, {time.monotonic() - start_time:.0f} s] {get_progress()}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
