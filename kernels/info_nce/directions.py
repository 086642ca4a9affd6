"""InfoNCE in up to four directions between queries and documents, from one matrix of logits.

The keys are grouped by sample. A group holds the sample's query if a direction needs it, then its positive document,
then its hard negatives. If a direction starts at a document, the tokens are *paired*: each query is followed by its
positive, and each of the two is the other's target. Each direction is then a subset of the logits.

A joint softmax spans both rows of a pair. With t = exp(the positive's logit), and a and b the rows' sums of
exponentials over their negatives, its loss is

    log((2 t + a + b) / t) = log(2) + log((t + (a + b) / 2) / t)    with doc_to_query, which counts the positive again
    log((t + a + b) / t)   =          log((t + (2 a + 2 b) / 2) / t)    without it

So each row is an ordinary cross-entropy whose sum over the negatives is replaced by the pair's mean. The mean over all
rows then has the joint loss's gradient too.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.hooks import make_hook_function
from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.matmul import split_column_indices
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class Directions(NamedTuple):
    """The directions besides query-to-document, which is always included."""

    document_count: int = 0  # of each sample; 0 if the keys are not grouped, which disables the other fields
    query_to_query: bool = False
    doc_to_query: bool = False
    doc_to_doc: bool = False
    is_joint: bool = False  # otherwise each row has its own softmax
    # From a query to other samples' documents, and to its own hard negatives. Both or neither are None.
    hardness: float | None = None
    own_hardness: float | None = None

    @property
    def is_paired(self) -> bool:
        return self.doc_to_query or self.doc_to_doc

    @property
    def positive_index(self) -> int:
        """The index of the positive in its group: 1 if the keys include the queries, and otherwise 0."""
        return 1 if self.is_paired or self.query_to_query else 0

    @property
    def group_size(self) -> int:
        return self.positive_index + self.document_count

    @property
    def averages_pairs(self) -> bool:
        return self.is_joint and self.is_paired


UNGROUPED = Directions()


def make_grouped_targets(directions: Directions, token_count: int, key_start: int, device: torch.device) -> Tensor:
    """Return each token's target, if the group of the first token starts at key `key_start`."""
    sample_count = token_count // 2 if directions.is_paired else token_count
    keys = torch.arange(key_start, key_start + sample_count * directions.group_size, device=device)
    groups = keys.view(sample_count, directions.group_size)
    return groups[:, :2].flip(1).flatten() if directions.is_paired else groups[:, directions.positive_index]


class DirectionsTransform(NamedTuple):
    """A `LogitTransform`. The fields without a comment are those of `Directions`."""

    temperature: Pointer | None  # scalar, float32; only for `apply`
    group_size: tl.constexpr
    positive_index: tl.constexpr
    query_to_query: tl.constexpr
    doc_to_query: tl.constexpr
    doc_to_doc: tl.constexpr
    hardness: float | None
    own_hardness: float | None
    offset: float | None  # added to each negative's logit
    apply: tl.constexpr


@triton.jit
def select_negatives(
    directions: DirectionsTransform,
    target: tl.tensor,
    column_start: tl.tensor,
    logits: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile `logits` plus a constant, with -inf where no direction applies, and that constant.

    `target` is (rows,). The result is undefined at the targets. The comparisons use `split_column_indices`, because a
    value for each column would spill registers.
    """
    group_size: tl.constexpr = directions.group_size
    column_high, column_low = split_column_indices(logits.shape[1])
    target_index = target % group_size
    is_from_query = target_index == directions.positive_index
    # Unsigned, so that one comparison also rejects the columns before the row's own group.
    index_in_own_group = (column_high + ((column_start - target + target_index)[:, None] + column_low)).to(tl.uint32)
    # This is `column % group_size == 0`, with the compile-time part of the column on the right.
    is_group_start = (column_start + column_low) % group_size == (group_size - column_high % group_size) % group_size
    is_to_query = is_group_start & (directions.positive_index > 0)
    own_excluded_count = tl.where(is_from_query, directions.positive_index, group_size).to(tl.uint32)
    is_excluded = index_in_own_group < own_excluded_count[:, None]
    if not directions.query_to_query:
        is_excluded |= is_from_query[:, None] & is_to_query
    if not directions.doc_to_query:
        is_excluded |= ~is_from_query[:, None] & is_to_query
    if not directions.doc_to_doc:
        is_excluded |= ~is_from_query[:, None] & ~is_to_query
    constant = tl.full(logits.shape, 0, tl.float32)
    if directions.hardness is not None:
        row_factor = tl.where(is_from_query, temperature, 0.0)
        factor = tl.where(is_to_query, 0.0, (directions.hardness * row_factor)[:, None])
        own_factor = (directions.own_hardness * row_factor)[:, None]
        constant = logits * tl.where(index_in_own_group < group_size, own_factor, factor)
    if directions.offset is not None:
        constant += directions.offset
    return tl.where(is_excluded, -INF, logits + constant), constant


@triton.jit
def _transform_logits(
    directions: DirectionsTransform, token: tl.tensor, target: tl.tensor, column_start: tl.tensor, logits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return select_negatives(directions, target, column_start, logits, tl.load(directions.temperature))


def make_directions_transform(directions: Directions, temperature: Tensor | None) -> DirectionsTransform:
    return DirectionsTransform(
        temperature=temperature,
        group_size=tl.constexpr(directions.group_size),
        positive_index=tl.constexpr(directions.positive_index),
        query_to_query=tl.constexpr(directions.query_to_query),
        doc_to_query=tl.constexpr(directions.doc_to_query),
        doc_to_doc=tl.constexpr(directions.doc_to_doc),
        hardness=directions.hardness,
        own_hardness=directions.own_hardness,
        offset=math.log(2) if directions.averages_pairs and not directions.doc_to_query else None,
        apply=make_hook_function(_transform_logits),
    )
