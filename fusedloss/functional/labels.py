"""Converts labels of any dtype to the kernels' class ids: int64 values that are equal where the labels are."""

import torch
from torch import Tensor

from fusedloss.functional.checks import check_shape, check_tensor

_NAN_BITS = 0x7FF8 << 48  # a float64 NaN, whose low 51 bits are free
_XOR_MASK = 0x5DEECE66D1234567  # arbitrary: keeps a float's bits from colliding with common integer labels


def check_labels(name: str, labels: Tensor, rows: Tensor) -> Tensor:
    """Check that `labels`, a vector or a column, has one label for each of `rows`, and return it as a vector."""
    check_tensor(name, labels, rows)
    if labels.is_complex():
        raise TypeError(f"{name} is {labels.dtype}, but must be integer, boolean or floating")
    if labels.shape == (rows.shape[0], 1):
        labels = labels[:, 0]
    check_shape(name, labels, rows.shape[:1], "one label for each row")
    return labels


def make_class_ids(labels: Tensor, source_id: int) -> Tensor:
    """Return the contiguous int64 class ids of `labels`.

    `source_id` must be unique among the label tensors of a call, across all ranks, so that their NaNs get distinct ids.
    """
    if labels.is_floating_point():
        return _make_float_class_ids(labels.detach().double(), source_id)
    return labels.long().contiguous()


def _make_float_class_ids(labels: Tensor, source_id: int) -> Tensor:
    """Return the class ids of float64 `labels`.

    An integral value is its own id, so that it matches integer labels in a memory bank or on another rank. Any other
    value's id is derived from its bits. NaN equals nothing, so each NaN gets a unique id.
    """
    nan_bits = torch.arange(labels.shape[0], device=labels.device) + (_NAN_BITS + (source_id << 32))
    bits = torch.where(labels.isnan(), nan_bits, labels.view(torch.int64))
    truncated = labels.long()
    return torch.where(truncated == labels, truncated, bits ^ _XOR_MASK)
