"""Copies of a problem's inputs, so that no call gets inputs that are in the L2 cache or were overwritten.

A burst is the calls of one timed round, which run without synchronizing between them.
"""

import itertools
import random

from torch import Tensor

from fusedloss.kernels.common.strided import get_storage_span
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.perf.harness import measure
from fusedloss.perf.harness.case import BenchmarkProblem

NamedInputs = dict[str, Tensor]

_ALIGNMENT = 16  # Triton specializes kernels on whether sizes and addresses are divisible by this


class InputPool:
    def __init__(self, problem: BenchmarkProblem, overwrites_inputs: bool) -> None:
        self._problem, self._overwrites_inputs = problem, overwrites_inputs
        self._input_bytes = sum(tensor.nbytes for tensor in problem.inputs.values())
        self._row_count = len(next(iter(problem.inputs.values())))

    def get_call_inputs(self, row_count: int | None = None) -> NamedInputs:
        """Return the inputs of a single call, sliced to the first `row_count` rows if given."""
        return self._make_leaves(self._copy_inputs() if self._overwrites_inputs else self._problem.inputs, row_count)

    def list_warm_up_row_counts(self) -> list[int]:
        """Return the smaller batch sizes that may each trigger a compilation, or none unless the batch size varies."""
        return list(range(self._row_count - 1, 0, -1)[:_ALIGNMENT]) if self._problem.has_varying_batch else []

    def limit_call_count(self, call_count: int) -> int:
        """If each call needs its own input copy, reduce `call_count` to fit a quarter of the GPU's memory, or to 1."""
        if not self._overwrites_inputs:
            return call_count
        return max(1, min(call_count, measure.get_total_memory_bytes() // 4 // self._input_bytes))

    def get_burst_inputs(self, call_count: int) -> list[NamedInputs]:
        """Return the inputs for a burst of `call_count` calls to cycle through.

        A contender that overwrites its inputs gets one copy per call. Any other gets enough to overflow the L2 cache,
        but at most one per call.
        """
        if self._overwrites_inputs:
            copies = [self._copy_inputs() for _ in range(call_count)]
        else:
            copy_count = min(call_count, cdiv(measure.get_cache_eviction_bytes(), self._input_bytes))
            copies = [self._problem.inputs, *(self._copy_inputs() for _ in range(copy_count - 1))]
        if not self._problem.has_varying_batch:
            return [self._make_leaves(copy, None) for copy in copies]
        # Stay within 1/8 of the full batch size, so that all bursts do nearly the same work.
        row_counts = random.choices(range(self._row_count - self._row_count // 8, self._row_count + 1), k=call_count)
        return [self._make_leaves(copy, row_count) for copy, row_count in zip(itertools.cycle(copies), row_counts)]

    def _copy_inputs(self) -> NamedInputs:
        return {name: _copy_with_layout(tensor.detach()) for name, tensor in self._problem.inputs.items()}

    def _make_leaves(self, inputs: NamedInputs, row_count: int | None) -> NamedInputs:
        """Return `inputs` as new leaves of `row_count` rows, so that no gradient outlives its call."""
        sliced = {
            name: tensor if name in self._problem.unbatched_inputs else tensor[:row_count]
            for name, tensor in inputs.items()
        }
        return {
            name: sliced[name].detach().requires_grad_(original.requires_grad)
            for name, original in self._problem.inputs.items()
        }


def _copy_with_layout(tensor: Tensor) -> Tensor:
    """Copy `tensor` with its strides and misalignment. `clone` would return a dense, aligned tensor."""
    offset, span = int(tensor.storage_offset()) % _ALIGNMENT, get_storage_span(tensor)
    assert span is not None, f"an input overlaps itself: shape {tensor.shape}, strides {tensor.stride()}"
    return tensor.new_empty(offset + span).as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)
