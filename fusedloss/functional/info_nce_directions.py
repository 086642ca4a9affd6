"""InfoNCE between queries and documents in up to four directions, as sentence-transformers defines it.

This module arranges the rows as kernels/info_nce/directions.py describes.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.functional.checks import check_temperature
from fusedloss.functional.info_nce import check_queries_and_keys, compute_info_nce
from fusedloss.functional.ranks import exchange_shard_sizes
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.info_nce.directions import Directions
from fusedloss.kernels.info_nce.negatives import NegativeOptions
from fusedloss.kernels.runtime.compat import disable_compile
from fusedloss.kernels.small_batch.types import is_small_shape

SAME_TYPE_DIRECTIONS = frozenset({"query_to_query", "doc_to_doc"})  # these do not contain the positive pair


def compute_multi_direction_loss(
    queries: Tensor,
    *documents: Tensor,
    directions: Collection[str],
    is_joint: bool,
    temperature: float | Tensor,
    normalize: bool,
    hardness: float = 0.0,
    own_hardness: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Return the mean loss of `queries`, whose positives and then any hard negatives are `documents`.

    `directions` must include "query_to_doc". There, `own_hardness` applies to a query's own hard negatives, and
    `hardness` to the other negatives. `SAME_TYPE_DIRECTIONS` require `is_joint`. With a joint softmax over several
    directions, or with two different hardnesses, all of `documents` must have the shape of `queries`.
    """
    compute_loss = functools.partial(
        compute_info_nce,
        key_labels=None,
        dtype=check_queries_and_keys(queries, documents[0]),
        temperature=check_temperature(temperature, queries),
        softmax=SoftmaxOptions(),
        normalize=normalize,
        group=group,
    )
    if len(documents) == 1:  # `own_hardness` applies to no document, and equal values need no grouping
        own_hardness = hardness
    options = Directions(
        len(documents),
        query_to_query="query_to_query" in directions,
        doc_to_query="doc_to_query" in directions,
        doc_to_doc="doc_to_doc" in directions,
        is_joint=is_joint,
    )
    if hardness or own_hardness:
        options = options._replace(hardness=hardness, own_hardness=own_hardness)
    if not _should_split_reverse_direction(queries, options, group):
        loss = _compute_single_call(compute_loss, queries, documents, options)
        is_empty = group is None and queries.shape[0] == 0
        return loss + math.log(2) if is_joint and options.doc_to_query and not is_empty else loss

    if options.query_to_query:  # see `_compute_single_call`
        queries, documents = queries.float(), tuple(column.float() for column in documents)
    if is_joint:
        compute_loss = functools.partial(compute_loss, softmax=SoftmaxOptions(reduction="none"))
    loss = _compute_single_call(compute_loss, queries, documents, options._replace(doc_to_query=False))
    reverse_loss = compute_loss(documents[0], queries)
    if not is_joint:
        return (loss + reverse_loss) / 2
    # Both softmaxes have the same target logit, which the joint softmax counts twice.
    query_count = queries.shape[0] if group is None else _compute_mean_query_count(queries, group)
    return torch.logaddexp(loss, reverse_loss).sum() / (query_count or 1)


@disable_compile
def _compute_mean_query_count(queries: Tensor, group: ProcessGroup) -> float:
    """Return the number of queries per rank, which is a mean's denominator under DDP."""
    (shards,) = exchange_shard_sizes(group, queries, [len(queries)], {})
    return shards.mean_size


def _needs_grouped_keys(options: Directions) -> bool:
    """Return False if `info_nce_loss` has these `options`."""
    has_joint_softmax = options.is_joint and (options.query_to_query or options.is_paired)
    return has_joint_softmax or options.hardness != options.own_hardness


def _should_split_reverse_direction(queries: Tensor, options: Directions, group: ProcessGroup | None) -> bool:
    """Return True if doc_to_query takes a call of its own. Paired tokens would add the matmuls of doc_to_doc."""
    if not options.doc_to_query or options.doc_to_doc or not _needs_grouped_keys(options):
        return False
    query_count, dim = queries.shape
    return group is not None or not is_small_shape(2 * query_count, options.group_size * query_count, dim)


def _compute_single_call(
    compute_loss: Callable[..., Tensor], queries: Tensor, documents: Sequence[Tensor], options: Directions
) -> Tensor:
    """Return the loss of one call of the kernels. For a joint softmax with doc_to_query, it lacks log(2)."""
    if not _needs_grouped_keys(options):
        keys = torch.cat(list(documents)) if len(documents) > 1 else documents[0]
        negatives = NegativeOptions(hardness=options.hardness)
        return compute_loss(queries, keys, symmetric=options.doc_to_query, negatives=negatives)
    groups = torch.stack([queries, *documents] if options.positive_index else list(documents), 1)
    if options.query_to_query or options.doc_to_doc:  # the directions' gradients may cancel, so round only their sum
        groups = groups.float()
    keys = groups.flatten(0, 1)
    if options.is_paired:  # the backward of even a full slice makes a copy
        tokens = keys if len(documents) == 1 else groups[:, :2].flatten(0, 1)
    else:
        tokens = groups[:, 0] if options.query_to_query else queries
    return compute_loss(tokens, keys, directions=options)
