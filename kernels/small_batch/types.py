"""The size limit of a small batch, the arguments of a call, and the state that forward saves for backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix, make_embedding_matrix
from fusedloss.kernels.runtime.thresholds import get_thresholds


def is_small_batch(queries: Tensor, keys: Tensor) -> bool:
    """Return True if `queries` is not empty, and it and `keys` are within `Thresholds.small_batch_max_elements`.

    By default that is up to 2048 rows of 512 dimensions, 1024 of 1024, or 256 of 4096. Each program of backward reads
    all rows of the other operand. At twice these sizes, in float32, that can take longer than the host needs for the
    additional launches of the large-batch path, on chunked_linear/.

    The sizes are combined in one comparison, so that torch.compile needs only one graph for each result.
    """
    return is_small_shape(queries.shape[0], keys.shape[0], queries.shape[1])


def is_small_shape(query_count: int, key_count: int, dim: int) -> bool:
    """Return `is_small_batch` of tensors with these sizes."""
    max_elements = get_thresholds().small_batch_max_elements
    return query_count > 0 and max(query_count, key_count, 256) * max(dim, 512) <= max_elements


class SmallBatchInputs(NamedTuple):
    """The differentiable inputs."""

    queries: Tensor  # (N, D), of any float dtype
    keys: Tensor  # (M, D)
    scale: Tensor | None = None  # one element: InfoNCE's temperature or SigLIP's scale, if it is given as a tensor
    bias: Tensor | None = None  # one element: SigLIP's bias, if it is given as a tensor


class SmallBatchOptions(NamedTuple):
    dtype: torch.dtype  # to which the rows are rounded
    normalize: bool
    reduction: str
    symmetric: bool = False  # term i also depends on column i of the similarities
    has_ignored_terms: bool = False  # a term with a weight of 0 has no gradient, even if its query is NaN
    needs_stats: bool = False


class RowState(NamedTuple):
    """What forward saves for the queries or for the keys."""

    inverse_norm: Tensor | None  # (rows,), float32, if the rows are normalized
    # (rows, D), float32: the rows rounded to `SmallBatchOptions.dtype`, if that cannot represent them exactly
    rounded: Tensor | None

    def make_matrix(self, rows: Tensor) -> EmbeddingMatrix:
        """Return `rows`, or their rounded copy if there is one, with their inverse norms."""
        return make_embedding_matrix(rows if self.rounded is None else self.rounded, self.inverse_norm)


class SmallBatchState(NamedTuple):
    queries: RowState
    keys: RowState
    # (4, N), float32: each term, its weight in a mean, and its derivatives with respect to `scale` and `bias`.
    # A loss without a `scale` or a `bias` leaves that row uninitialized.
    term_table: Tensor
    # (N, M), float32: the derivative of term i with respect to similarity (i, j).
    grad_similarities: Tensor
    # The same for term j, if the loss is symmetric. Only the first N columns are written.
    column_grad_similarities: Tensor | None
    term_stats: Tensor | None  # (5, N), float32, if `needs_stats`: each term's addend in each field of `LossStats`


def _allocate_row_state(rows: Tensor, options: SmallBatchOptions) -> RowState:
    return RowState(
        inverse_norm=allocate_float32(rows, rows.shape[0]) if options.normalize else None,
        rounded=None if options.dtype in (rows.dtype, torch.float32) else allocate_float32(rows, *rows.shape),
    )


def allocate_small_batch_state(batch: SmallBatchInputs, options: SmallBatchOptions) -> SmallBatchState:
    queries, keys = batch.queries, batch.keys
    shape = queries.shape[0], keys.shape[0]
    return SmallBatchState(
        queries=_allocate_row_state(queries, options),
        keys=_allocate_row_state(keys, options),
        term_table=allocate_float32(queries, 4, shape[0]),
        grad_similarities=allocate_float32(queries, *shape),
        column_grad_similarities=allocate_float32(queries, *shape) if options.symmetric else None,
        term_stats=allocate_float32(queries, 5, shape[0]) if options.needs_stats else None,
    )
