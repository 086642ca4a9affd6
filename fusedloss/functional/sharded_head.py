"""The call of a linear head whose classes are sharded over a process group."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.function_utils import deduplicate_inputs, register_custom_op
from fusedloss.autograd.common.vocab_parallel import rotate_class_indices, rotate_score_ids
from fusedloss.autograd.sharded_head import ShardedHead
from fusedloss.flags import check_flag
from fusedloss.functional.checks import check_vocab_range
from fusedloss.functional.ranks import (
    compute_checksum,
    compute_fingerprint,
    compute_options_checksum,
    exchange_class_shards,
)
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.extension import LinearCrossEntropyCall
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.types import HeadInputs, HeadOptions
from fusedloss.kernels.linear_cross_entropy.vocab_parallel import compute_plan_key
from fusedloss.kernels.runtime.compat import disable_compile, is_traced


class ShardOptions(NamedTuple):
    group: ProcessGroup
    vocab_range: tuple[int, int] | None
    reduce_input_grad: bool


def make_shard_options(
    group: ProcessGroup | None, vocab_range: tuple[int, int] | None, reduce_input_grad: bool
) -> ShardOptions | None:
    """Check the user's arguments. Return None without a `group`."""
    vocab_range = check_vocab_range(vocab_range, group)
    reduce_input_grad = check_flag("reduce_input_grad", reduce_input_grad)
    return None if group is None else ShardOptions(group, vocab_range, reduce_input_grad)


def apply_sharded_head(
    inputs: HeadInputs,
    normalizer: Tensor | None,
    options: HeadOptions,
    shard_options: ShardOptions,
    class_ids: dict[str, Tensor | None],
) -> HeadResults:
    """Check that the ranks make the same call, and apply `ShardedHead`.

    `class_ids` has the user's arguments from which `inputs.score_ids` is derived, by name, shifted like the targets.
    """
    apply = _exchange_and_apply_eagerly if shard_options.vocab_range is None else _exchange_and_apply
    return apply(inputs, normalizer, options, shard_options, class_ids)


def _exchange_and_apply(
    inputs: HeadInputs,
    normalizer: Tensor | None,
    options: HeadOptions,
    shard_options: ShardOptions,
    class_ids: dict[str, Tensor | None],
) -> HeadResults:
    group, vocab_range, reduce_input_grad = shard_options
    hidden, weight, target = inputs.hidden, inputs.weight, inputs.target
    is_valid = target.long() != options.softmax.ignore_index
    invariants: dict[str, int | Tensor] = {
        "the hidden size of input": weight.shape[1],
        "whether input requires a gradient": options.needs_grad.hidden,
        "input": compute_fingerprint(hidden, is_valid),
        "every scalar option": compute_options_checksum(target, options.softmax),
        "return_stats": options.needs_token_stats + options.needs_loss_stats,
        "reduce_input_grad": reduce_input_grad,
        "whether the call is compiled": is_traced(hidden),  # a compiled call orders its collectives differently
        "normalizer": -1 if normalizer is None else compute_checksum(normalizer.float()),
        "the number of ids for each token": -1 if inputs.score_ids is None else inputs.score_ids.shape[-1],
    }
    for name, values in {"token_weight": inputs.token_weight, "temperature": inputs.temperature}.items():
        invariants[name] = -1 if values is None else compute_checksum(values.where(is_valid, 0))
    for name, ids in class_ids.items():
        invariants[name] = -1 if ids is None else compute_checksum(ids.where(is_valid.unsqueeze(-1), 0))
    plan_inputs = HeadInputs(hidden.detach(), weight.detach(), target, score_ids=inputs.score_ids)
    plan_key = _compute_plan_key_on_device(plan_inputs, options)
    layout, class_weight, has_equal_plan_keys = exchange_class_shards(
        group, weight.shape[0], target.numel(), target, inputs.class_weight, plan_key, vocab_range, **invariants
    )
    target, class_weight, softmax = rotate_class_indices(target, class_weight, options.softmax, layout)
    score_ids = None if inputs.score_ids is None else rotate_score_ids(inputs.score_ids, layout)
    inputs = inputs._replace(target=target, class_weight=class_weight, score_ids=score_ids)
    call = LinearCrossEntropyCall(inputs, options._replace(softmax=softmax))
    has_common_plan = has_equal_plan_keys and layout.min_size > 0
    differentiable_inputs = deduplicate_inputs(hidden, weight, inputs.bias)
    return HeadResults(
        *ShardedHead.apply(*differentiable_inputs, call, normalizer, layout, has_common_plan, reduce_input_grad)
    )


_exchange_and_apply_eagerly = disable_compile(_exchange_and_apply)


@register_custom_op(lambda inputs, _: inputs.target.new_empty((), dtype=torch.int64))
def _compute_plan_key_on_device(inputs: HeadInputs, options: HeadOptions) -> Tensor:
    """A custom op, because the key depends on the GPU and on the weight's address, which torch.compile cannot trace."""
    return inputs.target.new_full((), compute_plan_key(HeadContext(inputs, options)), dtype=torch.int64)
