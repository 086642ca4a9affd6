"""Accumulates the gradients of the inputs from G, the gradient with respect to the logits, one block at a time.

A loss stores G in one of two forms, and each form has an accumulator. Both take the chunks in the order of
`split_into_chunks`, and skip every gradient that `LinearConfig.needs_grad` does not request.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.context import LinearContext
from fusedloss.kernels.chunked_linear.float16_scales import Float16Scales, apply_token_scales
from fusedloss.kernels.chunked_linear.gradient_matmuls import (
    add_bias_gradient,
    launch_hidden_gradient_matmul,
    launch_weight_gradient_matmul,
)
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock
from fusedloss.kernels.chunked_linear.plan import ChunkPlan, choose_class_splits
from fusedloss.kernels.chunked_linear.scatter import NO_CENTER_TERM, CenterTerm, scatter_hidden_gradient
from fusedloss.kernels.chunked_linear.target_rounding import (
    TargetGradientHook,
    WeightCorrection,
    correct_target_rounding,
)
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.common.reduction import allocate_float32


class GradientAccumulator:
    """Holds the gradient buffers. In every method, `logits` identifies the block that `grad_logits` belongs to."""

    def __init__(self, context: LinearContext, plan: ChunkPlan, initial: LinearGradients | None = None) -> None:
        """Allocate the gradients, or add in place to `initial`, the gradients from other tokens of the same call."""
        self.context, self._is_initialized = context, initial is not None
        self.gradients = _allocate_gradients(context, plan) if initial is None else initial
        # The current chunk's rows of the hidden states' gradient, as one float32 matrix for each split-K partial sum.
        self.hidden_parts = None
        if context.config.needs_grad.hidden:
            shape = choose_class_splits(context.workload, plan), plan.chunk_size, round_up_to_16(context.hidden_size)
            self.hidden_parts = allocate_float32(context.operands.hidden, *shape)

    def zero_gradients(self) -> LinearGradients:
        """Return the gradients filled with zeros, for a call that has no token or no class."""
        return LinearGradients(*(None if gradient is None else gradient.zero_() for gradient in self.gradients))

    def _add_hidden_gradient(self, grad_logits: Tensor, logits: LogitBlock, weight_slice: Tensor) -> None:
        if self.hidden_parts is not None:
            block = logits.chunk, logits.class_count, self.context.tile
            launch_hidden_gradient_matmul(
                grad_logits, weight_slice, self.hidden_parts, *block, accumulate=logits.class_start > 0
            )

    def _add_weight_gradient(
        self, grad_logits: Tensor, logits: LogitBlock, hidden: Tensor, factor: Tensor | None
    ) -> None:
        """Add `factor * grad_logits.T @ hidden` to the weight's gradient. `factor` is a scalar."""
        if self.gradients.weight is not None:
            out = _slice_classes(self.gradients.weight, logits)
            block = logits.chunk, logits.class_count, self.context.tile
            launch_weight_gradient_matmul(
                grad_logits, hidden, out, *block, factor=factor, is_initialized=self._is_initialized
            )

    def _make_weight_correction(self, hidden: Tensor, factor: Tensor | None) -> WeightCorrection | None:
        """Return the correction, if any, for the `_add_weight_gradient` call that took `hidden` and `factor`."""
        if self.gradients.weight is None or not self.context.corrects_weight_gradient:
            return None
        return WeightCorrection(self.gradients.weight, hidden, factor)

    def _add_bias_gradient(self, grad_logits: Tensor, logits: LogitBlock, factor: Tensor | None) -> None:
        """Add the column sums of `factor * grad_logits` to the bias's gradient. `factor` has one value per row."""
        if self.gradients.bias is not None:
            add_bias_gradient(grad_logits, _slice_classes(self.gradients.bias, logits), logits.chunk, factor)

    def _scatter_hidden_gradient(
        self, chunk: TokenChunk, factor: Tensor | None, rounding_error: Tensor | None, center_term: CenterTerm
    ) -> None:
        """Write the chunk's rows of the hidden states' gradient. `HiddenGradientParts` describes the arguments."""
        if self.hidden_parts is not None and self.gradients.hidden is not None:
            weight, dtype, out = self.context.operands.weight, self.context.config.dtype, self.gradients.hidden
            scatter_hidden_gradient(self.hidden_parts, rounding_error, factor, weight, chunk, out, dtype, center_term)


class SlicedAccumulator(GradientAccumulator):
    """The accumulator for a loss that stores G itself, one slice of the classes at a time.

    For each chunk, call `start_chunk`, then `add_slice` for each slice in ascending order, and then `finalize_chunk`.
    """

    def __init__(
        self,
        context: LinearContext,
        plan: ChunkPlan,
        gathered_hidden: Tensor,
        *,
        initial: LinearGradients | None = None,
        float16_scales: Float16Scales | None = None,
        rounding_error: Tensor | None = None,
    ) -> None:
        """Bind the buffers that the caller refills for each chunk: `gathered_hidden` and any `rounding_error`.

        `rounding_error` is (part_count, chunk_size), float32: see scatter.py.
        With `float16_scales`, the caller stores each row of G divided by `get_row_scale`.
        """
        super().__init__(context, plan, initial)
        self._gathered_hidden, self._float16_scales = gathered_hidden, float16_scales
        self._scaled_hidden = None
        if float16_scales is not None and context.workload.copies_hidden:
            self._scaled_hidden = torch.empty_like(gathered_hidden)
        # A row's `rounding_error` already includes the error of its target's entry.
        self._target_error = None
        if rounding_error is None and context.corrects_target_rounding and context.config.needs_grad.hidden:
            self._target_error = allocate_float32(gathered_hidden, 1, plan.chunk_size)
        self._rounding_error = self._target_error if rounding_error is None else rounding_error
        self._row_scale: Tensor | None = None

    def get_row_scale(self, chunk: TokenChunk) -> Tensor | None:
        """Return the float16 scale of each row of `chunk`, or None if G is not scaled."""
        return None if self._float16_scales is None else self._float16_scales.combined_scale[chunk.start :]

    def start_chunk(self, chunk: TokenChunk) -> None:
        """Prepare the operand of the weight gradient's matmul. `gathered_hidden` must already hold `chunk`."""
        self._row_scale = self.get_row_scale(chunk)
        if self._float16_scales is not None and self._scaled_hidden is not None:
            apply_token_scales(self._gathered_hidden, chunk, self._float16_scales, self._scaled_hidden)

    def add_slice(
        self,
        grad_logits: Tensor,
        logits: LogitBlock,
        weight_slice: Tensor,
        target_gradients: Tensor | TargetGradientHook | None = None,
        *,
        completes_hidden_gradient: bool = False,
    ) -> None:
        """Add the gradients of one block. `target_gradients` is as for `correct_target_rounding`.

        The call's last block may set `completes_hidden_gradient`, unless it has `target_gradients`. `finalize_chunk`
        and `start_hidden_all_reduce` then run here, before the weight gradient's matmul.
        """
        hidden = self._gathered_hidden if self._scaled_hidden is None else self._scaled_hidden
        global_scale = None if self._float16_scales is None else self._float16_scales.global_scale
        self._add_hidden_gradient(grad_logits, logits, weight_slice)
        if completes_hidden_gradient:
            self.finalize_chunk(logits.chunk)
            start_hidden_all_reduce(self.context, self.gradients)
        self._add_weight_gradient(grad_logits, logits, hidden, global_scale)
        if target_gradients is not None and self.context.corrects_target_rounding:
            correction = self._make_weight_correction(hidden, global_scale)
            correct_target_rounding(
                grad_logits, logits, target_gradients, rounding_error=self._target_error, weight_correction=correction
            )
        self._add_bias_gradient(grad_logits, logits, self._row_scale)

    def finalize_chunk(self, chunk: TokenChunk) -> None:
        """Write the chunk's rows of the hidden states' gradient."""
        self._scatter_hidden_gradient(chunk, self._row_scale, self._rounding_error, NO_CENTER_TERM)


class FactoredAccumulator(GradientAccumulator):
    """The accumulator for a loss that stores `exponentials` over all classes, with G = `row_factor * exponentials`."""

    def add_chunk(
        self,
        exponentials: Tensor,
        logits: LogitBlock,
        weight: Tensor | None,
        scaled_hidden: Tensor,
        row_factor: Tensor,
        rounding_error: Tensor,
        *,
        weight_chunk: TokenChunk | None,
        target_gradients: Tensor | None = None,
        add_extra_classes: Callable[[TokenChunk, Tensor | None], CenterTerm] | None = None,
        defers_scatter: bool = False,
        completes_hidden_gradient: bool = False,
    ) -> None:
        """Add the gradients of one chunk. `weight` may be None if the hidden states need no gradient.

        `scaled_hidden` is the gathered hidden states times `row_factor`. The weight gradient's matmul runs on
        `weight_chunk`, and is left to the caller if that is None. `add_extra_classes` may add the terms of classes
        outside `weight` to the partial sums of the hidden states' gradient, before they are scattered.
        `rounding_error` is as in scatter.py, and `target_gradients` as for `correct_target_rounding`. With
        `defers_scatter`, the caller scatters `hidden_parts`. With `completes_hidden_gradient`,
        `start_hidden_all_reduce` runs after the scatter.
        """
        if weight is not None:
            self._add_hidden_gradient(exponentials, logits, weight)
        center_term = (
            NO_CENTER_TERM if add_extra_classes is None else add_extra_classes(logits.chunk, self.hidden_parts)
        )
        if not defers_scatter:
            self._scatter_hidden_gradient(logits.chunk, row_factor, rounding_error, center_term)
        if completes_hidden_gradient:
            start_hidden_all_reduce(self.context, self.gradients)
        self._add_bias_gradient(exponentials, logits, row_factor)
        if weight_chunk is not None:
            self._add_weight_gradient(exponentials, logits._replace(chunk=weight_chunk), scaled_hidden, None)
            if target_gradients is not None:
                correction = self._make_weight_correction(scaled_hidden, None)
                correct_target_rounding(exponentials, logits, target_gradients, weight_correction=correction)


def start_hidden_all_reduce(context: LinearContext, gradients: LinearGradients) -> None:
    """On a shard, start to sum `gradients.hidden` across ranks. No later kernel of the call may access it."""
    if context.shard is not None and context.shard.start_all_reduce is not None and gradients.hidden is not None:
        context.shard.start_all_reduce(gradients.hidden)


def _allocate_gradients(context: LinearContext, plan: ChunkPlan) -> LinearGradients:
    hidden, weight, needs_grad = context.operands.hidden, context.operands.weight, context.config.needs_grad
    dtype = torch.float32 if context.config.has_float32_gradients else None
    grad_hidden = None
    if needs_grad.hidden and context.shard is not None:  # the ranks' terms may cancel, so they are summed in float32
        grad_hidden = allocate_float32(hidden, *hidden.shape)
    elif needs_grad.hidden:
        grad_hidden = torch.empty_like(hidden, dtype=dtype)
    weight_dtype = torch.float32 if plan.has_float32_weight_sum or context.config.has_float32_weight_grad else dtype
    return LinearGradients(
        hidden=grad_hidden,
        weight=torch.empty_like(weight, dtype=weight_dtype) if needs_grad.weight else None,
        bias=weight.new_zeros(context.class_count, dtype=torch.float32) if needs_grad.bias else None,
    )


def _slice_classes(gradient: Tensor, logits: LogitBlock) -> Tensor:
    """Return the rows of `gradient` for the classes of `logits`; all rows if only the device knows their count."""
    if isinstance(logits.class_count, Tensor) or logits.class_count == len(gradient):
        return gradient
    return gradient[logits.class_start : logits.class_start + logits.class_count]
