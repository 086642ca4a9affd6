"""The loops over rows of both models' logits, in the tiles of cross_entropy/rows.py.

`compute_softmax_stats` is the first pass, which normalizes the two softmaxes. `compute_divergence_and_gradient` then
sums the divergence, stores the gradient, or does both in one pass. The symbols s, t and q are those of divergence.py.
"Hard" refers to the student's cross-entropy with the target, which is taken at temperature 1.
"""

from typing import NamedTuple

from fusedloss.kernels.common.math import INF, LOWEST, exp, log1p, log1p_from_sum
from fusedloss.kernels.common.softmax import scale_and_cap_backward
from fusedloss.kernels.common.strided import StridedView
from fusedloss.kernels.cross_entropy.rows import (
    ColumnBlock,
    CrossEntropyProblem,
    RowBlock,
    get_body_columns,
    get_edge_columns,
    get_element_ptr,
    get_load_mask,
)
from fusedloss.kernels.distillation.divergence import (
    DivergenceParams,
    StudentTeacherPair,
    compute_class_terms,
    compute_pair_exponentials,
    multiply_by_probability,
    subtract_probabilities,
)
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX


class DistillationProblem(NamedTuple):
    """Both models' logits, as a kernel argument.

    Any logit scale and softcap are already applied. Only the gradient uses those in `student.params`.
    """

    student: CrossEntropyProblem
    teacher: StridedView  # (row_count, column_count), floating point
    divergence: DivergenceParams
    tuple_fix: int = TRITON_36_TUPLE_FIX


class _OnlineSoftmaxPair(NamedTuple):
    """The running state of both models' online softmaxes. The sums are of `compute_pair_exponentials`' results."""

    student_max: tl.tensor
    teacher_max: tl.tensor
    student_sum: tl.tensor
    teacher_sum: tl.tensor
    sum_difference: tl.tensor  # teacher_sum - student_sum, accumulated separately to avoid cancellation
    hard_sum: tl.tensor  # the student's sum at temperature 1, without the target
    square_sum: tl.tensor  # the sum of student * student
    product_sum: tl.tensor  # the sum of student * teacher


class RowSoftmaxStats(NamedTuple):
    """The per-row values that convert logits to probabilities."""

    student_max: tl.tensor
    teacher_max: tl.tensor
    student_max_probability: tl.tensor  # 1 / student_sum
    teacher_max_probability: tl.tensor  # 1 / teacher_sum
    log_sum_ratio: tl.tensor  # log(teacher_sum / student_sum)
    hard_max_probability: tl.tensor  # the student's largest probability at temperature 1
    hard_grad_target: tl.tensor  # the cross-entropy's gradient with respect to the target's logit
    overlap: tl.tensor  # sum(s t) / sum(s s), for a mixture: 1 near the teacher, and 0 far from it


class DivergenceSums(NamedTuple):
    """Sums over a row's classes.

    A class with over 3/4 of the student's probability is dominant, and is summed separately. The entropy and that
    class's gradient are then computed from the small remainder, instead of by subtracting numbers near 1.
    """

    divergence: tl.tensor
    mean_gap: tl.tensor  # the sum of s (student_max - logit)
    non_dominant_probability: tl.tensor  # the sum of s, without any dominant class
    non_dominant_q: tl.tensor  # the sum of s q, without any dominant class
    dominant_q: tl.tensor  # s q of the dominant class, or 0


class DivergenceGradState(NamedTuple):
    """The per-row values that the gradient needs in addition to `RowSoftmaxStats`. Forward KL needs none."""

    mean_q: tl.tensor  # sum(s q)
    grad_dominant: tl.tensor  # s (q - mean_q) of the dominant class


@triton.jit
def _load_logits(
    problem: DistillationProblem, rows: RowBlock, columns: ColumnBlock, alignment: tl.constexpr
) -> StudentTeacherPair:
    """Return both models' logits as float32, with -inf for masked elements."""
    mask = get_load_mask(rows, columns)
    student = tl.load(get_element_ptr(problem.student.logits, rows, columns.column, alignment), mask, -INF)
    teacher = tl.load(get_element_ptr(problem.teacher, rows, columns.column, alignment), mask, -INF)
    return StudentTeacherPair(student.to(tl.float32), teacher.to(tl.float32))


@triton.jit
def _count_columns_to_load(problem: DistillationProblem, rows: RowBlock, tile: tl.constexpr) -> tl.tensor:
    """Return the class count, or 0 if the tile is a single ignored row."""
    return (
        tl.where(rows.is_valid, problem.student.column_count, 0) if tile.block_m == 1 else problem.student.column_count
    )


@triton.jit
def _sum_keep_dims(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis, keep_dims=True)


@triton.jit
def _rescale_softmax_pair(
    params: DivergenceParams, state: _OnlineSoftmaxPair, maxima: StudentTeacherPair
) -> _OnlineSoftmaxPair:
    """Return `state` relative to `maxima`, which are at least its current maxima."""
    factor, log_ratio = compute_pair_exponentials(
        params, StudentTeacherPair(state.student_max, state.teacher_max), maxima
    )
    # The new `sum_difference` can be factored in two ways. Use the one in which no term exceeds the new sums.
    other_sum = tl.where(factor.teacher < factor.student, state.student_sum, state.teacher_sum)
    return _OnlineSoftmaxPair(
        maxima.student,
        maxima.teacher,
        state.student_sum * factor.student,
        state.teacher_sum * factor.teacher,
        state.sum_difference * tl.minimum(factor.student, factor.teacher)
        + other_sum * subtract_probabilities(factor, log_ratio),
        state.hard_sum if params.hard_weight is None else state.hard_sum * exp(state.student_max - maxima.student),
        state.square_sum * (factor.student * factor.student),
        state.product_sum * (factor.student * factor.teacher),
    )


@triton.jit
def _update_softmax_pair(
    problem: DistillationProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    state: _OnlineSoftmaxPair,
    alignment: tl.constexpr,
) -> _OnlineSoftmaxPair:
    """Return the per-lane `state` with the logits of `columns` added."""
    logits = _load_logits(problem, rows, columns, alignment)
    maxima = StudentTeacherPair(
        tl.maximum(state.student_max, tl.max(logits.student, 2, keep_dims=True)),
        tl.maximum(state.teacher_max, tl.max(logits.teacher, 2, keep_dims=True)),
    )
    state = _rescale_softmax_pair(problem.divergence, state, maxima)
    e, log_ratio = compute_pair_exponentials(problem.divergence, logits, maxima)
    hard_sum = state.hard_sum
    if problem.divergence.hard_weight is not None:
        hard_sum += _sum_keep_dims(tl.where(columns.is_target, 0.0, exp(logits.student - maxima.student)), 2)
    return _OnlineSoftmaxPair(
        maxima.student,
        maxima.teacher,
        state.student_sum + _sum_keep_dims(e.student, 2),
        state.teacher_sum + _sum_keep_dims(e.teacher, 2),
        state.sum_difference + _sum_keep_dims(subtract_probabilities(e, log_ratio), 2),
        hard_sum,
        state.square_sum + _sum_keep_dims(e.student * e.student, 2),
        state.product_sum + _sum_keep_dims(e.student * e.teacher, 2),
    )


@triton.jit
def compute_softmax_stats(
    problem: DistillationProblem, rows: RowBlock, tile: tl.constexpr
) -> tuple[RowSoftmaxStats, tl.tensor]:
    """Return the statistics of `rows`, and the student's cross-entropy, which is 0 without a `hard_weight`.

    Each result is (block_m, 1, 1).
    """
    zero = tl.full([tile.block_m, tile.lane_count, 1], 0, tl.float32)
    state = _OnlineSoftmaxPair(zero + LOWEST, zero + LOWEST, zero, zero, zero, zero, zero, zero)
    for start in range(0, _count_columns_to_load(problem, rows, tile), tile.block_n):
        state = _update_softmax_pair(problem, rows, get_body_columns(rows, start, tile), state, tile.body_alignment)
    for step in tl.static_range(tl.constexpr(tile.edge_steps)):
        state = _update_softmax_pair(problem, rows, get_edge_columns(problem.student, rows, step, tile), state, 1)

    # Merge the lanes.
    maxima = StudentTeacherPair(
        tl.max(state.student_max, 1, keep_dims=True), tl.max(state.teacher_max, 1, keep_dims=True)
    )
    state = _rescale_softmax_pair(problem.divergence, state, maxima)
    inverse_student_sum = 1.0 / _sum_keep_dims(state.student_sum, 1)
    teacher_sum = _sum_keep_dims(state.teacher_sum, 1)
    log_sum_ratio = log1p_from_sum(
        teacher_sum * inverse_student_sum, _sum_keep_dims(state.sum_difference, 1) * inverse_student_sum
    )
    cross_entropy = tl.full([tile.block_m, 1, 1], 0, tl.float32)
    hard_max_probability, hard_grad_target = cross_entropy, cross_entropy
    if problem.divergence.hard_weight is not None:
        target_logit = tl.load(get_element_ptr(problem.student.logits, rows, rows.target), rows.is_valid, 0.0)
        gap, non_target_sum = maxima.student - target_logit.to(tl.float32), _sum_keep_dims(state.hard_sum, 1)
        sum_exp = non_target_sum + exp(-gap)
        cross_entropy = tl.where(gap == 0, log1p(non_target_sum), tl.log(sum_exp) + gap)
        hard_max_probability, hard_grad_target = 1.0 / sum_exp, -non_target_sum / sum_exp
    overlap = tl.full([tile.block_m, 1, 1], 1, tl.float32)
    if not (problem.divergence.is_forward_kl or problem.divergence.is_reverse_kl):
        product_sum = _sum_keep_dims(state.product_sum, 1)
        overlap = product_sum / (_sum_keep_dims(state.square_sum, 1) * teacher_sum * inverse_student_sum)
    stats = RowSoftmaxStats(
        maxima.student,
        maxima.teacher,
        inverse_student_sum,
        1.0 / teacher_sum,
        log_sum_ratio,
        hard_max_probability,
        hard_grad_target,
        overlap,
    )
    return stats, cross_entropy


@triton.jit
def _has_dominant_class(stats: RowSoftmaxStats) -> tl.tensor:
    return stats.student_max_probability > 0.75


@triton.jit
def _process_column_block(
    problem: DistillationProblem,
    rows: RowBlock,
    columns: ColumnBlock,
    stats: RowSoftmaxStats,
    sums: DivergenceSums,
    grad_logits: StridedView,
    grad_state: DivergenceGradState,
    grad_scale: tl.tensor,
    alignment: tl.constexpr,
) -> tuple[DivergenceSums, tl.tensor]:
    """Add `columns` to the per-lane `sums`, and store their gradient unless `grad_logits` is None.

    Return the new sums, and each lane's sum of the stored gradient's rounding errors.
    """
    logits = _load_logits(problem, rows, columns, alignment)
    e, log_ratio = compute_pair_exponentials(
        problem.divergence, logits, StudentTeacherPair(stats.student_max, stats.teacher_max)
    )
    p = StudentTeacherPair(e.student * stats.student_max_probability, e.teacher * stats.teacher_max_probability)
    log_ratio -= stats.log_sum_ratio
    gap = stats.student_max - logits.student
    is_dominant = (gap == 0) & _has_dominant_class(stats)
    term, q = compute_class_terms(problem.divergence, p, log_ratio, stats.overlap < 0.25)
    weighted_q = multiply_by_probability(p.student, q)
    sums = DivergenceSums(
        sums.divergence + _sum_keep_dims(term, 2),
        sums.mean_gap + _sum_keep_dims(multiply_by_probability(p.student, gap), 2),
        sums.non_dominant_probability + _sum_keep_dims(tl.where(is_dominant, 0.0, p.student), 2),
        sums.non_dominant_q + _sum_keep_dims(tl.where(is_dominant, 0.0, weighted_q), 2),
        sums.dominant_q + _sum_keep_dims(tl.where(is_dominant, weighted_q, 0.0), 2),
    )
    rounding_error = 0.0
    if grad_logits is not None:
        if problem.divergence.is_forward_kl:
            grad_logit = -subtract_probabilities(p, log_ratio)
        else:
            grad_non_dominant = multiply_by_probability(p.student, q - grad_state.mean_q)
            grad_logit = tl.where(is_dominant, grad_state.grad_dominant, grad_non_dominant)
        grad_logit *= problem.divergence.inverse_temperature
        if problem.divergence.hard_weight is not None:
            grad_hard = tl.where(columns.is_target, stats.hard_grad_target, exp(-gap) * stats.hard_max_probability)
            grad_logit += problem.divergence.hard_weight * grad_hard
        grad_raw_logit = scale_and_cap_backward(problem.student.params, logits.student, grad_logit * grad_scale)
        grad_raw_logit = tl.where(rows.is_valid, grad_raw_logit, 0.0)
        rounded = grad_raw_logit.to(grad_logits.data.dtype.element_ty)
        tl.store(get_element_ptr(grad_logits, rows, columns.column, alignment), rounded, columns.mask)
        rounding_error = _sum_keep_dims(rounded.to(tl.float32) - grad_raw_logit, 2)
    return sums, rounding_error


@triton.jit
def compute_divergence_and_gradient(
    problem: DistillationProblem,
    rows: RowBlock,
    stats: RowSoftmaxStats,
    grad_logits: StridedView,
    grad_state: DivergenceGradState,
    grad_scale: tl.tensor,
    tile: tl.constexpr,
) -> tuple[DivergenceSums, tl.tensor]:
    """Store the gradient of `rows`, times `grad_scale`, in `grad_logits` unless that is None.

    Return each row's sums, and the sum of its stored gradient's rounding errors. The compiler eliminates the results
    that the caller does not use.
    """
    zero = tl.full([tile.block_m, tile.lane_count, 1], 0, tl.float32)
    sums, rounding_error = DivergenceSums(zero, zero, zero, zero, zero), zero
    column_count = _count_columns_to_load(problem, rows, tile)
    for start in range(0, column_count, tile.block_n):
        body = get_body_columns(rows, start, tile)
        sums, body_error = _process_column_block(
            problem, rows, body, stats, sums, grad_logits, grad_state, grad_scale, tile.body_alignment
        )
        rounding_error += body_error
    for step in tl.static_range(tl.constexpr(tile.edge_steps)):
        edge = get_edge_columns(problem.student, rows, step, tile)
        sums, edge_error = _process_column_block(
            problem, rows, edge, stats, sums, grad_logits, grad_state, grad_scale, 1
        )
        rounding_error += edge_error
    if grad_logits is not None:
        # Zero the body of an ignored row, which the first loop skipped.
        for start in range(0, problem.student.column_count - column_count, tile.block_n):
            skipped = get_body_columns(rows, start, tile)
            tl.store(get_element_ptr(grad_logits, rows, skipped.column, tile.body_alignment), 0.0, skipped.mask)
    row_sums = DivergenceSums(
        _sum_keep_dims(sums.divergence, 1),
        _sum_keep_dims(sums.mean_gap, 1),
        _sum_keep_dims(sums.non_dominant_probability, 1),
        _sum_keep_dims(sums.non_dominant_q, 1),
        _sum_keep_dims(sums.dominant_q, 1),
    )
    return row_sums, _sum_keep_dims(rounding_error, 1)


@triton.jit
def compute_grad_state(stats: RowSoftmaxStats, sums: DivergenceSums) -> DivergenceGradState:
    # This is s (q - mean_q), with `non_dominant_probability` substituted for 1 - s.
    grad_dominant = (
        sums.dominant_q * sums.non_dominant_probability - sums.non_dominant_q * stats.student_max_probability
    )
    return DivergenceGradState(sums.non_dominant_q + sums.dominant_q, grad_dominant)


@triton.jit
def compute_student_entropy(params: DivergenceParams, stats: RowSoftmaxStats, sums: DivergenceSums) -> tl.tensor:
    log_max_probability = tl.where(
        _has_dominant_class(stats), log1p(-sums.non_dominant_probability), tl.log(stats.student_max_probability)
    )
    return sums.mean_gap * params.inverse_temperature - log_max_probability
