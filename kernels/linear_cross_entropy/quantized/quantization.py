"""Quantizes the operands of the 8-bit matmuls. Each kernel makes one pass over its matrix in device memory.

Let m_x and m_w be the means of the hidden states x and of the weight's rows w, and s a smoothing vector that balances
each column's standard deviation between the two operands. Then

    x . w = ((x - m_x) / s) . ((w - m_w) s)  +  m_x . w  +  (x - m_x) . m_w

Only the first term, which is the small one, is computed from int8 operands. The other two are float32 offsets: one for
each class, and one for each token.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.common.matmul import PointerOperand, load_tile, make_pointer_operand, round_up_to_16, store_tile
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch

INT8_MAX, E4M3_MAX = tl.constexpr(127.0), tl.constexpr(448.0)
MIN_AMAX = tl.constexpr(1e-30)  # a lower bound on each absolute maximum, which avoids division by zero


class QuantizationBasis(NamedTuple):
    """One operand's vectors in the module's formula. Each is (D,), float32."""

    mean: Pointer
    smoothing: Pointer  # 1 / s for the hidden states, and s for the weight
    other_mean: Pointer  # the other operand's mean


class QuantizedMatrix(NamedTuple):
    """An int8 operand. For each row, `(row - mean) * smoothing` is approximately `scale * integers`."""

    integers: Pointer  # (row_count, D rounded up to 16), int8
    scale: Pointer  # (row_count,), float32
    offset: Pointer  # (row_count,), float32: the row's offset in the module's formula


def compute_outlier_threshold(magnitudes: Tensor) -> Tensor:
    """Return the value above which an entry of `magnitudes` is an outlier. At most one entry in 32 exceeds it."""
    return 8 * magnitudes.topk(min(cdiv(len(magnitudes), 32) + 1, len(magnitudes)))[0][-1]


def _compute_column_moments(sample: Tensor, is_masked: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mean and the relative standard deviation of each column of `sample`.

    The latter is divided by its mean over the columns. 1/8 is added, so that a constant column has a finite smoothing.
    Rows with `is_masked` are excluded. So are outlier rows, since one of them could dominate all other rows.
    """
    row_amax = torch.linalg.vector_norm(sample, math.inf, 1)
    if is_masked is not None:
        row_amax = row_amax.masked_fill(is_masked, 0)
    is_excluded = row_amax > compute_outlier_threshold(row_amax)
    if is_masked is not None:
        is_excluded = is_excluded | is_masked
    is_excluded = is_excluded.unsqueeze(1)
    row_count = (len(sample) - is_excluded.sum()).clamp(min=1)
    mean = sample.masked_fill(is_excluded, 0).sum(0, dtype=torch.float32) / row_count
    deviation = torch.linalg.vector_norm((sample - mean).masked_fill_(is_excluded, 0), 2, 0)
    return mean, deviation / (deviation.mean() + MIN_AMAX.value) + 1 / 8


def compute_bases(
    hidden_sample: Tensor, weight_sample: Tensor, is_masked: Tensor | None
) -> tuple[QuantizationBasis, QuantizationBasis]:
    """Return the bases of the hidden states and of the weight.

    `is_masked` excludes the rows of `weight_sample` whose bias gives them zero probability.
    """
    hidden_mean, hidden_deviation = _compute_column_moments(hidden_sample, None)
    weight_mean, weight_deviation = _compute_column_moments(weight_sample, is_masked)
    smoothing = (hidden_deviation / weight_deviation).sqrt()
    hidden_basis = QuantizationBasis(hidden_mean, smoothing.reciprocal(), weight_mean)
    return hidden_basis, QuantizationBasis(weight_mean, smoothing, hidden_mean)


def allocate_quantized_matrix(device_tensor: Tensor, row_count: int, hidden_size: int) -> QuantizedMatrix:
    return QuantizedMatrix(
        device_tensor.new_empty((row_count, round_up_to_16(hidden_size)), dtype=torch.int8),
        allocate_float32(device_tensor, row_count),
        allocate_float32(device_tensor, row_count),
    )


@triton.jit
def _load_and_smooth(
    source: PointerOperand, basis: QuantizationBasis, row: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `source[row, column]` rounded to bfloat16, that minus `basis.mean`, and that times `basis.smoothing`."""
    values = load_rows(source, row, column, tl.bfloat16)
    centered = values - tl.load(basis.mean + column, column < source.columns, 0.0)
    return values, centered, centered * tl.load(basis.smoothing + column, column < source.columns, 0.0)


@triton.jit
def linear_cross_entropy_quantize_kernel(
    source: PointerOperand,
    basis: QuantizationBasis,
    out: QuantizedMatrix,
    out_column_count: int,
    is_offset_centered: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Quantize `source` into `out`. The first loop computes each row's scale and offset, and the second rounds.

    Grid: one program for each `tile.block_m` rows.
    """
    row = get_program_rows(tile)
    amax, offset = tl.full(row.shape, MIN_AMAX, tl.float32), tl.full(row.shape, 0, tl.float32)
    for start in range(0, source.columns, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        values, centered, smoothed = _load_and_smooth(source, basis, row, column)
        other_mean = tl.load(basis.other_mean + column, column < source.columns, 0.0)
        offset += tl.sum((centered if is_offset_centered else values) * other_mean, 1, keep_dims=True)
        amax = tl.maximum(amax, tl.max(tl.abs(smoothed), 1, keep_dims=True))
    tl.store(out.scale + row, amax / INT8_MAX, row < source.rows)
    tl.store(out.offset + row, offset, row < source.rows)
    for start in range(0, out_column_count, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        _, _, smoothed = _load_and_smooth(source, basis, row, column)
        # Adding 1.5 * 2**23 leaves the nearest integer in the low byte, at an eighth of the cost of a conversion.
        integers = tl.fma(smoothed, INT8_MAX / amax, 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
        ptr = out.integers + row.to(tl.int64) * out_column_count + column
        tl.store(ptr, integers, (row < source.rows) & (column < out_column_count))


def quantize_rows(source: Tensor, basis: QuantizationBasis, out: QuantizedMatrix, *, is_offset_centered: bool) -> None:
    """Quantize each row of `source` into `out`.

    With `is_offset_centered`, the offset is (x - m_x) . m_w, for the hidden states. Without it, it is m_x . w.
    """
    out_column_count = out.integers.shape[1]
    tile = choose_rows_tile(source, out_column_count, element_count=4096)
    arguments = make_pointer_operand(source), basis, out, out_column_count, is_offset_centered
    launch_rows(linear_cross_entropy_quantize_kernel, len(source), tile, source, *arguments)


@triton.jit
def _load_scaled_tile(
    source: PointerOperand, row_scale: tl.tensor, row_start: tl.tensor, column_start: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """Return a float32 tile of `row_scale[:, None] * source`."""
    row = row_start + tl.arange(0, shape[0])
    block = load_tile(source, row_start, column_start, shape[0], shape[1]).to(tl.float32)
    return block * tl.load(row_scale + row, row < source.rows, 0.0)[:, None]


@triton.jit
def linear_cross_entropy_column_scales_kernel(
    source: PointerOperand, row_scale: tl.tensor, column_scale: tl.tensor, block_m: tl.constexpr, block_n: tl.constexpr
) -> None:
    """Store each column's absolute maximum of `row_scale[:, None] * source`, over `E4M3_MAX`, in `column_scale`.

    Grid: one program for each `block_n` columns.
    """
    column_start = tl.program_id(0) * block_n
    amax = tl.full([block_m, block_n], MIN_AMAX, tl.float32)
    for row_start in range(0, source.rows, block_m):
        block = _load_scaled_tile(source, row_scale, row_start, column_start, (block_m, block_n))
        amax = tl.maximum(amax, tl.abs(block))
    column = column_start + tl.arange(0, block_n)
    tl.store(column_scale + column, tl.max(amax, 0) / E4M3_MAX, column < source.columns)


def compute_column_scales(source: Tensor, row_scale: Tensor, out: Tensor) -> None:
    """Store in `out` the divisor that scales each column of `row_scale[:, None] * source` to float8 e4m3's range."""
    hardware = get_hardware(source)
    block_m = choose_block_size(512, hardware.max_block_size)
    block_n = 256 if hardware.backend == "interpreter" else 16
    arguments = make_pointer_operand(source), row_scale, out, block_m, block_n
    launch(linear_cross_entropy_column_scales_kernel, (cdiv(len(out), block_n),), source, *arguments, num_warps=8)


@triton.jit
def linear_cross_entropy_float8_transpose_kernel(
    source: PointerOperand, row_scale: tl.tensor, column_scale: tl.tensor, out: PointerOperand, block_size: tl.constexpr
) -> None:
    """Store `(row_scale[:, None] * source / column_scale).T` in `out`. `column_scale` may be None.

    Grid: one program for each `block_size` x `block_size` tile.
    """
    grid_n = tl.cdiv(source.columns, block_size)
    row_start, column_start = tl.program_id(0) // grid_n * block_size, tl.program_id(0) % grid_n * block_size
    block = _load_scaled_tile(source, row_scale, row_start, column_start, (block_size, block_size))
    if column_scale is not None:
        column = column_start + tl.arange(0, block_size)
        block *= (1.0 / tl.load(column_scale + column, column < source.columns, 1.0))[None, :]
    store_tile(out, column_start, row_start, tl.trans(block.to(out.data.dtype.element_ty)))


def transpose_to_float8(source: Tensor, row_scale: Tensor, column_scale: Tensor | None, out: Tensor) -> None:
    """Store `(row_scale[:, None] * source / column_scale).T` in float8 `out`, and zero its padding columns."""
    block_size = choose_block_size(128, get_hardware(source).max_block_size)
    grid = (cdiv(out.shape[1], block_size) * cdiv(source.shape[1], block_size),)
    arguments = make_pointer_operand(source), row_scale, column_scale, make_pointer_operand(out), block_size
    launch(linear_cross_entropy_float8_transpose_kernel, grid, source, *arguments, num_warps=8)
