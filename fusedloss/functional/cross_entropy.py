"""`cross_entropy` and `focal_loss` on materialized logits, and the option checks that all softmax losses share."""

import math
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss import reference
from fusedloss.autograd.common.collectives import all_gather_stack
from fusedloss.autograd.common.vocab_parallel import rotate_class_indices
from fusedloss.autograd.cross_entropy import apply_cross_entropy, scan_cross_entropy_shard
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional import dtensors
from fusedloss.functional.checks import (
    cache_check,
    check_choice,
    check_count,
    check_floating_tensor,
    check_inplace_backward,
    check_integer,
    check_integer_tensor,
    check_ndim,
    check_normalizer,
    check_number,
    check_positive,
    check_real_tensor,
    check_shape,
    check_vocab_range,
    check_weights,
    is_dtensor,
)
from fusedloss.functional.ranks import compute_checksum, compute_options_checksum, exchange_class_shards
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.cross_entropy.launchers import CrossEntropyInputs
from fusedloss.reference.common import check_no_group
from fusedloss.types import REDUCTIONS, Reduction


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    inplace_backward: bool = False,
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
) -> Tensor:
    """Compute the softmax cross-entropy, as in `torch.nn.functional.cross_entropy`.

    Args:
        input: logits, `(C,)`, `(N, C)` or `(N, C, ...)`. A `DTensor` may be sharded by class and by row, needs no
            `group`, and gives a `DTensor` loss.
        target: class indices, shaped like `input` without `C`, or probabilities, shaped like `input`.
        weight: `(C,)`, a constant factor for each class.
        ignore_index: rows with this target contribute nothing. A mean over no rows is 0.
        reduction: "mean", "sum" or "none".
        label_smoothing: the fraction of each target's probability that is spread uniformly over all classes.
        logit_scale: multiplies the logits, before `softcap`.
        softcap: replaces each scaled logit `z` with `softcap * tanh(z / softcap)`.
        z_loss: adds `z_loss * logsumexp**2` to the loss of each non-ignored row.
        normalizer: a number or a tensor of one element. It replaces the denominator of the mean, as gradient
            accumulation requires.
        inplace_backward: backward overwrites `input` with its gradient, which saves a tensor of that size.
        group: a process group over which the classes are sharded in rank order, evenly or not. Index targets are
            global class indices, equal on every rank. `weight` may cover all classes or only the local ones. Every
            rank returns the full loss.
        vocab_range: with `group`, `(start, total)`: this rank's first class, and the class count over all ranks. The
            call then never synchronizes with the device. No rank may have more than `ceil(total / world_size)` classes.

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped like `input` without `C`.

    Example:
        >>> logits = torch.tensor([[2.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
        >>> fusedloss.cross_entropy(logits, torch.tensor([0, 2]))
        tensor(0.8955)
    """
    options = make_softmax_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    return _compute_loss(
        "cross_entropy", input, target, weight, options, normalizer, inplace_backward, group, vocab_range
    )


def focal_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute `(1 - p_target)**gamma` times each term of `cross_entropy`. A mean has the same denominator.

    Args:
        input: logits, `(C,)`, `(N, C)` or `(N, C, ...)`. It may be a `DTensor`, as in `cross_entropy`.
        target: class indices, shaped like `input` without `C`.
        weight: `(C,)`, a constant factor for each class.
        gamma: the focusing exponent, which down-weights well-classified rows. 0 gives `cross_entropy`.
        ignore_index: rows with this target contribute nothing. A mean over no rows is 0.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss in float32: a scalar, or with `reduction="none"`, shaped like `input` without `C`.

    Example:
        >>> logits = torch.tensor([[2.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
        >>> fusedloss.focal_loss(logits, torch.tensor([0, 2]), reduction="none")
        tensor([0.0109, 0.9635])
    """
    options = make_softmax_options(ignore_index, reduction, focal_gamma=gamma)
    return _compute_loss("focal_loss", input, target, weight, options)


def _compute_loss(
    name: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: SoftmaxOptions,
    normalizer: float | Tensor | None = None,
    inplace_backward: bool = False,
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
) -> Tensor:
    """Check the other arguments of the loss `name`, "cross_entropy" or "focal_loss", and compute it."""
    if is_dtensor(input):
        # A `DTensor` and its local tensor have separate version counters, so overwriting the latter would be unsafe.
        check_flag("inplace_backward", inplace_backward)
        local = dtensors.unwrap_logits("input", input, 1 if input.dim() > 1 else 0, group, vocab_range)
        return _compute_dtensor_loss(name, _split_shape(input)[1], local, target, weight, options, normalizer)
    check_floating_tensor("input", input)
    if name == "focal_loss":
        check_integer_tensor("target", target, input)
    target = _check_input_and_target(input, target, options, is_shard=group is not None)
    inplace_backward = check_inplace_backward(inplace_backward, "input", input)
    denominator = check_normalizer(normalizer, options.reduction, input)
    vocab_range = check_vocab_range(vocab_range, group)
    # With a group, `exchange_class_shards` checks the weight, once it knows the shard sizes.
    if weight is not None and group is None:
        weight = check_class_weight(weight, input, _split_shape(input)[1])

    if not should_use_reference(name, input):
        return _apply_fused(input, target, weight, denominator, options, inplace_backward, group, vocab_range)
    check_no_group(group)
    if name == "focal_loss":
        return reference.focal_loss(
            input,
            target,
            weight,
            gamma=options.focal_gamma,
            ignore_index=options.ignore_index,
            reduction=options.reduction,
        )
    return reference.cross_entropy(input, target, weight, normalizer=normalizer, **get_softmax_kwargs(options))


def _compute_dtensor_loss(
    name: str,
    class_count: int,
    local: dtensors.LocalLogits,
    target: Tensor,
    weight: Tensor | None,
    options: SoftmaxOptions,
    normalizer: float | Tensor | None,
) -> Tensor:
    """Compute the loss of a `DTensor` with `class_count` classes from its `local` part, with PyTorch's placements."""
    logits, sharding, rows, group, vocab_range = local
    has_probabilities = isinstance(target, Tensor) and target.is_floating_point()
    target = dtensors.get_local_part("target", target, sharding if has_probabilities else rows)
    weight = check_class_weight(dtensors.get_full_tensor(weight), logits, class_count)
    normalizer = dtensors.get_full_tensor(normalizer)
    if options.reduction == "mean" and normalizer is None and rows.sharded_dims:  # the mean is over all ranks' rows
        if has_probabilities:
            normalizer = math.prod(rows.shape)
        else:
            normalizer = dtensors.sum_target_weights(target, weight, options.ignore_index, rows)
    loss = _compute_loss(name, logits, target, weight, options, normalizer, False, group, vocab_range)
    return dtensors.wrap_loss(loss, rows, options.reduction)


@cache_check
def make_softmax_options(
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any = 0.0,
    logit_scale: Any = 1.0,
    softcap: Any = None,
    z_loss: Any = 0.0,
    focal_gamma: Any = 0.0,
) -> SoftmaxOptions:
    """Validate the user's option values, and return them as `SoftmaxOptions`."""
    return SoftmaxOptions(
        -100 if ignore_index is None else check_integer("ignore_index", ignore_index),
        check_choice("reduction", reduction, REDUCTIONS),
        check_number("label_smoothing", label_smoothing, 0, 1),
        check_number("logit_scale", logit_scale),
        0.0 if softcap is None else check_positive("softcap", softcap),
        check_number("z_loss", z_loss, 0),
        check_number("gamma", focal_gamma, 0),
    )


def apply_temperature(softmax: SoftmaxOptions, temperature: float) -> SoftmaxOptions:
    """Return options that divide the capped logits by `temperature`, by dividing the scale and cap of `softmax`."""
    temperature = check_positive("temperature", temperature)
    return softmax._replace(logit_scale=softmax.logit_scale / temperature, softcap=softmax.softcap / temperature)


def get_softmax_kwargs(options: SoftmaxOptions) -> dict[str, Any]:
    """Return `options` as keyword arguments of `cross_entropy` and `linear_cross_entropy`."""
    kwargs = options._asdict() | {"softcap": options.softcap or None}
    del kwargs["focal_gamma"]
    return kwargs


def _split_shape(input: Tensor) -> tuple[tuple[int, ...], int]:
    """Return the shape of `input` without its class dimension, and the class count."""
    shape = list(input.shape)
    class_count = shape.pop(1 if len(shape) > 1 else 0)
    return tuple(shape), class_count


def _check_input_and_target(input: Tensor, target: Tensor, options: SoftmaxOptions, is_shard: bool = False) -> Tensor:
    """Validate `input` and `target`, and return `target` in a dtype that the kernels read.

    If `is_shard`, `input` holds one rank's shard of the classes, which may be empty.
    """
    check_ndim("input", input, 1, math.inf, "(C,), (N, C) or (N, C, ...)")
    row_shape, class_count = _split_shape(input)
    check_count("input", "classes", class_count, 0 if is_shard else 1)
    check_count("input", "rows", math.prod(row_shape))
    if isinstance(target, Tensor) and target.dtype.is_floating_point:
        return _check_probabilities(target, input, options)
    check_integer_tensor("target", target, input)
    if row_shape or target.shape != (1,):  # as in PyTorch, (C,) logits also accept a target of one element
        check_shape("target", target, row_shape, "one index for each row")
    return target


def _check_probabilities(target: Tensor, input: Tensor, options: SoftmaxOptions) -> Tensor:
    probabilities = check_real_tensor("target", target, input)
    if target.shape != input.shape:
        raise TypeError(
            f"target is {target.dtype} of shape {tuple(target.shape)}, but must hold integer class indices, "
            f"or probabilities of shape {tuple(input.shape)}"
        )
    if options.ignore_index >= 0:
        raise ValueError(f"ignore_index is {options.ignore_index}, but must be negative with probability targets")
    return probabilities


def check_class_weight(weight: Tensor | None, input: Tensor, class_count: int) -> Tensor | None:
    """Validate the optional `weight` against `input` and `class_count`; return it in a dtype that the kernels read."""
    return check_weights("weight", weight, input, (class_count,), "one value for each class")


def _apply_fused(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: SoftmaxOptions,
    inplace_backward: bool,
    group: ProcessGroup | None,
    vocab_range: tuple[int, int] | None,
) -> Tensor:
    """Run the kernels on validated arguments."""
    if input.dim() == 1:  # treated as a batch of one row
        target = target[None] if target.is_floating_point() else target.reshape(1)
        loss = _apply_fused(input[None], target, weight, normalizer, options, inplace_backward, group, vocab_range)
        return loss.reshape(())
    if group is None:
        return apply_cross_entropy(input, target, weight, normalizer, options, inplace_backward)
    row_shape, class_count = _split_shape(input)
    invariants: dict[str, int | Tensor] = {
        "every scalar option": compute_options_checksum(input.detach(), options),
        "normalizer": -1 if normalizer is None else compute_checksum(normalizer.float()),
    }
    layout, weight, _ = exchange_class_shards(
        group, class_count, math.prod(row_shape), target, weight, 0, vocab_range, **invariants
    )
    target, weight, options = rotate_class_indices(target, weight, options, layout)
    states = scan_cross_entropy_shard(CrossEntropyInputs(input.detach(), target.detach(), weight), options, layout)
    rank_states = all_gather_stack(states, group)
    return apply_cross_entropy(input, target, weight, normalizer, options, inplace_backward, rank_states, layout.total)
