"""InfoNCE. A small batch without a `group` runs on kernels/small_batch.

Any other call runs on the linear cross-entropy's kernels, "the head", with queries as tokens and keys as classes. The
second direction of a symmetric loss is either a second call with those roles swapped, or a "column softmax": a softmax
over each column of the first call's logits (kernels/info_nce/column_softmax.py).
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss import reference
from fusedloss.autograd.common.collectives import all_gather_concat
from fusedloss.autograd.common.recomputation import check_unchanged_on_recomputation
from fusedloss.autograd.info_nce import InfoNCEHead, TemperatureGradient, compute_info_nce_thresholds
from fusedloss.autograd.normalized_rows import Float32AllGatherConcat, NormGradient, prepare_rows
from fusedloss.autograd.small_batch import compute_small_batch_loss
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import (
    check_count,
    check_normalizer,
    check_number,
    check_shape,
    check_temperature,
    make_device_scalar,
)
from fusedloss.functional.cross_entropy import make_softmax_options
from fusedloss.functional.head import check_matmul_dtype
from fusedloss.functional.labeled_batch import check_rows
from fusedloss.functional.labels import check_labels, make_class_ids
from fusedloss.functional.ranks import exchange_shard_sizes, get_row_invariants
from fusedloss.functional.small_batch import split_scalar_argument
from fusedloss.kernels.chunked_linear.types import NeedsGrad
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.info_nce.directions import UNGROUPED, Directions, make_grouped_targets
from fusedloss.kernels.info_nce.duplicates import compute_label_runs
from fusedloss.kernels.info_nce.extension import InfoNCECall
from fusedloss.kernels.info_nce.negatives import PLAIN_NEGATIVES, NegativeOptions
from fusedloss.kernels.info_nce.small_batch import InfoNCEParams
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.types import ExtensionOptions, HeadInputs, HeadOptions
from fusedloss.kernels.runtime.compat import disable_compile
from fusedloss.kernels.small_batch.types import SmallBatchOptions, is_small_batch
from fusedloss.reference.common import mask_invalid_temperature
from fusedloss.types import Reduction


class _HeadOperand(NamedTuple):
    """The queries or the keys, prepared as the tokens or the classes of the linear cross-entropy."""

    rows: Tensor  # detached
    scale: Tensor | None  # multiplies each row's dot products: its inverse norm and, for queries, 1 / temperature
    placeholder: Tensor  # receives the rows' gradient: see `NormGradient`
    labels: Tensor | None = None  # from `make_class_ids`; read only where these rows are the head's classes

    def select_rows(self, index: slice) -> "_HeadOperand":
        if index.start == 0 and index.stop == self.rows.shape[0]:  # the backward of even a full slice makes a copy
            return self
        scale = None if self.scale is None else self.scale[index]
        return _HeadOperand(self.rows[index], scale, self.placeholder[index])


class _GlobalBatch(NamedTuple):
    """The rows of all ranks, and the indices at which this rank's rows start."""

    queries: Tensor  # gathered only if the loss is symmetric
    keys: Tensor
    query_start: int
    key_start: int
    mean_query_count: float | None  # per rank, which is a mean's denominator under DDP; None without a group
    query_labels: Tensor | None = None  # from `make_class_ids`; read only if the loss is symmetric
    key_labels: Tensor | None = None  # from `make_class_ids`


def info_nce_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    key_labels: Tensor | None = None,
    temperature: float | Tensor = 0.05,
    normalize: bool = True,
    symmetric: bool = False,
    false_negative_margin: float | None = None,
    hardness: float = 0.0,
    reduction: Reduction = "mean",
    group: ProcessGroup | None = None,
) -> Tensor:
    """The cross-entropy of `queries @ keys.T / temperature`, with key `i` as query `i`'s target.

    Under autocast, the queries and keys are cast.

    Args:
        queries: `(N, D)`.
        keys: `(M, D)` with `M >= N`; further keys are extra negatives.
        key_labels: `(M,)`, of any real dtype. Query `i` has key `i`'s label, and other rows with that label are
            excluded from its negatives, in both directions. With `group`, labels are compared across ranks, so they
            must be global ids.
        temperature: above 0. A number, or a tensor of one element, which may be learned.
        normalize: scale the rows to unit length, so that the similarities are cosines.
        symmetric: average with the loss from the first `N` keys to the queries, as CLIP does.
        false_negative_margin: exclude a key from a query's negatives if its similarity, before the temperature, exceeds
            the positive's minus this margin, which may be negative. With `symmetric`, the same applies to the queries
            of each key.
        hardness: at least 0. Add this multiple of its similarity, as a constant, to each negative's logit, from
            queries to keys only.
        reduction: `"mean"` or `"sum"` over the queries, or `"none"`.
        group: a process group; negatives come from all its ranks. The mean is as for `batch_hard_triplet_loss`.

    Returns:
        The float32 loss: a scalar, or `(N,)` for `reduction="none"`.

    Example:
        >>> queries = keys = torch.eye(4)
        >>> round(fusedloss.info_nce_loss(queries, keys, temperature=0.5).item(), 3)
        0.341
    """
    dtype = check_queries_and_keys(queries, keys)
    if key_labels is not None:
        key_labels = check_labels("key_labels", key_labels, keys)
    temperature = check_temperature(temperature, queries)
    softmax, negatives = make_softmax_options(-100, reduction), make_negative_options(false_negative_margin, hardness)
    normalize, symmetric = check_flag("normalize", normalize), check_flag("symmetric", symmetric)

    if should_use_reference("info_nce_loss", queries, keys):
        return reference.info_nce_loss(
            queries,
            keys,
            key_labels=key_labels,
            temperature=temperature,
            normalize=normalize,
            symmetric=symmetric,
            false_negative_margin=negatives.false_negative_margin,
            hardness=negatives.hardness or 0.0,
            reduction=reduction,
            group=group,
        )
    return compute_info_nce(
        queries,
        keys,
        key_labels,
        temperature,
        softmax,
        dtype,
        normalize=normalize,
        symmetric=symmetric,
        negatives=negatives,
        group=group,
    )


def check_queries_and_keys(queries: Tensor, keys: Tensor) -> torch.dtype:
    """Check `queries` and `keys`, and return the dtype of their matmul."""
    check_rows("queries", queries)
    check_rows("keys", keys, queries)
    check_shape("keys", keys, (keys.shape[0], queries.shape[1]), "as many dimensions as the queries")
    check_count("keys", "rows", keys.shape[0], queries.shape[0])
    dtype = check_matmul_dtype("keys", keys, "the queries", queries)
    check_unchanged_on_recomputation("keys", keys)
    return dtype


def make_negative_options(false_negative_margin: float | None, hardness: float) -> NegativeOptions:
    """Check `false_negative_margin` and `hardness`, and return them as `NegativeOptions`."""
    if false_negative_margin is not None:
        false_negative_margin = check_number("false_negative_margin", false_negative_margin)
    return NegativeOptions(false_negative_margin, check_number("hardness", hardness, 0) or None)


def compute_info_nce(
    queries: Tensor,
    keys: Tensor,
    key_labels: Tensor | None,
    temperature: float | Tensor,
    softmax: SoftmaxOptions,
    dtype: torch.dtype,
    *,
    normalize: bool,
    symmetric: bool = False,
    negatives: NegativeOptions = PLAIN_NEGATIVES,
    directions: Directions = UNGROUPED,
    group: ProcessGroup | None,
) -> Tensor:
    """Run the kernels of `info_nce_loss` on checked arguments, with matmuls in `dtype`.

    With `directions`, `queries` and `keys` are the tokens and the grouped keys of kernels/info_nce/directions.py. That
    excludes `key_labels`, `symmetric` and `negatives`.
    """
    if group is None and is_small_batch(queries, keys):
        temperature_tensor, temperature_value = split_scalar_argument(temperature, queries)
        options = SmallBatchOptions(dtype, normalize, softmax.reduction, symmetric)
        params = InfoNCEParams(temperature_value, key_labels, negatives, directions)
        return compute_small_batch_loss(params, options, queries, keys, temperature_tensor)

    # With a group or with `negatives`, the two directions have different logits. In float16, a column softmax has one
    # gradient scale for all tokens, which cannot cover a `grad_output` for each.
    shares_logits = symmetric and group is None and negatives == PLAIN_NEGATIVES
    has_column_softmax = shares_logits and (dtype != torch.float16 or softmax.reduction != "none")
    if isinstance(temperature, Tensor):
        temperature = mask_invalid_temperature(temperature)
    else:
        temperature = make_device_scalar(float(temperature), queries)
    if group is None:
        batch = _GlobalBatch(queries, keys, query_start=0, key_start=0, mean_query_count=None)
        if key_labels is not None:
            class_ids = make_class_ids(key_labels, 0)
            batch = batch._replace(query_labels=class_ids[: queries.shape[0]], key_labels=class_ids)
    else:
        batch = _gather_global_batch(queries, keys, symmetric, group, key_labels, directions)
    normalizer = check_normalizer(batch.mean_query_count, "mean", queries) if softmax.reduction == "mean" else None

    compute_loss = functools.partial(
        _compute_head_loss, temperature=temperature, normalizer=normalizer, softmax=softmax, negatives=negatives
    )
    local_queries = _make_head_operand(queries, dtype, normalize, temperature)
    all_keys = _make_head_operand(batch.keys, dtype, normalize, None)._replace(labels=batch.key_labels)
    if not symmetric:
        return compute_loss(local_queries, all_keys, batch.key_start, directions=directions)
    if has_column_softmax:
        return compute_loss(local_queries, all_keys, batch.key_start, has_column_softmax=True) / 2
    loss = compute_loss(local_queries, all_keys, batch.key_start, concurrent_calls=2)
    all_queries = local_queries if group is None else _make_head_operand(batch.queries, dtype, normalize, temperature)
    all_queries = all_queries._replace(labels=batch.query_labels)
    local_keys = all_keys.select_rows(slice(batch.key_start, batch.key_start + queries.shape[0]))
    reverse_negatives = negatives.get_reverse_options()
    reverse_loss = compute_loss(
        local_keys, all_queries, batch.query_start, negatives=reverse_negatives, concurrent_calls=2
    )
    return (loss + reverse_loss) / 2


@disable_compile
def _gather_global_batch(
    queries: Tensor,
    keys: Tensor,
    symmetric: bool,
    group: ProcessGroup,
    key_labels: Tensor | None,
    directions: Directions,
) -> _GlobalBatch:
    """Gather the keys and their labels from all ranks of `group`, and also the queries if `symmetric`."""
    invariants = get_row_invariants("queries", queries) | get_row_invariants("keys", keys)
    invariants["whether key_labels are given"] = key_labels is not None
    invariants["the number of documents for each query"] = directions.document_count
    query_shards, key_shards = exchange_shard_sizes(group, queries, [len(queries), len(keys)], invariants)
    class_ids = None if key_labels is None else make_class_ids(key_labels, key_shards.rank)
    return _GlobalBatch(
        queries=Float32AllGatherConcat.apply(queries, query_shards) if symmetric else queries,
        keys=Float32AllGatherConcat.apply(keys, key_shards),
        query_start=query_shards.start,
        key_start=key_shards.start,
        mean_query_count=query_shards.mean_size,
        query_labels=(
            all_gather_concat(class_ids[: len(queries)], query_shards) if class_ids is not None and symmetric else None
        ),
        key_labels=None if class_ids is None else all_gather_concat(class_ids, key_shards),
    )


def _make_head_operand(rows: Tensor, dtype: torch.dtype, normalize: bool, temperature: Tensor | None) -> _HeadOperand:
    """Prepare `rows` for the matmuls in `dtype`. If `temperature` is given, their scale is divided by it."""
    prepared = prepare_rows(rows, dtype, normalize)
    scale = prepared.inverse_norm
    if temperature is not None:
        scale = rows.new_ones(rows.shape[0], dtype=torch.float32) if scale is None else scale
        scale = scale / temperature.detach().reshape(())
    return _HeadOperand(prepared.rows, scale, NormGradient.apply(rows, prepared))


def _compute_head_loss(
    tokens: _HeadOperand,
    classes: _HeadOperand,
    target_start: int,
    *,
    temperature: Tensor,
    normalizer: Tensor | None,
    softmax: SoftmaxOptions,
    negatives: NegativeOptions,
    directions: Directions = UNGROUPED,
    concurrent_calls: int = 1,
    has_column_softmax: bool = False,
) -> Tensor:
    """Return the linear cross-entropy of `tokens` and `classes`, whose targets start at class `target_start`."""
    token_count, device = tokens.rows.shape[0], tokens.rows.device
    if directions == UNGROUPED:
        target = torch.arange(target_start, target_start + token_count, device=device)
    else:
        target = make_grouped_targets(directions, token_count, target_start, device)
    needs_temperature_grad = temperature.requires_grad and torch.is_grad_enabled()
    needs_grad = NeedsGrad(tokens.placeholder.requires_grad, classes.placeholder.requires_grad, bias=False)
    extension = ExtensionOptions(
        has_float32_gradients=True,
        has_distinct_targets=True,
        needs_temperature_grad=needs_temperature_grad,
        has_column_softmax=has_column_softmax,
        concurrent_calls=concurrent_calls,
    )
    has_transform = negatives != PLAIN_NEGATIVES or directions != UNGROUPED
    threshold = None
    if (margin := negatives.false_negative_margin) is not None:
        positives = classes.select_rows(slice(target_start, target_start + token_count))
        threshold = compute_info_nce_thresholds(
            tokens.rows, tokens.scale, positives.rows, positives.scale, temperature.detach().float(), margin
        )
    call = InfoNCECall(
        inputs=HeadInputs(tokens.rows, classes.rows, target),
        options=HeadOptions(softmax, tokens.rows.dtype, needs_grad),
        extension=extension,
        token_scale=tokens.scale,
        class_scale=classes.scale,
        label_runs=None if classes.labels is None else compute_label_runs(classes.labels),
        negatives=negatives,
        directions=directions,
        temperature=temperature.detach().float() if has_transform else None,
        threshold=threshold,
    )
    results = HeadResults(*InfoNCEHead.apply(tokens.placeholder, classes.placeholder, None, call, normalizer))
    if needs_temperature_grad:
        return TemperatureGradient.apply(results.loss, results.grad_log_temperature, temperature)
    return results.loss
