"""SigLIP's loss: a binary cross-entropy on every pair of a query and a key."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.function_utils import deduplicate_inputs
from fusedloss.autograd.common.recomputation import check_unchanged_on_recomputation
from fusedloss.autograd.normalized_rows import Float32AllGatherConcat, prepare_rows
from fusedloss.autograd.sigmoid_contrastive import SigmoidContrastive
from fusedloss.autograd.small_batch import compute_small_batch_loss
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.checks import (
    check_choice,
    check_count,
    check_floating_tensor,
    check_normalizer,
    check_number,
    check_scalar,
    check_shape,
    make_device_scalar,
)
from fusedloss.functional.head import check_matmul_dtype
from fusedloss.functional.labeled_batch import check_rows
from fusedloss.functional.ranks import exchange_shard_sizes, get_row_invariants
from fusedloss.functional.small_batch import split_scalar_argument
from fusedloss.kernels.runtime.compat import disable_compile
from fusedloss.kernels.sigmoid_contrastive.epilogue import Calibration
from fusedloss.kernels.sigmoid_contrastive.small_batch import SigmoidParams
from fusedloss.kernels.sigmoid_contrastive.types import SigmoidInputs, SigmoidOptions
from fusedloss.kernels.small_batch.types import SmallBatchOptions, is_small_batch
from fusedloss.reference import sigmoid_contrastive as reference
from fusedloss.types import REDUCTIONS, Reduction


def sigmoid_contrastive_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    logit_scale: float | Tensor = 10.0,
    logit_bias: float | Tensor = -10.0,
    normalize: bool = True,
    reduction: Reduction = "mean",
    group: ProcessGroup | None = None,
) -> Tensor:
    """SigLIP's loss: the binary cross-entropy of `logit_scale * queries @ keys.T + logit_bias`.

    Key `i` is query `i`'s one positive, and a query's term is the sum over all keys. Under autocast, the queries and
    keys are cast.

    Args:
        queries: `(N, D)`.
        keys: `(M, D)` with `M >= N`; further keys are extra negatives.
        logit_scale: a number, or a tensor of one element, which may be learned. It is the factor, not its logarithm.
        logit_bias: a number, or a tensor of one element, which may be learned.
        normalize: scale the rows to unit length, so that the similarities are cosines.
        reduction: `"mean"` or `"sum"` over the queries, or `"none"`.
        group: a process group; negatives come from all its ranks. The mean is as for `batch_hard_triplet_loss`.

    Returns:
        The float32 loss: a scalar, or `(N,)` for `reduction="none"`.

    Example:
        >>> queries = keys = torch.eye(4)
        >>> round(fusedloss.sigmoid_contrastive_loss(queries, keys, logit_bias=-5.0).item(), 3)
        0.027
    """
    check_rows("queries", queries)
    check_rows("keys", keys, queries)
    check_shape("keys", keys, (keys.shape[0], queries.shape[1]), "as many dimensions as the queries")
    check_count("keys", "rows", keys.shape[0], queries.shape[0])
    dtype = check_matmul_dtype("keys", keys, "the queries", queries)
    check_unchanged_on_recomputation("keys", keys)
    scale = check_scale_or_bias("logit_scale", logit_scale, queries)
    bias = check_scale_or_bias("logit_bias", logit_bias, queries)
    check_choice("reduction", reduction, REDUCTIONS)
    normalize = check_flag("normalize", normalize)

    if should_use_reference("sigmoid_contrastive_loss", queries, keys):
        return reference.sigmoid_contrastive_loss(
            queries, keys, logit_scale=scale, logit_bias=bias, normalize=normalize, reduction=reduction, group=group
        )
    if group is None and is_small_batch(queries, keys):
        scale_tensor, scale = split_scalar_argument(scale, queries)
        bias_tensor, bias = split_scalar_argument(bias, queries)
        options = SmallBatchOptions(dtype, normalize, reduction)
        return compute_small_batch_loss(SigmoidParams(scale, bias), options, queries, keys, scale_tensor, bias_tensor)
    scale, bias = _make_float32_scalar(scale, queries), _make_float32_scalar(bias, queries)
    return _compute_large_batch_loss(queries, keys, scale, bias, dtype, normalize, reduction, group)


def check_scale_or_bias(name: str, value: float | Tensor, device_tensor: Tensor | None = None) -> float | Tensor:
    """Check that `value`, the `logit_scale` or `logit_bias`, is a finite number or a floating tensor of one element."""
    if not isinstance(value, Tensor):
        return check_number(name, value)
    check_floating_tensor(name, value, device_tensor)
    check_scalar(name, value)
    return value


def _make_float32_scalar(value: float | Tensor, device_tensor: Tensor) -> Tensor:
    return value.float().reshape(()) if isinstance(value, Tensor) else make_device_scalar(value, device_tensor)


def _compute_large_batch_loss(
    queries: Tensor,
    keys: Tensor,
    scale: Tensor,
    bias: Tensor,
    dtype: torch.dtype,
    normalize: bool,
    reduction: str,
    group: ProcessGroup | None,
) -> Tensor:
    """Return the loss from kernels/chunked_linear, for a large batch or a `group`.

    `scale` and `bias` are float32 scalars.
    """
    key_start, mean_query_count = 0, None
    if group is not None:
        keys, key_start, mean_query_count = _gather_keys(queries, keys, group)
    inputs = SigmoidInputs(
        queries=prepare_rows(queries, dtype, normalize),
        keys=prepare_rows(keys, dtype, normalize),
        calibration=Calibration(scale.detach(), bias.detach()),
        target=torch.arange(key_start, key_start + queries.shape[0], device=queries.device),
    )
    is_grad_enabled = torch.is_grad_enabled()
    options = SigmoidOptions(
        reduction=reduction,
        dtype=dtype,
        needs_query_grad=is_grad_enabled and queries.requires_grad,
        needs_key_grad=is_grad_enabled and keys.requires_grad,
        needs_calibration_grad=is_grad_enabled and (scale.requires_grad or bias.requires_grad),
        query_dtype=queries.dtype,
        key_dtype=keys.dtype,
    )
    normalizer = check_normalizer(mean_query_count, "mean", queries) if reduction == "mean" else None
    return SigmoidContrastive.apply(*deduplicate_inputs(queries, keys, scale, bias), inputs, options, normalizer)


@disable_compile
def _gather_keys(queries: Tensor, keys: Tensor, group: ProcessGroup) -> tuple[Tensor, int, float]:
    """Return all ranks' keys, the index of this rank's first key, and the mean query count per rank.

    A mean divides by that count, so that DDP's average of the ranks' gradients is that of the mean over all queries.
    """
    query_shards, key_shards = exchange_shard_sizes(
        group, queries, [len(queries), len(keys)], get_row_invariants("keys", keys)
    )
    return Float32AllGatherConcat.apply(keys, key_shards), key_shards.start, query_shards.mean_size
