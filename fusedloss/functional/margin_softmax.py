"""The margin softmax. A small batch without a `group` or `workspace_mib` runs on kernels/small_batch.

Any other call runs on the linear cross-entropy's kernels, "the head", with embeddings as tokens and centers as classes.
"""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.collectives import ShardLayout, all_gather_concat, all_reduce_sum
from fusedloss.autograd.common.vocab_parallel import rotate_class_indices
from fusedloss.autograd.margin_softmax import (
    AllGatherRows,
    CentersNormGradient,
    MarginSoftmaxHead,
    SelectLocalTerms,
    ShardedMarginSoftmaxHead,
    compute_margin_softmax_factors,
)
from fusedloss.autograd.normalized_rows import NormGradient, prepare_rows, prepare_uncast_rows
from fusedloss.autograd.small_batch import compute_small_batch_loss
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import (
    check_count,
    check_integer_tensor,
    check_number,
    check_positive,
    check_shape,
    check_workspace_mib,
)
from fusedloss.functional.cross_entropy import make_softmax_options
from fusedloss.functional.labeled_batch import check_rows
from fusedloss.functional.labels import check_labels
from fusedloss.functional.ranks import exchange_shard_sizes, get_row_invariants
from fusedloss.kernels.chunked_linear.types import NeedsGrad
from fusedloss.kernels.embeddings.normalization import PreparedRows
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.types import HeadInputs, HeadOptions
from fusedloss.kernels.margin_softmax.extension import MarginSoftmaxCall
from fusedloss.kernels.margin_softmax.small_batch import MarginSoftmaxParams
from fusedloss.kernels.runtime.compat import disable_compile, get_autocast_dtype
from fusedloss.kernels.small_batch.types import SmallBatchOptions, is_small_batch
from fusedloss.reference import margin_softmax as reference
from fusedloss.stats import LossStats
from fusedloss.types import Reduction


@overload
def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = ...,
    arc_margin: float = ...,
    cos_margin: float = ...,
    ignore_index: int | None = ...,
    reduction: Reduction = ...,
    label_smoothing: float = ...,
    workspace_mib: float | None = ...,
    group: ProcessGroup | None = ...,
    return_stats: Literal[False] = ...,
) -> Tensor: ...


@overload
def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = ...,
    arc_margin: float = ...,
    cos_margin: float = ...,
    ignore_index: int | None = ...,
    reduction: Reduction = ...,
    label_smoothing: float = ...,
    workspace_mib: float | None = ...,
    group: ProcessGroup | None = ...,
    return_stats: Literal[True],
) -> tuple[Tensor, LossStats]: ...


@overload
def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = ...,
    arc_margin: float = ...,
    cos_margin: float = ...,
    ignore_index: int | None = ...,
    reduction: Reduction = ...,
    label_smoothing: float = ...,
    workspace_mib: float | None = ...,
    group: ProcessGroup | None = ...,
    return_stats: bool,
) -> Tensor | tuple[Tensor, LossStats]: ...


def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = 64.0,
    arc_margin: float = 0.5,
    cos_margin: float = 0.0,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    workspace_mib: float | None = None,
    group: ProcessGroup | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, LossStats]:
    """The cross-entropy of `scale` times the cosines between embeddings and class centers, with a margin on the target.

    With `theta` the angle to its center, the target's cosine becomes `cos(theta + arc_margin) - cos_margin`. Past
    `theta = pi - arc_margin` it is `cos(theta) - arc_margin * sin(arc_margin) - cos_margin`. The defaults are ArcFace;
    `arc_margin=0, cos_margin=0.35` is CosFace, and no margin is the normalized softmax.

    Under autocast, the embeddings and centers are cast. Otherwise, two different dtypes are multiplied in float32.

    Args:
        embeddings: `(N, D)`, of any norm.
        centers: `(C, D)`, of any norm.
        labels: `(N,)` class indices.
        scale: multiplies every cosine.
        arc_margin: added to the target's angle, in radians.
        cos_margin: subtracted from the target's cosine.
        ignore_index: rows with this label add nothing to the loss or the gradients. `None` means -100.
        reduction: `"mean"` or `"sum"` over the non-ignored rows, or `"none"`.
        label_smoothing: the probability that is spread evenly over all classes, from 0 to 1.
        workspace_mib: a limit on memory, as for `linear_cross_entropy`. It excludes copies in another dtype.
        group: a process group in which each rank has its own rows and a shard of the centers, as in Partial FC.
            Labels index all ranks' centers in rank order. Every rank gets the mean or sum over all ranks' rows, or
            its own rows' losses. Keep the centers outside DDP: they get that result's gradient. The embeddings'
            gradient is correct once DDP has averaged it.
        return_stats: also return `LossStats`, over all ranks' rows. Its accuracy is of the cosines without the margin,
            and its cross-entropy and entropy are of the logits with it.

    Returns:
        The float32 loss: a scalar, or `(N,)` for `reduction="none"`. With `return_stats`, the loss and its `LossStats`.

    Example:
        >>> embeddings = centers = torch.eye(4)
        >>> round(fusedloss.margin_softmax_loss(embeddings, centers, torch.arange(4), scale=2.0).item(), 3)
        0.418
    """
    check_rows("embeddings", embeddings)
    check_rows("centers", centers, embeddings)
    check_shape("centers", centers, (centers.shape[0], embeddings.shape[1]), "as many dimensions as the embeddings")
    check_count("centers", "rows", centers.shape[0], 1 if group is None else 0)
    check_integer_tensor("labels", labels, embeddings)
    labels = check_labels("labels", labels, embeddings).long().contiguous()
    scale, arc_margin, cos_margin = check_margin_options(scale, arc_margin, cos_margin)
    is_grad_enabled, return_stats = torch.is_grad_enabled(), check_flag("return_stats", return_stats)
    softmax = make_softmax_options(ignore_index, reduction, label_smoothing, scale)
    options = HeadOptions(
        softmax=softmax,
        dtype=get_autocast_dtype(embeddings) or (centers.dtype if centers.dtype == embeddings.dtype else torch.float32),
        needs_grad=NeedsGrad(
            is_grad_enabled and embeddings.requires_grad, is_grad_enabled and centers.requires_grad, bias=False
        ),
        needs_token_stats=return_stats,
        needs_loss_stats=return_stats,
        workspace_mib=check_workspace_mib(workspace_mib),
    )

    if should_use_reference("margin_softmax_loss", embeddings, centers):
        return reference.margin_softmax_loss(
            embeddings,
            centers,
            labels,
            scale=scale,
            arc_margin=arc_margin,
            cos_margin=cos_margin,
            ignore_index=softmax.ignore_index,
            reduction=reduction,
            label_smoothing=softmax.label_smoothing,
            group=group,
            return_stats=return_stats,
        )
    params = MarginSoftmaxParams(labels, scale, arc_margin, cos_margin, softmax.ignore_index, softmax.label_smoothing)
    if group is None and workspace_mib is None and is_small_batch(embeddings, centers):
        small_options = SmallBatchOptions(
            options.dtype, normalize=True, reduction=reduction, has_ignored_terms=True, needs_stats=return_stats
        )
        result = compute_small_batch_loss(params, small_options, embeddings, centers)
        if not return_stats:
            return result
        loss, stat_sums = result
        return loss, LossStats(stat_sums[0].long(), *(stat_sums[1:] / stat_sums[0].clamp(min=1)).unbind())

    if group is None:
        results = _compute_head_loss(embeddings, centers, params, options)
    else:
        results = _compute_partial_fc_loss(embeddings, centers, params, options, group)
    if results.valid_token_count is None or results.stat_means is None:
        return results.loss
    return results.loss, LossStats(results.valid_token_count, *results.stat_means.unbind())


def check_margin_options(scale: float, arc_margin: float, cos_margin: float) -> tuple[float, float, float]:
    """Check `scale`, `arc_margin` and `cos_margin`, and return them as floats."""
    return (
        check_positive("scale", scale),
        check_number("arc_margin", arc_margin, 0, math.pi),
        check_number("cos_margin", cos_margin),
    )


@disable_compile
def _compute_partial_fc_loss(
    embeddings: Tensor, centers: Tensor, params: MarginSoftmaxParams, options: HeadOptions, group: ProcessGroup
) -> HeadResults:
    """Return the results for `centers` sharded over `group`. Each rank multiplies all ranks' rows by its centers."""
    invariants: dict[str, Any] = get_row_invariants("embeddings", embeddings) | get_row_invariants("centers", centers)
    invariants |= {
        "ignore_index": params.ignore_index,
        "label_smoothing": params.label_smoothing,
        "return_stats": options.needs_loss_stats,
    }
    row_shards, center_shards = exchange_shard_sizes(group, embeddings, [len(embeddings), len(centers)], invariants)
    check_count("the group", "centers", center_shards.total, 1)
    targets, _, softmax = rotate_class_indices(
        all_gather_concat(params.labels, row_shards), None, options.softmax, center_shards
    )
    unreduced_options = options._replace(softmax=softmax._replace(reduction="none"))
    all_embeddings = AllGatherRows.apply(embeddings, row_shards)
    results = _compute_head_loss(
        all_embeddings, centers, params._replace(labels=targets), unreduced_options, center_shards
    )
    local_terms = SelectLocalTerms.apply(results.loss, row_shards)
    if softmax.reduction == "none":
        return results._replace(loss=local_terms)
    # The value is the sum of all terms, but this rank's `grad_output` flows only to its local terms.
    total = results.loss.detach().sum() + (local_terms - local_terms.detach()).sum()
    if softmax.reduction == "mean":
        total = total / (targets != softmax.ignore_index).sum().clamp(min=1)
    return results._replace(loss=total)


def _compute_head_loss(
    embeddings: Tensor,
    centers: Tensor,
    params: MarginSoftmaxParams,
    options: HeadOptions,
    shards: ShardLayout | None = None,
) -> HeadResults:
    """Return the results of one call of the linear cross-entropy.

    With `shards`, `centers` is this rank's shard, and `params.labels` comes from `rotate_class_indices`, which numbers
    this rank's centers from 0.
    """
    tokens = prepare_rows(embeddings, options.dtype, normalize=True)
    # The head casts 16-bit centers to float32 itself, one slice at a time.
    is_float32 = options.dtype == torch.float32
    classes = prepare_uncast_rows(centers) if is_float32 else prepare_rows(centers, options.dtype, normalize=True)
    # A versine is 1 - cosine, here between a row and its target's center: see kernels/margin_softmax/margin.py. It is 0
    # on the ranks that do not hold that center, so an all-reduce gives every rank its value.
    versines, inverse_norm, token_scale = compute_margin_softmax_factors(
        tokens, classes.rows, params.labels, options.softmax
    )
    tokens = PreparedRows(tokens.rows, inverse_norm, tokens.factor)
    call = MarginSoftmaxCall(
        inputs=HeadInputs(tokens.rows, classes.rows, params.labels),
        options=options,
        token_scale=token_scale,
        class_scale=classes.inverse_norm,
        target_versine=versines if shards is None else all_reduce_sum(versines, shards.group),
        arc_margin=params.arc_margin,
        cos_margin=params.cos_margin,
    )
    placeholders = NormGradient.apply(embeddings, tokens), CentersNormGradient.apply(centers, classes)
    if shards is None:
        return HeadResults(*MarginSoftmaxHead.apply(*placeholders, None, call, None))
    return HeadResults(*ShardedMarginSoftmaxHead.apply(*placeholders, None, call, None, shards, False))
