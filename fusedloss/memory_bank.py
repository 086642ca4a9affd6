"""A ring buffer of past embeddings, which provides the `ref_embeddings` of the losses on a labeled batch."""

import math
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

from fusedloss.autograd.common.recomputation import UsageHistory
from fusedloss.functional.checks import check_count, check_integer, check_shape
from fusedloss.functional.labeled_batch import check_rows
from fusedloss.functional.labels import check_labels
from fusedloss.kernels.runtime.compat import BackwardPosition, disable_compile, get_backward_position, load_module_state
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing


class References(TypedDict):
    """Keyword arguments for a loss. The tensors are views of the bank."""

    ref_embeddings: Tensor
    ref_labels: Tensor
    ref_offset: int | None


class _StoreHistory:
    """Check that a call during backward is activation checkpointing's recomputation of the bank's last call."""

    def __init__(self) -> None:
        self._history = UsageHistory()
        self._store_count = self._last_row_count = 0
        self._last_recomputation: BackwardPosition | None = None

    def record_store(self, row_count: int) -> None:
        self._store_count, self._last_row_count = self._store_count + 1, row_count
        self._history.record_use(self._store_count)

    def check_recomputation(self, row_count: int, position: BackwardPosition) -> None:
        is_repeated, self._last_recomputation = position == self._last_recomputation, position
        is_last_store = self._history.is_recomputing_version(self._store_count, position)
        if is_repeated or row_count != self._last_row_count or not is_last_store:
            raise RuntimeError(
                "MemoryBank is called during backward, as by activation checkpointing, but can repeat only its last "
                "call: call backward first and then update the bank, or call it outside the checkpoint and pass clones"
            )


class MemoryBank(torch.nn.Module):
    """Store the last `size` embeddings and their labels, so that a small batch is compared with many candidates.

    It follows `.to()`, and rows are stored in its dtype. Its contents and cursor are in the state dict, but are not
    buffers, so under DDP each rank keeps its own. The cursor is on the host: call the bank outside CUDA graphs and
    `torch.compile(fullgraph=True)`.

    Args:
        size: the capacity in rows; at least the batch size.
        dim: the embedding dimension.

    Example:
        >>> bank = fusedloss.nn.MemoryBank(size=3, dim=1)
        >>> _ = bank(torch.tensor([[0.0], [5.0]]), torch.tensor([0, 1]))
        >>> embeddings, labels = torch.tensor([[1.0], [3.0]]), torch.tensor([0, 1])
        >>> references = bank(embeddings, labels)
        >>> references["ref_embeddings"].tolist(), references["ref_offset"]
        ([[3.0], [5.0], [1.0]], 2)
        >>> fusedloss.batch_hard_triplet_loss(embeddings, labels, margin=0.5, **references).item()
        0.5
    """

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.size, self.dim = check_integer("size", size), check_integer("dim", dim)
        check_count("MemoryBank", "rows (size)", self.size, 1)
        check_count("MemoryBank", "dimensions (dim)", self.dim, 1)
        self.embeddings = torch.zeros(self.size, self.dim)
        self.labels = torch.zeros(self.size, dtype=torch.int64)  # float64 once it has been given floating labels
        self.cursor = 0  # the row that is written next
        self.filled = 0  # the number of rows that hold an embedding
        self._stores = _StoreHistory()

    @disable_compile
    @hide_from_selective_checkpointing
    def forward(self, embeddings: Tensor, labels: Tensor) -> References:
        """Overwrite the oldest rows with the detached batch. Run a loss's backward before the next call.

        A row whose norm is not finite, as after a float16 overflow, is not stored: its slot keeps an older row, or
        if it was unused, gets a copy of another row. When activation checkpointing recomputes the call, the batch is
        not stored again.

        Args:
            embeddings: `(B, dim)`.
            labels: `(B,)` or `(B, 1)`, of any real dtype.

        Returns:
            A loss's `ref_embeddings`, `ref_labels` and `ref_offset`, over the rows filled so far. In `eval()` nothing
            is stored, and `ref_offset` is None.
        """
        check_rows("embeddings", embeddings)
        check_shape("embeddings", embeddings, (len(embeddings), self.dim), "as many dimensions as the bank")
        labels = check_labels("labels", labels, embeddings)
        if embeddings.device != self.embeddings.device:
            raise ValueError(
                f"embeddings is on {embeddings.device}, but the bank is on {self.embeddings.device}: move it with .to()"
            )
        self._replace_inference_tensors()
        if self.training and (position := get_backward_position()):
            self._stores.check_recomputation(len(embeddings), position)
        elif self.training:
            self._store_batch(embeddings.detach(), labels.detach())
        offset = (self.cursor - len(embeddings)) % self.size if self.training else None
        return References(
            ref_embeddings=self.embeddings[: self.filled], ref_labels=self.labels[: self.filled], ref_offset=offset
        )

    def _store_batch(self, embeddings: Tensor, labels: Tensor) -> None:
        start, row_count = self.cursor, len(embeddings)
        if row_count > self.size:
            raise ValueError(f"embeddings has {row_count} rows, but the bank has size={self.size}")
        if embeddings.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "MemoryBank is called during CUDA graph capture, but a graph would overwrite the same rows in every "
                "replay: call the bank outside the graph"
            )
        if labels.is_floating_point():
            self.labels = self.labels.double()
        embeddings, labels = embeddings.to(self.embeddings.dtype), labels.to(self.labels.dtype)
        # Reading this mask would synchronize with the device, so an invalid row advances the cursor but is not stored.
        norm_dtype = torch.promote_types(embeddings.dtype, torch.float32)
        is_valid = torch.linalg.vector_norm(embeddings, dim=1, dtype=norm_dtype) < math.inf
        filled = min(self.filled + row_count, self.size)
        if filled > self.filled:
            self._initialize_slots(slice(self.filled, filled), embeddings, labels, is_valid)
        for ring, batch, mask in (self.embeddings, embeddings, is_valid[:, None]), (self.labels, labels, is_valid):
            _write_ring(ring, start, batch, mask)
        self.cursor, self.filled = (start + row_count) % self.size, filled
        self._stores.record_store(row_count)

    def _initialize_slots(self, slots: slice, embeddings: Tensor, labels: Tensor, is_valid: Tensor) -> None:
        """Fill unused `slots` with a real row: the batch's first valid one, or else the bank's first.

        If the batch has no valid row and the bank is empty, the slots get zero rows with the batch's labels.
        """
        has_valid_row, index = is_valid.max(0, keepdim=True)
        first_row, first_label = (self.embeddings[:1], self.labels[:1]) if self.filled else (0, labels)
        self.embeddings[slots] = torch.where(has_valid_row, embeddings.index_select(0, index), first_row)
        self.labels[slots] = torch.where(has_valid_row, labels.index_select(0, index), first_label)

    def _replace_inference_tensors(self) -> None:
        """Clone tensors that were created, moved or loaded under `inference_mode`, since training cannot use them."""
        if self.embeddings.is_inference() or self.labels.is_inference():
            with torch.inference_mode(False):
                self.embeddings, self.labels = self.embeddings.clone(), self.labels.clone()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stores = _StoreHistory()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_stores"}

    def extra_repr(self) -> str:
        return f"size={self.size}, dim={self.dim}"

    # DDP overwrites every registered buffer with rank 0's. The bank therefore registers none, and the methods below
    # implement device and dtype conversion and the state dict for its tensors.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MemoryBank":
        self.embeddings = fn(self.embeddings)
        # Labels follow only the device. Viewed as int64, float64 labels are not rounded by a cast like `half()`.
        # `type()` converts integers too, so its result is discarded.
        bits = fn(self.labels.view(torch.int64))
        self.labels = bits.view(self.labels.dtype) if bits.dtype == torch.int64 else self.labels.to(bits.device)
        return self

    def _make_state_tensors(self) -> dict[str, Tensor]:
        cursor, filled = (torch.tensor(count, device="cpu") for count in (self.cursor, self.filled))
        return {"embeddings": self.embeddings, "labels": self.labels, "cursor": cursor, "filled": filled}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self._make_state_tensors().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Load `state_dict` through a temporary module with registered buffers, for PyTorch's key and shape checks."""
        if isinstance(labels := state_dict.get(prefix + "labels"), Tensor):
            self.labels = self.labels.to(torch.float64 if labels.is_floating_point() else torch.int64)
        self._replace_inference_tensors()
        buffer_module = torch.nn.Module()
        for name, value in self._make_state_tensors().items():
            buffer_module.register_buffer(name, value)
        load_module_state(buffer_module, state_dict, prefix, *args, **kwargs)
        self.embeddings, self.labels, cursor, filled = buffer_module.buffers()
        self.cursor, self.filled = int(cursor), int(filled)


def _write_ring(ring: Tensor, start: int, batch: Tensor, mask: Tensor) -> None:
    """Write the rows of `batch` where `mask` is True into `ring`, from index `start`, wrapping around at its end."""
    slots = ring[start : start + len(batch)]
    if (row_count := len(slots)) < len(batch):
        _write_ring(ring, 0, batch[row_count:], mask[row_count:])
        batch, mask = batch[:row_count], mask[:row_count]
    slots.copy_(torch.where(mask, batch, slots))
