"""Losses with one term for each element: the two binary cross-entropies, sigmoid focal loss and squared error.

To add a loss, write a device function that returns a `LossTerm`, and register it in `_TERM_FUNCTIONS`.

These losses are memory-bound. If forward can predict `grad_output` (common/speculative_gradients.py), a step reads the
input and the target once and writes the gradient. Otherwise backward reads both again.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.math import log_probability, softplus_and_sigmoid
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, load_grad_scale, reduce_terms
from fusedloss.kernels.common.speculative_gradients import (
    Prediction,
    choose_verification_program_count,
    load_predicted_grad_scale,
    verify_prediction,
)
from fusedloss.kernels.common.strided import StridedView, get_row_offset, load_strided, make_strided_view
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer, launch


class ElementwiseInputs(NamedTuple):
    """All tensors have the same shape. They may be expanded views."""

    input: Tensor
    target: Tensor
    weight: Tensor | None = None
    pos_weight: Tensor | None = None


class ElementwiseGradients(NamedTuple):
    """The gradients with respect to the inputs. A gradient that is not needed is None."""

    input: Tensor | None = None
    target: Tensor | None = None


class ElementwiseOptions(NamedTuple):
    loss_name: str  # a key of `_TERM_FUNCTIONS`
    reduction: str
    alpha: float = -1.0  # focal loss only; a negative value disables class balancing
    gamma: float = 0.0  # focal loss only


_NO_GRADIENTS = ElementwiseGradients()


class LossTerm(NamedTuple):
    """Each element's loss, and its derivatives with respect to the input and the target."""

    loss: tl.tensor
    grad_input: tl.tensor
    grad_target: tl.tensor


class _FocalParams(NamedTuple):
    """The focal loss's options as a kernel argument. None disables a factor at compile time."""

    alpha: float | None
    gamma: float | None
    gamma_is_2: tl.constexpr


@triton.jit
def _compute_bce_with_logits_term(z: tl.tensor, t: tl.tensor, pos_weight: tl.tensor, focal: _FocalParams) -> LossTerm:
    """Return the binary cross-entropy of logit `z` and target `t`."""
    negative_loss, p, positive_loss, q = softplus_and_sigmoid(z)  # the losses for t = 0 and t = 1; q = 1 - p
    positive_mass = t * pos_weight
    return LossTerm(
        (1 - t) * negative_loss + positive_mass * positive_loss,
        (1 - t) * p - positive_mass * q,
        pos_weight * positive_loss - negative_loss,
    )


@triton.jit
def _compute_bce_term(p: tl.tensor, t: tl.tensor, pos_weight: tl.tensor, focal: _FocalParams) -> LossTerm:
    """Return the binary cross-entropy of probability `p` and target `t`, clamped as in PyTorch."""
    q = 1 - p
    positive_loss = tl.minimum(-log_probability(p), 100.0)
    # The last term compensates for the rounding of q. It also propagates NaN, which `tl.minimum` does not.
    negative_loss = tl.minimum(-log_probability(q), 100.0) + (p - (1 - q))
    root = tl.rsqrt(tl.maximum(p * q, 1e-12))  # cheaper than a division, which handles ranges that cannot occur here
    return LossTerm((1 - t) * negative_loss + t * positive_loss, (p - t) * (root * root), positive_loss - negative_loss)


@triton.jit
def _compute_focal_term(z: tl.tensor, t: tl.tensor, pos_weight: tl.tensor, focal: _FocalParams) -> LossTerm:
    """Return alpha_t * (1 - p_t)**gamma times the binary cross-entropy of logit `z` and target `t`."""
    loss, grad_z, grad_t = _compute_bce_with_logits_term(z, t, 1.0, focal)
    if focal.gamma is not None:
        _, p, _, q = softplus_and_sigmoid(z)
        q_t = t * q + (1 - t) * p  # 1 - p_t, without cancellation
        if focal.gamma_is_2:
            focal_weight, grad_q_t = q_t * q_t, 2 * q_t * loss
        else:
            focal_weight = tl.exp2(focal.gamma * tl.log2(q_t))
            grad_q_t = focal.gamma * focal_weight * tl.where(q_t == 0, 0.0, loss / q_t)
        loss = focal_weight * loss
        grad_z = focal_weight * grad_z + grad_q_t * (1 - 2 * t) * p * q
        grad_t = focal_weight * grad_t + grad_q_t * (q - p)
    if focal.alpha is not None:
        alpha_t = focal.alpha * t + (1 - focal.alpha) * (1 - t)
        loss, grad_z, grad_t = alpha_t * loss, alpha_t * grad_z, alpha_t * grad_t + (2 * focal.alpha - 1) * loss
    return LossTerm(loss, grad_z, grad_t)


@triton.jit
def _compute_squared_error_term(x: tl.tensor, t: tl.tensor, pos_weight: tl.tensor, focal: _FocalParams) -> LossTerm:
    return LossTerm((x - t) * (x - t), 2 * (x - t), 2 * (t - x))


_TERM_FUNCTIONS = {
    "bce_with_logits": _compute_bce_with_logits_term,
    "bce": _compute_bce_term,
    "focal": _compute_focal_term,
    "squared_error": _compute_squared_error_term,
}


class _ElementwiseProblem(NamedTuple):
    """The flattened inputs and the options, as a kernel argument."""

    input: StridedView
    target: StridedView
    weight: StridedView | None
    pos_weight: StridedView | None
    focal: _FocalParams
    element_count: int
    mean_factor: float  # 1 / element_count if the reduction divides by that count, else 1
    tuple_fix: int = TRITON_36_TUPLE_FIX


class _ElementwiseOutputs(NamedTuple):
    """The outputs of a launch, and the `grad_output` that scales its gradients. Unneeded outputs are None."""

    losses: StridedView | None = None
    grad_output: GradOutput | None = None
    grad_input: StridedView | None = None
    grad_target: StridedView | None = None
    sums: Pointer | None = None  # (1, programs), float32: each program's total loss, times `mean_factor`
    tuple_fix: int = TRITON_36_TUPLE_FIX


@dataclasses.dataclass(frozen=True)
class _ElementwiseTile:
    block_size: int
    use_int64_indices: bool
    is_ragged: bool  # the element count is not a multiple of 16, so Triton cannot prove that all vectors are full
    should_check_range: bool  # assert that inputs and targets are in [0, 1]


@triton.jit
def _compute_weighted_term(
    problem: _ElementwiseProblem, index: tl.tensor, mask: tl.tensor, term_fn: tl.constexpr
) -> tuple[LossTerm, tl.tensor]:
    """Return `term_fn` of the elements at `index` times their weight, and whether input or target is outside [0, 1]."""
    x = load_strided(problem.input, index, mask).to(tl.float32)
    t = load_strided(problem.target, index, mask).to(tl.float32)
    weight, pos_weight = 1.0, 1.0
    if problem.weight is not None:
        weight = load_strided(problem.weight, index, mask).to(tl.float32)
    if problem.pos_weight is not None:
        pos_weight = load_strided(problem.pos_weight, index, mask).to(tl.float32)
    term = term_fn(x, t, pos_weight, problem.focal)
    weighted_term = LossTerm(term.loss * weight, term.grad_input * weight, term.grad_target * weight)
    return weighted_term, tl.minimum(x * (1 - x), t * (1 - t)) < 0


@triton.jit
def _store_optional(view: StridedView, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store `values` in `view` at `index`, unless `view` is None."""
    if view is not None:
        tl.store(view.data + get_row_offset(view, index), values, mask)


@triton.jit
def _run_block(
    block_fn: tl.constexpr,
    problem: _ElementwiseProblem,
    block_index: tl.tensor,
    outputs: _ElementwiseOutputs,
    term_fn: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Call `block_fn` with the element indices and the mask of block `block_index`.

    A mask that may end within a vector prevents the vectorization of every load and store. So if `tile.is_ragged`, only
    the last block gets such a mask.
    """
    start = tl.cast(block_index, tl.int64 if tile.use_int64_indices else tl.int32) * tile.block_size
    index = start + tl.arange(0, tile.block_size)
    if not tile.is_ragged:
        block_fn(problem, index, index < problem.element_count, outputs, term_fn, tile)
    elif block_index < problem.element_count // tile.block_size:
        full_blocks_end = problem.element_count // tile.block_size * tile.block_size
        block_fn(problem, index, index < full_blocks_end, outputs, term_fn, tile)
    else:
        block_fn(problem, index, index < problem.element_count, outputs, term_fn, tile)


@triton.jit
def _store_forward_outputs(
    problem: _ElementwiseProblem,
    index: tl.tensor,
    mask: tl.tensor,
    outputs: _ElementwiseOutputs,
    term_fn: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    if outputs.grad_input is not None:
        scale, has_prediction = load_predicted_grad_scale(outputs.grad_output)
    term, is_out_of_range = _compute_weighted_term(problem, index, mask, term_fn)
    _store_optional(outputs.losses, index, term.loss, mask)
    if outputs.grad_input is not None:
        grad_input = term.grad_input * (scale * problem.mean_factor)
        # `has_prediction` is part of the mask, because a branch would keep every intermediate value in registers.
        _store_optional(outputs.grad_input, index, grad_input, has_prediction & mask)
    if outputs.sums is not None:
        tl.store(outputs.sums + tl.program_id(0), tl.sum(tl.where(mask, term.loss, 0.0)) * problem.mean_factor)
    if tile.should_check_range:  # last, because an assertion compiles to a call and a barrier
        tl.device_assert(
            ~is_out_of_range, "ValueError: input or target holds a value outside [0, 1], but must hold probabilities"
        )


@triton.jit(debug=True)
def elementwise_forward_kernel(
    problem: _ElementwiseProblem, outputs: _ElementwiseOutputs, term_fn: tl.constexpr, tile: tl.constexpr
) -> None:
    """Apply `term_fn` to each element of the input and the target.

    Writes `outputs.losses` or `outputs.sums`. If `outputs.grad_input` is not None, also writes the speculative gradient
    for the predicted `outputs.grad_output`.
    Grid: (blocks of elements,).
    """
    _run_block(_store_forward_outputs, problem, tl.program_id(0), outputs, term_fn, tile)


@triton.jit
def _store_gradients(
    problem: _ElementwiseProblem,
    index: tl.tensor,
    mask: tl.tensor,
    outputs: _ElementwiseOutputs,
    term_fn: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    term, _ = _compute_weighted_term(problem, index, mask, term_fn)
    scale = load_grad_scale(outputs.grad_output, index, mask) * problem.mean_factor
    _store_optional(outputs.grad_input, index, term.grad_input * scale, mask)
    _store_optional(outputs.grad_target, index, term.grad_target * scale, mask)


@triton.jit(do_not_specialize=["block_count"])
def elementwise_backward_kernel(
    problem: _ElementwiseProblem,
    outputs: _ElementwiseOutputs,
    prediction: Prediction,
    block_count: int,
    term_fn: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Recompute `term_fn` and store its gradients, unless forward already did so with a correct `prediction`.

    Reads the input and the target. Writes `outputs.grad_input` and `outputs.grad_target`.
    Grid: any number of programs, in a grid-stride loop over `block_count` blocks of elements.
    """
    if prediction is not None:
        block_count = tl.where(verify_prediction(prediction, outputs.grad_output), 0, block_count)
    for block_index in range(tl.program_id(0), block_count, tl.num_programs(0)):
        _run_block(_store_gradients, problem, block_index, outputs, term_fn, tile)


def _make_flat_view(tensor: Tensor, input: Tensor) -> StridedView:
    """Flatten `tensor`, which is a scalar or has the shape of `input`, in the memory order of `input`."""
    dim_order = sorted(range(input.dim()), key=input.stride().__getitem__, reverse=True)
    # An identity permutation is skipped, because it would add host time to every replay (runtime/launch_replay.py).
    is_in_order = tensor.dim() == 0 or dim_order == sorted(dim_order)
    return make_strided_view(tensor if is_in_order else tensor.permute(dim_order))


def _make_optional_flat_view(tensor: Tensor | None, input: Tensor) -> StridedView | None:
    return None if tensor is None else _make_flat_view(tensor, input)


def _plan_launch(
    inputs: ElementwiseInputs, options: ElementwiseOptions
) -> tuple[_ElementwiseProblem, _ElementwiseTile, int]:
    """Return the kernels' `problem` and `tile` arguments, and the block count."""
    input, element_count, hardware = inputs.input, inputs.input.numel(), get_hardware(inputs.input)
    divides_by_count = options.reduction == "mean" and not is_weighted_mean(inputs, options)
    problem = _ElementwiseProblem(
        input=_make_flat_view(input, input),
        target=_make_flat_view(inputs.target, input),
        weight=_make_optional_flat_view(inputs.weight, input),
        pos_weight=_make_optional_flat_view(inputs.pos_weight, input),
        focal=_FocalParams(
            alpha=None if options.alpha < 0 else options.alpha,
            gamma=options.gamma or None,
            gamma_is_2=tl.constexpr(options.gamma == 2),
        ),
        element_count=element_count,
        mean_factor=1 / max(element_count, 1) if divides_by_count else 1.0,
    )
    preferred_block_size = min(element_count, 1 << 16) if hardware.backend == "interpreter" else 2048
    block_size = choose_block_size(preferred_block_size, hardware.max_block_size)
    tile = _ElementwiseTile(
        block_size,
        use_int64_indices=element_count + block_size >= 2**31,
        is_ragged=element_count % 16 != 0,
        should_check_range=options.loss_name == "bce",
    )
    return problem, tile, cdiv(element_count, block_size)


def is_weighted_mean(inputs: ElementwiseInputs, options: ElementwiseOptions) -> bool:
    """Return True if the loss is divided by the sum of `inputs.weight`. As in PyTorch, only the squared error is."""
    return options.loss_name == "squared_error" and options.reduction == "mean" and inputs.weight is not None


def allocate_losses(input: Tensor) -> Tensor:
    """Allocate the unreduced float32 losses, in the memory order of `input`."""
    return torch.empty_like(input, dtype=torch.float32)


def elementwise_forward(
    inputs: ElementwiseInputs,
    options: ElementwiseOptions,
    gradients: ElementwiseGradients = _NO_GRADIENTS,
    prediction: Prediction | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the loss, and the denominator of a weighted mean.

    With a `prediction`, also write `gradients.input` speculatively.
    """
    (problem, tile, block_count), input = _plan_launch(inputs, options), inputs.input
    term_fn = _TERM_FUNCTIONS[options.loss_name]

    def launch_kernel(outputs: _ElementwiseOutputs) -> None:
        launch(elementwise_forward_kernel, (block_count,), input, problem, outputs, term_fn, tile, num_warps=8)

    if options.reduction == "none":
        losses = allocate_losses(input)
        launch_kernel(_ElementwiseOutputs(losses=_make_flat_view(losses, input)))
        return losses, None
    denominator = None
    if inputs.weight is not None and is_weighted_mean(inputs, options):
        denominator = inputs.weight.sum(dtype=torch.float32)
    sums = allocate_float32(input, 1, block_count)
    grad_output = None if prediction is None else GradOutput(make_strided_view(prediction.value), denominator)
    grad_input = _make_optional_flat_view(gradients.input, input)
    launch_kernel(_ElementwiseOutputs(grad_output=grad_output, grad_input=grad_input, sums=sums))
    return reduce_terms(sums, "sum" if denominator is None else "mean", denominator)


def elementwise_backward(
    inputs: ElementwiseInputs,
    options: ElementwiseOptions,
    denominator: Tensor | None,
    grad_output: Tensor,
    gradients: ElementwiseGradients,
    prediction: Prediction | None = None,
) -> None:
    """Write `gradients`, unless forward already did so with a correct `prediction`."""
    (problem, tile, block_count), input = _plan_launch(inputs, options), inputs.input
    outputs = _ElementwiseOutputs(
        grad_output=GradOutput(_make_flat_view(grad_output, input), denominator),
        grad_input=_make_optional_flat_view(gradients.input, input),
        grad_target=_make_optional_flat_view(gradients.target, input),
    )
    program_count = block_count if prediction is None else choose_verification_program_count(block_count, input)
    arguments = problem, outputs, prediction, block_count, _TERM_FUNCTIONS[options.loss_name], tile
    launch(elementwise_backward_kernel, (program_count,), input, *arguments, num_warps=8)
