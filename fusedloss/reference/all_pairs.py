"""Reference implementations of the losses over all pairs or triplets of a labeled batch.

Each defines a function from a block of anchors' distances to a few sums for each anchor, which `map_anchors` applies.
`d_ap` is the distance from an anchor to a positive, and `d_an` its distance to a negative.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.pairing import Pairing
from fusedloss.reference.common import apply_reduction, mask_invalid_temperature, propagate_nans
from fusedloss.reference.distances import gather_positives, map_anchors
from fusedloss.stats import BatchAllStats


def batch_all_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.3,
    triplets: str = "all",
    mining_margin: float | None = None,
    reduction: str = "mean_nonzero",
    return_stats: bool = False,
    distance: str = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor | tuple[Tensor, BatchAllStats]:
    check_flag("return_stats", return_stats)

    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        d_ap, is_valid = gather_positives(distances, positive)
        is_triplet = is_valid[:, :, None] & negative[:, None]  # (anchors, positives, candidates)
        is_nonzero = distances[:, None] < d_ap[:, :, None] + margin
        is_hard = is_triplet & (distances[:, None] <= d_ap[:, :, None])
        is_semihard = is_triplet & is_nonzero & ~is_hard
        if mining_margin is None:
            is_selected = {"all": is_triplet, "hard": is_hard, "semihard": is_semihard}[triplets]
        else:
            is_mined = distances[:, None] <= d_ap[:, :, None] + mining_margin
            is_selected = is_triplet & (~is_mined if triplets == "easy" else is_mined)
            if triplets in ("hard", "semihard"):
                is_selected = is_selected & (is_hard if triplets == "hard" else ~is_hard)

        def sum_triplets(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """Return each anchor's number of triplets in `mask`, and its sums of d_ap and d_an over them."""
            counts = mask.sum(2)
            return counts.sum(1), (counts * d_ap).sum(1), (mask.sum(1) * distances).sum(1)

        # The hinge is linear where it is nonzero, so its sum follows from counts, without a float for each triplet.
        active_count, d_ap_sum, d_an_sum = sum_triplets(is_selected & is_nonzero)
        losses = d_ap_sum - d_an_sum + margin * active_count.to(distances.dtype)
        if reduction != "mean" and not return_stats:
            return losses, active_count
        counts = (mask.sum((1, 2)) for mask in (is_triplet, is_semihard, is_hard))
        return losses, active_count, *sum_triplets(is_selected), *counts

    pairing = Pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    loss_sum, active_count, *stats = map(torch.sum, map_anchors(compute_sums, pairing, forms_triplets=True))
    loss = apply_reduction(loss_sum, reduction, (stats[0] if reduction == "mean" else active_count).clamp(min=1))
    if not return_stats:
        return loss
    selected_count, d_ap_sum, d_an_sum, triplet_count, semihard_count, hard_count = stats
    mean_ap, mean_an = (apply_reduction(total.detach(), "mean", selected_count) for total in (d_ap_sum, d_an_sum))
    easy_count = triplet_count - semihard_count - hard_count
    return loss, BatchAllStats(selected_count, active_count, mean_ap, mean_an, easy_count, semihard_count, hard_count)


def semi_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.3,
    reduction: str = "mean",
    distance: str = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        d_ap, is_valid = gather_positives(distances, positive & negative.any(1, keepdim=True))
        terms = d_ap
        if distances.shape[1] > 0:
            with torch.no_grad():
                d_an = distances.masked_fill(~negative, math.inf)[:, None]
                min_d_an, semihard_index = d_an.masked_fill(d_an <= d_ap[:, :, None], math.inf).min(2)
                farthest_index = distances.masked_fill(~negative, -math.inf).argmax(1, keepdim=True)
            negative_index = semihard_index.where(min_d_an != math.inf, farthest_index)
            terms = F.relu(d_ap - distances.gather(1, negative_index) + margin)
        losses = terms.where(is_valid, 0).sum(1) + propagate_nans(distances)
        return losses, is_valid.sum(1), (is_valid & (terms > 0)).sum(1)

    pairing = Pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    losses, valid_counts, active_counts = map_anchors(compute_sums, pairing, forms_triplets=True)
    counts = active_counts if reduction == "mean_nonzero" else valid_counts
    return apply_reduction(losses, reduction, counts.sum().clamp(min=1))


def batch_contrastive_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 1.0,
    positive_margin: float = 0.0,
    mining_margin: float | None = None,
    positive_mining_margin: float | None = None,
    squared: bool = True,
    reduction: str = "balanced",
    distance: str = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    check_flag("squared", squared)

    def sum_terms(violation: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        terms = F.relu(violation).where(mask, 0)
        is_counted = terms > 0 if reduction == "balanced_nonzero" else mask
        return (terms.square() if squared else terms).sum(1), is_counted.sum(1)

    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        # The comparisons are negated, so that a NaN distance is selected and reaches the loss.
        if positive_mining_margin is not None:
            positive = positive & ~(distances <= positive_mining_margin)
        if mining_margin is not None:
            negative = negative & ~(distances >= mining_margin)
        return *sum_terms(distances - positive_margin, positive), *sum_terms(margin - distances, negative)

    pairing = Pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    positive_loss, positive_count, negative_loss, negative_count = map(torch.sum, map_anchors(compute_sums, pairing))
    if reduction in ("mean", "sum"):
        return apply_reduction(positive_loss + negative_loss, reduction, positive_count + negative_count)
    return positive_loss / positive_count.clamp(min=1) + negative_loss / negative_count.clamp(min=1)


def supcon_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.1,
    reduction: str = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    def compute_sums(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
        has_positive = positive.any(1)
        # An anchor without a positive keeps its own column, so that no row of the softmax is all -inf.
        is_self = ~(positive | negative) & has_positive[:, None]
        # `-distances` is the similarity minus 1, which has the same softmax.
        logits = -distances / mask_invalid_temperature(temperature)
        log_probs = logits.masked_fill(is_self, -math.inf).log_softmax(1)
        terms = propagate_nans(logits) - log_probs.where(positive, 0).sum(1) / positive.sum(1).clamp(min=1)
        return terms, has_positive

    pairing = Pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    terms, has_positive = map_anchors(compute_sums, pairing)
    is_counted = terms > 0 if reduction == "mean_nonzero" else has_positive
    return apply_reduction(terms, reduction, is_counted.sum().clamp(min=1))
