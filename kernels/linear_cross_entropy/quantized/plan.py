"""Decides whether `tail="8bit"` quantizes a call, and chooses its chunk size within a memory budget.

The "exact" classes are those that stay in bfloat16; vocabulary.py chooses them on the device. The classes are never
sliced here. Instead, `ChunkPlan.slice_size` is the capacity of the exact classes' buffers: their maximum number.
"""

import functools

from fusedloss.kernels.chunked_linear.plan import (
    ChunkPlan,
    LinearWorkload,
    estimate_allocated_bytes,
    estimate_peak_bytes,
    list_efficient_chunk_plans,
    make_workspace_error,
)
from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.runtime.hardware import Hardware, cdiv
from fusedloss.kernels.runtime.language import triton
from fusedloss.kernels.runtime.thresholds import get_thresholds

CLASSES_PER_EXACT_CLASS = 16  # at least one class in this many stays in bfloat16
SAMPLE_ROW_COUNT = 1024  # rows from which each operand's mean and standard deviation are estimated
# The weight gradient sums over a chunk's tokens in Hopper's float8 accumulator, which has only 14 bits.
MAX_QUANTIZED_CHUNK_SIZE = 2048
_MAX_HIDDEN_SIZE = 2**31 // 127**2  # the longest int8 dot product that cannot overflow int32
_BYTES_PER_CLASS = 192  # the scales, the priorities, their sort, and all temporaries of `partition_vocabulary`


def _has_fast_8bit_matmuls(hardware: Hardware) -> bool:
    if hardware.has_tensor_memory:  # sm_103 has no int8 instruction that uses tensor memory
        return hardware.arch in (100, 110)
    if hardware.major == 12 and hardware.arch != 120:  # on these, Triton before 3.8 emulates float8 in float16
        return not triton.__version__.startswith(("3.6.", "3.7."))
    return True


def should_quantize(workload: LinearWorkload, hardware: Hardware) -> bool:
    """Return True if 8-bit matmuls make `workload` faster. The interpreter always quantizes, to test accuracy."""
    thresholds = get_thresholds()
    return hardware.backend == "interpreter" or (
        _has_fast_8bit_matmuls(hardware)
        and thresholds.quantized_min_tokens <= workload.token_count
        and workload.token_count <= thresholds.quantized_max_tokens_per_class * workload.class_count
        and workload.hidden_size >= thresholds.quantized_min_hidden_size
        and workload.class_count >= thresholds.quantized_min_classes
        and workload.token_count * workload.hidden_size * workload.class_count >= thresholds.quantized_min_products
    )


def get_min_exact_class_count(class_count: int) -> int:
    return cdiv(class_count, CLASSES_PER_EXACT_CLASS)


def _estimate_quantized_peak_bytes(workload: LinearWorkload, plan: ChunkPlan) -> int:
    """Return the peak scratch memory of the exact classes' three-matmul pass plus that of `QuantizedClasses`."""
    chunk_size, exact_capacity, block_n = plan.chunk_size, plan.slice_size, workload.tile.block_n
    exact_workload = workload._replace(class_count=exact_capacity, copies_weight=False)
    exact_bytes = estimate_peak_bytes(exact_workload, plan._replace(has_float32_weight_sum=False), is_single_pass=True)

    padded_hidden_size, padded_class_count = round_up_to_16(workload.hidden_size), round_up_to_16(workload.class_count)
    grad_itemsize = 2 if workload.has_16bit_weight_grad and not plan.has_float32_weight_sum else 4
    grad_row_bytes = workload.hidden_size * grad_itemsize * workload.needs_weight_grad
    stat_bytes = 4 * chunk_size * cdiv(workload.class_count + exact_capacity + block_n, block_n)
    return exact_bytes + estimate_allocated_bytes(
        _BYTES_PER_CLASS * (workload.class_count + block_n + workload.hidden_size),
        32 * workload.token_count,
        *[4 * SAMPLE_ROW_COUNT * padded_hidden_size] * 3,
        # The exact classes' weight and its gradient, and any float32 sum of the full gradient.
        2 * exact_capacity * padded_hidden_size,
        exact_capacity * grad_row_bytes,
        workload.class_count * grad_row_bytes * plan.has_float32_weight_sum,
        # The weight and a chunk's hidden states in int8, and their transposes in float8.
        workload.class_count * padded_hidden_size,
        chunk_size * padded_hidden_size,
        padded_hidden_size * padded_class_count * workload.needs_hidden_grad,
        padded_hidden_size * chunk_size * workload.needs_weight_grad,
        # The float8 exponentials and their transpose.
        chunk_size * padded_class_count * workload.needs_hidden_grad,
        chunk_size * padded_class_count * (workload.needs_weight_grad or workload.needs_bias_grad),
        *[stat_bytes] * (workload.tile_stat_count + 1),
    )


@functools.lru_cache(1024)
def _choose_chunk_plan(workload: LinearWorkload, budget: int | None) -> ChunkPlan:
    """Return the plan with the largest chunk that fits in `budget` bytes, or raise ValueError. None is no limit."""
    block_n = workload.tile.block_n
    # Every target may be a different class: counting the distinct ones would synchronize with the device.
    max_exact_count = max(get_min_exact_class_count(workload.class_count), workload.token_count)
    exact_capacity = min(workload.class_count, cdiv(max_exact_count, block_n) * block_n)
    max_chunk_size = min(workload.max_chunk_size, MAX_QUANTIZED_CHUNK_SIZE)
    plans = [
        plan._replace(slice_size=exact_capacity)
        for plan in list_efficient_chunk_plans(workload._replace(max_chunk_size=max_chunk_size))
    ]
    if budget is None:
        return plans[0]
    for plan in plans:
        if _estimate_quantized_peak_bytes(workload, plan) <= budget:
            return plan
    min_bytes = min(_estimate_quantized_peak_bytes(workload, plan) for plan in plans)
    raise make_workspace_error(workload, budget, min_bytes, "tail='8bit'")


def plan_quantized_pass(workload: LinearWorkload, hardware: Hardware, budget: int | None) -> ChunkPlan | None:
    """Return the plan for `run_quantized_pass`, or None if `workload` should run without quantization.

    The plan's `slice_size` is the maximum number of exact classes. Raise ValueError if `hardware` has no float8, or if
    no chunk fits in `budget`.
    """
    if not hardware.has_float8:
        gpu = hardware.arch if hardware.backend == "hip" else f"sm_{hardware.arch}"
        raise ValueError(
            f"tail is '8bit', which needs the float8 tensor cores of sm_89 or later, or gfx950, but this GPU is {gpu}"
        )
    if workload.token_count and workload.hidden_size <= _MAX_HIDDEN_SIZE and should_quantize(workload, hardware):
        return _choose_chunk_plan(workload, budget)
    return None
