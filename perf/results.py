"""The result file format: strict JSON with the structure of `Run`.

Every release must read the files of all earlier releases. So a key is never removed or redefined, and readers ignore
unknown keys and statuses. `VERSION` is incremented only when that is not enough, and `read` then converts older files.
Files hold measurements, with the unit in the key, and no derived values.
"""

import itertools
import json
import os
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from fusedloss.perf import schema

FORMAT = "fusedloss-perf"
VERSION = 1
METHOD = 2  # incremented when times stop being comparable: method 1 left inputs in the L2 cache

Status = Literal["ok", "inaccurate", "out_of_memory", "missing", "failed"]


class ErrorMetric(TypedDict):
    value: float | None  # None encodes NaN or infinity
    limit: float


class Row(TypedDict):
    contender: str
    status: Status  # only fusedloss's rows can be "inaccurate": the error limits do not apply to peers
    exception: str | None  # the class name only, because messages can contain paths
    times_ms: list[schema.Positive]  # the time per step in each round; empty if nothing was timed
    calls_per_round: int | None
    extra_bytes: int | None  # peak memory beyond inputs and gradients
    errors: dict[str, ErrorMetric]  # relative L2 errors, keyed by "loss" and by input name, and case-specific checks
    compiles: NotRequired[int]  # the number of kernels and graphs compiled during the timed rounds
    variant: NotRequired[str]  # the implementation or configuration that ran, if the contender has several


class CaseResult(TypedDict):
    name: str
    loss: str
    shape: list[int]
    dtype: str
    options: dict[str, Any]
    status: Status  # of building the inputs and the reference result; `rows` is empty unless it is "ok"
    exception: str | None
    floor: str | None  # describes the lower bound, which is the row named "floor"
    note: str | None
    rows: list[Row]


class Gpu(TypedDict):
    name: str
    capability: str
    memory_bytes: int
    runtime: str


class Environment(TypedDict):
    gpu: Gpu | None  # None if the kernels ran in the interpreter
    versions: dict[str, str]
    commit: str | None  # ends in "-dirty" if tracked files had changed
    float32_matmul_precision: str


class Run(TypedDict):
    format: str
    version: int
    method: NotRequired[int]
    started: str  # ISO 8601, UTC
    finished: str | None  # None if the run is incomplete
    environment: Environment
    rounds: int
    cases: list[CaseResult]


def get_method(run: Run) -> int:
    return run.get("method", 1)


def write(run: Run, path: Path) -> None:
    write_json(run, path)


def write_json(value: object, path: Path) -> None:
    """Write `value` to `path` atomically, so that an interrupt leaves the previous complete file."""
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    temporary_path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    temporary_path.replace(path)


def rename_to_backup(path: Path) -> Path:
    """Rename `run.json` to the first unused name of `run.1.json`, `run.2.json`, ..., and return the new path."""
    candidates = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def read(path: Path) -> Run:
    """Return the run in the result file `path`. Raise `ValueError` if the file is invalid or its version is too new."""
    try:
        run: Run = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a {FORMAT} result file: {error}") from error
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise ValueError(f"{path} is not a {FORMAT} result file")
    if isinstance(version := run.get("version"), int) and version > VERSION:
        raise ValueError(f"{path} has format version {version}, but this release reads up to {VERSION}")
    try:
        schema.check_value(run, Run, "")
    except ValueError as error:
        raise ValueError(f"{path} is invalid: {error}") from error
    return run
