"""Runs one case: warms up and checks each contender, then times all of them in shuffled rounds."""

import contextlib
import functools
import gc
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fusedloss.perf.harness import accuracy, measure, tuning, variations
from fusedloss.perf.harness.case import (
    FLOOR,
    FUSEDLOSS,
    OPT_IN_CONTENDERS,
    AccuracyCheck,
    BenchmarkProblem,
    Case,
    Contender,
    get_base_name,
    is_fusedloss,
)
from fusedloss.perf.harness.fallback_guard import forbid_eager_fallback
from fusedloss.perf.harness.forward_backward import ForwardBackward
from fusedloss.perf.harness.globs import matches_any
from fusedloss.perf.harness.input_pool import InputPool
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.harness.timer import WARM_UP_STEPS, Timer
from fusedloss.perf.results import CaseResult, Row


class RunSettings(NamedTuple):
    device: torch.device
    rounds: int  # with 0, each contender runs once and nothing is measured
    contenders: Sequence[str] = ()  # globs; if empty, `Case.contenders` applies
    should_check: bool = True
    added_contenders: Mapping[str, Contender] = {}  # from `main(add=)`; they always run
    crashes: Mapping[str, str] = {}  # by contender, the exception of an earlier attempt; such a row is not run again


def make_case_result(case: Case) -> CaseResult:
    return CaseResult(
        name=case.name,
        loss=case.loss,
        shape=list(case.shape),
        dtype=case.dtype_name,
        options=dict(case.options),
        status="ok",
        exception=None,
        floor=None,
        note=None,
        rows=[],
    )


def run_case(case: Case, settings: RunSettings, announce: Callable[[str], None] = lambda name: None) -> CaseResult:
    """Check and time `case`. Exceptions are recorded in the result instead of being raised.

    `announce` receives a contender's name before each of its turns, so that a crash can be attributed to it.
    """
    result = make_case_result(case)
    with forbid_eager_fallback(), _record_failure(result, is_peer=False):
        _measure_case(case, settings, result, announce)
    release_resources(settings.device)
    return result


def compile_case(case: Case, settings: RunSettings, announce: Callable[[str], None]) -> None:
    """Run every configuration of the contenders of `case` that compile, without checking or timing them."""
    with forbid_eager_fallback():
        _warm_up_contenders(case, settings, announce)
    release_resources(settings.device)


def _warm_up_contenders(case: Case, settings: RunSettings, announce: Callable[[str], None]) -> None:
    problem = variations.build_problem(case, settings.device)
    for name, contender in _select_contenders(case, problem, settings).items():
        if get_base_name(name) == "eager" or measure.has_fatal_gpu_error():
            continue
        for candidate in tuning.list_candidates(contender):
            announce(name)
            with contextlib.suppress(Exception):  # `run_case` records it
                steps = ForwardBackward(candidate, problem).prepare_step_per_batch_size()
                for step in steps * (WARM_UP_STEPS if is_fusedloss(name) else 1):
                    step()


def release_resources(device: torch.device) -> None:
    """Free the compiled graphs and cached GPU memory of a finished case."""
    # Without a reset, later cases would count as recompilations, and run uncompiled past Dynamo's limit.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    if device.type == "cuda" and not measure.has_fatal_gpu_error():
        gc.collect()
        torch.cuda.empty_cache()


def has_passed(result: CaseResult) -> bool:
    """Return False if the case or a fusedloss row failed or is inaccurate. Running out of memory is not a failure."""
    statuses = [result["status"], *(row["status"] for row in result["rows"] if is_fusedloss(row["contender"]))]
    return all(status in ("ok", "out_of_memory") for status in statuses)


def was_checked(result: CaseResult) -> bool:
    """Return True if fusedloss was compared with the reference, and is within its error limits."""
    return has_passed(result) and any(row["contender"] == FUSEDLOSS and row["errors"] for row in result["rows"])


def _measure_case(case: Case, settings: RunSettings, result: CaseResult, announce: Callable[[str], None]) -> None:
    problem = variations.build_problem(case, settings.device)
    result["floor"], result["note"] = problem.lower_bound.description, problem.note
    timers = _check_and_warm_up(case, problem, settings, result["rows"], announce)
    for _ in range(settings.rounds):
        for timer in random.sample(timers, len(timers)):
            if not timer.is_done and not measure.has_fatal_gpu_error():
                announce(timer.row["contender"])
                with _record_failure(timer.row, _is_peer(timer.row["contender"], settings)):
                    timer.run_round(settings.device)


def _check_and_warm_up(
    case: Case, problem: BenchmarkProblem, settings: RunSettings, rows: list[Row], announce: Callable[[str], None]
) -> list[Timer]:
    """Append a row for each contender to `rows`, complete except for its times, and return the rows' timers."""
    check = _make_accuracy_check(problem, case.dtype) if settings.should_check else None
    timers = []
    if settings.rounds and (row := _start_row(rows, FLOOR, settings, announce)):
        with _record_failure(row, is_peer=True):
            pool = InputPool(problem, overwrites_inputs=False)
            timers.append(Timer(row, pool, lambda inputs: problem.lower_bound.prepare(*inputs.values())))
    for name, contender in _select_contenders(case, problem, settings).items():
        if measure.has_fatal_gpu_error():
            break
        if not (row := _start_row(rows, name, settings, announce)):
            continue
        with _record_failure(row, _is_peer(name, settings)):
            contender = tuning.choose_config(contender, problem, is_timed=settings.rounds > 0)
            forward_backward = ForwardBackward(contender, problem)
            if settings.rounds:
                timers.append(Timer(row, forward_backward.pool, forward_backward.prepare_step))
                row["extra_bytes"] = forward_backward.measure_extra_bytes()
            if check is None:
                forward_backward.compute_result()
            else:
                row["errors"] = (contender.check or check)(forward_backward.compute_result())
            if contender.get_variant:
                row["variant"] = contender.get_variant()
            if is_fusedloss(name) and not accuracy.are_within_limits(row["errors"]):
                row["status"] = "inaccurate"
    return timers


def _make_accuracy_check(problem: BenchmarkProblem, dtype: torch.dtype) -> AccuracyCheck:
    expected = problem.compute_expected()
    return problem.check or functools.partial(
        accuracy.compute_errors, expected=expected, dtype=dtype, error_limits=problem.error_limits
    )


def _select_contenders(case: Case, problem: BenchmarkProblem, settings: RunSettings) -> dict[str, Contender]:
    globs = settings.contenders or case.contenders
    names = [
        name for name in problem.contenders if (matches_any(name, globs) if globs else name not in OPT_IN_CONTENDERS)
    ]
    return {name: problem.contenders[name] for name in names} | dict(settings.added_contenders)


def _is_peer(name: str, settings: RunSettings) -> bool:
    return not (is_fusedloss(name) or name in settings.added_contenders)


def _start_row(rows: list[Row], name: str, settings: RunSettings, announce: Callable[[str], None]) -> Row | None:
    """Append a row for the contender `name` to `rows`. Return it, or None if it is in `settings.crashes`."""
    log_progress(f"  {name}")
    row = Row(
        contender=name, status="ok", exception=None, times_ms=[], calls_per_round=None, extra_bytes=None, errors={}
    )
    rows.append(row)
    if name in settings.crashes:
        row["status"], row["exception"] = "failed", settings.crashes[name]
        return None
    announce(name)
    return row


@contextlib.contextmanager
def _record_failure(record: Row | CaseResult, is_peer: bool) -> Iterator[None]:
    """Catch any exception, log it, and set the status of `record`. Only a peer's library may be "missing"."""
    try:
        yield
    except Exception as error:
        record["exception"] = type(error).__name__
        if _is_out_of_memory(error):
            record["status"] = "out_of_memory"
        elif isinstance(error, ImportError) and is_peer:
            record["status"] = "missing"
        else:
            record["status"] = "failed"
        summary = f"    {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        log_progress(traceback.format_exc() if not is_peer and record["status"] == "failed" else summary)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Return True if `error` or its context is an allocation failure.

    torch.compile wraps the exceptions that are raised while it autotunes. The CPU allocator has no exception class.
    """
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return True
    return _is_out_of_memory(error.__context__)
