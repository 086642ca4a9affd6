"""The call of a linear head whose weight is a `DTensor`. Each rank computes the tokens and classes that it holds.

`torch.distributed.tensor` is slow to import, so the function that needs it imports it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.functional import dtensors
from fusedloss.functional.checks import check_and_expand, check_tensor, is_dtensor
from fusedloss.functional.cross_entropy import check_class_weight
from fusedloss.functional.dtensors import Sharding, get_full_tensor
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.reference.head import get_loss_shape
from fusedloss.shift import check_shift, shift_score_ids, shift_targets
from fusedloss.stats import LossStats, TokenStats


class LocalHead(NamedTuple):
    arguments: dict[str, Any]  # the local `input`, `linear_weight` and `linear_bias`, `group` and `vocab_range`
    rows: Sharding | None  # of the tokens. None if every rank computes all its tokens, and results are plain tensors
    class_count: int  # these two are over all ranks
    loss_shape: tuple[int, ...]


def unwrap_head(input: Any, weight: Any, bias: Any, vocab_range: Any, reduce_input_grad: bool) -> LocalHead:
    """Return this rank's part of a call with the `DTensor` `weight`. The last two arguments are the caller's.

    If `input` is not on the mesh of `weight`, replicas of the head may hold different batches, as under `replicate()`
    or HSDP, whose hooks do not run because the head's module is not called. So backward averages their gradients.
    """
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh = weight.device_mesh
    class_dims = [dim for dim, placement in enumerate(weight.placements) if placement != Replicate()]
    if len(class_dims) > 1 or any(weight.placements[dim] != Shard(0) for dim in class_dims):
        raise ValueError(
            f"linear_weight has placements {weight.placements}, but may have only one Shard(0) and Replicate()"
        )
    if bias is not None and not is_dtensor(bias):
        raise TypeError("linear_bias is a local tensor, but must be a DTensor because linear_weight is one")
    if vocab_range is not None:
        raise ValueError("linear_weight is a DTensor, whose placements imply vocab_range, so that must be None")
    group = None
    if class_dims:
        group, vocab_range = dtensors.get_class_shard(mesh, class_dims[0], weight.shape[0])

    rows = None
    if is_dtensor(input) and input.device_mesh == mesh:
        placements, input_grad_placements, grad_placements = [], [], []
        for placement, weight_placement in zip(input.placements, weight.placements, strict=True):
            is_token_shard = (
                not (placement.is_replicate() or placement.is_partial()) and placement.dim < input.dim() - 1
            )
            is_kept = is_token_shard and weight_placement.is_replicate()
            placements.append(placement if is_kept else Replicate())
            input_grad_placements.append(
                Partial() if weight_placement.is_shard() and not reduce_input_grad else placements[-1]
            )
            grad_placements.append(Partial() if is_kept else weight_placement)
        rows = Sharding(mesh, tuple(placements), tuple(input.shape[:-1]))
        local_input = _get_local_operand(input, rows.placements, input_grad_placements)
        local_weight = weight.to_local(grad_placements=grad_placements)
        local_bias = None if bias is None else _get_local_operand(bias, weight.placements, grad_placements)
    else:
        if is_dtensor(input) and not reduce_input_grad:
            raise ValueError("reduce_input_grad is False, so a DTensor input must be on the mesh of linear_weight")
        grad_placements = [Partial("avg") if placement.is_replicate() else placement for placement in weight.placements]
        local_input = get_full_tensor(input)
        # The backward of `redistribute` reduces the `Partial` gradient.
        local_weight, local_bias = (
            None if x is None else x.redistribute(mesh, weight.placements).to_local(grad_placements=grad_placements)
            for x in (weight, bias)
        )
    arguments = {"input": local_input, "linear_weight": local_weight, "linear_bias": local_bias}
    arguments |= {"group": group, "vocab_range": vocab_range, "reduce_input_grad": reduce_input_grad}
    return LocalHead(arguments, rows, weight.shape[0], () if rows is None else get_loss_shape(input, weight))


def _get_local_operand(value: Any, placements: tuple[Any, ...], grad_placements: list[Any]) -> Tensor:
    """If `value` already has `placements`, its gradient keeps `grad_placements`, and is not reduced."""
    if value.placements != placements:
        value = value.redistribute(value.device_mesh, placements)
    return value.to_local(grad_placements=grad_placements)


def compute_dtensor_loss(
    loss_fn: Callable[..., Any],
    head: LocalHead,
    softmax: SoftmaxOptions,
    target: Any,
    weight: Any,
    token_weight: Any,
    normalizer: Any,
    shift: int,
) -> Any:
    """Call `loss_fn`, which is `linear_cross_entropy` with its other options bound, on this rank's part."""
    rows, weight, normalizer = head.rows, get_full_tensor(weight), get_full_tensor(normalizer)
    if _is_shift_across_ranks(head, target, shift):
        target, shift = shift_targets(get_full_tensor(target), shift, softmax.ignore_index), 0
    target, token_weight = (
        _get_local_tokens("target", target, rows),
        _get_local_factors("token_weight", token_weight, head),
    )
    if rows is not None and rows.sharded_dims and softmax.reduction == "mean" and normalizer is None:
        if target.is_floating_point():
            normalizer = math.prod(head.loss_shape)
        else:
            weight = check_class_weight(weight, target, head.class_count)
            shifted_target = shift_targets(target, shift, softmax.ignore_index)
            normalizer = dtensors.sum_target_weights(shifted_target, weight, softmax.ignore_index, rows)
    result = loss_fn(
        **head.arguments, target=target, weight=weight, token_weight=token_weight, normalizer=normalizer, shift=shift
    )
    if rows is None:
        return result
    loss_rows = rows._replace(shape=head.loss_shape)
    if isinstance(result, Tensor):
        return dtensors.wrap_loss(result, loss_rows, softmax.reduction)
    return dtensors.wrap_loss(result[0], loss_rows, softmax.reduction), _merge_loss_stats(result[1], rows)


def _merge_loss_stats(stats: LossStats, rows: Sharding) -> LossStats:
    """Return the statistics of all ranks' `rows`, as replicated `DTensor`s."""
    token_count = stats.tokens.double()
    local_sums = torch.stack([token_count, *(mean * token_count for mean in stats[1:])])
    token_count, *sums = dtensors.replicate(dtensors.wrap_sum(local_sums, rows)).unbind()
    return LossStats(token_count.long(), *((total / token_count.clamp(min=1)).float() for total in sums))


def compute_dtensor_stats(
    stats_fn: Callable[..., Any],
    head: LocalHead,
    ignore_index: int,
    target: Any,
    temperature: Any,
    class_ids: dict[str, Any],
    shift: int,
) -> Any:
    """Call `stats_fn`, which is `linear_token_stats` with its other options bound, on this rank's part."""
    rows, class_ids = head.rows, {name: ids for name, ids in class_ids.items() if ids is not None}
    if _is_shift_across_ranks(head, target, shift):
        class_ids = {name: shift_score_ids(get_full_tensor(ids), shift) for name, ids in class_ids.items()}
        target, shift = shift_targets(get_full_tensor(target), shift, ignore_index), 0
    result = stats_fn(
        **head.arguments,
        **{name: _get_local_tokens(name, ids, rows) for name, ids in class_ids.items()},
        target=_get_local_tokens("target", target, rows),
        temperature=_get_local_factors("temperature", temperature, head),
        shift=shift,
    )
    if rows is None:
        return result
    stats, scores = result if "score_ids" in class_ids else (result, None)
    stats = TokenStats(*(dtensors.wrap_local(field, rows) for field in stats))
    if scores is None:
        return stats
    return stats, dtensors.wrap_local(scores, rows._replace(shape=(*rows.shape, scores.shape[-1])))


def _is_shift_across_ranks(head: LocalHead, target: Any, shift: int) -> bool:
    """Return whether a position's class index may be on another rank. Probabilities raise later, with any `shift`."""
    has_indices = isinstance(target, Tensor) and not target.is_floating_point()
    is_sequence_sharded = head.rows is not None and len(head.loss_shape) - 1 in head.rows.sharded_dims
    return check_shift(shift) > 0 and has_indices and is_sequence_sharded


def _get_local_tokens(name: str, value: Any, rows: Sharding | None) -> Any:
    """Return this rank's part of the argument `name`, whose leading dimensions are those of the tokens."""
    if rows is None:
        return get_full_tensor(value)
    if not is_dtensor(value):
        check_tensor(name, value)
    return dtensors.get_local_part(name, value, rows._replace(shape=(*rows.shape, *value.shape[len(rows.shape) :])))


def _get_local_factors(name: str, value: Any, head: LocalHead) -> Any:
    """Return this rank's part of the argument `name`. If it is a tensor, it broadcasts to the unreduced loss."""
    if head.rows is None or not isinstance(value, Tensor):
        return get_full_tensor(value)
    return _get_local_tokens(name, check_and_expand(name, value, head.loss_shape), head.rows)
