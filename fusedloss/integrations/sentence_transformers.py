"""sentence-transformers' ranking and batch triplet losses, on fused kernels.

Each class inherits its constructor, defaults and model-card entry from the library's class of the same name, and
falls back to that class for any setting that the kernels do not support. As in the library, a column is one text
field of the dataset: for the ranking losses, the queries, the positives, or one hard negative for each query.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sentence_transformers.sentence_transformer import losses as originals
from sentence_transformers.sentence_transformer.losses import BatchHardTripletLossDistanceFunction
from sentence_transformers.util import cos_sim, dot_score
from torch import Tensor

import fusedloss
from fusedloss.dispatch import get_fallback_reason, warn_not_fused
from fusedloss.functional.info_nce_directions import SAME_TYPE_DIRECTIONS, compute_multi_direction_loss
from fusedloss.integrations import NotFusedWarning
from fusedloss.integrations._common.versions import require_version
from fusedloss.types import Distance

require_version("sentence-transformers", (6, 4))  # earlier batch-hard losses differ on a batch of one class

__all__ = [
    "BatchAllTripletLoss",
    "BatchHardSoftMarginTripletLoss",
    "BatchHardTripletLoss",
    "BatchHardTripletLossDistanceFunction",
    "BatchSemiHardTripletLoss",
    "CachedMultipleNegativesRankingLoss",
    "MultipleNegativesRankingLoss",
]


class _FallbackWarningMixin:
    _warned = False

    def _warn_once(self, reason: str) -> None:
        """Warn that an unsupported setting, described by `reason`, causes a fallback. Each instance warns once."""
        if not self._warned:
            self._warned = True
            warnings.warn(f"{type(self).__name__} runs unfused: {reason}", NotFusedWarning, stacklevel=3)


class _RankingLoss(_FallbackWarningMixin):
    """Base of the uncached and the cached ranking loss. The library's classes set the attributes below."""

    temperature: Any
    similarity_fct: Any
    gather_across_devices: Any
    directions: Any
    partition_mode: Any
    hardness_mode: Any
    hardness_strength: Any

    def _check_fusable(self, *embeddings: Tensor) -> bool:
        """Return whether the kernels support `embeddings` and this loss's settings. Warn if they do not."""
        if reason := get_fallback_reason(*embeddings):
            warn_not_fused(type(self).__name__, reason)
        elif self.similarity_fct not in (cos_sim, dot_score):
            self._warn_once("its similarity_fct is neither cos_sim nor dot_score")
        elif self.partition_mode != "joint" and not SAME_TYPE_DIRECTIONS.isdisjoint(self.directions):
            self._warn_once("its directions include query_to_query or doc_to_doc, but its partition_mode is not joint")
        elif self.hardness_mode is not None and isinstance(self.hardness_strength, Tensor):
            self._warn_once("its hardness_strength is a tensor")
        elif len({len(column) for column in embeddings}) > 1 and self._needs_equal_columns():
            self._warn_once("its columns differ in length, and it has a hardness_mode or several joint directions")
        else:
            return True
        return False

    def _needs_equal_columns(self) -> bool:
        return self.hardness_mode is not None or (self.partition_mode == "joint" and len(self.directions) > 1)

    def _compute_fused_loss(self, queries: Tensor, *documents: Tensor) -> Tensor:
        """Return the InfoNCE loss of `queries` against `documents`: the positives, then the hard negatives."""
        if any(column.dtype != queries.dtype for column in documents):  # the library accepts that
            queries, documents = queries.float(), tuple(column.float() for column in documents)
        temperature, is_distributed = self.temperature, dist.is_available() and dist.is_initialized()
        return compute_multi_direction_loss(
            queries,
            *documents,
            directions=self.directions,
            is_joint=self.partition_mode == "joint",
            temperature=temperature.to(queries.device) if isinstance(temperature, Tensor) else temperature,
            normalize=self.similarity_fct is cos_sim,
            hardness=self._get_hardness("all_negatives", "in_batch_negatives"),
            own_hardness=self._get_hardness("all_negatives", "hard_negatives"),
            group=dist.group.WORLD if self.gather_across_devices and is_distributed else None,
        )

    def _get_hardness(self, *modes: str) -> float:
        """Return `hardness_strength` if `hardness_mode` is one of `modes`, and otherwise 0."""
        return float(self.hardness_strength) if self.hardness_mode in modes and self.hardness_strength > 0 else 0.0


class MultipleNegativesRankingLoss(_RankingLoss, originals.MultipleNegativesRankingLoss):
    """The cross-entropy of each query's positive, under a softmax over the batch's positives and hard negatives."""

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor) -> Tensor:
        if len(embeddings) >= 2 and self._check_fusable(*embeddings):  # the library raises for fewer columns
            return self._compute_fused_loss(*embeddings)
        return super().compute_loss_from_embeddings(embeddings, labels)


class CachedMultipleNegativesRankingLoss(_RankingLoss, originals.CachedMultipleNegativesRankingLoss):
    """`MultipleNegativesRankingLoss` with the model run on mini-batches. The loss takes the full batch in one call."""

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """Return the loss of `reps`, which holds the embeddings of each column's mini-batches.

        `with_backward` also accumulates their `grad`, which `MatryoshkaLoss` reads when it wraps this method.
        """
        columns = [torch.cat(column) for column in reps]
        if not self._check_fusable(*columns):
            return super().calculate_loss(reps, labels, with_backward=with_backward)
        loss = self._compute_fused_loss(*columns)
        if with_backward:
            loss.backward()
            return loss.detach()
        return loss


class _BatchTripletLoss(_FallbackWarningMixin, torch.nn.Module):
    """Base of the batch triplet losses. Before sentence-transformers 6.4, their `model` was `sentence_embedder`."""

    distance_metric: Any
    _compute_fused_loss: Callable[[Tensor, Tensor, Distance], Tensor]  # (embeddings, labels, distance)

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor) -> Tensor:
        distance = _get_distance_name(self.distance_metric)
        if reason := get_fallback_reason(embeddings[0]):
            warn_not_fused(type(self).__name__, reason)
        elif distance is None:
            self._warn_once("its distance_metric is not a function of BatchHardTripletLossDistanceFunction")
        else:
            return self._compute_fused_loss(embeddings[0], labels.flatten(), distance)
        return super().compute_loss_from_embeddings(embeddings, labels)  # type: ignore[misc]

    def __setstate__(self, state: dict[str, Any]) -> None:
        for attributes in state, state["_modules"]:
            if "sentence_embedder" in attributes:
                attributes["model"] = attributes.pop("sentence_embedder")
        super().__setstate__(state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        legacy_prefix = f"{prefix}sentence_embedder."
        for key in [key for key in state_dict if key.startswith(legacy_prefix)]:
            state_dict[f"{prefix}model.{key.removeprefix(legacy_prefix)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class BatchHardTripletLoss(_BatchTripletLoss, originals.BatchHardTripletLoss):
    """The triplet loss of each sentence with its farthest positive and nearest negative."""

    def _compute_fused_loss(self, embeddings: Tensor, labels: Tensor, distance: Distance) -> Any:
        return fusedloss.batch_hard_triplet_loss(
            embeddings, labels, margin=self.triplet_margin, lone_anchors="zero", distance=distance
        )


class BatchHardSoftMarginTripletLoss(_BatchTripletLoss, originals.BatchHardSoftMarginTripletLoss):
    """The batch-hard triplet loss with a softplus instead of the hinge and margin."""

    def _compute_fused_loss(self, embeddings: Tensor, labels: Tensor, distance: Distance) -> Any:
        return fusedloss.batch_hard_triplet_loss(
            embeddings, labels, margin=0.0, soft=True, lone_anchors="zero", distance=distance
        )


class BatchSemiHardTripletLoss(_BatchTripletLoss, originals.BatchSemiHardTripletLoss):
    """The triplet loss of each positive pair with the nearest negative that is farther than the positive."""

    def _compute_fused_loss(self, embeddings: Tensor, labels: Tensor, distance: Distance) -> Tensor:
        if len(labels) == len(embeddings) > 1 and (labels == labels[0]).all():
            # With one class, the library sets each negative distance to 0: a term is `relu(d_ap + margin)`.
            return max(self.margin, 0) + fusedloss.batch_contrastive_loss(
                embeddings, labels, positive_margin=max(-self.margin, 0), squared=False, distance=distance
            )
        return fusedloss.semi_hard_triplet_loss(embeddings, labels, margin=self.margin, distance=distance)


class BatchAllTripletLoss(_BatchTripletLoss, originals.BatchAllTripletLoss):
    """The mean over all triplets that violate the margin."""

    def _compute_fused_loss(self, embeddings: Tensor, labels: Tensor, distance: Distance) -> Any:
        return fusedloss.batch_all_triplet_loss(embeddings, labels, margin=self.triplet_margin, distance=distance)


def _get_distance_name(metric: Any) -> Distance | None:
    """Return the kernels' `distance` argument for the function `metric`, or None if they have no equivalent."""
    functions = BatchHardTripletLossDistanceFunction
    if isinstance(metric, functools.partial) and metric.func is functions.euclidean_distance:
        return "squared" if metric.keywords.get("squared") else "euclidean"
    if metric is functions.euclidean_distance:
        return "euclidean"
    return "cosine" if metric is functions.cosine_distance else None
