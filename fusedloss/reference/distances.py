"""Applies a function to each anchor's distances to all candidates, for the all-pairs reference implementations.

The anchors are the rows of `embeddings`. The candidates are those of `ref_embeddings` if given, otherwise the anchors.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fusedloss.flags import check_flag
from fusedloss.pairing import Pairing
from fusedloss.reference.common import (
    check_no_group,
    compute_dot_products,
    make_pair_masks,
    map_row_blocks,
    needs_static_shapes,
    row_distances,
    safe_sqrt,
    unit_rows,
    upcast,
)

AnchorLossFn = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]
"""Takes the distances and the masks of positives and of negatives, each (anchors, candidates)."""

# A squared distance below this fraction of the sum of the squared norms is recomputed from coordinate differences.
_NEAR_PAIR_RATIOS = {torch.float32: 1 / 32, torch.float64: 1e-3}
_TRIPLETS_PER_PAIR = 4  # about this many triplets take the memory of one pair, whose autograd graph is saved


def map_anchors(loss_fn: AnchorLossFn, pairing: Pairing, forms_triplets: bool = False) -> tuple[Tensor, ...]:
    """Apply `loss_fn` to blocks of anchors, and return each of its results concatenated over all anchors.

    `forms_triplets` means that `loss_fn` compares each positive with each negative. Then equal candidates get exactly
    equal distances, so that ties are preserved, and the blocks are smaller, to fit the triplets.
    """
    embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group = pairing
    check_no_group(group)
    embeddings, ref_embeddings = upcast(embeddings, ref_embeddings)
    if ref_embeddings is None or ref_labels is None:
        ref_embeddings, ref_labels, ref_offset = embeddings, labels, 0
    normalize = check_flag("normalize", normalize) or distance == "cosine"
    anchors, candidates = embeddings, ref_embeddings
    if normalize:
        anchors, candidates = unit_rows(embeddings), unit_rows(ref_embeddings)
    is_static, (candidate_count, dim) = needs_static_shapes(), candidates.shape
    first_duplicate = _find_first_duplicates(ref_embeddings) if forms_triplets and not is_static else None

    def compute_block(rows: slice) -> tuple[Tensor, ...]:
        block = anchors[rows]
        if is_static:
            squares = row_distances(block[:, None], candidates, "squared")
        else:
            squares = _compute_squared_distances(block, candidates)
        if first_duplicate is not None:  # a matmul may round the distances to equal candidates differently
            squares = _replace_values(squares, squares[:, first_duplicate])
        if normalize:  # a zero row is equally far from all unit rows: round to exact ties
            zero_row_count = (~block.any(1, keepdim=True)).int() + (~candidates.any(1)).int()
            squares = _replace_values(squares, squares.where(zero_row_count == 0, squares.round()))
        if distance == "cosine":  # half the squared distance of unit rows; a zero row gets 1, as if orthogonal
            squares = (squares + zero_row_count) / 2
        distances = safe_sqrt(squares) if distance == "euclidean" else squares
        return loss_fn(distances, *make_pair_masks(labels, rows, ref_labels, ref_offset))

    elements_per_pair = dim if is_static else 1
    if forms_triplets:
        elements_per_pair += (
            candidate_count if is_static else _estimate_max_class_size(ref_labels)
        ) // _TRIPLETS_PER_PAIR
    return map_row_blocks(compute_block, anchors.shape[0], candidate_count * elements_per_pair)


def gather_positives(distances: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return each anchor's `distances` to its positives, padded to one length, and a mask that excludes the padding."""
    if needs_static_shapes():
        return distances, positive
    is_valid, index = positive.byte().topk(_get_max_count(positive.sum(1)))
    return distances.gather(1, index), is_valid.bool()


def _compute_squared_distances(anchors: Tensor, candidates: Tensor) -> Tensor:
    """Compute all squared distances with a matmul, and recompute those that cancel from coordinate differences."""
    origin = candidates.detach().nanmedian(0).values if len(candidates) else 0  # centering reduces cancellation
    left, right = anchors - origin, candidates - origin
    norms = left.square().sum(1, keepdim=True) + right.square().sum(1)
    squares = norms - 2 * compute_dot_products(left, right)
    i, j = (squares <= _NEAR_PAIR_RATIOS[squares.dtype] * norms).nonzero(as_tuple=True)

    def recompute_pairs(pairs: slice) -> tuple[Tensor]:
        return (row_distances(anchors[i[pairs]], candidates[j[pairs]], "squared"),)

    return squares.index_put((i, j), map_row_blocks(recompute_pairs, len(i), anchors.shape[1])[0])


def _replace_values(tensor: Tensor, values: Tensor) -> Tensor:
    """Return `values` with the gradient of `tensor`, as a straight-through estimator does."""
    return values.detach() + (tensor - tensor.detach())


def _find_first_duplicates(rows: Tensor) -> Tensor:
    """Return, for each of `rows`, the index of the first row that equals it."""
    index = torch.arange(len(rows), device="cpu")  # not every device implements `unique` over rows
    if len(rows):
        _, inverse = rows.detach().cpu().nan_to_num().unique(dim=0, return_inverse=True)  # NaN cannot be sorted
        index = index.scatter_reduce(0, inverse, index, "amin", include_self=False)[inverse]
    return index.to(rows.device)


def _estimate_max_class_size(labels: Tensor) -> int:
    """Return an upper bound on the size of the largest class. The cast may merge labels, which only shrinks blocks."""
    return _get_max_count(labels.float().unique(return_counts=True)[1])


def _get_max_count(counts: Tensor) -> int:
    return int(counts.max()) if len(counts) else 0
