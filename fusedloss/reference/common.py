"""Shared by the reference implementations: precision, reductions, row blocks, label masks and distances."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from fusedloss.flags import check_flag
from fusedloss.kernels.runtime import compat

_BLOCK_ELEMENTS = 1 << 22  # the approximate number of elements in a block of `map_row_blocks`


def upcast(*inputs: Any) -> list[Any]:
    """Cast `inputs` to the compute dtype: float64 if one of them is float64, otherwise float32. None stays None."""
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs if x is not None], torch.float32)
    return [None if x is None else x.to(dtype) for x in inputs]


def round_for_autocast(*inputs: Any) -> list[Any]:
    """Round `inputs` as autocast rounds a matmul's operands, if it is enabled, and then `upcast` them."""
    dtype = compat.get_autocast_dtype(inputs[0])
    return upcast(*(x if dtype is None or x is None or x.dtype == torch.float64 else x.to(dtype) for x in inputs))


def disable_autocast(device_tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context that disables autocast for the device of `device_tensor`."""
    if compat.get_autocast_dtype(device_tensor):
        return torch.autocast(device_tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def compute_dot_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T` in the operands' dtype, even under autocast."""
    with disable_autocast(left):
        return left @ right.T


def check_no_group(group: ProcessGroup | None) -> None:
    if group is not None:
        raise ValueError("group is given or the head is sharded, which needs the kernels, but this call runs eagerly")


def check_class_indices(name: str, indices: Tensor, is_used: Tensor | None, class_count: int) -> None:
    """Raise `IndexError` unless `indices` are in `[0, class_count)` wherever `is_used`, which may be None for all.

    On a GPU or while tracing, this is a device-side assertion. Under `vmap` in eager mode, nothing is checked.
    """
    if not torch.compiler.is_compiling() and compat.is_under_vmap():  # which can neither branch nor assert on a value
        return
    is_invalid = (indices < 0) | (indices >= class_count)
    is_valid = ~(is_invalid if is_used is None else is_invalid & is_used).any()
    message = f"{name} is out of range: it must hold class indices, from 0 to the number of classes minus 1"
    if indices.is_cuda or compat.is_traced(indices):
        compat.assert_on_device(is_valid, message)
    elif not is_valid:
        raise IndexError(message)


def mask_nonpositive(values: Tensor) -> Tensor:
    """Return `values` with NaN where they are not positive."""
    return F.threshold(values, 0, math.nan)


def mask_invalid_temperature(temperature: Any) -> Any:
    """Return a tensor `temperature` as a scalar that is NaN unless it is positive. A number is returned unchanged."""
    return mask_nonpositive(temperature.reshape(())) if isinstance(temperature, Tensor) else temperature


def apply_reduction(terms: Tensor, reduction: str, denominator: Tensor | None = None) -> Tensor:
    """Reduce `terms`. A mean divides by `denominator`, by default the number of terms, and is 0 if that is 0."""
    if reduction == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if denominator is None:
        return terms.sum() / torch.sym_max(1, terms.numel())  # type: ignore[return-value]
    return (terms.sum() / denominator.where(denominator != 0, 1).to(terms.dtype)).where(denominator != 0, 0)


def needs_static_shapes() -> bool:
    """Return whether shapes must not depend on tensor values: while compiling or exporting, and under `vmap`."""
    return torch.compiler.is_compiling() or compat.is_under_vmap()


def map_row_blocks(
    compute_block: Callable[[slice], tuple[Tensor, ...]], row_count: int, elements_per_row: int
) -> tuple[Tensor, ...]:
    """Call `compute_block` on consecutive slices of `row_count` rows, and concatenate each of its results.

    `elements_per_row` is the number of intermediate elements that one row needs. Backward recomputes each block, so
    only one is live at a time, except under `torch.func`, which does not support checkpointing, and in forward-mode
    autograd. `torch.compile` gets all rows in one block, and plans memory itself.
    """
    if torch.compiler.is_compiling() or row_count <= (
        block_size := max(1, _BLOCK_ELEMENTS // max(1, elements_per_row))
    ):
        return compute_block(slice(0, None))
    if not compat.describe_active_transform():
        compute_block = functools.partial(checkpoint, compute_block, use_reentrant=False, preserve_rng_state=False)
    blocks = [compute_block(slice(start, start + block_size)) for start in range(0, row_count, block_size)]
    return tuple(map(torch.cat, zip(*blocks, strict=True)))


def compare_labels(labels: Tensor, ref_labels: Tensor) -> Tensor:
    """Return the matrix `labels[i] == ref_labels[j]`. Either argument may be a column, and have any dtype."""
    labels, ref_labels = labels.flatten()[:, None], ref_labels.flatten()
    is_equal = labels.long() == ref_labels.long()  # a cast to a floating dtype would merge large integers
    return (
        is_equal & (labels == ref_labels) if labels.is_floating_point() or ref_labels.is_floating_point() else is_equal
    )


def make_pair_masks(
    labels: Tensor, anchors: slice, ref_labels: Tensor, ref_offset: int | None
) -> tuple[Tensor, Tensor]:
    """Return the `(anchors, candidates)` masks of the positives and the negatives of the slice `anchors` of `labels`.

    If `ref_offset` is given, anchor `i` is candidate `(i + ref_offset) % len(ref_labels)`, which is in neither mask.
    """
    is_equal = compare_labels(labels[anchors], ref_labels)
    if ref_offset is None:
        return is_equal, ~is_equal
    rows, columns = (torch.arange(size, device=is_equal.device) for size in is_equal.shape)
    self_columns = (rows + anchors.start + ref_offset) % torch.sym_max(1, is_equal.shape[1])
    is_other = self_columns[:, None] != columns
    return is_equal & is_other, ~is_equal & is_other


def propagate_nans(values: Tensor) -> Tensor:
    """Return NaN for each row of `values` with an inf or NaN, else 0. Added to a loss, it exposes masked NaNs."""
    return (0 * values.detach()).sum(1)


def safe_sqrt(squares: Tensor) -> Tensor:
    """Return the square root of `squares`, with all derivatives at 0 defined as 0."""
    return squares.where(squares != 0, 1).sqrt().where(squares != 0, 0)


def unit_rows(rows: Tensor) -> Tensor:
    """Scale `rows` to length 1. A zero row stays zero and gets no gradient.

    A row whose squared norm overflows or underflows becomes NaN, as in the kernels.
    """
    is_zero = (rows == 0).all(-1, keepdim=True)
    norms = rows.masked_fill(is_zero, 1).norm(dim=-1, keepdim=True)
    min_norm = math.sqrt(torch.finfo(torch.promote_types(rows.dtype, torch.float32)).tiny)
    return (rows / norms.where((norms >= min_norm) & (norms < math.inf), math.nan)).masked_fill(is_zero, 0)


def row_distances(left: Tensor, right: Tensor, distance: str = "euclidean", normalize: bool = False) -> Tensor:
    """Return the distance between matching rows of `left` and `right`.

    It is computed from differences, without an epsilon. A zero distance has a zero gradient.
    """
    if check_flag("normalize", normalize) or distance == "cosine":
        left, right = unit_rows(left), unit_rows(right)
    squares = (left - right).square().sum(-1)
    if distance == "cosine":
        # For unit rows, 1 - cosine is half the squared distance. A zero row has distance 1 to every row, as if
        # orthogonal, and `0 * squares` keeps the other row's NaN.
        return (squares / 2).where(left.any(-1) & right.any(-1), 1 + 0 * squares)
    return squares if distance == "squared" else safe_sqrt(squares)
