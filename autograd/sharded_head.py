"""The autograd Function of the linear cross-entropy with its weight sharded by rows.

The targets must come from `rotate_class_indices` in common/vocab_parallel.py, which numbers this rank's classes from 0.
Under torch.compile, the collectives run inside the two operators, so that the all-reduce still overlaps a matmul.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedloss.autograd.common.collectives import AsyncAllReduce, ShardLayout
from fusedloss.autograd.common.function_utils import OptionalTensor, forbid_double_backward, register_custom_op
from fusedloss.autograd.common.vocab_parallel import VocabLayout, make_vocab_shard
from fusedloss.autograd.linear_cross_entropy import (
    ResultGradients,
    cast_gradients,
    complete_gradients,
    compute_head_gradients,
    make_fake_forward_output,
    make_fake_gradients,
    make_saved_head_type,
    recompute_gradients,
    save_head_output,
    should_precompute_gradients,
)
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.linear_cross_entropy.extension import HeadCall, LinearCrossEntropyCall
from fusedloss.kernels.linear_cross_entropy.launchers import run_head_forward
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput, HeadState, PrecomputedGradients
from fusedloss.kernels.runtime.compat import is_traced
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing


def make_sharded_head_function(call_type: type[HeadCall]) -> type[torch.autograd.Function]:
    """Return the sharded counterpart of `make_head_function(..., call_type)`.

    torch.compile can trace it only for a `LinearCrossEntropyCall` with a `VocabLayout`.
    """
    saved_type = make_saved_head_type(call_type)

    class ShardedHead(torch.autograd.Function):
        """Returns the fields of `HeadResults`. `hidden` and the two flags must be equal on all ranks.

        `has_common_plan` means that all ranks have classes and the same `compute_plan_key`. `shards` is a
        `ShardLayout` or a `VocabLayout`.
        """

        @staticmethod
        @hide_from_selective_checkpointing
        def forward(
            ctx: Any,
            hidden: Tensor,
            weight: Tensor,
            bias: OptionalTensor,
            call: Any,
            normalizer: OptionalTensor,
            shards: Any,
            has_common_plan: bool,
            reduce_input_grad: bool = True,
        ) -> tuple[OptionalTensor, ...]:
            ctx.shards, ctx.reduce_input_grad, ctx.is_traced = shards, reduce_input_grad, is_traced(hidden)
            should_precompute = has_common_plan and should_precompute_gradients(call, ctx.is_traced)
            if ctx.is_traced:
                output = _sharded_head_forward(call, normalizer, should_precompute, shards, reduce_input_grad)
            else:
                output = _run_forward(call, normalizer, should_precompute, shards)
            return save_head_output(ctx, saved_type(call, output.state, output.precomputed), output.results)

        @staticmethod
        @forbid_double_backward
        def backward(
            ctx: Any,
            saved: saved_type,  # type: ignore[valid-type]
            *grad_output: OptionalTensor,
        ) -> tuple[OptionalTensor, ...]:
            if ctx.is_traced:

                def recompute(call: Any, state: HeadState, grad_results: ResultGradients) -> LinearGradients:
                    return _sharded_head_backward(call, state, grad_results, ctx.shards, ctx.reduce_input_grad)

                gradients = compute_head_gradients(ctx, saved, grad_output, recompute)
            else:
                gradients = _reduce_hidden_gradient(
                    lambda shard: compute_head_gradients(
                        ctx, saved, grad_output, functools.partial(_recompute_on_shard, shard), shard
                    ),
                    ctx.shards,
                    ctx.reduce_input_grad,
                )
            return *gradients, None, None, None, None, None

    return ShardedHead


def _run_forward(
    call: HeadCall, normalizer: OptionalTensor, should_precompute: bool, shards: ShardLayout | VocabLayout
) -> HeadOutput:
    context = call.make_context(make_vocab_shard(shards))
    output = run_head_forward(context, normalizer, should_precompute=should_precompute)
    if output.results.scores is not None:
        dist.all_reduce(output.results.scores, group=shards.group)
    return output


def _recompute_on_shard(
    shard: VocabShard, call: HeadCall, state: HeadState, grad_results: ResultGradients
) -> LinearGradients:
    return recompute_gradients(call.make_context(shard), state, grad_results)


def _reduce_hidden_gradient(
    compute_gradients: Callable[[VocabShard], LinearGradients], shards: ShardLayout | VocabLayout, should_reduce: bool
) -> LinearGradients:
    """Return the result of `compute_gradients`. With `should_reduce`, sum its float32 `hidden` across ranks."""
    all_reduce = AsyncAllReduce(shards.group) if should_reduce else None
    gradients = compute_gradients(make_vocab_shard(shards, all_reduce))
    if all_reduce is not None and gradients.hidden is not None:
        all_reduce.wait(gradients.hidden)
    return gradients


def _convert_to_operator_outputs(gradients: LinearGradients, call: HeadCall) -> LinearGradients:
    """Give `gradients` the dtypes and strides of `make_fake_gradients`. `gradients.hidden` is always contiguous."""
    if gradients.hidden is not None:
        gradients = gradients._replace(hidden=torch.empty_like(call.inputs.hidden).copy_(gradients.hidden))
    return cast_gradients(gradients, call)


@register_custom_op(make_fake_forward_output, has_collectives=True)
def _sharded_head_forward(
    call: LinearCrossEntropyCall,
    normalizer: OptionalTensor,
    should_precompute: bool,
    layout: VocabLayout,
    reduce_input_grad: bool,
) -> HeadOutput:
    """With `should_precompute`, the gradients are complete for a grad_output of 1, so backward has no collective."""
    output = _run_forward(call, normalizer, should_precompute, layout)
    if not should_precompute:
        return output
    gradients = _reduce_hidden_gradient(
        lambda shard: complete_gradients(call.make_context(shard), output), layout, reduce_input_grad
    )
    return output._replace(precomputed=PrecomputedGradients(_convert_to_operator_outputs(gradients, call)))


@register_custom_op(make_fake_gradients, has_collectives=True)
def _sharded_head_backward(
    call: LinearCrossEntropyCall,
    state: HeadState,
    grad_results: ResultGradients,
    layout: VocabLayout,
    reduce_input_grad: bool,
) -> LinearGradients:
    gradients = _reduce_hidden_gradient(
        lambda shard: _recompute_on_shard(shard, call, state, grad_results), layout, reduce_input_grad
    )
    return _convert_to_operator_outputs(gradients, call)


ShardedHead = make_sharded_head_function(LinearCrossEntropyCall)
