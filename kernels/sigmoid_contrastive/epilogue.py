"""The logits matmul with a pointwise epilogue: each pair of a query and a key is a binary classification.

With s a pair's similarity, and y = 1 for a positive pair and -1 for a negative pair:

    z = scale s + bias,    loss = softplus(-y z),    dloss/dz = -y sigmoid(-y z)
"""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, AffineValues, apply_affine_scales, load_affine
from fusedloss.kernels.chunked_linear.compaction import count_valid_rows, get_token_count
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock, LogitTile, compute_logit_tile
from fusedloss.kernels.common.math import INF, softplus_and_sigmoid
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    count_tiles,
    count_tiles_on_device,
    launch_matmul,
    load_size,
    make_operand,
    make_operands,
    split_column_indices,
    store_tile,
)
from fusedloss.kernels.common.reduction import GradOutput, load_grad_scale
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer

# The epilogue processes a tile in strips of this many columns. For a full tile, its intermediate values would spill.
STRIP_WIDTH = tl.constexpr(32)


class Calibration(NamedTuple):
    """The affine map from a similarity to a logit."""

    scale: Tensor  # scalar, float32
    bias: Tensor  # scalar, float32


class RowSums(NamedTuple):
    """Sums over each row of each tile. Each field is (columns of tiles, chunk size), float32."""

    loss: Pointer = None
    grad_scale: Pointer = None  # the loss's derivatives with respect to `Calibration`; both are given, or neither
    grad_bias: Pointer = None


class SigmoidEpilogue(NamedTuple):
    inverse_norms: Affine  # turn dot products into similarities; empty if the rows are not normalized
    calibration: Calibration
    grad_factor: GradOutput  # multiplies each query's gradient: its `grad_output` times `calibration.scale`
    sums: RowSums
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _classify_strip(
    dots: tl.tensor,
    offset: tl.constexpr,
    logit_tile: LogitTile,
    grad_dots: "Operand | None",
    logits: LogitBlock,
    epilogue: SigmoidEpilogue,
) -> tl.tuple:
    """Return the `RowSums` values of `dots`, the strip of `logit_tile` that starts at column `offset`.

    Also store the strip's gradient with respect to the dot products, if `grad_dots` is given.
    """
    strip_width: tl.constexpr = dots.shape[1]
    lane, calibration = offset + tl.arange(0, strip_width), epilogue.calibration
    column = logits.class_start + logit_tile.column_start + lane
    flat_norms = load_affine(
        epilogue.inverse_norms, logits.chunk, logit_tile.row, column, lane < logit_tile.remaining_classes
    )
    inverse_norms = AffineValues(0.0, flat_norms.token_scale[:, None], flat_norms.class_scale[None, :], 0.0)
    similarity = apply_affine_scales(epilogue.inverse_norms, inverse_norms, dots)
    logit = tl.fma(similarity, tl.load(calibration.scale), tl.load(calibration.bias))

    if logit_tile.needs_masks:
        column_base, column_remainder = split_column_indices(strip_width)
        is_target = column_base == logit_tile.target[:, None] - offset - column_remainder
        is_padding = column_base >= logit_tile.remaining_classes - offset - column_remainder
        loss, grad_logit, _, _ = softplus_and_sigmoid(tl.where(is_padding, -INF, tl.where(is_target, -logit, logit)))
        grad_logit, loss_sum = tl.where(is_target, -grad_logit, grad_logit), tl.sum(loss, 1)
    else:
        loss, grad_logit, _, _ = softplus_and_sigmoid(logit)
        loss_sum = tl.sum(loss, 1)
    sums = loss_sum, tl.sum(grad_logit * similarity, 1), tl.sum(grad_logit, 1)

    if grad_dots is not None:
        query = logits.chunk.start + logit_tile.row
        grad_factor = load_grad_scale(epilogue.grad_factor, query, query < get_token_count(logits.chunk))
        grad_dot = apply_affine_scales(epilogue.inverse_norms, inverse_norms, grad_logit * grad_factor[:, None])
        store_tile(grad_dots, logit_tile.row_start, logit_tile.column_start + offset, grad_dot)
    return sums


@triton.jit
def _classify_in_strips(
    dots: tl.tensor,
    offset: tl.constexpr,
    logit_tile: LogitTile,
    grad_dots: "Operand | None",
    logits: LogitBlock,
    epilogue: SigmoidEpilogue,
) -> tl.tuple:
    """Halve `dots` recursively to at most `STRIP_WIDTH` columns, and return the sum of `_classify_strip` on each."""
    if dots.shape[1] <= STRIP_WIDTH:
        sums = _classify_strip(dots, offset, logit_tile, grad_dots, logits, epilogue)
    else:
        half_width: tl.constexpr = dots.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(dots, (dots.shape[0], 2, half_width)), (0, 2, 1)))
        left_sums = _classify_in_strips(left, offset, logit_tile, grad_dots, logits, epilogue)
        right_sums = _classify_in_strips(right, offset + half_width, logit_tile, grad_dots, logits, epilogue)
        sums = left_sums[0] + right_sums[0], left_sums[1] + right_sums[1], left_sums[2] + right_sums[2]
    return sums


@triton.jit
def sigmoid_contrastive_classify_kernel(
    queries: "Operand",
    keys: "Operand",
    grad_dots: "Operand | None",
    logits: LogitBlock,
    epilogue: SigmoidEpilogue,
    tile: tl.constexpr,
) -> None:
    """Store the gradient with respect to the dot products in `grad_dots`, and each tile's `epilogue.sums`.

    Outputs that are None are skipped.

    Grid: persistent; the programs loop over the tiles of `logits`.
    """
    shape, sums = (count_valid_rows(logits.chunk), load_size(logits.class_count)), epilogue.sums
    for index in tl.range(
        tl.program_id(0), count_tiles_on_device(shape[0], shape[1], tile), tl.num_programs(0), flatten=True
    ):
        logit_tile = compute_logit_tile(queries, keys, logits, index, shape, None, tile)
        # `logits` has no affine map and there is no shift, so `shifted_logits` holds the raw dot products.
        loss, grad_scale, grad_bias = _classify_in_strips(
            logit_tile.shifted_logits, 0, logit_tile, grad_dots, logits, epilogue
        )
        offset = logit_tile.part_index * logits.chunk.size + logit_tile.row
        if sums.loss is not None:
            tl.store(sums.loss + offset, loss)
        if sums.grad_scale is not None:
            tl.store(sums.grad_scale + offset, grad_scale)
            tl.store(sums.grad_bias + offset, grad_bias)


def classify_pairs(
    queries: Tensor,
    keys: Tensor,
    grad_dots: Tensor | None,
    logits: LogitBlock,
    epilogue: SigmoidEpilogue,
    tile: MatmulTile,
) -> None:
    """Launch `sigmoid_contrastive_classify_kernel` on a gathered chunk of `queries` and a slice of `keys`."""
    # On AMD, splitting a tile into strips uses all shared memory, which leaves none for pipelining the operands.
    if get_hardware(queries).backend == "hip":
        tile = dataclasses.replace(tile, num_stages=1)
    strip_width = min(tile.block_n, STRIP_WIDTH.value)
    grad_operand = None if grad_dots is None else make_operand(grad_dots, tile.block_m, strip_width, tile)
    dots = logits._replace(affine=Affine())  # the inverse norms are applied per strip
    arguments = *make_operands(queries, keys, "a b.T", tile), grad_operand, dots, epilogue
    tile_count = count_tiles(len(queries), len(keys), tile)
    launch_matmul(sigmoid_contrastive_classify_kernel, tile_count, tile, queries, *arguments)
