"""Addresses a tensor of any strides without a copy, by converting a flat row index to a memory offset."""

import functools
from typing import Any, NamedTuple

import torch

from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer


class StridedView(NamedTuple):
    """A tensor viewed as a matrix. At most one dimension forms the columns; the others are flattened into the rows."""

    data: Pointer
    sizes: tuple[int, ...]  # of the flattened dimensions, innermost first, without the outermost
    strides: tuple[int, ...]  # of all flattened dimensions, innermost first
    step: int  # the stride between the columns of a row; 0 if there is no column dimension
    tuple_fix: int = TRITON_36_TUPLE_FIX


@functools.lru_cache(1024)
def _coalesce_dims(shape: tuple[int, ...], strides: tuple[int, ...], column_dim: int | None) -> tuple[Any, ...]:
    """Return a `StridedView`'s `sizes`, `strides` and `step`. Dimensions that one stride can describe are merged."""
    merged: list[tuple[int, int]] = []  # (size, stride)
    for dim in reversed(range(len(shape))):
        if dim == column_dim or shape[dim] == 1:
            continue
        if merged and strides[dim] == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * shape[dim], merged[-1][1])
        else:
            merged.append((shape[dim], strides[dim]))
    sizes, row_strides = zip(*merged or [(1, 0)], strict=True)
    return sizes[:-1], row_strides, 0 if column_dim is None else strides[column_dim]


def make_strided_view(tensor: torch.Tensor, column_dim: int | None = None) -> StridedView:
    """View `tensor` with dimension `column_dim` as the columns. If that is None, each element is a row."""
    return StridedView(tensor, *_coalesce_dims(tensor.shape, tensor.stride(), column_dim))


def make_optional_strided_view(tensor: torch.Tensor | None, column_dim: int | None = None) -> StridedView | None:
    return None if tensor is None else make_strided_view(tensor, column_dim)


def get_storage_span(tensor: torch.Tensor) -> int | None:
    """Return the number of storage elements from the first element of `tensor` to its last, including gaps.

    Return None if `tensor` may have internal overlap.
    """
    max_offset = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= max_offset:
            return None
        max_offset += stride * (size - 1)
    return max_offset + 1


@triton.jit
def get_row_offset(view: StridedView, row: tl.tensor) -> tl.tensor:
    """Return the int64 offset of `row` from `view.data`, in elements."""
    offset = tl.full([], 0, tl.int64)
    for dim in tl.static_range(len(view.sizes)):
        offset += (row % view.sizes[dim]).to(tl.int64) * view.strides[dim]
        row //= view.sizes[dim]
    return offset + row.to(tl.int64) * view.strides[len(view.sizes)]


@triton.jit
def load_strided(view: StridedView, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load element `row` of a `view` without a column dimension, or 0 where `mask` is false. `mask` may be None."""
    return tl.load(view.data + get_row_offset(view, row), mask, None if mask is None else 0)
