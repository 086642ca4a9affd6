"""Reference implementation of InfoNCE: the cross-entropy of each query against all keys."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import (
    apply_reduction,
    check_no_group,
    compare_labels,
    compute_dot_products,
    map_row_blocks,
    mask_invalid_temperature,
    round_for_autocast,
    unit_rows,
)


def info_nce_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    key_labels: Tensor | None = None,
    temperature: float | Tensor = 0.05,
    normalize: bool = True,
    symmetric: bool = False,
    false_negative_margin: float | None = None,
    hardness: float = 0.0,
    reduction: str = "mean",
    group: ProcessGroup | None = None,
) -> Tensor:
    check_no_group(group)
    check_flag("normalize", normalize)
    check_flag("symmetric", symmetric)
    queries, keys = round_for_autocast(queries, keys)
    if normalize:
        queries, keys = unit_rows(queries), unit_rows(keys)
    options = key_labels, mask_invalid_temperature(temperature), false_negative_margin
    terms = _compute_row_losses(queries, keys, *options, hardness)
    if symmetric:
        terms = (terms + _compute_row_losses(keys[: queries.shape[0]], queries, *options, 0.0)) / 2
    return apply_reduction(terms, reduction)


def _compute_row_losses(
    rows: Tensor,
    columns: Tensor,
    labels: Tensor | None,
    temperature: float | Tensor,
    margin: float | None,
    hardness: float,
) -> Tensor:
    """Return the cross-entropy of each of `rows` against all `columns`, where the target of row i is column i.

    Row i and column i both have the label `labels[i]`. Other columns with a row's label are excluded from its softmax.
    """
    indices = torch.arange(columns.shape[0], device=columns.device)

    def compute_block(block: slice) -> tuple[Tensor]:
        logits, row_indices = compute_dot_products(rows[block] / temperature, columns), indices[: rows.shape[0]][block]
        if margin is not None or hardness:
            similarities, is_negative = (logits * temperature).detach(), row_indices[:, None] != indices
            logits = logits + hardness * similarities.where(is_negative, 0)
            if margin is not None:
                threshold = similarities.diagonal(block.start)[:, None] - margin
                logits = logits.masked_fill(is_negative & (similarities > threshold), -torch.inf)
        if labels is not None:
            is_false_negative = compare_labels(labels[row_indices], labels[indices]) & (row_indices[:, None] != indices)
            logits = logits.masked_fill(is_false_negative, -torch.inf)
        return (-logits.log_softmax(1).diagonal(block.start),)

    return map_row_blocks(compute_block, rows.shape[0], columns.shape[0])[0]
