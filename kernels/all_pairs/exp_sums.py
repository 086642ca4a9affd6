"""Overflow-free sums of exponentials over an anchor's positives and over its negatives."""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import Row, load_pairs
from fusedloss.kernels.common.math import INF, LOWEST, exp, reciprocal_or_zero
from fusedloss.kernels.runtime.language import tl, triton


class ExpSum(NamedTuple):
    """The sum of `exp(logit)` over a set of pairs, represented as `exp(max) * sum`."""

    max: tl.tensor  # finite, even for an empty set
    sum: tl.tensor  # 0 for an empty set, else at least 1


@triton.jit
def find_hardest_distances(row: Row, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the distances to the farthest positive (-inf if there is none) and the nearest negative (+inf if none)."""
    farthest, nearest = tl.full([tile.width], -INF, tl.float32), tl.full([tile.width], INF, tl.float32)
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        farthest = tl.maximum(farthest, tl.where(pairs.positive, pairs.distance, -INF))
        nearest = tl.minimum(nearest, tl.where(pairs.negative, pairs.distance, INF))
    return tl.max(farthest), tl.min(nearest)


@triton.jit
def compute_exp_sums(
    row: Row, logits_fn: tl.constexpr, arguments: tl.tuple, tile: tl.constexpr
) -> tuple[ExpSum, ExpSum]:
    """Sum `exp(logits_fn(pairs, arguments))` over the positives and over the negatives. A -inf logit adds nothing."""
    positive_maxima = tl.full([tile.width], LOWEST, tl.float32)
    negative_maxima = positive_maxima
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        logit = logits_fn(pairs, arguments)
        positive_maxima = tl.maximum(positive_maxima, tl.where(pairs.positive, logit, -INF))
        negative_maxima = tl.maximum(negative_maxima, tl.where(pairs.negative, logit, -INF))
    positive_max, negative_max = tl.max(positive_maxima), tl.max(negative_maxima)

    positive_exps, negative_exps = tl.full([tile.width], 0, tl.float32), tl.full([tile.width], 0, tl.float32)
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        exp_logit = exp(logits_fn(pairs, arguments) - tl.where(pairs.positive, positive_max, negative_max))
        positive_exps += tl.where(pairs.positive, exp_logit, 0.0)
        negative_exps += tl.where(pairs.negative, exp_logit, 0.0)
    return ExpSum(positive_max, tl.sum(positive_exps)), ExpSum(negative_max, tl.sum(negative_exps))


@triton.jit
def logsumexp(exp_sum: ExpSum) -> tl.tensor:
    """Return the logarithm of `exp_sum`, which is -inf for an empty set."""
    return exp_sum.max + tl.log(exp_sum.sum)


@triton.jit
def compute_pair_softmax(logit: tl.tensor, is_positive: tl.tensor, positives: ExpSum, negatives: ExpSum) -> tl.tensor:
    """Return `exp(logit)` divided by `positives` where `is_positive`, and by `negatives` elsewhere."""
    inverse_sum = tl.where(is_positive, reciprocal_or_zero(positives.sum), reciprocal_or_zero(negatives.sum))
    return exp(logit - tl.where(is_positive, positives.max, negatives.max)) * inverse_sum
