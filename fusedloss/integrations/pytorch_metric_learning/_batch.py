"""A labeled batch as keyword arguments for the kernels, and its conversion to and from a list of all its pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pytorch_metric_learning.types import PairIndices
from pytorch_metric_learning.utils.indexing import get_all_pairs_indices
from torch import Tensor

from fusedloss.functional.checks import check_shape, check_tensor


class Batch(NamedTuple):
    """The arguments shared by fusedloss's losses over a labeled batch, to be passed as `**batch._asdict()`."""

    embeddings: Tensor
    labels: Tensor
    ref_embeddings: Tensor | None = None
    ref_labels: Tensor | None = None
    ref_offset: int | None = None  # anchor `i` is not paired with reference `(ref_offset + i) % len(ref_labels)`


def check_label_arguments(
    embeddings: Tensor, labels: Tensor | None, ref_emb: Tensor | None, ref_labels: Tensor | None
) -> None:
    """Raise unless `labels` and `ref_labels` meet the library's requirements. Both may be None."""
    if (ref_labels is not None) != (ref_emb is not None and labels is not None):
        raise ValueError(
            f"ref_labels is {'None' if ref_labels is None else 'given'}, but must be given if, and only if, both "
            "ref_emb and labels are given"
        )
    for name, values, rows in ("labels", labels, embeddings), ("ref_labels", ref_labels, ref_emb):
        if values is not None and rows is not None:
            check_tensor(name, values, embeddings)
            check_shape(name, values, rows.shape[:1], "one label for each row")


def list_all_pairs(batch: Batch) -> PairIndices:
    """Return the indices of all positive and negative pairs of `batch`, in the library's order and quadratic memory."""
    pairs = get_all_pairs_indices(batch.labels, batch.ref_labels)
    if batch.ref_labels is None or batch.ref_offset is None:
        return pairs
    is_distinct = pairs.positives != (pairs.pos_anchors + batch.ref_offset) % len(batch.ref_labels)
    return pairs._replace(pos_anchors=pairs.pos_anchors[is_distinct], positives=pairs.positives[is_distinct])


def match_all_pairs(batch: Batch, indices: Sequence[Tensor]) -> Batch | None:
    """Return `batch` with the `ref_offset` for which `list_all_pairs` equals `indices`, or None if there is none.

    The library's distributed wrappers and `CrossBatchMemory` pass such lists. The check synchronizes with the device.
    """
    device = batch.labels.device
    if batch.ref_labels is None or len(indices) != 4:
        return None
    if not all(isinstance(index, Tensor) and index.ndim == 1 and index.device == device for index in indices):
        return None
    pos_anchors, positives, neg_anchors, _ = indices
    anchor_count, ref_count = len(batch.labels), len(batch.ref_labels)
    omitted_count = anchor_count * ref_count - len(pos_anchors) - len(neg_anchors)
    if omitted_count not in (0, anchor_count) or len(pos_anchors) != len(positives):
        return None
    if omitted_count:
        if anchor_count > ref_count:
            return None
        # The offset is the index of the only reference that has anchor 0's label and is not among its positives.
        (class_indices,) = torch.where(batch.ref_labels == batch.labels[0])
        batch = batch._replace(ref_offset=int(class_indices.sum() - positives[pos_anchors == 0].sum()) % ref_count)
    return batch if all(map(torch.equal, indices, list_all_pairs(batch))) else None
