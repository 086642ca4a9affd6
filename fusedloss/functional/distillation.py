"""The distillation losses, which train a student to match a teacher's distribution over the classes."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from fusedloss.autograd.common.function_utils import deduplicate_inputs
from fusedloss.autograd.distillation import Distillation, LinearDistillation
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import (
    check_count,
    check_floating_tensor,
    check_integer,
    check_integer_tensor,
    check_ndim,
    check_normalizer,
    check_number,
    check_positive,
    check_shape,
    check_workspace_mib,
)
from fusedloss.functional.cross_entropy import make_softmax_options
from fusedloss.functional.head import check_matmul_dtype
from fusedloss.kernels.chunked_linear.types import NeedsGrad
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.distillation.divergence import DivergenceOptions
from fusedloss.kernels.distillation.given_logits import DistillationCall
from fusedloss.kernels.distillation.linear_heads import DistillationModel, LinearDistillationCall
from fusedloss.kernels.runtime.compat import get_autocast_dtype
from fusedloss.reference import distillation as reference
from fusedloss.stats import DistillationStats
from fusedloss.types import LinearHead, Reduction


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """Compute the per-token divergence between the student's softmax `s` and the teacher's softmax `t`.

    Args:
        logits: the student's logits, `(..., V)`, with classes last.
        teacher_logits: the teacher's logits, `(..., V)`. They receive no gradient.
        target: class indices, `(...)`. With `None`, no token is ignored.
        beta: 0 is `KL(t, s)`, and 1 is `KL(s, t)`. Between them it is `beta * KL(t, m) + (1 - beta) * KL(s, m)`, with
            `m = beta * t + (1 - beta) * s`.
        temperature: divides both models' logits. The loss is not multiplied by its square.
        hard_weight: the weight of the student's cross-entropy with `target`, at temperature 1, in each token's loss.
        num_classes: use only the first `num_classes` classes of both models, whose vocabulary sizes may then differ.
            The student's other classes get a zero gradient.
        ignore_index: tokens with this target contribute neither loss nor gradient. `None` means -100.
        reduction: `"mean"` over the non-ignored tokens, `"sum"` or `"none"`.
        normalizer: a number or a scalar tensor that replaces the mean's denominator.

    Returns:
        The float32 loss: a scalar, or `(...)` for `reduction="none"`.

    Example:
        >>> logits, teacher_logits = torch.zeros(1, 2, requires_grad=True), torch.tensor([[0.9, 0.1]]).log()
        >>> loss = fusedloss.distillation_loss(logits, teacher_logits)
        >>> loss.backward()
        >>> round(loss.item(), 3), logits.grad
        (0.368, tensor([[-0.4000,  0.4000]]))
    """
    check_floating_tensor("logits", logits)
    check_ndim("logits", logits, 1, math.inf, "(..., V)")
    check_count("logits", "classes", logits.shape[-1], 1)
    check_floating_tensor("teacher_logits", teacher_logits, logits)
    check_ndim("teacher_logits", teacher_logits, 1, math.inf, "(..., V)")
    teacher_shape = *logits.shape[:-1], teacher_logits.shape[-1]
    check_shape("teacher_logits", teacher_logits, teacher_shape, "one row for each row of logits")
    num_classes = _check_class_counts("logits", logits.shape[-1], teacher_logits.shape[-1], num_classes)
    _check_target(target, "logits", logits)
    softmax = make_softmax_options(ignore_index, reduction)
    divergence = _check_divergence_options(beta, temperature, hard_weight, target)
    denominator = check_normalizer(normalizer, reduction, logits)

    if should_use_reference("distillation_loss", logits, teacher_logits):
        kwargs = _get_reference_kwargs(divergence, softmax, normalizer, num_classes)
        return reference.distillation_loss(logits, teacher_logits, target, **kwargs)
    target, ignore_index = reference.make_token_targets(target, logits, softmax.ignore_index)
    teacher_logits = teacher_logits.detach()[..., :num_classes]
    call = DistillationCall(logits, teacher_logits, target, softmax._replace(ignore_index=ignore_index), divergence)
    return Distillation.apply(logits, call, denominator)


@overload
def linear_distillation_loss(
    input: Tensor,
    head: Tensor | LinearHead,
    teacher_input: Tensor,
    teacher_head: Tensor | LinearHead,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    normalizer: float | Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    return_stats: Literal[False] = False,
) -> Tensor: ...
@overload
def linear_distillation_loss(
    input: Tensor,
    head: Tensor | LinearHead,
    teacher_input: Tensor,
    teacher_head: Tensor | LinearHead,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    normalizer: float | Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    return_stats: Literal[True],
) -> tuple[Tensor, DistillationStats]: ...
@overload
def linear_distillation_loss(
    input: Tensor,
    head: Tensor | LinearHead,
    teacher_input: Tensor,
    teacher_head: Tensor | LinearHead,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    normalizer: float | Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    return_stats: bool,
) -> Tensor | tuple[Tensor, DistillationStats]: ...
def linear_distillation_loss(
    input: Tensor,
    head: Tensor | LinearHead,
    teacher_input: Tensor,
    teacher_head: Tensor | LinearHead,
    target: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    normalizer: float | Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, DistillationStats]:
    """Compute `distillation_loss` of two LM heads' logits, storing the logits of only one chunk of tokens at a time.

    Ignored tokens cost no matmul time. The teacher receives no gradient.

    Args:
        input: the student's hidden states, `(..., D)`.
        head: the student's `(V, D)` weight, or a `LinearHead` with a bias, logit scale or softcap.
        teacher_input: the teacher's hidden states, `(..., E)`.
        teacher_head: the teacher's `(V, E)` weight, or a `LinearHead`.
        target: class indices, `(...)`. With `None`, no token is ignored.
        beta: 0 is forward KL, 1 is reverse KL, and a value between them is a mixture, as for `distillation_loss`.
        temperature: divides both models' logits, after any logit scale and softcap.
        hard_weight: the weight of the student's cross-entropy with `target`, at temperature 1, in each token's loss.
        num_classes: use only the first `num_classes` classes of both models, whose vocabulary sizes may then differ.
            The student's other classes get a zero gradient.
        ignore_index: tokens with this target contribute neither loss nor gradient. `None` means -100.
        reduction: `"mean"` over the non-ignored tokens, `"sum"` or `"none"`.
        normalizer: a number or a scalar tensor that replaces the mean's denominator.
        shift: a boolean or an integer `k >= 0`. Position `t` has `target[..., t + k]`, and the last `k` positions are
            ignored, also without a `target`.
        workspace_mib: the limit on peak memory beyond the inputs and their gradients. If it is too small, a
            `ValueError` reports the minimum.
        return_stats: also return each token's divergence and the student's entropy.

    Returns:
        The float32 loss: a scalar, or `(...)` for `reduction="none"`. With `return_stats`, also `DistillationStats`.

    Example:
        >>> hidden, head = torch.ones(3, 8), torch.zeros(2, 8, requires_grad=True)
        >>> teacher_head = fusedloss.LinearHead(torch.zeros(2, 16), bias=torch.tensor([0.9, 0.1]).log())
        >>> loss = fusedloss.linear_distillation_loss(hidden, head, torch.ones(3, 16), teacher_head)
        >>> loss.backward()
        >>> round(loss.item(), 3), head.grad.shape
        (0.368, torch.Size([2, 8]))
    """
    head = _check_head("", input, head, None)
    teacher_head = _check_head("teacher_", teacher_input, teacher_head, input)
    teacher_shape = *input.shape[:-1], teacher_input.shape[-1]
    check_shape("teacher_input", teacher_input, teacher_shape, "one row for each token of input")
    num_classes = _check_class_counts("head", head.weight.shape[0], teacher_head.weight.shape[0], num_classes)
    _check_target(target, "input", input)
    return_stats = check_flag("return_stats", return_stats)
    softmax = make_softmax_options(ignore_index, reduction)
    divergence = _check_divergence_options(beta, temperature, hard_weight, target)
    denominator = check_normalizer(normalizer, reduction, input)
    workspace_limit = check_workspace_mib(workspace_mib)
    dtype = check_matmul_dtype("head", head.weight, "input", input)
    teacher_dtype = check_matmul_dtype("teacher_head", teacher_head.weight, "teacher_input", teacher_input)

    if should_use_reference("linear_distillation_loss", input, *head[:2], teacher_input, *teacher_head[:2]):
        kwargs = _get_reference_kwargs(divergence, softmax, normalizer, num_classes)
        kwargs.update(shift=shift, return_stats=return_stats)
        return reference.linear_distillation_loss(input, head, teacher_input, teacher_head, target, **kwargs)
    target, ignore_index = reference.make_token_targets(target, input, softmax.ignore_index, shift)
    student = _make_model(input, head, dtype)
    teacher_bias = None if teacher_head.bias is None else teacher_head.bias.detach()
    detached_head = LinearHead(teacher_head.weight.detach(), teacher_bias, *teacher_head[2:])
    call = LinearDistillationCall(
        student=student,
        teacher=_make_model(teacher_input.detach(), detached_head, teacher_dtype).slice_classes(num_classes),
        target=target,
        ignore_index=ignore_index,
        reduction=softmax.reduction,
        divergence=divergence,
        needs_grad=NeedsGrad(*(torch.is_grad_enabled() and x is not None and x.requires_grad for x in student.tensors)),
        autocast=get_autocast_dtype(input) is not None,
        workspace_mib=workspace_limit,
    )
    loss, *stats = LinearDistillation.apply(*deduplicate_inputs(*student.tensors), call, denominator)
    return (loss, DistillationStats(*stats)) if return_stats else loss


def make_divergence_options(beta: Any, temperature: Any, hard_weight: Any) -> DivergenceOptions:
    """Check the options that both distillation losses share, and return them as a record."""
    return DivergenceOptions(
        beta=check_number("beta", beta, 0, 1),
        temperature=check_positive("temperature", temperature),
        hard_weight=check_number("hard_weight", hard_weight, 0),
    )


def _check_divergence_options(
    beta: Any, temperature: Any, hard_weight: Any, target: Tensor | None
) -> DivergenceOptions:
    """Return `make_divergence_options(...)`, and check that a nonzero `hard_weight` has a `target`."""
    options = make_divergence_options(beta, temperature, hard_weight)
    if options.hard_weight and target is None:
        raise ValueError(f"hard_weight is {hard_weight}, but must be 0 without a target")
    return options


def check_num_classes(num_classes: Any) -> None:
    if num_classes is not None and check_integer("num_classes", num_classes) < 1:
        raise ValueError(f"num_classes is {num_classes}, but must be positive")


def _check_class_counts(name: str, class_count: int, teacher_class_count: int, num_classes: int | None) -> int:
    """Check the class counts of the arguments `name` and `teacher_{name}`, and return the number of classes to use."""
    check_num_classes(num_classes)
    if num_classes is None and class_count != teacher_class_count:
        raise ValueError(
            f"teacher_{name} has {teacher_class_count} classes, but must have {class_count}, as {name} has. If the "
            "vocabularies differ only in padding, pass num_classes= to use the first num_classes classes of each"
        )
    if num_classes is not None and num_classes > min(class_count, teacher_class_count):
        raise ValueError(
            f"num_classes is {num_classes}, but must not exceed the {class_count} classes of {name} "
            f"or the {teacher_class_count} classes of teacher_{name}"
        )
    return class_count if num_classes is None else int(num_classes)


def _check_target(target: Tensor | None, input_name: str, input: Tensor) -> None:
    """Check the token count of `input`, which has one row for each token, and any `target` against its shape."""
    check_count(input_name, "tokens", input.numel() // input.shape[-1])
    if target is not None:
        check_integer_tensor("target", target, input)
        check_shape("target", target, input.shape[:-1], "one class index for each token")


def _check_head(prefix: str, input: Tensor, head: Tensor | LinearHead, device_tensor: Tensor | None) -> LinearHead:
    """Check one model's arguments, whose names start with `prefix`, and return `head` as a `LinearHead`."""
    input_name, name = f"{prefix}input", f"{prefix}head"
    check_floating_tensor(input_name, input, device_tensor)
    check_ndim(input_name, input, 1, math.inf, "(..., D)")
    if not isinstance(head, (Tensor, LinearHead)):
        raise TypeError(f"{name} is a {type(head).__name__}, but must be a weight tensor or a LinearHead")
    weight, bias, logit_scale, softcap = head if isinstance(head, LinearHead) else LinearHead(head)
    check_floating_tensor(name, weight, input)
    check_ndim(name, weight, 2, 2, "(V, D)")
    check_shape(name, weight, (weight.shape[0], input.shape[-1]), f"the same hidden size as {input_name}")
    check_count(name, "classes", weight.shape[0], 1)
    check_count(name, "columns", weight.shape[1], 1)
    if bias is not None:
        check_floating_tensor(f"{name}.bias", bias, input)
        check_shape(f"{name}.bias", bias, weight.shape[:1], "one value for each class")
    softcap = None if softcap is None else check_positive(f"{name}.softcap", softcap)
    return LinearHead(weight, bias, check_number(f"{name}.logit_scale", logit_scale), softcap)


def _make_model(input: Tensor, head: LinearHead, dtype: torch.dtype) -> DistillationModel:
    return DistillationModel(input, head.weight, head.bias, head.logit_scale, head.softcap or 0.0, dtype)


def _get_reference_kwargs(
    divergence: DivergenceOptions, softmax: SoftmaxOptions, normalizer: float | Tensor | None, num_classes: int
) -> dict[str, Any]:
    reduction_kwargs = {"ignore_index": softmax.ignore_index, "reduction": softmax.reduction, "normalizer": normalizer}
    return divergence._asdict() | reduction_kwargs | {"num_classes": num_classes}
