"""NT-Xent: for each positive, `-log softmax(-distance / temperature)` over that positive and all negatives.

Logits are relative to that of the nearest negative, so the negatives' exponentials sum to at least 1.
"""

from fusedloss.kernels.all_pairs.anchor_loss import AnchorSums, Row, add_gradient, load_pairs
from fusedloss.kernels.all_pairs.exp_sums import find_hardest_distances
from fusedloss.kernels.all_pairs.temperature import (
    FloatTemperature,
    TemperatureSums,
    finalize_sums,
    get_logit_scale,
    make_temperature_specs,
)
from fusedloss.kernels.common.math import exp, reciprocal_or_zero, softplus_and_sigmoid
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def nt_xent(
    row: Row, parameters: FloatTemperature, options: tl.constexpr, tile: tl.constexpr
) -> AnchorSums | TemperatureSums:
    min_distance = find_hardest_distances(row, tile)[1]
    scale, zero = get_logit_scale(parameters, options), tl.full([tile.width], 0, tl.float32)
    negative_exps, weighted_logits = zero, zero
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        logit = (min_distance - pairs.distance) * scale
        negative_exps += tl.where(pairs.negative, exp(logit), 0.0)
        weighted_logits += tl.where(pairs.negative, exp(logit) * logit, 0.0)
    negative_sum = tl.sum(negative_exps)
    negative_logsumexp, expected_logit = tl.log(negative_sum), tl.sum(weighted_logits) / negative_sum

    losses, counts, sigmoids, grad_log_temperature = zero, zero, zero, zero
    for start in range(row.first, row.end, tile.width):
        pairs = load_pairs(row, start, tile.width)
        logit = (min_distance - pairs.distance) * scale
        has_term = pairs.positive & (negative_sum != 0)  # without negatives, the loss is 0
        term, sigmoid, _, _ = softplus_and_sigmoid(negative_logsumexp - logit)
        add_gradient(row, pairs.column, sigmoid * scale, has_term, tile)
        losses += tl.where(has_term, term, 0.0)
        counts += pairs.positive
        sigmoids += tl.where(has_term, sigmoid, 0.0)
        # With respect to log(temperature), the derivative of a logit is `-logit`, and that of `negative_logsumexp` is
        # `-expected_logit`: the negated mean logit under the negatives' softmax.
        grad_log_temperature += tl.where(has_term, sigmoid * (logit - expected_logit), 0.0)

    negative_factor = tl.sum(sigmoids) * scale * reciprocal_or_zero(negative_sum)
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        gradient = -negative_factor * exp((min_distance - pairs.distance) * scale)
        add_gradient(row, pairs.column, gradient, pairs.negative, tile)
    return finalize_sums(TemperatureSums(tl.sum(losses), tl.sum(counts), tl.sum(grad_log_temperature)), scale, options)


SPECS = make_temperature_specs(nt_xent)
