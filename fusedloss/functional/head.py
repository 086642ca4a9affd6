"""The losses of a linear head, fused with its matmul so that the full logits are never stored."""

import functools
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss import reference
from fusedloss.autograd.common.function_utils import deduplicate_inputs
from fusedloss.autograd.linear_cross_entropy import LinearCrossEntropy
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import (
    check_choice,
    check_normalizer,
    check_token_temperatures,
    check_workspace_mib,
    is_dtensor,
)
from fusedloss.functional.chunked_head import apply_chunked_head, needs_chunked_head
from fusedloss.functional.cross_entropy import (
    apply_temperature,
    check_class_weight,
    get_softmax_kwargs,
    make_softmax_options,
)
from fusedloss.functional.dtensor_head import compute_dtensor_loss, compute_dtensor_stats, unwrap_head
from fusedloss.functional.head_checks import (
    check_chunked_head_options,
    check_class_ids,
    check_head_inputs,
    check_quantization,
    check_token_weight,
    check_torch_options,
)
from fusedloss.functional.sharded_head import ShardOptions, apply_sharded_head, make_shard_options
from fusedloss.functional.support import merge_support, normalize_over_support
from fusedloss.kernels.chunked_linear.types import NeedsGrad
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.linear_cross_entropy.extension import LinearCrossEntropyCall
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.types import HeadInputs, HeadOptions
from fusedloss.kernels.runtime.compat import get_autocast_dtype
from fusedloss.reference.common import mask_nonpositive
from fusedloss.shift import shift_score_ids, shift_targets
from fusedloss.stats import LossStats, TokenStats
from fusedloss.types import TAILS, Reduction, Tail


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = ...,
    weight: Tensor | None = ...,
    ignore_index: int | None = ...,
    reduction: Reduction = ...,
    label_smoothing: float = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    z_loss: float = ...,
    normalizer: float | Tensor | None = ...,
    token_weight: Tensor | None = ...,
    shift: int = ...,
    workspace_mib: float | None = ...,
    tail: Tail = ...,
    group: ProcessGroup | None = ...,
    vocab_range: tuple[int, int] | None = ...,
    reduce_input_grad: bool = ...,
    options: "torch.nn.LinearCrossEntropyOptions | None" = ...,
    return_stats: Literal[False] = ...,
) -> Tensor: ...


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = ...,
    weight: Tensor | None = ...,
    ignore_index: int | None = ...,
    reduction: Reduction = ...,
    label_smoothing: float = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    z_loss: float = ...,
    normalizer: float | Tensor | None = ...,
    token_weight: Tensor | None = ...,
    shift: int = ...,
    workspace_mib: float | None = ...,
    tail: Tail = ...,
    group: ProcessGroup | None = ...,
    vocab_range: tuple[int, int] | None = ...,
    reduce_input_grad: bool = ...,
    options: "torch.nn.LinearCrossEntropyOptions | None" = ...,
    return_stats: Literal[True],
) -> tuple[Tensor, LossStats]: ...


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = ...,
    weight: Tensor | None = ...,
    ignore_index: int | None = ...,
    reduction: Reduction = ...,
    label_smoothing: float = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    z_loss: float = ...,
    normalizer: float | Tensor | None = ...,
    token_weight: Tensor | None = ...,
    shift: int = ...,
    workspace_mib: float | None = ...,
    tail: Tail = ...,
    group: ProcessGroup | None = ...,
    vocab_range: tuple[int, int] | None = ...,
    reduce_input_grad: bool = ...,
    options: "torch.nn.LinearCrossEntropyOptions | None" = ...,
    return_stats: bool,
) -> Tensor | tuple[Tensor, LossStats]: ...


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    tail: Tail = "exact",
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
    reduce_input_grad: bool = True,
    options: "torch.nn.LinearCrossEntropyOptions | None" = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, LossStats]:
    """Compute `cross_entropy` of `F.linear(input, linear_weight, linear_bias)` without storing those logits.

    Ignored tokens cost no matmul time. Probability targets and a K-dimensional `linear_weight` take a slower path,
    with float32 matmuls, that does not support `shift`, `tail`, `group` or `return_stats`.

    Args:
        input: hidden states, `(..., D)`.
        linear_weight: the weight of the linear head, `(V, D)`, or `(V, *out_features, D)` for a K-dimensional loss.
        target: class indices, `(..., *out_features)`, or probabilities, `(..., V, *out_features)`.
        linear_bias: `(V, *out_features)`.
        weight: a constant weight for each class, `(V,)`.
        ignore_index: tokens with this target add nothing to the loss or the gradients. `None` means -100.
        reduction: `"mean"` divides by the non-ignored targets' total class weight; `"sum"`; or `"none"`.
        label_smoothing: the fraction of each target's probability that is spread uniformly over all classes.
        logit_scale: multiplies the logits, after the bias.
        softcap: replaces each scaled logit `z` by `softcap * tanh(z / softcap)`.
        z_loss: adds `z_loss * logsumexp**2` to each non-ignored token's loss.
        normalizer: a number or a scalar tensor that replaces the mean's denominator.
        token_weight: a constant factor on each token's loss, which broadcasts to the unreduced loss and may be a
            boolean mask. The denominator is unchanged.
        shift: a boolean or an integer `k >= 0`. Position `t` predicts `target[..., t + k]`, and the last `k` positions
            are ignored.
        workspace_mib: the limit on peak memory beyond inputs and gradients, in MiB. If it is too small, a
            `ValueError` reports the minimum.
        tail: `"8bit"` approximates the low-probability classes on 8-bit tensor cores, in calls that need gradients and
            are large enough to benefit. It supports bfloat16 means and sums without `label_smoothing` or `group`.
            Under `torch.compile`, it does not support `workspace_mib`.
        group: a process group across which the rows of `linear_weight` are sharded, as for `cross_entropy`. `input` is
            the same on every rank. A `DTensor` weight sharded by rows needs neither `group` nor `vocab_range`. With it,
            a `DTensor` `input` may be sharded by token, and gives `DTensor` results.
        vocab_range: with `group`, `(start, total)`: this rank's first class, and the class count over all ranks. The
            call then never synchronizes with the device. No rank may have more than `ceil(total / world_size)` classes.
        reduce_input_grad: whether to sum the gradient of `input` over the ranks that shard the classes. If False,
            `input` gets only the local classes' term, which the caller must all-reduce or reduce-scatter.
        options: PyTorch's chunking options, which have no effect here. To limit memory, pass `workspace_mib`.
        return_stats: also returns the unweighted cross-entropy, z-loss, accuracy and entropy, with no extra matmul.

    Returns:
        The float32 loss: a scalar, or `(..., *out_features)` for `reduction="none"`. With `return_stats`, the loss and
        its `LossStats`.

    Example:
        >>> hidden, head = torch.ones(2, 3, 8), torch.zeros(100, 8, requires_grad=True)
        >>> loss = fusedloss.linear_cross_entropy(hidden, head, torch.tensor([[5, 7, -100], [1, 2, 3]]))
        >>> loss.backward()
        >>> round(loss.item(), 3), head.grad.shape
        (4.605, torch.Size([100, 8]))
    """
    check_torch_options(options)
    softmax = make_softmax_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    if is_dtensor(linear_weight) and group is None:
        head = unwrap_head(input, linear_weight, linear_bias, vocab_range, reduce_input_grad)
        loss_fn = functools.partial(
            linear_cross_entropy,
            **get_softmax_kwargs(softmax),
            workspace_mib=workspace_mib,
            tail=tail,
            return_stats=return_stats,
        )
        return compute_dtensor_loss(loss_fn, head, softmax, target, weight, token_weight, normalizer, shift)
    inputs = check_head_inputs(input, linear_weight, linear_bias, target, group, allows_chunked_head=True)
    shard_options = make_shard_options(group, vocab_range, reduce_input_grad)
    if token_weight is not None:
        token_weight = check_token_weight(token_weight, inputs)
    if group is None:  # with a group, `exchange_class_shards` checks `weight` against the total class count
        weight = check_class_weight(weight, inputs.hidden, inputs.weight.shape[0])
    inputs = inputs._replace(class_weight=weight, token_weight=token_weight)
    denominator = check_normalizer(normalizer, reduction, inputs.hidden)
    head_options = _make_head_options(inputs, softmax, workspace_mib)
    check_choice("tail", tail, TAILS)
    return_stats = check_flag("return_stats", return_stats)
    if is_chunked := needs_chunked_head(inputs):
        check_chunked_head_options(
            inputs.target, softmax.ignore_index, shift=shift, tail=tail, group=group, return_stats=return_stats
        )

    if should_use_reference("linear_cross_entropy", inputs.hidden, inputs.weight, inputs.bias):
        kwargs: dict[str, Any] = dict(
            weight=weight, token_weight=token_weight, normalizer=normalizer, shift=shift, group=group
        )
        kwargs |= get_softmax_kwargs(softmax)
        return reference.linear_cross_entropy(**_get_reference_operands(inputs), **kwargs, return_stats=return_stats)
    if is_chunked:
        return apply_chunked_head(inputs, head_options, denominator)
    if tail == "8bit" and any(head_options.needs_grad):
        check_quantization(head_options, group)
        head_options = head_options._replace(allows_quantization=True)
    if return_stats:
        head_options = head_options._replace(needs_token_stats=True, needs_loss_stats=True)
    if shift is not False:
        inputs = inputs._replace(target=shift_targets(inputs.target, shift, softmax.ignore_index))
    results = _apply_head(inputs, denominator, head_options, shard_options, {})
    if results.valid_token_count is None or results.stat_means is None:
        return results.loss
    return results.loss, LossStats(results.valid_token_count, *results.stat_means.unbind())


@overload
def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = ...,
    support_ids: Tensor | None = ...,
    score_ids: None = ...,
    linear_bias: Tensor | None = ...,
    ignore_index: int | None = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    shift: int = ...,
    workspace_mib: float | None = ...,
    group: ProcessGroup | None = ...,
    vocab_range: tuple[int, int] | None = ...,
    reduce_input_grad: bool = ...,
) -> TokenStats: ...


@overload
def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = ...,
    support_ids: Tensor | None = ...,
    score_ids: Tensor,
    linear_bias: Tensor | None = ...,
    ignore_index: int | None = ...,
    logit_scale: float = ...,
    softcap: float | None = ...,
    shift: int = ...,
    workspace_mib: float | None = ...,
    group: ProcessGroup | None = ...,
    vocab_range: tuple[int, int] | None = ...,
    reduce_input_grad: bool = ...,
) -> tuple[TokenStats, Tensor]: ...


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    shift: int = False,
    workspace_mib: float | None = None,
    group: ProcessGroup | None = None,
    vocab_range: tuple[int, int] | None = None,
    reduce_input_grad: bool = True,
) -> TokenStats | tuple[TokenStats, Tensor]:
    """Compute each token's log-probability, entropy, logsumexp and prediction, for RL and preference losses.

    Args:
        input: hidden states, `(..., D)`.
        linear_weight: the weight of the linear head, `(V, D)`.
        target: class indices, `(...)`.
        temperature: divides the logits last, after scale and cap, as samplers do. It is a number, or a constant
            tensor that broadcasts to `target`, which `shift` does not move. A token gets NaN if its value in that
            tensor is not positive.
        support_ids: `(..., K)` classes that each token was sampled from, as after top-k or top-p filtering. `log_prob`
            and the scores are then normalized over these classes and the target; the other statistics are not. They
            may repeat, a negative one is padding, and `shift` moves them with the targets.
        score_ids: `(..., K)` additional classes for each token, such as a teacher's top K. They may repeat, a negative
            one is padding, and `shift` moves them with the targets.
        linear_bias: `(V,)`.
        ignore_index: tokens with this target are ignored. `None` means -100.
        logit_scale: multiplies the logits, after the bias.
        softcap: replaces each scaled logit `z` by `softcap * tanh(z / softcap)`.
        shift: a boolean or an integer `k >= 0`. Position `t` predicts `target[..., t + k]`, and the last `k` positions
            are ignored.
        workspace_mib: a limit on memory, as for `linear_cross_entropy`. Until backward, the workspace holds the
            exponentials of as many tokens as fit. Those tokens need three matmuls instead of four, except in
            float16 or under `torch.compile`.
        group: a process group across which the rows of `linear_weight` are sharded, as for `linear_cross_entropy`.
        vocab_range: with `group`, `(start, total)`, as for `linear_cross_entropy`.
        reduce_input_grad: as for `linear_cross_entropy`.

    Returns:
        `TokenStats`, each shaped like `target`. `prediction` is int64, and the others are float32. With
        `score_ids`, also their float32 log-probabilities, `(..., K)`, which are 0 for padding and for ignored tokens.

    Example:
        >>> hidden, head = torch.eye(2), torch.tensor([[2.0, 0.0], [0.0, 0.0], [0.0, 2.0]])
        >>> stats = fusedloss.linear_token_stats(hidden, head, torch.tensor([0, 1]))
        >>> [round(value, 2) for value in stats.log_prob.tolist()], stats.prediction.tolist()
        ([-0.24, -2.24], [0, 2])
    """
    softmax = make_softmax_options(ignore_index, "none", logit_scale=logit_scale, softcap=softcap)
    class_ids = {"support_ids": support_ids, "score_ids": score_ids}
    if is_dtensor(linear_weight) and group is None:
        head = unwrap_head(input, linear_weight, linear_bias, vocab_range, reduce_input_grad)
        stats_fn = functools.partial(
            linear_token_stats,
            ignore_index=ignore_index,
            logit_scale=logit_scale,
            softcap=softcap,
            workspace_mib=workspace_mib,
        )
        return compute_dtensor_stats(stats_fn, head, softmax.ignore_index, target, temperature, class_ids, shift)
    inputs = check_head_inputs(input, linear_weight, linear_bias, target, group)
    shard_options = make_shard_options(group, vocab_range, reduce_input_grad)
    for name, ids in class_ids.items():
        check_class_ids(name, ids, inputs.target)
    if isinstance(temperature, Tensor):
        temperature = check_token_temperatures(temperature, inputs.target)
    else:
        softmax = apply_temperature(softmax, temperature)
    options = _make_head_options(inputs, softmax, workspace_mib, needs_token_stats=True)

    if should_use_reference("linear_token_stats", inputs.hidden, inputs.weight, inputs.bias):
        kwargs: dict[str, Any] = dict(ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap, shift=shift)
        kwargs |= dict(temperature=temperature, group=group, **class_ids)
        return reference.linear_token_stats(**_get_reference_operands(inputs), **kwargs)
    target = shift_targets(inputs.target, shift, softmax.ignore_index)
    class_ids = {name: None if ids is None else shift_score_ids(ids, shift) for name, ids in class_ids.items()}
    inputs, support_ids = inputs._replace(target=target, score_ids=class_ids["score_ids"]), class_ids["support_ids"]
    if isinstance(temperature, Tensor):
        inputs = inputs._replace(temperature=mask_nonpositive(temperature.float()).contiguous())
    if support_ids is None:
        stats, scores = _compute_token_stats(inputs, options, shard_options, class_ids)
    else:
        support = merge_support(support_ids, inputs.score_ids, target, softmax.ignore_index)
        inputs, options = inputs._replace(score_ids=support.ids), options._replace(has_support=True)
        stats, scores = _compute_token_stats(inputs, options, shard_options, class_ids)
        assert scores is not None
        log_prob, scores = normalize_over_support(support, stats.log_prob, scores)
        stats = TokenStats(log_prob, *stats[1:])  # torch.compile 2.11 cannot return the result of `_replace`
    return stats if scores is None else (stats, scores)


def _get_reference_operands(inputs: HeadInputs) -> dict[str, Any]:
    return {"input": inputs.hidden, "linear_weight": inputs.weight, "target": inputs.target, "linear_bias": inputs.bias}


def _compute_token_stats(
    inputs: HeadInputs, options: HeadOptions, shard_options: ShardOptions | None, class_ids: dict[str, Tensor | None]
) -> tuple[TokenStats, Tensor | None]:
    """Return the statistics, and the log-probabilities of any `inputs.score_ids`."""
    results = _apply_head(inputs, None, options, shard_options, class_ids)
    assert results.entropy is not None and results.logsumexp is not None and results.prediction is not None
    log_prob = 0.0 - results.loss  # negating would give -0.0 for ignored tokens
    return TokenStats(log_prob, results.entropy, results.logsumexp, results.prediction), results.scores


def check_matmul_dtype(name: str, operand: Tensor, other_name: str, other: Tensor) -> torch.dtype:
    """Return the autocast dtype if autocast is enabled, else the dtype that `operand` and `other` must share."""
    if dtype := get_autocast_dtype(other):
        return dtype
    if operand.dtype != other.dtype:
        raise TypeError(
            f"{name} is {operand.dtype}, but must match {other_name}, which is {other.dtype}, unless under autocast"
        )
    return other.dtype


def _make_head_options(
    inputs: HeadInputs, softmax: SoftmaxOptions, workspace_mib: float | None, *, needs_token_stats: bool = False
) -> HeadOptions:
    def needs_grad(input: Tensor | None) -> bool:
        return torch.is_grad_enabled() and input is not None and input.requires_grad

    return HeadOptions(
        softmax=softmax,
        dtype=check_matmul_dtype("linear_weight", inputs.weight, "input", inputs.hidden),
        needs_grad=NeedsGrad(
            hidden=needs_grad(inputs.hidden), weight=needs_grad(inputs.weight), bias=needs_grad(inputs.bias)
        ),
        autocast=get_autocast_dtype(inputs.hidden) is not None,
        needs_token_stats=needs_token_stats,
        workspace_mib=check_workspace_mib(workspace_mib),
        has_float32_weight_grad=_has_float32_grad_dtype(inputs.weight),
    )


def _has_float32_grad_dtype(weight: Tensor) -> bool:
    """Return whether `weight.grad_dtype` is float32. torch.compile cannot read it, and ignores it in backward."""
    return not torch.compiler.is_compiling() and weight.is_leaf and weight.grad_dtype == torch.float32


def _apply_head(
    inputs: HeadInputs,
    normalizer: Tensor | None,
    options: HeadOptions,
    shard_options: ShardOptions | None,
    class_ids: dict[str, Tensor | None],
) -> HeadResults:
    """Apply the autograd Function to checked `inputs`, whose targets are already shifted."""
    if shard_options is not None:
        return apply_sharded_head(inputs, normalizer, options, shard_options, class_ids)
    differentiable_inputs = deduplicate_inputs(inputs.hidden, inputs.weight, inputs.bias)
    return HeadResults(
        *LinearCrossEntropy.apply(*differentiable_inputs, LinearCrossEntropyCall(inputs, options), normalizer)
    )
