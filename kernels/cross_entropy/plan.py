"""Builds the kernel arguments and grid of a launch over rows of logits, and chooses the layout of their gradient.

rows.py defines spans and peeling, and common/speculative_gradients.py the speculative gradient.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.common.softmax import SoftmaxParams
from fusedloss.kernels.common.speculative_gradients import should_speculate
from fusedloss.kernels.common.strided import StridedView, get_storage_span, make_strided_view
from fusedloss.kernels.cross_entropy.rows import CrossEntropyProblem
from fusedloss.kernels.cross_entropy.tiles import (
    CrossEntropyTile,
    RowPasses,
    choose_single_pass_span_size,
    choose_tile,
    choose_two_pass_span_size,
)
from fusedloss.kernels.runtime.hardware import cdiv, get_hardware
from fusedloss.kernels.runtime.language import tl
from fusedloss.kernels.runtime.thresholds import get_thresholds

# If a row has fewer classes than this, backward scans it again, because saving its `SoftmaxGrad` would be a large
# fraction of the memory traffic. Such a row is therefore never split among programs.
SHORT_ROW_LIMIT = 128


class CrossEntropyPlan(NamedTuple):
    problem: CrossEntropyProblem
    tile: CrossEntropyTile
    row_block_count: int  # the number of blocks of `tile.block_m` rows
    span_count: int  # the number of programs that share a row


def count_rows(logits: Tensor) -> int:
    """Return the row count of `logits`, (N, C, ...): the product of all sizes except C."""
    return math.prod(logits.shape[2:], start=logits.shape[0])


def count_padded_rows(logits: Tensor) -> int:
    """Return the row count of the `SoftmaxStates` buffers for `logits`.

    The padding keeps every buffer aligned. Otherwise Triton would compile one kernel variant for each alignment.
    """
    return round_up_to_16(count_rows(logits))


def _should_coalesce_classes(view: StridedView) -> bool:
    """Return True if adjacent threads should load adjacent classes of `view`.

    Return False if it is the rows that are adjacent in memory, as in transposed or NCHW logits.
    """
    return view.step == 1 or view.strides[0] != 1


def _have_same_strides(a: StridedView, b: StridedView) -> bool:
    return (a.sizes, a.strides, a.step) == (b.sizes, b.strides, b.step)


def _needs_peeling(view: StridedView, class_count: int) -> bool:
    """Return True if the rows of `view` are long and contiguous, but Triton cannot vectorize them without peeling.

    It vectorizes automatically only if `class_count` and the row strides are multiples of 16.
    """
    is_long = class_count >= get_thresholds().cross_entropy_min_peeled_classes
    return view.step == 1 and is_long and any(size % 16 for size in (class_count, *view.strides))


def plan_rows(
    logits: Tensor, target: Tensor, params: SoftmaxParams, grad_logits: StridedView | None, passes: RowPasses
) -> CrossEntropyPlan:
    """Plan a launch that runs `passes` over `logits`, (N, C, ...). `grad_logits` is given if the launch writes it."""
    view, hardware, itemsize = make_strided_view(logits, 1), get_hardware(logits), logits.element_size()
    row_count, class_count = count_rows(logits), logits.shape[1]
    peel = _needs_peeling(view, class_count) and (grad_logits is None or _have_same_strides(grad_logits, view))
    coalesce_classes = _should_coalesce_classes(view)
    tile = choose_tile(hardware, class_count, itemsize, coalesce_classes, peel, passes)
    span_size = max(class_count, 1)
    if class_count >= SHORT_ROW_LIMIT and passes != "both":
        span_size = choose_single_pass_span_size(hardware, tile, row_count, class_count)
    elif class_count >= SHORT_ROW_LIMIT and coalesce_classes:
        span_size = choose_two_pass_span_size(hardware, tile, class_count, itemsize)
    indices, probabilities = (
        (None, make_strided_view(target, 1)) if target.is_floating_point() else (make_strided_view(target), None)
    )
    same_strides = tl.constexpr(probabilities is not None and _have_same_strides(probabilities, view))
    problem = CrossEntropyProblem(params, view, indices, probabilities, row_count, class_count, span_size, same_strides)
    return CrossEntropyPlan(problem, tile, cdiv(row_count, tile.block_m), cdiv(class_count, span_size))


def should_speculate_grad_logits(logits: Tensor) -> bool:
    """Return True if `logits` are large enough for a speculative gradient, and their unsplit rows occupy all SMs.

    With fewer rows, separate scan and write passes utilize the GPU better.
    """
    if not should_speculate(logits):
        return False
    hardware, program_count = get_hardware(logits), count_rows(logits)
    if not _should_coalesce_classes(make_strided_view(logits, 1)):  # then even long rows share a program
        tile = choose_tile(
            hardware, logits.shape[1], logits.element_size(), coalesce_classes=False, peel=False, passes="both"
        )
        program_count //= tile.block_m
    return program_count >= 2 * hardware.num_sms


def allocate_grad_logits(logits: Tensor) -> Tensor:
    """Allocate the gradient with respect to `logits`, (N, C, ...).

    Peeling requires its rows to have the alignment of the logits' rows. So if gaps add at most 1/8 to the logits'
    storage, as after slicing off vocabulary padding or a sequence's last position, the gradient has the same gaps.
    """
    if _needs_peeling(make_strided_view(logits, 1), logits.shape[1]) and logits.data_ptr() % 16 == 0:
        element_count, storage_span = logits.numel(), get_storage_span(logits)
        if storage_span is not None and element_count < storage_span <= element_count + element_count // 8:
            return logits.new_empty_strided(logits.shape, logits.stride())
    return torch.empty_like(logits)
