"""Builds a case at its real shape without allocating or computing its tensors."""

import contextlib
import errno
from collections.abc import Iterator

import torch

from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from fusedloss.perf.harness.case import BenchmarkProblem, Case
from fusedloss.perf.harness.variations import build_problem

_NO_SPACE_ERRNOS = errno.EFBIG, errno.ENOMEM, errno.ENOSPC


@contextlib.contextmanager
def enter_shape_only_mode(case: Case) -> Iterator[ShapeOnlyMode]:
    """Enter `ShapeOnlyMode`, which still reserves address space. Raise `MemoryError` if `case` needs too much."""
    try:
        with ShapeOnlyMode() as mode:
            yield mode
    except (OSError, OverflowError, RuntimeError, TypeError) as error:
        is_out_of_space = isinstance(error, OSError) and error.errno in _NO_SPACE_ERRNOS
        if is_out_of_space or isinstance(error, OverflowError) or "overflow" in str(error).lower():
            raise MemoryError(f"{case.name} is too large for this machine to address") from error
        raise


def build_shape_only_problem(case: Case) -> BenchmarkProblem:
    with enter_shape_only_mode(case):
        return build_problem(case, torch.device("cpu"))
