"""The scan, forward and backward kernels of cross-entropy.

A scan is the online softmax over a row's classes, or over one span of them (rows.py). common/speculative_gradients.py
explains the `prediction` of `grad_output`, and the speculative gradient that forward writes for it.
"""

from typing import NamedTuple

from fusedloss.kernels.common.reduction import load_grad_scale
from fusedloss.kernels.common.softmax import (
    SoftmaxGrad,
    SoftmaxStates,
    load_class_weight,
    load_merged_states,
    store_state,
)
from fusedloss.kernels.common.speculative_gradients import Prediction, load_predicted_grad_scale, verify_prediction
from fusedloss.kernels.cross_entropy.exchange import StateExchange, exchange_states
from fusedloss.kernels.cross_entropy.gradients import CrossEntropyGradientViews, store_gradients
from fusedloss.kernels.cross_entropy.rows import CrossEntropyProblem, locate_rows, sum_over_rows
from fusedloss.kernels.cross_entropy.scan import compute_row_loss, load_target_logit, merge_lanes, scan_rows
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class CrossEntropyOutputs(NamedTuple):
    """The forward kernel's float32 outputs. Exactly one of `losses` and `sums` is None."""

    losses: Pointer | None  # (rows,)
    # (2, row blocks): each block's total loss, and its targets' total class weight, or for probabilities its row count
    sums: Pointer | None
    softmax_grads: Pointer | None  # (rows, 4): each row's `SoftmaxGrad`


@triton.jit
def cross_entropy_scan_kernel(
    problem: CrossEntropyProblem, partials: SoftmaxStates, target_logits: tl.tensor, tile: tl.constexpr
) -> None:
    """Scan rows that are split among programs or ranks. The forward kernel then merges the results.

    Reads the logits and targets. Writes each span's softmax state to `partials`, and `target_logits`, (rows,).
    Grid: (row blocks, spans of classes).
    """
    rows = locate_rows(problem, tl.program_id(0), tile)
    store_state(partials, tl.program_id(1), rows.index, scan_rows(problem, rows, tile, ""), rows.mask)
    tl.store(target_logits + rows.index, load_target_logit(problem, rows), rows.mask & (tl.program_id(1) == 0))


@triton.jit(debug=True)
def cross_entropy_forward_kernel(
    problem: CrossEntropyProblem,
    partials: SoftmaxStates,
    target_logits: tl.tensor,
    exchange: StateExchange | None,
    outputs: CrossEntropyOutputs,
    gradients: CrossEntropyGradientViews,
    tile: tl.constexpr,
) -> None:
    """Compute each row's loss, and assert that its target is in range.

    Reads the targets, and either the logits or, if the scan kernel ran first, `partials` and `target_logits`. Writes
    `outputs`, and the speculative gradient if `gradients.logits` is given and `gradients.grad_output` has a prediction.
    Grid: (row blocks,). With an `exchange`, each block has adjacent programs, one per span, which fill `partials`.
    """
    # Occupancy is low, so all small loads are issued first, where their latencies overlap.
    if gradients.logits is not None:
        scale, has_prediction = load_predicted_grad_scale(gradients.grad_output)
    span_count = 1 if exchange is None else partials.part_count
    block_index, block_count = tl.program_id(0) // span_count, tl.num_programs(0) // span_count
    rows = locate_rows(problem, block_index, tile, tl.program_id(0) % span_count)
    weight = rows.is_valid if problem.indices is None else load_class_weight(problem.params, rows.target, rows.is_valid)
    if target_logits is None:
        target_logit = load_target_logit(problem, rows)
    else:
        target_logit = tl.load(target_logits + rows.index, rows.mask, 0.0)
    if partials.max is None:
        non_target = scan_rows(problem, rows, tile, "" if gradients.logits is None else "evict_last")
    else:
        if exchange is not None:
            exchange_states(problem, rows, block_index, partials, exchange, tile)
        lane = tl.arange(0, tile.lane_count)[None, :, None]  # with any other size, each thread would load every part
        non_target = merge_lanes(rows, load_merged_states(partials, rows.index, rows.mask, lane))
    loss, grad = compute_row_loss(problem, rows, non_target, target_logit)

    if rows.span_index == 0:
        if outputs.losses is not None:
            tl.store(outputs.losses + rows.index, loss, rows.mask)
        else:
            tl.store(outputs.sums + block_index, sum_over_rows(loss))
            tl.store(outputs.sums + block_count + block_index, sum_over_rows(weight.to(tl.float32)))
        if outputs.softmax_grads is not None:
            for field in tl.static_range(4):
                tl.store(outputs.softmax_grads + rows.index.to(tl.int64) * 4 + field, grad[field], rows.mask)
    if gradients.logits is not None and has_prediction:
        store_gradients(problem, rows, grad, tl.where(rows.is_valid, scale, 0.0), gradients, tile)


@triton.jit
def _run_backward_block(
    problem: CrossEntropyProblem,
    block_index: tl.tensor,
    softmax_grads: tl.tensor,
    gradients: CrossEntropyGradientViews,
    tile: tl.constexpr,
) -> None:
    """Load or recompute the `SoftmaxGrad` of the rows in block `block_index`, and store their `gradients`."""
    rows = locate_rows(problem, block_index, tile)
    scale = tl.where(rows.is_valid, load_grad_scale(gradients.grad_output, rows.index, rows.mask), 0.0)
    if softmax_grads is None:
        target_logit = load_target_logit(problem, rows)
        _, grad = compute_row_loss(problem, rows, scan_rows(problem, rows, tile, ""), target_logit)
        tl.debug_barrier()  # the gradient may overwrite logits that another thread has not read yet
    else:
        ptr = softmax_grads + rows.index.to(tl.int64) * 4
        grad = SoftmaxGrad(
            tl.load(ptr, rows.mask, 0.0),
            tl.load(ptr + 1, rows.mask, 0.0),
            tl.load(ptr + 2, rows.mask, 0.0),
            tl.load(ptr + 3, rows.mask, 0.0),
        )
    store_gradients(problem, rows, grad, scale, gradients, tile)


@triton.jit
def cross_entropy_backward_kernel(
    problem: CrossEntropyProblem,
    softmax_grads: tl.tensor,
    gradients: CrossEntropyGradientViews,
    prediction: Prediction,
    tile: tl.constexpr,
) -> None:
    """Store `gradients`, unless forward already did so with a correct `prediction`.

    Reads the logits, the targets and forward's `softmax_grads`, (rows, 4). If that is None, it scans the rows again.
    Grid: (row blocks, spans of classes). With a `prediction`, axis 0 is a grid-stride loop over the row blocks.
    """
    if prediction is None:
        _run_backward_block(problem, tl.program_id(0), softmax_grads, gradients, tile)
    else:
        is_correct = verify_prediction(prediction, gradients.grad_output)
        for block_index in range(
            tl.program_id(0), tl.where(is_correct, 0, tl.cdiv(problem.row_count, tile.block_m)), tl.num_programs(0)
        ):
            _run_backward_block(problem, block_index, softmax_grads, gradients, tile)
