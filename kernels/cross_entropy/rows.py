"""Addresses rows of logits, for every kernel that iterates over their classes.

A tile has shape (block_m, lane_count, vector_size): each lane loads `vector_size` adjacent classes. A per-row value has
shape (block_m, 1, 1), or is a scalar if `block_m` is 1.

Rows do not always start on a 16-byte boundary, as with 50,257 classes. If `tile.peel`, each is split: the body is the
aligned middle, which is loaded in full vectors, and the edges are the few classes before and after it, which are loaded
as scalars. Without this peeling, the body is the entire row.

A long row may be split among several programs. A span is the range of classes that one of them processes.
"""

from typing import NamedTuple

from fusedloss.kernels.common.softmax import SoftmaxParams, load_targets
from fusedloss.kernels.common.strided import StridedView, get_row_offset
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX


class CrossEntropyProblem(NamedTuple):
    """The logits and their targets, as a kernel argument.

    One of `indices` and `probabilities` is None. Both are None in distillation/linear_heads.py, whose kernel loads the
    targets from its chunk.
    """

    params: SoftmaxParams
    logits: StridedView  # (row_count, column_count), floating point
    indices: StridedView | None  # (row_count,), integer
    probabilities: StridedView | None  # (row_count, column_count), floating point
    row_count: int
    column_count: int  # the number of local classes: all classes, or those of this rank's shard
    span_size: int  # the number of classes in a span
    same_strides: tl.constexpr  # `probabilities` has the strides of `logits`, so its rows' bodies are aligned too
    tuple_fix: int = TRITON_36_TUPLE_FIX


class RowBlock(NamedTuple):
    """The `block_m` rows that a program processes. Each field except `span_index` has one value for each row."""

    index: tl.tensor
    mask: tl.tensor  # index < row_count
    is_valid: tl.tensor  # `mask` is true, and the row's target is not ignored
    target: tl.tensor  # the class index; -1 for an ignored row and for probability targets
    body_start: tl.tensor
    body_length: tl.tensor
    span_index: tl.tensor  # a scalar: the span that this program processes


class ColumnBlock(NamedTuple):
    """The classes of a `RowBlock` that one loop iteration processes."""

    column: tl.tensor
    mask: tl.tensor  # the element is in bounds
    is_target: tl.tensor


@triton.jit
def locate_rows(
    problem: CrossEntropyProblem, block_index: tl.tensor, tile: tl.constexpr, span_index: tl.tensor = None
) -> RowBlock:
    """Return row block `block_index`, with its targets loaded. `span_index` defaults to `tl.program_id(1)`."""
    if span_index is None:
        span_index = tl.program_id(1)
    index = block_index
    if tile.block_m > 1:
        index = block_index * tile.block_m + tl.arange(0, tile.block_m)[:, None, None]
    mask = index < problem.row_count
    target, is_valid = tl.full(index.shape, -1, tl.int32), mask
    if problem.indices is not None:
        target = load_targets(problem.params, problem.indices, index, mask)
        is_valid = target >= 0
    body_start, body_length = tl.full(index.shape, 0, tl.int32), problem.column_count
    if tile.peel:
        body_start = (-get_row_offset(problem.logits, index) & (tile.vector_size - 1)).to(tl.int32)
        body_length = (body_length - body_start) // tile.vector_size * tile.vector_size
    return RowBlock(index, mask, is_valid, target, body_start, body_length, span_index)


@triton.jit
def get_body_columns(rows: RowBlock, start: tl.tensor, tile: tl.constexpr) -> ColumnBlock:
    """Return the `tile.block_n` columns at offset `start` in the body of `rows`."""
    lane_start = start + tl.arange(0, tile.lane_count)[None, :, None] * tile.vector_size
    vector_offset = tl.arange(0, tile.vector_size)[None, None, :]
    offset = lane_start + vector_offset
    # A peeled body ends with a full vector. A per-lane mask proves that to the compiler, so the loads stay vectorized.
    mask = tl.broadcast_to(lane_start, offset.shape) < rows.body_length if tile.peel else offset < rows.body_length
    return ColumnBlock(
        rows.body_start + offset, rows.mask & mask, rows.target - rows.body_start - lane_start == vector_offset
    )


@triton.jit
def get_edge_columns(
    problem: CrossEntropyProblem, rows: RowBlock, step: tl.constexpr, tile: tl.constexpr
) -> ColumnBlock:
    """Return block `step` of the columns before and after the body of `rows`, one for each lane.

    The edges belong to span 0, and are masked in the other spans.
    """
    edge_index = step * tile.lane_count + tl.arange(0, tile.lane_count)[None, :, None]
    column = tl.where(edge_index < rows.body_start, edge_index, edge_index + rows.body_length)
    mask = rows.mask & (column < problem.column_count) & (rows.span_index == 0)
    return ColumnBlock(column, mask, column == rows.target)


@triton.jit
def get_element_ptr(view: StridedView, rows: RowBlock, column: tl.tensor, alignment: tl.constexpr = 1) -> tl.tensor:
    """Return the pointers to `view[rows.index, column]`.

    An `alignment` above 1 tells the compiler that every vector starts at a multiple of that many elements.
    """
    offset = get_row_offset(view, rows.index) + column.to(tl.int64) * view.step
    if alignment > 1:
        offset = tl.multiple_of(offset, [1, 1, alignment])
    return view.data + offset


@triton.jit
def get_load_mask(rows: RowBlock, columns: ColumnBlock) -> tl.tensor:
    """Return the mask for loading the logits of `rows` x `columns`.

    It excludes an ignored row only if `block_m` is 1. In a larger block, that would split the vectorized loads.
    """
    return columns.mask & rows.is_valid if len(rows.is_valid.shape) == 0 else columns.mask


@triton.jit
def sum_over_rows(row_values: tl.tensor) -> tl.tensor:
    """Return the sum of `row_values`, which is already a scalar if `block_m` is 1."""
    return row_values if len(row_values.shape) == 0 else tl.sum(row_values)
