"""Autograd functions for InfoNCE on the linear cross-entropy's kernels, and for a learned temperature."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.linear_cross_entropy import make_head_function
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.info_nce.extension import InfoNCECall
from fusedloss.kernels.info_nce.negatives import compute_thresholds

InfoNCEHead = make_head_function("info_nce_head", InfoNCECall)


@register_custom_op(lambda tokens, *_: allocate_float32(tokens, tokens.shape[0]))
def compute_info_nce_thresholds(
    tokens: Tensor,
    token_scale: OptionalTensor,
    targets: Tensor,
    target_scale: OptionalTensor,
    temperature: Tensor,
    margin: float,
) -> Tensor:
    """Return `compute_thresholds` of the arguments, as an operator that torch.compile can trace."""
    return compute_thresholds(tokens, token_scale, targets, target_scale, temperature, margin)


class SavedTemperature(NamedTuple):
    grad_log_temperature: Tensor
    temperature: Tensor


class TemperatureGradient(torch.autograd.Function):
    """Return `loss` as a function of `temperature` too, given `grad_log_temperature` = d loss / d log(temperature).

    The derivative could also be computed from the rows' gradients, but as a sum whose terms cancel, which amplifies
    their rounding errors.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grad_log_temperature: Tensor, temperature: Tensor) -> Tensor:
        save_state(ctx, SavedTemperature(grad_log_temperature, temperature))
        return loss.detach()  # autograd would return `loss` itself as a view, which cannot be modified in place

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedTemperature, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        total = (grad_output * saved.grad_log_temperature).sum_to_size(())
        return grad_output, None, total / saved.temperature.float()
