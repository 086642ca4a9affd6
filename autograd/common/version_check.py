"""Reports which argument was modified in place between forward and backward, such as a memory bank updated too early.

Autograd detects the change itself, but its error gives only a shape and two version numbers.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedloss.kernels.runtime.compat import get_version, is_traced


def record_versions(ctx: Any, **saved: Tensor | None) -> None:
    """Record the versions of the `saved` inputs in forward, by their public names, without keeping them alive."""
    ctx.versions = [
        (name, weakref.ref(tensor), get_version(tensor))
        for name, tensor in saved.items()
        if tensor is not None and not is_traced(tensor) and not tensor.is_inference()
    ]


def annotate_inplace_error(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `backward` so that autograd's in-place error names the modified inputs.

    Apply it above `forbid_double_backward`, which reads the saved tensors and so raises that error.
    """

    @functools.wraps(backward)
    def run_backward(ctx: Any, *grad_output: Tensor) -> Any:
        try:
            return backward(ctx, *grad_output)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error) or not (names := _find_modified_inputs(ctx)):
                raise
            raise make_inplace_error(names) from error

    return run_backward


def make_inplace_error(names: list[str]) -> RuntimeError:
    return RuntimeError(
        f"{' and '.join(names)} changed in place after forward, but backward needs the old values: "
        "call backward first and then update the bank, or pass a clone"
    )


def _find_modified_inputs(ctx: Any) -> list[str]:
    versions = getattr(ctx, "versions", [])  # a compiled forward records none
    return [name for name, ref, version in versions if (tensor := ref()) is not None and get_version(tensor) != version]
