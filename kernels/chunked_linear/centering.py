"""Keeps float32 logits accurate when the weight's rows share a large offset.

Tensor cores truncate as they accumulate, so such an offset would cost precision that eager PyTorch retains. The matmul
therefore multiplies by the rows minus a center, and each token's dot product with the center is added afterwards.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.common.matmul import PointerOperand, make_pointer_operand
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer, launch


class Centering(NamedTuple):
    center: PointerOperand | None = None  # (1, D), float32, from `compute_center`
    center_dots: Pointer = None  # (chunk_size,), float32: each token's dot product with `center`
    tuple_fix: int = TRITON_36_TUPLE_FIX


NO_CENTERING = Centering()


@triton.jit
def chunked_linear_center_kernel(weight: PointerOperand, center_ptr: tl.tensor, block_size: tl.constexpr) -> None:
    """Store the center of `weight`, as `compute_center` defines it, to `center_ptr`.

    Grid: one program for each `block_size` columns.
    """
    column = tl.program_id(0) * block_size + tl.arange(0, block_size)[None, :]
    sample_row = tl.arange(0, 16)[:, None].to(tl.int64) * tl.maximum(weight.rows // 8, 1)
    first_row = load_rows(weight, tl.full([1, 1], 0, tl.int32), column, tl.float32)
    deviation = tl.where(
        sample_row < weight.rows, tl.abs(load_rows(weight, sample_row, column, tl.float32) - first_row), 0.0
    )
    center = tl.where(tl.max(deviation, 0, keep_dims=True) <= tl.abs(first_row) / 2, first_row, 0.0)
    tl.store(center_ptr + column, center, column < weight.columns)


def compute_center(weight: Tensor) -> Tensor:
    """Return the center of `weight`, (1, D), float32.

    It equals `weight[0]` in the columns where a sample of the other rows is within 50% of it, and is zero elsewhere.
    """
    hidden_size = weight.shape[1]
    center = allocate_float32(weight, 1, hidden_size)
    block_size = choose_block_size(256, get_hardware(weight).max_block_size)
    grid = (cdiv(hidden_size, block_size),)
    launch(chunked_linear_center_kernel, grid, weight, make_pointer_operand(weight), center, block_size)
    return center
