"""Runs the online softmax along rows of logits, and computes each row's loss from the result.

rows.py defines lanes and spans, and common/softmax.py the label mass.
"""

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.softmax import (
    SoftmaxGrad,
    SoftmaxState,
    compute_label_mass,
    compute_token_loss,
    make_empty_state,
    merge_states,
    scale_and_cap,
)
from fusedloss.kernels.cross_entropy.rows import (
    ColumnBlock,
    CrossEntropyProblem,
    RowBlock,
    get_body_columns,
    get_edge_columns,
    get_element_ptr,
    get_load_mask,
)
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def load_label_mass(
    problem: CrossEntropyProblem, rows: RowBlock, columns: ColumnBlock, alignment: tl.constexpr
) -> tl.tensor:
    """Return the label mass that probability targets and label smoothing assign to `columns`.

    It excludes the one-hot mass of an index target.
    """
    mask = columns.mask & rows.is_valid
    mass = tl.full(mask.shape, 0, tl.float32)
    if problem.probabilities is not None:
        ptr = get_element_ptr(problem.probabilities, rows, columns.column, alignment if problem.same_strides else 1)
        mass = compute_label_mass(problem.params, tl.load(ptr, mask, 0.0).to(tl.float32), columns.column, mask)
    elif problem.params.smoothing is not None:
        mass = compute_label_mass(problem.params, 0.0, columns.column, mask)
    return mass


@triton.jit
def load_target_logit(problem: CrossEntropyProblem, rows: RowBlock) -> tl.tensor:
    """Return each row's scaled and capped target logit, or -inf if it has no target class or another rank has it."""
    is_local = (rows.target >= 0) & (rows.target < problem.column_count)
    z = scale_and_cap(problem.params, tl.load(get_element_ptr(problem.logits, rows, rows.target), is_local, 0.0))
    return tl.where(is_local, z, -INF)


@triton.jit
def load_logits(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    alignment: tl.constexpr,
    eviction_policy: tl.constexpr,
) -> tl.tensor:
    """Return the scaled and capped logits of `rows` x `columns`, with -inf out of bounds."""
    ptr = get_element_ptr(problem.logits, rows, columns.column, alignment)
    z = scale_and_cap(problem.params, tl.load(ptr, get_load_mask(rows, columns), -INF, eviction_policy=eviction_policy))
    if problem.params.logit_scale is not None or problem.params.softcap is not None:  # either may change the -inf
        z = tl.where(columns.mask, z, -INF)
    return z


@triton.jit
def _scan_columns(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    lane_states: SoftmaxState,
    alignment: tl.constexpr,
    eviction_policy: tl.constexpr,
) -> SoftmaxState:
    """Return `lane_states` updated with the non-target classes in `columns`: one step of the online softmax."""
    z = load_logits(problem, rows, columns, alignment, eviction_policy)
    mass = load_label_mass(problem, rows, columns, alignment)
    z, mass = tl.where(columns.is_target, -INF, z), tl.where(columns.is_target, 0.0, mass)
    return merge_states(lane_states, SoftmaxState(z, 1.0, mass, 0.0), 2)


@triton.jit
def merge_lanes(rows: RowBlock, lane_states: SoftmaxState) -> SoftmaxState:
    """Reduce `lane_states` to one state for each of `rows`."""
    return merge_states(make_empty_state(rows.index), lane_states, None if len(rows.index.shape) == 0 else 1)


@triton.jit
def scan_rows(
    problem: CrossEntropyProblem, rows: RowBlock, tile: tl.constexpr, eviction_policy: tl.constexpr
) -> SoftmaxState:
    """Return each row's state over the non-target classes in span `rows.span_index`.

    Each lane has a separate state until the end, so the loop contains no barrier.
    """
    span_start = rows.span_index * problem.span_size
    span_end = tl.minimum(span_start + problem.span_size, problem.column_count)
    lane_states = make_empty_state(rows.index + tl.arange(0, tile.lane_count)[None, :, None])
    for step in tl.static_range(tl.constexpr(tile.edge_steps)):
        lane_states = _scan_columns(problem, rows, get_edge_columns(problem, rows, step, tile), lane_states, 1, "")
    for start in range(span_start, span_end, tile.block_n):
        columns = get_body_columns(rows, start, tile)
        lane_states = _scan_columns(problem, rows, columns, lane_states, tile.body_alignment, eviction_policy)
    return merge_lanes(rows, lane_states)


@triton.jit
def compute_row_loss(
    problem: CrossEntropyProblem, rows: RowBlock, non_target: SoftmaxState, target_logit: tl.tensor
) -> tuple[tl.tensor, SoftmaxGrad]:
    """Return each row's loss and `SoftmaxGrad`, from its `target_logit` and the state over all `non_target` classes."""
    has_non_target_mass: tl.constexpr = problem.probabilities is not None or problem.params.smoothing is not None
    return compute_token_loss(problem.params, non_target, rows.target, target_logit, rows.is_valid, has_non_target_mass)
