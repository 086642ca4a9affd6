"""The arguments, the saved state and the gradients of one call."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.embeddings.normalization import PreparedRows
from fusedloss.kernels.sigmoid_contrastive.epilogue import Calibration, RowSums


class SigmoidInputs(NamedTuple):
    queries: PreparedRows
    keys: PreparedRows
    calibration: Calibration
    target: Tensor  # (N,): the index of each query's positive key


class SigmoidOptions(NamedTuple):
    reduction: str
    dtype: torch.dtype  # of the matmuls' operands
    needs_query_grad: bool
    needs_key_grad: bool
    needs_calibration_grad: bool  # the scale or the bias requires a gradient
    query_dtype: torch.dtype  # of the caller's queries, and of their gradient
    key_dtype: torch.dtype

    def has_precomputed_gradients(self) -> bool:
        """Return True if forward computes the rows' gradients, and False if backward recomputes the logits for them."""
        return self.reduction != "none" and self.dtype != torch.float16


class RowGradients(NamedTuple):
    queries: Tensor | None = None
    keys: Tensor | None = None


class SigmoidState(NamedTuple):
    totals: Tensor  # (1, N), or (3, N) if `needs_calibration_grad`: each query's `RowSums` over all keys
    denominator: Tensor | None  # of a mean
    # float32: with respect to `PreparedRows.rows`, with their norms treated as constants, for a grad_output of 1.
    # Its fields are None unless `has_precomputed_gradients`.
    precomputed: RowGradients


class SigmoidGradients(NamedTuple):
    rows: RowGradients
    calibration: Tensor | None  # (2,), float32: with respect to the scale and the bias


def allocate_row_totals(target: Tensor, options: SigmoidOptions) -> Tensor:
    """Return an uninitialized `SigmoidState.totals`."""
    return allocate_float32(target, len(RowSums._fields) if options.needs_calibration_grad else 1, target.shape[0])
