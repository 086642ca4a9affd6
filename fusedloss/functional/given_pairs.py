"""The public functions of the losses on pairs and triplets that the caller has chosen."""

import math

import torch
from torch import Tensor

from fusedloss import reference
from fusedloss.autograd.given_pairs import apply_given_pairs
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import (
    broadcast_input,
    check_and_expand,
    check_broadcast_shape,
    check_choice,
    check_constant,
    check_count,
    check_floating_tensor,
    check_integer_tensor,
    check_ndim,
    check_number,
    check_shape,
    check_tensor,
)
from fusedloss.kernels.given_pairs import GivenPairsOptions
from fusedloss.kernels.runtime.compat import assert_on_device
from fusedloss.types import DISTANCES, REDUCTIONS, Distance, Reduction


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    *,
    distance: Distance = "euclidean",
    swap: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute `max(0, d(anchor, positive) - d(anchor, negative) + margin)`, as PyTorch does with `eps=0`.

    Args:
        anchor: `(..., D)`. The three broadcast against each other, in all but the last dimension.
        positive: `(..., D)`, to be near the anchor.
        negative: `(..., D)`, to be far from it.
        margin: how much farther than the positive the negative must be for the term to be 0.
        distance: "euclidean", "squared" or "cosine" (one minus the similarity).
        swap: the negative's distance is to the anchor or the positive, whichever is nearer.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped `(...)`.

    Example:
        >>> anchor, positive, negative = torch.tensor([[0.0, 0.0], [3.0, 4.0], [0.0, 2.0]])
        >>> fusedloss.triplet_margin_loss(anchor, positive, negative)
        tensor(4.)
    """
    shape = _check_input_shapes(anchor=anchor, positive=positive, negative=negative)
    options = make_given_pairs_options(margin, distance, reduction, swap=swap)

    if should_use_reference("triplet_margin_loss", anchor, positive, negative):
        return reference.triplet_margin_loss(
            anchor, positive, negative, margin, distance=distance, swap=swap, reduction=reduction
        )
    return _compute_fused_loss([anchor, positive, negative], None, shape, options)


def contrastive_loss(
    x1: Tensor,
    x2: Tensor,
    similar: Tensor,
    *,
    margin: float = 1.0,
    squared: bool = True,
    distance: Distance = "euclidean",
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute the distance `d` for a similar pair, and `max(0, margin - d)` for a dissimilar one.

    Args:
        x1: `(..., D)`. It broadcasts against `x2`, in all but the last dimension.
        x2: `(..., D)`.
        similar: `(...)` or `(..., 1)`; nonzero marks a similar pair. Floats must be 0 or 1: any other raises a
            `RuntimeError` on the CPU, and fails a device-side assertion on a GPU.
        margin: the distance from which the term of a dissimilar pair is 0.
        squared: square both terms.
        distance: "euclidean", "squared" or "cosine" (one minus the similarity).
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped `(...)`.

    Example:
        >>> x1, x2 = torch.zeros(2, 2), torch.tensor([[3.0, 4.0], [0.0, 0.5]])
        >>> fusedloss.contrastive_loss(x1, x2, torch.tensor([True, False]), reduction="none")
        tensor([25.0000,  0.2500])
    """
    shape = _check_input_shapes(x1=x1, x2=x2)
    options = make_given_pairs_options(margin, distance, reduction, squared=squared)
    similar = _check_similar(similar, shape[:-1], x1)

    if should_use_reference("contrastive_loss", x1, x2):
        return reference.contrastive_loss(
            x1, x2, similar, margin=margin, squared=squared, distance=distance, reduction=reduction
        )
    return _compute_fused_loss([x1, x2], similar, shape, options)


def _check_input_shapes(**tensors: Tensor) -> torch.Size:
    """Check the floating inputs `tensors`, and return the shape `(..., D)` to which they broadcast."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        check_floating_tensor(name, tensor, None if tensor is first else first)
        check_ndim(name, tensor, 1, math.inf, "(..., D)")
        check_shape(name, tensor, (*tensor.shape[:-1], first.shape[-1]), f"as many dimensions as {first_name}")
    shape = check_broadcast_shape(**tensors)
    check_count(first_name, "dimensions", shape[-1], 1)
    check_count(first_name, "rows", math.prod(shape[:-1]))
    return shape


def _check_similar(similar: Tensor, shape: torch.Size, device_tensor: Tensor) -> Tensor:
    """Check `similar`, and return it as booleans or integers, expanded to the `shape` of the terms."""
    check_tensor("similar", similar, device_tensor)
    if similar.is_floating_point():
        check_constant("similar", similar)
        is_similar = similar.bool()
        # Other libraries interpret a fraction as a weight and -1.0 as dissimilar, so reject both.
        assert_on_device((is_similar == similar).all(), "similar is floating, so it must hold only 0 and 1")
        similar = is_similar
    check_integer_tensor("similar", similar, device_tensor, allow_bool=True)
    if similar.dim() == len(shape) + 1 and similar.shape[-1] == 1:
        similar = similar.squeeze(-1)
    return check_and_expand("similar", similar, shape)


def make_given_pairs_options(
    margin: float, distance: str, reduction: str, *, squared: bool = False, swap: bool = False
) -> GivenPairsOptions:
    """Check the options of either loss, and return them as the kernels take them."""
    return GivenPairsOptions(
        margin=check_number("margin", margin),
        distance=check_choice("distance", distance, DISTANCES),
        reduction=check_choice("reduction", reduction, REDUCTIONS),
        squared=check_flag("squared", squared),
        swap=check_flag("swap", swap),
    )


def _compute_fused_loss(
    tensors: list[Tensor], similar: Tensor | None, shape: torch.Size, options: GivenPairsOptions
) -> Tensor:
    """Broadcast `tensors` to `shape`, flatten them to one row for each term, and run the kernels."""
    rows = [broadcast_input(tensor, shape) for tensor in tensors]
    if len(shape) != 2:
        rows = [tensor.reshape(-1, shape[-1]) for tensor in rows]
    loss = apply_given_pairs(rows, None if similar is None else similar.reshape(-1).contiguous(), options)
    return loss.reshape(shape[:-1]) if options.reduction == "none" else loss
