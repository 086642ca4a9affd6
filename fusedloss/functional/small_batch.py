"""Argument conversion for kernels/small_batch, which runs batches so small that launch overhead dominates."""

from torch import Tensor
from torch.compiler import is_compiling

from fusedloss.functional.checks import make_device_scalar


def split_scalar_argument(value: float | Tensor, device_tensor: Tensor) -> tuple[Tensor | None, float]:
    """Return `value` as `(tensor, 0.0)` or `(None, number)`, the fields of a `ScalarArgument`.

    Passing a number saves two launches. Under torch.compile, which would specialize on it, it becomes a tensor on the
    device of `device_tensor`.
    """
    if isinstance(value, Tensor):
        return value, 0.0
    return (make_device_scalar(value, device_tensor), 0.0) if is_compiling() else (None, value)
