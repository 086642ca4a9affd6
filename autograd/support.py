"""The autograd Function that normalizes log-probabilities over `support_ids`, and the operator that prepares them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.kernels.linear_cross_entropy import support as kernels

mark_support_slots = register_custom_op(lambda ids, *_: kernels.allocate_support_slots(ids))(kernels.mark_support_slots)
_compute_results = register_custom_op(lambda log_prob, *_: kernels.allocate_support_results(log_prob))(
    kernels.compute_support_results
)
_compute_gradients = register_custom_op(lambda slots, *_: kernels.allocate_support_gradients(slots))(
    kernels.compute_support_gradients
)


class SavedSupport(NamedTuple):
    slot_log_probs: Tensor
    is_alternative: Tensor
    softmax_grad: Tensor


class SupportNormalization(torch.autograd.Function):
    """Returns `log_prob` and `log_mass` of `SupportResults`."""

    @staticmethod
    def forward(ctx: Any, log_prob: Tensor, slot_log_probs: Tensor, is_alternative: Tensor) -> tuple[Tensor, Tensor]:
        results = _compute_results(log_prob, slot_log_probs, is_alternative)
        save_state(ctx, SavedSupport(slot_log_probs, is_alternative, results.softmax_grad))
        ctx.set_materialize_grads(False)
        return results.log_prob, results.log_mass

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedSupport, *grad_output: OptionalTensor) -> tuple[OptionalTensor, ...]:
        return *_compute_gradients(*saved, grad_output[0], grad_output[1]), None
