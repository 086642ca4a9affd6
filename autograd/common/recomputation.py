"""Detects that activation checkpointing recomputes a forward pass on since-modified state, such as a memory bank.

Autograd numbers its nodes in order of creation. Comparing the number of the node that triggers a recomputation with the
numbers at which the state was used tells which version of the state the original forward saw.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from fusedloss.autograd.common.version_check import make_inplace_error
from fusedloss.kernels.runtime import compat


class UsageHistory:
    """The autograd sequence numbers at which forward passes used one piece of mutable state."""

    def __init__(self) -> None:
        self.version: int | None = None  # at the last use
        self._first_use = self._last_use = -1  # of that version
        self._last_outdated_use: int | None = None  # of any earlier version

    def record_use(self, version: int) -> None:
        sequence_number = compat.get_next_sequence_number()
        if version != self.version:
            self._last_outdated_use = None if self.version is None else self._last_use
            self.version, self._first_use = version, sequence_number
        self._last_use = sequence_number

    def is_recomputing_version(self, version: int, position: compat.BackwardPosition) -> bool:
        """Return True if the forward pass that backward recomputes at `position` used `version`."""
        if version != self.version:
            return False
        if self._last_outdated_use is None:
            return True
        # A non-reentrant checkpoint is recomputed by one of its own nodes; a reentrant one by a node that precedes it.
        return position.sequence_number >= (
            self._first_use if compat.has_checkpoint_hooks() else self._last_outdated_use
        )


_histories = WeakIdKeyDictionary()  # by storage, since a checkpointed region may create its views again


def check_unchanged_on_recomputation(name: str, tensor: Tensor) -> None:
    """Raise `RuntimeError` if this call is a recomputation, and `tensor` was modified in place after the original.

    A tensor that requires a gradient is an activation, not state, and is not checked.
    """
    if tensor.requires_grad or is_compiling():
        return
    position = compat.get_backward_position()
    may_be_checkpointed = not torch.is_grad_enabled() or compat.has_checkpoint_hooks()  # reentrant, or non-reentrant
    if (position is None and not may_be_checkpointed) or compat.has_no_storage(tensor) or tensor.is_inference():
        return
    storage, version = tensor.untyped_storage(), compat.get_version(tensor)
    if position is None:
        _histories.setdefault(storage, UsageHistory()).record_use(version)
    elif (history := _histories.get(storage)) and not history.is_recomputing_version(version, position):
        raise make_inplace_error([name])
