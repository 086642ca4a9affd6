"""The launchers of `linear_distillation_loss`. A pass takes two matmuls for the logits, and up to two for gradients.

For each chunk of non-ignored tokens, both models' logits are stored. They stay in float32, since the gradient of a
student near its teacher is their small difference. The row kernel computes the losses and the gradient with respect to
the student's logits, from which the matmuls of chunked_linear/ compute the gradients of the student's inputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.accumulator import SlicedAccumulator
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, TokenOrder, compact_tokens, split_into_chunks
from fusedloss.kernels.chunked_linear.context import LinearContext
from fusedloss.kernels.chunked_linear.float16_scales import Float16Scales, compute_float16_scales
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock, launch_logits_matmul
from fusedloss.kernels.chunked_linear.plan import ChunkPlan
from fusedloss.kernels.chunked_linear.token_table import allocate_zero_coefficients
from fusedloss.kernels.chunked_linear.types import LinearConfig, LinearGradients, LinearOperands, NeedsGrad
from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, make_grad_output
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.common.strided import make_strided_view
from fusedloss.kernels.distillation.divergence import DivergenceOptions
from fusedloss.kernels.distillation.given_logits import DistillationCall, plan_row_launch, reduce_token_losses
from fusedloss.kernels.distillation.kernels import (
    DistillationResults,
    GradLogitsArguments,
    allocate_token_results,
    distillation_forward_kernel,
    distillation_logits_kernel,
)
from fusedloss.kernels.distillation.plan import plan_distillation_chunks
from fusedloss.kernels.runtime.launch import launch


class DistillationModel(NamedTuple):
    """The student's or the teacher's hidden states and linear head."""

    hidden: Tensor  # (..., D)
    weight: Tensor  # (V, D)
    bias: Tensor | None  # (V,)
    logit_scale: float
    softcap: float  # 0 disables it
    dtype: torch.dtype  # of the matmuls' operands

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The differentiable inputs, in the order of `LinearGradients`."""
        return self.hidden, self.weight, self.bias

    def slice_classes(self, num_classes: int) -> "DistillationModel":
        """Return the model with views of the first `num_classes` rows of its weight and bias."""
        return self._replace(
            weight=self.weight[:num_classes], bias=None if self.bias is None else self.bias[:num_classes]
        )


class LinearDistillationCall(NamedTuple):
    student: DistillationModel  # only its first `num_classes` classes are used; the others get a zero gradient
    teacher: DistillationModel
    target: Tensor  # (...)
    ignore_index: int
    reduction: str
    divergence: DivergenceOptions
    needs_grad: NeedsGrad  # for `student.tensors`
    autocast: bool
    workspace_mib: float  # 0 selects the default budget

    @property
    def num_classes(self) -> int:
        return self.teacher.weight.shape[0]


class LinearDistillationOutput(NamedTuple):
    loss: Tensor
    results: DistillationResults
    denominator: Tensor | None  # given only for `reduction="mean"`
    gradients: LinearGradients  # for a grad_output of 1; all None unless forward precomputes them


def can_precompute_student_gradients(call: LinearDistillationCall) -> bool:
    """Return True if forward can compute the gradients for a grad_output of 1, which backward then scales.

    That requires a scalar loss, and no float16: without the value of grad_output, a float16 gradient may underflow.
    """
    dtypes = [call.student.dtype, *(tensor.dtype for tensor in call.student.tensors if tensor is not None)]
    return any(call.needs_grad) and call.reduction != "none" and torch.float16 not in dtypes


def _make_context(call: LinearDistillationCall, model: DistillationModel, needs_grad: NeedsGrad) -> LinearContext:
    softmax = SoftmaxOptions(call.ignore_index, call.reduction, logit_scale=model.logit_scale, softcap=model.softcap)
    config = LinearConfig(softmax, model.dtype, needs_grad, autocast=call.autocast, workspace_mib=call.workspace_mib)
    return LinearContext(LinearOperands(model.hidden, model.weight, call.target, model.bias), config)


class _ChunkLogits:
    """Holds one model's matmul operands and float32 logits for one chunk."""

    def __init__(self, context: LinearContext, plan: ChunkPlan) -> None:
        self.context = context
        self.weight = context.get_weight_slice(0, context.class_count, context.allocate_weight_copy(plan))
        self.gathered = context.allocate_scratch(plan.chunk_size, context.hidden_size)
        self.logits = allocate_float32(self.gathered, plan.chunk_size, round_up_to_16(context.class_count))

    def compute_logits(self, chunk: TokenChunk) -> LogitBlock:
        """Fill `self.gathered` and `self.logits` for `chunk`, and return the block that describes them."""
        block, tile = self.context.gather_chunk(chunk, self.gathered), self.context.tile
        launch_logits_matmul(distillation_logits_kernel, self.gathered, self.weight, self.logits, block, tile)
        return block


class _StudentGradients:
    """Holds a chunk's gradient with respect to the student's logits, and accumulates the inputs' gradients from it."""

    def __init__(
        self,
        call: LinearDistillationCall,
        student: _ChunkLogits,
        plan: ChunkPlan,
        grad_output: GradOutput,
        float16_scales: Float16Scales | None,
    ) -> None:
        context = student.context
        self.weight, self.grad_output = student.weight, grad_output
        self.grad_logits = context.allocate_scratch(plan.chunk_size, context.class_count)
        self.rounding_error = None
        if context.tracks_rounding_error:
            self.rounding_error = allocate_float32(self.grad_logits, 1, plan.chunk_size)
        # This context has all of the student's classes, so the gradients have the shapes of the inputs.
        unsliced_context = _make_context(call, call.student, call.needs_grad)
        self.accumulator = SlicedAccumulator(
            unsliced_context, plan, student.gathered, float16_scales=float16_scales, rounding_error=self.rounding_error
        )
        grad_weight = self.accumulator.gradients.weight
        if grad_weight is not None and call.num_classes < len(grad_weight):
            grad_weight[call.num_classes :].zero_()

    def make_kernel_arguments(self, chunk: TokenChunk) -> GradLogitsArguments:
        view, row_scale = make_strided_view(self.grad_logits, 1), self.accumulator.get_row_scale(chunk)
        return GradLogitsArguments(view, self.grad_output, row_scale, self.rounding_error)

    def accumulate_chunk(self, block: LogitBlock) -> None:
        self.accumulator.start_chunk(block.chunk)
        self.accumulator.add_slice(self.grad_logits, block, self.weight)
        self.accumulator.finalize_chunk(block.chunk)


class _DistillationPass:
    """One loop over all chunks of a call. Forward runs one, and backward another if it recomputes the gradients."""

    def __init__(self, call: LinearDistillationCall) -> None:
        self.call = call
        self.student = _make_context(call, call.student.slice_classes(call.num_classes), call.needs_grad)
        self.teacher = _make_context(call, call.teacher, NeedsGrad(False, False, False))
        workloads, unused_class_count = (
            (self.student.workload, self.teacher.workload),
            len(call.student.weight) - call.num_classes,
        )
        self.plan = plan_distillation_chunks(*workloads, self.student.budget, unused_class_count)
        self.order, self.mean_denominator = compact_tokens(self.student.softmax, call.target)

    def process_chunks(
        self, grad_output: GradOutput | None, float16_scales: Float16Scales | None = None
    ) -> tuple[DistillationResults, LinearGradients]:
        """Return the per-token results and the student's gradients, which are all None if `grad_output` is None."""
        call, context, plan = self.call, self.student, self.plan
        results = allocate_token_results(call.target)
        student, teacher = _ChunkLogits(context, plan), _ChunkLogits(self.teacher, plan)
        gradients = None if grad_output is None else _StudentGradients(call, student, plan, grad_output, float16_scales)
        chunk_call = DistillationCall(
            student.logits, teacher.logits, self.order.target, context.config.softmax, call.divergence
        )
        problem, tile, grid = plan_row_launch(chunk_call, context.softmax, None)
        problem = problem._replace(student=problem.student._replace(indices=None))  # the chunk supplies the targets

        for chunk in split_into_chunks(self.order, plan.chunk_size):
            teacher.compute_logits(chunk)
            block = student.compute_logits(chunk)
            grad_arguments = GradLogitsArguments() if gradients is None else gradients.make_kernel_arguments(chunk)
            arguments = problem, chunk, context.token_count, results, None, grad_arguments, tile
            launch(distillation_forward_kernel, grid, student.logits, *arguments, num_warps=tile.num_warps)
            if gradients is not None:
                gradients.accumulate_chunk(block)

        accumulated = LinearGradients() if gradients is None else gradients.accumulator.gradients
        if context.token_count == 0 and accumulated.weight is not None:  # no chunk has initialized it
            accumulated.weight.zero_()
        return results, accumulated


def run_linear_distillation_forward(
    call: LinearDistillationCall, normalizer: Tensor | None, should_precompute: bool
) -> LinearDistillationOutput:
    """Compute the loss and, with `should_precompute`, the gradients: see `can_precompute_student_gradients`."""
    forward_pass, grad_output = _DistillationPass(call), None
    if call.reduction == "mean" and normalizer is None:
        normalizer = forward_pass.mean_denominator
    if should_precompute:
        grad_output = make_grad_output(forward_pass.mean_denominator.new_ones(()), normalizer)
    results, gradients = forward_pass.process_chunks(grad_output)
    loss, denominator = reduce_token_losses(results, call.reduction, normalizer)
    return LinearDistillationOutput(loss, results, denominator, _cast_to_input_dtypes(gradients, call.student))


def run_linear_distillation_backward(
    call: LinearDistillationCall, term_table: Tensor, denominator: Tensor | None, grad_output: Tensor
) -> LinearGradients:
    """Recompute both models' logits, and return the student's gradients.

    `term_table` and `denominator` are forward's.
    """
    backward_pass, float16_scales = _DistillationPass(call), None
    if call.student.dtype == torch.float16 and backward_pass.student.token_count:
        grad_scale = grad_output if denominator is None else (grad_output / denominator).where(denominator != 0, 0)
        float16_scales = _compute_student_float16_scales(call, backward_pass.order, term_table, grad_scale)
    _, gradients = backward_pass.process_chunks(make_grad_output(grad_output, denominator), float16_scales)
    return _cast_to_input_dtypes(gradients, call.student)


def _compute_student_float16_scales(
    call: LinearDistillationCall, order: TokenOrder, term_table: Tensor, grad_scale: Tensor
) -> Float16Scales:
    """Return the scales that keep the logits' gradient in float16's range: see chunked_linear/float16_scales.py.

    They need an upper bound on each token's gradient, which Pinsker's inequality derives from its loss in `term_table`.
    """
    (beta, temperature, hard_weight), (loss, is_valid) = call.divergence, term_table.unbind()
    grad_bound = (2 * loss + (2 * loss).sqrt()) / temperature + loss
    if beta == 0:  # forward KL's gradient is bounded even if the loss is infinite
        grad_bound = grad_bound.clamp(max=1 / temperature + hard_weight)
    grad_bound = (grad_bound.clamp(min=2.0**-40) * grad_scale.abs().reshape(-1)).where(is_valid != 0, 0)
    table, coefficients = allocate_zero_coefficients(loss, len(loss))
    coefficients.grad_bound.copy_(grad_bound.nan_to_num(0, 0).index_select(0, order.token_index))
    return compute_float16_scales(order, table, None, abs(call.student.logit_scale))


def _cast_to_input_dtypes(gradients: LinearGradients, model: DistillationModel) -> LinearGradients:
    pairs = zip(gradients, model.tensors, strict=True)
    return LinearGradients(*(None if grad is None or x is None else grad.to(x.dtype) for grad, x in pairs))
