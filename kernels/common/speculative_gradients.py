"""Lets a memory-bound loss write its gradient in forward, so that backward does not read the inputs again.

The gradient depends on `grad_output`, which is known only in backward. So if the last two steps had the same
`grad_output`, forward predicts that value; the first step predicts 1. The backward kernel returns immediately if the
prediction was correct, and otherwise computes the gradient as usual. The result is bitwise identical in both cases, and
the host never synchronizes with the device. autograd/common/speculative_gradients.py passes the gradient from forward
to backward.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.reduction import GradOutput, load_grad_scale
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.thresholds import get_thresholds


class Prediction(NamedTuple):
    """One call's predicted `grad_output`, and the history that its backward updates."""

    history: torch.Tensor  # (2,), float32: the last `grad_output`, and the next prediction (NaN if there is none)
    value: torch.Tensor  # (), float32: the `grad_output` that this call's forward assumed


@functools.cache
@hide_from_selective_checkpointing
def get_grad_output_history(device: torch.device, history_key: Hashable) -> torch.Tensor:
    """Return the `Prediction.history` for `history_key` on `device`.

    Each key has a separate history, so that an auxiliary loss does not cause mispredictions for the main loss.
    """
    return torch.ones(2, dtype=torch.float32, device=device)


def make_prediction(history: torch.Tensor) -> Prediction:
    """Copy the current prediction out of `history`, which other calls may update before this call's backward."""
    # A multiplication is a kernel, which has lower latency than the memcpy that `clone` would enqueue.
    return Prediction(history, history[1] * 1)


def should_speculate(*inputs: torch.Tensor) -> bool:
    """Return True if `inputs` are so large that saving one read of them outweighs the additional launches."""
    min_bytes = get_hardware(inputs[0]).num_sms * get_thresholds().speculation_min_bytes_per_sm
    return sum(input.nbytes for input in inputs) >= min_bytes


def choose_verification_program_count(block_count: int, device_tensor: torch.Tensor) -> int:
    """Return backward's grid size after a prediction.

    It is small, because the programs usually return immediately. Otherwise they loop over the `block_count` blocks.
    """
    return min(block_count, 32 * get_hardware(device_tensor).num_sms)


@triton.jit
def load_predicted_grad_scale(grad_output: GradOutput) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradient scale for the predicted `grad_output`, and whether it is finite.

    Forward writes the gradient only if it is. Without a prediction, the scale is NaN.
    """
    scale = load_grad_scale(grad_output, tl.program_id(0), None)
    return scale, tl.abs(scale) < INF


@triton.jit
def verify_prediction(prediction: Prediction, grad_output: GradOutput) -> tl.tensor:
    """In backward, return True if forward wrote the gradient for the actual `grad_output`. Also update the history."""
    actual = tl.load(grad_output.gradient.data)  # type: ignore[union-attr]
    if tl.program_id(0) + tl.program_id(1) == 0:
        # A misprediction wastes a write of the gradient, so only a repeated value is predicted.
        is_repeated = tl.load(prediction.history) == actual
        tl.store(prediction.history, actual)
        tl.store(prediction.history + 1, tl.where(is_repeated, actual, float("nan")))
    _, is_finite = load_predicted_grad_scale(grad_output)
    return is_finite & (actual == tl.load(prediction.value))
