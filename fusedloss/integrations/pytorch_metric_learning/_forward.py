"""The `forward` of the losses and miners: the kernels if they support the call, and otherwise the library's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedloss.dispatch import warn_not_fused
from fusedloss.integrations.pytorch_metric_learning import _settings as settings
from fusedloss.integrations.pytorch_metric_learning._batch import check_label_arguments


class FusedForward:
    """A mixin that precedes the library's class in the list of bases."""

    def _run_fused(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor | None, ref_labels: Tensor | None
    ) -> Any:
        """Return the result of `forward`, or raise `NotFused`."""
        raise NotImplementedError

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        **kwargs: Tensor | None,
    ) -> Any:
        """Run the kernels, or warn and fall back.

        A tensor in `kwargs`, such as the distance matrix `mat`, causes a fallback.
        """
        try:
            settings.require_fusable(self, embeddings, ref_emb, kwargs)
            check_label_arguments(embeddings, labels, ref_emb, ref_labels)
            return self._run_fused(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        except settings.NotFused as error:
            warn_not_fused(type(self).__name__, error.args[0])
        return super().forward(embeddings, labels, indices_tuple, ref_emb, ref_labels, **kwargs)  # type: ignore[misc]
