"""Reference implementations of the distillation losses. Classes are the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.flags import check_flag
from fusedloss.reference.common import (
    apply_reduction,
    check_class_indices,
    disable_autocast,
    map_row_blocks,
    round_for_autocast,
    upcast,
)
from fusedloss.reference.cross_entropy import compute_mean_denominator, resolve_ignore_index, scale_and_cap
from fusedloss.reference.divergence import compute_divergence, compute_entropy
from fusedloss.shift import shift_targets
from fusedloss.stats import DistillationStats
from fusedloss.types import LinearHead


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    target, ignore_index = make_token_targets(target, logits, ignore_index)
    is_valid = target != ignore_index
    logits, teacher_logits = logits[..., :num_classes], teacher_logits[..., :num_classes]
    losses, _ = _compute_token_losses(logits, teacher_logits, target, is_valid, beta, temperature, hard_weight)
    return apply_reduction(
        losses, reduction, compute_mean_denominator(target, is_valid, None, normalizer, losses.dtype)
    )


def linear_distillation_loss(
    input: Tensor,
    head: Tensor | LinearHead,
    teacher_input: Tensor,
    teacher_head: Tensor | LinearHead,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, DistillationStats]:
    check_flag("return_stats", return_stats)
    target, ignore_index = make_token_targets(target, input, ignore_index, shift)
    is_valid = target != ignore_index
    logits = _compute_logits(input, head, is_valid, num_classes)
    teacher_logits = _compute_logits(teacher_input, teacher_head, is_valid, num_classes)
    losses, stats = _compute_token_losses(logits, teacher_logits, target, is_valid, beta, temperature, hard_weight)
    loss = apply_reduction(
        losses, reduction, compute_mean_denominator(target, is_valid, None, normalizer, losses.dtype)
    )
    return (loss, stats) if return_stats else loss


def make_token_targets(
    target: Tensor | None, rows: Tensor, ignore_index: int | None, shift: int = False
) -> tuple[Tensor, int]:
    """Return the int64 target of each of `rows`, `(..., D)`, after `shift`, and the effective `ignore_index`.

    If `target` is None, every row gets class 0, so that only `shift` ignores tokens.
    """
    if target is None:
        target, ignore_index = rows.new_zeros(rows.shape[:-1], dtype=torch.int64), None
    ignore_index = resolve_ignore_index(ignore_index)
    return shift_targets(target.long(), shift, ignore_index), ignore_index


def _compute_logits(input: Tensor, head: Tensor | LinearHead, is_valid: Tensor, num_classes: int | None) -> Tensor:
    """Return the scaled and capped logits of `head`. `input` is zeroed where not `is_valid`, to mask its NaNs."""
    head = head if isinstance(head, LinearHead) else LinearHead(head)
    bias = None if head.bias is None else head.bias[:num_classes]
    input, weight, bias = round_for_autocast(input, head.weight[:num_classes], bias)
    with disable_autocast(input):
        logits = F.linear(input.where(is_valid.unsqueeze(-1), 0), weight, bias)
    return scale_and_cap(logits, head.logit_scale, head.softcap)


def _compute_token_losses(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor,
    is_valid: Tensor,
    beta: float,
    temperature: float,
    hard_weight: float,
) -> tuple[Tensor, DistillationStats]:
    """Return the loss and the statistics of each token, which are 0 where not `is_valid`."""
    check_class_indices("target", target, is_valid, logits.shape[-1])
    logits, teacher_logits = (
        x.where(is_valid.unsqueeze(-1), 0).reshape(-1, x.shape[-1]) for x in upcast(logits, teacher_logits.detach())
    )

    def compute_block(rows: slice) -> tuple[Tensor, Tensor]:
        divergence = compute_divergence(logits[rows], teacher_logits[rows], beta, temperature)
        return divergence, compute_entropy(logits[rows].detach() / temperature)

    divergence, entropy = (
        x.reshape(is_valid.shape).where(is_valid, 0) for x in map_row_blocks(compute_block, *logits.shape)
    )
    losses = divergence
    if hard_weight:
        cross_entropy = F.cross_entropy(logits, target.where(is_valid, 0).flatten(), reduction="none").reshape(
            is_valid.shape
        )
        losses = divergence + hard_weight * cross_entropy.where(is_valid, 0)
    return losses, DistillationStats(divergence.detach(), entropy)
