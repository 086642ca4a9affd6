"""`CrossBatchMemory`, without materializing the indices of the pairs between a batch and the queue."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pytorch_metric_learning import losses as originals
from pytorch_metric_learning.utils.indexing import get_all_pairs_indices
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from fusedloss.integrations.pytorch_metric_learning._batch import Batch
from fusedloss.integrations.pytorch_metric_learning._migration import MemoryMigration
from fusedloss.integrations.pytorch_metric_learning._tuples import DeferredIndices, Selection
from fusedloss.kernels.runtime.compat import disable_compile
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing

_tracker = ModuleTracker()  # only for `is_bw`, the public test for a running backward pass


class _Cursor(NamedTuple):
    """The queue's write position, under the library's attribute names."""

    queue_idx: int
    has_been_filled: bool


class CrossBatchMemory(MemoryMigration, originals.CrossBatchMemory):
    """Pairs each batch with a queue of past embeddings. It is fused only with this package's losses and miners."""

    queue_idx: int
    has_been_filled: bool
    _anchor_offset = 0  # the index of the current call's first anchor in its batch
    _previous_cursor: _Cursor | None = None  # before the most recent call; None once that has been recomputed

    @disable_compile  # a `Selection` cannot be traced
    @hide_from_selective_checkpointing
    def forward_local_anchors(
        self,
        anchors: Tensor,
        anchor_labels: Tensor,
        batch: Tensor,
        batch_labels: Tensor,
        offset: int,
        indices_tuple: Sequence[Tensor] | None = None,
        enqueue_mask: Tensor | None = None,
    ) -> Tensor:
        """Enqueue `batch`, and return the loss between the queue and `anchors`, the rows of `batch` from `offset` on.

        With `enqueue_mask`, only the masked rows are enqueued, and only the others are anchors.

        `forward` calls this method. A call during backward is activation checkpointing's recomputation, which must
        leave the queue unchanged.
        """
        self.check_batch(batch, batch_labels, indices_tuple, enqueue_mask)
        enqueued = (batch if enqueue_mask is None else batch[enqueue_mask]).detach().to(self.embedding_memory.dtype)
        arguments = anchors, anchor_labels, batch, batch_labels, offset, indices_tuple, enqueue_mask
        self._anchor_offset, cursor = offset, _Cursor(self.queue_idx, self.has_been_filled)
        if _tracker.is_bw:
            self._rewind_cursor(enqueued)
        try:
            with self._discard_non_finite_rows(enqueued):
                loss = super().forward_local_anchors(*arguments)
        finally:
            if _tracker.is_bw:  # non-reentrant checkpointing ends the recomputation early, with an exception
                self.queue_idx, self.has_been_filled = cursor
        self._previous_cursor = None if _tracker.is_bw else cursor
        return loss

    def _get_slots(self, queue: Tensor, start: int, count: int) -> list[Tensor]:
        """Return `count` rows of `queue` from index `start` on, as one view, or as two if they wrap around."""
        wrapped_count = start + count - self.memory_size
        return [queue[start:], queue[:wrapped_count]] if wrapped_count > 0 else [queue[start : start + count]]

    @contextlib.contextmanager
    def _discard_non_finite_rows(self, enqueued: Tensor) -> Iterator[None]:
        """On exit, replace each non-finite row of `enqueued` in the queue, where it would make later losses NaN.

        The replacement is the slot's previous row. An unused slot gets the queue's first row, which starts as zeros.
        """
        replacements = []
        for queue in self.embedding_memory, self.label_memory:
            slots = self._get_slots(queue, self.queue_idx, len(enqueued))
            previous = slots if self.has_been_filled else [queue[:1], *slots[1:]]
            replacements.append((slots, [rows.clone() for rows in previous]))
        yield
        is_finite = enqueued.isfinite().all(1)
        for slots, previous in replacements:
            for rows, previous_rows, mask in zip(slots, previous, is_finite.split(list(map(len, slots))), strict=True):
                torch.where(mask.view(-1, *[1] * (rows.ndim - 1)), rows, previous_rows, out=rows)

    def _rewind_cursor(self, enqueued: Tensor) -> None:
        """Restore the cursor from before the call that stored `enqueued`, so that repeating it changes no row."""
        cursor, self._previous_cursor = self._previous_cursor, None
        if cursor is not None and (cursor.queue_idx + len(enqueued)) % self.memory_size == self.queue_idx:
            is_finite = enqueued.isfinite().all(1)
            stored = torch.cat(self._get_slots(self.embedding_memory, cursor.queue_idx, len(enqueued)))
            if torch.equal(stored[is_finite], enqueued[is_finite]):
                self.queue_idx, self.has_been_filled = cursor
                return
        raise RuntimeError(
            "Activation checkpointing can recompute only CrossBatchMemory's most recent call, once, and with equal "
            "embeddings: call CrossBatchMemory outside the checkpointed function"
        )

    def create_indices_tuple(
        self,
        embeddings: Tensor,
        labels: Tensor,
        E_mem: Tensor,
        L_mem: Tensor,
        input_indices_tuple: Any,
        curr_batch_idx: Tensor | None,
    ) -> Any:
        """Return the loss's `indices_tuple`: the pairs between `embeddings` and the queue `E_mem`.

        They are the miner's result, or without a miner a `DeferredIndices`, which lists no indices until it is read.
        `L_mem` holds the queue's labels. `curr_batch_idx` holds the anchors' indices in the queue, and is None if the
        anchors were not enqueued.
        """
        if input_indices_tuple is not None or self.pair_function is not get_all_pairs_indices:
            # The loss warns about the fallback when it receives these indices.
            return super().create_indices_tuple(embeddings, labels, E_mem, L_mem, input_indices_tuple, curr_batch_idx)
        # Reading `curr_batch_idx[0]` instead would synchronize with the device.
        ref_offset = None if curr_batch_idx is None else (self.queue_idx + self._anchor_offset) % self.memory_size
        pairs = DeferredIndices(Selection(Batch(embeddings, labels, E_mem, L_mem, ref_offset)))
        if self.miner is None:
            return pairs
        return self.miner(embeddings, labels, None if ref_offset is None else pairs, E_mem, L_mem)
