"""Chooses between the Triton kernels and the reference implementation in `fusedloss.reference`.

Each public function calls `should_use_reference` after checking its arguments. The integrations call
`get_fallback_reason`.
"""

import contextlib
import os
from collections.abc import Iterator

from torch import Tensor, float64

from fusedloss.kernels.runtime.compat import describe_active_transform
from fusedloss.kernels.runtime.language import HAS_TRITON
from fusedloss.kernels.runtime.warnings import EAGER_MODE_HINT, warn_once

_FLOAT64_REASON = "the kernels do not compute in float64"

# One entry for each active `eager` context, and one for FUSEDLOSS_EAGER. It is not thread-local, because autograd
# recomputes checkpoints on its worker threads.
_eager_contexts: list[None] = [None] if os.environ.get("FUSEDLOSS_EAGER", "0") not in ("", "0") else []


class NotFusedWarning(UserWarning):
    """A loss runs in eager PyTorch instead of the kernels. This affects speed and memory, but not the results."""


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Run every loss's eager PyTorch reference implementation in this context, on any thread, without a warning.

    Use it for speed on the CPU, for second derivatives, or to rule the kernels out when a run diverges. Setting
    `FUSEDLOSS_EAGER=1` before the import does the same for a whole process. A `PairLoss`, and a call with a `group`,
    have no reference implementation, and raise.

    Example:
        >>> x = torch.zeros(3, requires_grad=True)
        >>> with fusedloss.eager():
        ...     loss = fusedloss.mse_loss(x, torch.ones(3), reduction="sum")
        >>> (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        >>> torch.autograd.grad(gradient.sum(), x)
        (tensor([2., 2., 2.]),)
    """
    _eager_contexts.append(None)
    try:
        yield
    finally:
        _eager_contexts.pop()


def is_eager_forced() -> bool:
    return bool(_eager_contexts)


def get_fallback_reason(input: Tensor, *other_inputs: Tensor | None) -> str | None:
    """Return why the kernels cannot run on `input` and `other_inputs`, or None if they can.

    Pass the operands of the loss, including an LM head's weight. Do not pass targets or per-class or per-term weights:
    those are cast from float64, and cause no fallback.
    """
    if _eager_contexts:
        return "the kernels are switched off"
    if not HAS_TRITON:
        return "Triton is not installed"
    if not (input.is_cuda or input.is_cpu or input.is_meta):
        return f"the kernels do not run on {input.device.type} devices"
    if input.dtype is float64:
        return _FLOAT64_REASON
    for tensor in other_inputs:
        if tensor is not None and tensor.dtype is float64:
            return _FLOAT64_REASON
    return describe_active_transform()


def should_use_reference(loss_name: str, input: Tensor, *other_inputs: Tensor | None) -> bool:
    """Return whether the loss `loss_name` must use its reference implementation on these inputs, and warn if so."""
    # A call without argument unpacking takes less host time.
    reason = get_fallback_reason(input, *other_inputs) if other_inputs else get_fallback_reason(input)
    if reason is None:
        return False
    warn_not_fused(loss_name, reason)
    return True


def warn_not_fused(subject: str, reason: str) -> None:
    """Warn once that `subject` runs in eager PyTorch for `reason`, unless the user has forced eager mode."""
    if not _eager_contexts:
        warn_once(
            f"{subject} runs in eager PyTorch, because {reason}. To select eager mode explicitly: {EAGER_MODE_HINT}",
            NotFusedWarning,
        )
