"""Selects the cases of a command line, and checks their options and contenders before a run."""

import contextlib
import math
from collections.abc import Iterable, Sequence

import torch

from fusedloss.kernels.runtime.hardware import Hardware, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.perf.cases import BUILDERS, list_case_names
from fusedloss.perf.harness import variations
from fusedloss.perf.harness.case import FUSEDLOSS, Case
from fusedloss.perf.harness.globs import check_contender_globs, matches_any
from fusedloss.perf.harness.progress import log_progress
from fusedloss.perf.harness.shape_only import build_shape_only_problem, enter_shape_only_mode
from fusedloss.perf.select import parsing
from fusedloss.perf.select.presets import PRESETS

STANDARD_CASES = parsing.parse_case_names(list_case_names("standard"))
CPU_CASES = parsing.parse_case_names(list_case_names("cpu"))
MAX_CPU_ROW_COUNT, MAX_CPU_ELEMENT_COUNT = 256, 2**18


def select_cases(globs: Sequence[str], presets: Sequence[str], *, use_cpu_cases: bool = False) -> list[Case]:
    """Return the cases that `globs` select, without duplicates; all candidates if `globs` is empty.

    The candidates are the cases of `presets` or, without presets, `CPU_CASES` if `use_cpu_cases` and otherwise
    `STANDARD_CASES`. A complete case name selects that case even if it is not a candidate.
    """
    candidates = [case for preset in presets for case in PRESETS[preset].make_cases()]
    candidates = candidates or (CPU_CASES if use_cpu_cases else STANDARD_CASES)
    selected = [case for case in candidates if not globs or matches_any(case.name, globs)]
    for glob in globs:
        if any(matches_any(case.name, [glob]) for case in candidates):
            continue
        if glob in BUILDERS or set(glob) & set("*?["):
            qualifier = "small " if use_cpu_cases and not presets else ""
            raise ValueError(f"no {qualifier}case matches {glob!r}; --list shows their names")
        try:
            for case in parsing.parse_case_name(glob):
                build_shape_only_problem(case)  # raises if the options are invalid for the shape
                selected.append(case)
        except ValueError as error:
            raise ValueError(f"no case matches {glob!r}, and it is not a valid case name: {error}") from error
    return list({case.name: case for case in selected}.values())


def filter_supported_cases(cases: Sequence[Case], hardware: Hardware, *, allow_empty: bool = False) -> list[Case]:
    """Return the `cases` that `hardware` supports.

    Raise `ValueError` if fusedloss rejects the options of a case or, unless `allow_empty`, if no case is supported.
    """
    supported = [case for case in cases if hardware.has_float8 or case.options.get("tail") != "8bit"]
    if not (supported or allow_empty):
        raise ValueError("tail=8bit needs float8 tensor cores (sm_89 or later, or gfx950), which this GPU lacks")
    if len(supported) < len(cases):
        log_progress("This GPU has no float8 tensor cores for tail=8bit, so those cases are skipped.")
    for case in supported:
        if case.options and case.build in BUILDERS.values() and case not in STANDARD_CASES + CPU_CASES:
            _check_options(case, hardware)
    return supported


def _check_options(case: Case, hardware: Hardware) -> None:
    """Run fusedloss's forward on `case` without data or kernels, so that its argument checks see the options."""
    # An `ImportError` is reported later, in the case's result.
    with (
        contextlib.suppress(ImportError),
        enter_shape_only_mode(case),
        override_hardware(hardware),
        intercept_launches(lambda *_: None),
    ):
        problem = variations.build_problem(case, torch.device("cpu"))
        try:
            problem.contenders[FUSEDLOSS].loss(*problem.inputs.values())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{case.name} is invalid: {error}") from error


def check_contenders(cases: Sequence[Case], globs: Sequence[str], added_names: Iterable[str]) -> None:
    """Raise `ValueError` if one of `globs` matches neither a contender of `cases` nor one of `added_names`."""
    known_names = list(added_names)
    for case in cases:
        if all(any(matches_any(name, [glob]) for name in known_names) for glob in globs):
            break
        known_names += build_shape_only_problem(case).contenders
    check_contender_globs(globs, known_names, "these cases")


def is_small_case(case: Case) -> bool:
    """Return True if the interpreter can run `case` in seconds."""
    row_count = case.shape[0] + case.options.get("references", 0)
    element_count = max(row_count, case.options.get("classes", 0)) * math.prod(case.shape[1:])
    return row_count <= MAX_CPU_ROW_COUNT and element_count <= MAX_CPU_ELEMENT_COUNT
