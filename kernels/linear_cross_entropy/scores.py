"""The log-probabilities of `HeadInputs.score_ids`: K additional classes for each token, at 2 N K D FLOPs.

Forward computes their logits as dot products with the weight's rows. Backward splits the gradient of z - logsumexp. The
dense term, from the logsumexp, is added to the token's `GradCoefficients`. The sparse term, from z, affects single
entries of G, the gradient with respect to the logits, where the two terms may nearly cancel. So those entries are
computed in float32, and overwrite the stored ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, compute_logits, load_affine, undo_temperature
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows, load_token, make_full_chunk
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock
from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.chunked_linear.token_table import load_coefficients
from fusedloss.kernels.common.math import exp, reciprocal_or_zero
from fusedloss.kernels.common.matmul import PointerOperand, get_triton_dtype, make_pointer_operand
from fusedloss.kernels.common.reduction import allocate_float32, store_fields
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams, scale_and_cap_backward
from fusedloss.kernels.common.strided import StridedView, get_row_offset, load_strided, make_strided_view
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.token_state import load_token_state
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput, HeadState
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer


class ScoredClasses(NamedTuple):
    ids: StridedView  # a row for each token, in the caller's order
    slot_count: int  # K; a slot is an index into a token's ids
    logits: Pointer  # (positions, K), float32
    tuple_fix: int = TRITON_36_TUPLE_FIX


class ScoreEntries(NamedTuple):
    """The entries of G at the scored classes. The first three are (positions, K)."""

    column: Pointer  # int32: the class; -1 for padding, for a repeated id and for an ignored token
    value: Pointer  # float32
    sparse: Pointer  # float32: the sparse term of `value`, which the logits matmul omits
    slot_count: int  # K


@triton.jit
def _load_slots(view: StridedView, token: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(view.data + get_row_offset(view, token) + slot.to(tl.int64) * view.step, mask, 0)


@triton.jit
def _load_ids(scored: ScoredClasses, token: tl.tensor, slot: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """Load the ids as int64. They are negative for padding, for an ignored token and past the last slot."""
    mask = is_valid & (slot < scored.slot_count)
    return tl.where(mask, _load_slots(scored.ids, token, slot, mask).to(tl.int64), -1)


@triton.jit(debug=True)
def linear_cross_entropy_score_kernel(
    hidden: StridedView,
    weight: PointerOperand,
    softmax: SoftmaxParams,
    affine: Affine,
    chunk: TokenChunk,
    token_states: tl.tensor,
    scored: ScoredClasses,
    results: HeadResults,
    dtype: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store `scored.logits` and `results.scores`. `dtype` is that of the matmul's operands.

    Grid: one program for each `tile.block_m` pairs of a token and one of its ids.
    """
    pair_index = tl.program_id(0).to(tl.int64) * tile.block_m + tl.arange(0, tile.block_m)[:, None]
    row, slot = (pair_index // scored.slot_count).to(tl.int32), pair_index % scored.slot_count
    token, target, row_mask = load_token(chunk, row)
    ids = _load_ids(scored, token, slot, target >= 0)
    tl.device_assert(
        ids < softmax.class_count,
        "IndexError: score_ids or support_ids is out of range: each must be a class or negative",
    )
    is_scored = (ids >= 0) & (ids < softmax.class_count)

    hidden_ptr = hidden.data + get_row_offset(hidden, token)
    dots = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, weight.columns, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        ptr = hidden_ptr + column.to(tl.int64) * hidden.step
        hidden_block = tl.load(ptr, is_scored & (column < weight.columns), 0.0).to(dtype)
        dots += hidden_block.to(tl.float32) * load_rows(weight, ids, column, dtype)
    z = compute_logits(
        softmax, affine, load_affine(affine, chunk, row, ids, is_scored), tl.sum(dots, 1, keep_dims=True)
    )

    # The matmul summed in a different order. Use its logit where that is known, so that no logit exceeds the maximum.
    state = load_token_state(token_states, chunk, row, is_scored)
    is_max = (ids == tl.load(results.prediction + token, is_scored, -1)) | (z > state.max)
    z = tl.where(ids == target, state.target_logit, tl.where(is_max, state.max, z))
    tl.store(scored.logits + pair_index, z, row_mask)
    log_prob = tl.where(is_scored, (z - state.max) - state.log_shifted_sum, 0.0)
    tl.store(results.scores + token.to(tl.int64) * scored.slot_count + slot, log_prob, row_mask)


def compute_score_log_probs(context: HeadContext, score_ids: Tensor, output: HeadOutput) -> None:
    """Store `results.scores` and `state.score_logits` in `output`, after its token states and predictions.

    On a shard, the other ranks' classes get 0, so the caller must sum `results.scores` across ranks.
    """
    hidden, state, results = context.inputs.hidden, output.state, output.results
    if context.shard is not None and results.prediction is not None:
        is_remote = (score_ids >= context.class_count) & (score_ids < context.shard.total_class_count)
        score_ids = score_ids.masked_fill(is_remote, -1)
        results = results._replace(prediction=results.prediction - context.shard.start)  # as `score_ids` is rotated
    arguments = make_full_chunk(state.order), state.token_states, _make_scored_classes(score_ids, state), results
    tile = choose_rows_tile(hidden, min(context.hidden_size, 256), element_count=4096)
    launch_rows(
        linear_cross_entropy_score_kernel,
        score_ids.numel(),
        tile,
        hidden,
        make_strided_view(hidden, hidden.dim() - 1),
        make_pointer_operand(context.inputs.weight),
        context.softmax,
        context.affine,
        *arguments,
        get_triton_dtype(context.options.dtype),
    )


def _make_scored_classes(ids: Tensor, state: HeadState) -> ScoredClasses:
    return ScoredClasses(make_strided_view(ids, ids.dim() - 1), ids.shape[-1], state.score_logits)


@triton.jit
def linear_cross_entropy_score_sums_kernel(
    scored: ScoredClasses,
    grad_scores: StridedView,
    grad_logsumexp: "StridedView | None",
    token_count: int,
    out: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store two rows in `out`: `grad_logsumexp` minus the sums of `grad_scores`, and their sums of absolute values.

    Grid: one program for each `tile.block_m` tokens.
    """
    token = get_program_rows(tile)
    sums = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    absolute_sums = sums
    for start in range(0, scored.slot_count, tile.block_n):
        slot = start + tl.arange(0, tile.block_n)[None, :]
        gradient = _load_slots(grad_scores, token, slot, _load_ids(scored, token, slot, token < token_count) >= 0)
        sums, absolute_sums = sums + gradient, absolute_sums + tl.abs(gradient)
    total = -tl.sum(sums, 1, keep_dims=True)
    if grad_logsumexp is not None:
        total += load_strided(grad_logsumexp, token, token < token_count)
    store_fields(out, token, token_count, (total, tl.sum(absolute_sums, 1, keep_dims=True)))


def add_score_grad_outputs(
    grad_outputs: GradOutputs, score_ids: Tensor, state: HeadState, grad_scores: Tensor
) -> GradOutputs:
    """Return `grad_outputs` with `grad_scores`. Each token's sum of them is subtracted from that of the logsumexp."""
    scored, token_count = _make_scored_classes(score_ids, state), len(state.order.token_index)
    scores, sums = make_strided_view(grad_scores, score_ids.dim() - 1), allocate_float32(score_ids, 2, token_count)
    arguments = scored, scores, grad_outputs.logsumexp, token_count, sums
    tile = choose_rows_tile(sums, scored.slot_count)
    launch_rows(linear_cross_entropy_score_sums_kernel, token_count, tile, sums, *arguments)
    return grad_outputs._replace(
        logsumexp=make_strided_view(sums[0]), scores=scores, score_bound=make_strided_view(sums[1])
    )


@triton.jit
def linear_cross_entropy_score_entries_kernel(
    softmax: SoftmaxParams,
    chunk: TokenChunk,
    table: tl.tensor,
    scored: ScoredClasses,
    grad_output: StridedView,
    entries: ScoreEntries,
    temperature: tl.tensor,
    has_distinct_ids: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store `entries`, from the `GradCoefficients` in `table`. A repeated id's first slot gets its total gradient.

    Grid: one program for each `tile.block_m` tokens.
    """
    row = get_program_rows(tile)
    token, target, row_mask = load_token(chunk, row)
    is_valid = target >= 0
    coefficients = load_coefficients(table, chunk, row)
    for start in range(0, scored.slot_count, tile.block_n):
        slot = start + tl.arange(0, tile.block_n)[None, :]
        ids = _load_ids(scored, token, slot, is_valid)
        grad_sum, is_first = tl.full(ids.shape, 0, tl.float32), (ids >= 0) & (ids < softmax.class_count)
        if has_distinct_ids:  # the search for repeated ids takes time quadratic in K
            grad_sum = _load_slots(grad_output, token, slot, is_first)
        else:
            for index in range(scored.slot_count):
                other_slot = tl.full(row.shape, 0, tl.int32) + index
                is_same = ids == _load_ids(scored, token, other_slot, is_valid)
                grad_sum += tl.where(is_same, _load_slots(grad_output, token, other_slot, is_valid), 0.0)
                is_first &= ~(is_same & (other_slot < slot))

        offset, mask = row.to(tl.int64) * scored.slot_count + slot, row_mask & (slot < scored.slot_count)
        z = tl.load(scored.logits + offset, is_first, 0.0)
        exponent = z - coefficients.max
        dense = exp(exponent) * (
            coefficients.softmax_factor + tl.maximum(exponent, -128.0) * coefficients.entropy_factor
        )
        z = undo_temperature(temperature, token, is_valid, z)
        dense = tl.where(ids == target, coefficients.grad_target, scale_and_cap_backward(softmax, z, dense))
        sparse = scale_and_cap_backward(softmax, z, grad_sum)
        tl.store(entries.column + offset, tl.where(is_first, ids, -1), mask)
        tl.store(entries.value + offset, dense + sparse, mask)
        tl.store(entries.sparse + offset, sparse, mask)


def compute_score_entries(
    context: HeadContext, state: HeadState, grad_output: StridedView, table: Tensor
) -> ScoreEntries:
    """Return the entries of G at the scored classes. `table` holds the `GradCoefficients` before float16 scaling."""
    ids, logits = context.inputs.score_ids, state.score_logits
    assert ids is not None and logits is not None
    column = torch.empty_like(logits, dtype=torch.int32)
    entries = ScoreEntries(column, torch.empty_like(logits), torch.empty_like(logits), ids.shape[-1])
    launch_rows(
        linear_cross_entropy_score_entries_kernel,
        context.token_count,
        choose_rows_tile(table, entries.slot_count, element_count=256),
        table,
        context.softmax,
        make_full_chunk(state.order),
        table,
        _make_scored_classes(ids, state),
        grad_output,
        entries,
        context.affine.temperature,
        context.options.has_support,
    )
    return entries


@triton.jit
def linear_cross_entropy_score_overwrite_kernel(
    entries: ScoreEntries,
    chunk: TokenChunk,
    grad_logits: PointerOperand,
    class_start: int,
    class_count: int,
    row_factor: tl.tensor,
    rounding_error: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store the `entries` of `class_count` classes from `class_start` in `grad_logits`. Update any `rounding_error`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    is_valid = row < count_valid_rows(chunk)
    inverse_factor = 1.0 if row_factor is None else reciprocal_or_zero(tl.load(row_factor + row, is_valid, 0.0))
    error = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, entries.slot_count, tile.block_n):
        slot = start + tl.arange(0, tile.block_n)[None, :]
        offset = (chunk.start + row).to(tl.int64) * entries.slot_count + slot
        column = tl.load(entries.column + offset, is_valid & (slot < entries.slot_count), -1) - class_start
        mask = (column >= 0) & (column < class_count)
        ptr = grad_logits.data + row.to(tl.int64) * grad_logits.row_stride + column
        old_entry, sparse = tl.load(ptr, mask, 0.0), tl.load(entries.sparse + offset, mask, 0.0) * inverse_factor
        if old_entry.dtype == tl.float32:
            # The dense term is unrounded, and using the matmul's value of it keeps the row's sum exact.
            new_entry = old_entry + sparse
        else:
            new_entry = (tl.load(entries.value + offset, mask, 0.0) * inverse_factor).to(old_entry.dtype)
        error += (new_entry.to(tl.float32) - old_entry.to(tl.float32)) - sparse
        tl.debug_barrier()  # other threads' loads must precede this store
        tl.store(ptr, new_entry, mask)
    if rounding_error is not None:  # one writer for each entry
        tl.atomic_add(rounding_error + row, tl.sum(error, 1, keep_dims=True), is_valid, sem="relaxed")


def overwrite_score_entries(
    entries: ScoreEntries,
    grad_logits: Tensor,
    logits: LogitBlock,
    row_factor: Tensor | None,
    rounding_error: Tensor | None,
) -> None:
    """Store `entries` in `grad_logits`, which is G for the block `logits`, divided by `row_factor` if given."""
    launch_rows(
        linear_cross_entropy_score_overwrite_kernel,
        logits.chunk.size,
        choose_rows_tile(grad_logits, entries.slot_count, element_count=256),
        grad_logits,
        entries,
        logits.chunk,
        make_pointer_operand(grad_logits),
        logits.class_start,
        logits.class_count,
        row_factor,
        rounding_error,
    )
