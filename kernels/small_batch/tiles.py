"""Tile sizes, launch options and operand rounding of the small-batch matmuls."""

import dataclasses
import functools

import torch
from torch import Tensor

from fusedloss.kernels.common.matmul import choose_matmul_tile
from fusedloss.kernels.common.rows import RowsTile
from fusedloss.kernels.runtime.hardware import Hardware, get_hardware
from fusedloss.kernels.runtime.language import tl, triton


@dataclasses.dataclass(frozen=True)
class ProductTile(RowsTile):
    """A `block_m` x `block_n` tile of a matmul, accumulated in steps of `block_k` along the inner dimension."""

    block_k: int
    precision: str | None  # the `input_precision` of `tl.dot`


@functools.cache
def _make_product_tile(hardware: Hardware, block_sizes: tuple[int, int, int], precision: str | None) -> ProductTile:
    if hardware.backend == "interpreter":  # its cost is per operation, not per element
        block_sizes = 64, 64, 64
    block_m, block_n, block_k = (min(size, hardware.max_block_size) for size in block_sizes)
    return ProductTile(block_m, block_n, block_k, precision)


def choose_product_tile(
    device_tensor: Tensor, dtype: torch.dtype, block_m: int, block_n: int, block_k: int
) -> ProductTile:
    """Return the tile for rows that are rounded to `dtype`, with block sizes limited to the hardware's maximum.

    Operands are always float32, so float16 rows need no rescaling. TF32 represents 16-bit rows exactly.
    """
    precision = choose_matmul_tile(device_tensor, torch.float32).precision
    if precision == "tf32x3" and dtype != torch.float32:
        precision = "tf32"
    return _make_product_tile(get_hardware(device_tensor), (block_m, block_n, block_k), precision)


def get_full_sm_launch_options(device_tensor: Tensor) -> dict[str, int]:
    """Return launch options that let one program use all registers of an SM.

    These grids usually have an SM for each program. By default, ptxas would spill registers to fit a second on it.
    """
    return {"num_warps": 8} | ({"maxnreg": 255} if get_hardware(device_tensor).backend == "cuda" else {})


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round `x` to 11 significand bits, as in float16, with ties to even. Tensor cores would truncate instead."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
