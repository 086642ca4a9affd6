"""The argument checks of `linear_cross_entropy` and `linear_token_stats`."""

import math
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.functional.checks import (
    check_and_expand,
    check_constant,
    check_count,
    check_floating_tensor,
    check_integer,
    check_integer_tensor,
    check_ndim,
    check_real_tensor,
    check_shape,
    check_tensor,
)
from fusedloss.kernels.linear_cross_entropy.types import HeadInputs, HeadOptions
from fusedloss.reference.head import get_loss_shape
from fusedloss.shift import check_shift

_TORCH_OPTIONS_TYPE = getattr(torch.nn, "LinearCrossEntropyOptions", NoneType)  # PyTorch 2.11 has no such class


def check_head_inputs(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    group: ProcessGroup | None,
    *,
    allows_chunked_head: bool = False,
) -> HeadInputs:
    """Check the operands, and return them. With a `group`, `linear_weight` may have no rows.

    With `allows_chunked_head`, `linear_weight` may be K-dimensional, and `target` may hold probabilities.
    """
    check_floating_tensor("input", input)
    check_ndim("input", input, 1, math.inf, "(..., D)")
    check_floating_tensor("linear_weight", linear_weight, input)
    check_ndim("linear_weight", linear_weight, 2, math.inf if allows_chunked_head else 2, "(V, D)")
    check_shape(
        "linear_weight",
        linear_weight,
        (*linear_weight.shape[:-1], input.shape[-1]),
        "its last dimension is the hidden size of input",
    )
    check_count("linear_weight", "classes", linear_weight.shape[0], 1 if group is None else 0)
    check_count("linear_weight", "columns", linear_weight.shape[-1], 1)
    if linear_bias is not None:
        check_floating_tensor("linear_bias", linear_bias, input)
        check_shape("linear_bias", linear_bias, linear_weight.shape[:-1], "one value for each class")
    check_tensor("target", target, input)
    loss_shape, logits_shape = get_loss_shape(input, linear_weight), (*input.shape[:-1], *linear_weight.shape[:-1])
    if allows_chunked_head and target.is_floating_point():
        check_floating_tensor("target", target)
        if target.shape != logits_shape:
            raise TypeError(
                f"target is {target.dtype} of shape {tuple(target.shape)}, but must hold integer class indices "
                f"of shape {loss_shape}, or probabilities of shape {logits_shape}"
            )
    else:
        check_integer_tensor("target", target, input)
        if allows_chunked_head and not loss_shape and target.shape == (1,):  # PyTorch accepts this for a single token
            target = target.reshape(())
        check_shape("target", target, loss_shape, "one class index for each token")
    check_count("target", "tokens", math.prod(loss_shape))
    return HeadInputs(hidden=input, weight=linear_weight, target=target, bias=linear_bias)


def check_token_weight(token_weight: Tensor, inputs: HeadInputs) -> Tensor:
    """Check `token_weight`, and return it in a floating dtype, expanded to the shape of the unreduced loss."""
    token_weight = check_real_tensor("token_weight", token_weight, inputs.target)
    check_constant("token_weight", token_weight)
    token_weight = token_weight if token_weight.is_floating_point() else token_weight.float()
    return check_and_expand("token_weight", token_weight, get_loss_shape(inputs.hidden, inputs.weight))


def check_class_ids(name: str, ids: Tensor | None, target: Tensor) -> None:
    """Check the optional argument `name`, which lists classes for each token."""
    if ids is None:
        return
    check_integer_tensor(name, ids, target)
    check_ndim(name, ids, 1, math.inf, "(..., K)")
    check_shape(name, ids, (*target.shape, ids.shape[-1]), "the same number of ids for each token")


def check_torch_options(options: Any) -> None:
    if options is not None and not isinstance(options, _TORCH_OPTIONS_TYPE):
        raise TypeError(f"options is {options!r}, but must be None or a torch.nn.LinearCrossEntropyOptions")


def check_out_features(out_features: Any) -> tuple[int, ...]:
    if not isinstance(out_features, (tuple, list)):
        raise TypeError(f"out_features is {out_features!r}, but must be a tuple of sizes")
    if any(check_integer("a size in out_features", size) < 1 for size in out_features):
        raise ValueError(f"out_features is {out_features!r}, but its sizes must be positive")
    return tuple(out_features)


def check_chunked_head_options(
    target: Tensor, ignore_index: int, *, shift: int, tail: str, group: ProcessGroup | None, return_stats: bool
) -> None:
    """Raise if an option does not support probability targets or a K-dimensional `linear_weight`."""
    conflicts = {
        f"shift is {shift}": check_shift(shift) > 0,
        f"tail is {tail!r}": tail != "exact",
        "group is given or linear_weight is sharded": group is not None,
        "return_stats is True": return_stats,
    }
    for conflict, is_present in conflicts.items():
        if is_present:
            raise ValueError(
                f"{conflict}, but that needs the kernels, which take only a (V, D) linear_weight and class indices"
            )
    if target.is_floating_point() and ignore_index >= 0:
        raise ValueError(f"ignore_index is {ignore_index}, but must be negative with probability targets")


def check_quantization(options: HeadOptions, group: ProcessGroup | None) -> None:
    """Raise if `tail="8bit"` does not support `options` or `group`."""
    if options.dtype != torch.bfloat16:
        raise TypeError(f"tail is '8bit', which needs bfloat16 inputs or bfloat16 autocast, not {options.dtype}")
    conflicts = {
        "reduction='none'": options.softmax.reduction == "none",
        "label_smoothing": options.softmax.label_smoothing > 0,
        "a group or a sharded head": group is not None,
        "workspace_mib under torch.compile": options.workspace_mib > 0 and torch.compiler.is_compiling(),
    }
    for conflict, is_present in conflicts.items():
        if is_present:
            raise ValueError(f"tail is '8bit', but must be 'exact' with {conflict}")
