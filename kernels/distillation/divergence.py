"""The per-class terms of the divergences between the student's softmax s and the teacher's softmax t.

With the mixture m = beta t + (1 - beta) s:

                 loss                                   temperature * gradient with respect to the student's logits
    forward KL   KL(t, s)                               s - t
    reverse KL   KL(s, t)                               s (q - sum(s q)), with q = log(s / t)
    mixture      beta KL(t, m) + (1 - beta) KL(s, m)    s (q - sum(s q)), with q = (1 - beta) log(s / m)

For a student within 1e-3 of its teacher the loss is about 1e-6, which is the rounding error of one float32
log-probability. So no two log-probabilities are ever subtracted. log(t / s) comes from the exact difference of the
logits, and KL(p, m) is the sum of p log(p / m) - (p - m), whose terms are nonnegative and so cannot cancel.
"""

import math
from typing import NamedTuple

from fusedloss.kernels.common.math import INF, exp, log1p_from_sum
from fusedloss.kernels.runtime.language import tl, triton

SERIES_LIMIT = tl.constexpr(0.5)  # functions of a log ratio of smaller magnitude are computed by Taylor series


class DivergenceOptions(NamedTuple):
    beta: float = 0.0  # 0 selects forward KL, 1 reverse KL, and a value between them the mixture
    temperature: float = 1.0  # divides both models' logits
    hard_weight: float = 0.0  # the weight of the student's cross-entropy with the target, at temperature 1


class DivergenceParams(NamedTuple):
    """`DivergenceOptions` as a kernel argument."""

    inverse_temperature: float
    hard_weight: float | None  # None instead of 0, so that the cross-entropy is not compiled
    teacher_weight: float  # beta
    student_weight: float  # 1 - beta
    log_student_weight: float
    saturation_log_ratio: float  # if log(t / s) is at least this, m equals beta t to float32's precision
    is_forward_kl: tl.constexpr
    is_reverse_kl: tl.constexpr


def make_divergence_params(options: DivergenceOptions) -> DivergenceParams:
    beta = options.beta
    return DivergenceParams(
        inverse_temperature=1 / options.temperature,
        hard_weight=options.hard_weight or None,
        teacher_weight=beta,
        student_weight=1 - beta,
        log_student_weight=math.log1p(-beta) if beta < 1 else 0.0,
        saturation_log_ratio=17 - math.log(max(beta, 1e-30)),
        is_forward_kl=tl.constexpr(beta == 0),
        is_reverse_kl=tl.constexpr(beta == 1),
    )


class StudentTeacherPair(NamedTuple):
    student: tl.tensor
    teacher: tl.tensor


@triton.jit
def _subtract_exactly(pair: StudentTeacherPair) -> tuple[tl.tensor, tl.tensor]:
    """Return `pair.teacher - pair.student` as a rounded value and its exact remainder (Knuth's two-sum)."""
    rounded = pair.teacher - pair.student
    virtual_student = pair.teacher - rounded
    return rounded, (pair.teacher - (rounded + virtual_student)) + (virtual_student - pair.student)


@triton.jit
def compute_pair_exponentials(
    params: DivergenceParams, logits: StudentTeacherPair, maxima: StudentTeacherPair
) -> tuple[StudentTeacherPair, tl.tensor]:
    """Return exp((`logits` - `maxima`) / temperature) for both models, and log(teacher's value / student's value).

    The log ratio is NaN where both logits are -inf. Such a class's term and probability difference are still 0. Its q
    may be NaN, so it must be weighted with `multiply_by_probability`.
    """
    student, teacher = logits.student - maxima.student, logits.teacher - maxima.teacher
    logits_hi, logits_lo = _subtract_exactly(logits)
    maxima_hi, maxima_lo = _subtract_exactly(maxima)
    difference = (logits_hi - maxima_hi) + (logits_lo - maxima_lo)
    difference = tl.where(tl.abs(difference) < INF, difference, teacher - student)
    scale = params.inverse_temperature
    return StudentTeacherPair(exp(student * scale), exp(teacher * scale)), difference * scale


@triton.jit
def subtract_probabilities(p: StudentTeacherPair, log_ratio: tl.tensor) -> tl.tensor:
    """Return `p.teacher - p.student` without cancellation, given `log_ratio` = log(p.teacher / p.student)."""
    x = log_ratio
    expm1 = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(tl.abs(x) < SERIES_LIMIT, p.student * expm1, p.teacher - p.student)


@triton.jit
def multiply_by_probability(p: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Return `p * value`, or 0 where `p` is 0, even if `value` is infinite or NaN."""
    return tl.where(p == 0, 0.0, p * value)


@triton.jit
def _compute_kl_term(p: tl.tensor, m: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    """Return p log(p / m) - (p - m), given `log_ratio` = log(p / m)."""
    x = log_ratio
    series = 1 / 2 + x * (1 / 3 + x * (1 / 8 + x * (1 / 30 + x * (1 / 144 + x * (1 / 840 + x * (1 / 5760))))))
    return tl.where(tl.abs(x) < SERIES_LIMIT, m * (x * x * series), multiply_by_probability(p, x) - (p - m))


@triton.jit
def _compute_mixture_log_ratios(
    params: DivergenceParams, log_ratio: tl.tensor, is_far: tl.tensor
) -> tuple[StudentTeacherPair, tl.tensor]:
    """Return the pair log(s / m), log(t / m), and also log(s / m) minus a per-row constant. `log_ratio` is log(t / s).

    The gradient depends only on how log(s / m) varies along the row. It varies around 0 for a student near its teacher,
    and around -log(1 - beta) in a row with `is_far`, where s and t barely overlap. Omitting that constant preserves the
    precision of the variation.
    """
    clamped = tl.minimum(log_ratio, params.saturation_log_ratio)
    ratio, odds = exp(clamped), params.teacher_weight / params.student_weight
    # m / s is (1 - beta) (1 + x) in a row with `is_far`, and 1 + x in any other.
    x = tl.where(
        is_far, odds * ratio, params.teacher_weight * subtract_probabilities(StudentTeacherPair(1.0, ratio), clamped)
    )
    one_plus_x = tl.where(is_far, 1.0 + x, params.student_weight + params.teacher_weight * ratio)
    log1p_x, constant = log1p_from_sum(one_plus_x, x), tl.where(is_far, params.log_student_weight, 0.0)
    student_variation = -log1p_x - tl.maximum(log_ratio - params.saturation_log_ratio, 0.0)
    return StudentTeacherPair(student_variation - constant, clamped - log1p_x - constant), student_variation


@triton.jit
def compute_class_terms(
    params: DivergenceParams, p: StudentTeacherPair, log_ratio: tl.tensor, is_far: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each class's term of the divergence, and its q up to a per-row constant. Forward KL does not use q.

    `p` holds the probabilities, and `log_ratio` is log(t / s). `is_far` marks the rows in which s and t barely overlap.
    """
    q = -log_ratio
    if params.is_forward_kl:
        term = _compute_kl_term(p.teacher, p.student, log_ratio)
    elif params.is_reverse_kl:
        term = _compute_kl_term(p.student, p.teacher, q)
    else:
        mixture_log_ratios, student_variation = _compute_mixture_log_ratios(params, log_ratio, is_far)
        m = params.teacher_weight * p.teacher + params.student_weight * p.student
        term = params.teacher_weight * _compute_kl_term(p.teacher, m, mixture_log_ratios.teacher)
        term += params.student_weight * _compute_kl_term(p.student, m, mixture_log_ratios.student)
        q = params.student_weight * student_variation
    return term, q
