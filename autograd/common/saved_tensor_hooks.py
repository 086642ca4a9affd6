"""Restores two guarantees that saved-tensor hooks remove from `ctx.saved_tensors`.

A hook may return a copy with other strides, as `save_on_cpu(pin_memory=True)` does, while kernels assume the layout in
which forward allocated their buffers. And autograd skips its version check for every tensor that a hook has packed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fusedloss.autograd.common.flatten import OptionalTensor
from fusedloss.kernels.runtime import compat
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing

_ALIGNMENT_BYTES = 16  # on which Triton specializes kernels


class Snapshot(NamedTuple):
    """The metadata of a tensor when it was saved. It keeps none of the tensor's memory alive."""

    strides: tuple[int, ...]
    address: int
    version: int
    version_counter: Tensor  # an empty tensor that shares the saved tensor's counter
    is_recomputed: bool  # by activation checkpointing


@hide_from_selective_checkpointing
def take_snapshots(tensors: Sequence[OptionalTensor]) -> list[Snapshot | None]:
    """Return a snapshot of each of `tensors`. Call it in forward, under the hooks.

    The snapshot is None for a tensor that is None or empty, or has no storage or version counter.
    """
    is_recomputed = compat.has_checkpoint_hooks()

    def take_snapshot(tensor: OptionalTensor) -> Snapshot | None:
        if tensor is None or tensor.numel() == 0 or compat.has_no_storage(tensor) or tensor.is_inference():
            return None
        version_counter = tensor.detach()
        version_counter.data = tensor.new_empty(0)
        return Snapshot(tensor.stride(), tensor.data_ptr(), compat.get_version(tensor), version_counter, is_recomputed)

    return [take_snapshot(tensor) for tensor in tensors]


@hide_from_selective_checkpointing
def restore_tensors(tensors: Sequence[OptionalTensor], snapshots: Sequence[Snapshot | None]) -> list[OptionalTensor]:
    """Return the unpacked `tensors` in their saved layouts. Raise `RuntimeError` if one has lost its saved values."""
    return [
        tensor if tensor is None or snapshot is None else _restore_tensor(tensor, snapshot)
        for tensor, snapshot in zip(tensors, snapshots, strict=True)
    ]


def _restore_tensor(tensor: Tensor, snapshot: Snapshot) -> Tensor:
    address = tensor.data_ptr()
    # A hook's copy keeps the saved values if the original changes. A recomputed tensor may reflect the change.
    is_independent_copy = address != snapshot.address and not snapshot.is_recomputed
    if compat.get_version(snapshot.version_counter) != snapshot.version and not is_independent_copy:
        raise RuntimeError(
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} that the loss saved for backward has been "
            "modified by an inplace operation: call backward first and then update that input, or pass a clone"
        )
    if tensor.stride() == snapshot.strides and (address - snapshot.address) % _ALIGNMENT_BYTES == 0:
        return tensor
    offset = snapshot.address % _ALIGNMENT_BYTES // tensor.element_size()
    last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, snapshot.strides, strict=True))
    restored = tensor.new_empty(offset + last_index + 1).as_strided(tensor.shape, snapshot.strides, offset)
    unexpanded = tuple(slice(None) if stride else slice(1) for stride in snapshot.strides)
    restored[unexpanded] = tensor.detach()[unexpanded]
    return restored
