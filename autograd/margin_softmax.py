"""Autograd functions for the margin softmax: its head, the centers' norms, and the collectives of Partial FC.

The head is the linear cross-entropy with the centers as its weight. Partial FC shards the centers among the ranks.
"""

from typing import Any

import torch
from torch import Tensor

from fusedloss.autograd.common.collectives import ShardLayout, all_gather_concat
from fusedloss.autograd.common.function_utils import OptionalTensor, forbid_double_backward, register_custom_op
from fusedloss.autograd.linear_cross_entropy import make_head_function
from fusedloss.autograd.normalized_rows import NormGradient, SavedRows, project_saved_gradient
from fusedloss.autograd.sharded_head import make_sharded_head_function
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.embeddings.normalization import PreparedRows, project_gradient_in_place
from fusedloss.kernels.margin_softmax.extension import MarginSoftmaxCall
from fusedloss.kernels.margin_softmax.margin import TokenFactors, allocate_token_factors, compute_token_factors
from fusedloss.kernels.runtime.compat import is_traced
from fusedloss.kernels.runtime.launch_replay import record_and_replay

MarginSoftmaxHead = make_head_function("margin_softmax_head", MarginSoftmaxCall)
ShardedMarginSoftmaxHead = make_sharded_head_function(MarginSoftmaxCall)

_project_in_place = record_and_replay(project_gradient_in_place)


@register_custom_op(lambda embeddings, *_: allocate_token_factors(embeddings.rows))
def compute_margin_softmax_factors(
    embeddings: PreparedRows, centers: Tensor, targets: Tensor, softmax: SoftmaxOptions
) -> TokenFactors:
    """Return `compute_token_factors` of the arguments, as an operator that torch.compile can trace."""
    return compute_token_factors(embeddings, centers, targets, softmax)


class CentersNormGradient(torch.autograd.Function):
    """`NormGradient` that projects `grad_output` in place if possible, to save a buffer of the centers' size."""

    @staticmethod
    def forward(ctx: Any, centers: Tensor, prepared: PreparedRows) -> Tensor:
        return NormGradient.forward(ctx, centers, prepared)

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, saved: SavedRows, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        if saved.rows.dtype != grad_output.dtype or is_traced(grad_output):
            return project_saved_gradient(saved, grad_output), None
        _project_in_place(saved.prepared, grad_output)
        return grad_output, None


class AllGatherRows(torch.autograd.Function):
    """Concatenate all ranks' rows for a sharded head, which returns their full gradient on every rank.

    Backward selects the local rows' gradient, and multiplies it by the number of ranks, by which DDP will divide it.
    """

    @staticmethod
    def forward(ctx: Any, local_rows: Tensor, shards: ShardLayout) -> Tensor:
        ctx.shards = shards
        return all_gather_concat(local_rows, shards)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _get_local_slice(grad_output, ctx.shards) * len(ctx.shards.sizes), None


class SelectLocalTerms(torch.autograd.Function):
    """Select this rank's slice of `terms`. Backward gathers `grad_output`, as the head needs it for all ranks' rows."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, shards: ShardLayout) -> Tensor:
        ctx.shards = shards
        return _get_local_slice(terms, shards).clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return all_gather_concat(grad_output, ctx.shards), None


def _get_local_slice(full_tensor: Tensor, shards: ShardLayout) -> Tensor:
    return full_tensor.narrow(0, shards.start, shards.sizes[shards.rank])
