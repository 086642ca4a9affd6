"""Contrastive loss: `max(0, d - positive_margin)` for each positive, and `max(0, margin - d)` for each negative."""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossSpec, Row, add_gradient, load_pairs, sum_float64
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.embeddings.embedding_matrix import compute_contrastive_term
from fusedloss.kernels.runtime.language import tl, triton


class ContrastiveParameters(NamedTuple):
    margin: float
    positive_margin: float
    mining_margin: float | None  # select only the negatives with d < mining_margin
    positive_mining_margin: float | None  # select only the positives with d > positive_mining_margin


class ContrastiveOptions(NamedTuple):
    squared: bool  # square each term
    balanced: bool  # average the positives and the negatives separately
    count_nonzero: bool  # a mean counts only the terms above 0


class ContrastiveSums(NamedTuple):
    loss: tl.tensor  # over the positives if `balanced`, else over all pairs
    terms: tl.tensor
    negative_loss: tl.tensor
    negative_terms: tl.tensor


@triton.jit
def contrastive(
    row: Row, parameters: ContrastiveParameters, options: tl.constexpr, tile: tl.constexpr
) -> ContrastiveSums:
    zero = tl.full([tile.width], 0, tl.float32)
    positive_loss, positive_count, negative_loss, negative_count = zero, zero, zero, zero
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        term, gradient = compute_contrastive_term(
            pairs.distance, pairs.positive, parameters.margin, parameters.positive_margin, options.squared
        )
        # With `&` in place of `tl.where`, Triton 3.6 spills registers on long rows.
        positive, negative = pairs.positive, pairs.negative
        if parameters.positive_mining_margin is not None:
            positive = tl.where(positive, pairs.distance, -INF) > parameters.positive_mining_margin
        if parameters.mining_margin is not None:
            negative = tl.where(negative, pairs.distance, INF) < parameters.mining_margin
        add_gradient(row, pairs.column, gradient, positive | negative, tile)
        is_counted = term > 0 if options.count_nonzero else pairs.column >= 0
        positive_loss += tl.where(positive, term, 0.0)
        positive_count += positive & is_counted
        negative_loss += tl.where(negative, term, 0.0)
        negative_count += negative & is_counted
    if not options.balanced:
        positive_loss += negative_loss
        positive_count += negative_count
    return ContrastiveSums(
        sum_float64(positive_loss), sum_float64(positive_count), sum_float64(negative_loss), sum_float64(negative_count)
    )


SPEC = AnchorLossSpec(contrastive, ContrastiveParameters, ContrastiveOptions, ContrastiveSums)
