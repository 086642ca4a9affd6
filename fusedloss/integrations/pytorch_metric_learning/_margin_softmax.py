"""ArcFace, CosFace and the normalized softmax, computed without materializing the matrix of logits."""

import math
from typing import Any

import torch
from pytorch_metric_learning import losses as originals
from pytorch_metric_learning.utils.indexing import convert_to_weights
from torch import Tensor

from fusedloss.functional.margin_softmax import margin_softmax_loss
from fusedloss.integrations.pytorch_metric_learning import _settings as settings
from fusedloss.integrations.pytorch_metric_learning._forward import FusedForward
from fusedloss.integrations.pytorch_metric_learning._migration import MarginSoftmaxMigration

# The originals count every row in a mean. So a label of -100 must raise, as any out-of-range label does.
_UNUSED_LABEL = -(2**31)


class _MarginSoftmax(FusedForward, MarginSoftmaxMigration):
    """Base of the losses, which differ only in the margins and the scale that they pass to `margin_softmax_loss`."""

    weight: Tensor  # (num_classes, embedding_size)

    def _get_margins(self) -> dict[str, Any]:
        """Return the margin arguments of `margin_softmax_loss`."""
        raise NotImplementedError

    def _get_scale(self) -> float:
        return settings.get_positive_number(self, "scale")

    def _run_fused(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor | None, ref_labels: Tensor | None
    ) -> Tensor:
        if labels is None:
            raise ValueError(f"labels is None, but {type(self).__name__} requires labels")
        if ref_emb is not None:
            raise ValueError(f"ref_emb is given, but {type(self).__name__} does not support it")
        options: dict[str, Any] = self._get_margins() | {"scale": self._get_scale(), "ignore_index": _UNUSED_LABEL}
        settings.require_cosine(self)
        reduction = settings.get_reduction(self)
        settings.require(reduction in ("mean", "sum"), "its reducer is neither MeanReducer nor SumReducer")

        if indices_tuple is None:
            return margin_softmax_loss(embeddings, self.weight, labels, reduction=reduction, **options)
        # As in the library, `indices_tuple` only weights each row by how often it occurs there.
        row_losses = margin_softmax_loss(embeddings, self.weight, labels, reduction="none", **options)
        row_losses = row_losses * convert_to_weights(indices_tuple, labels, dtype=torch.float32)
        return row_losses.sum() / (max(len(row_losses), 1) if reduction == "mean" else 1)


class ArcFaceLoss(_MarginSoftmax, originals.ArcFaceLoss):
    """A softmax over cosines to the class centers, with `margin`, in radians, added to the target's angle."""

    def _get_margins(self) -> dict[str, Any]:
        margin = settings.get_number(self, "margin", minimum=0)
        if margin > math.pi:
            raise ValueError(f"margin is {margin}, but must be in radians and at most pi: pass math.radians({margin})")
        return {"arc_margin": margin}


class CosFaceLoss(_MarginSoftmax, originals.CosFaceLoss):
    """A softmax over cosines to the class centers, with `margin` subtracted from the target's cosine."""

    def _get_margins(self) -> dict[str, Any]:
        return {"arc_margin": 0.0, "cos_margin": settings.get_number(self, "margin")}


class NormalizedSoftmaxLoss(_MarginSoftmax, originals.NormalizedSoftmaxLoss):
    """A softmax over cosines to the class centers, divided by `temperature`."""

    def _get_margins(self) -> dict[str, Any]:
        return {"arc_margin": 0.0}

    def _get_scale(self) -> float:
        return 1 / settings.get_positive_number(self, "temperature")
