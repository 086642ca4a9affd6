"""Temporarily replaces a module's `forward`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def get_forward_attribute(module: nn.Module) -> str:
    """Return the name of the attribute that holds the computation of `module`.

    accelerate moves it to `_old_forward`, and installs a `forward` that moves inputs and weights between devices.
    """
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


@contextlib.contextmanager
def replace_forward(module: nn.Module, forward: Callable[..., Any], attribute: str | None = None) -> Iterator[None]:
    """Make calls of `module` run `forward` between its hooks. `attribute` defaults to `get_forward_attribute`."""
    instance_dict, attribute = vars(module), attribute or get_forward_attribute(module)
    previous_forward = instance_dict.get(attribute)
    instance_dict[attribute] = forward
    try:
        yield
    finally:
        instance_dict.pop(attribute, None)
        if previous_forward is not None:
            instance_dict[attribute] = previous_forward
