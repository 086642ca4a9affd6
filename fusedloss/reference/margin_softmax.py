"""Reference implementation of the margin softmax: ArcFace, CosFace and the normalized softmax."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import (
    apply_reduction,
    check_no_group,
    compute_dot_products,
    map_row_blocks,
    round_for_autocast,
    safe_sqrt,
    unit_rows,
)
from fusedloss.reference.cross_entropy import resolve_ignore_index
from fusedloss.stats import LossStats

_MIN_SINE = 1e-6  # the angle is not differentiable at 0, so a smaller sine gets no gradient


def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = 64.0,
    arc_margin: float = 0.5,
    cos_margin: float = 0.0,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    workspace_mib: float | None = None,
    group: ProcessGroup | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, LossStats]:
    check_no_group(group)
    check_flag("return_stats", return_stats)
    labels, class_indices = labels.flatten().long(), torch.arange(centers.shape[0], device=centers.device)
    is_valid = labels != resolve_ignore_index(ignore_index)
    labels, embeddings = labels.where(is_valid, 0), embeddings.where(is_valid[:, None], 0)
    embeddings, centers = map(unit_rows, round_for_autocast(embeddings, centers))
    target_cosines = _compute_margin_cosines(embeddings, centers.index_select(0, labels), arc_margin)
    target_logits = scale * (target_cosines - cos_margin)

    def compute_block(block: slice) -> tuple[Tensor, ...]:
        cosines, is_target = compute_dot_products(embeddings[block], centers), labels[block, None] == class_indices
        non_target_logsumexp = (scale * cosines).masked_fill(is_target, torch.finfo(cosines.dtype).min).logsumexp(1)
        # Unlike `logsumexp - target_logits`, this form does not cancel if the target's probability is close to 1.
        losses = cross_entropy = -F.logsigmoid(target_logits[block] - non_target_logsumexp)
        if label_smoothing or return_stats:
            gaps = (target_logits[block, None] - scale * cosines).masked_fill(is_target, 0)
        if label_smoothing:
            losses = cross_entropy + label_smoothing * gaps.mean(1)
        if not return_stats:
            return (losses,)
        log_probs = -(cross_entropy[:, None] + gaps)
        is_correct = (cosines.argmax(1) == labels[block]).to(losses.dtype)
        return losses, cross_entropy, torch.zeros_like(losses), is_correct, -(log_probs.exp() * log_probs).sum(1)

    losses, *stat_terms = (
        terms.where(is_valid, 0) for terms in map_row_blocks(compute_block, embeddings.shape[0], centers.shape[0])
    )
    loss = apply_reduction(losses, reduction, is_valid.sum())
    if not return_stats:
        return loss
    means = (apply_reduction(terms.detach(), "mean", is_valid.sum()) for terms in stat_terms)
    return loss, LossStats(is_valid.sum(), *means)


def _compute_margin_cosines(rows: Tensor, centers: Tensor, margin: float) -> Tensor:
    """Return `cos(theta + margin)`, where `theta` is the angle between matching unit `rows` and `centers`.

    The sine is the norm of the orthogonal component, because `acos` is inaccurate near 1 and -1. Where `theta + margin`
    exceeds pi, the result is `cos(theta) - margin * sin(margin)`, which keeps decreasing in `theta`.
    """
    cosine = (rows * centers).sum(1)
    sine = safe_sqrt((rows - cosine[:, None] * centers).square().sum(1)).where(rows.any(1), 1)
    sine = sine.where(sine >= _MIN_SINE, sine.detach())
    margin_cosine = cosine * math.cos(margin) - sine * math.sin(margin)
    return margin_cosine.where(cosine >= -math.cos(margin), cosine - margin * math.sin(margin))
