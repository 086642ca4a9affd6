"""The autograd Function and custom operators of the batch-hard triplet loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.collectives import reduce_mean_across_ranks
from fusedloss.autograd.common.function_utils import forbid_double_backward, register_custom_op, save_state
from fusedloss.kernels.batch_hard.backward import (
    BatchHardGradients,
    BatchHardNeedsGrad,
    BatchHardSaved,
    launch_backward,
)
from fusedloss.kernels.batch_hard.forward import (
    BackwardPreparation,
    BatchHardOptions,
    BatchHardOutputs,
    allocate_outputs,
    launch_forward,
)
from fusedloss.kernels.common.reduction import allocate_float32, allocate_loss_outputs, reduce_table
from fusedloss.kernels.embeddings.pairing import InverseNorms, LabeledBatch, compute_batch_inverse_norms
from fusedloss.kernels.runtime.compat import is_traced


class _BatchHardResult(NamedTuple):
    loss: Tensor
    denominator: Tensor | None  # a scalar, if the reduction is a mean
    inverse_norms: InverseNorms
    outputs: BatchHardOutputs


def _make_fake_forward_outputs(
    batch: LabeledBatch, options: BatchHardOptions, preparation: BackwardPreparation
) -> _BatchHardResult:
    loss, denominator = allocate_loss_outputs(batch.embeddings, batch.labels.shape, options.reduction)
    outputs = allocate_outputs(batch, zero_gradient=False, copy_mined_rows=preparation.copy_mined_rows)
    return _BatchHardResult(loss, denominator, compute_batch_inverse_norms(batch, allocate_only=True), outputs)


@register_custom_op(_make_fake_forward_outputs)
def _batch_hard_forward(
    batch: LabeledBatch, options: BatchHardOptions, preparation: BackwardPreparation
) -> _BatchHardResult:
    inverse_norms = compute_batch_inverse_norms(batch)
    outputs = launch_forward(batch, inverse_norms, options, preparation)
    loss, denominator = reduce_table(outputs.table, options.reduction)
    return _BatchHardResult(loss, denominator, inverse_norms, outputs)


def _make_fake_gradients(saved: BatchHardSaved, *_: Tensor | None) -> BatchHardGradients:
    gradients = (
        allocate_float32(rows, *rows.shape) if needs_grad and rows is not None else None
        for rows, needs_grad in zip((saved.embeddings, saved.candidates), saved.needs_grad, strict=True)
    )
    return BatchHardGradients(*gradients)


@register_custom_op(_make_fake_gradients)
def _batch_hard_backward(
    saved: BatchHardSaved, grad_output: Tensor, zeroed_gradient: Tensor | None
) -> BatchHardGradients:
    return launch_backward(saved, grad_output, zeroed_gradient)


# The mined indices do not depend on the options, so these values are arbitrary.
_MINING_OPTIONS = BatchHardOptions(margin=0.0, soft=False, include_lone_anchors=False, reduction="none")
_NO_PREPARATION = BackwardPreparation(zero_gradient=False, copy_mined_rows=False)


def compute_mined_indices(batch: LabeledBatch) -> Tensor:
    """Return the indices of the hardest positives and negatives, (2, B) int64, with -1 where an anchor has none.

    `batch` must not require a gradient.
    """
    return _batch_hard_forward(batch, _MINING_OPTIONS, _NO_PREPARATION).outputs.mined_indices


class BatchHard(torch.autograd.Function):
    """Compute the loss, and the non-differentiable table that `AnchorTable` describes.

    `embeddings` and `ref_embeddings` repeat those of `batch`, because autograd does not track tensors inside a tuple.
    """

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        ref_embeddings: Tensor | None,
        batch: LabeledBatch,
        options: BatchHardOptions,
        group: ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        needs_grad = BatchHardNeedsGrad(ctx.needs_input_grad[0], ctx.needs_input_grad[1])
        # Backward accumulates into the zeroed gradient in place, and a traced operator must not mutate its inputs.
        zero_gradient = needs_grad.embeddings and not is_traced(embeddings)
        # `ref_embeddings` that need no gradient, such as a memory bank, are often overwritten before backward.
        copy_mined_rows = ref_embeddings is not None and needs_grad.embeddings and not needs_grad.ref_embeddings
        preparation = BackwardPreparation(zero_gradient, copy_mined_rows)
        loss, denominator, inverse_norms, outputs = _batch_hard_forward(batch, options, preparation)
        table = outputs.table
        if group is not None and denominator is not None:
            loss, denominator = reduce_mean_across_ranks(table, group)

        if copy_mined_rows:
            candidates, mined_indices = outputs.mined_rows, None
            inverse_norms = InverseNorms(inverse_norms.embeddings, outputs.mined_inverse_norms)
        else:
            candidates, mined_indices = ref_embeddings, outputs.mined_indices
        saved = BatchHardSaved(
            embeddings, candidates, inverse_norms, mined_indices, table, denominator, batch.distance, needs_grad
        )
        save_state(ctx, saved)
        ctx.zeroed_gradient = outputs.zeroed_gradient  # not in `saved`, because backward mutates and returns it
        ctx.mark_non_differentiable(table)
        ctx.set_materialize_grads(False)
        return loss, table

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: BatchHardSaved, grad_output: Tensor, _: None) -> tuple[Tensor | None, ...]:
        zeroed_gradient = ctx.zeroed_gradient
        if zeroed_gradient is not None:
            ctx.zeroed_gradient = None  # a second backward pass must allocate new zeros
        gradients = _batch_hard_backward(saved, grad_output, zeroed_gradient)
        return gradients.embeddings, gradients.ref_embeddings, None, None, None
