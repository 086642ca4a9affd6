"""Circle loss (Sun et al., 2020): `softplus(logsumexp(positives' logits) + logsumexp(negatives' logits))`.

A pair's error is the difference between its similarity and the optimum: 1 for a positive, and 0 for a negative. Its
logit is `gamma * max(0, error + margin) * (error - margin)`, where only the last factor has a gradient. Distances are
cosine distances, so a similarity is `1 - distance`.
"""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossSpec, AnchorSums, Pairs, Row, add_gradient, load_pairs
from fusedloss.kernels.all_pairs.exp_sums import compute_exp_sums, compute_pair_softmax, logsumexp
from fusedloss.kernels.all_pairs.mining import find_mining_thresholds, is_mined
from fusedloss.kernels.common.math import INF, softplus_and_sigmoid
from fusedloss.kernels.runtime.language import tl, triton


class CircleParameters(NamedTuple):
    margin: float
    gamma: float
    mining_margin: float | None  # see mining.py; None selects all pairs


class CircleOptions(NamedTuple):
    count_nonzero: bool  # a mean counts only the anchors that have a selected positive and a selected negative


@triton.jit
def _compute_errors(pairs: Pairs) -> tl.tensor:
    return tl.where(pairs.positive, pairs.distance, 1.0 - pairs.distance)


@triton.jit
def _compute_weights(pairs: Pairs, parameters: CircleParameters) -> tl.tensor:
    return parameters.gamma * tl.maximum(_compute_errors(pairs) + parameters.margin, 0.0)


@triton.jit
def _compute_logits(pairs: Pairs, arguments: tl.tuple) -> tl.tensor:
    """Return the logits of `pairs`, with -inf for those that mining does not select.

    `arguments` is the parameters, followed by the two mining thresholds if there is a `mining_margin`.
    """
    parameters = arguments[0]
    logits = _compute_weights(pairs, parameters) * (_compute_errors(pairs) - parameters.margin)
    if parameters.mining_margin is not None:
        logits = tl.where(is_mined(pairs, arguments[1], arguments[2]), logits, -INF)
    return logits


@triton.jit
def circle(row: Row, parameters: CircleParameters, options: tl.constexpr, tile: tl.constexpr) -> AnchorSums:
    if parameters.mining_margin is None:
        arguments = (parameters,)
    else:
        positive_threshold, negative_threshold = find_mining_thresholds(row, parameters.mining_margin, tile)
        arguments = parameters, positive_threshold, negative_threshold  # type: ignore[assignment]
    positives, negatives = compute_exp_sums(row, _compute_logits, arguments, tile)
    # `loss` and `derivative` are 0 if the anchor has no positive or no negative.
    loss, derivative, _, _ = softplus_and_sigmoid(logsumexp(positives) + logsumexp(negatives))

    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        softmax = compute_pair_softmax(_compute_logits(pairs, arguments), pairs.positive, positives, negatives)
        gradient = softmax * _compute_weights(pairs, parameters) * tl.where(pairs.positive, derivative, -derivative)
        add_gradient(row, pairs.column, gradient, pairs.positive | pairs.negative, tile)
    return AnchorSums(loss, positives.sum * negatives.sum > 0 if options.count_nonzero else tl.full([], 1, tl.float32))


SPEC = AnchorLossSpec(circle, CircleParameters, CircleOptions, AnchorSums)
