"""Keeps G, the gradient with respect to the logits, within float16's range.

G is stored divided by a `global_scale`, which puts the largest row near float16's maximum. A row that is far smaller
would then be flushed to zero, so each row is also divided by a `token_scale`: a power of two, at most 1, that raises
the row to about 1. The weight's gradient sums over tokens, so its matmul takes a copy of the hidden states that is
multiplied by the token scales.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, TokenOrder, get_token_count, make_full_chunk
from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.chunked_linear.token_table import GradCoefficients, load_coefficients
from fusedloss.kernels.common.math import floor_power_of_two
from fusedloss.kernels.common.matmul import PointerOperand, load_size, make_pointer_operand
from fusedloss.kernels.common.reduction import allocate_float32, store_fields
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.runtime.language import tl, triton

TARGET_AMAX = tl.constexpr(2.0**15)  # the upper bound of the scaled G
MIN_GLOBAL_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)


class Float16Scales(NamedTuple):
    global_scale: Tensor  # scalar, float32
    token_scale: Tensor  # (N,), float32, indexed by position
    combined_scale: Tensor  # (N,), float32: global_scale * token_scale


@triton.jit
def _divide_coefficients(
    table_ptr: tl.tensor, chunk: TokenChunk, row: tl.tensor, global_scale: tl.tensor, token_scale: tl.tensor
) -> None:
    """Divide the `GradCoefficients` at `table_ptr`, except for `max`, by both scales in place."""
    unscaled = load_coefficients(table_ptr, chunk, row)
    scaled = GradCoefficients(
        unscaled.max,
        unscaled.softmax_factor / global_scale / token_scale,
        unscaled.entropy_factor / global_scale / token_scale,
        unscaled.grad_loss / global_scale / token_scale,
        unscaled.grad_target / global_scale / token_scale,
        unscaled.grad_bound / global_scale / token_scale,
    )
    tl.debug_barrier()  # other threads may not have loaded the values that this one overwrites
    store_fields(table_ptr, row, get_token_count(chunk), scaled)


@triton.jit
def chunked_linear_float16_scales_kernel(
    chunk: TokenChunk,
    row_table_ptr: tl.tensor,
    column_table_ptr: tl.tensor,
    max_bound_ptr: tl.tensor,
    gain: tl.tensor,
    scales: Float16Scales,
    tile: tl.constexpr,
) -> None:
    """Store `scales`, and divide the `GradCoefficients` at `row_table_ptr` and any `column_table_ptr` by them.

    `chunk` covers all tokens. `max_bound_ptr` points to the maximum of their `grad_bound`.

    Grid: one program for each `tile.block_m` tokens.
    """
    row, gain = get_program_rows(tile), load_size(gain)
    global_scale = tl.maximum(
        tl.load(max_bound_ptr) * gain / TARGET_AMAX, MIN_GLOBAL_SCALE, propagate_nan=tl.PropagateNan.ALL
    )
    token_scale = tl.full(row.shape, 1, tl.float32)
    if column_table_ptr is None:
        row_amax = floor_power_of_two(load_coefficients(row_table_ptr, chunk, row).grad_bound * gain / global_scale)
        token_scale = tl.where((row_amax > 0) & (row_amax < 1), row_amax, token_scale)
    else:  # token scales stay 1: a row of G also has a term from every column, which its `grad_bound` does not cover
        _divide_coefficients(column_table_ptr, chunk, row, global_scale, token_scale)
    _divide_coefficients(row_table_ptr, chunk, row, global_scale, token_scale)
    tl.store(scales.token_scale + row, token_scale, row < get_token_count(chunk))
    tl.store(scales.combined_scale + row, global_scale * token_scale, row < get_token_count(chunk))
    if tl.program_id(0) == 0:
        tl.store(scales.global_scale, global_scale)


def compute_float16_scales(
    order: TokenOrder, row_table: Tensor, column_table: Tensor | None, gain: Tensor | float
) -> Float16Scales:
    """Return the scales, and divide the `GradCoefficients` in `row_table` and any `column_table` by them in place.

    The entries of G are at most `gain` times the `grad_bound` in `row_table`. `column_table` is for a second softmax,
    over each column of the logits: see info_nce/column_softmax.py.
    """
    token_count = len(order.token_index)
    scales = Float16Scales(
        allocate_float32(row_table), allocate_float32(row_table, token_count), allocate_float32(row_table, token_count)
    )
    grad_bounds = row_table[GradCoefficients._fields.index("grad_bound")]
    arguments = make_full_chunk(order), row_table, column_table, grad_bounds.amax(), gain, scales
    tile = choose_rows_tile(row_table, 16)
    launch_rows(chunked_linear_float16_scales_kernel, token_count, tile, row_table, *arguments)
    return scales


@triton.jit
def chunked_linear_token_scales_kernel(
    gathered: PointerOperand, chunk: TokenChunk, token_scale_ptr: tl.tensor, out_ptr: tl.tensor, tile: tl.constexpr
) -> None:
    """Store each row of `gathered` times its token scale to `out_ptr`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    token_scale = tl.load(token_scale_ptr + chunk.start + row, chunk.start + row < get_token_count(chunk), 0.0)
    for column_start in range(0, gathered.columns, tile.block_n):
        column = column_start + tl.arange(0, tile.block_n)[None, :]
        scaled = load_rows(gathered, row, column, tl.float16) * token_scale
        mask = (row < gathered.rows) & (column < gathered.columns)
        tl.store(out_ptr + row.to(tl.int64) * gathered.columns + column, scaled, mask)


def apply_token_scales(gathered: Tensor, chunk: TokenChunk, scales: Float16Scales, out: Tensor) -> None:
    """Write `gathered`, the hidden states of `chunk`, times `scales.token_scale` to the contiguous `out`."""
    tile = choose_rows_tile(gathered, gathered.shape[1])
    arguments = make_pointer_operand(gathered), chunk, scales.token_scale, out
    launch_rows(chunked_linear_token_scales_kernel, len(gathered), tile, gathered, *arguments)
