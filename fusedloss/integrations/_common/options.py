"""The options that `patch_causal_lm`, `patch_seq2seq_lm` and `patch_masked_lm` store on a model."""

from typing import Any, NamedTuple

from fusedloss.types import Tail


class PatchOptions(NamedTuple):
    """Pickles of patched models refer to this class by its path, and to its fields by position."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    workspace_mib: float | None = None
    return_logits: bool = True
    tail: Tail = "exact"

    @property
    def modifies_loss(self) -> bool:
        """Whether the loss differs from the unpatched model's cross-entropy."""
        return self.label_smoothing > 0 or self.z_loss > 0


def get_patch_options(model: Any) -> PatchOptions:
    """Return the options of `model`, or the defaults if it is not patched."""
    return getattr(model, "_fusedloss_options", PatchOptions())
