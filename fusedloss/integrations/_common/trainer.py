"""Detects the settings with which transformers' `Trainer` removes the labels and computes the loss from logits."""

import sys
import traceback
from types import FrameType

import torch


def get_trainer_loss_override(trainer: object) -> str | None:
    """Return the name of the setting that makes `trainer` compute the loss outside the model, or None."""
    if getattr(trainer, "compute_loss_func", None) is not None:
        return "compute_loss_func"
    return None if getattr(trainer, "label_smoother", None) is None else "label_smoothing_factor"


@torch.compiler.assume_constant_result
def find_trainer_loss_override() -> str | None:
    """Return `get_trainer_loss_override` of the trainer whose `compute_loss` is running, or None.

    This inspects the call stack, because a model has no reference to its trainer, and the trainer's call looks like
    any other call without labels.
    """
    for frame in _find_frames("compute_loss"):
        if setting := get_trainer_loss_override(frame.f_locals.get("self")):
            return setting
    return None


def _find_frames(function_name: str) -> list[FrameType]:
    """Return the frames of `function_name` on all threads, since `DataParallel` runs the model on worker threads."""
    return [
        frame
        for innermost_frame in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost_frame)
        if frame.f_code.co_name == function_name
    ]
