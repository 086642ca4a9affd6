"""The statistics that some losses return."""

from typing import NamedTuple

from torch import Tensor


class TokenStats(NamedTuple):
    """Per-token values, with the targets' shape. For an ignored token, `prediction` is -1 and the others are 0."""

    log_prob: Tensor  # of the target
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor  # the first class with the largest logit; the only field without a gradient


class LossStats(NamedTuple):
    """Device scalars without gradients: a count, and unweighted float32 means, which are 0 if that count is 0."""

    tokens: Tensor  # int64: the number of non-ignored tokens
    cross_entropy: Tensor  # without smoothing, weights or z-loss, so its exponential is the perplexity
    z_loss: Tensor  # the mean of `z_loss * logsumexp**2`
    accuracy: Tensor  # the fraction of tokens whose target is the first class with the largest logit
    entropy: Tensor


class DistillationStats(NamedTuple):
    """One float32 value for each token, without gradients, and 0 where the token is ignored."""

    divergence: Tensor  # the token's loss without the `hard_weight` term
    entropy: Tensor  # of the student's softmax, at the temperature


class TripletStats(NamedTuple):
    """Statistics of the triplets that `batch_hard_triplet_loss` mined: device scalars without gradients."""

    valid: Tensor  # int64: the number of mined triplets
    active: Tensor  # int64: the number of those with a positive loss
    positive_distance: Tensor  # float32: the mean anchor-positive distance of the valid triplets
    negative_distance: Tensor  # float32: their mean anchor-negative distance


class BatchAllStats(NamedTuple):
    """Statistics of the triplets that `batch_all_triplet_loss` selected: device scalars without gradients."""

    valid: Tensor  # the number of triplets that the option `triplets` selects
    active: Tensor  # the number of those with a positive loss
    positive_distance: Tensor  # the mean over the selected triplets
    negative_distance: Tensor
    # These counts cover all triplets, selected or not. d_ap and d_an are the anchor-positive and -negative distances.
    easy: Tensor  # neither semihard nor hard
    semihard: Tensor  # d_ap < d_an < d_ap + margin
    hard: Tensor  # d_an <= d_ap
