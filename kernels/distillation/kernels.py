"""The distillation kernels and their output records: the forward and backward row kernels, and the logits matmul.

A chunk is a range of tokens, after the non-ignored ones were moved to the front: see chunked_linear/compaction.py.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows, load_token
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock, compute_logit_tile, compute_tile_masks
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import Operand, count_tiles_on_device, load_size, store_tile
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, load_grad_scale
from fusedloss.kernels.common.strided import StridedView
from fusedloss.kernels.cross_entropy.rows import RowBlock, locate_rows
from fusedloss.kernels.distillation.rows import (
    DistillationProblem,
    DivergenceGradState,
    RowSoftmaxStats,
    compute_divergence_and_gradient,
    compute_grad_state,
    compute_softmax_stats,
    compute_student_entropy,
)
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer

_STATS_FIELD_COUNT = tl.constexpr(len(RowSoftmaxStats._fields))
_ROW_STATE_SIZE = tl.constexpr(len(RowSoftmaxStats._fields) + len(DivergenceGradState._fields))


class DistillationResults(NamedTuple):
    """The per-token results, in the input's token order. They are float32, and 0 for an ignored token."""

    term_table: Tensor  # (2, token_count): each token's loss, then 1 for each non-ignored token
    divergence: Tensor  # shaped like the target
    entropy: Tensor  # the student's, shaped like the target


def allocate_token_results(target: Tensor) -> DistillationResults:
    return DistillationResults(
        allocate_float32(target, 2, target.numel()),
        allocate_float32(target, *target.shape),
        allocate_float32(target, *target.shape),
    )


def allocate_row_states(target: Tensor) -> Tensor:
    """Return an uninitialized matrix whose row for each token holds `RowSoftmaxStats`, then `DivergenceGradState`."""
    return allocate_float32(target, target.numel(), _ROW_STATE_SIZE.value)


class GradLogitsArguments(NamedTuple):
    """The destination and scale of the gradient with respect to the student's logits. By default none is stored."""

    out: StridedView | None = None
    grad_output: GradOutput | None = None
    # (row_count,), float32: each row is divided by this before it is stored; see chunked_linear/float16_scales.py
    row_scale: Pointer | None = None
    # (row_count,), float32: receives each row's sum of rounding errors, which chunked_linear/scatter.py corrects
    rounding_error: Pointer | None = None
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _locate_token_rows(
    problem: DistillationProblem, chunk: TokenChunk, tile: tl.constexpr
) -> tuple[RowBlock, tl.tensor, tl.tensor]:
    """Return this program's rows, their tokens' indices in the input, and a mask of the rows that have a token."""
    rows = locate_rows(problem.student, tl.program_id(0), tile)
    token_index, token_mask = rows.index, rows.mask
    if chunk is not None:
        token_index, target, token_mask = load_token(chunk, rows.index)
        rows = RowBlock(rows.index, rows.mask, target >= 0, target, rows.body_start, rows.body_length, rows.span_index)
    return rows, token_index, token_mask


@triton.jit(debug=True)
def distillation_forward_kernel(
    problem: DistillationProblem,
    chunk: TokenChunk,
    token_count: int,
    results: DistillationResults,
    row_states: tl.tensor,
    grad_logits: GradLogitsArguments,
    tile: tl.constexpr,
) -> None:
    """Store each token's `results`. Also store `row_states` and `grad_logits.out`, each unless it is None.

    The rows are those of `chunk`, or all input tokens if `chunk` is None. The logits are read twice, and a third time
    for the gradient of any divergence but forward KL.

    Grid: one program for each `tile.block_m` rows.
    """
    rows, token_index, token_mask = _locate_token_rows(problem, chunk, tile)
    # Adding this makes an index int64 and gives it the results' shape, even if it is a scalar.
    zero_offset = tl.full([tile.block_m, 1, 1], 0, tl.int64)
    stats, cross_entropy = compute_softmax_stats(problem, rows, tile)
    if grad_logits.out is None or not problem.divergence.is_forward_kl:
        sums, _ = compute_divergence_and_gradient(problem, rows, stats, None, None, None, tile)
        grad_state = compute_grad_state(stats, sums)
    if grad_logits.out is not None:
        grad_scale = load_grad_scale(grad_logits.grad_output, token_index, rows.is_valid)
        if grad_logits.row_scale is not None:
            grad_scale /= tl.load(grad_logits.row_scale + rows.index, rows.is_valid, 1.0)
        if problem.divergence.is_forward_kl:
            sums, rounding_error = compute_divergence_and_gradient(
                problem, rows, stats, grad_logits.out, None, grad_scale, tile
            )
        else:
            _, rounding_error = compute_divergence_and_gradient(
                problem, rows, stats, grad_logits.out, grad_state, grad_scale, tile
            )
        if grad_logits.rounding_error is not None:
            tl.store(grad_logits.rounding_error + rows.index + zero_offset, rounding_error, rows.mask)

    offset, loss = token_index + zero_offset, sums.divergence
    if problem.divergence.hard_weight is not None:
        loss += problem.divergence.hard_weight * cross_entropy
    tl.store(results.term_table + offset, tl.where(rows.is_valid, loss, 0.0), token_mask)
    tl.store(results.term_table + token_count + offset, rows.is_valid.to(tl.float32), token_mask)
    tl.store(results.divergence + offset, tl.where(rows.is_valid, sums.divergence, 0.0), token_mask)
    tl.store(
        results.entropy + offset,
        tl.where(rows.is_valid, compute_student_entropy(problem.divergence, stats, sums), 0.0),
        token_mask,
    )
    if row_states is not None:
        for field in tl.static_range(_STATS_FIELD_COUNT):
            tl.store(row_states + offset * _ROW_STATE_SIZE + field, stats[field], token_mask)
        if not problem.divergence.is_forward_kl:
            tl.store(row_states + offset * _ROW_STATE_SIZE + _STATS_FIELD_COUNT, grad_state.mean_q, token_mask)
            tl.store(
                row_states + offset * _ROW_STATE_SIZE + _STATS_FIELD_COUNT + 1, grad_state.grad_dominant, token_mask
            )


@triton.jit
def distillation_backward_kernel(
    problem: DistillationProblem, row_states: tl.tensor, grad_logits: GradLogitsArguments, tile: tl.constexpr
) -> None:
    """Store `grad_logits.out`, given the forward kernel's `row_states`. The logits are read once.

    Grid: one program for each `tile.block_m` rows.
    """
    rows = locate_rows(problem.student, tl.program_id(0), tile)
    state_ptr, is_valid = row_states + rows.index.to(tl.int64) * _ROW_STATE_SIZE, rows.is_valid
    stats = RowSoftmaxStats(
        tl.load(state_ptr, is_valid, 0.0),
        tl.load(state_ptr + 1, is_valid, 0.0),
        tl.load(state_ptr + 2, is_valid, 0.0),
        tl.load(state_ptr + 3, is_valid, 0.0),
        tl.load(state_ptr + 4, is_valid, 0.0),
        tl.load(state_ptr + 5, is_valid, 0.0),
        tl.load(state_ptr + 6, is_valid, 0.0),
        tl.load(state_ptr + 7, is_valid, 0.0),
    )
    grad_state = DivergenceGradState(
        tl.load(state_ptr + _STATS_FIELD_COUNT, is_valid, 0.0),
        tl.load(state_ptr + _STATS_FIELD_COUNT + 1, is_valid, 0.0),
    )
    grad_scale = load_grad_scale(grad_logits.grad_output, rows.index, is_valid)
    compute_divergence_and_gradient(problem, rows, stats, grad_logits.out, grad_state, grad_scale, tile)


@triton.jit
def distillation_logits_kernel(
    x: "Operand", w: "Operand", out: "Operand", logits: LogitBlock, dtype: tl.constexpr, tile: tl.constexpr
) -> None:
    """Store the logits of a chunk's non-ignored tokens in `out`, with -inf in its padding columns.

    `x` holds the chunk's hidden states, and `w` the head's weight.

    Grid: persistent; the programs iterate over the tiles of `logits`.
    """
    shape = count_valid_rows(logits.chunk), load_size(logits.class_count)
    for tile_index in range(tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0)):
        logit_tile = compute_logit_tile(x, w, logits, tile_index, shape, None, tile)
        _, is_padding = compute_tile_masks(logit_tile)
        masked_logits = tl.where(is_padding, -INF, logit_tile.shifted_logits)
        store_tile(out, logit_tile.row_start, logit_tile.column_start, masked_logits.to(dtype))
