"""The protocol of a Function whose forward precomputes the gradients for a grad_output of 1.

The first backward finalizes them in place. A later one, after `retain_graph=True`, recomputes them. Under torch.compile
saved tensors must not be modified, so every backward returns scaled copies.

Forward sets `ctx.has_precomputed_gradients`, and `ctx.is_traced` to whether torch.compile traces the call.
"""

from collections.abc import Callable
from typing import Any

from fusedloss.autograd.common.function_utils import OptionalTensor
from fusedloss.kernels.chunked_linear.types import LinearGradients


def consume_or_recompute_gradients(
    ctx: Any,
    precomputed: LinearGradients,
    grad_loss: OptionalTensor,
    *,
    finalize: Callable[[], LinearGradients],
    recompute: Callable[[], LinearGradients],
) -> LinearGradients:
    """Return the gradients for this backward. `finalize` runs at most once, and should call `release_saved_buffer`."""
    if not ctx.has_precomputed_gradients:
        return recompute()
    if ctx.is_traced:
        assert grad_loss is not None  # a traced call precomputes only if the loss is its only differentiable output
        return LinearGradients(
            *(None if grad is None else (grad.float() * grad_loss).to(grad.dtype) for grad in precomputed)
        )
    ctx.has_precomputed_gradients = False
    return finalize()


def release_saved_buffer(saved: OptionalTensor) -> OptionalTensor:
    """Move the storage of `saved` out of the graph, so that `retain_graph` neither retains it nor sees it change."""
    if saved is None:
        return None
    buffer, saved.data = saved.data, saved.new_empty(0)
    return buffer
