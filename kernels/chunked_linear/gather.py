"""Copies a chunk's hidden states into an aligned matrix of the operands' dtype, in compacted order."""

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, compute_logits, load_affine
from fusedloss.kernels.chunked_linear.centering import NO_CENTERING, Centering
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows, encode_count, load_token
from fusedloss.kernels.chunked_linear.hooks import TargetTransform
from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.chunked_linear.shifts import (
    ARRIVAL_COUNT_OFFSET,
    MIN_SHIFT,
    NO_SHIFTS,
    RETRY_COUNT_OFFSET,
    LogitShifts,
)
from fusedloss.kernels.common.matmul import PointerOperand, make_pointer_operand, round_up_to_16
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams
from fusedloss.kernels.common.strided import StridedView, get_row_offset, make_strided_view
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def chunked_linear_gather_kernel(
    hidden: StridedView,
    weight: PointerOperand,
    softmax: SoftmaxParams,
    affine: Affine,
    chunk: TokenChunk,
    gathered: PointerOperand,
    shifts: LogitShifts,
    centering: Centering,
    target_transform: "TargetTransform | None",
    tile: tl.constexpr,
) -> None:
    """Copy the non-ignored rows of `hidden` in `chunk` to `gathered`, with zeros in all other rows and the padding.

    While each row is in registers, also compute `shifts` and `centering.center_dots`, if they are given.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    dtype: tl.constexpr = gathered.data.dtype.element_ty
    token, target, _ = load_token(chunk, row)
    row_ptr = hidden.data + get_row_offset(hidden, token)
    target_dots = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    center_dots = target_dots
    for column_start in range(0, gathered.columns, tile.block_n):
        column = column_start + tl.arange(0, tile.block_n)[None, :]
        element_ptr = row_ptr + column.to(tl.int64) * hidden.step
        x = tl.load(element_ptr, (target >= 0) & (column < weight.columns), 0.0).to(dtype)
        store_mask = (row < chunk.size) & (column < gathered.columns)
        tl.store(gathered.data + row.to(tl.int64) * gathered.row_stride + column, x, store_mask)
        if shifts.initial is not None:
            target_dots += x.to(tl.float32) * load_rows(weight, target, column, dtype)
        if centering.center is not None:
            center_dots += x * load_rows(centering.center, 0 * row, column, dtype)
    if centering.center is not None:
        tl.store(centering.center_dots + row, tl.sum(center_dots, 1, keep_dims=True), row < chunk.size)
    if shifts.initial is not None:
        is_local = (target >= 0) & (target < weight.rows)  # false for a target on another rank
        affine_values = load_affine(affine, chunk, row, target, is_local)
        logit = compute_logits(softmax, affine, affine_values, tl.sum(target_dots, 1, keep_dims=True))
        if target_transform is not None:
            logit, _ = target_transform.apply(target_transform, logit)
        # An infinite shift makes the exponentials zero in the rows past the last non-ignored token.
        shift = tl.where(target >= 0, tl.maximum(tl.where(is_local, logit, MIN_SHIFT), MIN_SHIFT), float("inf"))
        tl.store(shifts.initial + row, shift, row < chunk.size)
        tl.store(shifts.raised + row, shift, row < chunk.size)
        if tl.program_id(0) == 0:
            tl.store(shifts.row_count, count_valid_rows(chunk))
            tl.store(shifts.row_count + RETRY_COUNT_OFFSET, 0)
            tl.store(shifts.row_count + ARRIVAL_COUNT_OFFSET, 0)


def gather_chunk(
    hidden: Tensor,
    weight: Tensor,
    softmax: SoftmaxParams,
    affine: Affine,
    chunk: TokenChunk,
    gathered: Tensor,
    shifts: LogitShifts = NO_SHIFTS,
    centering: Centering = NO_CENTERING,
    target_transform: TargetTransform | None = None,
) -> None:
    """Copy the rows of `hidden` in `chunk` to `gathered`, and fill in any `shifts` and `centering.center_dots`."""
    inputs = make_strided_view(hidden, hidden.dim() - 1), make_pointer_operand(weight), softmax, affine, chunk
    outputs = make_pointer_operand(gathered), shifts, centering
    tile = choose_rows_tile(hidden, gathered.shape[1])
    launch_rows(chunked_linear_gather_kernel, chunk.size, tile, hidden, *inputs, *outputs, target_transform)


def gather_rows(
    source: Tensor, softmax: SoftmaxParams, row_index: Tensor, target: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the rows of `source`, (..., D), at `row_index` as a new aligned matrix; zeros where `target < 0`."""
    row_count, hidden_size = len(row_index), source.shape[-1]
    padded = source.new_empty((row_count, round_up_to_16(hidden_size)), dtype=dtype)
    gathered = padded[:, :hidden_size]
    chunk = TokenChunk(row_index, target, None, encode_count(row_count), 0, row_count)
    # Without shifts, the kernel reads only the column count of its `weight` argument.
    gather_chunk(source, gathered, softmax, Affine(), chunk, padded)
    return gathered
