"""Losses over the pairs or triplets of a batch: all of them, or those that a fused miner has selected."""

from typing import Any

import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses as originals
from pytorch_metric_learning.types import LossDict, PairIndices
from torch import Tensor

from fusedloss.functional.all_pairs import batch_all_triplet_loss, batch_contrastive_loss, supcon_loss
from fusedloss.functional.given_pairs import contrastive_loss
from fusedloss.functional.similarity import circle_loss, multi_similarity_loss, nt_xent_loss
from fusedloss.integrations.pytorch_metric_learning import _settings as settings
from fusedloss.integrations.pytorch_metric_learning._batch import Batch
from fusedloss.integrations.pytorch_metric_learning._forward import FusedForward
from fusedloss.integrations.pytorch_metric_learning._migration import (
    AnchorLossMigration,
    CircleLossMigration,
    PairLossMigration,
)
from fusedloss.integrations.pytorch_metric_learning._tuples import HardestTriplets, Mining, resolve_pairs
from fusedloss.reference.common import unit_rows


class _PairLoss(FusedForward, PairLossMigration):
    """Base of the losses. It selects one of the `_compute_*_loss` methods by the type of `indices_tuple`."""

    reducer: Any
    pair_loss: Any
    _term_names: tuple[str, ...] = ("loss",)  # the keys of the library's `LossDict`, each with its own reducer
    _miner_name: str | None = None  # the miner whose selection this loss's kernel can make

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any) -> Tensor:
        """Return the loss over all pairs of `batch`. With a `_miner_name`, it also takes `Mining.options` as keywords.

        `reduction` is "mean", "mean_nonzero" or "sum", with the semantics of the library's reducers.
        """
        raise NotImplementedError

    def _get_mining_options(self, mining: Mining) -> dict[str, Any]:
        """Return `mining.options`, or raise `NotFused` if this loss's kernel cannot make that selection."""
        miner_name = mining.miner_type.__name__
        settings.require(miner_name == self._miner_name, f"it is not fused with {miner_name}")
        settings.require(mining.distance == settings.get_distance(self), f"its distance differs from {miner_name}'s")
        return mining.options

    def _compute_triplet_terms(self, anchors: Tensor, positives: Tensor, negatives: Tensor) -> LossDict:
        """Return the unreduced losses of the triplets whose embeddings are `anchors`, `positives` and `negatives`.

        The library's `pair_loss` receives a `(triplet_count, 2)` distance matrix: positives, then negatives.
        """
        columns = [self._compute_pairwise_values(anchors, other) for other in (positives, negatives)]
        rows = torch.arange(len(anchors), device=anchors.device)
        pairs = PairIndices(rows, torch.zeros_like(rows), rows, torch.ones_like(rows))
        return self.pair_loss(torch.stack(columns, dim=1), pairs)

    def _compute_pairwise_values(self, first: Tensor, second: Tensor) -> Tensor:
        """Return `self.distance.pairwise(first, second)`, which for a cosine is the similarity, not a distance.

        The float32 values are cast to float64, so that small terms derived from them stay above 0.
        """
        distance, normalize = settings.get_distance(self)
        if normalize and distance != "cosine":
            first, second = unit_rows(first), unit_rows(second)
        # The contrastive loss of a similar pair is its distance.
        is_similar = torch.ones(len(first), dtype=torch.bool, device=first.device)
        distances = contrastive_loss(first, second, is_similar, squared=False, distance=distance, reduction="none")
        return 1 - distances.double() if distance == "cosine" else distances.double()

    def _run_fused(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor | None, ref_labels: Tensor | None
    ) -> Tensor:
        reduction = settings.get_reduction(self, self._term_names)
        if type(indices_tuple) is HardestTriplets:
            return self._compute_triplets_loss(embeddings, ref_emb, indices_tuple)

        batch, mining = resolve_pairs(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        kernel_reduction = "sum" if reduction == "batch_mean" else reduction
        mining_options = {} if mining is None else self._get_mining_options(mining)
        loss = self._compute_all_pairs_loss(batch, kernel_reduction, **mining_options)
        return loss / max(len(embeddings), 1) if reduction == "batch_mean" else loss

    def _compute_triplets_loss(self, embeddings: Tensor, ref_emb: Tensor | None, triplets: HardestTriplets) -> Tensor:
        """Return the loss over `triplets`, whose positives and negatives index `ref_emb` if it is given."""
        anchors = embeddings.float()  # so that each row's gradient accumulates in float32
        candidates = anchors if ref_emb is None or ref_emb is embeddings else ref_emb.float()
        terms = self._compute_triplet_terms(
            anchors[triplets.anchors], candidates[triplets.positives], candidates[triplets.negatives]
        )
        nan_or_zero = 0 * sum(term["losses"].detach().sum() for term in terms.values())  # AvgNonZeroReducer omits NaN
        return (self.reducer(terms, anchors, None) + nan_or_zero).float()


class TripletMarginLoss(_PairLoss, originals.TripletMarginLoss):
    """The hinge loss over all triplets, or over those of `BatchHardMiner` or `TripletMarginMiner`."""

    _miner_name = "TripletMarginMiner"

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any, **mining_options: Any) -> Any:
        settings.require(not (self.swap or self.smooth_loss), "swap and smooth_loss are fused only with BatchHardMiner")
        settings.require(mining_options or self.triplets_per_anchor == "all", "it samples triplets_per_anchor")
        margin, (distance, normalize) = settings.get_number(self, "margin", minimum=0), settings.get_distance(self)
        return batch_all_triplet_loss(
            **batch._asdict(),
            margin=margin,
            reduction=reduction,
            distance=distance,
            normalize=normalize,
            **mining_options,
        )

    def _compute_triplet_terms(self, anchors: Tensor, positives: Tensor, negatives: Tensor) -> LossDict:
        ap_distance = self._compute_pairwise_values(anchors, positives)
        violation = self.distance.margin(ap_distance, self._compute_pairwise_values(anchors, negatives))
        if self.swap:
            swapped_violation = self.distance.margin(ap_distance, self._compute_pairwise_values(positives, negatives))
            violation = torch.maximum(violation, swapped_violation)
        losses = (F.softplus if self.smooth_loss else F.relu)(violation + self.margin)
        return {"loss": {"losses": losses, "indices": torch.arange(len(losses), device=losses.device)}}


class ContrastiveLoss(_PairLoss, originals.ContrastiveLoss):
    """Penalizes positive distances above `pos_margin` and negative distances below `neg_margin`."""

    _term_names = "pos_loss", "neg_loss"
    _miner_name = "PairMarginMiner"

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any, **mining_options: Any) -> Tensor:
        distance, normalize = settings.get_distance(self)
        pos_margin, neg_margin = settings.get_margin_distances(self)
        return batch_contrastive_loss(
            **batch._asdict(),
            positive_margin=pos_margin,
            margin=neg_margin,
            squared=False,
            reduction=reduction.replace("mean", "balanced"),  # the two terms are reduced separately
            distance=distance,
            normalize=normalize,
            **mining_options,
        )


class SupConLoss(_PairLoss, AnchorLossMigration, originals.SupConLoss):
    """The mean cross-entropy of each anchor's positives, under a softmax over all other rows."""

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any) -> Tensor:
        settings.require_cosine(self)
        temperature = settings.get_temperature(self, batch.embeddings)
        return supcon_loss(**batch._asdict(), temperature=temperature, reduction=reduction)


class NTXentLoss(_PairLoss, originals.NTXentLoss):
    """The cross-entropy of each positive pair, under a softmax over that pair and the anchor's negatives."""

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any) -> Tensor:
        settings.require_cosine(self)
        temperature = settings.get_temperature(self, batch.embeddings)
        # A term is 0 only if its anchor has no negative, and then all terms are 0. So the two means are equal.
        return nt_xent_loss(**batch._asdict(), temperature=temperature, reduction=reduction.removesuffix("_nonzero"))


class MultiSimilarityLoss(_PairLoss, AnchorLossMigration, originals.MultiSimilarityLoss):
    """The sum of a logsumexp over each anchor's positives and one over its negatives. The same kernel mines them."""

    _miner_name = "MultiSimilarityMiner"

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any, **mining_options: Any) -> Tensor:
        settings.require_cosine(self)
        return multi_similarity_loss(
            **batch._asdict(),
            alpha=settings.get_positive_number(self, "alpha"),
            beta=settings.get_positive_number(self, "beta"),
            base=settings.get_number(self, "base"),
            reduction=_exclude_unpaired_anchors(reduction),
            **mining_options,
        )


class CircleLoss(_PairLoss, CircleLossMigration, originals.CircleLoss):
    """Weights each pair by the distance of its similarity from the optimum."""

    _miner_name = "MultiSimilarityMiner"

    def _compute_all_pairs_loss(self, batch: Batch, reduction: Any, **mining_options: Any) -> Tensor:
        settings.require_cosine(self)
        return circle_loss(
            **batch._asdict(),
            margin=settings.get_number(self, "margin"),
            gamma=settings.get_positive_number(self, "gamma"),
            reduction=_exclude_unpaired_anchors(reduction),
            **mining_options,
        )


def _exclude_unpaired_anchors(reduction: Any) -> Any:
    """Return the kernels' equivalent of the library's `reduction`.

    The library has no term for an anchor that lacks the required pairs, while the kernels' "mean" counts that anchor.
    """
    return "mean_nonzero" if reduction == "mean" else reduction
