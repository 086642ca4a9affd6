"""The launchers of `distillation_loss`, whose inputs are both models' logits."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.reduction import make_grad_output, reduce_terms
from fusedloss.kernels.common.softmax import SoftmaxOptions, SoftmaxParams, make_softmax_params
from fusedloss.kernels.common.strided import StridedView, make_strided_view
from fusedloss.kernels.cross_entropy.plan import plan_rows
from fusedloss.kernels.cross_entropy.tiles import CrossEntropyTile
from fusedloss.kernels.distillation.divergence import DivergenceOptions, make_divergence_params
from fusedloss.kernels.distillation.kernels import (
    DistillationResults,
    GradLogitsArguments,
    allocate_row_states,
    allocate_token_results,
    distillation_backward_kernel,
    distillation_forward_kernel,
)
from fusedloss.kernels.distillation.rows import DistillationProblem
from fusedloss.kernels.runtime.hardware import cdiv, get_hardware
from fusedloss.kernels.runtime.launch import launch


class DistillationCall(NamedTuple):
    student_logits: Tensor  # (..., V), of which the first `num_classes` are used
    teacher_logits: Tensor  # (..., num_classes)
    target: Tensor  # (...)
    softmax: SoftmaxOptions
    divergence: DivergenceOptions

    @property
    def num_classes(self) -> int:
        return self.teacher_logits.shape[-1]


class DistillationState(NamedTuple):
    """The tensors that forward saves for backward."""

    denominator: Tensor | None  # given only for `reduction="mean"`
    row_states: Tensor  # from `allocate_row_states`


class DistillationRowPlan(NamedTuple):
    problem: DistillationProblem
    tile: CrossEntropyTile
    grid: tuple[int]


def plan_row_launch(
    call: DistillationCall, params: SoftmaxParams, grad_logits: StridedView | None
) -> DistillationRowPlan:
    """Plan a row kernel's launch, with cross-entropy's tiles.

    Rows are peeled (cross_entropy/rows.py) only if `grad_logits` has the logits' strides or is None. So it must be
    given if the launch writes it, unless the rows need no peeling.

    Rows are never split among programs, since the forward kernel makes several passes over each row.
    """
    logits, teacher_logits = call.student_logits, call.teacher_logits
    if call.num_classes < logits.shape[-1]:
        logits = logits[..., : call.num_classes]
    logits = logits[None] if logits.dim() == 1 else logits.movedim(-1, 1)
    student, tile, _, _ = plan_rows(logits, call.target, params, grad_logits, "scan")
    if get_hardware(logits).backend != "interpreter":
        # A mixture would spill registers with more than 8 logits for each thread.
        block_m = min(tile.block_m, max(1, 1024 // tile.block_n))
        num_warps = max(tile.num_warps, block_m * tile.block_n // (8 * 32))
        tile = dataclasses.replace(tile, block_m=block_m, num_warps=num_warps)
    teacher = make_strided_view(teacher_logits, teacher_logits.dim() - 1)
    if teacher[1:] != student.logits[1:]:  # with different strides, the two models' rows are aligned differently
        tile = dataclasses.replace(tile, peel=False)
    problem = DistillationProblem(student, teacher, make_divergence_params(call.divergence))
    return DistillationRowPlan(problem, tile, (cdiv(student.row_count, tile.block_m),))


def reduce_token_losses(
    results: DistillationResults, reduction: str, normalizer: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the loss, and its denominator if `reduction` is "mean"."""
    if reduction == "none":
        return results.term_table[0].view(results.divergence.shape).clone(), None
    return reduce_terms(results.term_table, reduction, normalizer)


def _make_softmax_params(call: DistillationCall) -> SoftmaxParams:
    return make_softmax_params(call.softmax, call.num_classes, None)


def run_distillation_forward(call: DistillationCall, normalizer: Tensor | None) -> tuple[Tensor, DistillationState]:
    """Return the loss, and the state for `run_distillation_backward`."""
    results, row_states = allocate_token_results(call.target), allocate_row_states(call.target)
    problem, tile, grid = plan_row_launch(call, _make_softmax_params(call), None)
    arguments = problem, None, call.target.numel(), results, row_states, GradLogitsArguments(), tile
    launch(distillation_forward_kernel, grid, call.student_logits, *arguments, num_warps=tile.num_warps)
    loss, denominator = reduce_token_losses(results, call.softmax.reduction, normalizer)
    return loss, DistillationState(denominator, row_states)


def run_distillation_backward(call: DistillationCall, state: DistillationState, grad_output: Tensor) -> Tensor:
    """Return the gradient with respect to `call.student_logits`."""
    grad_logits = torch.empty_like(call.student_logits)
    if call.num_classes < grad_logits.shape[-1]:
        grad_logits[..., call.num_classes :].zero_()
    grad_view = make_strided_view(grad_logits, grad_logits.dim() - 1)
    grad_arguments = GradLogitsArguments(grad_view, make_grad_output(grad_output, state.denominator))
    problem, tile, grid = plan_row_launch(call, _make_softmax_params(call), grad_view)
    arguments = problem, state.row_states, grad_arguments, tile
    launch(distillation_backward_kernel, grid, grad_logits, *arguments, num_warps=tile.num_warps)
    return grad_logits
