"""`support_ids`: normalizes log-probabilities over each token's listed classes, as after top-k or top-p sampling.

The head computes the log-probabilities of those classes over the whole vocabulary, as it does for `score_ids`.
Subtracting the log of their total probability then normalizes them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.support import SupportNormalization, mark_support_slots


class Support(NamedTuple):
    """The union of each token's `support_ids` and `score_ids`. A slot is an index into the last dimension of `ids`."""

    ids: Tensor  # these two are as in `SupportSlots`, with the slots of both arguments
    is_alternative: Tensor
    score_slots: Tensor | None  # the shape of `score_ids`: the slot of each, or -1 for padding and for ignored tokens


def merge_support(support_ids: Tensor, score_ids: Tensor | None, target: Tensor, ignore_index: int) -> Support:
    """Merge the ids, which must already be shifted like `target`."""
    ids = support_ids.long() if score_ids is None else torch.cat([support_ids.long(), score_ids.long()], -1)
    ids, source_slots = ids.sort(dim=-1, stable=True)  # so a class that both have comes from `support_ids` first
    slots = mark_support_slots(ids, source_slots, support_ids.shape[-1], target, ignore_index)
    score_slots = None
    if score_ids is not None:
        score_slots = torch.searchsorted(ids.contiguous(), score_ids.long().contiguous())
        score_slots = score_slots.where((score_ids >= 0) & (target.long() != ignore_index).unsqueeze(-1), -1)
    return Support(slots.ids, slots.is_alternative, score_slots)


def normalize_over_support(support: Support, log_prob: Tensor, slot_log_probs: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the target's `log_prob` and the scores, normalized over `support`. Each slot has a log-probability."""
    support_log_prob, log_mass = SupportNormalization.apply(log_prob, slot_log_probs, support.is_alternative)
    if support.score_slots is None:
        return support_log_prob, None
    scores = slot_log_probs.gather(-1, support.score_slots.clamp(min=0))
    return support_log_prob, (scores - log_mass.unsqueeze(-1)).where(support.score_slots >= 0, 0)
