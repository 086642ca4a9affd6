"""Losses with one term for each element: the two binary cross-entropies, sigmoid focal loss and squared error."""

import warnings

import torch
from torch import Tensor

from fusedloss import reference
from fusedloss.autograd.elementwise import apply_elementwise
from fusedloss.dispatch import should_use_reference
from fusedloss.functional.checks import (
    broadcast_input,
    check_and_expand,
    check_broadcast_shape,
    check_choice,
    check_constant,
    check_floating_tensor,
    check_number,
    check_real_tensor,
    check_shape,
)
from fusedloss.kernels.elementwise import ElementwiseInputs, ElementwiseOptions
from fusedloss.types import REDUCTIONS, Reduction


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute the binary cross-entropy of `sigmoid(input)`, as in `torch.nn.functional`.

    Args:
        input: logits, of any shape.
        target: probabilities, shaped like `input`. They may be boolean or integer.
        weight: a constant factor for each term. It broadcasts to the shape of `input`.
        pos_weight: a constant factor for the positive part of each term. It broadcasts as `weight` does.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped like `input`.

    Example:
        >>> fusedloss.binary_cross_entropy_with_logits(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 1.0]))
        tensor(0.4100)
    """
    target = _check_input_and_target("input", input, "target", target)
    weight, pos_weight = (
        _check_and_expand_weight("weight", weight, input),
        _check_and_expand_weight("pos_weight", pos_weight, input),
    )
    options = _make_options("bce_with_logits", reduction)

    if should_use_reference("binary_cross_entropy_with_logits", input):
        return reference.binary_cross_entropy_with_logits(
            input, target, weight, pos_weight=pos_weight, reduction=reduction
        )
    return apply_elementwise(ElementwiseInputs(input, target, weight, pos_weight), options)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """Compute the binary cross-entropy of probabilities, as in `torch.nn.functional`.

    Logarithms are clamped at -100. Unlike PyTorch's function, it also runs under autocast.

    Args:
        input: probabilities, of any shape.
        target: probabilities, shaped like `input`. They may be boolean or integer.
        weight: a constant factor for each term. It broadcasts to the shape of `input`.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped like `input`.

    Example:
        >>> fusedloss.binary_cross_entropy(torch.tensor([0.5, 0.9]), torch.tensor([0.0, 1.0]))
        tensor(0.3993)
    """
    target = _check_input_and_target("input", input, "target", target)
    weight, options = _check_and_expand_weight("weight", weight, input), _make_options("bce", reduction)

    if should_use_reference("binary_cross_entropy", input):
        return reference.binary_cross_entropy(input, target, weight, reduction=reduction)
    return apply_elementwise(ElementwiseInputs(input, target, weight), options)


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2.0, reduction: Reduction = "none"
) -> Tensor:
    """Compute the binary focal loss, as in `torchvision.ops`, but with finite gradients at any logit.

    Args:
        inputs: logits, of any shape.
        targets: probabilities, shaped like `inputs`. They may be boolean or integer.
        alpha: the weight of positives, in [0, 1]; negatives get `1 - alpha`. -1 disables class balancing.
        gamma: the focusing exponent, which down-weights well-classified elements.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped like `inputs`.

    Example:
        >>> fusedloss.sigmoid_focal_loss(torch.tensor([0.0, 0.0]), torch.tensor([0.0, 1.0]))
        tensor([0.1300, 0.0433])
    """
    targets = _check_input_and_target("inputs", inputs, "targets", targets)
    options = make_focal_options(alpha, gamma, reduction)

    if should_use_reference("sigmoid_focal_loss", inputs):
        return reference.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction)
    return apply_elementwise(ElementwiseInputs(inputs, targets), options)


def mse_loss(input: Tensor, target: Tensor, *, weight: Tensor | None = None, reduction: Reduction = "mean") -> Tensor:
    """Compute the squared error, as in `torch.nn.functional`.

    Args:
        input: predictions, of any shape.
        target: shaped like `input`; otherwise the two are broadcast, with a warning. It may be boolean or integer.
        weight: a constant factor for each term, which broadcasts to their shape. The mean divides by the weights' sum.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped like the broadcast inputs.

    Example:
        >>> fusedloss.mse_loss(torch.tensor([1.0, 4.0]), torch.tensor([0.0, 2.0]))
        tensor(2.5000)
    """
    target = _check_input_and_target("input", input, "target", target, same_shape=False)
    if input.shape != target.shape:
        shape = check_broadcast_shape(input=input, target=target)
        if not torch.compiler.is_compiling():
            message = f"target of shape {tuple(target.shape)} is broadcast with input of shape {tuple(input.shape)}"
            warnings.warn(message, stacklevel=2)
        input, target = broadcast_input(input, shape), broadcast_input(target, shape)
    weight, options = _check_and_expand_weight("weight", weight, input), _make_options("squared_error", reduction)

    if should_use_reference("mse_loss", input):
        return reference.mse_loss(input, target, weight=weight, reduction=reduction)
    return apply_elementwise(ElementwiseInputs(input, target, weight), options)


def make_focal_options(alpha: float, gamma: float, reduction: str) -> ElementwiseOptions:
    """Validate the options of `sigmoid_focal_loss`, and return them as `ElementwiseOptions`."""
    alpha = -1.0 if alpha == -1 else check_number("alpha", alpha, 0, 1)
    return _make_options("focal", reduction, alpha, check_number("gamma", gamma, 0))


def _make_options(loss_name: str, reduction: str, alpha: float = -1.0, gamma: float = 0.0) -> ElementwiseOptions:
    return ElementwiseOptions(loss_name, check_choice("reduction", reduction, REDUCTIONS), alpha, gamma)


def _check_input_and_target(
    input_name: str, input: Tensor, target_name: str, target: Tensor, same_shape: bool = True
) -> Tensor:
    """Validate `input` and `target`, and return `target` in a dtype that the kernels read."""
    check_floating_tensor(input_name, input)
    target = check_real_tensor(target_name, target, input)
    if same_shape:
        check_shape(target_name, target, input.shape, f"one target for each element of {input_name}")
    return target


def _check_and_expand_weight(name: str, weights: Tensor | None, input: Tensor) -> Tensor | None:
    """Validate the optional argument `name`, and return its value `weights` expanded to the shape of `input`."""
    if weights is None:
        return None
    weights = check_real_tensor(name, weights, input)
    check_constant(name, weights)
    return check_and_expand(name, weights, input.shape)
