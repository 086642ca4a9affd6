"""The tile and grid of row-wise kernels, which do a small amount of work on each row of a matrix."""

import dataclasses
import functools
from typing import Any

import torch

from fusedloss.kernels.runtime.hardware import Hardware, cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import JITFunction, tl, triton
from fusedloss.kernels.runtime.launch import launch


@dataclasses.dataclass(frozen=True)
class RowsTile:
    """A program processes `block_m` rows, `block_n` columns at a time."""

    block_m: int
    block_n: int


@functools.lru_cache(1024)
def _choose_rows_tile(hardware: Hardware, column_count: int, element_count: int, max_rows: int) -> RowsTile:
    if hardware.backend == "interpreter":  # its cost is per operation, not per element
        element_count = 64 * choose_block_size(column_count, 4096)
    block_n = choose_block_size(column_count, min(element_count, hardware.max_block_size))
    return RowsTile(choose_block_size(element_count // block_n, min(max_rows, hardware.max_block_size)), block_n)


def choose_rows_tile(
    device_tensor: torch.Tensor, column_count: int, element_count: int = 1024, max_rows: int = 64
) -> RowsTile:
    """Return a tile of about `element_count` elements and at most `max_rows` rows, for rows of `column_count`."""
    return _choose_rows_tile(get_hardware(device_tensor), column_count, element_count, max_rows)


def launch_rows(
    kernel: JITFunction, row_count: int, tile: RowsTile, device_tensor: torch.Tensor, *args: Any, **options: Any
) -> None:
    """Launch `kernel(*args, tile)` on `row_count` rows, with one program for each `tile.block_m` of them."""
    launch(kernel, (cdiv(row_count, tile.block_m),), device_tensor, *args, tile, **options)


@triton.jit
def get_block_rows(block_index: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Return the row indices of block `block_index`, shaped (block_m, 1)."""
    return block_index * tile.block_m + tl.arange(0, tile.block_m)[:, None]


@triton.jit
def get_program_rows(tile: tl.constexpr) -> tl.tensor:
    """Return the row indices of this program's block, shaped (block_m, 1)."""
    return get_block_rows(tl.program_id(0), tile)
