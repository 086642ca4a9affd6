"""Token statistics on materialized logits, (..., V). Forward reads them once; backward reads once and writes once.

Let gap = max - z and p = softmax(z). Let S be the sum of exp(-gap) over all classes except the predicted one (argmax):

    statistic                                derivative with respect to z_c
    logsumexp = max + log(1 + S)             p_c
    log_prob  = -gap_target - log(1 + S)     [c is the target] - p_c
    entropy   = sum(p gap) + log(1 + S)      p_c (gap_c - sum(p gap))

Excluding the predicted class's term, 1, from S preserves the precision of a confident token, whether or not its
prediction is correct. That class's gap must also be exactly 0. So both kernels are compiled without fused multiply-add
contraction, which would skip the rounding of z.

z is a logit after `scale_and_cap`, divided by its token's temperature if there is a tensor of those. rows.py defines
lanes, spans, and a row's body and edges.

If the classes are sharded, each rank runs `scan_shard`, and forward merges all ranks' results instead of scanning.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.math import INF, LOWEST, exp, log1p
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.softmax import SoftmaxOptions, make_softmax_params, scale_and_cap, scale_and_cap_backward
from fusedloss.kernels.common.strided import StridedView, load_strided, make_optional_strided_view, make_strided_view
from fusedloss.kernels.cross_entropy.plan import CrossEntropyPlan, allocate_grad_logits, plan_rows
from fusedloss.kernels.cross_entropy.rows import (
    ColumnBlock,
    CrossEntropyProblem,
    RowBlock,
    get_body_columns,
    get_edge_columns,
    get_element_ptr,
    get_load_mask,
    locate_rows,
)
from fusedloss.kernels.cross_entropy.scan import load_logits, load_target_logit
from fusedloss.kernels.cross_entropy.tiles import RowPasses
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, launch

_NO_CLASS = tl.constexpr(2**31 - 1)  # above every class index, so it is the identity of a minimum
_SHARD_FIELD_COUNT = tl.constexpr(5)  # for each row of a shard: a `_TokenStatsState`, then the target logit


class TokenStatsInputs(NamedTuple):
    logits: Tensor  # (..., V)
    target: Tensor  # (...)
    temperature: Tensor | None  # (...); a number is folded into `options` instead
    options: SoftmaxOptions
    total_class_count: int | None = None  # over all ranks, if the logits are a shard


class TokenStatsOutputs(NamedTuple):
    """The fields of `fusedloss.TokenStats`, each with the targets' shape."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor


class TokenStatsGradOutput(NamedTuple):
    """The gradient with respect to each statistic, shaped like the targets, or None if the statistic is unused."""

    log_prob: Tensor | None
    entropy: Tensor | None
    logsumexp: Tensor | None


class _TokenStatsGradientViews(NamedTuple):
    """A `TokenStatsGradOutput` as a kernel argument, and the gradient with respect to the logits to store."""

    log_prob: StridedView | None
    entropy: StridedView | None
    logsumexp: StridedView | None
    logits: StridedView
    tuple_fix: int = TRITON_36_TUPLE_FIX


class _TokenStatsState(NamedTuple):
    """The online softmax's running state over a subset of a row's classes."""

    max: tl.tensor
    prediction: tl.tensor  # the lowest class index whose logit is `max`
    non_max_sum: tl.tensor  # S
    gap_sum: tl.tensor  # sum(exp(-gap) gap)


class _SavedSoftmax(NamedTuple):
    """The per-row values that forward saves for backward."""

    max: tl.tensor
    max_probability: tl.tensor
    mean_gap: tl.tensor  # sum(p gap)
    non_target_probability: tl.tensor  # 1 - p_target


@triton.jit
def _compute_gap(row_max: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Return `row_max - z`, clamped to 128. There exp(-gap) is already 0, so exp(-gap) * gap is 0 for z = -inf."""
    return tl.minimum(tl.maximum(row_max, LOWEST) - z, 128.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _make_empty_state(shape_tensor: tl.tensor) -> _TokenStatsState:
    zero = tl.full(shape_tensor.shape, 0, tl.float32)
    return _TokenStatsState(zero - INF, tl.full(shape_tensor.shape, _NO_CLASS, tl.int32), zero, zero)


@triton.jit
def _rescale_sums(state: _TokenStatsState, row_max: tl.tensor, prediction: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the terms that `state` adds to `non_max_sum` and `gap_sum` of a state with this maximum and prediction."""
    gap = _compute_gap(row_max, state.max)
    factor, sum_exp = exp(-gap), 1.0 + state.non_max_sum
    non_max_sum = factor * tl.where(state.prediction == prediction, state.non_max_sum, sum_exp)
    return non_max_sum, factor * (state.gap_sum + gap * sum_exp)


@triton.jit
def _merge_states(state: _TokenStatsState, partials: _TokenStatsState, axis: tl.constexpr) -> _TokenStatsState:
    """Reduce `partials` along `axis`, and merge the result with `state`, in which that axis has size 1.

    If `axis` is None, reduce along all axes; `state` then holds scalars.
    """
    keep_dims: tl.constexpr = axis is not None
    row_max = tl.maximum(state.max, tl.max(partials.max, axis, keep_dims=keep_dims))
    prediction = tl.min(tl.where(partials.max == row_max, partials.prediction, _NO_CLASS), axis, keep_dims=keep_dims)
    prediction = tl.where(state.max == row_max, tl.minimum(state.prediction, prediction), prediction)
    non_max_sum, gap_sum = _rescale_sums(state, row_max, prediction)
    partial_non_max_sums, partial_gap_sums = _rescale_sums(partials, row_max, prediction)
    non_max_sum += tl.sum(partial_non_max_sums, axis, keep_dims=keep_dims)
    gap_sum += tl.sum(partial_gap_sums, axis, keep_dims=keep_dims)
    return _TokenStatsState(row_max, prediction, non_max_sum, gap_sum)


@triton.jit
def _load_inverse_temperature(temperature: StridedView, rows: RowBlock) -> tl.tensor:
    """Return 1 / `temperature` for `rows`, or NaN where it is not positive."""
    value = load_strided(temperature, rows.index, rows.mask).to(tl.float32)
    return 1.0 / tl.where(value > 0, value, float("nan"))


@triton.jit
def _apply_temperature(value: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Return `value` times `inverse_temperature`, which may be None."""
    return value if inverse_temperature is None else value * inverse_temperature


@triton.jit
def _scan_columns(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    inverse_temperature: tl.tensor,
    lane_states: _TokenStatsState,
    alignment: tl.constexpr,
) -> _TokenStatsState:
    """Return `lane_states` updated with the logits of `rows` x `columns`."""
    z = _apply_temperature(load_logits(problem, rows, columns, alignment, ""), inverse_temperature)
    return _merge_states(lane_states, _TokenStatsState(z, columns.column, 0.0, 0.0), 2)


@triton.jit
def _scan_rows(
    problem: CrossEntropyProblem, rows: RowBlock, temperature: StridedView, tile: tl.constexpr
) -> tuple[_TokenStatsState, tl.tensor]:
    """Return each row's state over the local classes, and its target logit, which is -inf if that is not local."""
    inverse_temperature = None if temperature is None else _load_inverse_temperature(temperature, rows)
    target_logit = _apply_temperature(load_target_logit(problem, rows), inverse_temperature)
    lane_states = _make_empty_state(rows.index + tl.arange(0, tile.lane_count)[None, :, None])
    for step in tl.static_range(tl.constexpr(tile.edge_steps)):
        edge_columns = get_edge_columns(problem, rows, step, tile)
        lane_states = _scan_columns(problem, rows, edge_columns, inverse_temperature, lane_states, 1)
    for start in range(0, problem.column_count, tile.block_n):
        columns = get_body_columns(rows, start, tile)
        lane_states = _scan_columns(problem, rows, columns, inverse_temperature, lane_states, tile.body_alignment)
    return _merge_states(_make_empty_state(rows.index), lane_states, None if tile.block_m == 1 else 1), target_logit


@triton.jit
def token_stats_scan_kernel(
    problem: CrossEntropyProblem, temperature: StridedView, class_start: int, states: tl.tensor, tile: tl.constexpr
) -> None:
    """Scan this rank's classes, the first of which has the global index `class_start`.

    Reads the logits, the targets and the optional `temperature`. Writes `states`, (rows, _SHARD_FIELD_COUNT).
    Grid: (row blocks,).
    """
    rows = locate_rows(problem, tl.program_id(0), tile)
    state, target_logit = _scan_rows(problem, rows, temperature, tile)
    prediction = class_start + tl.minimum(state.prediction, problem.column_count)  # `_NO_CLASS` would overflow
    fields = state.max, prediction.to(tl.float32, bitcast=True), state.non_max_sum, state.gap_sum, target_logit
    for field in tl.static_range(_SHARD_FIELD_COUNT):
        tl.store(states + rows.index.to(tl.int64) * _SHARD_FIELD_COUNT + field, fields[field], rows.mask)


@triton.jit
def _merge_rank_states(
    problem: CrossEntropyProblem, rows: RowBlock, rank_states: tl.tensor, world_size: int
) -> tuple[_TokenStatsState, tl.tensor]:
    """Return what `_scan_rows` would for all classes, from `rank_states`, (world_size, rows, _SHARD_FIELD_COUNT)."""
    state, target_logit = _make_empty_state(rows.index), tl.full(rows.index.shape, -INF, tl.float32)
    axis: tl.constexpr = None if len(rows.index.shape) == 0 else 1
    index = rows.index.to(tl.int64)
    for _ in range(world_size):
        ptr = rank_states + index * _SHARD_FIELD_COUNT
        target_logit = tl.maximum(target_logit, tl.load(ptr + 4, rows.mask, 0.0))
        ptr += tl.arange(0, 1)[None, :, None]  # gives a scalar an axis to reduce
        partial = _TokenStatsState(
            tl.load(ptr, rows.mask, 0.0),
            tl.load(ptr + 1, rows.mask, 0.0).to(tl.int32, bitcast=True),
            tl.load(ptr + 2, rows.mask, 0.0),
            tl.load(ptr + 3, rows.mask, 0.0),
        )
        state = _merge_states(state, partial, axis)
        index += problem.row_count
    return state, target_logit


@triton.jit(debug=True)
def token_stats_forward_kernel(
    problem: CrossEntropyProblem,
    temperature: StridedView,
    rank_states: tl.tensor,
    world_size: tl.constexpr,
    stats: TokenStatsOutputs,
    saved_softmax: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Compute each row's statistics, and assert that its target is in range. Rows are never split among programs.

    Reads the targets, and either the logits and the optional `temperature` or, if the scan kernel ran first,
    `rank_states`. Writes `stats`, each (rows,), and each row's `_SavedSoftmax` to `saved_softmax`, (rows, 4).
    Grid: (row blocks,).
    """
    rows = locate_rows(problem, tl.program_id(0), tile)
    if rank_states is None:
        state, target_logit = _scan_rows(problem, rows, temperature, tile)
        class_count = problem.column_count
    else:
        state, target_logit = _merge_rank_states(problem, rows, rank_states, world_size)
        class_count = problem.params.class_count

    log_shifted_sum, target_gap = log1p(state.non_max_sum), state.max - target_logit
    max_probability = tl.where(state.max == -INF, float("nan"), 1.0 / (1.0 + state.non_max_sum))
    mean_gap = state.gap_sum * max_probability
    prediction = tl.minimum(state.prediction, class_count - 1)  # a row of NaN has no argmax
    tl.store(stats.log_prob + rows.index, tl.where(rows.is_valid, -target_gap - log_shifted_sum, 0.0), rows.mask)
    tl.store(stats.entropy + rows.index, tl.where(rows.is_valid, mean_gap + log_shifted_sum, 0.0), rows.mask)
    tl.store(stats.logsumexp + rows.index, tl.where(rows.is_valid, state.max + log_shifted_sum, 0.0), rows.mask)
    tl.store(stats.prediction + rows.index, tl.where(rows.is_valid, prediction, -1), rows.mask)

    non_target_probability = tl.where(
        target_gap == 0, state.non_max_sum * max_probability, 1.0 - exp(-target_gap) * max_probability
    )
    softmax = _SavedSoftmax(state.max, max_probability, mean_gap, non_target_probability)
    for field in tl.static_range(4):
        tl.store(saved_softmax + rows.index.to(tl.int64) * 4 + field, softmax[field], rows.mask)


@triton.jit
def _load_grad_output(grad_output: StridedView, rows: RowBlock) -> tl.tensor:
    """Return the float32 values of `grad_output` for `rows`, or zeros if it is None."""
    gradient = tl.full(rows.index.shape, 0, tl.float32)
    if grad_output is not None:
        gradient = load_strided(grad_output, rows.index, rows.mask).to(tl.float32)
    return gradient


@triton.jit
def _store_block_gradient(
    problem: CrossEntropyProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    inverse_temperature: tl.tensor,
    softmax: _SavedSoftmax,
    grad_output: TokenStatsGradOutput,
    gradients: _TokenStatsGradientViews,
    alignment: tl.constexpr,
) -> None:
    """Load the logits of `rows` x `columns`, and store their gradient. `grad_output` has the loaded per-row values."""
    ptr = get_element_ptr(problem.logits, rows, columns.column, alignment)
    z = scale_and_cap(problem.params, tl.load(ptr, get_load_mask(rows, columns), 0.0, eviction_policy="evict_first"))
    gap = _compute_gap(softmax.max, _apply_temperature(z, inverse_temperature))
    p = exp(-gap) * softmax.max_probability
    grad_logit = grad_output.log_prob * tl.where(columns.is_target, softmax.non_target_probability, -p)
    if gradients.entropy is not None:
        grad_logit = tl.fma(p * (gap - softmax.mean_gap), grad_output.entropy, grad_logit)
    if gradients.logsumexp is not None:
        grad_logit = tl.fma(p, grad_output.logsumexp, grad_logit)
    grad_logit = scale_and_cap_backward(problem.params, z, _apply_temperature(grad_logit, inverse_temperature))
    grad_logit = tl.where(rows.is_valid, grad_logit, 0.0)
    ptr = get_element_ptr(gradients.logits, rows, columns.column, alignment)
    tl.store(ptr, grad_logit, columns.mask, eviction_policy="evict_first")


@triton.jit
def token_stats_backward_kernel(
    problem: CrossEntropyProblem,
    temperature: StridedView,
    saved_softmax: tl.tensor,
    gradients: _TokenStatsGradientViews,
    tile: tl.constexpr,
) -> None:
    """Compute the gradient with respect to the logits.

    Reads the logits, the targets, the optional `temperature`, forward's `saved_softmax` and the statistics'
    `gradients`. Writes `gradients.logits`, which may alias the logits.
    Grid: (row blocks, spans of classes).
    """
    rows = locate_rows(problem, tl.program_id(0), tile)
    ptr = saved_softmax + rows.index.to(tl.int64) * 4
    softmax = _SavedSoftmax(
        tl.load(ptr, rows.mask, 0.0),
        tl.load(ptr + 1, rows.mask, 0.0),
        tl.load(ptr + 2, rows.mask, 0.0),
        tl.load(ptr + 3, rows.mask, 0.0),
    )
    grad_output = TokenStatsGradOutput(
        _load_grad_output(gradients.log_prob, rows),
        _load_grad_output(gradients.entropy, rows),
        _load_grad_output(gradients.logsumexp, rows),
    )
    inverse_temperature = None if temperature is None else _load_inverse_temperature(temperature, rows)
    span_start = rows.span_index * problem.span_size
    span_end = span_start + tl.minimum(problem.span_size, problem.column_count - span_start)
    for start in range(span_start, span_end, tile.block_n):
        columns = get_body_columns(rows, start, tile)
        _store_block_gradient(
            problem, rows, columns, inverse_temperature, softmax, grad_output, gradients, tile.body_alignment
        )
    for step in tl.static_range(tl.constexpr(tile.edge_steps)):
        edge_columns = get_edge_columns(problem, rows, step, tile)
        _store_block_gradient(problem, rows, edge_columns, inverse_temperature, softmax, grad_output, gradients, 1)


def _move_classes_to_dim1(logits: Tensor) -> Tensor:
    """View `logits`, (..., V), as (1, V, ...), which is the layout that `plan_rows` expects."""
    return logits.unsqueeze(0).movedim(-1, 1)


def allocate_outputs(logits: Tensor) -> tuple[TokenStatsOutputs, Tensor]:
    """Allocate the results of `token_stats_forward` for `logits`."""
    shape = logits.shape[:-1]
    log_prob, entropy, logsumexp = (allocate_float32(logits, *shape) for _ in range(3))
    prediction = logits.new_empty(shape, dtype=torch.int64)
    return TokenStatsOutputs(log_prob, entropy, logsumexp, prediction), allocate_float32(logits, *shape, 4)


def allocate_gradient(logits: Tensor) -> Tensor:
    """Apply `allocate_grad_logits` to `logits` whose classes are on the last dimension."""
    return allocate_grad_logits(_move_classes_to_dim1(logits)).movedim(1, -1).squeeze(0)


def allocate_shard_states(logits: Tensor) -> Tensor:
    """Allocate the result of `scan_shard` for `logits`."""
    return allocate_float32(logits, *logits.shape[:-1], _SHARD_FIELD_COUNT.value)


def _plan_rows(inputs: TokenStatsInputs, grad_logits: StridedView | None, passes: RowPasses) -> CrossEntropyPlan:
    params = make_softmax_params(inputs.options, inputs.total_class_count or inputs.logits.shape[-1], None)
    return plan_rows(_move_classes_to_dim1(inputs.logits), inputs.target, params, grad_logits, passes)


def _launch_kernel(
    kernel: Any, grid: tuple[int, ...], inputs: TokenStatsInputs, plan: CrossEntropyPlan, *args: Any
) -> None:
    """Launch one of this file's kernels, with `args` between its `temperature` and its `tile`."""
    arguments = plan.problem, make_optional_strided_view(inputs.temperature), *args, plan.tile
    launch(kernel, grid, inputs.logits, *arguments, num_warps=plan.tile.num_warps, enable_fp_fusion=False)


def scan_shard(inputs: TokenStatsInputs, class_start: int) -> Tensor:
    """Return each row's state over this rank's classes, the first of which has the global index `class_start`."""
    states, plan = allocate_shard_states(inputs.logits), _plan_rows(inputs, None, "scan")
    _launch_kernel(token_stats_scan_kernel, (plan.row_block_count,), inputs, plan, class_start, states)
    return states


def token_stats_forward(inputs: TokenStatsInputs, rank_states: Tensor | None) -> tuple[TokenStatsOutputs, Tensor]:
    """Return the statistics, and the `saved_softmax` for `token_stats_backward`.

    If the logits are a shard, `rank_states` stacks every rank's result of `scan_shard`.
    """
    outputs, plan = allocate_outputs(inputs.logits), _plan_rows(inputs, None, "scan")
    shard_arguments = (None, None) if rank_states is None else (rank_states.contiguous(), len(rank_states))
    _launch_kernel(token_stats_forward_kernel, (plan.row_block_count,), inputs, plan, *shard_arguments, *outputs)
    return outputs


def token_stats_backward(
    inputs: TokenStatsInputs, saved_softmax: Tensor, grad_output: TokenStatsGradOutput, grad_logits: Tensor
) -> None:
    """Write the gradient with respect to the logits to `grad_logits`, which may alias them."""
    log_prob, entropy, logsumexp = map(make_optional_strided_view, grad_output)
    grad_logits_view = make_strided_view(_move_classes_to_dim1(grad_logits), 1)
    gradients = _TokenStatsGradientViews(log_prob, entropy, logsumexp, grad_logits_view)
    plan = _plan_rows(inputs, grad_logits_view, "write")
    grid = plan.row_block_count, plan.span_count
    _launch_kernel(token_stats_backward_kernel, grid, inputs, plan, saved_softmax, gradients)
