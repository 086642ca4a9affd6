"""One autograd function for InfoNCE, SigLIP's loss and the margin softmax on small batches, and its operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    allocate_gradients,
    deduplicate_inputs,
    forbid_double_backward,
    get_fast_apply,
    register_custom_op,
    save_state,
)
from fusedloss.kernels.common.reduction import allocate_loss_outputs, reduce_table
from fusedloss.kernels.info_nce.small_batch import InfoNCEParams, compute_info_nce_terms
from fusedloss.kernels.margin_softmax.small_batch import MarginSoftmaxParams, compute_margin_softmax_terms
from fusedloss.kernels.sigmoid_contrastive.small_batch import SigmoidParams, compute_sigmoid_terms
from fusedloss.kernels.small_batch.gradients import SmallBatchGradients, compute_small_batch_gradients
from fusedloss.kernels.small_batch.similarities import compute_similarities
from fusedloss.kernels.small_batch.types import (
    SmallBatchInputs,
    SmallBatchOptions,
    SmallBatchState,
    allocate_small_batch_state,
)

LossParams = InfoNCEParams | SigmoidParams | MarginSoftmaxParams


class SmallBatchOutput(NamedTuple):
    loss: Tensor
    denominator: OptionalTensor  # of a mean
    state: SmallBatchState


class SavedSmallBatch(NamedTuple):
    batch: SmallBatchInputs
    options: SmallBatchOptions
    denominator: OptionalTensor
    state: SmallBatchState


def _run_forward(
    batch: SmallBatchInputs, options: SmallBatchOptions, params: LossParams, compute_terms: Callable[..., None]
) -> SmallBatchOutput:
    """Launch the similarities kernel, the loss's `compute_terms`, and the reduction."""
    state = allocate_small_batch_state(batch, options)
    compute_terms(batch, params, compute_similarities(batch, options, state), state)
    return SmallBatchOutput(*reduce_table(state.term_table, options.reduction), state)


def _make_fake_forward_outputs(
    batch: SmallBatchInputs, options: SmallBatchOptions, params: LossParams
) -> SmallBatchOutput:
    return SmallBatchOutput(
        *allocate_loss_outputs(batch.queries, batch.queries.shape[:1], options.reduction),
        allocate_small_batch_state(batch, options),
    )


@register_custom_op(_make_fake_forward_outputs)
def _small_info_nce_forward(
    batch: SmallBatchInputs, options: SmallBatchOptions, params: InfoNCEParams
) -> SmallBatchOutput:
    return _run_forward(batch, options, params, compute_info_nce_terms)


@register_custom_op(_make_fake_forward_outputs)
def _small_sigmoid_contrastive_forward(
    batch: SmallBatchInputs, options: SmallBatchOptions, params: SigmoidParams
) -> SmallBatchOutput:
    return _run_forward(batch, options, params, compute_sigmoid_terms)


@register_custom_op(_make_fake_forward_outputs)
def _small_margin_softmax_forward(
    batch: SmallBatchInputs, options: SmallBatchOptions, params: MarginSoftmaxParams
) -> SmallBatchOutput:
    return _run_forward(batch, options, params, compute_margin_softmax_terms)


_FORWARD_BY_PARAMS_TYPE: dict[type, Callable[..., SmallBatchOutput]] = {
    InfoNCEParams: _small_info_nce_forward,
    SigmoidParams: _small_sigmoid_contrastive_forward,
    MarginSoftmaxParams: _small_margin_softmax_forward,
}


def _allocate_input_gradients(saved: SavedSmallBatch, needs_grad: tuple[bool, ...], *_: Any) -> SmallBatchGradients:
    return SmallBatchGradients(*allocate_gradients(saved.batch, needs_grad, lambda input: input.new_empty(input.shape)))


@register_custom_op(_allocate_input_gradients)
def _small_batch_backward(
    saved: SavedSmallBatch, needs_grad: tuple[bool, bool, bool, bool], grad_output: Tensor
) -> SmallBatchGradients:
    out = _allocate_input_gradients(saved, needs_grad)
    compute_small_batch_gradients(saved.batch, saved.options, saved.state, grad_output, saved.denominator, out)
    return out


class SmallBatch(torch.autograd.Function):
    """The first four arguments are the fields of a `SmallBatchInputs`. The result is as for the function below."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        scale: OptionalTensor,
        bias: OptionalTensor,
        options: SmallBatchOptions,
        params: LossParams,
    ) -> Tensor | tuple[Tensor, Tensor]:
        batch = SmallBatchInputs(queries, keys, scale, bias)
        loss, denominator, state = _FORWARD_BY_PARAMS_TYPE[type(params)](batch, options, params)
        save_state(ctx, SavedSmallBatch(batch, options, denominator, state))
        if state.term_stats is None:
            return loss
        stat_sums = state.term_stats.sum(1)
        ctx.mark_non_differentiable(stat_sums)
        return loss, stat_sums

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedSmallBatch, grad_output: Tensor, *_: Tensor) -> tuple[OptionalTensor, ...]:
        return *_small_batch_backward(saved, ctx.needs_input_grad[:4], grad_output), None, None


def compute_small_batch_loss(
    params: LossParams,
    options: SmallBatchOptions,
    queries: Tensor,
    keys: Tensor,
    scale: OptionalTensor = None,
    bias: OptionalTensor = None,
) -> Any:
    """Return the loss that the type of `params` selects. `queries` and `keys` must satisfy `is_small_batch`.

    With `options.needs_stats`, return it with the sums of `SmallBatchState.term_stats` over the terms.
    """
    if is_compiling():
        queries, keys, scale, bias = deduplicate_inputs(queries, keys, scale, bias)
    return get_fast_apply(SmallBatch)(queries, keys, scale, bias, options, params)
