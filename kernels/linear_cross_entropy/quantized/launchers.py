"""The quantized pass: the logits matmul runs in int8 and both gradient matmuls in float8, at twice bfloat16's rate.

The exact classes, which stay in bfloat16 (see vocabulary.py), run through the three-matmul pass as a small linear head,
with `QuantizedClasses` as its `ExtraClasses`. The 8-bit matmuls span the full vocabulary, with zeros for the exact
classes. Skipping those columns, usually a sixteenth, would cost more than it saves, since the weight gradient could
then not be stored in full tiles.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, TokenOrder
from fusedloss.kernels.chunked_linear.gather import gather_rows
from fusedloss.kernels.chunked_linear.gradient_matmuls import (
    Float8Scales,
    add_bias_gradient,
    launch_hidden_gradient_matmul,
    launch_weight_gradient_matmul,
)
from fusedloss.kernels.chunked_linear.plan import ChunkPlan
from fusedloss.kernels.chunked_linear.scatter import NO_CENTER_TERM, CenterTerm
from fusedloss.kernels.chunked_linear.shifts import LogitShifts, allocate_shifts
from fusedloss.kernels.chunked_linear.types import LinearGradients
from fusedloss.kernels.common.math import LOWEST
from fusedloss.kernels.common.matmul import make_8bit_tile, round_up_to_16
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.softmax import SoftmaxParams, SoftmaxStates, allocate_states
from fusedloss.kernels.linear_cross_entropy.chunk_completion import LossTotal
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.quantized.epilogue import (
    ExactClassTotals,
    QuantizedBuffers,
    QuantizedLogitBlock,
    compute_quantized_exponentials,
)
from fusedloss.kernels.linear_cross_entropy.quantized.plan import SAMPLE_ROW_COUNT
from fusedloss.kernels.linear_cross_entropy.quantized.quantization import (
    E4M3_MAX,
    INT8_MAX,
    MIN_AMAX,
    allocate_quantized_matrix,
    compute_bases,
    compute_column_scales,
    quantize_rows,
    transpose_to_float8,
)
from fusedloss.kernels.linear_cross_entropy.quantized.vocabulary import (
    find_masked_classes,
    partition_vocabulary,
    scatter_exact_rows,
)
from fusedloss.kernels.linear_cross_entropy.three_matmuls import ExtraClasses, finalize_gradients, run_three_matmul_pass
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput, PrecomputedGradients
from fusedloss.kernels.runtime.hardware import cdiv


def run_quantized_pass(
    context: HeadContext, plan: ChunkPlan, out: HeadOutput, total: LossTotal
) -> PrecomputedGradients:
    """Do as `run_three_matmul_pass`, but defer nothing to backward.

    `plan.slice_size` is the maximum number of exact classes.
    """
    assert context.mask is None and context.target_transform is None, "the quantized kernels call no hooks"
    quantized = QuantizedClasses(context, plan, out.state.order)
    exact = quantized.exact
    exact_inputs = context.inputs._replace(
        weight=exact.weight,
        class_weight=exact.select_entries(context.softmax.class_weight),
        bias=exact.select_entries(context.affine.bias),
    )
    exact_context = HeadContext(exact_inputs, context.options, active_class_count=exact.class_count)
    if context.inputs.weight.dtype == torch.float32:  # `exact.weight` is bfloat16, but its gradient must be float32
        plan = plan._replace(has_float32_weight_sum=True)
    exact_out = out._replace(state=out.state._replace(order=exact.order))
    precomputed = run_three_matmul_pass(exact_context, plan, exact_out, total, quantized)
    if (prediction := out.results.prediction) is not None:
        # The pass stored an index into the exact classes, or -1 for a quantized class or an ignored token.
        class_index = exact.class_indices[prediction.clamp(0, len(exact.class_indices) - 1)]
        prediction.copy_(class_index.where(prediction >= 0, -1))
    return PrecomputedGradients(quantized.merge_gradients(finalize_gradients(exact_context, precomputed, exact.order)))


class QuantizedClasses(ExtraClasses):
    """Holds one call's 8-bit weight, the buffers for one chunk, and the full weight and bias gradients."""

    has_center_term = True

    def __init__(self, context: HeadContext, plan: ChunkPlan, order: TokenOrder) -> None:
        self.workload, self.softmax = context.workload, context.softmax._replace(logit_scale=None)
        self.logit_scale = 1.0 if context.softmax.logit_scale is None else context.softmax.logit_scale
        self.float8_tile = make_8bit_tile(self.workload.tile, is_int8=False)
        self.needs_token_stats = context.options.needs_token_stats
        self._quantize_weight(context, plan, order)
        self._allocate_chunk_buffers(context.inputs.weight, plan)
        self._allocate_gradients(context.inputs.weight, plan)

    def _quantize_weight(self, context: HeadContext, plan: ChunkPlan, order: TokenOrder) -> None:
        """Quantize the weight, and partition the vocabulary by the resulting scales and mean logits."""
        workload, weight, bias, softmax = self.workload, context.inputs.weight, context.affine.bias, context.softmax
        is_masked = find_masked_classes(bias, self.logit_scale)
        sampled_classes = slice(None, None, cdiv(workload.class_count, SAMPLE_ROW_COUNT))
        self.hidden_basis, weight_basis = compute_bases(
            _sample_hidden_states(context.inputs.hidden, softmax, order),
            weight[sampled_classes],
            None if is_masked is None else is_masked[sampled_classes],
        )
        self.int8_hidden = allocate_quantized_matrix(weight, plan.chunk_size, workload.hidden_size)
        self.int8_weight = int8_weight = allocate_quantized_matrix(weight, workload.class_count, workload.hidden_size)
        quantize_rows(weight, weight_basis, int8_weight, is_offset_centered=False)
        if is_masked is not None:
            int8_weight.scale.masked_fill_(is_masked, 0)
        mean_logit = (int8_weight.offset if bias is None else int8_weight.offset + bias) * self.logit_scale
        self.exact, self.class_params = partition_vocabulary(
            weight, softmax, order, int8_weight.scale, mean_logit, plan.slice_size, self.float8_tile.block_n
        )
        if workload.needs_hidden_grad:
            # The float8 weight is made from the int8 one, which has half the original's bytes and a known range.
            shape = round_up_to_16(workload.hidden_size), round_up_to_16(workload.class_count)
            class_scale = self.class_params.scale
            global_scale = class_scale.amax().clamp(min=MIN_AMAX.value) * (INT8_MAX.value / E4M3_MAX.value)
            self.float8_weight_transposed = weight.new_empty(shape, dtype=torch.float8_e4m3fn)
            transpose_to_float8(int8_weight.integers, class_scale / global_scale, None, self.float8_weight_transposed)
            padding = 0, shape[0] - workload.hidden_size
            self.weight_column_scale = F.pad(global_scale * self.hidden_basis.smoothing, padding)

    def _allocate_chunk_buffers(self, device_tensor: Tensor, plan: ChunkPlan) -> None:
        workload, chunk_size, tile = self.workload, plan.chunk_size, self.float8_tile
        if workload.needs_weight_grad:
            shape = round_up_to_16(workload.hidden_size), chunk_size
            self.float8_hidden_transposed = device_tensor.new_empty(shape, dtype=torch.float8_e4m3fn)
            self.hidden_column_scale = allocate_float32(device_tensor, shape[0])

        # The partial statistics hold the exact classes' parts, followed by the quantized classes' parts.
        self.exact_part_count = cdiv(plan.slice_size, tile.block_n)
        part_count, quantized_parts = cdiv(workload.class_count, tile.block_n), slice(self.exact_part_count, None)
        self.partials = allocate_states(
            device_tensor, self.exact_part_count + part_count, chunk_size, with_label_mass=False
        )
        self.entropy_sum = self.argmax = None
        if self.needs_token_stats:
            self.entropy_sum = torch.zeros_like(self.partials.max)
            self.argmax = torch.full_like(self.partials.max, -1, dtype=torch.int32)

        exponentials = transposed_exponentials = row_sums = None
        if workload.needs_hidden_grad:
            shape = chunk_size, round_up_to_16(workload.class_count)
            exponentials = device_tensor.new_empty(shape, dtype=torch.float8_e5m2)
        if workload.needs_weight_grad or workload.needs_bias_grad:
            shape = workload.class_count, chunk_size
            transposed_exponentials = device_tensor.new_empty(shape, dtype=torch.float8_e5m2)
        if workload.needs_hidden_grad and (self.softmax.softcap or self.needs_token_stats):
            row_sums = allocate_float32(device_tensor, part_count, chunk_size)
        self.buffers = QuantizedBuffers(
            exponentials=exponentials,
            transposed_exponentials=transposed_exponentials,
            partials=_slice_parts(self.partials, quantized_parts),
            row_sums=row_sums,
            entropy_sum=None if self.entropy_sum is None else self.entropy_sum[quantized_parts],
            totals=ExactClassTotals(
                allocate_float32(device_tensor, chunk_size), allocate_float32(device_tensor, chunk_size)
            ),
            shifts=allocate_shifts(device_tensor, chunk_size),
            retry_blocks=device_tensor.new_empty(chunk_size // tile.block_m, dtype=torch.int32),
            row_scale=allocate_float32(device_tensor, chunk_size),
        )

    def _allocate_gradients(self, weight: Tensor, plan: ChunkPlan) -> None:
        self.grad_weight = self.grad_bias = None
        if self.workload.needs_weight_grad:
            is_float32 = plan.has_float32_weight_sum or not self.workload.has_16bit_weight_grad
            self.grad_weight = torch.empty_like(weight, dtype=torch.float32 if is_float32 else None)
        if self.workload.needs_bias_grad:
            self.grad_bias = weight.new_zeros(self.workload.class_count, dtype=torch.float32)

    def extend_partial_stats(
        self, partial_stats: PartialSoftmaxStats, rounding_error: Tensor | None
    ) -> tuple[PartialSoftmaxStats, PartialSoftmaxStats]:
        # No kernel writes the parts after the last exact class, so they are initialized as empty.
        exact_partials = _slice_parts(self.partials, slice(self.exact_part_count))
        exact_partials.max.fill_(LOWEST.value)
        exact_partials.sum_exp.zero_()
        if rounding_error is not None:
            rounding_error.zero_()
        partial_stats = partial_stats._replace(entropy_sum=self.entropy_sum, argmax=self.argmax)
        return partial_stats._replace(partials=exact_partials), partial_stats._replace(partials=self.partials)

    def compute_exponentials(
        self, chunk: TokenChunk, gathered_hidden: Tensor, partial_stats: PartialSoftmaxStats, shifts: LogitShifts
    ) -> bool:
        x, w, workload = self.int8_hidden, self.int8_weight, self.workload
        quantize_rows(gathered_hidden[:, : workload.hidden_size], self.hidden_basis, x, is_offset_centered=True)
        logits = QuantizedLogitBlock(
            softmax=self.softmax,
            logit_scale=self.logit_scale,
            chunk=chunk,
            token_scale=x.scale,
            token_offset=x.offset,
            class_params=self.class_params,
            class_count=workload.class_count,
            hidden_size=workload.hidden_size,
        )
        int8_tile = make_8bit_tile(workload.tile, is_int8=True)
        compute_quantized_exponentials(x.integers, w.integers, logits, partial_stats, shifts, self.buffers, int8_tile)
        return True

    def add_hidden_gradient(self, chunk: TokenChunk, parts: Tensor | None) -> CenterTerm:
        buffers = self.buffers
        if parts is None or buffers.exponentials is None:
            return NO_CENTER_TERM
        launch_hidden_gradient_matmul(
            buffers.exponentials,
            self.float8_weight_transposed,
            parts,
            chunk,
            self.workload.class_count,
            self.float8_tile,
            accumulate=True,
            scales=Float8Scales(row_scale=buffers.row_scale, column_scale=self.weight_column_scale),
        )
        # The float8 weight is centered, so the caller adds the mean weight row times each row sum of E.
        row_sums = buffers.partials.sum_exp if buffers.row_sums is None else buffers.row_sums
        weight_mean = self.hidden_basis.other_mean
        return CenterTerm(center=weight_mean, row_sums=row_sums, part_count=len(row_sums), scale=buffers.row_scale)

    def add_weight_and_bias_gradients(self, chunk: TokenChunk, gathered_hidden: Tensor, row_factor: Tensor) -> None:
        e_transposed, row_scale = self.buffers.transposed_exponentials, self.buffers.row_scale
        if e_transposed is None:
            return
        if self.grad_weight is not None:
            compute_column_scales(gathered_hidden, row_scale, self.hidden_column_scale)
            transpose_to_float8(gathered_hidden, row_scale, self.hidden_column_scale, self.float8_hidden_transposed)
            launch_weight_gradient_matmul(
                e_transposed,
                self.float8_hidden_transposed,
                self.grad_weight,
                chunk,
                self.workload.class_count,
                self.float8_tile,
                scales=Float8Scales(row_scale=self.class_params.inverse_boost, column_scale=self.hidden_column_scale),
            )
        if self.grad_bias is not None:
            add_bias_gradient(e_transposed.t(), self.grad_bias, chunk, row_scale.mul_(row_factor))

    def merge_gradients(self, exact_gradients: LinearGradients) -> LinearGradients:
        """Return the full vocabulary's gradients, given the `exact_gradients` of the three-matmul pass."""
        if self.grad_weight is not None and exact_gradients.weight is not None:
            scatter_exact_rows(self.exact, exact_gradients.weight, self.grad_weight)
        if self.grad_bias is not None and exact_gradients.bias is not None:
            self.grad_bias.mul_(self.class_params.inverse_boost[: self.workload.class_count])
            scatter_exact_rows(self.exact, exact_gradients.bias.unsqueeze(1), self.grad_bias.unsqueeze(1))
        return LinearGradients(hidden=exact_gradients.hidden, weight=self.grad_weight, bias=self.grad_bias)


def _sample_hidden_states(hidden: Tensor, softmax: SoftmaxParams, order: TokenOrder) -> Tensor:
    """Return evenly spaced rows of `hidden`, from non-ignored tokens only: an ignored token's row may hold NaN."""
    token_count = len(order.token_index)
    sample_count = min(SAMPLE_ROW_COUNT, token_count)
    valid_count = order.valid_token_count.clamp(0, token_count)  # uninitialized if kernels are compiled but not run
    positions = torch.arange(sample_count, device=hidden.device) * valid_count // sample_count
    return gather_rows(hidden, softmax, order.token_index[positions], order.target[positions], torch.bfloat16)


def _slice_parts(partials: SoftmaxStates, part_range: slice) -> SoftmaxStates:
    row_max = partials.max[part_range]
    return partials._replace(max=row_max, sum_exp=partials.sum_exp[part_range], part_count=len(row_max))
