"""One tile of the logits matmul, `hidden @ weight.T`, and the code that its epilogues share.

An epilogue is a persistent kernel that loops over `compute_logit_tile`, and is launched by `launch_logits_matmul`. The
logits are in registers, and reach memory only if the epilogue stores them.
"""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, AffineValues, compute_logits, load_affine
from fusedloss.kernels.chunked_linear.centering import Centering
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, load_token
from fusedloss.kernels.chunked_linear.hooks import NO_LOGIT_TRANSFORM, LogitMask, LogitTransform, TargetTransform
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    count_tiles,
    get_tile_origin,
    get_triton_dtype,
    launch_matmul,
    make_operand,
    make_operands,
    matmul,
    split_column_indices,
    store_tile,
)
from fusedloss.kernels.common.softmax import SoftmaxParams, compute_label_mass, scale_and_cap_backward
from fusedloss.kernels.runtime.language import JITFunction, tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX


class LogitBlock(NamedTuple):
    """A block of the logits: the tokens of `chunk`, and `class_count` classes from `class_start`."""

    softmax: SoftmaxParams
    affine: Affine
    chunk: TokenChunk
    class_start: int
    class_count: int | Tensor  # an integer or a device scalar: read it with `load_size`
    hidden_size: int
    centering: Centering
    mask: LogitMask | None = None
    # Not applied to `LogitTile.shifted_logits`: epilogues handle the target's logit separately.
    target_transform: TargetTransform | None = None
    transform: LogitTransform = NO_LOGIT_TRANSFORM
    tuple_fix: int = TRITON_36_TUPLE_FIX


class LogitTile(NamedTuple):
    """One tile of logits in registers, with its coordinates.

    In an epilogue, load vectors as 1-D and add the second axis afterwards. A 2-D load can make the compiler convert
    the entire tile out of the tensor cores' layout, which needs more shared memory than the GPU has.
    """

    shifted_logits: tl.tensor  # (rows, columns): the logits minus `shift`
    shift: tl.tensor  # (rows,)
    row_start: tl.tensor  # relative to the chunk
    column_start: tl.tensor  # relative to `LogitBlock.class_start`
    row: tl.tensor  # (rows,), relative to the chunk
    part_index: tl.tensor  # the index of this tile column among those of all classes
    target: tl.tensor  # (rows,), relative to this tile's first column
    remaining_classes: tl.tensor  # the number of classes from this tile's first column to the block's end
    needs_masks: tl.tensor  # whether the tile contains a target or extends past the block's end, as few tiles do
    affine_values: AffineValues
    label_mass: tl.tensor  # (1, columns): the `compute_label_mass` of each class as a non-target
    constant: tl.tensor  # the second result of any `LogitTransform`


@triton.jit
def compute_logit_tile(
    hidden: "Operand",
    weight: "Operand",
    logits: LogitBlock,
    tile_index: tl.tensor,
    shape: tl.tuple,
    shift_ptr: tl.tensor,
    tile: tl.constexpr,
    min_shift: tl.constexpr = None,
) -> LogitTile:
    """Compute tile `tile_index` of the block `logits`, whose (row_count, column_count) is `shape`.

    `shift_ptr` points to one float32 value for each row, or is None for a shift of zero. A value below any
    `min_shift` is replaced by zero.
    """
    row_count, column_count = shape
    row_start, column_start = get_tile_origin(tile_index, row_count, column_count, tile)
    step_count = tl.cdiv(logits.hidden_size, tile.block_k)
    tl.assume(step_count > 0)  # otherwise a flattened loop compiles a second epilogue, for an empty sum
    dot = matmul(hidden, weight, row_start, column_start, 0, step_count, "a b.T", tile, None, logits.centering.center)
    row, slice_column = row_start + tl.arange(0, tile.block_m), column_start + tl.arange(0, tile.block_n)
    if logits.centering.center is not None:
        dot += tl.load(logits.centering.center_dots + row)[:, None]
    column, column_mask = logits.class_start + slice_column, slice_column < column_count
    vectors = load_affine(logits.affine, logits.chunk, row, column, column_mask)
    affine_values = AffineValues(
        vectors.bias[None, :],
        vectors.token_scale[:, None],
        vectors.class_scale[None, :],
        vectors.inverse_temperature[:, None],
    )
    token, target, row_mask = load_token(logits.chunk, row)
    tile_target, remaining_classes = target - logits.class_start - column_start, column_count - column_start
    has_target = tl.max(((tile_target >= 0) & (tile_target < tile.block_n)).to(tl.int32)) > 0
    needs_masks = has_target | (remaining_classes < tile.block_n)
    # The zero is added on purpose: if a branch reads the accumulators, ptxas waits for each tensor-core instruction.
    offset = tl.full([tile.block_m], 0, tl.float32) if shift_ptr is None else -tl.load(shift_ptr + row, row_mask, INF)
    if min_shift is not None:
        offset = tl.where(offset > -min_shift, 0.0, offset)
    z, constant = compute_logits(logits.softmax, logits.affine, affine_values, dot), 0.0
    if logits.transform.apply is not None:
        new_z, constant = logits.transform.apply(logits.transform, token, target, logits.class_start + column_start, z)
        column_high, column_low = split_column_indices(tile.block_n)
        z = tl.where(column_high == tile_target[:, None] - column_low, z, new_z)
    shifted_logits = z + offset[:, None]
    if logits.mask is not None:
        is_excluded = logits.mask.is_excluded(logits.mask, token, target, column, column_mask)
        shifted_logits = tl.where(is_excluded, -INF, shifted_logits)
    part_index = (logits.class_start + column_start) // tile.block_n
    label_mass = compute_label_mass(logits.softmax, 0.0, column, column_mask)[None, :]
    return LogitTile(
        shifted_logits,
        -offset,
        row_start,
        column_start,
        row,
        part_index,
        tile_target,
        remaining_classes,
        needs_masks,
        affine_values,
        label_mass,
        constant,
    )


@triton.jit
def compute_tile_gradient(
    logits: LogitBlock, logit_tile: LogitTile, exponents: tl.tensor, gradient: tl.tensor
) -> tl.tensor:
    """Apply `scale_and_cap_backward` to a tile's `gradient`. `exponents` is the logits minus `logit_tile.shift`."""
    z = exponents + logit_tile.shift[:, None]
    if logits.affine.temperature is not None:
        z *= 1.0 / logit_tile.affine_values.inverse_temperature
    return scale_and_cap_backward(logits.softmax, z, gradient)


@triton.jit
def compute_tile_masks(logit_tile: LogitTile) -> tuple[tl.tensor, tl.tensor]:
    """Return two masks of `logit_tile`: the targets' entries, and the entries past the block's last class."""
    column_high, column_low = split_column_indices(logit_tile.shifted_logits.shape[1])
    is_target = column_high == logit_tile.target[:, None] - column_low
    is_padding = column_high >= logit_tile.remaining_classes - column_low
    return is_target, is_padding


@triton.jit
def store_rounded_tile(
    out: "Operand", logit_tile: LogitTile, values: tl.tensor, tracks_error: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Store `values`, rounded to `dtype`, to `out` at the origin of `logit_tile`.

    Return the rounding error of each row's sum. The result is meaningful only if `tracks_error`.
    """
    rounded, exact_sum = values, tl.sum(values, 1)  # summed first, so that `values` need not stay in registers
    if tracks_error:
        # Veltkamp's split: a cast to `dtype` and back would convert one value at a time, at an eighth of the rate.
        split_factor: tl.constexpr = 2.0 ** (23 - dtype.fp_mantissa_width)
        rounded = tl.fma(values, -split_factor, values * (split_factor + 1))
    store_tile(out, logit_tile.row_start, logit_tile.column_start, rounded)
    return tl.sum(rounded, 1) - exact_sum


def transpose_wide_tile(tile: MatmulTile) -> MatmulTile:
    """Put the longer side of `tile` along the rows. An epilogue's column vector takes a register per four columns."""
    block_n, block_m = sorted((tile.block_m, tile.block_n))
    return dataclasses.replace(tile, block_m=block_m, block_n=block_n)


def narrow_wide_tile(tile: MatmulTile) -> MatmulTile:
    """Limit `tile` to 128 columns, for an epilogue whose temporaries would otherwise spill registers."""
    return dataclasses.replace(tile, block_n=min(tile.block_n, 128))


def launch_logits_matmul(
    kernel: JITFunction,
    hidden: Tensor,
    weight: Tensor,
    out: Tensor | None,
    logits: LogitBlock,
    tile: MatmulTile,
    *arguments: Any,
) -> None:
    """Launch `kernel(hidden, weight, out, logits, *arguments, out_dtype, tile)`.

    If `out` is None, the kernel receives neither `out` nor `out_dtype`.
    """
    matrices: tuple[Operand, ...] = make_operands(hidden, weight, "a b.T", tile)
    if out is not None:
        matrices = *matrices, make_operand(out, tile.block_m, tile.block_n, tile)
        arguments = *arguments, get_triton_dtype(out.dtype)
    launch_matmul(kernel, count_tiles(len(hidden), len(weight), tile), tile, hidden, *matrices, logits, *arguments)
