"""The tensor-core main loop and its tile schedule. The losses that use it differ only in their epilogues.

The kernels are persistent: each program iterates over `range(program_id, count_tiles_on_device(...), num_programs)`,
locates each output tile with `get_tile_origin` and computes it with `matmul`. Sizes may be loaded from device memory
(`load_size`), so the host does not need to know them.

As usual, the output is M x N, and K is the reduced dimension.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from fusedloss.kernels.runtime.hardware import INTERPRETER, Hardware, cdiv, get_hardware
from fusedloss.kernels.runtime.language import JITFunction, TensorDescriptor, tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch
from fusedloss.kernels.runtime.warnings import EAGER_MODE_HINT, warn_if_slow_to_interpret, warn_once


@dataclasses.dataclass(frozen=True)
class MatmulTile:
    """A program computes `block_m` x `block_n` output elements at a time, in steps of `block_k` along K."""

    block_m: int
    block_n: int
    block_k: int  # divides `block_m`, so that one matmul's output tiles cover the blocks that the next one loads
    num_warps: int
    num_stages: int
    max_programs: int  # the programs in one wave
    use_descriptors: bool  # load and store through the tensor memory accelerator (TMA)
    precision: str | None  # `input_precision` of `tl.dot`, for float32 operands
    group_m: int = 16  # tiles are scheduled in groups of this many along M, so that neighbors share operands in L2
    is_int8: bool = False  # int8 operands with an int32 accumulator


@functools.lru_cache(256)
def _choose_matmul_tile(hardware: Hardware, dtype: torch.dtype, allow_tf32: bool) -> MatmulTile:
    programs_per_sm = 1
    if hardware.backend == "interpreter":
        block_m, block_n, block_k, num_warps, num_stages = 128, 256, 128, 1, 1
    elif hardware.backend == "hip":
        block_m, block_n, block_k, num_warps, num_stages = 128, 256 // dtype.itemsize, 128 // dtype.itemsize, 8, 2
    elif dtype == torch.float32 and (hardware.major == 12 or hardware.arch == 86):  # four warps would spill registers
        block_m, block_n, block_k, num_warps, num_stages = 128, 64, 32, 8, 3
    elif dtype == torch.float32:
        block_m, block_n, block_k, num_warps, num_stages = 128, 64, 32, 4, 3
        programs_per_sm = 2
    elif hardware.major == 9:
        block_m, block_n, block_k, num_warps, num_stages = 128, 256, 64, 8, 3
    elif hardware.has_descriptors and hardware.shared_bytes >= 227 << 10:
        block_m, block_n, block_k, num_warps, num_stages = 128, 128, 64, 8, 3
    else:
        block_m, block_n, block_k, num_warps, num_stages = 128, 128, 32, 8, 3
        programs_per_sm = 2
    precision = None
    if dtype == torch.float32:  # tf32x3 sums three TF32 matmuls to reach float32 accuracy
        precision = "ieee" if hardware.backend == "hip" else "tf32" if allow_tf32 else "tf32x3"
    block_m, block_n, block_k = (min(size, hardware.max_block_size) for size in (block_m, block_n, block_k))
    max_programs = hardware.num_sms * programs_per_sm
    use_descriptors = hardware.has_descriptors and dtype != torch.float32
    return MatmulTile(block_m, block_n, block_k, num_warps, num_stages, max_programs, use_descriptors, precision)


def choose_matmul_tile(device_tensor: torch.Tensor, dtype: torch.dtype) -> MatmulTile:
    """Return the tile for operands of `dtype` on the device of `device_tensor`.

    float32 operands follow PyTorch's matmul precision setting.
    """
    allow_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    hardware = get_hardware(device_tensor)
    if 0 < hardware.major < 8:
        warn_once(
            f"Triton uses no tensor cores on this GPU (sm_{hardware.arch}), so the losses that multiply matrices save "
            f"memory but are slow. Eager PyTorch may be faster: {EAGER_MODE_HINT}"
        )
    return _choose_matmul_tile(hardware, dtype, allow_tf32)


@functools.cache
def make_8bit_tile(tile: MatmulTile, is_int8: bool) -> MatmulTile:
    """Adapt the 16-bit `tile` to int8 or float8 operands, which Hopper multiplies only in the form "a b.T"."""
    return dataclasses.replace(tile, block_k=min(2 * tile.block_k, tile.block_m), is_int8=is_int8)


def launch_matmul(
    kernel: JITFunction, max_tile_count: int, tile: MatmulTile, device_tensor: torch.Tensor, *args: Any
) -> None:
    """Launch the persistent `kernel(*args, tile)`. `max_tile_count` is an upper bound on its output tiles."""
    if get_hardware(device_tensor) is INTERPRETER:  # one program computes all tiles, so the grid does not show the cost
        warn_if_slow_to_interpret(max_tile_count)
    grid = (min(max_tile_count, tile.max_programs),)
    launch(kernel, grid, device_tensor, *args, tile, num_warps=tile.num_warps, num_stages=tile.num_stages)


def count_tiles(m: int, n: int, tile: MatmulTile) -> int:
    """Return the number of tiles in an `m` x `n` output."""
    return cdiv(m, tile.block_m) * cdiv(n, tile.block_n)


def choose_split_k(m: int, n: int, k: int, tile: MatmulTile) -> int:
    """Return the number of splits of `k`, so that an `m` x `n` output with few tiles still occupies all SMs.

    It minimizes the wave count times a program's cost, which is its main loop steps plus an epilogue.
    """
    tile_count, step_count = count_tiles(m, n, tile), cdiv(k, tile.block_k)
    max_splits = max(1, min(max(4, tile.max_programs // max(tile_count, 1)), step_count // 4))
    epilogue_steps = 16
    return min(
        range(1, max_splits + 1),
        key=lambda splits: cdiv(tile_count * splits, tile.max_programs) * (cdiv(step_count, splits) + epilogue_steps),
    )


class PointerOperand(NamedTuple):
    """A `rows` x `columns` matrix that is accessed through pointers, where a tensor descriptor cannot be used."""

    data: Pointer
    rows: int
    columns: int
    row_stride: int
    column_stride: int


type Operand = TensorDescriptor | PointerOperand  # quote it in jit signatures, because Triton evaluates annotations


def is_aligned(matrix: torch.Tensor) -> bool:
    """Return True if every row of `matrix` is contiguous and starts on a 16-byte boundary."""
    row_bytes = matrix.stride(0) * matrix.element_size()
    return matrix.stride(1) == 1 and row_bytes > 0 and row_bytes % 16 == 0 and matrix.data_ptr() % 16 == 0


def get_triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def make_pointer_operand(matrix: torch.Tensor) -> PointerOperand:
    return PointerOperand(matrix, *matrix.shape, *matrix.stride())


def round_up_to_16(size: int) -> int:
    """Round `size` up to a multiple of 16, the only divisibility for which Triton specializes an integer argument.

    With such a size or stride, Triton can prove that addresses and masks are aligned.
    """
    return cdiv(size, 16) * 16


def make_operand(matrix: torch.Tensor, block_rows: int, block_columns: int, tile: MatmulTile) -> Operand:
    """Wrap `matrix` for access in blocks of `block_rows` x `block_columns`. Out-of-bounds elements load as zeros."""
    # A descriptor stages its block in shared memory, where a float32 tile would not fit.
    if tile.use_descriptors and matrix.element_size() <= 2 and is_aligned(matrix):
        return TensorDescriptor(matrix, matrix.shape, matrix.stride(), [block_rows, block_columns])
    return make_pointer_operand(matrix)


def make_operands(a: torch.Tensor, b: torch.Tensor, form: str, tile: MatmulTile) -> tuple[Operand, Operand]:
    """Wrap `a` and `b` with the block shapes that `matmul` loads for this `form`."""
    a_block = (tile.block_k, tile.block_m) if form == "a.T b" else (tile.block_m, tile.block_k)
    b_block = (tile.block_n, tile.block_k) if form == "a b.T" else (tile.block_k, tile.block_n)
    return make_operand(a, *a_block, tile), make_operand(b, *b_block, tile)


@triton.jit
def _get_block_ptr_and_mask(
    matrix: PointerOperand,
    row_start: tl.tensor,
    column_start: tl.tensor,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> Any:
    row, column = row_start + tl.arange(0, block_rows)[:, None], column_start + tl.arange(0, block_columns)[None, :]
    offset = row.to(tl.int64) * matrix.row_stride + column.to(tl.int64) * matrix.column_stride
    return matrix.data + offset, (row < matrix.rows) & (column < matrix.columns)


@triton.jit
def load_tile(
    matrix: "Operand",
    row_start: tl.tensor,
    column_start: tl.tensor,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> tl.tensor:
    """Load the block of `matrix` at (`row_start`, `column_start`), with zeros out of bounds."""
    if isinstance(matrix, tl.tensor_descriptor):
        block = matrix.load([row_start, column_start])
    else:
        ptr, mask = _get_block_ptr_and_mask(matrix, row_start, column_start, block_rows, block_columns)
        block = tl.load(ptr, mask, 0.0)
    return block


@triton.jit
def store_tile(
    matrix: "Operand", row_start: tl.tensor, column_start: tl.tensor, block: tl.tensor, accumulate: tl.constexpr = False
) -> None:
    """Store `block` in `matrix` at (`row_start`, `column_start`), or with `accumulate`, add it.

    Each tile has one writer, so the atomic additions are deterministic.
    """
    if not isinstance(matrix, tl.tensor_descriptor):
        ptr, mask = _get_block_ptr_and_mask(matrix, row_start, column_start, block.shape[0], block.shape[1])
        if not accumulate:
            tl.store(ptr, block, mask)
        elif matrix.data.dtype.element_ty == tl.float32:  # unlike a load, an atomic does not stall the program
            tl.atomic_add(ptr, block, mask, sem="relaxed")
        else:
            tl.store(ptr, block + tl.load(ptr, mask, 0.0), mask)
    elif accumulate:
        matrix.atomic_add([row_start, column_start], block.to(matrix.dtype))
    else:
        matrix.store([row_start, column_start], block.to(matrix.dtype))


@triton.jit
def load_size(size: tl.tensor) -> tl.tensor:
    """Return the value of `size`, which is either an integer or a pointer to a device scalar."""
    if isinstance(size, tl.tensor) and size.dtype.is_ptr():
        size = tl.load(size)
    return size


@triton.jit
def count_tiles_on_device(m: tl.tensor, n: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return tl.cdiv(m, tile.block_m) * tl.cdiv(n, tile.block_n)


@triton.jit
def get_tile_origin(index: tl.tensor, m: tl.tensor, n: tl.tensor, tile: tl.constexpr) -> Any:
    """Return the first row and column of tile `index` in the grouped schedule of an `m` x `n` output."""
    tiles_per_group = tile.group_m * tl.cdiv(n, tile.block_n)
    group_start = index // tiles_per_group * tile.group_m
    group_height = tl.minimum(tl.cdiv(m, tile.block_m) - group_start, tile.group_m)
    row_start = (group_start + index % tiles_per_group % group_height) * tile.block_m
    return row_start, index % tiles_per_group // group_height * tile.block_n


@triton.jit
def split_column_indices(block_n: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's column indices, (1, `block_n`), as two addends: the multiple of 8 and the remainder.

    In the tensor cores' accumulator layout, the first is a compile-time constant and the second has two values in each
    thread. Comparing them separately therefore saves a register for each column.
    """
    column = tl.arange(0, block_n)[None, :]
    return column & -8, column & 7


@triton.jit
def split_tile_columns(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the left and the right half of `block`. In the accumulator layout, no value moves between threads."""
    return tl.split(tl.permute(tl.reshape(block, [block.shape[0], 2, block.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def matmul(
    a: "Operand",
    b: "Operand",
    row_start: tl.tensor,
    column_start: tl.tensor,
    k_start: tl.tensor,
    step_count: tl.tensor,
    form: tl.constexpr,
    tile: tl.constexpr,
    hi_lo_offsets: tl.tuple = None,
    center: "PointerOperand | None" = None,
) -> tl.tensor:
    """Compute the output tile at (`row_start`, `column_start`), in float32 or int32.

    `form` is "a b", "a b.T" or "a.T b". The sum runs over `step_count` blocks of K, from `k_start`.

    `hi_lo_offsets` is for operands whose rows are stored as [lo | hi], where hi is a value rounded to 16 bits and lo is
    the remainder (embeddings/gram.py). It holds the column offsets of the hi parts in `a` and in `b`, and the index of
    the first pass to run. The three passes over K are lo x hi, hi x lo and hi x hi.

    `center`, (1, K), is subtracted from each row of `b`, in the form "a b.T" only: see chunked_linear/centering.py.
    """
    accumulator = tl.full([tile.block_m, tile.block_n], 0, tl.int32 if tile.is_int8 else tl.float32)
    for step in range(
        0 if hi_lo_offsets is None else hi_lo_offsets[2] * step_count,
        step_count if hi_lo_offsets is None else 3 * step_count,
    ):
        k, a_offset, b_offset = k_start + step * tile.block_k, 0, 0
        if hi_lo_offsets is not None:
            a_offset = tl.where(step < step_count, 0, hi_lo_offsets[0])
            b_offset = tl.where((step < step_count) | (step >= 2 * step_count), hi_lo_offsets[1], 0)
            k -= (
                tl.where(step < step_count, 0, tl.where(step < 2 * step_count, step_count, 2 * step_count))
                * tile.block_k
            )
        if form == "a.T b":
            a_block = tl.trans(load_tile(a, k, a_offset + row_start, tile.block_k, tile.block_m))
        else:
            a_block = load_tile(a, row_start, a_offset + k, tile.block_m, tile.block_k)
        if form == "a b.T":
            b_block = load_tile(b, column_start, b_offset + k, tile.block_n, tile.block_k)
            b_block = tl.trans(b_block if center is None else b_block - load_tile(center, 0, k, 1, tile.block_k))
        else:
            b_block = load_tile(b, k, b_offset + column_start, tile.block_k, tile.block_n)
        accumulator = tl.dot(a_block, b_block, accumulator, input_precision=tile.precision, out_dtype=accumulator.dtype)
    return accumulator


@triton.jit
def segmented_matmul(
    a: "Operand",
    b: "Operand",
    row_start: tl.tensor,
    column_start: tl.tensor,
    k_start: tl.tensor,
    step_count: tl.tensor,
    form: tl.constexpr,
    tile: tl.constexpr,
    hi_lo_offsets: tl.tuple,
) -> tl.tensor:
    """Run `matmul` on segments of 512 elements of K, and add the results.

    Tensor cores truncate as they accumulate. Over a longer sum, that error is significant in float32.
    """
    accumulator = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for step in range(0, step_count, 512 // tile.block_k):
        segment_steps = tl.minimum(step_count - step, 512 // tile.block_k)
        segment_start = k_start + step * tile.block_k
        accumulator += matmul(a, b, row_start, column_start, segment_start, segment_steps, form, tile, hi_lo_offsets)
    return accumulator
