"""Reports that a model or a trainer runs without the fused head."""

from typing import Any

from fusedloss.dispatch import NotFusedWarning, is_eager_forced
from fusedloss.integrations._common.options import get_patch_options
from fusedloss.kernels.runtime.warnings import warn_once


def warn_unfused(model_or_trainer: Any, reason: str) -> None:
    """Warn once for each class of `model_or_trainer` and each `reason`, except under `fusedloss.eager()`."""
    if not is_eager_forced():
        warn_once(f"{type(model_or_trainer).__name__} runs unfused: {reason}", NotFusedWarning)


def warn_or_raise_unfused(model: Any, reason: str) -> None:
    """Report that other code computes the loss of `model`: raise if that drops `label_smoothing` or `z_loss`."""
    if get_patch_options(model).modifies_loss:
        raise ValueError(f"label_smoothing and z_loss must be 0 for this {type(model).__name__}: {reason}")
    warn_unfused(model, reason)
