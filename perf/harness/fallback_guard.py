"""Prevents the eager fallback from being timed or checked as fusedloss."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from fusedloss.dispatch import NotFusedWarning, get_fallback_reason


def check_kernels_available() -> None:
    """Raise `ValueError` if every loss would use its eager fallback."""
    if reason := get_fallback_reason(torch.empty(0, dtype=torch.float32, device="cpu")):
        raise ValueError(f"the benchmark measures fusedloss's kernels, but {reason}")


@contextlib.contextmanager
def forbid_eager_fallback() -> Iterator[None]:
    """Within this context, a loss that would use its eager fallback raises `NotFusedWarning`."""
    check_kernels_available()
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotFusedWarning)
        yield
