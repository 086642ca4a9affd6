"""Supervised contrastive loss: the mean over an anchor's positives of `-log softmax(-distance / temperature)`.

Logits are relative to that of the nearest candidate. Positives and negatives are summed separately, so that a loss and
a gradient near 0 keep their relative accuracy.
"""

from fusedloss.kernels.all_pairs.anchor_loss import AnchorSums, Row, add_gradient, load_pairs
from fusedloss.kernels.all_pairs.temperature import (
    FloatTemperature,
    TemperatureSums,
    finalize_sums,
    get_logit_scale,
    make_temperature_specs,
)
from fusedloss.kernels.common.math import INF, exp, log1p
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def supcon(
    row: Row, parameters: FloatTemperature, options: tl.constexpr, tile: tl.constexpr
) -> AnchorSums | TemperatureSums:
    zero = tl.full([tile.width], 0, tl.float32)
    minima = zero + INF
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        minima = tl.minimum(minima, tl.where(pairs.positive | pairs.negative, pairs.distance, INF))
    min_distance, scale = tl.min(minima), get_logit_scale(parameters, options)

    counts, positive_logits, positive_exps, negative_exps, weighted_logits = zero, zero, zero, zero, zero
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        logit = (min_distance - pairs.distance) * scale
        counts += pairs.positive
        positive_logits += tl.where(pairs.positive, logit, 0.0)
        positive_exps += tl.where(pairs.positive, exp(logit), 0.0)
        negative_exps += tl.where(pairs.negative, exp(logit), 0.0)
        weighted_logits += tl.where(pairs.positive | pairs.negative, exp(logit) * logit, 0.0)
    count, positive_sum, negative_sum = tl.sum(counts), tl.sum(positive_exps), tl.sum(negative_exps)

    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        exp_logit = exp((min_distance - pairs.distance) * scale)
        # The result is `scale * (1 / count - softmax)` for a positive, and `-scale * softmax` for a negative.
        gradient = tl.where(pairs.positive, (negative_sum + (positive_sum - exp_logit * count)) / count, -exp_logit)
        gradient *= scale / (positive_sum + negative_sum)
        add_gradient(row, pairs.column, gradient, (pairs.positive | pairs.negative) & (count > 0), tile)
    # The nearest candidate's exponential is exactly 1. If it is a positive, `log1p` preserves a tiny `negative_sum`.
    loss = tl.where(count > 0, log1p(negative_sum + (positive_sum - 1)) - tl.sum(positive_logits) / count, 0.0)
    # With respect to log(temperature), the derivative of a logit is `-logit`, and that of the logsumexp is
    # `-expected_logit`: the negated mean logit under the softmax.
    expected_logit = tl.sum(weighted_logits) / (positive_sum + negative_sum)
    grad_log_temperature = tl.where(count > 0, tl.sum(positive_logits) / count - expected_logit, 0.0)
    sums = TemperatureSums(loss, loss > 0 if options.count_nonzero else count > 0, grad_log_temperature)
    return finalize_sums(sums, scale, options)


SPECS = make_temperature_specs(supcon)
