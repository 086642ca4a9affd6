"""Chooses the chunk size (tokens) and the slice size (classes) of a call, within a memory budget.

__init__.py defines tile column and G.
"""

import functools
import math
from typing import NamedTuple

from fusedloss.kernels.common.matmul import MatmulTile, choose_split_k, count_tiles, round_up_to_16
from fusedloss.kernels.runtime.hardware import cdiv

MIB = 1 << 20
DEFAULT_BUDGET = 640 * MIB  # for `plan_full_vocabulary`
SLICED_BUDGET = 320 * MIB  # for `plan_slices`, whose plans gain little from more
MAX_ROUNDING_COUNT = 12  # a 16-bit weight gradient is rounded once per chunk; 12 roundings cost 0.5% in bfloat16

_BYTES_PER_TOKEN = 160  # the `TokenOrder`, and a loss's per-token statistics, coefficients and results


class LinearWorkload(NamedTuple):
    """Everything about a call that its plan depends on."""

    token_count: int
    hidden_size: int
    class_count: int
    itemsize: int  # of the matmuls' operands
    tile: MatmulTile
    copies_weight: bool  # to cast or align it
    copies_hidden: bool  # to apply the float16 token scales for the weight's gradient
    tile_stat_count: int  # float32 values that the epilogue stores for each token and tile column
    needs_hidden_grad: bool
    needs_weight_grad: bool
    needs_bias_grad: bool
    has_16bit_weight_grad: bool
    max_chunk_size: int  # in tokens; also limits the slice size of `plan_slices`
    fixed_bytes: int  # memory that the loss holds regardless of the plan
    default_budget: int  # in bytes, for `plan_full_vocabulary`


class ChunkPlan(NamedTuple):
    chunk_size: int  # tokens per chunk: a multiple of `tile.block_m`
    # Classes per slice: all of them, or a multiple of `tile.block_n`. linear_cross_entropy/quantized/plan.py stores
    # another count here: the maximum number of classes that are not quantized.
    slice_size: int
    has_float32_weight_sum: bool  # a 16-bit weight gradient is accumulated in a float32 buffer


def estimate_allocated_bytes(*sizes: int) -> int:
    """Return an upper bound on the memory of buffers of `sizes` bytes: PyTorch can add up to 1 MiB to a large one."""
    return sum(size + (MIB if size > MIB else 512) for size in sizes if size)


def estimate_peak_bytes(workload: LinearWorkload, plan: ChunkPlan, *, is_single_pass: bool) -> int:
    """Return an upper bound on the memory that `plan` needs beyond the inputs and their gradients.

    If `is_single_pass`, the tile statistics and the gradients' scratch are live together. Otherwise the statistics
    belong to an earlier pass.
    """
    weight_numel, block_n = workload.class_count * workload.hidden_size, workload.tile.block_n
    padded_hidden_size = round_up_to_16(workload.hidden_size)
    gathered_bytes = plan.chunk_size * padded_hidden_size * workload.itemsize
    gradient_padding_bytes = sum(
        estimate_allocated_bytes(size) - size
        for size in (4 * weight_numel * workload.needs_weight_grad, 4 * workload.token_count * workload.hidden_size)
    )
    buffer_bytes = estimate_allocated_bytes(
        _BYTES_PER_TOKEN * (workload.token_count + plan.chunk_size),
        workload.fixed_bytes,
        160 * workload.hidden_size,  # the weight's center
        16 * workload.class_count,  # the bias, its gradient and the class weights
        gathered_bytes,
        plan.slice_size * padded_hidden_size * workload.itemsize * workload.copies_weight,
    )
    base_bytes = 16384 + gradient_padding_bytes + buffer_bytes
    stats_bytes = workload.tile_stat_count * estimate_allocated_bytes(
        4 * plan.chunk_size * cdiv(workload.class_count, block_n)
    )
    if not (workload.needs_hidden_grad or workload.needs_weight_grad or workload.needs_bias_grad):
        return base_bytes + stats_bytes
    scratch_bytes = estimate_allocated_bytes(
        plan.chunk_size * round_up_to_16(plan.slice_size) * workload.itemsize,  # one block of G
        4 * plan.chunk_size * cdiv(plan.slice_size, block_n),  # its rounding errors
        4 * plan.chunk_size * padded_hidden_size * choose_class_splits(workload, plan) * workload.needs_hidden_grad,
        4 * weight_numel * plan.has_float32_weight_sum,
        gathered_bytes * workload.copies_hidden,
    )
    return base_bytes + (scratch_bytes + stats_bytes if is_single_pass else max(scratch_bytes, stats_bytes))


def choose_class_splits(workload: LinearWorkload, plan: ChunkPlan) -> int:
    """Return the split-K factor of the matmul for the hidden states' gradient, whose K dimension is the classes."""
    return choose_split_k(plan.chunk_size, workload.hidden_size, plan.slice_size, workload.tile)


def list_chunk_plans(workload: LinearWorkload) -> list[ChunkPlan]:
    """Return plans that split the tokens evenly and do not slice the classes, by descending chunk size."""
    tile = workload.tile
    row_tile_count = max(1, cdiv(workload.token_count, tile.block_m))
    chunk_counts = [*range(1, MAX_ROUNDING_COUNT), *(round(MAX_ROUNDING_COUNT * 1.1**step) for step in range(200))]
    # The tile statistics are indexed with 32-bit offsets, which limits the height of a chunk.
    max_row_tile_count = max(1, 2**30 // count_tiles(1, workload.class_count + 1, tile) // tile.block_m)
    max_chunk_size = min(max_row_tile_count * tile.block_m, workload.max_chunk_size)
    chunk_sizes = {min(cdiv(row_tile_count, count) * tile.block_m, max_chunk_size) for count in chunk_counts}
    rounds_per_chunk = workload.needs_weight_grad and workload.has_16bit_weight_grad
    return [
        ChunkPlan(
            size, workload.class_count, rounds_per_chunk and cdiv(workload.token_count, size) > MAX_ROUNDING_COUNT
        )
        for size in sorted(chunk_sizes, reverse=True)
    ]


def get_min_chunk_size(workload: LinearWorkload) -> int:
    """Return the chunk size below which adding to the weight's gradient is the bottleneck."""
    return min(workload.token_count, 4 * workload.tile.block_m, workload.max_chunk_size)


def list_efficient_chunk_plans(workload: LinearWorkload) -> list[ChunkPlan]:
    """Return `list_chunk_plans`, without chunks smaller than `get_min_chunk_size`."""
    min_chunk_size = get_min_chunk_size(workload)
    return [plan for plan in list_chunk_plans(workload) if plan.chunk_size >= min_chunk_size]


def make_workspace_error(
    workload: LinearWorkload, budget: int, min_budget: int, subject: str = "this call"
) -> ValueError:
    """Return the error for a `budget` below `min_budget`, both in bytes. `subject` names what needs the memory."""
    return ValueError(
        f"workspace_mib is {budget / MIB:g}, but {subject} needs workspace_mib of at least "
        f"{math.ceil(min_budget / MIB)} for {workload.token_count} tokens "
        f"and a weight matrix of shape {workload.class_count, workload.hidden_size}"
    )


@functools.lru_cache(1024)
def plan_full_vocabulary(workload: LinearWorkload, budget: int | None) -> ChunkPlan | None:
    """Return a plan for a single pass that stores each chunk's G for all classes, or None if no efficient chunk fits.

    `budget` is in bytes. If it is None, `workload.default_budget` applies.
    """
    plans = list_efficient_chunk_plans(workload)
    estimate_bytes = functools.partial(estimate_peak_bytes, is_single_pass=True)
    if budget is not None:
        return next((plan for plan in plans if estimate_bytes(workload, plan) <= budget), None)
    # The default budget covers neither a copy of the weight nor a float32 sum of its gradient.
    workload_without_copy = workload._replace(copies_weight=False)
    for plan in plans:
        if (
            estimate_bytes(workload_without_copy, plan._replace(has_float32_weight_sum=False))
            <= workload.default_budget
        ):
            break
    else:
        return None
    if not plan.has_float32_weight_sum:
        return plan
    # The smallest chunk that avoids the float32 sum exceeds the default budget, but may need less memory in total.
    alternatives = [other for other in plans if not other.has_float32_weight_sum][-1:]
    return min([plan, *alternatives], key=lambda candidate: estimate_bytes(workload, candidate))


@functools.lru_cache(1024)
def plan_slices(workload: LinearWorkload, budget: int | None) -> ChunkPlan:
    """Return a plan for passes that process one slice at a time, with the statistics and G in separate passes.

    `budget` is in bytes, or None for the default. Raise ValueError if no plan fits.
    """
    min_slice_size = min(workload.tile.block_n, workload.class_count)
    narrow_plans = [plan._replace(slice_size=min_slice_size) for plan in list_chunk_plans(workload)]
    min_budget = min(estimate_peak_bytes(workload, plan, is_single_pass=False) for plan in narrow_plans)
    if budget is None:
        budget = max(SLICED_BUDGET, min_budget + SLICED_BUDGET // 2)
    elif budget < min_budget:
        raise make_workspace_error(workload, budget, min_budget)
    plans = [_widen_slice(workload, plan, budget) for plan in narrow_plans if _fits_budget(workload, plan, budget)]
    # Each additional chunk is a pass over the weight's gradient, and each additional slice one over the hidden states'.
    return min(plans, key=lambda plan: 1 / plan.chunk_size + 2 / max(plan.slice_size, 1))


def _fits_budget(workload: LinearWorkload, sliced_plan: ChunkPlan, budget: int) -> bool:
    return estimate_peak_bytes(workload, sliced_plan, is_single_pass=False) <= budget


def _widen_slice(workload: LinearWorkload, plan: ChunkPlan, budget: int) -> ChunkPlan:
    """Return `plan` with the widest slice that fits `budget`.

    The slice is up to 25% narrower if its weight gradient then fills the GPU's last wave of tiles better.
    """
    tile = workload.tile

    def make_plan(tile_count: int) -> ChunkPlan:
        return plan._replace(slice_size=min(tile_count * tile.block_n, workload.class_count))

    def count_waves_per_class(candidate: ChunkPlan) -> float:
        tile_count = count_tiles(candidate.slice_size, workload.hidden_size, tile)
        return cdiv(tile_count, tile.max_programs) / candidate.slice_size

    # Binary search over the slice's width in tiles: `low` fits, and `high` is too wide.
    low, high = 1, min(cdiv(workload.class_count, tile.block_n), max(1, workload.max_chunk_size // tile.block_n)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        if _fits_budget(workload, make_plan(middle), budget):
            low = middle
        else:
            high = middle
    if low * tile.block_n >= workload.class_count:
        return make_plan(low)
    candidates = [make_plan(tile_count) for tile_count in range(low, max(low * 3 // 4, low - 32), -1)]
    candidates = [candidate for candidate in candidates if _fits_budget(workload, candidate, budget)]
    return min(candidates, key=count_waves_per_class)
