"""Miners that do not materialize the distance matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_metric_learning.distances import CosineSimilarity, LpDistance
from pytorch_metric_learning.miners import BatchHardMiner as OriginalBatchHardMiner
from pytorch_metric_learning.miners import MultiSimilarityMiner as OriginalMultiSimilarityMiner
from pytorch_metric_learning.miners import PairMarginMiner as OriginalPairMarginMiner
from pytorch_metric_learning.miners import TripletMarginMiner as OriginalTripletMarginMiner
from pytorch_metric_learning.types import IndicesTuple, PairIndices, TripletIndices
from torch import Tensor

from fusedloss.dispatch import warn_not_fused
from fusedloss.functional.batch_hard import mine_batch_hard
from fusedloss.integrations.pytorch_metric_learning import _settings as settings
from fusedloss.integrations.pytorch_metric_learning._batch import Batch, list_all_pairs
from fusedloss.integrations.pytorch_metric_learning._forward import FusedForward
from fusedloss.integrations.pytorch_metric_learning._migration import MinerMigration
from fusedloss.integrations.pytorch_metric_learning._tuples import (
    DeferredIndices,
    HardestTriplets,
    Mining,
    Selection,
    Snapshot,
    resolve_pairs,
)
from fusedloss.kernels.runtime.compat import disable_compile


class _FusedMiner(FusedForward, MinerMigration):
    """Base of the miners. It converts the arguments of `forward` to a `Batch`."""

    @disable_compile  # neither a `Selection` nor a data-dependent count can be traced
    def forward(  # type: ignore[override]
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        **kwargs: Tensor | None,
    ) -> Any:
        return super().forward(embeddings, labels, indices_tuple, ref_emb, ref_labels, **kwargs)

    def _mine_batch(self, batch: Batch) -> Any:
        """Return the `indices_tuple` mined from `batch`, or raise `NotFused`."""
        raise NotImplementedError

    def _run_fused(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor | None, ref_labels: Tensor | None
    ) -> Any:
        if labels is None:
            raise ValueError(f"labels is None, but {type(self).__name__} requires labels")
        batch, mining = resolve_pairs(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        settings.require(mining is None, "its indices_tuple is another miner's result")
        return self._mine_batch(batch)


class BatchHardMiner(_FusedMiner, OriginalBatchHardMiner):
    """Mines each anchor's farthest positive and nearest negative. Counting triplets synchronizes with the device."""

    def _mine_batch(self, batch: Batch) -> HardestTriplets:
        settings.require(self.allowed_pos_range is None and self.allowed_neg_range is None, "it has an allowed range")
        settings.require(
            self.pos_strategy == self.neg_strategy == "hard", "its pos_strategy or neg_strategy is not 'hard'"
        )
        distance, normalize = settings.get_distance(self)
        positives, negatives = mine_batch_hard(**batch._asdict(), distance=distance, normalize=normalize)
        (anchors,) = torch.where((positives >= 0) & (negatives >= 0))
        return HardestTriplets(anchors, positives[anchors], negatives[anchors])


class _DeferredMiner(_FusedMiner):
    """Defers the mining to the loss's kernel. The library lists the indices if other code reads them."""

    tuples_per_anchor: Any
    _indices_type: type = PairIndices

    def _get_mining(self) -> Mining:
        """Return the current settings, or raise `NotFused`."""
        raise NotImplementedError

    def _mine_batch(self, batch: Batch) -> DeferredIndices:
        settings.require(self.tuples_per_anchor is None, "its tuples_per_anchor is set")
        return DeferredIndices(_MinedSelection(batch, self._get_mining(), self._indices_type))


class MultiSimilarityMiner(_DeferredMiner, OriginalMultiSimilarityMiner):
    """Mines the pairs within `epsilon` of the anchor's hardest pair of the other kind."""

    def _get_mining(self) -> Mining:
        settings.require_cosine(self)
        epsilon = settings.get_number(self, "epsilon")
        return Mining(OriginalMultiSimilarityMiner, (epsilon,), settings.get_distance(self), {"mining_margin": epsilon})


class PairMarginMiner(_DeferredMiner, OriginalPairMarginMiner):
    """Mines the positive pairs that are farther than `pos_margin`, and the negative pairs nearer than `neg_margin`."""

    def _get_mining(self) -> Mining:
        margins = settings.get_number(self, "pos_margin"), settings.get_number(self, "neg_margin")
        pos_distance, neg_distance = settings.get_margin_distances(self)
        options = {"positive_mining_margin": pos_distance, "mining_margin": neg_distance}
        return Mining(OriginalPairMarginMiner, margins, settings.get_distance(self), options)


class TripletMarginMiner(_DeferredMiner, OriginalTripletMarginMiner):
    """Mines triplets by comparing the negative's distance minus the positive's with `margin` and with 0."""

    _indices_type = TripletIndices

    def _get_mining(self) -> Mining:
        margin, triplets = settings.get_number(self, "margin"), self.type_of_triplets
        options = {"mining_margin": margin, "triplets": triplets}
        return Mining(OriginalTripletMarginMiner, (margin, triplets), settings.get_distance(self), options)


class _MinedSelection(Selection):
    """The pairs or triplets that `mining` selects. It copies `batch`, which the caller may modify."""

    mining: Mining

    def __init__(self, batch: Batch, mining: Mining, indices_type: type) -> None:
        self.mining, self.indices_type = mining, indices_type
        with torch.inference_mode(False):  # an inference tensor cannot be saved for backward
            self.anchors = Snapshot(batch.embeddings)
            self.references = None if batch.ref_embeddings is None else Snapshot(batch.ref_embeddings)
            copied_batch = batch._replace(
                embeddings=self.anchors.values,
                labels=batch.labels.clone(),
                ref_embeddings=None if self.references is None else self.references.values,
                ref_labels=None if batch.ref_labels is None else batch.ref_labels.clone(),
            )
        super().__init__(copied_batch)

    def list_indices(self) -> IndicesTuple:
        kind = "pairs" if self.indices_type is PairIndices else "triplets"
        warn_not_fused(self.mining.miner_type.__name__, f"its {kind} are read")
        return _list_pairs(self.mining, self.batch)

    def bind_embeddings(self, embeddings: Tensor, ref_emb: Tensor | None) -> Batch | None:
        if not self.anchors.matches(embeddings):
            return None
        candidates = embeddings if ref_emb is None else ref_emb
        if self.references is None:
            return super().bind_embeddings(embeddings, None) if candidates is embeddings else None
        if not self.references.matches(candidates):
            return None
        # Backward reads the references again. By then the caller may have overwritten them, unless they require grad.
        return super().bind_embeddings(embeddings, candidates if candidates.requires_grad else self.references.values)


def _list_pairs(mining: Mining, batch: Batch) -> IndicesTuple:
    """Run the library's miner on `batch` in float32, as the kernel does. Pickles of version 0.3 name this function."""
    distance, normalize = mining.distance
    lp_distance = LpDistance(normalize_embeddings=normalize, power=2 if distance == "squared" else 1)
    miner = mining.miner_type(*mining.arguments, distance=CosineSimilarity() if distance == "cosine" else lp_distance)
    ref_emb = None if batch.ref_embeddings is None else batch.ref_embeddings.float()
    with torch.autocast(batch.embeddings.device.type, enabled=False):
        return miner(batch.embeddings.float(), batch.labels, list_all_pairs(batch), ref_emb, batch.ref_labels)
