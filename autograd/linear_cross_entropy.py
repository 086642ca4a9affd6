"""The autograd Function of the linear cross-entropy. `make_head_function` makes one for each type of `HeadCall`."""

import functools
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    allocate_gradients,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.precomputed_gradients import consume_or_recompute_gradients, release_saved_buffer
from fusedloss.kernels.chunked_linear.compaction import allocate_token_order
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.reduction import allocate_loss_outputs, make_grad_output
from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.common.strided import make_optional_strided_view
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.extension import HeadCall, LinearCrossEntropyCall
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.four_matmuls import run_four_matmul_backward
from fusedloss.kernels.linear_cross_entropy.launchers import run_head_forward
from fusedloss.kernels.linear_cross_entropy.per_token import compute_saved_chunk_gradients, scale_hidden_gradient
from fusedloss.kernels.linear_cross_entropy.scores import add_score_grad_outputs
from fusedloss.kernels.linear_cross_entropy.three_matmuls import finalize_gradients
from fusedloss.kernels.linear_cross_entropy.token_state import allocate_token_states
from fusedloss.kernels.linear_cross_entropy.types import (
    HeadInputs,
    HeadOutput,
    HeadState,
    PrecomputedGradients,
    allocate_results,
    allocate_score_buffers,
    can_precompute_gradients,
    can_run_per_token_pass,
    drop_token_stats,
)
from fusedloss.kernels.runtime.compat import is_traced
from fusedloss.kernels.runtime.launch_replay import record_and_replay


class SavedHead(NamedTuple):
    call: HeadCall
    state: HeadState
    precomputed: PrecomputedGradients


class ResultGradients(NamedTuple):
    """The grad_output of each differentiable field of `HeadResults`."""

    loss: OptionalTensor
    entropy: OptionalTensor = None
    logsumexp: OptionalTensor = None
    scores: OptionalTensor = None


RecomputeFn = Callable[[HeadCall, HeadState, ResultGradients], LinearGradients]


def make_head_function(name: str, call_type: type[HeadCall]) -> type[torch.autograd.Function]:
    """Return the Function for calls of `call_type`, and register its operators `{name}_forward` and `{name}_backward`.

    Each type needs a separate one, because the operator schemas and the saved state are derived from its annotations.
    """
    saved_type = make_saved_head_type(call_type)
    forward_op = _register_head_op(f"{name}_forward", call_type, _run_traced_forward, make_fake_forward_output)
    backward_op = _register_head_op(f"{name}_backward", call_type, _run_recomputing_backward, make_fake_gradients)

    class LinearCrossEntropy(torch.autograd.Function):
        """Returns the fields of `HeadResults`.

        `hidden`, `weight` and `bias` receive the gradients of those fields of `call.inputs`. They may be other tensors:
        InfoNCE passes placeholders.
        """

        @staticmethod
        def forward(
            ctx: Any, hidden: Tensor, weight: Tensor, bias: OptionalTensor, call: HeadCall, normalizer: OptionalTensor
        ) -> tuple[OptionalTensor, ...]:
            ctx.is_traced = is_traced(hidden)
            run_forward = forward_op if ctx.is_traced else _run_forward
            output = run_forward(call, normalizer, should_precompute_gradients(call, ctx.is_traced))
            return save_head_output(ctx, saved_type(call, output.state, output.precomputed), output.results)

        @staticmethod
        @forbid_double_backward
        def backward(
            ctx: Any,
            saved: saved_type,  # type: ignore[valid-type]
            *grad_output: OptionalTensor,
        ) -> tuple[OptionalTensor, ...]:
            return *compute_head_gradients(ctx, saved, grad_output, backward_op), None, None

    return LinearCrossEntropy


def should_precompute_gradients(call: HeadCall, is_traced: bool) -> bool:
    """Return the argument `should_precompute` of `run_head_forward`."""
    options, extension = call.options, call.extension
    if is_traced:
        # A traced backward scales copies of the precomputed gradients. The plan does not count those copies, so a call
        # with `workspace_mib` does not precompute.
        return can_precompute_gradients(options, extension) and not options.workspace_mib
    return can_precompute_gradients(options, extension) or can_run_per_token_pass(options, extension)


@functools.cache
def make_saved_head_type(call_type: type[HeadCall]) -> type[SavedHead]:
    """Return a copy of `SavedHead` whose `call` is annotated as `call_type`, so that its tensors can be saved."""
    fields = typing.get_type_hints(SavedHead) | {"call": call_type}
    return NamedTuple("SavedHead", list(fields.items()))  # type: ignore[return-value]


def _register_head_op(
    name: str, call_type: type[HeadCall], launcher: Callable[..., Any], fake_impl: Callable[..., Any]
) -> Callable[..., Any]:
    """Register `launcher` as the operator `name`, with its parameter `call` annotated as `call_type`."""

    def launch_head(*args: Any) -> Any:
        return launcher(*args)

    launch_head.__name__ = name
    launch_head.__annotations__ = typing.get_type_hints(launcher) | {"call": call_type}
    return register_custom_op(fake_impl)(launch_head)


def save_head_output(ctx: Any, saved: SavedHead, results: HeadResults) -> tuple[OptionalTensor, ...]:
    """Save `saved` for backward, and return the fields of `results` as the Function's outputs."""
    save_state(ctx, saved)
    ctx.has_precomputed_gradients = saved.precomputed.has_buffers()
    ctx.set_materialize_grads(False)
    non_differentiable = results.prediction, results.grad_log_temperature, results.valid_token_count, results.stat_means
    if constants := [result for result in non_differentiable if result is not None]:
        ctx.mark_non_differentiable(*constants)
    return tuple(results)


def compute_head_gradients(
    ctx: Any, saved: SavedHead, grad_output: tuple[Any, ...], recompute: RecomputeFn, shard: VocabShard | None = None
) -> LinearGradients:
    """Return the gradients for `grad_output`, which has one entry for each field of `HeadResults`."""
    fields = HeadResults(*grad_output)
    grad_results = ResultGradients(fields.loss, fields.entropy, fields.logsumexp, fields.scores)
    if (temperature := saved.call.inputs.temperature) is not None:  # see `Affine.temperature`
        divisors = temperature, temperature, temperature, temperature.unsqueeze(-1)
        grad_results = ResultGradients(
            *(None if grad is None else grad / divisor for grad, divisor in zip(grad_results, divisors, strict=True))
        )
    return consume_or_recompute_gradients(
        ctx,
        saved.precomputed.gradients,
        grad_results.loss,
        finalize=lambda: _finalize_precomputed_gradients(saved, grad_results, recompute, shard),
        recompute=lambda: recompute(saved.call, saved.state, grad_results),
    )


def recompute_gradients(context: HeadContext, state: HeadState, grad_results: ResultGradients) -> LinearGradients:
    """Recompute the logits, and return the gradients for `grad_results`."""
    return run_four_matmul_backward(context, state, _make_grad_outputs(context.inputs, state, grad_results))


def _make_grad_outputs(inputs: HeadInputs, state: HeadState, grad_results: ResultGradients) -> GradOutputs:
    grad_loss = state.token_states.new_zeros(()) if grad_results.loss is None else grad_results.loss
    grad_outputs = GradOutputs(
        loss=make_grad_output(grad_loss, state.denominator),
        entropy=make_optional_strided_view(grad_results.entropy),
        logsumexp=make_optional_strided_view(grad_results.logsumexp),
        temperature=inputs.temperature,
    )
    if grad_results.scores is None or inputs.score_ids is None:
        return grad_outputs
    return add_score_grad_outputs(grad_outputs, inputs.score_ids, state, grad_results.scores)


def _finalize_precomputed_gradients(
    saved: SavedHead, grad_results: ResultGradients, recompute: RecomputeFn, shard: VocabShard | None
) -> LinearGradients:
    """Compute the gradients from `saved.precomputed`, and free its buffers before any logits are recomputed."""
    call, state, precomputed = saved.call, saved.state, _release_saved_buffers(saved.precomputed)
    if call.options.softmax.reduction != "none":
        return _finalize_three_matmul_pass(call, shard, precomputed, state.order, grad_results.loss)
    if precomputed.exponentials is not None and grad_results.entropy is None:
        saved_token_count = len(precomputed.exponentials)
        gradients = _run_saved_chunk_backward(call, shard, state, grad_results, precomputed)
        del precomputed
        if saved_token_count >= call.inputs.target.numel():
            return gradients
        return _run_remaining_chunks_backward(call, shard, state, grad_results, saved_token_count, gradients)
    has_only_loss_grad = grad_results.entropy is None and grad_results.logsumexp is None
    if precomputed.gradients.hidden is not None and grad_results.loss is not None and has_only_loss_grad:
        _scale_hidden_gradient(precomputed.gradients.hidden, state.order, grad_results.loss)
        return precomputed.gradients
    del precomputed
    return recompute(call, state, grad_results)


def _release_saved_buffers(precomputed: PrecomputedGradients) -> PrecomputedGradients:
    gradients = LinearGradients(*map(release_saved_buffer, precomputed.gradients))
    return PrecomputedGradients(gradients, *map(release_saved_buffer, precomputed[1:]))


@record_and_replay
def _run_forward(call: HeadCall, normalizer: OptionalTensor, should_precompute: bool) -> HeadOutput:
    return run_head_forward(call.make_context(), normalizer, should_precompute=should_precompute)


def _replay_unless_sharded(launcher: Callable[..., LinearGradients]) -> Callable[..., LinearGradients]:
    """Return `launcher(context, ...)` as a function of `(call, shard, ...)`. Replay would omit a shard's all-reduce."""
    replay = record_and_replay(lambda call, *args: launcher(call.make_context(), *args))
    return lambda call, shard, *args: (
        replay(call, *args) if shard is None else launcher(call.make_context(shard), *args)
    )


_finalize_three_matmul_pass = _replay_unless_sharded(finalize_gradients)


@_replay_unless_sharded
def _run_saved_chunk_backward(
    context: HeadContext, state: HeadState, grad_results: ResultGradients, precomputed: PrecomputedGradients
) -> LinearGradients:
    grad_outputs = _make_grad_outputs(context.inputs, state, grad_results)
    return compute_saved_chunk_gradients(context, state, precomputed, grad_outputs)


@_replay_unless_sharded
def _run_remaining_chunks_backward(
    context: HeadContext, state: HeadState, grad_results: ResultGradients, start_position: int, initial: LinearGradients
) -> LinearGradients:
    grad_outputs = _make_grad_outputs(context.inputs, state, grad_results)
    return run_four_matmul_backward(context, state, grad_outputs, start_position, initial)


def complete_gradients(context: HeadContext, output: HeadOutput) -> LinearGradients:
    """Return the gradients for a grad_output of 1, from the `output` of a mean or sum with `should_precompute`."""
    if output.precomputed.has_buffers():
        return finalize_gradients(context, output.precomputed, output.state.order)
    # The three-matmul pass did not fit in the workspace.
    return recompute_gradients(context, output.state, ResultGradients(output.state.token_states.new_ones(())))


def _run_traced_forward(call: HeadCall, normalizer: OptionalTensor, should_precompute: bool) -> HeadOutput:
    """Run forward for torch.compile. With `should_precompute`, the gradients are complete for a grad_output of 1."""
    context = call.make_context()
    output = run_head_forward(context, normalizer, should_precompute=should_precompute)
    gradients = complete_gradients(context, output) if should_precompute else LinearGradients()
    return output._replace(precomputed=PrecomputedGradients(cast_gradients(gradients, call)))


def _run_recomputing_backward(call: HeadCall, state: HeadState, grad_results: ResultGradients) -> LinearGradients:
    return cast_gradients(recompute_gradients(call.make_context(), state, grad_results), call)


_scale_hidden_gradient = record_and_replay(scale_hidden_gradient)


def cast_gradients(gradients: LinearGradients, call: HeadCall) -> LinearGradients:
    """Cast `gradients` to the operator's output dtypes. Unlike the accumulation dtypes, these are plan-independent."""

    def cast_gradient(gradient: OptionalTensor, input: OptionalTensor, is_float32: bool) -> OptionalTensor:
        if gradient is None or input is None:
            return None
        return gradient.to(torch.float32 if is_float32 or call.extension.has_float32_gradients else input.dtype)

    return LinearGradients(
        cast_gradient(gradients.hidden, call.inputs.hidden, False),
        cast_gradient(gradients.weight, call.inputs.weight, call.options.has_float32_weight_grad),
        cast_gradient(gradients.bias, call.inputs.bias, False),
    )


def make_fake_gradients(call: HeadCall, *_: Any) -> LinearGradients:
    differentiable_inputs = call.inputs.hidden, call.inputs.weight, call.inputs.bias
    return cast_gradients(LinearGradients(*allocate_gradients(differentiable_inputs, call.options.needs_grad)), call)


def make_fake_forward_output(
    call: HeadCall, normalizer: OptionalTensor, should_precompute: bool, *_: Any
) -> HeadOutput:
    target, options, extension = call.inputs.target, call.options, call.extension
    loss, denominator = allocate_loss_outputs(target, target.shape, options.softmax.reduction)
    results = drop_token_stats(allocate_results(target, options, extension), options)._replace(
        loss=loss, grad_log_temperature=torch.empty_like(loss) if extension.needs_temperature_grad else None
    )
    state = HeadState(
        order=allocate_token_order(target),
        denominator=denominator,
        token_states=allocate_token_states(target),
        column_states=allocate_token_states(target) if extension.has_column_softmax else None,
    )
    gradients = make_fake_gradients(call) if should_precompute else LinearGradients()
    return allocate_score_buffers(HeadOutput(results, state, PrecomputedGradients(gradients)), call.inputs.score_ids)


LinearCrossEntropy = make_head_function("head", LinearCrossEntropyCall)
