"""The autograd Functions of cross-entropy and focal loss on materialized logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    allocate_gradients,
    deduplicate_inputs,
    forbid_double_backward,
    get_fast_apply,
    needs_eager_grad,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.common.speculative_gradients import SpeculativeCall, make_speculative_function
from fusedloss.autograd.common.vocab_parallel import VocabLayout
from fusedloss.kernels.common.reduction import allocate_loss_outputs
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.cross_entropy import launchers
from fusedloss.kernels.cross_entropy.launchers import CrossEntropyGradients, CrossEntropyInputs, CrossEntropyState
from fusedloss.kernels.cross_entropy.plan import allocate_grad_logits, should_speculate_grad_logits
from fusedloss.kernels.runtime.compat import has_saved_tensor_hooks, is_traced
from fusedloss.kernels.runtime.launch_replay import record_and_replay


class CrossEntropySaved(NamedTuple):
    inputs: CrossEntropyInputs
    options: SoftmaxOptions
    state: CrossEntropyState
    inplace: bool = False  # backward overwrites the logits with their gradient
    total_class_count: int | None = None  # over all ranks, if the logits are a shard


@register_custom_op(lambda inputs, *_: launchers.allocate_state_table(inputs.logits))
def scan_cross_entropy_shard(inputs: CrossEntropyInputs, options: SoftmaxOptions, layout: VocabLayout) -> Tensor:
    """Return this rank's part of `rank_states`. `inputs` and `options` must come from `rotate_class_indices`."""
    return launchers.scan_shard(inputs, options, layout.total)


def _make_fake_forward_outputs(
    inputs: CrossEntropyInputs,
    options: SoftmaxOptions,
    normalizer: OptionalTensor,
    rank_states: OptionalTensor,
    *_: Any,
) -> tuple[Tensor, CrossEntropyState]:
    logits = inputs.logits
    loss, denominator = allocate_loss_outputs(logits, (logits.shape[0], *logits.shape[2:]), options.reduction)
    return loss, CrossEntropyState(denominator, launchers.allocate_softmax_grads(logits, rank_states is not None))


@register_custom_op(_make_fake_forward_outputs)
def _cross_entropy_forward(
    inputs: CrossEntropyInputs,
    options: SoftmaxOptions,
    normalizer: OptionalTensor,
    rank_states: OptionalTensor,
    total_class_count: int | None,
) -> tuple[Tensor, CrossEntropyState]:
    return launchers.cross_entropy_forward(
        inputs, options, normalizer, rank_states=rank_states, total_class_count=total_class_count
    )


def _allocate_gradients(
    inputs: CrossEntropyInputs, needs_grad: tuple[bool, bool], preserve_gaps: bool = True
) -> CrossEntropyGradients:
    """Allocate the gradients that `needs_grad` selects. `preserve_gaps` selects `allocate_grad_logits`' layout."""
    return CrossEntropyGradients(
        *allocate_gradients(inputs, needs_grad, allocate_grad_logits if preserve_gaps else None)
    )


@register_custom_op(lambda saved, needs_grad, *_: _allocate_gradients(saved.inputs, needs_grad, preserve_gaps=False))
def _cross_entropy_backward(
    saved: CrossEntropySaved, needs_grad: tuple[bool, bool], grad_output: Tensor, is_eager: bool
) -> CrossEntropyGradients:
    """Return the gradients that `needs_grad` selects.

    The gradient may copy gaps in the logits' storage (`allocate_grad_logits`) only if `is_eager`, because torch.compile
    must know its strides without the sizes.
    """
    gradients = _allocate_gradients(saved.inputs, needs_grad, preserve_gaps=is_eager)
    _write_gradients(saved, grad_output, gradients)
    return gradients


def _write_gradients(saved: CrossEntropySaved, grad_output: Tensor, gradients: CrossEntropyGradients) -> None:
    inputs, options, state = saved.inputs, saved.options, saved.state
    launchers.cross_entropy_backward(
        inputs, options, state, grad_output, gradients, total_class_count=saved.total_class_count
    )


_write_gradients_with_replay = record_and_replay(_write_gradients)


def can_overwrite_logits(logits: Tensor) -> bool:
    """Return True if `inplace_backward` takes effect for `logits`."""
    # Saved-tensor hooks, as in activation checkpointing, disable the version check that makes overwriting safe.
    return needs_eager_grad(logits) and not has_saved_tensor_hooks()


def reuse_for_gradient(logits: Tensor) -> Tensor:
    """Return an alias of `logits` to write their gradient to.

    Any other backward that saved `logits` will now raise, including a second backward of this call.
    """
    torch.autograd.graph.increment_version(logits)
    return logits.data


def _write_gradients_in_place(
    saved: CrossEntropySaved, needs_target_grad: bool, grad_output: Tensor
) -> CrossEntropyGradients:
    """Overwrite `saved.inputs.logits` with their gradient, and return all gradients."""
    logits, target, _ = saved.inputs
    gradients = CrossEntropyGradients(
        logits=reuse_for_gradient(logits), target=torch.empty_like(target) if needs_target_grad else None
    )
    _write_gradients_with_replay(saved, grad_output, gradients)
    return gradients


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: OptionalTensor,
        normalizer: OptionalTensor,
        options: SoftmaxOptions,
        inplace: bool,
        rank_states: OptionalTensor,
        total_class_count: int | None,
    ) -> Tensor:
        inputs = CrossEntropyInputs(logits, target, weight)
        loss, state = _cross_entropy_forward(inputs, options, normalizer, rank_states, total_class_count)
        save_state(ctx, CrossEntropySaved(inputs, options, state, inplace, total_class_count))
        return loss

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: CrossEntropySaved, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        needs_logits_grad, needs_target_grad = ctx.needs_input_grad[:2]
        if saved.inplace:
            gradients = _write_gradients_in_place(saved, needs_target_grad, grad_output)
        else:
            gradients = _cross_entropy_backward(
                saved, (needs_logits_grad, needs_target_grad), grad_output, not is_traced(grad_output)
            )
        return gradients.logits, gradients.target, None, None, None, None, None, None


SpeculativeCrossEntropy = make_speculative_function(
    CrossEntropySaved,
    allocate_gradients=_allocate_gradients,
    forward=launchers.cross_entropy_forward,
    backward=launchers.cross_entropy_backward,
)


def apply_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: OptionalTensor,
    normalizer: OptionalTensor,
    options: SoftmaxOptions,
    inplace_backward: bool,
    rank_states: OptionalTensor = None,
    total_class_count: int | None = None,
) -> Tensor:
    """Return the differentiable loss of `logits`, (N, C, ...), with a speculative gradient where that is faster.

    kernels/common/speculative_gradients.py explains that gradient. If `logits` are a shard of `total_class_count`
    classes, `rank_states` stacks every rank's result of `scan_cross_entropy_shard` for the same arguments.
    """
    inplace = inplace_backward and can_overwrite_logits(logits)
    if not inplace_backward and rank_states is None and _should_speculate(logits, target, options):
        history_key = logits.shape[1].bit_length()  # separates a small auxiliary classifier from the main one
        call = SpeculativeCall(history_key, CrossEntropyInputs(logits, target, weight), options, unsaved=(normalizer,))
        return get_fast_apply(SpeculativeCrossEntropy)(call, logits, target)
    if target is logits:  # this check costs less host time than the call
        logits, target = deduplicate_inputs(logits, target)
    return get_fast_apply(CrossEntropy)(
        logits, target, weight, normalizer, options, inplace, rank_states, total_class_count
    )


def _should_speculate(logits: Tensor, target: Tensor, options: SoftmaxOptions) -> bool:
    return (
        needs_eager_grad(logits)
        and should_speculate_grad_logits(logits)
        and options.reduction != "none"
        and not target.is_floating_point()
    )
