"""The autograd Function of token statistics on materialized logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.common.vocab_parallel import VocabLayout
from fusedloss.autograd.cross_entropy import reuse_for_gradient
from fusedloss.kernels.cross_entropy import token_stats as kernels
from fusedloss.kernels.cross_entropy.token_stats import TokenStatsGradOutput, TokenStatsInputs, TokenStatsOutputs
from fusedloss.kernels.runtime.compat import is_traced
from fusedloss.kernels.runtime.launch_replay import record_and_replay


class TokenStatsSaved(NamedTuple):
    inputs: TokenStatsInputs
    saved_softmax: Tensor
    inplace: bool  # backward overwrites the logits with their gradient


@register_custom_op(lambda inputs, _: kernels.allocate_shard_states(inputs.logits))
def scan_token_stats_shard(inputs: TokenStatsInputs, layout: VocabLayout) -> Tensor:
    """Return this rank's part of `rank_states`. The targets and options must come from `rotate_class_indices`."""
    return kernels.scan_shard(inputs, layout.start)


@register_custom_op(lambda inputs, _: kernels.allocate_outputs(inputs.logits))
def _token_stats_forward(inputs: TokenStatsInputs, rank_states: OptionalTensor) -> tuple[TokenStatsOutputs, Tensor]:
    return kernels.token_stats_forward(inputs, rank_states)


@register_custom_op(lambda saved, *_: torch.empty_like(saved.inputs.logits))
def _token_stats_backward(saved: TokenStatsSaved, grad_output: TokenStatsGradOutput, is_eager: bool) -> Tensor:
    """Return the gradient with respect to `saved.inputs.logits`.

    The gradient may copy gaps in the logits' storage (`allocate_grad_logits`) only if `is_eager`, because torch.compile
    must know its strides without the sizes.
    """
    logits = saved.inputs.logits
    grad_logits = kernels.allocate_gradient(logits) if is_eager else torch.empty_like(logits)
    kernels.token_stats_backward(saved.inputs, saved.saved_softmax, grad_output, grad_logits)
    return grad_logits


_write_gradient_with_replay = record_and_replay(kernels.token_stats_backward)


class TokenStatistics(torch.autograd.Function):
    """`logits` is `inputs.logits`. For a shard, `rank_states` stacks all ranks' results of `scan_token_stats_shard`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, inputs: TokenStatsInputs, rank_states: OptionalTensor, inplace: bool
    ) -> tuple[Tensor, ...]:
        stats, saved_softmax = _token_stats_forward(inputs, rank_states)
        save_state(ctx, TokenStatsSaved(inputs, saved_softmax, inplace))
        ctx.set_materialize_grads(False)
        return tuple(stats)

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: TokenStatsSaved, *grad_output: OptionalTensor) -> tuple[OptionalTensor, ...]:
        grad_stats, logits = TokenStatsGradOutput(*grad_output[:3]), saved.inputs.logits
        if saved.inplace:
            grad_logits = reuse_for_gradient(logits)
            _write_gradient_with_replay(saved.inputs, saved.saved_softmax, grad_stats, grad_logits)
        else:
            grad_logits = _token_stats_backward(saved, grad_stats, not is_traced(logits))
        return grad_logits, None, None, None
