"""Reference implementations of the losses that weight all pairs by exponentials of their cosine similarity."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.pairing import Pairing
from fusedloss.reference.common import apply_reduction, mask_invalid_temperature, propagate_nans
from fusedloss.reference.distances import map_anchors


def multi_similarity_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    alpha: float = 2.0,
    beta: float = 50.0,
    base: float = 0.5,
    mining_margin: float | None = None,
    reduction: str = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        s = 1 - distances
        positive, negative = _mine_pairs(s, positive, negative, mining_margin)
        positive_term = _softplus(_masked_logsumexp(-alpha * (s - base), positive)).where(positive.any(1), 0) / alpha
        negative_term = _softplus(_masked_logsumexp(beta * (s - base), negative)).where(negative.any(1), 0) / beta
        return positive_term + negative_term + propagate_nans(distances), (positive | negative).any(1)

    pairing = Pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    terms, has_pairs = map_anchors(compute_sums, pairing)
    return _reduce_anchor_terms(terms, has_pairs, reduction)


def circle_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.4,
    gamma: float = 80.0,
    mining_margin: float | None = None,
    reduction: str = "mean_nonzero",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        s = 1 - distances
        positive, negative = _mine_pairs(s, positive, negative, mining_margin)
        has_both = positive.any(1) & negative.any(1)
        positive_lse = _masked_logsumexp(-gamma * F.relu(1 + margin - s.detach()) * (s - 1 + margin), positive)
        negative_lse = _masked_logsumexp(gamma * F.relu(s.detach() + margin) * (s - margin), negative)
        return _softplus(positive_lse + negative_lse).where(has_both, 0) + propagate_nans(distances), has_both

    pairing = Pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    terms, has_both = map_anchors(compute_sums, pairing)
    return _reduce_anchor_terms(terms, has_both, reduction)


def nt_xent_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.07,
    reduction: str = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        logits = (1 - distances) / mask_invalid_temperature(temperature)
        # For a pair with logit z, -log softmax over it and the negatives is softplus(logsumexp(negatives) - z).
        terms = _softplus(_masked_logsumexp(logits, negative)[:, None] - logits)
        return terms.where(positive & negative.any(1, keepdim=True), 0).sum(1) + propagate_nans(logits), positive.sum(1)

    pairing = Pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    terms, pair_counts = map_anchors(compute_sums, pairing)
    return apply_reduction(terms, reduction, pair_counts.sum().clamp(min=1))


def _mine_pairs(s: Tensor, positive: Tensor, negative: Tensor, mining_margin: float | None) -> tuple[Tensor, Tensor]:
    """Return the masks `positive` and `negative`, restricted to the pairs that multi-similarity mining selects."""
    if mining_margin is None:
        return positive, negative
    min_positive, max_negative = -_masked_max(-s, positive), _masked_max(s, negative)
    return positive & (s - mining_margin < max_negative), negative & (s + mining_margin > min_positive)


def _reduce_anchor_terms(terms: Tensor, is_nonzero: Tensor, reduction: str) -> Tensor:
    """Apply `reduction` to `terms`. `is_nonzero` marks those above 0 in exact arithmetic, as a term may underflow."""
    return apply_reduction(terms, reduction, is_nonzero.sum().clamp(min=1) if reduction == "mean_nonzero" else None)


def _masked_max(values: Tensor, mask: Tensor) -> Tensor:
    """Return each row's maximum within `mask`, or -inf if that is empty, as a detached column."""
    return F.pad(values.detach().where(mask, -math.inf), (0, 1), value=-math.inf).amax(1, keepdim=True)


def _masked_logsumexp(logits: Tensor, mask: Tensor) -> Tensor:
    """Return each row's logsumexp within `mask`. If that is empty, the value is arbitrary and its gradient not NaN."""
    return logits.where(mask | ~mask.any(1, keepdim=True), -math.inf).logsumexp(1)


def _softplus(x: Tensor) -> Tensor:
    """Return `log(1 + exp(x))`. `F.softplus` is linear above 20, which is inaccurate in float64."""
    return torch.logaddexp(x, torch.zeros_like(x))
