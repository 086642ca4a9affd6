"""Merges a chunk's partial statistics into each token's results, and into the state that its gradient needs."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, get_token_count, load_token
from fusedloss.kernels.chunked_linear.hooks import TargetTransform
from fusedloss.kernels.common.math import LOWEST, exp
from fusedloss.kernels.common.reduction import store_fields
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import (
    SoftmaxParams,
    SoftmaxState,
    compute_label_mass,
    compute_token_loss,
    load_merged_states,
    rescale_state,
)
from fusedloss.kernels.common.strided import StridedView, load_strided
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.token_state import TokenState
from fusedloss.kernels.runtime.language import tl, triton

MAX_LOGIT = tl.constexpr(5e8)  # above it, the spacing of float32 values is too large for the range of exp()
PARTS_PER_STEP = tl.constexpr(256)


class HeadResults(NamedTuple):
    """The results of a call, with the tokens in the caller's order.

    `loss` and `grad_log_temperature` have one value for each token until `run_head_forward` reduces them.
    """

    loss: Tensor  # float32, as is every field not marked int64
    entropy: Tensor | None = None  # these three are the token statistics: all or none are set
    logsumexp: Tensor | None = None
    prediction: Tensor | None = None  # int64
    grad_log_temperature: Tensor | None = None  # d cross-entropy / d log(T), for a T that divides all logits
    valid_token_count: Tensor | None = None  # scalar, int64: the number of non-ignored tokens
    stat_means: Tensor | None = None  # (4,): their mean unweighted cross-entropy, z-loss, accuracy and entropy
    scores: Tensor | None = None  # (..., K): the log-probabilities of `HeadInputs.score_ids`


@triton.jit
def merge_token_stats(
    partial_stats: PartialSoftmaxStats, row: tl.tensor, is_valid: tl.tensor, lane: tl.tensor, row_max: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return `entropy_sum`, relative to `row_max`, and `argmax`, each merged over the parts of `partial_stats`."""
    partials = partial_stats.partials
    entropy_sum, argmax = tl.full(row.shape, 0, tl.float32), tl.full(row.shape, 2**31 - 1, tl.int32)
    for start in range(0, partials.part_count, lane.shape[1]):
        offset, mask = (start + lane) * partials.row_count + row, is_valid & (start + lane < partials.part_count)
        max_gap = tl.minimum(row_max - tl.load(partials.max + offset, mask, LOWEST), -LOWEST)
        rescaled_sum = tl.load(partial_stats.entropy_sum + offset, mask, 0.0) * exp(-max_gap)
        entropy_sum += tl.sum(
            rescaled_sum + tl.load(partials.sum_exp + offset, mask, 0.0) * exp(-max_gap) * max_gap, 1, keep_dims=True
        )
        if partial_stats.argmax is not None:
            part_argmax = tl.load(partial_stats.argmax + offset, mask & (max_gap == 0), 2**31 - 1)
            argmax = tl.minimum(argmax, tl.min(part_argmax, 1, keep_dims=True))
    return entropy_sum, argmax


@triton.jit
def _is_within_range(non_target: SoftmaxState, target_logit: tl.tensor) -> tl.tensor:
    """Return whether each row's maximum is within +-`MAX_LOGIT`, and its exponentials did not all underflow."""
    row_max = tl.maximum(non_target.max, target_logit)
    sum_exp = rescale_state(non_target, row_max).sum_exp + exp(target_logit - row_max)
    return (tl.abs(row_max) <= MAX_LOGIT) & (sum_exp > 2.0**-100)


@triton.jit
def linear_cross_entropy_finalize_kernel(
    softmax: SoftmaxParams,
    chunk: TokenChunk,
    partial_stats: PartialSoftmaxStats,
    token_weight: StridedView,
    results: HeadResults,
    token_states: tl.tensor,
    is_shifted: tl.constexpr,
    target_transform: "TargetTransform | None",
    tile: tl.constexpr,
) -> None:
    """Merge the `partial_stats` of `chunk`, and store its tokens' `results` and `token_states`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row, lane = get_program_rows(tile), tl.arange(0, min(tile.block_n, PARTS_PER_STEP))[None, :]
    token, target, row_mask = load_token(chunk, row)
    is_valid = target >= 0
    target_logit = tl.load(partial_stats.target_logit + row, is_valid, 0.0)
    non_target = load_merged_states(partial_stats.partials, row, is_valid, lane)
    if target_transform is not None:
        untransformed_logit, parts_max = target_logit, non_target.max
        if partial_stats.transform_input is not None:
            target_logit = tl.load(partial_stats.transform_input + token, is_valid, 0.0)
        target_logit, transform_derivative = target_transform.apply(target_transform, target_logit)
    target_logit = tl.where(is_valid & ~_is_within_range(non_target, target_logit), float("nan"), target_logit)
    if target_transform is not None:
        # `non_target.max` may be the untransformed target logit, far above every logit in the softmax: to save
        # registers, margin_softmax/extension.py may omit the transform from the matmul's epilogue.
        non_target_logsumexp = non_target.max + tl.log(non_target.sum_exp)
        non_target = rescale_state(
            non_target, tl.where(non_target_logsumexp > target_logit, non_target_logsumexp, target_logit)
        )
    elif is_shifted:
        # Rescale from a shift near the target logit to that logit, or a confident token's loss loses precision.
        non_target = rescale_state(
            non_target, tl.where(non_target.max - target_logit < 1, target_logit, non_target.max)
        )
    if softmax.smoothing is not None:
        non_target = rescale_state(non_target, tl.maximum(non_target.max, target_logit))
        all_classes = rescale_state(load_merged_states(partial_stats.smoothing, row, is_valid, lane), non_target.max)
        smoothed_logit = target_logit if target_transform is None else untransformed_logit
        target_state = rescale_state(
            SoftmaxState(smoothed_logit, 0.0, compute_label_mass(softmax, 0.0, target, is_valid), 0.0), non_target.max
        )
        non_target = SoftmaxState(
            non_target.max,
            non_target.sum_exp,
            all_classes.label_mass - target_state.label_mass,
            all_classes.weighted_gap - target_state.weighted_gap,
        )
    loss, grad = compute_token_loss(softmax, non_target, target, target_logit, is_valid, softmax.smoothing is not None)
    if token_weight is not None:
        loss *= load_strided(token_weight, token, is_valid)
    tl.store(results.loss + token, loss, row_mask)

    entropy = tl.full(row.shape, 0, tl.float32)
    if partial_stats.entropy_sum is not None:
        entropy_sum, argmax = merge_token_stats(partial_stats, row, is_valid, lane, grad.max)
    if results.entropy is not None:
        if target_transform is not None:
            # The prediction is of the untransformed logits, but the parts' maxima may lack the target's.
            _, argmax = merge_token_stats(partial_stats, row, is_valid, lane, parts_max)
            target_class = ((target.to(tl.int64) + partial_stats.class_start) % softmax.class_count).to(tl.int32)
            argmax = tl.where(untransformed_logit == parts_max, tl.minimum(argmax, target_class), argmax)
            argmax = tl.where(untransformed_logit > parts_max, target_class, argmax)
        target_gap = tl.minimum(grad.max - target_logit, -LOWEST)
        entropy = grad.log_shifted_sum + (entropy_sum + exp(-target_gap) * target_gap) * exp(-grad.log_shifted_sum)
        tl.store(results.entropy + token, tl.where(is_valid, entropy, 0.0), row_mask)
        tl.store(results.logsumexp + token, tl.where(is_valid, grad.max + grad.log_shifted_sum, 0.0), row_mask)
        tl.store(
            results.prediction + token,
            tl.where(is_valid, tl.where(argmax < softmax.class_count, argmax, 0), -1),
            row_mask,
        )
    non_target = rescale_state(non_target, grad.max)
    if results.grad_log_temperature is not None:  # the mean of z_target - z under the softmax
        grad_log_temperature = (entropy_sum - non_target.sum_exp * (grad.max - target_logit)) * exp(
            -grad.log_shifted_sum
        )
        tl.store(results.grad_log_temperature + token, tl.where(is_valid, grad_log_temperature, 0.0), row_mask)
    grad_target = grad.grad_target_logit if target_transform is None else grad.grad_target_logit * transform_derivative
    state = TokenState(
        grad.max,
        grad.softmax_factor,
        grad_target,
        grad.log_shifted_sum,
        target_logit,
        non_target.sum_exp,
        non_target.label_mass,
        entropy,
    )
    store_fields(
        token_states, tl.where(row_mask, chunk.start + row, get_token_count(chunk)), get_token_count(chunk), state
    )


def finalize_chunk(
    softmax: SoftmaxParams,
    chunk: TokenChunk,
    partial_stats: PartialSoftmaxStats,
    token_weight: StridedView | None,
    results: HeadResults,
    token_states: Tensor,
    *,
    is_shifted: bool,
    target_transform: TargetTransform | None,
) -> None:
    """Store the `results` and `token_states` of `chunk`. A row whose maximum is beyond +-`MAX_LOGIT` gets NaN.

    `is_shifted` is as in `HeadContext.finalize_chunk`.
    """
    launch_rows(
        linear_cross_entropy_finalize_kernel,
        chunk.size,
        choose_rows_tile(token_states, PARTS_PER_STEP.value, element_count=2048),
        token_states,
        softmax,
        chunk,
        partial_stats,
        token_weight,
        results,
        token_states,
        is_shifted,
        target_transform,
    )
