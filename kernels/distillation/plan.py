"""Chooses the number of tokens whose logits `linear_distillation_loss` stores at a time, within a memory budget."""

import functools

from fusedloss.kernels.chunked_linear.plan import (
    MIB,
    ChunkPlan,
    LinearWorkload,
    estimate_allocated_bytes,
    estimate_peak_bytes,
    list_chunk_plans,
    make_workspace_error,
)
from fusedloss.kernels.common.matmul import round_up_to_16

DEFAULT_BUDGET = 1331 * MIB  # 1.3 GiB: a chunk of 1024 tokens with 128,256 classes


def _estimate_distillation_peak_bytes(student: LinearWorkload, teacher: LinearWorkload, plan: ChunkPlan) -> int:
    """Return the bytes of both heads' scratch memory, which has no per-tile statistics, and of their float32 logits."""
    student_bytes = estimate_peak_bytes(student._replace(tile_stat_count=0), plan, is_single_pass=True)
    teacher_bytes = estimate_peak_bytes(teacher._replace(tile_stat_count=0), plan, is_single_pass=True)
    logits_bytes = estimate_allocated_bytes(4 * plan.chunk_size * round_up_to_16(plan.slice_size))
    return student_bytes + teacher_bytes + 2 * logits_bytes


@functools.lru_cache(1024)
def plan_distillation_chunks(
    student: LinearWorkload, teacher: LinearWorkload, budget: int | None, unused_class_count: int
) -> ChunkPlan:
    """Return the plan with the largest chunk that fits in `budget` bytes.

    None means `DEFAULT_BUDGET`, which excludes copies of the weights and a float32 sum of the weight gradient.
    The student's weight and bias have `unused_class_count` more rows than `student.class_count`.
    """
    plans = list_chunk_plans(student)

    def estimate_bytes(plan: ChunkPlan) -> int:
        # The unused classes' rows of the float32 gradient sums, and of a copy of the bias.
        unused_class_bytes = 4 * student.hidden_size * plan.has_float32_weight_sum + 8
        return _estimate_distillation_peak_bytes(student, teacher, plan) + unused_class_count * unused_class_bytes

    if budget is not None:
        for plan in plans:
            if estimate_bytes(plan) <= budget:
                return plan
        raise make_workspace_error(student, budget, min(map(estimate_bytes, plans)))

    def fits_default_budget(plan: ChunkPlan) -> bool:
        workloads = student._replace(copies_weight=False), teacher._replace(copies_weight=False)
        plan = plan._replace(has_float32_weight_sum=False)
        return _estimate_distillation_peak_bytes(*workloads, plan) <= DEFAULT_BUDGET

    largest = next(filter(fits_default_budget, plans), plans[-1])
    if not largest.has_float32_weight_sum:
        return largest
    # The smallest chunk that needs no float32 sum exceeds the budget, but may take less memory than that sum.
    plans_without_sum = [plan for plan in plans if not plan.has_float32_weight_sum]
    return min([largest, *plans_without_sum[-1:]], key=estimate_bytes)
