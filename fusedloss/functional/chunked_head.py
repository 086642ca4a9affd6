"""`linear_cross_entropy` with probability targets or a K-dimensional weight, which the head's kernels do not support.

Each chunk of tokens runs `F.linear` and `cross_entropy` under a checkpoint, so only one chunk's logits are live.
The logits are float32, because rounding them to 16 bits would exceed the tolerances.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedloss.functional.cross_entropy import cross_entropy, get_softmax_kwargs
from fusedloss.kernels.chunked_linear.plan import DEFAULT_BUDGET, MIB
from fusedloss.kernels.linear_cross_entropy.types import HeadInputs, HeadOptions
from fusedloss.reference.head import compute_logits, flatten_tokens, get_loss_shape, reduce_token_losses

_BYTES_PER_TERM = 96  # for each element of the unreduced loss: its value, grad_output, masks and softmax statistics


def needs_chunked_head(inputs: HeadInputs) -> bool:
    return inputs.weight.dim() > 2 or inputs.target.is_floating_point()


class _Upcast(torch.autograd.Function):
    """Rounds `operand` to `dtype`, and returns it in float32. Unlike `Tensor.to`, it does not round the gradient."""

    @staticmethod
    def forward(ctx: Any, operand: Tensor, dtype: torch.dtype) -> Tensor:
        return operand.to(dtype).float()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None  # autograd casts it to `operand.grad_dtype`


def _upcast_operand(operand: Tensor, options: HeadOptions) -> Tensor:
    """Return the values of `operand` that a matmul reads, under autocast or not, in float32."""
    dtype = options.dtype if options.autocast else operand.dtype
    return operand if dtype == torch.float32 else _Upcast.apply(operand, dtype)


def _choose_chunk_size(inputs: HeadInputs, options: HeadOptions) -> int:
    """Return the number of tokens in a chunk. The default budget covers only the memory that grows with it."""
    hidden, weight, target = inputs.hidden, inputs.weight, inputs.target
    logit_count, term_count = math.prod(weight.shape[:-1]), math.prod(weight.shape[1:-1])
    # The float32 logits and their gradient; for probabilities, also a cast of the target and its gradient.
    logit_buffer_count = 4 if target.is_floating_point() else 2
    token_bytes = 4 * logit_buffer_count * logit_count + 16 * hidden.shape[-1] + _BYTES_PER_TERM * term_count
    if not options.workspace_mib:
        return max(1, DEFAULT_BUDGET // token_bytes)

    # A float32 copy of the weight and bias; a chunk's gradient, and the gradients' sum before and after it is added.
    copies_weight = options.dtype != torch.float32 or not weight.is_contiguous()
    weight_buffer_count = copies_weight + 3 * options.needs_grad.weight
    # Flattening the tokens may copy a tensor, and concatenating its chunks' gradients does.
    token_copy_bytes = sum(
        x.numel() * x.element_size() * (x.requires_grad + (hidden.dim() > 2 and not x.is_contiguous()))
        for x in (hidden, target)
    )
    fixed_bytes = 4 * weight_buffer_count * weight.numel() + 16 * logit_count + token_copy_bytes
    fixed_bytes += _BYTES_PER_TERM * math.prod(hidden.shape[:-1]) * term_count
    chunk_size = (int(options.workspace_mib * MIB) - fixed_bytes) // token_bytes
    if chunk_size < 1:
        raise ValueError(
            f"workspace_mib is {options.workspace_mib:g}, but this call needs workspace_mib of at least "
            f"{math.ceil((fixed_bytes + token_bytes) / MIB)} for a target of shape {tuple(target.shape)} "
            f"and a linear_weight of shape {tuple(weight.shape)}"
        )
    return chunk_size


def apply_chunked_head(inputs: HeadInputs, options: HeadOptions, normalizer: Tensor | None) -> Tensor:
    """Return the loss of checked `inputs`, for which `needs_chunked_head` is true."""
    chunk_size, softmax = _choose_chunk_size(inputs, options), options.softmax
    kwargs = get_softmax_kwargs(softmax._replace(reduction="none"))

    def compute_chunk_losses(hidden: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = compute_logits(_upcast_operand(hidden, options), weight, bias, target, softmax.ignore_index)
        return cross_entropy(logits, target, inputs.class_weight, **kwargs)

    weight = _upcast_operand(inputs.weight, options).contiguous()
    bias = None if inputs.bias is None else _upcast_operand(inputs.bias, options)
    hidden, target = flatten_tokens(inputs.hidden, inputs.hidden, inputs.target)
    chunk_losses = [
        checkpoint(compute_chunk_losses, *chunk, weight, bias, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(hidden.split(chunk_size), target.split(chunk_size), strict=True)
    ]
    losses = torch.cat(chunk_losses).view(get_loss_shape(inputs.hidden, inputs.weight))
    return reduce_token_losses(
        losses,
        inputs.target,
        inputs.class_weight,
        inputs.token_weight,
        softmax.ignore_index,
        softmax.reduction,
        normalizer,
    )
