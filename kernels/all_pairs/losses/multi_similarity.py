"""Multi-similarity loss (Wang et al., 2019).

An anchor's loss is `softplus(logsumexp(logits))` over its positives divided by `alpha`, plus the same over its
negatives divided by `beta`. For a cosine distance d, a positive's logit is `alpha * (d - base_distance)` and a
negative's is `-beta * (d - base_distance)`.
"""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossSpec, AnchorSums, Pairs, Row, add_gradient, load_pairs
from fusedloss.kernels.all_pairs.exp_sums import compute_exp_sums, compute_pair_softmax, logsumexp
from fusedloss.kernels.all_pairs.mining import find_mining_thresholds, is_mined
from fusedloss.kernels.common.math import INF, softplus_and_sigmoid
from fusedloss.kernels.runtime.language import tl, triton


class MultiSimilarityParameters(NamedTuple):
    alpha: float
    beta: float
    base_distance: float  # one minus the base similarity
    mining_margin: float


class MultiSimilarityOptions(NamedTuple):
    use_mining: bool  # select pairs with `mining_margin`: see mining.py
    count_nonzero: bool  # a mean counts only the anchors that have a selected pair


@triton.jit
def _compute_logits(pairs: Pairs, arguments: tl.tuple) -> tl.tensor:
    """Return the logits of `pairs`, with -inf for those that mining does not select."""
    parameters, positive_threshold, negative_threshold = arguments
    is_selected = is_mined(pairs, positive_threshold, negative_threshold)
    scale = tl.where(pairs.positive, parameters.alpha, -parameters.beta)
    return tl.where(is_selected, scale * (pairs.distance - parameters.base_distance), -INF)


@triton.jit
def multi_similarity(
    row: Row, parameters: MultiSimilarityParameters, options: tl.constexpr, tile: tl.constexpr
) -> AnchorSums:
    if options.use_mining:
        positive_threshold, negative_threshold = find_mining_thresholds(row, parameters.mining_margin, tile)
        arguments = parameters, positive_threshold, negative_threshold
    else:
        arguments = parameters, tl.full([], -INF, tl.float32), tl.full([], INF, tl.float32)
    positives, negatives = compute_exp_sums(row, _compute_logits, arguments, tile)
    positive_term, positive_sigmoid, _, _ = softplus_and_sigmoid(logsumexp(positives))
    negative_term, negative_sigmoid, _, _ = softplus_and_sigmoid(logsumexp(negatives))

    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        softmax = compute_pair_softmax(_compute_logits(pairs, arguments), pairs.positive, positives, negatives)
        gradient = softmax * tl.where(pairs.positive, positive_sigmoid, -negative_sigmoid)
        add_gradient(row, pairs.column, gradient, pairs.positive | pairs.negative, tile)
    loss = positive_term / parameters.alpha + negative_term / parameters.beta
    return AnchorSums(loss, positives.sum + negatives.sum > 0 if options.count_nonzero else tl.full([], 1, tl.float32))


SPEC = AnchorLossSpec(multi_similarity, MultiSimilarityParameters, MultiSimilarityOptions, AnchorSums)
