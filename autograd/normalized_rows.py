"""Normalized rows for InfoNCE, SigLIP's loss and the margin softmax, for autograd.

Rounding normalized rows to 16 bits would cost the logits, which a temperature magnifies, most of their accuracy. So the
matmuls take the unnormalized rows, and multiply the dot products by the inverse norms, which they treat as constants.
`NormGradient` accounts for how the norms depend on the rows. SigLIP's loss does that in its own backward instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.autograd.common.collectives import AllGatherConcat, ShardLayout
from fusedloss.autograd.common.function_utils import (
    OptionalTensor,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.kernels.embeddings.embedding_matrix import compute_inverse_norms
from fusedloss.kernels.embeddings.normalization import (
    PreparedRows,
    allocate_rescaled_rows,
    project_gradient,
    rescale_rows,
)


@register_custom_op(lambda rows: compute_inverse_norms([rows], True, allocate_only=True)[0])
def _compute_row_inverse_norms(rows: Tensor) -> OptionalTensor:
    return compute_inverse_norms([rows], True)[0]


@register_custom_op(allocate_rescaled_rows)
def _rescale_float16_rows(rows: Tensor) -> PreparedRows:
    return rescale_rows(rows)


@register_custom_op(lambda prepared, grad_prepared, dtype: grad_prepared.new_empty(grad_prepared.shape, dtype=dtype))
def _project_row_gradient(prepared: PreparedRows, grad_prepared: Tensor, dtype: torch.dtype) -> Tensor:
    return project_gradient(prepared, grad_prepared, dtype)


def prepare_rows(rows: Tensor, dtype: torch.dtype, normalize: bool) -> PreparedRows:
    """Return `rows` detached and cast to the matmuls' `dtype`, with their inverse norms if `normalize`.

    If `normalize` and `dtype` is float16, each row is first multiplied by a power of two: see `rescale_rows`.
    """
    if normalize and dtype == torch.float16:
        return _rescale_float16_rows(rows.detach())
    cast_rows = rows.detach().to(dtype)
    return PreparedRows(
        rows=cast_rows, inverse_norm=_compute_row_inverse_norms(cast_rows) if normalize else None, factor=None
    )


def prepare_uncast_rows(rows: Tensor) -> PreparedRows:
    """Return `rows` detached and in their original dtype, with their inverse norms."""
    return PreparedRows(rows=rows.detach(), inverse_norm=_compute_row_inverse_norms(rows.detach()), factor=None)


class Float32AllGatherConcat(AllGatherConcat):
    """`AllGatherConcat` with a float32 result, so that the ranks' gradients are not rounded before they are summed.

    If the other operand's rows share a direction, the ranks' gradients are large along it, and cancel in that sum.
    """

    @staticmethod
    def forward(ctx: Any, local_rows: Tensor, shards: ShardLayout) -> Tensor:
        return AllGatherConcat.forward(ctx, local_rows, shards).float()


class SavedRows(NamedTuple):
    rows: Tensor
    prepared: PreparedRows


def project_saved_gradient(saved: SavedRows, grad_output: Tensor) -> Tensor:
    """Return the gradient with respect to `saved.rows`, from `grad_output` for the prepared rows at constant norms."""
    return _project_row_gradient(saved.prepared, grad_output, saved.rows.dtype)


class NormGradient(torch.autograd.Function):
    """Return a float32 placeholder with the shape of `rows` and undefined values.

    The caller passes it to a Function from `make_head_function` as the differentiable input. It thus receives the
    gradient with respect to `prepared.rows` at constant norms, which backward converts to that with respect to `rows`.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, prepared: PreparedRows) -> Tensor:
        save_state(ctx, SavedRows(rows, prepared))
        return torch.empty_strided(rows.shape, (0, 0), dtype=torch.float32, device=rows.device)

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedRows, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        return project_saved_gradient(saved, grad_output), None
