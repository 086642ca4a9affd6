"""The option `shift`: position `t` predicts `target[..., t + shift]`, and the last `shift` positions are ignored."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusedloss.flags import is_integral


def check_shift(shift: Any) -> int:
    """Return `shift` as a number of positions. Raise unless it is a boolean or a non-negative integer."""
    if not is_integral(shift):
        raise TypeError(f"shift is {shift!r}, but must be a boolean or an integer")
    if shift < 0:
        raise ValueError(f"shift is {shift}, but must not be negative")
    return int(shift)


def shift_targets(target: Tensor, shift: int, ignore_index: int) -> Tensor:
    """Move `target`, `(..., T)`, left by `shift` positions, and fill the end with `ignore_index`."""
    if shift is False or check_shift(shift) == 0:
        return target
    if target.dim() == 0:
        raise ValueError(f"shift is {shift}, but must be 0 for a single token, which has no sequence dimension")
    position_count = min(int(shift), target.shape[-1])
    return F.pad(target.long(), (0, position_count), value=ignore_index)[..., position_count:]


def shift_score_ids(score_ids: Tensor, shift: int) -> Tensor:
    """Move `score_ids`, `(..., T, K)`, with the targets. The ids that wrap around belong to ignored positions."""
    return score_ids.roll(-min(int(shift), score_ids.shape[-2]), -2) if shift else score_ids
