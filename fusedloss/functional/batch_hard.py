"""The public functions of the batch-hard triplet loss and its miner."""

from typing import Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss import reference
from fusedloss.autograd.batch_hard import BatchHard, compute_mined_indices
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import check_choice, check_number
from fusedloss.functional.labeled_batch import (
    apply_batch_function,
    check_pairing,
    get_reference_kwargs,
    make_labeled_batch,
    sum_over_anchors,
)
from fusedloss.kernels.batch_hard.forward import BatchHardOptions
from fusedloss.kernels.batch_hard.table import AnchorTable
from fusedloss.kernels.embeddings.pairing import LabeledBatch
from fusedloss.pairing import Pairing
from fusedloss.stats import TripletStats
from fusedloss.types import ANCHOR_REDUCTIONS, LONE_ANCHORS, AnchorReduction, Distance, LoneAnchors


@overload
def batch_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = ...,
    soft: bool = ...,
    lone_anchors: LoneAnchors = ...,
    reduction: AnchorReduction = ...,
    return_stats: Literal[False] = ...,
    distance: Distance = ...,
    normalize: bool = ...,
    ref_embeddings: Tensor | None = ...,
    ref_labels: Tensor | None = ...,
    ref_offset: int | None = ...,
    group: ProcessGroup | None = ...,
) -> Tensor: ...


@overload
def batch_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = ...,
    soft: bool = ...,
    lone_anchors: LoneAnchors = ...,
    reduction: AnchorReduction = ...,
    return_stats: Literal[True],
    distance: Distance = ...,
    normalize: bool = ...,
    ref_embeddings: Tensor | None = ...,
    ref_labels: Tensor | None = ...,
    ref_offset: int | None = ...,
    group: ProcessGroup | None = ...,
) -> tuple[Tensor, TripletStats]: ...


@overload
def batch_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = ...,
    soft: bool = ...,
    lone_anchors: LoneAnchors = ...,
    reduction: AnchorReduction = ...,
    return_stats: bool,
    distance: Distance = ...,
    normalize: bool = ...,
    ref_embeddings: Tensor | None = ...,
    ref_labels: Tensor | None = ...,
    ref_offset: int | None = ...,
    group: ProcessGroup | None = ...,
) -> Tensor | tuple[Tensor, TripletStats]: ...


def batch_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.3,
    soft: bool = False,
    lone_anchors: LoneAnchors = "skip",
    reduction: AnchorReduction = "mean",
    return_stats: bool = False,
    distance: Distance = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor | tuple[Tensor, TripletStats]:
    """Compute `max(0, d_ap - d_an + margin)` for each anchor's farthest positive and nearest negative.

    `d_ap` and `d_an` are the anchor's distances to those two. Both are mined from its candidates, which by default are
    the other rows of the batch.

    Args:
        embeddings: `(B, D)`. Every row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype, in any order, with classes of any sizes.
        margin: how much farther than the positive the negative must be for the term to be 0.
        soft: use `softplus` instead of `max(0, .)`.
        lone_anchors: "skip" excludes an anchor with no positive; "zero" counts it with `d_ap = 0`. An anchor with no
            negative is always excluded.
        reduction: "mean", "mean_nonzero" (over nonzero terms), "sum" or "none". A mean of no terms is 0.
        return_stats: also return `TripletStats`.
        distance: "euclidean", "squared" or "cosine" (one minus the similarity).
        normalize: scale rows to unit length first. A zero row stays zero.
        ref_embeddings: `(R, D)`. Candidates come from these rows, such as a memory bank, instead of the batch. Unless
            they require a gradient, they may be overwritten before backward, except under activation checkpointing.
        ref_labels: `(R,)` or `(R, 1)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % R` of `ref_embeddings`, which is excluded from its candidates.
        group: a process group; candidates come from all its ranks, in rank order. A mean is scaled so that after
            DDP's averaging the gradients are those of one process on the whole batch. Statistics cover all ranks.

    Returns:
        The float32 loss: a scalar, or `(B,)` for "none", with 0 for an excluded anchor. With `return_stats`,
        the loss and a `TripletStats`.

    Example:
        >>> embeddings = torch.tensor([[0.0], [2.0], [3.0], [7.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> fusedloss.batch_hard_triplet_loss(embeddings, labels, margin=0.5, reduction="none").tolist()
        [0.0, 1.5, 3.5, 0.0]
        >>> loss, stats = fusedloss.batch_hard_triplet_loss(embeddings, labels, margin=0.5, return_stats=True)
        >>> loss.item(), stats.active.item()
        (1.25, 2)
    """
    pairing = check_pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    options = make_batch_hard_options(margin, soft, lone_anchors, reduction)
    return_stats = check_flag("return_stats", return_stats)

    if should_use_reference("batch_hard_triplet_loss", embeddings, ref_embeddings):
        return reference.batch_hard_triplet_loss(
            margin=margin,
            soft=soft,
            lone_anchors=lone_anchors,
            reduction=reduction,
            return_stats=return_stats,
            **get_reference_kwargs(pairing),
        )
    return _compute_fused_loss(pairing, options, return_stats)


def mine_batch_hard(
    embeddings: Tensor,
    labels: Tensor,
    *,
    distance: Distance = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each anchor's farthest positive and nearest negative, as `batch_hard_triplet_loss` mines them.

    Args:
        embeddings: `(B, D)`. Every row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        distance: "euclidean", "squared" or "cosine".
        normalize: scale rows to unit length first.
        ref_embeddings: `(R, D)`. Candidates come from these rows instead of the batch.
        ref_labels: `(R,)` or `(R, 1)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % R` of `ref_embeddings`, which is excluded from its candidates.
        group: a process group; candidates come from all its ranks, and are numbered in rank order.

    Returns:
        The positives' and the negatives' indices among the candidates, each `(B,)` and int64, with -1 where there is
        none. Ties go to the lowest index.

    Example:
        >>> embeddings = torch.tensor([[0.0], [2.0], [3.0], [7.0]])
        >>> positives, negatives = fusedloss.mine_batch_hard(embeddings, torch.tensor([0, 0, 0, 1]))
        >>> positives.tolist(), negatives.tolist()
        ([2, 0, 0, -1], [3, 3, 3, 2])
    """
    pairing = check_pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)

    if should_use_reference("mine_batch_hard", embeddings, ref_embeddings):
        return reference.mine_batch_hard(**get_reference_kwargs(pairing))
    return _mine_fused(make_labeled_batch(pairing))


def make_batch_hard_options(margin: float, soft: bool, lone_anchors: str, reduction: str) -> BatchHardOptions:
    """Check the options of `batch_hard_triplet_loss`, and return them as the kernels take them."""
    return BatchHardOptions(
        margin=check_number("margin", margin),
        soft=check_flag("soft", soft),
        include_lone_anchors=check_choice("lone_anchors", lone_anchors, LONE_ANCHORS) == "zero",
        reduction=check_choice("reduction", reduction, ANCHOR_REDUCTIONS),
    )


def _compute_fused_loss(
    pairing: Pairing, options: BatchHardOptions, return_stats: bool
) -> Tensor | tuple[Tensor, TripletStats]:
    loss, table = apply_batch_function(BatchHard, pairing, options)
    return (loss, _compute_stats(AnchorTable(*table.unbind()), pairing.group)) if return_stats else loss


def _compute_stats(table: AnchorTable, group: ProcessGroup | None) -> TripletStats:
    """Reduce `table` to statistics over the anchors of all ranks of `group`."""
    fields = torch.stack([table.is_valid, table.term > 0, table.positive_distance, table.negative_distance])
    valid_count, active_count, positive_sum, negative_sum = sum_over_anchors(fields, group)
    denominator = valid_count.clamp_min(1)
    return TripletStats(
        valid=valid_count.long(),
        active=active_count.long(),
        positive_distance=(positive_sum / denominator).float(),
        negative_distance=(negative_sum / denominator).float(),
    )


def _mine_fused(batch: LabeledBatch) -> tuple[Tensor, Tensor]:
    ref_embeddings = None if batch.ref_embeddings is None else batch.ref_embeddings.detach()
    detached_batch = batch._replace(embeddings=batch.embeddings.detach(), ref_embeddings=ref_embeddings)
    mined_indices = compute_mined_indices(detached_batch)
    return mined_indices[0], mined_indices[1]
