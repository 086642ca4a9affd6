"""The kernels that compute the inputs' gradients from G, a chunk's gradient with respect to its logits.

    grad_hidden = G @ weight        grad_weight = G.T @ hidden        grad_bias = G.sum(0)

Over all chunks, each matmul takes 2 N D V FLOPs. The classes in accumulator.py launch these kernels; a loss calls the
launchers directly only for a matmul that it defers or quantizes.
"""

import dataclasses
import functools
from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, count_valid_rows
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    PointerOperand,
    count_tiles,
    count_tiles_on_device,
    get_tile_origin,
    launch_matmul,
    load_size,
    load_tile,
    make_operand,
    make_operands,
    make_pointer_operand,
    matmul,
    split_tile_columns,
    store_tile,
)
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch

# Hopper's float8 accumulator has 14 bits and truncates, so a sum is flushed to float32 memory after this many terms.
MAX_FLOAT8_SUM_LENGTH = tl.constexpr(16384)


class Float8Scales(NamedTuple):
    """Factors that dequantize the result of a float8 matmul. Both are given, or neither."""

    row_scale: Pointer = None  # float32, one for each row of the result
    column_scale: Pointer = None  # float32, one for each column


NO_FLOAT8_SCALES = Float8Scales()


@triton.jit
def _dequantize_tile(
    product: tl.tensor, scales: Float8Scales, row_start: tl.tensor, column_start: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    """Return `product`, the tile at (`row_start`, `column_start`) of a result of `shape`, times `scales`."""
    row, column = row_start + tl.arange(0, product.shape[0]), column_start + tl.arange(0, product.shape[1])
    product *= tl.load(scales.row_scale + row, row < shape[0], 0.0)[:, None]
    return product * tl.load(scales.column_scale + column, column < shape[1], 0.0)[None, :]


@triton.jit(do_not_specialize=["split_count"])
def chunked_linear_hidden_gradient_kernel(
    grad_logits: "Operand",
    weight: "Operand",
    parts: PointerOperand,
    chunk: TokenChunk,
    class_count: tl.tensor,
    split_count: int,
    scales: Float8Scales,
    accumulate: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store `grad_logits @ weight` to `parts`, or add it if `accumulate`.

    `parts` is (split_count * chunk.size, padded D), float32: one matrix for each split of the class dimension.

    Grid: persistent; programs stride over the tiles of all splits.
    """
    row_count, total_steps = count_valid_rows(chunk), tl.cdiv(load_size(class_count), tile.block_k)
    tile_count = count_tiles_on_device(row_count, parts.columns, tile)
    steps_per_split = tl.cdiv(total_steps, split_count)
    for index in range(tl.program_id(0), tile_count * split_count, tl.num_programs(0)):
        row_start, column_start = get_tile_origin(index % tile_count, row_count, parts.columns, tile)
        start_step = index // tile_count * steps_per_split
        out_row_start = index // tile_count * chunk.size + row_start
        end_step = tl.minimum(start_step + steps_per_split, total_steps)
        if scales.row_scale is None:
            k_start, step_count = start_step * tile.block_k, end_step - start_step
            product = matmul(grad_logits, weight, row_start, column_start, k_start, step_count, "a b", tile)
            store_tile(parts, out_row_start, column_start, product, accumulate)
        else:
            for step in range(start_step, end_step, MAX_FLOAT8_SUM_LENGTH // tile.block_k):
                step_count = tl.minimum(end_step - step, MAX_FLOAT8_SUM_LENGTH // tile.block_k)
                k_start = step * tile.block_k
                product = matmul(grad_logits, weight, row_start, column_start, k_start, step_count, "a b.T", tile)
                product = _dequantize_tile(product, scales, row_start, column_start, (row_count, parts.columns))
                store_tile(parts, out_row_start, column_start, product, accumulate)


@functools.cache
def _make_hidden_gradient_tile(tile: MatmulTile) -> MatmulTile:
    """Give `tile` a fourth pipeline stage, which fits because the result is not stored through shared memory."""
    return dataclasses.replace(tile, num_stages=4) if tile.use_descriptors else tile


def launch_hidden_gradient_matmul(
    grad_logits: Tensor,
    weight: Tensor,
    parts: Tensor,
    chunk: TokenChunk,
    class_count: int | Tensor,
    tile: MatmulTile,
    *,
    accumulate: bool,
    scales: Float8Scales = NO_FLOAT8_SCALES,
) -> None:
    """Write the partial sums of `grad_logits @ weight` to `parts`, or add them if `accumulate`.

    `parts` is (split_count, chunk.size, padded D), float32. `class_count` may be a device scalar. With `scales`,
    `accumulate` must be True, and `weight` is passed transposed.
    """
    split_count, row_count, column_count = parts.shape
    operands = make_operands(grad_logits, weight, "a b" if scales.row_scale is None else "a b.T", tile)
    out = make_pointer_operand(parts.view(-1, column_count))
    arguments = *operands, out, chunk, class_count, split_count, scales, accumulate
    tile_count = split_count * count_tiles(row_count, column_count, tile)
    tile = _make_hidden_gradient_tile(tile)
    launch_matmul(chunked_linear_hidden_gradient_kernel, tile_count, tile, grad_logits, *arguments)


@triton.jit
def _add_and_scale_tile(
    matrix: PointerOperand, row_start: tl.tensor, column_start: tl.tensor, addend: tl.tensor, factor: tl.tensor
) -> None:
    """Replace a tile of `matrix` by `(tile + addend) * factor`, in halves, since two float32 tiles would spill."""
    block_m: tl.constexpr = addend.shape[0]
    half_n: tl.constexpr = addend.shape[1] // 2
    halves = split_tile_columns(addend)
    for index in tl.static_range(2):
        start = column_start + index * half_n
        total = halves[index] + load_tile(matrix, row_start, start, block_m, half_n).to(tl.float32)
        store_tile(matrix, row_start, start, total * factor)


@triton.jit
def chunked_linear_weight_gradient_kernel(
    grad_logits: "Operand",
    hidden: "Operand",
    grad_weight: "Operand",
    chunk: TokenChunk,
    class_count: tl.tensor,
    hidden_size: int,
    scales: Float8Scales,
    factor_ptr: tl.tensor,
    mode: tl.constexpr,
    flatten_loop: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store or add `factor * grad_logits.T @ hidden` to `grad_weight`, depending on `mode`.

    Chunks run in descending order of position. "write" applies to the chunk with the last non-ignored token, or to the
    chunk at position 0 if there is none. "add" applies to the chunks that run after it. "rescale" is an "add" that
    also multiplies the previous sum by the factor, and is skipped if that is 1. Only the device knows which mode
    applies, so the host launches each candidate, and the others return immediately. "add_always" adds to a sum that
    the host knows to be initialized.

    Grid: persistent; programs stride over the tiles of `grad_weight`.
    """
    row_count, shape = count_valid_rows(chunk), (load_size(class_count), hidden_size)
    factor = 1.0 if factor_ptr is None else tl.load(factor_ptr)
    # Chunks at higher positions have run, so `grad_weight` is written if any of them has a non-ignored token.
    is_written = tl.load(chunk.valid_token_count) > chunk.start + chunk.size
    if mode == "write":
        should_run = ~is_written & ((row_count > 0) | (chunk.start == 0))
    elif mode == "add_always":
        should_run = row_count > 0
    elif mode == "add":
        should_run = is_written
    else:
        should_run = is_written & (factor != 1)
    tile_count = tl.where(should_run, count_tiles_on_device(shape[0], shape[1], tile), 0)
    layout: tl.constexpr = "a.T b" if scales.row_scale is None else "a b.T"
    for index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=flatten_loop):
        row_start, column_start = get_tile_origin(index, shape[0], shape[1], tile)
        step_count = tl.cdiv(row_count, tile.block_k)
        product = matmul(grad_logits, hidden, row_start, column_start, 0, step_count, layout, tile)
        if scales.row_scale is not None:
            product = _dequantize_tile(product, scales, row_start, column_start, shape)
        if mode == "rescale":
            _add_and_scale_tile(grad_weight, row_start, column_start, product, factor)
        else:
            store_tile(grad_weight, row_start, column_start, product * factor, mode != "write")


@functools.cache
def _make_weight_gradient_tile(tile: MatmulTile, has_few_tiles: bool) -> MatmulTile:
    """Adapt `tile` to the weight's gradient. `has_few_tiles` is True if that has too few tiles to occupy the GPU.

    The tiles are then made smaller. A step of a small tile takes less time, so more loads must be in flight.
    """
    if has_few_tiles and min(tile.block_m, tile.block_n) >= 64:
        tile = dataclasses.replace(tile, block_m=64, block_n=64, num_warps=4, num_stages=2 * tile.num_stages - 1)
    return dataclasses.replace(tile, group_m=8)


def launch_weight_gradient_matmul(
    grad_logits: Tensor,
    hidden: Tensor,
    grad_weight: Tensor,
    chunk: TokenChunk,
    class_count: int | Tensor,
    tile: MatmulTile,
    *,
    factor: Tensor | None = None,
    rescale: bool = False,
    is_initialized: bool = False,
    scales: Float8Scales = NO_FLOAT8_SCALES,
) -> None:
    """Add `factor * grad_logits.T @ hidden` to the first `class_count` rows of `grad_weight`.

    Call this for the chunks in descending order of position, as `split_into_chunks` returns them. Unless
    `is_initialized`, `grad_weight` may start uninitialized: the chunk with the last non-ignored token overwrites it.
    With `rescale`, the scalar `factor` also multiplies the sum of the chunks that have already run. With `scales`,
    `grad_logits` and `hidden` are passed transposed. `class_count` may be a device scalar.
    """
    if is_initialized:
        modes = ["add_always"]
    elif chunk.start + chunk.size >= chunk.token_count:
        modes = ["write"]
    else:
        modes = ["write", "add", "rescale"] if rescale else ["write", "add"]
    row_count, hidden_size = grad_weight.shape
    tile = _make_weight_gradient_tile(tile, 4 * count_tiles(row_count, hidden_size, tile) <= tile.max_programs)
    tile_count = count_tiles(row_count, hidden_size, tile)
    operands = make_operands(grad_logits, hidden, "a.T b" if scales.row_scale is None else "a b.T", tile)
    # Flattening overlaps a tile's store with the next tile's loads, for which a float32 tile leaves no shared memory.
    flatten_loop = grad_weight.element_size() == 2
    for mode in modes:
        out: Operand
        if mode == "rescale":  # no shared memory is left to load the previous sum through a descriptor
            out = make_pointer_operand(grad_weight)
        else:
            out = make_operand(grad_weight, tile.block_m, tile.block_n, tile)
        mode_chunk, mode_factor = chunk, factor
        if rescale and mode == "add":
            # Run only if `factor` is 1. The launch then needs no factor, and reuses the previous chunks' kernel.
            mode_chunk, mode_factor = chunk._replace(valid_token_count=chunk.valid_token_count * (factor == 1)), None
        arguments = *operands, out, mode_chunk, class_count, hidden_size, scales, mode_factor, mode, flatten_loop
        launch_matmul(chunked_linear_weight_gradient_kernel, tile_count, tile, grad_logits, *arguments)


@triton.jit
def chunked_linear_bias_gradient_kernel(
    grad_logits: PointerOperand,
    chunk: TokenChunk,
    factor_ptr: tl.tensor,
    factor_stride: int,
    grad_bias_ptr: tl.tensor,
    class_count: int,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Add the column sums of `factor * grad_logits`, over the non-ignored rows of `chunk`, to `grad_bias_ptr`.

    Grid: one program for each `block_n` classes.
    """
    column_start, row_count = tl.program_id(0) * block_n, count_valid_rows(chunk)
    total = tl.full([block_m, block_n], 0, tl.float32)
    for row_start in range(0, row_count, block_m):
        row = row_start + tl.arange(0, block_m)[:, None]
        block = tl.where(
            row < row_count, load_tile(grad_logits, row_start, column_start, block_m, block_n).to(tl.float32), 0.0
        )
        if factor_ptr is not None:
            block *= tl.load(factor_ptr + row * factor_stride, row < row_count, 0.0)
        total += block
    column = column_start + tl.arange(0, block_n)
    # Each element has one writer, so the result is deterministic.
    tl.atomic_add(grad_bias_ptr + column, tl.sum(total, 0), column < class_count, sem="relaxed")


def add_bias_gradient(grad_logits: Tensor, grad_bias: Tensor, chunk: TokenChunk, factor: Tensor | None) -> None:
    """Add the column sums of `factor * grad_logits` to float32 `grad_bias`. `factor` is (chunk.size,) or a scalar."""
    hardware, class_count = get_hardware(grad_logits), len(grad_bias)
    # A program loops over all rows, so with few classes only narrow blocks give every SM a program.
    has_few_classes = class_count < 64 * hardware.num_sms
    shape = (256, 256) if hardware.backend == "interpreter" else (512, 16) if has_few_classes else (64, 64)
    block_m, block_n = (choose_block_size(size, hardware.max_block_size) for size in shape)
    factor_stride = 0 if factor is None else factor.dim()
    arguments = (
        make_pointer_operand(grad_logits),
        chunk,
        factor,
        factor_stride,
        grad_bias,
        class_count,
        block_m,
        block_n,
    )
    launch(chunked_linear_bias_gradient_kernel, (cdiv(class_count, block_n),), grad_logits, *arguments)
