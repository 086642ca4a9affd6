"""The divergence between two softmaxes, accurate in float32 even where they are nearly equal.

For a student within 1e-3 of its teacher the divergence is about 1e-6, the rounding error of one float32
log-probability. So `log(t / s)` comes from the difference of the logits, and `KL(p, m)` is summed over the terms
`p * log(p / m) - (p - m)`, which are never negative and so cannot cancel.

`s` and `t` are the student's and the teacher's softmax. `p` is either of them, and `m` is the other or their mixture.
"""

import math

import torch
from torch import Tensor

# The Taylor coefficients of (x * exp(x) - expm1(x)) / x**2.
_SERIES = [1 / (math.factorial(power) * (power + 2)) for power in range(7)]
_SERIES_LIMITS = {torch.float32: 0.5, torch.float64: 0.02}  # the |x| below which `_SERIES` has the dtype's precision


def compute_divergence(logits: Tensor, teacher_logits: Tensor, beta: float, temperature: float) -> Tensor:
    """Return each row's divergence, as `distillation_loss` defines it. `teacher_logits` is a constant."""
    student, teacher, log_ratio = _compute_softmaxes(logits, teacher_logits, temperature)
    if beta == 0:
        return _compute_kl(teacher, student, log_ratio)
    if beta == 1:
        return _compute_kl(student, teacher, -log_ratio)
    mixture = beta * teacher + (1 - beta) * student
    teacher_kl = _compute_kl(teacher, mixture, -_compute_log_mixture(-log_ratio, 1 - beta, beta))
    student_kl = _compute_kl(student, mixture, -_compute_log_mixture(log_ratio, beta, 1 - beta))
    return beta * teacher_kl + (1 - beta) * student_kl


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of each row's softmax."""
    log_probs = logits.log_softmax(-1)
    return -_weight_by_probability(log_probs.exp(), log_probs).sum(-1)


def _compute_softmaxes(logits: Tensor, teacher_logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the student's softmax `s`, the teacher's `t`, and `log(t / s)`, which is 0 where both logits are -inf."""
    student_max, teacher_max = logits.detach().amax(-1, keepdim=True), teacher_logits.amax(-1, keepdim=True)
    student, teacher = (
        ((logits - student_max) / temperature).exp(),
        ((teacher_logits - teacher_max) / temperature).exp(),
    )
    student_sum, teacher_sum = student.sum(-1, keepdim=True), teacher.sum(-1, keepdim=True)

    high, low = _subtract_exactly(teacher_logits, logits)
    max_high, max_low = _subtract_exactly(teacher_max, student_max)
    log_ratio = ((high - max_high) + (low - max_low)) / temperature - (teacher_sum / student_sum).log()
    is_masked = logits.isneginf() & teacher_logits.isneginf()
    return student / student_sum, teacher / teacher_sum, log_ratio.masked_fill(is_masked, 0)


def _subtract_exactly(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return `left - right`, and its rounding error as a constant (Knuth's two-sum)."""
    difference = left - right
    left, right, rounded = left.detach(), right.detach(), difference.detach()
    subtracted = left - rounded
    return difference, ((left - (rounded + subtracted)) + (subtracted - right)).nan_to_num(0, 0, 0)


def _compute_log_mixture(log_ratio: Tensor, weight: float, complement: float) -> Tensor:
    """Return `log(weight * exp(log_ratio) + complement)`, where `weight + complement` is 1."""
    is_small = log_ratio.abs() < 0.5
    small_result = (weight * log_ratio.where(is_small, 0).expm1()).log1p()
    large_result = torch.logaddexp(log_ratio + math.log(weight), log_ratio.new_full((), math.log(complement)))
    return small_result.where(is_small, large_result)


def _compute_kl(p: Tensor, m: Tensor, log_ratio: Tensor) -> Tensor:
    """Return `KL(p, m)` for each row, given `log(p / m)`.

    With `x = log(p / m)`, a term is `m * (x * exp(x) - expm1(x))`. That cancels for small `x`, which uses `_SERIES`.
    """
    is_small = log_ratio.abs() < _SERIES_LIMITS[log_ratio.dtype]
    x = log_ratio.where(is_small, 0)
    series = x * _SERIES[-1]
    for coefficient in reversed(_SERIES[:-1]):
        series = x * (series + coefficient)
    return (m * x * series).where(is_small, _weight_by_probability(p, log_ratio) - (p - m)).sum(-1)


def _weight_by_probability(probabilities: Tensor, values: Tensor) -> Tensor:
    """Return `probabilities * values`, which is 0 at a probability of 0 even if the value is infinite."""
    return probabilities * values.masked_fill(probabilities == 0, 0)
