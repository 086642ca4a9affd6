"""Checks boolean options, for the losses, their reference implementations and their modules."""

from typing import Any

import numpy as np
from torch.compiler import is_compiling


def is_integral(value: Any) -> bool:
    """Return whether `value` is a Python or NumPy boolean or integer. torch.compile traces NumPy's as arrays."""
    return isinstance(value, (int, np.integer, np.bool_)) or (isinstance(value, np.ndarray) and is_compiling())


def check_flag(name: str, value: Any) -> bool:
    """Return the option `name` as a `bool`. Raise unless `value` is a Python or NumPy boolean, 0 or 1."""
    if value is False or value is True:
        return value
    if not is_integral(value):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    if value != 0 and value != 1:
        raise ValueError(f"{name} is {value}, but must be True or False")
    return bool(value)
