"""Finalizes a chunk's rows of the hidden states' gradient, and writes them in the caller's order.

If a row of G, the gradient with respect to the logits, sums to nearly zero, as it does for a softmax, then an offset
that all of the weight's rows share cancels in `G @ weight`. Rounding G to 16 bits changes the row's sum by its
"rounding error", and that multiple of the offset would remain in the result. Subtracting the error times the target's
row of the weight, in float32, restores the cancellation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows, load_token, sum_parts
from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.common.matmul import PointerOperand, get_triton_dtype, make_pointer_operand
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.strided import StridedView, get_row_offset, make_strided_view
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class CenterTerm(NamedTuple):
    """`sum(row_sums) * scale * center`, the term that is missing if a matmul used the weight's rows minus `center`.

    The float8 matmul of linear_cross_entropy/quantized/ does. This `center` is unrelated to that of centering.py.
    """

    center: Pointer = None  # (D,), float32
    row_sums: Pointer = None  # (part_count, chunk_size), float32: partial row sums of the matmul's left operand
    part_count: int = 0
    scale: Pointer = None  # (chunk_size,), float32


NO_CENTER_TERM = CenterTerm()


class HiddenGradientParts(NamedTuple):
    """A token's gradient is `factor * (sum(parts) - sum(rounding_error) * weight[target] + any CenterTerm)`."""

    parts: Pointer  # (split_count, chunk_size, padded_hidden_size), float32
    padded_hidden_size: int
    rounding_error: Pointer | None  # (error_part_count, chunk_size), float32
    error_part_count: int
    factor: Pointer | None  # float32: (chunk_size,), or a scalar with a `factor_stride` of 0
    factor_stride: int


@triton.jit(do_not_specialize=["split_count", "has_grad_output"])
def chunked_linear_scatter_kernel(
    terms: HiddenGradientParts,
    split_count: int,
    grad_output: tl.tensor,
    has_grad_output: int,
    center_term: CenterTerm,
    weight: PointerOperand,
    chunk: TokenChunk,
    grad_hidden: StridedView,
    operand_dtype: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Sum `terms` and `center_term` into each token's row of `grad_hidden`. An ignored token's row is zero.

    If `has_grad_output`, also multiply by the scalar `grad_output`. A run-time flag avoids compiling a second variant.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    token, target, row_mask = load_token(chunk, row)
    is_valid = row < count_valid_rows(chunk)
    if terms.rounding_error is not None:
        rounding_error = sum_parts(terms.rounding_error, terms.error_part_count, chunk, row, is_valid)
    if center_term.center is not None:
        row_sum = sum_parts(center_term.row_sums, center_term.part_count, chunk, row, is_valid)
        center_factor = row_sum * tl.load(center_term.scale + row, is_valid, 0.0)
    scale = tl.load(grad_output, has_grad_output != 0, 1.0)
    row_ptr = grad_hidden.data + get_row_offset(grad_hidden, token)
    for column_start in range(0, weight.columns, tile.block_n):
        column = column_start + tl.arange(0, tile.block_n)[None, :]
        total = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
        for split in range(split_count):
            part_ptr = terms.parts + (split * chunk.size + row).to(tl.int64) * terms.padded_hidden_size + column
            total += tl.load(part_ptr, is_valid & (column < terms.padded_hidden_size), 0.0)
        if terms.rounding_error is not None:
            # A target on another rank has no row in `weight`. Row 0 replaces it, since it has the shared offset too.
            weight_row = tl.where(target < weight.rows, target, 0)
            total -= rounding_error * load_rows(weight, weight_row, column, operand_dtype)
        if center_term.center is not None:
            total += center_factor * tl.load(center_term.center + column, is_valid & (column < weight.columns), 0.0)
        if terms.factor is not None:
            total *= tl.load(terms.factor + row * terms.factor_stride, is_valid, 0.0)
        total *= scale
        tl.store(row_ptr + column.to(tl.int64) * grad_hidden.step, total, row_mask & (column < weight.columns))


def scatter_hidden_gradient(
    parts: Tensor,
    rounding_error: Tensor | None,
    factor: Tensor | None,
    weight: Tensor,
    chunk: TokenChunk,
    grad_hidden: Tensor,
    operand_dtype: torch.dtype,
    center_term: CenterTerm = NO_CENTER_TERM,
    grad_output: Tensor | None = None,
) -> None:
    """Write the rows of `grad_hidden` for `chunk`: `HiddenGradientParts` times any float32 scalar `grad_output`."""
    terms = HiddenGradientParts(
        parts=parts,
        padded_hidden_size=parts.shape[2],
        rounding_error=rounding_error,
        error_part_count=0 if rounding_error is None else len(rounding_error),
        factor=factor,
        factor_stride=0 if factor is None else factor.dim(),
    )
    out = make_strided_view(grad_hidden, grad_hidden.dim() - 1)
    arguments = (
        terms,
        len(parts),
        parts if grad_output is None else grad_output,
        int(grad_output is not None),
        center_term,
        make_pointer_operand(weight),
        chunk,
        out,
        get_triton_dtype(operand_dtype),
    )
    tile = choose_rows_tile(grad_hidden, weight.shape[1])
    launch_rows(chunked_linear_scatter_kernel, chunk.size, tile, grad_hidden, *arguments)
