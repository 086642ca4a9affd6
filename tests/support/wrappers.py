"""Checkpoints, saved-tensor hooks and dispatch modes around a loss, each called as `wrapper(function, *tensors)`."""

import functools

import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.support.accuracy import LossAndGradients, compute_weighted_sum


def make_context_wrapper(make_context):
    """Return a wrapper that calls its function inside `make_context()`."""

    def run_in_context(function, *tensors):
        with make_context():
            return function(*tensors)

    return run_in_context


def make_selective_checkpoint(should_save):
    def choose_policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.PREFER_SAVE if should_save(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    context_fn = functools.partial(create_selective_checkpoint_contexts, choose_policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=context_fn)


def is_allocation_or_matmul(operator):
    return any(substring in operator.__name__ for substring in ("empty", "zeros", "full", "mm"))


def copy_with_reversed_strides(tensor):
    """Return a copy of `tensor` that is column-major and not aligned to 16 bytes."""
    buffer = torch.zeros(tensor.numel() + 1, dtype=tensor.dtype, device=tensor.device)
    return buffer[1:].view(tensor.shape[::-1]).permute(tuple(reversed(range(tensor.dim())))).copy_(tensor.detach())


class CloningMode(TorchDispatchMode):
    """Returns a copy of every newly allocated result, as a mode that instruments operators may."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not torch.is_tensor(result) or any(value.alias_info for value in operator._schema.returns):
            return result
        storage = result.untyped_storage().clone()
        return torch.empty(0, dtype=result.dtype, device=result.device).set_(
            storage, result.storage_offset(), result.shape, result.stride()
        )


CHECKPOINTS = {
    "reentrant checkpoint": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "selective checkpoint that saves by default": make_selective_checkpoint(lambda operator: True),
    "selective checkpoint that recomputes by default": make_selective_checkpoint(is_allocation_or_matmul),
}
HOOKS = {
    "save_on_cpu": make_context_wrapper(save_on_cpu),
    "hooks that change the layout": make_context_wrapper(
        lambda: saved_tensors_hooks(copy_with_reversed_strides, lambda x: x)
    ),
}
WRAPPERS = CHECKPOINTS | HOOKS | {"dispatch mode": make_context_wrapper(CloningMode)}


def run_wrapped_step(wrapper, loss, tensors, grad_output=1.0):
    """Run `loss` forward inside `wrapper`, then backward, and return its `LossAndGradients`.

    Unlike `evaluate_loss`, this accumulates into `.grad`: reentrant checkpointing does not support `autograd.grad`.
    """

    def compute_outputs(*values):
        outputs = tree_leaves(loss(**dict(zip(tensors, values, strict=True))))
        # The loss is not the region's last operator, so recomputation does not stop early inside it.
        return *(output.detach() for output in outputs), compute_objective(outputs)

    *outputs, objective = wrapper(compute_outputs, *tensors.values())
    (grad_output * objective).backward()
    return LossAndGradients(
        [x.detach() for x in outputs], {name: x.grad for name, x in tensors.items() if x.requires_grad}
    )


def compute_objective(outputs):
    """Return `compute_weighted_sum(outputs)`, or a placeholder in a reentrant checkpoint's no-grad first pass."""
    return compute_weighted_sum(outputs) if torch.is_grad_enabled() else outputs[0].sum()
