"""Reference implementations of batch-hard mining and its triplet loss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import (
    apply_reduction,
    check_no_group,
    make_pair_masks,
    map_row_blocks,
    row_distances,
    unit_rows,
    upcast,
)
from fusedloss.stats import TripletStats
from fusedloss.types import AnchorReduction, Distance, LoneAnchors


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
    """Return the indices of each anchor's farthest positive and nearest negative, with -1 where there is none."""
    check_no_group(group)
    check_flag("normalize", normalize)
    if ref_embeddings is None or ref_labels is None:
        ref_embeddings, ref_labels, ref_offset = embeddings, labels, 0
    if ref_embeddings.shape[0] == 0:
        positive, negative = embeddings.new_full((2, embeddings.shape[0]), -1, dtype=torch.int64)
        return positive, negative
    anchors, candidates = upcast(embeddings.detach(), ref_embeddings.detach())
    if normalize or distance == "cosine":
        anchors, candidates = unit_rows(anchors), unit_rows(candidates)

    def mine_block(rows: slice) -> tuple[Tensor, Tensor]:
        # Use differences: with a matmul, cancellation would make near rows indistinguishable, even in float64.
        squared = torch.cdist(anchors[rows], candidates, compute_mode="donot_use_mm_for_euclid_dist").square()
        if distance == "cosine":  # a zero candidate counts as orthogonal, so its squared distance is 2 instead of 1
            squared = squared + ~candidates.any(1)
        if normalize or distance == "cosine":  # a zero anchor is equidistant from all unit rows: round to exact ties
            squared = squared.where(anchors[rows].any(1, keepdim=True), squared.round())
        squared = squared.where(squared.isfinite(), math.nan)  # argmax and argmin select NaN, so it reaches the loss
        is_positive, is_negative = make_pair_masks(labels, rows, ref_labels, ref_offset)
        return (
            squared.where(is_positive, -math.inf).argmax(1).where(is_positive.any(1), -1),
            squared.where(is_negative, math.inf).argmin(1).where(is_negative.any(1), -1),
        )

    positive, negative = map_row_blocks(mine_block, anchors.shape[0], candidates.shape[0])
    return positive, negative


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
    mined: tuple[Tensor, Tensor] | None = None,
) -> Tensor | tuple[Tensor, TripletStats]:
    """Compute `fusedloss.batch_hard_triplet_loss` in eager PyTorch.

    `mined` replaces the mining with given indices of the positives and negatives. Use it to compare the loss with that
    of an implementation that may break near-ties differently.
    """
    check_no_group(group)
    check_flag("soft", soft)
    check_flag("return_stats", return_stats)
    positive, negative = mined or mine_batch_hard(
        embeddings,
        labels,
        distance=distance,
        normalize=normalize,
        ref_embeddings=ref_embeddings,
        ref_labels=ref_labels,
        ref_offset=ref_offset,
    )
    anchors, ref_embeddings = upcast(embeddings, ref_embeddings)
    candidates = F.pad(anchors if ref_embeddings is None else ref_embeddings, (0, 0, 0, 1))  # a row for index -1
    is_valid = (negative >= 0) & ((positive >= 0) | (lone_anchors == "zero"))

    def compute_mined_distances(index: Tensor) -> Tensor:
        mask = is_valid & (index >= 0)
        anchor_rows, mined_rows = anchors.where(mask[:, None], 0), candidates[index].where(mask[:, None], 0)
        return row_distances(anchor_rows, mined_rows, distance, normalize).where(mask, 0)

    d_ap, d_an = compute_mined_distances(positive), compute_mined_distances(negative)
    terms = (F.softplus if soft else F.relu)(d_ap - d_an + margin).where(is_valid, 0)
    valid_count, active_count = is_valid.sum(), (terms > 0).sum()
    denominator = (active_count if reduction == "mean_nonzero" else valid_count).clamp(min=1)
    loss = apply_reduction(terms, reduction, denominator)
    if not return_stats:
        return loss
    mean_distances = (apply_reduction(distances.detach(), "mean", valid_count) for distances in (d_ap, d_an))
    return loss, TripletStats(valid_count, active_count, *mean_distances)
