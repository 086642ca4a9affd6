"""The logits matmul with the epilogue that stores G, the gradient with respect to the logits. It costs 2 N D V FLOPs.

The parameters are as in epilogues.py, and coefficients.py has the formula.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import apply_affine_scales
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
from fusedloss.kernels.chunked_linear.token_table import GradCoefficients, load_coefficients
from fusedloss.kernels.common.math import INF, exp
from fusedloss.kernels.common.matmul import MatmulTile, Operand, count_tiles_on_device, load_size
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class ColumnCoefficients(NamedTuple):
    """Two `GradCoefficients` of the softmax over each column, or None without one: see info_nce/column_softmax.py.

    They cover whole tiles, because the masks of their loads would spill registers.
    """

    max: Pointer = None  # float32; inf in a column that has no softmax
    softmax_factor: Pointer = None  # float32


def pad_column_coefficients(table: Tensor | None, class_count: int, tile: MatmulTile) -> ColumnCoefficients:
    """Extend `table`, the `GradCoefficients` of the first N columns, to the tiles of `class_count` columns."""
    if table is None:
        return ColumnCoefficients()
    fields, padding = (
        GradCoefficients(*table.unbind()),
        (0, cdiv(class_count, tile.block_n) * tile.block_n - table.shape[1]),
    )
    return ColumnCoefficients(F.pad(fields.max, padding, value=INF.value), F.pad(fields.softmax_factor, padding))


@triton.jit
def _compute_column_softmax_gradient(
    logits: LogitBlock, logit_tile: LogitTile, coefficients: ColumnCoefficients, is_valid: tl.tensor
) -> tl.tensor:
    """Return the gradient of the softmax over each column. It is zero in the rows where `is_valid` is false."""
    start, column = logits.class_start + logit_tile.column_start, tl.arange(0, logit_tile.shifted_logits.shape[1])
    column_max = tl.load(coefficients.max + start + column)
    exponentials = exp(logit_tile.shifted_logits - column_max[None, :] + tl.where(is_valid, 0.0, -INF)[:, None])
    return exponentials * tl.load(coefficients.softmax_factor + start + column)[None, :]


@triton.jit
def linear_cross_entropy_grad_logits_kernel(
    hidden: "Operand",
    weight: "Operand",
    out: "Operand",
    logits: LogitBlock,
    row_table: tl.tensor,
    column_coefficients: ColumnCoefficients,
    rounding_error: tl.tensor,
    has_entropy_grad: tl.constexpr,
    dtype: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store the gradient with respect to the dot products in `out`, and add to any `rounding_error`.

    `row_table` holds the rows' `GradCoefficients`.

    Grid: persistent; each program loops over tiles of the block `logits`.
    """
    shape = count_valid_rows(logits.chunk), load_size(logits.class_count)
    # `compute_logit_tile` subtracts the row's maximum, unless a column softmax needs the unshifted logits, or the
    # logit's last operation may be a multiplication. The GPU would fuse that and the subtraction into an FMA, and skip
    # a rounding that the maximum includes.
    is_scaled: tl.constexpr = (
        logits.softmax.logit_scale is not None
        or logits.affine.token_scale is not None
        or logits.affine.class_scale is not None
        or logits.affine.temperature is not None
    )
    is_shifted: tl.constexpr = column_coefficients.max is None and (logits.softmax.softcap is not None or not is_scaled)
    for tile_index in tl.range(
        tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0), flatten=True
    ):
        logit_tile = compute_logit_tile(
            hidden, weight, logits, tile_index, shape, row_table + logits.chunk.start if is_shifted else None, tile
        )
        coefficients = load_coefficients(row_table, logits.chunk, logit_tile.row)
        exponents = logit_tile.shifted_logits if is_shifted else logit_tile.shifted_logits - coefficients.max[:, None]
        factor = coefficients.softmax_factor[:, None]
        if has_entropy_grad:
            factor = tl.fma(tl.maximum(exponents, -128.0), coefficients.entropy_factor[:, None], factor)
        grad_logits = exp(exponents) * factor
        if column_coefficients.max is not None:
            grad_logits += _compute_column_softmax_gradient(
                logits, logit_tile, column_coefficients, logit_tile.row < shape[0]
            )
        if logits.softmax.smoothing is not None:
            grad_logits = tl.fma(-coefficients.grad_loss[:, None], logit_tile.label_mass, grad_logits)
        grad_raw_logits = compute_tile_gradient(logits, logit_tile, exponents, grad_logits)
        if logit_tile.needs_masks:
            is_target, is_padding = compute_tile_masks(logit_tile)
            grad_raw_logits = tl.where(
                is_padding, 0.0, tl.where(is_target, coefficients.grad_target[:, None], grad_raw_logits)
            )
        grad_dots = apply_affine_scales(logits.affine, logit_tile.affine_values, grad_raw_logits)
        tile_error = store_rounded_tile(out, logit_tile, grad_dots, rounding_error is not None, dtype)
        if rounding_error is not None:
            ptr = rounding_error + logit_tile.column_start // tile.block_n * logits.chunk.size + logit_tile.row
            tl.atomic_add(ptr, tile_error, sem="relaxed")


def compute_grad_logits(
    hidden: Tensor,
    weight: Tensor,
    grad_logits: Tensor,
    logits: LogitBlock,
    tile: MatmulTile,
    *,
    row_coefficients: Tensor,
    column_coefficients: ColumnCoefficients,
    rounding_error: Tensor | None,
    has_entropy_grad: bool,
) -> None:
    """Store G in `grad_logits`. `row_coefficients` is a table of `GradCoefficients`."""
    launch_logits_matmul(
        linear_cross_entropy_grad_logits_kernel,
        hidden,
        weight,
        grad_logits,
        logits,
        tile,
        row_coefficients,
        column_coefficients,
        rounding_error,
        has_entropy_grad,
    )
