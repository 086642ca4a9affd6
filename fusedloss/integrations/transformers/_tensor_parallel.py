"""A head whose rows transformers' tensor parallelism has sharded, so that its weight and bias are `DTensor`s."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fusedloss.functional.checks import is_dtensor

_TENSOR_PARALLEL_MODULE = "transformers.distributed.tensor_parallel"


@torch.compiler.assume_constant_result
def is_vocab_parallel(head: nn.Module) -> bool:
    """Return True if `head.forward` is the class's own, in transformers' wrapper that all-gathers the logits."""
    if getattr(head.forward, "__module__", None) != _TENSOR_PARALLEL_MODULE:
        return False
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    closure = inspect.getclosurevars(head.forward).nonlocals
    has_class_forward = getattr(closure.get("original_forward"), "__func__", None) is type(head).forward
    styles = [ALL_PARALLEL_STYLES[name] for name in ("colwise_gather_output", "colwise_rep")]
    return has_class_forward and closure.get("self") in styles


def gather_shards(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def replicate_like(tensor: Tensor, weight: Any) -> Tensor:
    """Return `tensor`, which is equal on all ranks, as a `DTensor` if `weight` is one."""
    return type(weight).from_local(tensor, weight.device_mesh) if is_dtensor(weight) else tensor
