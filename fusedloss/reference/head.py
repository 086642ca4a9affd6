"""Reference implementations of the losses that are fused with the LM head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import (
    apply_reduction,
    check_class_indices,
    check_no_group,
    disable_autocast,
    round_for_autocast,
)
from fusedloss.reference.cross_entropy import (
    compute_mean_denominator,
    cross_entropy,
    resolve_ignore_index,
    scale_and_cap,
)
from fusedloss.reference.token_stats import divide_by_temperature
from fusedloss.shift import shift_score_ids, shift_targets
from fusedloss.stats import LossStats, TokenStats


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    tail: str = "exact",
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
    reduce_input_grad: bool = True,
    options: "torch.nn.LinearCrossEntropyOptions | None" = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, LossStats]:
    check_no_group(group)
    check_flag("reduce_input_grad", reduce_input_grad)
    check_flag("return_stats", return_stats)
    ignore_index = resolve_ignore_index(ignore_index)
    logits, target = _compute_logits_and_targets(input, linear_weight, linear_bias, target, ignore_index, shift)
    weight = None if weight is None else weight.to(logits.dtype)
    flat_logits, flat_target = flatten_tokens(input, logits, target)
    losses = cross_entropy(
        flat_logits,
        flat_target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
    ).reshape(get_loss_shape(input, linear_weight))
    loss = reduce_token_losses(losses, target, weight, token_weight, ignore_index, reduction, normalizer)
    if not return_stats:
        return loss
    is_valid = target != ignore_index
    stats = _compute_token_stats(scale_and_cap(logits.detach(), logit_scale, softcap), target, is_valid)
    is_correct = (is_valid & (stats.prediction == target)).to(logits.dtype)
    terms = 0 - stats.log_prob, z_loss * stats.logsumexp.square(), is_correct, stats.entropy
    return loss, LossStats(is_valid.sum(), *(apply_reduction(term, "mean", is_valid.sum()) for term in terms))


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
    reduce_input_grad: bool = True,
) -> TokenStats | tuple[TokenStats, Tensor]:
    check_no_group(group)
    check_flag("reduce_input_grad", reduce_input_grad)
    ignore_index = resolve_ignore_index(ignore_index)
    logits, target = _compute_logits_and_targets(input, linear_weight, linear_bias, target, ignore_index, shift)
    is_valid = target != ignore_index
    logits = divide_by_temperature(scale_and_cap(logits, logit_scale, softcap), temperature, is_valid)
    stats = _compute_token_stats(logits, target, is_valid)

    def prepare_ids(name: str, ids: Tensor) -> tuple[Tensor, Tensor]:
        ids = shift_score_ids(ids.long(), shift)
        is_listed = is_valid.unsqueeze(-1) & (ids >= 0)
        check_class_indices(name, ids, is_listed, logits.shape[-1])
        return ids, is_listed

    support_logits = logits
    if support_ids is not None:
        ids, is_listed = prepare_ids("support_ids", support_ids)
        target_column = target.where(is_valid, 0).unsqueeze(-1)
        ids = torch.cat([ids.where(is_listed, target_column), target_column], -1)
        support_logits = logits.where(torch.zeros_like(logits, dtype=torch.bool).scatter(-1, ids, True), -math.inf)
        stats = stats._replace(log_prob=_compute_token_stats(support_logits, target, is_valid).log_prob)
    if score_ids is None:
        return stats
    ids, is_listed = prepare_ids("score_ids", score_ids)
    log_probs = logits.log_softmax(-1) if support_ids is None else logits - support_logits.logsumexp(-1, keepdim=True)
    return stats, log_probs.gather(-1, ids.where(is_listed, 0)).where(is_listed, 0)


def _compute_token_stats(logits: Tensor, target: Tensor, is_valid: Tensor) -> TokenStats:
    """Return the statistics of each row of `logits`, with the values for ignored tokens where not `is_valid`."""
    log_probs = logits.log_softmax(-1)
    flat_log_probs, flat_target = log_probs.reshape(-1, logits.shape[-1]), target.where(is_valid, 0).flatten()
    log_prob = -F.nll_loss(flat_log_probs, flat_target, reduction="none").reshape(target.shape)
    entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(-1)
    return TokenStats(
        log_prob.where(is_valid, 0),
        entropy.where(is_valid, 0),
        logits.logsumexp(-1).where(is_valid, 0),
        logits.argmax(-1).where(is_valid, -1),
    )


def _compute_logits_and_targets(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor, ignore_index: int, shift: int
) -> tuple[Tensor, Tensor]:
    """Return the unscaled logits, and the target that each position predicts."""
    input, linear_weight, linear_bias = round_for_autocast(input, linear_weight, linear_bias)
    if not target.is_floating_point():
        target = shift_targets(target.long().reshape(get_loss_shape(input, linear_weight)), shift, ignore_index)
    return compute_logits(input, linear_weight, linear_bias, target, ignore_index), target


def get_loss_shape(input: Tensor, linear_weight: Tensor) -> tuple[int, ...]:
    """Return the shape of the unreduced loss, which is also that of a target of class indices."""
    return *input.shape[:-1], *linear_weight.shape[1:-1]


def flatten_tokens(input: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Merge the leading dimensions that each of `tensors` shares with `input`, `(..., D)`, into one."""
    return [x.reshape(math.prod(input.shape[:-1]), *x.shape[input.dim() - 1 :]) for x in tensors]


def compute_logits(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor, ignore_index: int
) -> Tensor:
    """Return the logits, `(..., V, *out_features)`, in the operands' dtype even under autocast.

    A row of `input` whose targets are all `ignore_index` is zeroed, to mask its NaNs.
    """
    if not target.is_floating_point():
        is_valid = (target.long() != ignore_index).unsqueeze(-1).flatten(input.dim() - 1)
        input = input.where(is_valid.any(-1, keepdim=True), 0)
    with disable_autocast(input):
        logits = F.linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    return logits.unflatten(-1, linear_weight.shape[:-1])


def reduce_token_losses(
    losses: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    normalizer: float | Tensor | None,
) -> Tensor:
    """Multiply the unreduced `losses` by `token_weight`, and reduce them. `weight` sets only a mean's denominator."""
    if target.is_floating_point():
        is_valid = torch.ones_like(losses, dtype=torch.bool)
    else:
        target = target.long()
        is_valid = target != ignore_index
    if token_weight is not None:
        losses = losses * token_weight.to(losses.dtype).where(is_valid, 0)
    weight = None if weight is None else weight.to(losses.dtype)
    return apply_reduction(
        losses, reduction, compute_mean_denominator(target, is_valid, weight, normalizer, losses.dtype)
    )
