"""Computes and stores the gradients with respect to logits and probability targets, from each row's `SoftmaxGrad`.

rows.py defines a row's spans, body and edges.
"""

from typing import NamedTuple

from fusedloss.kernels.common.math import exp
from fusedloss.kernels.common.reduction import GradOutput
from fusedloss.kernels.common.softmax import SoftmaxGrad, load_class_weight, scale_and_cap, scale_and_cap_backward
from fusedloss.kernels.common.strided import StridedView
from fusedloss.kernels.cross_entropy.rows import (
    ColumnBlock,
    CrossEntropyProblem,
    RowBlock,
    get_body_columns,
    get_edge_columns,
    get_element_ptr,
    get_load_mask,
)
from fusedloss.kernels.cross_entropy.scan import load_label_mass
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX


class CrossEntropyGradientViews(NamedTuple):
    """`grad_output`, and the gradients that a kernel stores. A gradient that is not needed is None."""

    grad_output: GradOutput | None = None
    logits: StridedView | None = None  # may alias the logits
    probabilities: StridedView | None = None
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _store_block_gradients(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    grad: SoftmaxGrad,
    scale: tl.tensor,
    gradients: CrossEntropyGradientViews,
    alignment: tl.constexpr,
) -> None:
    """Load the logits of `rows` x `columns`, and store their `gradients`."""
    ptr = get_element_ptr(problem.logits, rows, columns.column, alignment)
    raw_logits = tl.load(ptr, get_load_mask(rows, columns), 0.0, eviction_policy="evict_first")
    # In a block of several rows, the ignored rows were loaded too, and may contain NaN.
    z = scale_and_cap(
        problem.params, raw_logits if len(rows.is_valid.shape) == 0 else tl.where(rows.is_valid, raw_logits, 0.0)
    )
    if gradients.probabilities is not None:
        nll = (grad.max - z) + grad.log_shifted_sum
        grad_probability = nll * load_class_weight(problem.params, columns.column, columns.mask)
        if problem.params.smoothing is not None:
            grad_probability *= 1.0 - problem.params.smoothing
        tl.store(get_element_ptr(gradients.probabilities, rows, columns.column), grad_probability * scale, columns.mask)
        tl.debug_barrier()  # the next store may overwrite the logits
    if gradients.logits is not None:
        grad_logit = exp(z - grad.max) * (grad.softmax_factor * scale)
        if problem.probabilities is not None or problem.params.smoothing is not None:
            grad_logit = tl.fma(load_label_mass(problem, rows, columns, alignment), -scale, grad_logit)
        grad_logit = tl.where(columns.is_target, grad.grad_target_logit * scale, grad_logit)
        grad_logit = scale_and_cap_backward(problem.params, z, grad_logit)
        ptr = get_element_ptr(gradients.logits, rows, columns.column, alignment)
        tl.store(ptr, grad_logit, columns.mask, eviction_policy="evict_first")


@triton.jit
def store_gradients(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    grad: SoftmaxGrad,
    scale: tl.tensor,
    gradients: CrossEntropyGradientViews,
    tile: tl.constexpr,
) -> None:
    """Store `gradients` for this program's span of `rows`.

    `scale` is the gradient with respect to each row's loss, and must be 0 for an ignored row.
    """
    span_start = rows.span_index * problem.span_size
    step_count = tl.cdiv(tl.minimum(problem.span_size, problem.column_count - span_start), tile.block_n)
    for step in range(step_count):  # in reverse, because the columns that the scan read last are most likely in L2
        columns = get_body_columns(rows, span_start + (step_count - 1 - step) * tile.block_n, tile)
        _store_block_gradients(problem, rows, columns, grad, scale, gradients, tile.body_alignment)
    for edge_step in tl.static_range(tl.constexpr(tile.edge_steps)):
        edge_columns = get_edge_columns(problem, rows, edge_step, tile)
        _store_block_gradients(problem, rows, edge_columns, grad, scale, gradients, 1)
