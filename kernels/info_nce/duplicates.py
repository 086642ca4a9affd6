"""InfoNCE's `key_labels` as a `LogitMask`: a class that has the target's label is excluded from the negatives.

The classes are the keys. chunked_linear/hooks.py defines `LogitMask`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.hooks import make_hook_function
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class DuplicateMask(NamedTuple):
    """A `LogitMask`."""

    label_runs: Pointer  # from `compute_label_runs`
    class_count: int
    is_excluded: tl.constexpr


def compute_label_runs(class_ids: Tensor) -> Tensor:
    """Return each class's index in the sorted `class_ids`, and the start and the end of its run of equal ids.

    The result is (3, classes), int32. A tile then needs one 32-bit value for each column, whereas comparing ids with
    ids, and columns with targets, would spill registers.
    """
    sorted_ids, permutation = class_ids.sort()
    indices = torch.arange(class_ids.shape[0], dtype=torch.int32, device=class_ids.device)
    start, end = (torch.searchsorted(sorted_ids, class_ids, out_int32=True, right=right) for right in (False, True))
    return torch.stack([indices.scatter(0, permutation, indices), start, end])


@triton.jit
def _is_duplicate(
    duplicates: DuplicateMask, token: tl.tensor, target: tl.tensor, column: tl.tensor, column_mask: tl.tensor
) -> tl.tensor:
    """Return a (rows, columns) mask of the classes in `column` that have the label of `target`, except `target`."""
    run_start_ptr, is_valid = duplicates.label_runs + duplicates.class_count, target >= 0
    target_sorted_index = tl.load(duplicates.label_runs + target, is_valid, 0)
    run_start = tl.load(run_start_ptr + target, is_valid, 0)
    run_end = tl.load(run_start_ptr + duplicates.class_count + target, is_valid, 0)
    sorted_index = tl.load(duplicates.label_runs + column, column_mask, -1)[None, :]
    is_in_run = (sorted_index >= run_start[:, None]) & (sorted_index < run_end[:, None])
    return is_in_run & (sorted_index != target_sorted_index[:, None])


def make_duplicate_mask(label_runs: Tensor | None) -> DuplicateMask | None:
    if label_runs is None:
        return None
    return DuplicateMask(label_runs, label_runs.shape[1], make_hook_function(_is_duplicate))
