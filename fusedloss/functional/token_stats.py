"""`token_stats` on materialized logits."""

import math
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.collectives import all_gather_stack
from fusedloss.autograd.common.function_utils import get_fast_apply
from fusedloss.autograd.common.vocab_parallel import rotate_class_indices
from fusedloss.autograd.cross_entropy import can_overwrite_logits
from fusedloss.autograd.token_stats import TokenStatistics, scan_token_stats_shard
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional import dtensors
from fusedloss.functional.checks import (
    check_and_expand,
    check_count,
    check_floating_tensor,
    check_inplace_backward,
    check_integer_tensor,
    check_ndim,
    check_shape,
    check_token_temperatures,
    check_vocab_range,
    is_dtensor,
)
from fusedloss.functional.cross_entropy import apply_temperature, make_softmax_options
from fusedloss.functional.ranks import compute_checksum, compute_options_checksum, exchange_class_shards
from fusedloss.kernels.cross_entropy.token_stats import TokenStatsInputs
from fusedloss.reference.token_stats import token_stats as reference_token_stats
from fusedloss.shift import check_shift, shift_targets
from fusedloss.stats import TokenStats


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
    """Compute each token's log-probability, entropy, logsumexp and prediction, in one read of the logits.

    `linear_token_stats` computes the same statistics from the hidden states, without materializing the logits.

    Args:
        logits: `(..., V)`, with the classes last. A `DTensor` may be sharded by class and by token, needs no
            `group`, and gives `DTensor` statistics.
        target: class indices, `(...)`.
        temperature: divides the logits last, after scale and cap, as samplers do. It is a number, or a constant
            tensor that broadcasts to `target`, which `shift` does not move. A token gets NaN if its value in that
            tensor is not positive.
        ignore_index: tokens with this target are skipped. `None` means -100.
        logit_scale: multiplies the logits, before `softcap`.
        softcap: replaces each scaled logit `z` with `softcap * tanh(z / softcap)`.
        shift: a boolean or an integer `k >= 0`. Position `t` predicts `target[..., t + k]`, and the last `k` positions
            are ignored.
        inplace_backward: backward overwrites `logits` with their gradient, which saves a tensor of that size.
        group: a process group over which the classes are sharded, as for `cross_entropy`. Every rank returns the
            statistics over all classes.
        vocab_range: with `group`, `(start, total)`, as for `cross_entropy`.

    Returns:
        `TokenStats`, each shaped like `target`. `prediction` is int64, and the others are float32.

    Example:
        >>> logits = torch.tensor([[2.0, 0.0, 0.0], [0.0, 0.0, 2.0]])
        >>> stats = fusedloss.token_stats(logits, torch.tensor([0, 1]))
        >>> stats.log_prob, stats.prediction
        (tensor([-0.2395, -2.2395]), tensor([0, 2]))
    """
    options = make_softmax_options(ignore_index, "none", logit_scale=logit_scale, softcap=softcap)
    if is_dtensor(logits):
        check_flag("inplace_backward", inplace_backward)  # it has no effect, as in `cross_entropy`
        local = dtensors.unwrap_logits("logits", logits, logits.dim() - 1, group, vocab_range)
        kwargs = {"logit_scale": logit_scale, "softcap": softcap}
        return _compute_dtensor_stats(local, target, temperature, check_shift(shift), options.ignore_index, **kwargs)
    check_floating_tensor("logits", logits)
    check_ndim("logits", logits, 1, math.inf, "(..., V)")
    check_count("logits", "classes", logits.shape[-1], 1 if group is None else 0)
    check_integer_tensor("target", target, logits)
    check_shape("target", target, logits.shape[:-1], "one class index for each token")
    check_count("target", "tokens", target.numel())
    inplace_backward = check_inplace_backward(inplace_backward, "logits", logits)
    vocab_range = check_vocab_range(vocab_range, group)
    target = shift_targets(target, shift, options.ignore_index)
    if isinstance(temperature, Tensor):
        inputs = TokenStatsInputs(logits, target, check_token_temperatures(temperature, target), options)
    else:
        inputs = TokenStatsInputs(logits, target, None, apply_temperature(options, temperature))

    if should_use_reference("token_stats", logits):
        return reference_token_stats(
            logits,
            target,
            temperature=temperature,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
            group=group,
        )
    inputs, rank_states = (inputs, None) if group is None else _exchange_states(inputs, group, vocab_range)
    inplace = inplace_backward and can_overwrite_logits(logits)
    return TokenStats(*get_fast_apply(TokenStatistics)(logits, inputs, rank_states, inplace))


def _exchange_states(
    inputs: TokenStatsInputs, group: ProcessGroup, vocab_range: tuple[int, int] | None
) -> tuple[TokenStatsInputs, Tensor]:
    """Check that the ranks agree. Return `inputs` with rotated class indices, and every rank's softmax states."""
    logits, target, temperature, options, _ = inputs
    invariants: dict[str, int | Tensor] = {
        "every scalar option": compute_options_checksum(target, options),
        "temperature": -1,
    }
    if temperature is not None:
        invariants["temperature"] = compute_checksum(temperature.where(target.long() != options.ignore_index, 0))
    layout, _, _ = exchange_class_shards(
        group, logits.shape[-1], target.numel(), target, None, 0, vocab_range, **invariants
    )
    target, _, options = rotate_class_indices(target, None, options, layout)
    inputs = TokenStatsInputs(logits, target, temperature, options, layout.total)
    return inputs, all_gather_stack(scan_token_stats_shard(inputs._replace(logits=logits.detach()), layout), group)


def _compute_dtensor_stats(
    local: dtensors.LocalLogits,
    target: Tensor,
    temperature: float | Tensor,
    shift: int,
    ignore_index: int,
    **kwargs: Any,
) -> TokenStats:
    """Compute the statistics of a `DTensor` from its `local` part. `kwargs` are the other options of `token_stats`."""
    logits, _, rows, group, vocab_range = local
    target = dtensors.get_local_part("target", target, rows)
    check_integer_tensor("target", target, logits)
    if shift and len(rows.shape) - 1 in rows.sharded_dims:  # a position's target may be on another rank
        target = shift_targets(dtensors.get_full_tensor(dtensors.wrap_local(target, rows)), shift, ignore_index)
        target, shift = dtensors.get_local_part("target", target, rows), 0
    if isinstance(temperature, Tensor):
        temperature = dtensors.get_local_part(
            "temperature", check_and_expand("temperature", temperature, rows.shape), rows
        )
    kwargs |= {"temperature": temperature, "shift": shift, "ignore_index": ignore_index}
    stats = token_stats(logits, target, group=group, vocab_range=vocab_range, **kwargs)
    return TokenStats(*(dtensors.wrap_local(field, rows) for field in stats))
