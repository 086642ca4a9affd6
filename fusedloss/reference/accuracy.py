"""The error measure and the tolerance for comparing the kernels with the reference implementations."""

import math

import torch
from torch import Tensor

_ROUNDING_NOISE = 1e-12  # a float64 norm up to this is treated as zero plus rounding error
_ZERO_TOLERANCE = 1e-6


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error of `actual`, or infinity if that is NaN.

    If `expected` is zero, return 0 if every element of `actual` is within 1e-6 of zero, and infinity otherwise.
    """
    actual, expected = actual.detach().double(), expected.detach().double()
    expected_norm = expected.norm().item()
    if expected_norm <= _ROUNDING_NOISE:
        return 0.0 if (actual.abs() <= _ZERO_TOLERANCE).all() else math.inf
    error = (actual - expected).norm().item() / expected_norm
    return math.inf if math.isnan(error) else error


def error_limit(dtype: torch.dtype) -> float:
    """Return the largest `relative_error` allowed for a loss or gradient computed from `dtype` inputs."""
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
