"""Lower bounds on the time of a loss, for losses bound by memory bandwidth, by matmuls or by the host."""

from functools import cache, partial

import torch
from torch import Tensor

from fusedloss.perf.cases.inputs import IGNORE_INDEX
from fusedloss.perf.harness.case import LowerBound, Step
from fusedloss.perf.harness.empty_function import prepare_empty_function

_MAX_CHUNK_TOKEN_COUNT = 16384  # more tokens are split into chunks, so that the logits fit in memory
_MIN_MATMUL_BOUND_WORK = 2**34  # multiply-adds; below this, the host takes longer than the matmul


def _prepare_copies(*inputs: Tensor) -> Step:
    leaves = [tensor.detach() for tensor in inputs if tensor.requires_grad]
    return lambda: [leaf.clone() for leaf in leaves]


COPY = LowerBound("one copy of the logits", lambda logits, *_: logits.detach().clone)
COPIES = LowerBound("one copy of each input", _prepare_copies)
ADDITION = LowerBound("one addition: two reads and one write", lambda x, target: partial(torch.add, x.detach(), target))
EMPTY_FUNCTION = LowerBound("an empty autograd Function with its backward", prepare_empty_function)


def align_class_count(head: Tensor) -> Tensor:
    """Return `head` truncated to a multiple of 64 rows, or all of it if it has fewer.

    An unaligned vocabulary size makes the matmul library choose slow kernels, which would overstate the lower bound.
    """
    return head[: len(head) // 64 * 64 or None]


def make_head_matmul_bound(hidden: Tensor, head: Tensor, target: Tensor | None = None) -> LowerBound:
    """Return the matmuls for the logits, the gradient of `hidden` and, if it requires one, the gradient of `head`."""
    needs_head_grad = head.requires_grad

    def get_operands(hidden: Tensor, head: Tensor, target: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        has_ignored = target is not None and IGNORE_INDEX in target
        valid_hidden = hidden.detach()[target != IGNORE_INDEX] if has_ignored else hidden.detach().contiguous()
        return valid_hidden.split(_MAX_CHUNK_TOKEN_COUNT), align_class_count(head.detach())

    @cache
    def compute_probabilities() -> Tensor:
        """Return a real softmax, because a matmul's power draw, and so the GPU's clock, depends on its values."""
        chunks, weight = get_operands(hidden, head, target)
        return (chunks[0] @ weight.T).softmax(1)

    def prepare_step(*inputs: Tensor) -> Step:
        chunks, weight = get_operands(*inputs)
        pairs = [(chunk, compute_probabilities()[: len(chunk), : len(weight)]) for chunk in chunks]

        def run_step() -> None:
            for chunk, probabilities in pairs:
                torch.mm(chunk, weight.T)
                torch.mm(probabilities, weight)
                if needs_head_grad:
                    torch.mm(probabilities.T, chunk)

        return run_step

    matmul_count = "three" if needs_head_grad else "two"
    return LowerBound(f"{matmul_count} library matmuls over the non-ignored tokens", prepare_step)


def make_all_pairs_bound(anchors: Tensor, candidates: Tensor) -> LowerBound:
    """Return one matmul of `anchors` with `candidates`, or `EMPTY_FUNCTION` for a loss that the host bounds."""
    if anchors.requires_grad and anchors.numel() * len(candidates) < _MIN_MATMUL_BOUND_WORK:
        return EMPTY_FUNCTION
    return LowerBound("one bfloat16 library matmul of all pairs", _prepare_all_pairs_matmul)


def _prepare_all_pairs_matmul(anchors: Tensor, labels: Tensor, *bank: Tensor) -> Step:
    left, right = (embeddings.detach().bfloat16() for embeddings in (anchors, bank[0] if bank else anchors))
    return lambda: left @ right.T
