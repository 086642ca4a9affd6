"""The quantized classes' int8 logits matmul, whose epilogue stores E = exp(z - shift) and its transpose in float8.

It costs 2 N D V operations. Float8 (e5m2) spans 2**-16 to 2**15.8, so a row's shift is chosen such that its exact
classes' exponentials sum to about 2**LOG2_TARGET_SUM. The sum is larger in a chunk of confident tokens, whose gradients
are all small. A block of rows in which an entry overflows is retried with a larger shift, so no entry saturates.

vocabulary.py defines the exact classes, which stay in bfloat16, and the boost, a factor on a rare class's column of E.
"""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows
from fusedloss.kernels.chunked_linear.shifts import MAX_EXPONENT, MIN_SHIFT, RETRY_COUNT_OFFSET, LogitShifts
from fusedloss.kernels.common.math import INF, LOG2E, LOWEST, exp
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    count_tiles,
    count_tiles_on_device,
    get_tile_origin,
    launch_matmul,
    make_operand,
    make_operands,
    matmul,
    store_tile,
)
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import (
    SoftmaxParams,
    SoftmaxState,
    SoftmaxStates,
    load_merged_states,
    rescale_state,
    scale_and_cap,
    scale_and_cap_backward,
    store_state,
)
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.quantized.plan import MAX_QUANTIZED_CHUNK_SIZE
from fusedloss.kernels.linear_cross_entropy.quantized.vocabulary import QuantizedClassParams
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer, launch

LOG2_TARGET_SUM = tl.constexpr(6.5)
LOG2_MAX_VALUE = tl.constexpr(15.8)  # a row of the boosted E with an entry above 2**LOG2_MAX_VALUE is retried
LOG2_RETRY_AMAX = tl.constexpr(14.0)  # log2 of that row's largest entry in the retry


class QuantizedLogitBlock(NamedTuple):
    """The parameters that convert a chunk's int8 dot products to logits."""

    softmax: SoftmaxParams  # its `logit_scale` is None
    logit_scale: float  # multiplies `token_scale` and `token_offset`; the offsets in `class_params` include it
    chunk: TokenChunk
    token_scale: Pointer  # (chunk_size,), float32: `QuantizedMatrix.scale` of the hidden states
    token_offset: Pointer  # (chunk_size,), float32: `QuantizedMatrix.offset` of the hidden states
    class_params: QuantizedClassParams
    class_count: int
    hidden_size: int
    tuple_fix: int = TRITON_36_TUPLE_FIX


class ExactClassTotals(NamedTuple):
    """Each row's softmax over the exact classes only. Both fields are (chunk_size,), float32."""

    logsumexp: Pointer
    non_target_probability: Pointer  # 1 minus the target's probability


class QuantizedBuffers(NamedTuple):
    """The outputs and scratch memory of `compute_quantized_exponentials`."""

    exponentials: Tensor | None  # (chunk_size, V), float8: E, for the gradient with respect to the hidden states
    transposed_exponentials: Tensor | None  # (V, chunk_size), float8: boosted E.T, for the weight and bias gradients
    partials: SoftmaxStates
    row_sums: Tensor | None  # (part_count, chunk_size): E's row sums, if they differ from `partials.sum_exp`
    # As in `PartialSoftmaxStats`. If it is given, `partials` are relative to each tile's row maxima, not to the shifts.
    entropy_sum: Tensor | None
    totals: ExactClassTotals
    # Unlike in chunked_linear/shifts.py, `initial` comes from `totals`, and `row_count[0]` is the number of rows in
    # the blocks to retry.
    shifts: LogitShifts
    retry_blocks: Tensor  # int32: the first row of each block to retry
    row_scale: Tensor  # (chunk_size,): converts E to the exact classes' shift, and applies the logit scale


@triton.jit
def linear_cross_entropy_exact_totals_kernel(
    chunk: TokenChunk, exact_stats: PartialSoftmaxStats, totals: ExactClassTotals, tile: tl.constexpr
) -> None:
    """Reduce `exact_stats` over its parts, and store the result in `totals`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    is_valid = row < count_valid_rows(chunk)
    non_target = load_merged_states(exact_stats.partials, row, is_valid, tl.arange(0, tile.block_n)[None, :])
    target_logit = tl.load(exact_stats.target_logit + row, is_valid, 0.0)
    non_target = rescale_state(non_target, tl.maximum(non_target.max, target_logit))
    sum_exp = non_target.sum_exp + exp(target_logit - non_target.max)
    tl.store(totals.logsumexp + row, non_target.max + tl.log(sum_exp), is_valid)
    tl.store(totals.non_target_probability + row, non_target.sum_exp / sum_exp, is_valid)


@triton.jit
def linear_cross_entropy_quantized_shifts_kernel(
    chunk: TokenChunk, totals: ExactClassTotals, shifts: LogitShifts, max_row_count: tl.constexpr
) -> None:
    """Choose each row's shift from the exact classes' `totals`, and store it in `shifts`.

    Grid: one program.
    """
    row, row_count = tl.arange(0, max_row_count), count_valid_rows(chunk)
    log_sum = tl.load(totals.logsumexp + row, row < row_count, 0.0)
    non_target = tl.load(totals.non_target_probability + row, row < row_count, 0.0)
    # The fraction of the target's probability that is included in the sum. The chunk has one value, because the row
    # scales are multiplied into the float8 hidden states, whose range is too small for widely different scales.
    target_fraction = tl.minimum(tl.maximum(16 * tl.sum(non_target) / tl.maximum(row_count, 1), 2.0**-30), 1.0)
    log_sum += tl.log(target_fraction + non_target * (1 - target_fraction))
    # Without dither, similar rows, as with a zero-initialized weight, would all have the same rounding error.
    dither = ((chunk.start + row) % 64 * 39 % 64).to(tl.float32) / 64
    shift = tl.where(row < row_count, tl.maximum(log_sum, MIN_SHIFT) - (LOG2_TARGET_SUM - dither) / LOG2E, INF)
    tl.store(shifts.initial + row, shift, row < chunk.size)
    tl.store(shifts.raised + row, shift, row < chunk.size)


@triton.jit
def _compute_entropy_stats(exponent: tl.tensor, shift: tl.tensor) -> tuple[SoftmaxState, tl.tensor]:
    """Return each row's softmax state, relative to its maximum, and its `PartialSoftmaxStats.entropy_sum`.

    `exponent` is a tile of log2(e) * (z - shift).
    """
    max_exponent = tl.maximum(tl.max(exponent, 1), LOWEST)
    relative = exponent - max_exponent[:, None]
    e = tl.exp2(relative)
    row_max = tl.where(max_exponent > LOWEST, shift + max_exponent / LOG2E, LOWEST)
    return SoftmaxState(row_max, tl.sum(e, 1), 0.0, 0.0), -tl.sum(e * tl.maximum(relative, LOWEST), 1) / LOG2E


@triton.jit
def linear_cross_entropy_quantized_exponentials_kernel(
    x: "Operand",
    w: "Operand",
    exponentials: "Operand | None",
    transposed_exponentials: "Operand | None",
    logits: QuantizedLogitBlock,
    partials: SoftmaxStates,
    row_sums: tl.tensor,
    entropy_sum: tl.tensor,
    shifts: LogitShifts,
    retry_blocks: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Compute the logits from int8 `x` and `w`, and store each output of `QuantizedBuffers` that is not None.

    In the first attempt `retry_blocks` is None, and rows that overflow increase `shifts.raised`. The retry computes
    only the rows of `retry_blocks`.

    Grid: persistent; the programs iterate over the tiles.
    """
    row_count = count_valid_rows(logits.chunk) if retry_blocks is None else tl.load(shifts.row_count)
    class_params = logits.class_params
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(row_count, logits.class_count, tile), tl.num_programs(0), flatten=True
    ):
        row_start, column_start = get_tile_origin(tile_index, row_count, logits.class_count, tile)
        if retry_blocks is not None:
            row_start = tl.load(retry_blocks + row_start // tile.block_m)
        dot = matmul(x, w, row_start, column_start, 0, tl.cdiv(logits.hidden_size, tile.block_k), "a b.T", tile)
        dot = dot.to(tl.float32)

        # Dequantize to `exponent`, which is log2 of the boosted E.
        row, column = row_start + tl.arange(0, tile.block_m), column_start + tl.arange(0, tile.block_n)
        shift = tl.load((shifts.initial if retry_blocks is None else shifts.raised) + row)
        scale = tl.load(logits.token_scale + row) * logits.logit_scale
        offset = tl.load(logits.token_offset + row) * logits.logit_scale
        dot *= tl.load(class_params.scale + column)[None, :]
        post_cap_offset = tl.load(class_params.post_cap_offset + column)[None, :]
        if class_params.pre_cap_offset is None:
            exponent = dot * (scale * LOG2E)[:, None] + post_cap_offset + ((offset - shift) * LOG2E)[:, None]
        else:
            uncapped = dot * scale[:, None] + tl.load(class_params.pre_cap_offset + column)[None, :] + offset[:, None]
            z = scale_and_cap(logits.softmax, uncapped)
            exponent = z * LOG2E + post_cap_offset - (shift * LOG2E)[:, None]
        if retry_blocks is None:
            row_max = tl.max(exponent, 1)
            raised_ptr = shifts.raised + row
            retry_shift = shift + (row_max - LOG2_RETRY_AMAX) / LOG2E
            tl.atomic_max(raised_ptr, retry_shift, row_max > LOG2_MAX_VALUE, sem="relaxed")

        if entropy_sum is not None:
            part_index = column_start // tile.block_n
            log2_inverse_boost = tl.log2(tl.load(class_params.inverse_boost + column))
            state, tile_entropy_sum = _compute_entropy_stats(exponent + log2_inverse_boost[None, :], shift)
            store_state(partials, part_index, row, state, None)
            tl.store(entropy_sum + part_index * partials.row_count + row, tile_entropy_sum)
        boosted_e = tl.exp2(exponent)
        e = boosted_e * tl.load(class_params.inverse_boost + column)[None, :]
        if entropy_sum is None:
            store_state(partials, column_start // tile.block_n, row, SoftmaxState(shift, tl.sum(e, 1), 0.0, 0.0), None)
        if class_params.pre_cap_offset is not None:
            boosted_e = scale_and_cap_backward(logits.softmax, z, boosted_e)
            e = scale_and_cap_backward(logits.softmax, z, e)
        if row_sums is not None:
            tl.store(row_sums + column_start // tile.block_n * partials.row_count + row, tl.sum(e, 1))
        if exponentials is not None:
            store_tile(exponentials, row_start, column_start, e.to(tl.float8e5))
        if transposed_exponentials is not None:
            store_tile(transposed_exponentials, column_start, row_start, tl.trans(boosted_e.to(tl.float8e5)))


@triton.jit
def linear_cross_entropy_quantized_retry_kernel(
    chunk: TokenChunk,
    shifts: LogitShifts,
    exact_shifts: LogitShifts,
    retry_blocks: tl.tensor,
    row_scale: tl.tensor,
    logit_scale: float,
    max_block_count: tl.constexpr,
    block_m: tl.constexpr,
) -> None:
    """List the row blocks that overflowed in the first attempt in `retry_blocks`, and store `row_scale`.

    If a row's shift is far above its shift in `exact_shifts`, raise the latter and request the exact classes' retry.

    Grid: one program.
    """
    row_start = tl.arange(0, max_block_count) * block_m
    row = row_start[:, None] + tl.arange(0, block_m)[None, :]
    is_valid = row < count_valid_rows(chunk)
    shift = tl.load(shifts.raised + row, is_valid, 0.0)
    has_overflow = tl.max((shift > tl.load(shifts.initial + row, is_valid, 0.0)).to(tl.int32), 1)
    tl.store(retry_blocks + tl.cumsum(has_overflow, 0) - 1, row_start, has_overflow > 0)
    tl.store(shifts.row_count, tl.sum(has_overflow) * block_m)

    # One factor for each row multiplies the exact and the quantized E, so the ratio of the two must fit in float32.
    exact_shift = tl.load(exact_shifts.raised + row, is_valid, 0.0)
    needs_exact_retry = shift - exact_shift > MAX_EXPONENT
    tl.store(exact_shifts.row_count + RETRY_COUNT_OFFSET, tl.max(tl.where(needs_exact_retry, row + 1, 0)))
    tl.store(
        row_scale + row,
        tl.where(is_valid, logit_scale * exp(tl.where(needs_exact_retry, 0.0, shift - exact_shift)), 0.0),
        row < chunk.size,
    )
    tl.debug_barrier()  # a row may be replicated across threads, and all must load `exact_shift` before this store
    tl.store(exact_shifts.raised + row, shift, needs_exact_retry)


def _make_exponential_operands(out: QuantizedBuffers, tile: MatmulTile) -> tuple["Operand | None", "Operand | None"]:
    """Return the kernel operands for `out.exponentials` and `out.transposed_exponentials`."""
    exponentials = transposed = None
    if out.exponentials is not None:
        exponentials = make_operand(out.exponentials, tile.block_m, tile.block_n, tile)
    if out.transposed_exponentials is not None:
        # Triton 3.9 fails to compile a transposed store through a descriptor for Blackwell.
        if get_hardware(out.transposed_exponentials).major != 9:
            tile = dataclasses.replace(tile, use_descriptors=False)
        transposed = make_operand(out.transposed_exponentials, tile.block_n, tile.block_m, tile)
    return exponentials, transposed


def compute_quantized_exponentials(
    x: Tensor,
    w: Tensor,
    logits: QuantizedLogitBlock,
    exact_stats: PartialSoftmaxStats,
    exact_shifts: LogitShifts,
    out: QuantizedBuffers,
    tile: MatmulTile,
) -> None:
    """Fill `out` from the int8 hidden states `x` and weight `w`.

    The exact classes' matmul must have written `exact_stats`. The caller must then retry that matmul with
    `exact_shifts.get_retry_shifts()`, because this function may raise those shifts.
    """
    chunk = logits.chunk
    rows_tile = choose_rows_tile(w, 64)
    launch_rows(linear_cross_entropy_exact_totals_kernel, chunk.size, rows_tile, w, chunk, exact_stats, out.totals)
    shift_arguments = chunk, out.totals, out.shifts, MAX_QUANTIZED_CHUNK_SIZE
    launch(linear_cross_entropy_quantized_shifts_kernel, (1,), w, *shift_arguments)

    operands = *make_operands(x, w, "a b.T", tile), *_make_exponential_operands(out, tile)
    arguments = *operands, logits, out.partials, out.row_sums, out.entropy_sum, out.shifts
    tile_count = count_tiles(chunk.size, len(w), tile)
    launch_matmul(linear_cross_entropy_quantized_exponentials_kernel, tile_count, tile, w, *arguments, None)

    retry_arguments = chunk, out.shifts, exact_shifts, out.retry_blocks, out.row_scale, logits.logit_scale
    max_block_count = MAX_QUANTIZED_CHUNK_SIZE // tile.block_m
    launch(linear_cross_entropy_quantized_retry_kernel, (1,), w, *retry_arguments, max_block_count, tile.block_m)
    launch_matmul(linear_cross_entropy_quantized_exponentials_kernel, tile_count, tile, w, *arguments, out.retry_blocks)
