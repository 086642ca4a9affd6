"""The reference implementation of token statistics on materialized logits, whose classes are on the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import check_no_group, mask_nonpositive, upcast
from fusedloss.reference.cross_entropy import resolve_ignore_index, scale_and_cap
from fusedloss.shift import shift_targets
from fusedloss.stats import TokenStats


def divide_by_temperature(logits: Tensor, temperature: float | Tensor, is_valid: Tensor) -> Tensor:
    """Divide `logits`, `(..., V)`, by a number or by each token's value, which is not read unless `is_valid`."""
    if isinstance(temperature, Tensor):
        temperature = mask_nonpositive(temperature.to(logits.dtype)).where(is_valid, 1).unsqueeze(-1)
    return logits / temperature


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    shift: int = False,
    inplace_backward: bool = False,
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
) -> TokenStats:
    """Compute `fusedloss.token_stats` in eager PyTorch.

    The sum of exponentials excludes the predicted class, which preserves the precision of confident tokens.
    `inplace_backward` has no effect, and neither has `vocab_range`, since `group` must be None.
    """
    check_no_group(group)
    check_flag("inplace_backward", inplace_backward)
    (logits,) = upcast(logits)
    ignore_index = resolve_ignore_index(ignore_index)
    target = shift_targets(target.long(), shift, ignore_index)
    is_valid = target != ignore_index
    logits = scale_and_cap(logits.where(is_valid.unsqueeze(-1), 0), logit_scale, softcap)
    logits = divide_by_temperature(logits, temperature, is_valid)

    max_logit, prediction = logits.max(-1, keepdim=True)
    is_predicted = torch.arange(logits.shape[-1], device=logits.device) == prediction
    shifted_logits = (logits - max_logit).where(~is_predicted, 0)
    log_shifted_sum = shifted_logits.exp().where(~is_predicted, 0).sum(-1, keepdim=True).log1p()
    log_probs = (shifted_logits - log_shifted_sum).where(max_logit.isfinite(), torch.nan)

    flat_arguments = log_probs.reshape(-1, logits.shape[-1]), target.flatten()
    log_prob = -F.nll_loss(*flat_arguments, ignore_index=ignore_index, reduction="none").reshape(target.shape)
    entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(-1)
    return TokenStats(
        log_prob.where(is_valid, 0),
        entropy.where(is_valid, 0),
        (max_logit + log_shifted_sum).squeeze(-1).where(is_valid, 0),
        prediction.squeeze(-1).where(is_valid, -1),
    )
