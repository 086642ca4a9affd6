"""Shared code of the losses' terms kernels, which reduce each row of the similarities to one term of the loss."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedloss.kernels.common.math import INF, exp
from fusedloss.kernels.common.rows import choose_rows_tile, launch_rows
from fusedloss.kernels.common.softmax import (
    SoftmaxGrad,
    SoftmaxParams,
    SoftmaxState,
    average_states,
    compute_label_mass,
    compute_token_loss,
    make_empty_state,
    merge_states,
)
from fusedloss.kernels.runtime.language import JITFunction, tl, triton
from fusedloss.kernels.runtime.launch import Pointer
from fusedloss.kernels.small_batch.tiles import get_full_sm_launch_options


class SimilarityView(NamedTuple):
    """The similarities and their gradient, which have the same strides. Each row yields one term."""

    similarities: Pointer
    grad_similarities: Pointer
    row_count: int
    column_count: int
    row_stride: int
    column_stride: int


def make_similarity_view(similarities: Tensor, grad_similarities: Tensor) -> SimilarityView:
    return SimilarityView(similarities, grad_similarities, *similarities.shape, *similarities.stride())


class ScalarArgument(NamedTuple):
    """An argument that may be a number or a tensor."""

    tensor: Pointer | None
    number: float  # ignored if `tensor` is given


def launch_terms(kernel: JITFunction, similarities: Tensor, *args: Any) -> None:
    """Launch `kernel(*args, tile)` on the rows of `similarities`.

    FMA contraction is disabled. With it, a large logit that is computed twice might not equal its row's maximum.
    """
    tile = choose_rows_tile(similarities, 256, element_count=2048)
    launch_options = get_full_sm_launch_options(similarities)
    launch_rows(kernel, len(similarities), tile, similarities, *args, enable_fp_fusion=False, **launch_options)


@triton.jit
def load_scalar(scalar: ScalarArgument) -> tl.tensor:
    return tl.cast(scalar.number if scalar.tensor is None else tl.load(scalar.tensor), tl.float32)


@triton.jit
def _compute_offsets_and_mask(view: SimilarityView, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    offset = row * view.row_stride + column * view.column_stride
    return offset, (row < view.row_count) & (column < view.column_count)


@triton.jit
def load_similarities(view: SimilarityView, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    offset, mask = _compute_offsets_and_mask(view, row, column)
    return tl.load(view.similarities + offset, mask, 0.0)


@triton.jit
def store_grad_similarities(
    view: SimilarityView, row: tl.tensor, column: tl.tensor, grad_similarities: tl.tensor
) -> None:
    offset, mask = _compute_offsets_and_mask(view, row, column)
    tl.store(view.grad_similarities + offset, grad_similarities, mask)


@triton.jit
def _load_negative_logits(
    view: SimilarityView,
    row: tl.tensor,
    start: tl.tensor,
    target_column: tl.tensor,
    scale: tl.tensor,
    transform: tl.constexpr,
    transform_args: tl.tuple,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile of logits from column `start`, transformed and -inf except at the negatives, and untransformed."""
    column = start + tl.arange(0, tile.block_n)[None, :]
    logits = load_similarities(view, row, column) * scale
    new_logits = logits if transform is None else transform(transform_args, target_column, start, logits, scale)
    return tl.where((column != target_column) & (column < view.column_count), new_logits, -INF), logits


@triton.jit
def _reduce_negatives(
    softmax: SoftmaxParams,
    view: SimilarityView,
    row: tl.tensor,
    target_column: tl.tensor,
    scale: tl.tensor,
    transform: tl.constexpr,
    transform_args: tl.tuple,
    tile: tl.constexpr,
) -> SoftmaxState:
    state, zeros = make_empty_state(row), tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, view.column_count, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        logits, _ = _load_negative_logits(view, row, start, target_column, scale, transform, transform_args, tile)
        label_mass = zeros if softmax.smoothing is None else compute_label_mass(softmax, 0.0, column, logits != -INF)
        state = merge_states(state, SoftmaxState(logits, zeros + 1, label_mass, zeros), 1)
    return state


@triton.jit
def compute_softmax_terms(
    softmax: SoftmaxParams,
    view: SimilarityView,
    row: tl.tensor,
    target: tl.tuple,
    scale: tl.tensor,
    weight: tl.constexpr,
    tile: tl.constexpr,
    transform: tl.constexpr = None,
    transform_args: tl.tuple = None,
    partner_target: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, SoftmaxGrad]:
    """Return `weight` times each row's cross-entropy and its derivative, and the unweighted `SoftmaxGrad`.

    The logits are `scale * similarities`. `target` is a tuple of the target's column, its logit, and the derivative of
    that logit with respect to `scale * similarity`. The gradient with respect to the similarities is stored in
    `view.grad_similarities`.

    `transform(transform_args, target_column, column_start, logits, scale)` returns a tile's logits plus a constant,
    which may be -inf. If `partner_target` is given, it is the target's column in row `row ^ 1`, and the sum over the
    negatives is averaged with that row's: see info_nce/directions.py.

    The returned derivative is with respect to the logarithm of a factor on all logits. It is summed over their
    differences from the target's logit, which avoids cancellation.
    """
    target_column, target_logit, target_derivative = target
    has_smoothing: tl.constexpr = softmax.smoothing is not None
    negative_state = _reduce_negatives(softmax, view, row, target_column, scale, transform, transform_args, tile)
    if partner_target is not None:
        negative_state = average_states(
            negative_state,
            _reduce_negatives(softmax, view, row ^ 1, partner_target, scale, transform, transform_args, tile),
        )
    loss, coefficients = compute_token_loss(
        softmax, negative_state, target_column, target_logit, row < view.row_count, has_smoothing
    )

    grad_log_scale = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, view.column_count, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        logits, scaled_similarities = _load_negative_logits(
            view, row, start, target_column, scale, transform, transform_args, tile
        )
        grad_logits = exp(logits - coefficients.max) * coefficients.softmax_factor
        if has_smoothing:
            grad_logits -= compute_label_mass(softmax, 0.0, column, logits != -INF)
        grad_log_scale += tl.where(logits == -INF, 0.0, grad_logits * (scaled_similarities - target_logit))
        grad_logits = tl.where(column == target_column, coefficients.grad_target_logit * target_derivative, grad_logits)
        store_grad_similarities(view, row, column, grad_logits * (weight * scale))
    return weight * loss, weight * tl.sum(grad_log_scale, 1, keep_dims=True), coefficients
