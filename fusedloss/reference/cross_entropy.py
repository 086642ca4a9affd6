"""Reference implementations of the losses on materialized logits, whose classes are on dimension 1."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import apply_reduction, check_no_group, upcast


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    inplace_backward: bool = False,
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
) -> Tensor:
    """Compute `fusedloss.cross_entropy` in eager PyTorch.

    `inplace_backward` has no effect, and neither has `vocab_range`, since `group` must be None.
    """
    check_no_group(group)
    check_flag("inplace_backward", inplace_backward)
    (input,) = upcast(input)
    class_dim = 1 if input.dim() > 1 else 0
    weight = None if weight is None else weight.to(input.dtype)
    if target.is_floating_point():
        logits = scale_and_cap(input, logit_scale, softcap)
        losses = _compute_probability_losses(
            logits.movedim(class_dim, -1), target.movedim(class_dim, -1), weight, label_smoothing
        )
        is_valid = torch.ones_like(losses, dtype=torch.bool)
    else:
        target, is_valid = _prepare_targets(input, target, ignore_index)
        logits = scale_and_cap(input.where(is_valid.unsqueeze(class_dim), 0), logit_scale, softcap)
        losses = F.cross_entropy(
            logits,
            target,
            weight,
            ignore_index=resolve_ignore_index(ignore_index),
            reduction="none",
            label_smoothing=label_smoothing,
        )
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(class_dim).square().where(is_valid, 0)
    return apply_reduction(
        losses, reduction, compute_mean_denominator(target, is_valid, weight, normalizer, input.dtype)
    )


def focal_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Compute `fusedloss.focal_loss` from the target's log-odds, so that `1 - p` is accurate even for `p` near 1."""
    (input,) = upcast(input)
    target, is_valid = _prepare_targets(input, target, ignore_index)
    target_logit = -F.nll_loss(input, target, ignore_index=resolve_ignore_index(ignore_index), reduction="none")
    index = target.where(is_valid, 0).unsqueeze(-1)
    logits = input.movedim(min(1, input.dim() - 1), -1).where(is_valid.unsqueeze(-1), 0)
    non_target_logits = logits.scatter(-1, index, -math.inf)
    is_certain = non_target_logits.isneginf().all(-1)
    log_odds = target_logit - non_target_logits.masked_fill(is_certain.unsqueeze(-1), 0).logsumexp(-1)
    losses = -(gamma * F.logsigmoid(-log_odds)).exp() * F.logsigmoid(log_odds)
    if weight is not None:
        weight = weight.to(input.dtype)
        losses = losses * weight[target.where(is_valid, 0)]
    return apply_reduction(
        losses.where(is_valid & ~is_certain, 0),
        reduction,
        compute_mean_denominator(target, is_valid, weight, None, input.dtype),
    )


def resolve_ignore_index(ignore_index: int | None) -> int:
    return -100 if ignore_index is None else ignore_index


def _prepare_targets(input: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Return `target` as int64, in the shape that PyTorch expects for `input`, and the mask of non-ignored targets."""
    target = target.long() if input.dim() > 1 else target.long().reshape(())
    return target, target != resolve_ignore_index(ignore_index)


def _compute_probability_losses(
    logits: Tensor, target: Tensor, weight: Tensor | None, label_smoothing: float
) -> Tensor:
    """Return each row's loss for the probabilities `target`. Classes are on the last dimension.

    Unlike in PyTorch, a probability of 0 at a logit of -inf contributes 0.
    """
    mass = target.to(logits.dtype) * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
    mass, log_probs = mass if weight is None else mass * weight, logits.log_softmax(-1)
    return -(mass * log_probs.masked_fill((mass == 0) & log_probs.isneginf(), 0)).sum(-1)


def scale_and_cap(logits: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if logit_scale != 1:
        logits = logits * logit_scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def compute_mean_denominator(
    target: Tensor, is_valid: Tensor, weight: Tensor | None, normalizer: float | Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `normalizer` as a scalar tensor, or else the count or total `weight` of the targets where `is_valid`.

    As in PyTorch, probability targets are counted even if there is a `weight`.
    """
    if isinstance(normalizer, Tensor):
        return normalizer.to(target.device, dtype).reshape(())
    if normalizer is not None:
        return target.new_ones((), dtype=dtype) * normalizer
    if weight is None or target.is_floating_point():
        return is_valid.sum()
    return weight[target.where(is_valid, 0)].where(is_valid, 0).sum()
