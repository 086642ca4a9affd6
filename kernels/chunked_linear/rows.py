"""Loads rows of a matrix, rounded as the matmuls round their operands."""

from fusedloss.kernels.common.matmul import PointerOperand
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def load_rows(matrix: PointerOperand, row: tl.tensor, column: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Load `matrix[row, column]`, rounded to `dtype` and then cast to float32. Out-of-bounds elements are zero."""
    ptr = matrix.data + row.to(tl.int64) * matrix.row_stride + column.to(tl.int64) * matrix.column_stride
    mask = (row >= 0) & (row < matrix.rows) & (column < matrix.columns)
    return tl.load(ptr, mask, 0.0).to(dtype).to(tl.float32)
