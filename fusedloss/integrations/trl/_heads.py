"""Prepares the weight and bias that TRL passes to its head."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from trl.trainer.utils import maybe_gather_lm_head_ctx

from fusedloss.integrations._common.models import is_zero3_partitioned
from fusedloss.kernels.runtime.compat import get_autocast_dtype


def prepare_weight_and_bias(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """Return `weight` and `bias` as TRL uses them: gathered, and without the padding rows beyond `vocab_size`.

    Outside autocast, `weight` is also cast to the dtype of `hidden`.
    """
    weight = _gather_unpadded(weight, vocab_size)
    if not get_autocast_dtype(hidden):
        weight = weight.to(hidden.dtype)
    return weight, None if bias is None else _gather_unpadded(bias, vocab_size)


def _gather_unpadded(tensor: Any, vocab_size: int | None) -> Tensor:
    if isinstance(tensor, DTensor):  # FSDP2's ranks have different batches, so their gradients must be averaged
        tensor = tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)
    elif is_zero3_partitioned(tensor):
        with maybe_gather_lm_head_ctx(tensor):
            tensor = tensor.view_as(tensor)  # the view holds the gathered storage after ZeRO-3 has released it
    return tensor if vocab_size is None else tensor[:vocab_size]
