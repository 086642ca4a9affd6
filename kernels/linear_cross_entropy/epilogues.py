"""The logits matmul with the epilogues that compute softmax statistics. Each costs 2 N D V FLOPs.

`compute_partial_stats` stores a few statistics for each token and part.
`compute_exponentials` also stores E = exp(z - shift).

In both, `hidden` is a gathered chunk, `weight` is a slice of the weight, and `logits` describes their product.
__init__.py defines z and the token statistics, and chunked_linear/shifts.py the shift and the retry.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import count_valid_rows
from fusedloss.kernels.chunked_linear.logit_tile import (
    LogitBlock,
    LogitTile,
    compute_logit_tile,
    compute_tile_gradient,
    compute_tile_masks,
    launch_logits_matmul,
    store_rounded_tile,
)
from fusedloss.kernels.chunked_linear.shifts import MAX_EXPONENT, NO_SHIFTS, RETRY_COUNT_OFFSET, LogitShifts
from fusedloss.kernels.common.math import INF, LOWEST, exp
from fusedloss.kernels.common.matmul import MatmulTile, Operand, count_tiles_on_device, load_size
from fusedloss.kernels.common.softmax import (
    SoftmaxState,
    SoftmaxStates,
    rescale_state,
    scale_and_cap_backward,
    store_state,
)
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer

# Without a retry, a lower shift, as when a bias masks the target, would cost the other logits their precision.
MIN_STATS_SHIFT = tl.constexpr(-256.0)


class PartialSoftmaxStats(NamedTuple):
    """The statistics that the epilogues store for `finalize_chunk`. A part is one column of tiles, or one rank."""

    partials: SoftmaxStates  # (parts, chunk): excluding the target
    smoothing: SoftmaxStates  # (parts, chunk): label smoothing's `label_mass` and `weighted_gap`, with the target
    target_logit: Pointer  # (chunk,), float32: the target's logit, before any `TargetTransform`
    # (parts, chunk), float32: the sum of exp(z - max) (max - z), excluding the target. Both the entropy and
    # `HeadResults.grad_log_temperature` need it.
    entropy_sum: Pointer | None
    argmax: Pointer | None  # (parts, chunk), int32: the first class that reaches the maximum
    transform_input: Pointer | None = (
        None  # (N,), in the caller's order: the `TargetTransform`'s input, if not the logit
    )
    class_start: int | None = None  # this rank's first class, or 0; for a prediction with a `TargetTransform`
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def store_target_logit(logit_tile: LogitTile, is_target: tl.tensor, stats: PartialSoftmaxStats) -> tl.tensor:
    """Store `stats.target_logit` for each row whose target is in the tile, and return it for those rows."""
    has_target = (logit_tile.target >= 0) & (
        logit_tile.target < tl.minimum(logit_tile.remaining_classes, logit_tile.shifted_logits.shape[1])
    )
    ptr = stats.target_logit + logit_tile.row
    target_logit = logit_tile.shift + tl.sum(tl.where(is_target, logit_tile.shifted_logits, 0.0), 1)
    tl.store(ptr, target_logit, has_target)
    return target_logit


@triton.jit
def _compute_row_max(logits: LogitBlock, logit_tile: LogitTile, stats: PartialSoftmaxStats) -> tl.tensor:
    """Return each row's maximum of `shifted_logits`. Also store `stats.target_logit` and `stats.smoothing`."""
    shifted_max = tl.max(logit_tile.shifted_logits, 1)
    if logit_tile.needs_masks:
        is_target, is_padding = compute_tile_masks(logit_tile)
        z, target_logit = logit_tile.shifted_logits, store_target_logit(logit_tile, is_target, stats)
        if logits.target_transform is not None:
            transformed, _ = logits.target_transform.apply(logits.target_transform, target_logit)
            if stats.argmax is not None:  # the prediction is of the untransformed logits: see finalize.py
                transformed = tl.minimum(transformed, target_logit)
            z = tl.where(is_target, (transformed - logit_tile.shift)[:, None], z)
        shifted_max = tl.max(tl.where(is_padding, -INF, z), 1)
    shifted_max = tl.maximum(shifted_max, LOWEST)
    if logits.softmax.smoothing is not None:
        element_states = SoftmaxState(logit_tile.shifted_logits, 0.0, logit_tile.label_mass, 0.0)
        gap = tl.sum(rescale_state(element_states, shifted_max[:, None]).weighted_gap, 1)
        row_max, mass = logit_tile.shift + shifted_max, tl.sum(logit_tile.label_mass)
        # `row_max` is a rounded sum, and the gap must be relative to that rounded value.
        state = SoftmaxState(row_max, 0.0, mass, gap + mass * (row_max - logit_tile.shift - shifted_max))
        store_state(stats.smoothing, logit_tile.part_index, logit_tile.row, state, None)
    return shifted_max


@triton.jit
def _mask_target_and_padding(logit_tile: LogitTile, exponents: tl.tensor) -> tl.tensor:
    """Return `exponents` with -inf at each target and past the last class."""
    if logit_tile.needs_masks:
        is_target, is_padding = compute_tile_masks(logit_tile)
        exponents = tl.where(is_target | is_padding, -INF, exponents)
    return exponents


@triton.jit
def store_softmax_sums(
    stats: PartialSoftmaxStats,
    part_index: tl.tensor,
    index: tl.tensor,
    origin: tl.tensor,
    exponents: tl.tensor,
    axis: tl.constexpr,
    mask: tl.tensor,
    constant: tl.tensor = None,
) -> None:
    """Store the sums of exp(`exponents`) along `axis` in `stats` at [`part_index`, `index`].

    `exponents` is a tile of logits minus `origin`, which has one value for each `index`. Any `constant` is as
    in `LogitTile`, and is omitted from the factor (max - z) of `stats.entropy_sum`.
    """
    exponentials = exp(exponents)
    if stats.entropy_sum is None:
        sum_exp = tl.sum(exponentials, axis)
    else:  # one reduction, so that neither tile of terms stays in registers during the other's
        factors = tl.maximum(exponents if constant is None else exponents - constant, LOWEST)
        sum_exp, entropy_sum = tl.split(tl.sum(tl.join(exponentials, exponentials * factors), axis))
        tl.store(stats.entropy_sum + (part_index * stats.partials.row_count + index), -entropy_sum, mask)
    store_state(stats.partials, part_index, index, SoftmaxState(origin, sum_exp, 0.0, 0.0), mask)


@triton.jit
def _store_row_sums(
    logits: LogitBlock, logit_tile: LogitTile, origin: tl.tensor, exponents: tl.tensor, stats: PartialSoftmaxStats
) -> None:
    """Call `store_softmax_sums` for the rows of `logit_tile`."""
    constant = None if logits.transform.apply is None else logit_tile.constant
    store_softmax_sums(stats, logit_tile.part_index, logit_tile.row, origin, exponents, 1, None, constant)


@triton.jit
def _round_origin(logit_tile: LogitTile, origin: tl.tensor) -> tl.tensor:
    """Round each row's `origin`, which is relative to its shift, as `_store_sums` will store it."""
    return tl.where(logit_tile.shift < INF, (logit_tile.shift + origin) - logit_tile.shift, 0.0)


@triton.jit
def _store_sums(
    origin: tl.tensor,
    logit_tile: LogitTile,
    terms: tl.tensor,
    gaps: tl.tensor,
    term_scale: tl.tensor,
    stats: PartialSoftmaxStats,
) -> None:
    """Store each row's sums relative to its `origin`.

    `gaps` is `origin` - shifted_logits, and `terms` is `term_scale` * exp(-gaps).
    """
    ptr = stats.entropy_sum + (logit_tile.part_index * stats.partials.row_count + logit_tile.row)
    tl.store(ptr, tl.sum(terms * tl.minimum(gaps, -LOWEST), 1) / term_scale)
    state = SoftmaxState(logit_tile.shift + origin, tl.sum(terms, 1) / term_scale, 0.0, 0.0)
    store_state(stats.partials, logit_tile.part_index, logit_tile.row, state, None)


@triton.jit
def _store_sums_of_stored_terms(
    logits: LogitBlock,
    logit_tile: LogitTile,
    origin: tl.tensor,
    exponents: tl.tensor,
    terms: tl.tensor,
    rebase: tl.tensor,
    stats: PartialSoftmaxStats,
) -> None:
    """Call `_store_sums` on `terms`, the `compute_tile_gradient` of exp(`exponents` - `rebase`) without a soft cap."""
    term_scale = scale_and_cap_backward(logits.softmax, origin, exp(origin if rebase is None else origin - rebase))
    _store_sums(origin, logit_tile, terms, origin[:, None] - exponents, term_scale, stats)


@triton.jit
def _store_sums_of_exponents(
    logit_tile: LogitTile, origin: tl.tensor, exponents: tl.tensor, stats: PartialSoftmaxStats
) -> None:
    """Call `_store_sums` on new terms. Under a soft cap, the stored ones have a different factor in each column."""
    origin_exponents = exponents - origin[:, None]
    _store_sums(origin, logit_tile, exp(origin_exponents), -origin_exponents, 1.0, stats)


@triton.jit
def _store_argmax(
    logits: LogitBlock, logit_tile: LogitTile, shifted_max: tl.tensor, stats: PartialSoftmaxStats
) -> None:
    """Store the first class of each row whose shifted logit equals `shifted_max`.

    The search uses groups of eight columns (see `split_column_indices`), to leave registers for the stored tile.
    """
    block_n: tl.constexpr = logit_tile.shifted_logits.shape[1]
    is_max = tl.reshape(
        logit_tile.shifted_logits == shifted_max[:, None], [logit_tile.shifted_logits.shape[0], block_n // 8, 8]
    )
    group_start = tl.min(tl.where(is_max, 8 * tl.arange(0, block_n // 8)[None, :, None], block_n), 1)
    lane = tl.min(group_start + tl.arange(0, 8)[None, :], 1)
    tl.store(
        stats.argmax + (logit_tile.part_index * stats.partials.row_count + logit_tile.row),
        logits.class_start + logit_tile.column_start + lane,
    )


@triton.jit
def linear_cross_entropy_partial_stats_kernel(
    hidden: "Operand", weight: "Operand", logits: LogitBlock, stats: PartialSoftmaxStats, tile: tl.constexpr
) -> None:
    """Store each tile's part of `stats`, relative to the tile's row maxima.

    Grid: persistent; each program loops over tiles of the block `logits`.
    """
    shape = count_valid_rows(logits.chunk), load_size(logits.class_count)
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0), flatten=True
    ):
        logit_tile = compute_logit_tile(hidden, weight, logits, tile_index, shape, None, tile)
        shifted_max = _compute_row_max(logits, logit_tile, stats)
        offset = logit_tile.part_index * stats.partials.row_count + logit_tile.row
        if stats.argmax is not None:
            is_max = logit_tile.shifted_logits == shifted_max[:, None]
            lane = tl.where(is_max, tl.arange(0, tile.block_n)[None, :], tile.block_n)
            tl.store(stats.argmax + offset, logits.class_start + logit_tile.column_start + tl.min(lane, 1))
        exponents = _mask_target_and_padding(logit_tile, logit_tile.shifted_logits - shifted_max[:, None])
        _store_row_sums(logits, logit_tile, logit_tile.shift + shifted_max, exponents, stats)


@triton.jit
def linear_cross_entropy_shifted_stats_kernel(
    hidden: "Operand",
    weight: "Operand",
    logits: LogitBlock,
    shift_ptr: tl.tensor,
    stats: PartialSoftmaxStats,
    tile: tl.constexpr,
) -> None:
    """Store the token statistics with the arithmetic of the kernel below, so that both give the same bits.

    It stores no E and needs no retry. Where the shift does not suit a tile's row, the row's maximum replaces it, and
    the bits may differ: if the target's logit is over `MAX_EXPONENT` below that maximum, or below `MIN_STATS_SHIFT`.

    Grid: persistent; each program loops over tiles of the block `logits`.
    """
    shape = count_valid_rows(logits.chunk), load_size(logits.class_count)
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0), flatten=True
    ):
        logit_tile = compute_logit_tile(hidden, weight, logits, tile_index, shape, shift_ptr, tile, MIN_STATS_SHIFT)
        shifted_max = _compute_row_max(logits, logit_tile, stats)
        _store_argmax(logits, logit_tile, shifted_max, stats)
        is_unsuitable = (shifted_max > MAX_EXPONENT) | (tl.load(shift_ptr + logit_tile.row) < MIN_STATS_SHIFT)
        origin = _round_origin(logit_tile, tl.where(is_unsuitable, shifted_max, tl.maximum(shifted_max, -MAX_EXPONENT)))
        exponents = _mask_target_and_padding(logit_tile, logit_tile.shifted_logits)
        if logits.softmax.softcap is None:
            rebase = tl.where(is_unsuitable, origin, 0.0)
            terms = compute_tile_gradient(logits, logit_tile, exponents, exp(exponents - rebase[:, None]))
            _store_sums_of_stored_terms(logits, logit_tile, origin, exponents, terms, rebase, stats)
        else:
            _store_sums_of_exponents(logit_tile, origin, exponents, stats)


@triton.jit
def linear_cross_entropy_exponentials_kernel(
    hidden: "Operand",
    weight: "Operand",
    out: "Operand",
    logits: LogitBlock,
    shifts: LogitShifts,
    stats: PartialSoftmaxStats,
    rounding_error: tl.tensor,
    dtype: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store E = exp(z - `shifts.initial`) in `out`, and each tile's part of `stats` and of any `rounding_error`.

    A row with an exponent above `MAX_EXPONENT` is recorded in `shifts` for the retry. `stats` is relative to the shift
    or, with token statistics, to the tile's row maxima: relative to the shift, a confident token's entropy would be a
    small difference of large numbers.

    Grid: persistent; each program loops over tiles of the block `logits`.
    """
    shape = tl.load(shifts.row_count), load_size(logits.class_count)
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0), flatten=True
    ):
        logit_tile = compute_logit_tile(hidden, weight, logits, tile_index, shape, shifts.initial, tile)
        shifted_max = _compute_row_max(logits, logit_tile, stats)
        has_overflow = shifted_max > MAX_EXPONENT
        tl.atomic_max(shifts.raised + logit_tile.row, logit_tile.shift + shifted_max, has_overflow, sem="relaxed")
        tl.atomic_max(
            shifts.row_count + RETRY_COUNT_OFFSET + 0 * logit_tile.row, logit_tile.row + 1, has_overflow, sem="relaxed"
        )
        if stats.argmax is not None:
            _store_argmax(logits, logit_tile, shifted_max, stats)
            origin = _round_origin(logit_tile, tl.maximum(shifted_max, -MAX_EXPONENT))  # so exp(origin) is not 0
        exponents = _mask_target_and_padding(logit_tile, logit_tile.shifted_logits)
        scaled_exponentials = compute_tile_gradient(logits, logit_tile, exponents, exp(exponents))
        if stats.argmax is None:  # after the line above, since a soft cap would otherwise keep two tiles in registers
            _store_row_sums(logits, logit_tile, logit_tile.shift, exponents, stats)
        # A second tile of terms would spill registers. So the sums reuse the tile that is stored or, under a soft cap,
        # are computed after the store.
        if stats.argmax is not None and logits.softmax.softcap is None:
            _store_sums_of_stored_terms(logits, logit_tile, origin, exponents, scaled_exponentials, None, stats)
        tile_error = store_rounded_tile(out, logit_tile, scaled_exponentials, rounding_error is not None, dtype)
        if rounding_error is not None:
            tl.store(rounding_error + logit_tile.part_index * logits.chunk.size + logit_tile.row, tile_error)
        if stats.argmax is not None and logits.softmax.softcap is not None:
            _store_sums_of_exponents(logit_tile, origin, exponents, stats)


def compute_partial_stats(
    hidden: Tensor,
    weight: Tensor,
    logits: LogitBlock,
    stats: PartialSoftmaxStats,
    tile: MatmulTile,
    shifts: LogitShifts = NO_SHIFTS,
) -> None:
    """Store `stats`. `shifts` requires token statistics, which then match those of `compute_exponentials`."""
    if shifts.initial is None:
        launch_logits_matmul(linear_cross_entropy_partial_stats_kernel, hidden, weight, None, logits, tile, stats)
    else:
        kernel = linear_cross_entropy_shifted_stats_kernel
        launch_logits_matmul(kernel, hidden, weight, None, logits, tile, shifts.initial, stats)


def compute_exponentials(
    hidden: Tensor,
    weight: Tensor,
    exponentials: Tensor,
    logits: LogitBlock,
    shifts: LogitShifts,
    stats: PartialSoftmaxStats,
    rounding_error: Tensor | None,
    tile: MatmulTile,
) -> None:
    """Store E in `exponentials`, and the statistics in `stats`. Call it again with `shifts.get_retry_shifts()`.

    E is zero at each target. It includes the derivative of the logit scale and soft cap, but not `Affine`'s scales.
    """
    launch_logits_matmul(
        linear_cross_entropy_exponentials_kernel,
        hidden,
        weight,
        exponentials,
        logits,
        tile,
        shifts,
        stats,
        rounding_error,
    )
