"""Reference implementations of the element-wise losses. Targets may be boolean or integer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.reference.common import apply_reduction, disable_autocast, upcast


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    (input,) = upcast(input)
    target = target.to(input.dtype)
    terms = -_apply_weight(target * F.logsigmoid(input), pos_weight) - (1 - target) * F.logsigmoid(-input)
    return apply_reduction(_apply_weight(terms, weight), reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Compute the terms with PyTorch's function, because its clamping at 0 and 1 is part of the definition."""
    (input,) = upcast(input)
    target = target.to(input.dtype)

    def compute_terms(target: Tensor) -> Tensor:
        with disable_autocast(input):
            return F.binary_cross_entropy(input.masked_fill(input.isnan(), 0.5), target, reduction="none")

    # PyTorch raises on NaN, and does not clamp the gradient with respect to the target. The terms are linear in the
    # target, so that gradient is the difference between the terms for targets of 1 and 0. `0 * input` restores
    # the NaNs that `compute_terms` masks.
    detached_target = target.detach().masked_fill(target.isnan(), 0.5)
    grad_target = compute_terms(torch.ones_like(target)) - compute_terms(torch.zeros_like(target))
    terms = compute_terms(detached_target) + (target - detached_target) * grad_target + 0 * input
    return apply_reduction(_apply_weight(terms, weight), reduction)


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Tensor:
    """Compute `fusedloss.sigmoid_focal_loss` in eager PyTorch. A negative `alpha` disables class balancing."""
    (inputs,) = upcast(inputs)
    targets = targets.to(inputs.dtype)
    # 1 - p_t without cancellation, where p_t is the predicted probability of the target.
    q_t = targets * F.logsigmoid(-inputs).exp() + (1 - targets) * F.logsigmoid(inputs).exp()
    focal_weight = (q_t.where(q_t != 0, 1) ** gamma).where(q_t != 0, 0.0**gamma)  # not differentiable at 0 if gamma < 1
    terms = focal_weight * binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    if alpha >= 0:
        terms = terms * (alpha * targets + (1 - alpha) * (1 - targets))
    return apply_reduction(terms, reduction)


def mse_loss(input: Tensor, target: Tensor, *, weight: Tensor | None = None, reduction: str = "mean") -> Tensor:
    (input,) = upcast(input)
    terms = _apply_weight((input - target.to(input.dtype)).square(), weight)
    return apply_reduction(terms, reduction, None if weight is None else weight.to(input.dtype).expand_as(terms).sum())


def _apply_weight(terms: Tensor, weight: Tensor | None) -> Tensor:
    return terms if weight is None else terms * weight.to(terms.dtype)
