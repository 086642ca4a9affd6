"""The online softmax, and a token's cross-entropy loss and gradient. The row kernels and the linear head share them.

Let z be a row's logits after `scale_and_cap`, and lse = logsumexp(z). Let m_c be the label mass of class c: its target
probability (one-hot, smoothed or given) times its class weight. Then

    loss         = sum_c m_c (lse - z_c) + z_loss lse**2
    dloss / dz_c = softmax_c (sum(m) + 2 z_loss lse) - m_c

Focal loss multiplies the target's term by (1 - p_target)**focal_gamma, where p = softmax(z).

The target class is excluded from every sum until the last step. A confident token's loss and gradient are then computed
from the small sum over the other classes, which avoids the cancellation in subtracting numbers near 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fusedloss.kernels.common.math import INF, LOWEST, exp, log1p_from_sum, tanh
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.strided import StridedView, load_strided, make_strided_view
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch


class SoftmaxOptions(NamedTuple):
    """The validated scalar options of a softmax loss, on the host."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 disables the cap
    z_loss: float = 0.0
    focal_gamma: float = 0.0


class SoftmaxParams(NamedTuple):
    """`SoftmaxOptions` as a kernel argument. None disables a feature at compile time."""

    class_count: int  # over all ranks, if the vocabulary is sharded
    ignore_index: int
    class_weight: Pointer | None  # (class_count,)
    smoothing: float | None
    logit_scale: float | None
    softcap: float | None
    z_loss: float | None
    focal_gamma: float | None


def make_softmax_params(options: SoftmaxOptions, class_count: int, class_weight: torch.Tensor | None) -> SoftmaxParams:
    return SoftmaxParams(
        class_count,
        options.ignore_index,
        None if class_weight is None else class_weight.contiguous(),
        options.label_smoothing or None,
        None if options.logit_scale == 1 else options.logit_scale,
        options.softcap or None,
        options.z_loss or None,
        options.focal_gamma or None,
    )


class VocabShard(NamedTuple):
    """This rank's shard of the vocabulary.

    Kernels see rotated class indices, in which the local classes come first: see autograd/common/vocab_parallel.py.
    """

    start: int  # the index of the first local class, before the rotation
    total_class_count: int  # over all ranks
    world_size: int
    max_size: int  # the class count of the largest shard
    all_gather: Callable[[torch.Tensor], torch.Tensor]  # stacks the tensors of all ranks along a new first dimension
    # If set, a head's launchers call it with the hidden states' gradient before the weight gradient's last matmul.
    start_all_reduce: Callable[[torch.Tensor], None] | None = None


class SoftmaxState(NamedTuple):
    """The online softmax's running state over a subset of a row's classes, which never includes the target class."""

    max: tl.tensor  # the largest logit, but at least `LOWEST`, so that a block of -inf does not produce NaN
    sum_exp: tl.tensor  # sum of exp(z - max)
    label_mass: tl.tensor  # sum of m
    weighted_gap: tl.tensor  # sum of m (max - z)


class SoftmaxGrad(NamedTuple):
    """A row's gradient with respect to z is exp(z - max) * softmax_factor - m, except for the target class."""

    max: tl.tensor
    softmax_factor: tl.tensor
    grad_target_logit: tl.tensor  # the gradient for the target class
    log_shifted_sum: tl.tensor  # lse - max


@triton.jit
def scale_and_cap(softmax: SoftmaxParams, raw_logits: tl.tensor) -> tl.tensor:
    """Return z: `raw_logits` in float32, after `softmax.logit_scale` and then `softmax.softcap`."""
    z = raw_logits.to(tl.float32)
    if softmax.logit_scale is not None:
        z *= softmax.logit_scale
    if softmax.softcap is not None:
        z = softmax.softcap * tanh(z * (1.0 / softmax.softcap))
    return z


@triton.jit
def scale_and_cap_backward(softmax: SoftmaxParams, z: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """Convert `gradient`, with respect to the result `z` of `scale_and_cap`, to one with respect to the raw logits."""
    if softmax.softcap is not None:
        tanh_value = z * (1.0 / softmax.softcap)
        gradient *= tl.maximum(tl.fma(tanh_value, -tanh_value, 1.0), 0.0)  # 0 instead of -inf where z is -inf
    if softmax.logit_scale is not None:
        gradient *= softmax.logit_scale
    return gradient


@triton.jit
def load_class_weight(softmax: SoftmaxParams, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the float32 weight of class `column`, which defaults to 1, or 0 where `mask` is false."""
    if softmax.class_weight is None:
        weight = mask.to(tl.float32)
    else:
        weight = tl.load(softmax.class_weight + column + tl.full(mask.shape, 0, tl.int32), mask, 0).to(tl.float32)
    return weight


@triton.jit
def compute_label_mass(softmax: SoftmaxParams, probability: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the label mass m of class `column`, given its target `probability` before smoothing."""
    if softmax.smoothing is not None:
        target_term = probability * (1.0 - softmax.smoothing)
        probability = target_term + softmax.smoothing / tl.cast(softmax.class_count, tl.float32)
    return probability * load_class_weight(softmax, column, mask)


@triton.jit
def load_targets(softmax: SoftmaxParams, targets: StridedView, row: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Return the int32 class index of each `row`, or -1 if the row is masked, ignored or has an out-of-range target.

    The range assertion is compiled only if the calling kernel has `debug=True`.
    """
    target = load_strided(targets, row, row_mask).to(tl.int64)
    is_valid = row_mask & (target != softmax.ignore_index)
    is_in_range = (target >= 0) & (target < softmax.class_count)
    tl.device_assert(
        is_in_range | ~is_valid, "IndexError: a target is out of range: it must be a class index or ignore_index"
    )
    return tl.where(is_valid & is_in_range, target, -1).to(tl.int32)


@triton.jit
def make_empty_state(shape_tensor: tl.tensor) -> SoftmaxState:
    """Return the state over no classes, with the shape of `shape_tensor`."""
    zero = tl.full(shape_tensor.shape, 0, tl.float32)
    return SoftmaxState(zero + LOWEST, zero, zero, zero)


@triton.jit
def rescale_state(state: SoftmaxState, new_max: tl.tensor) -> SoftmaxState:
    """Return `state` with its sums relative to `new_max` instead of `state.max`."""
    weighted_gap = state.weighted_gap + tl.where(state.label_mass == 0, 0.0, state.label_mass * (new_max - state.max))
    return SoftmaxState(new_max, state.sum_exp * exp(state.max - new_max), state.label_mass, weighted_gap)


@triton.jit
def merge_states(state: SoftmaxState, partials: SoftmaxState, axis: tl.constexpr) -> SoftmaxState:
    """Reduce `partials` along `axis`, and merge the result with `state`, in which that axis has size 1.

    If `axis` is None, reduce along all axes; `state` then holds scalars.
    """
    keep_dims: tl.constexpr = axis is not None
    row_max = tl.maximum(state.max, tl.max(partials.max, axis, keep_dims=keep_dims))
    old, new = rescale_state(state, row_max), rescale_state(partials, row_max)
    return SoftmaxState(
        row_max,
        old.sum_exp + tl.sum(new.sum_exp, axis, keep_dims=keep_dims),
        old.label_mass + tl.sum(new.label_mass, axis, keep_dims=keep_dims),
        old.weighted_gap + tl.sum(new.weighted_gap, axis, keep_dims=keep_dims),
    )


@triton.jit
def average_states(first: SoftmaxState, second: SoftmaxState) -> SoftmaxState:
    """Return the state whose `sum_exp` is the mean of those of two states without label mass."""
    row_max = tl.maximum(first.max, second.max)
    sum_exp = 0.5 * (rescale_state(first, row_max).sum_exp + rescale_state(second, row_max).sum_exp)
    return SoftmaxState(row_max, sum_exp, first.label_mass, first.weighted_gap)


class SoftmaxStates(NamedTuple):
    """Buffers with a `SoftmaxState` for each part of each row, where a part is a range of classes.

    Each is (part_count, row_count), float32. `label_mass` and `weighted_gap` may both be None.
    """

    max: Pointer = None
    sum_exp: Pointer = None
    label_mass: Pointer = None
    weighted_gap: Pointer = None
    part_count: int = 0
    row_count: int = 0


def allocate_states(
    device_tensor: torch.Tensor, part_count: int, row_count: int, with_label_mass: bool
) -> SoftmaxStates:
    """Allocate the buffers. `label_mass` and `weighted_gap` are None unless `with_label_mass`."""
    row_max, sum_exp, label_mass, weighted_gap = (
        allocate_float32(device_tensor, part_count, row_count) if is_used else None
        for is_used in (True, True, with_label_mass, with_label_mass)
    )
    return SoftmaxStates(row_max, sum_exp, label_mass, weighted_gap, part_count, row_count)


@triton.jit
def store_state(
    states: SoftmaxStates, part_index: tl.tensor, row: tl.tensor, state: SoftmaxState, mask: tl.tensor
) -> None:
    """Store `state` in `states` at [`part_index`, `row`]."""
    offset = part_index * states.row_count + row
    tl.store(states.max + offset, state.max, mask)
    tl.store(states.sum_exp + offset, state.sum_exp, mask)
    if states.label_mass is not None:
        tl.store(states.label_mass + offset, state.label_mass, mask)
        tl.store(states.weighted_gap + offset, state.weighted_gap, mask)


@triton.jit
def load_merged_states(states: SoftmaxStates, row: tl.tensor, row_mask: tl.tensor, lane: tl.tensor) -> SoftmaxState:
    """Load and merge all parts of each `row` in `states`.

    `row` varies along axis 0. `lane` is an `arange` along axis 1, whose size is the number of parts loaded in one step.
    """
    state = make_empty_state(row + tl.sum(lane, 1, keep_dims=True))
    for start in range(0, states.part_count, lane.shape[1]):
        offset, mask = (start + lane) * states.row_count + row, row_mask & (start + lane < states.part_count)
        label_mass, weighted_gap = tl.full(offset.shape, 0, tl.float32), tl.full(offset.shape, 0, tl.float32)
        if states.label_mass is not None:
            label_mass = tl.load(states.label_mass + offset, mask, 0.0)
            weighted_gap = tl.load(states.weighted_gap + offset, mask, 0.0)
        part_max, sum_exp = tl.load(states.max + offset, mask, LOWEST), tl.load(states.sum_exp + offset, mask, 0.0)
        state = merge_states(state, SoftmaxState(part_max, sum_exp, label_mass, weighted_gap), 1)
    return state


@triton.jit
def compute_token_loss(
    softmax: SoftmaxParams,
    non_target: SoftmaxState,
    target: tl.tensor,
    target_logit: tl.tensor,
    is_valid: tl.tensor,
    has_non_target_mass: tl.constexpr,
) -> tuple[tl.tensor, SoftmaxGrad]:
    """Return each row's loss and `SoftmaxGrad`, from its `target_logit` and the state over all `non_target` classes.

    The loss is 0 where `is_valid` is false. Probability targets have no target class: `target` is then -1, and
    `target_logit` is -inf. If `has_non_target_mass` is false, only the target class has label mass, and the compiler
    eliminates the sums `label_mass` and `weighted_gap`.
    """
    row_max = tl.maximum(non_target.max, target_logit)
    non_target = rescale_state(non_target, row_max)
    target_exp = exp(target_logit - row_max)
    # The sum can be far below 1. In the linear head, `non_target.max` is not the exact maximum but a shift
    # (chunked_linear/shifts.py), which may be slightly above a very large logit.
    sum_exp = non_target.sum_exp + target_exp
    log_shifted_sum = log1p_from_sum(sum_exp, non_target.sum_exp + (target_exp - 1.0))
    nll = tl.where(target >= 0, row_max - target_logit, 0.0) + log_shifted_sum

    target_mass = compute_label_mass(softmax, 1.0, target, target >= 0)
    loss = target_mass * nll
    if softmax.focal_gamma is not None:
        non_target_probability = non_target.sum_exp / sum_exp  # 1 - p_target
        focal_weight = tl.exp2(softmax.focal_gamma * tl.log2(non_target_probability))
        loss *= focal_weight
        # The focal loss has the gradient of a cross-entropy whose `target_mass` includes the factor below.
        nll_times_odds = tl.where(
            (non_target.sum_exp == 0) | (nll == INF), 0.0, target_exp * (nll / non_target.sum_exp)
        )
        target_mass *= focal_weight * (1.0 + softmax.focal_gamma * nll_times_odds)
    non_target_mass = 0.0
    if has_non_target_mass:
        loss = loss + non_target.weighted_gap + non_target.label_mass * log_shifted_sum
        non_target_mass = non_target.label_mass
    if softmax.z_loss is not None:
        logsumexp = row_max + log_shifted_sum
        loss += softmax.z_loss * logsumexp * logsumexp
        non_target_mass += 2 * softmax.z_loss * logsumexp  # in the gradient, the z-loss acts as additional mass
    softmax_factor = (target_mass + non_target_mass) / sum_exp
    grad_target_logit = (target_exp * non_target_mass - target_mass * non_target.sum_exp) / sum_exp
    grad = SoftmaxGrad(
        tl.where(is_valid, row_max, 0.0), tl.where(is_valid, softmax_factor, 0.0), grad_target_logit, log_shifted_sum
    )
    return tl.where(is_valid, loss, 0.0), grad


@triton.jit
def target_weights_kernel(
    softmax: SoftmaxParams, targets: StridedView, row_count: int, sums: tl.tensor, block_size: tl.constexpr
) -> None:
    """Sum the class weights of the non-ignored `targets`. Each program stores its partial sum in `sums`.

    Grid: any number of programs, in a grid-stride loop over blocks of targets.
    """
    total = tl.full([block_size], 0, tl.float32)
    for start in range(tl.program_id(0) * block_size, row_count, tl.num_programs(0) * block_size):
        row = start + tl.arange(0, block_size)
        target = load_targets(softmax, targets, row, row < row_count)
        total += load_class_weight(softmax, target, target >= 0)
    tl.store(sums + tl.program_id(0), tl.sum(total))


def compute_mean_denominator(softmax: SoftmaxParams, target: torch.Tensor) -> torch.Tensor:
    """Return the total class weight of the non-ignored `target` entries, as a float32 tensor of one element.

    It is for kernels that compute the gradient of a mean before the loss is reduced.
    """
    block_size = choose_block_size(4096, get_hardware(target).max_block_size)
    program_count = max(1, cdiv(target.numel(), 8 * block_size))
    sums = allocate_float32(target, program_count)
    arguments = softmax, make_strided_view(target), target.numel(), sums, block_size
    launch(target_weights_kernel, (program_count,), target, *arguments, num_warps=16)
    return sums if program_count == 1 else sums.sum()
