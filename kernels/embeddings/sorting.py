"""Sorting of anchors and candidates by label, so that each anchor's positives are one contiguous range of columns."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from fusedloss.kernels.embeddings.pairing import Labels
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch
from fusedloss.kernels.runtime.thresholds import get_thresholds


class LabelSort(NamedTuple):
    """The permutations that sort each side stably by label, and the range of each anchor's class."""

    anchors: Tensor  # (B,), int64: the input row at each sorted index
    candidates: Tensor | None  # (R,), int64; None if the candidates are the anchors
    first: Tensor  # see `ClassRanges`
    end: Tensor


class ClassRanges(NamedTuple):
    """With both sides sorted by label, the candidates in `range(first[i], end[i])` have the label of anchor `i`."""

    first: Pointer  # (B,), int32
    end: Pointer  # (B,), int32
    self_offset: int | Pointer | None  # see `LabeledBatch.self_offset`: it applies to unsorted indices
    self_label_may_differ: tl.constexpr  # whether `ref_labels` may give an anchor's copy a label other than its own


@triton.jit
def count_labels(
    labels_ptr: tl.tensor, label_count: tl.tensor, label: tl.tensor, row: tl.tensor, block_size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Compare each `label`, (rows, 1), with the `label_count` labels at `labels_ptr`, `block_size` at a time.

    Return the number of lower labels, the number of equal labels, and the sorted index of `row`, (rows,), in a stable
    sort: the number of lower labels plus the number of equal labels before `row`.

    `label_count` must be at most 2**15, because two of the counts share one int32.
    """
    lower_counts = tl.full([label.shape[0], block_size], 0, tl.int32)
    equal_counts = lower_counts  # two counters: equal labels before `row` in the high 16 bits, and all in the low 16
    for start in range(0, label_count, block_size):
        column = start + tl.arange(0, block_size)
        other_label = tl.load(labels_ptr + column, column < label_count, 0)[None, :]
        mask = (column < label_count)[None, :]
        lower_counts += (mask & (other_label < label)).to(tl.int32)
        equal_counts += tl.where(mask & (other_label == label), tl.where(column[None, :] < row[:, None], 0x10001, 1), 0)
    lower_count, packed_counts = tl.sum(lower_counts, 1), tl.sum(equal_counts, 1)
    return lower_count, packed_counts & 0xFFFF, lower_count + (packed_counts >> 16)


@triton.jit
def embeddings_sort_labels_kernel(
    labels_ptr: tl.tensor, label_count: int, out: LabelSort, block_m: tl.constexpr, block_n: tl.constexpr
) -> None:
    """Sort the labels at `labels_ptr`, (label_count,) int64, into `out`, for anchors that are also the candidates.

    Grid: one program for each `block_m` labels, which it compares with all labels, `block_n` at a time.
    """
    row = tl.program_id(0) * block_m + tl.arange(0, block_m)
    label = tl.load(labels_ptr + row, row < label_count, 0)[:, None]
    class_start, class_size, sorted_index = count_labels(labels_ptr, label_count, label, row, block_n)
    tl.store(out.anchors + sorted_index, row, row < label_count)
    tl.store(out.first + sorted_index, class_start, row < label_count)
    tl.store(out.end + sorted_index, class_start + class_size, row < label_count)


def allocate_label_sort(labels: Labels, anchors_are_candidates: bool) -> LabelSort:
    anchor_labels = labels.anchors
    bounds = (torch.empty_like(anchor_labels, dtype=torch.int32) for _ in range(2))
    return LabelSort(
        torch.empty_like(anchor_labels),
        None if anchors_are_candidates else torch.empty_like(labels.candidates),
        *bounds,
    )


def sort_by_label(labels: Labels, anchors_are_candidates: bool) -> LabelSort:
    """Sort both sides of `labels` with `torch.sort`, or in one launch if `anchors_are_candidates` and they are few."""
    anchor_count, hardware = len(labels.anchors), get_hardware(labels.anchors)
    if anchors_are_candidates and anchor_count <= get_thresholds().sort_max_compared_rows:
        label_sort = allocate_label_sort(labels, anchors_are_candidates)
        block_sizes = (256, 1024) if hardware.backend == "interpreter" else (16, 256)
        block_m, block_n = (choose_block_size(size, hardware.max_block_size) for size in block_sizes)
        arguments = labels.anchors, anchor_count, label_sort, block_m, block_n
        launch(embeddings_sort_labels_kernel, (cdiv(anchor_count, block_m),), labels.anchors, *arguments, num_warps=8)
        return label_sort
    candidates = labels.candidates.sort(stable=True)
    anchors = candidates if anchors_are_candidates else labels.anchors.sort(stable=True)
    first, end = _find_class_bounds(candidates.values, anchors.values)
    return LabelSort(anchors.indices, None if anchors_are_candidates else candidates.indices, first, end)


def _find_class_bounds(sorted_labels: Tensor, query_labels: Tensor) -> list[Tensor]:
    """Return the start and end indices, in int32, of each of `query_labels` in `sorted_labels`."""
    return [torch.searchsorted(sorted_labels, query_labels, out_int32=True, right=right) for right in (False, True)]


@wrap_torch_function(lambda labels, *_: (labels,))
def sort_part(labels: Tensor, start: int, anchor_labels: Tensor, order: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """Write the indices that sort the candidates' `labels[start : start + len(order)]` to `order`, and return it.

    `first` and `end` receive the class ranges, within this part, of the sorted `anchor_labels`. The decorator makes
    runtime/launch_replay.py record the function as one step; otherwise a replay would hold every part's temporaries
    until the call ends.
    """
    part = labels[start : start + len(order)].sort(stable=True)
    for out, bound in zip((first, end), _find_class_bounds(part.values, anchor_labels), strict=True):
        out.copy_(bound)
    return torch.add(part.indices, start, out=order)


def get_class_ranges(label_sort: LabelSort, labels: Labels) -> ClassRanges:
    has_ref_labels = label_sort.candidates is not None
    return ClassRanges(label_sort.first, label_sort.end, labels.self_offset, tl.constexpr(has_ref_labels))
