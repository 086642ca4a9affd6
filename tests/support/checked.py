"""An interpreter that checks the bounds of every memory access, and can run a launch's programs in reverse order.

A GPU runs programs in any order, and rarely reports an out-of-bounds access. The default interpreter hides both.
"""

import contextlib
import math
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter as stock
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedloss.kernels.runtime import launch
from fusedloss.kernels.runtime.interpreter import interpret

_STOCK_MEMORY = stock._interpreter


class OutOfBoundsError(AssertionError):
    pass


class _AddressRange:
    """The addresses of one tensor's elements, from `first` to `last` inclusive."""

    def __init__(self, tensor):
        element_bytes = tensor.element_size()
        axes = zip(tensor.stride(), tensor.shape, strict=True)
        self.axes = sorted(
            ((stride * element_bytes, size) for stride, size in axes if stride and size > 1), reverse=True
        )
        self.first = tensor.data_ptr()
        self.last = self.first + sum(stride * (size - 1) for stride, size in self.axes)
        self.has_gaps = self.last - self.first >= element_bytes * math.prod(size for _, size in self.axes)

    def is_any_in_gap(self, addresses):
        remainders = addresses - np.uint64(self.first)
        for stride, size in self.axes:
            remainders = remainders - np.minimum(remainders // stride, size - 1) * stride
        return remainders.any()


def _find_tensors(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _find_tensors(item)]
    value = value.base if isinstance(value, TensorDescriptor) else value
    return [value] if torch.is_tensor(value) and value.numel() else []


class _CheckedMemory:
    """A proxy for the extension module through which the interpreter accesses memory."""

    def __init__(self, memory):
        self.memory, self.kernel, self.address_ranges = memory, None, []

    def __getattr__(self, name):
        return getattr(self.memory, name)

    def check(self, access, addresses, mask):
        """Require all `addresses` to lie in a single tensor, so that an overrun into an adjacent tensor fails too."""
        addresses = addresses[np.asarray(mask, bool)]
        if not addresses.size:
            return
        minimum, maximum = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())  # faster than min()
        for span in self.address_ranges:
            if span.first <= minimum and maximum <= span.last and not (span.has_gaps and span.is_any_in_gap(addresses)):
                return
        raise OutOfBoundsError(f"{access} in {self.kernel} is outside the tensors of its launch")

    def load(self, addresses, mask, *args):
        self.check("a load", addresses, mask)
        return self.memory.load(addresses, mask, *args)

    def store(self, addresses, values, mask):
        self.check("a store", addresses, mask)
        return self.memory.store(addresses, values, mask)

    def atomic_rmw(self, operation, addresses, values, mask, ordering):
        self.check("an atomic", addresses, mask)
        return self.memory.atomic_rmw(operation, addresses, values, mask, ordering)


@contextlib.contextmanager
def checked_interpreter(order=iter):
    """Check launches on CPU tensors, and run their programs in `order`. Yield the set of launched kernels."""
    memory, launched_kernels = _CheckedMemory(_STOCK_MEMORY), set()

    def run_checked(kernel, grid, args, options):
        def order_programs(program_ids):  # runs under the interpreter's lock, so no other thread is using `memory`
            memory.kernel, memory.address_ranges = kernel.__name__, address_ranges
            return order(program_ids)

        address_ranges = [_AddressRange(tensor) for tensor in _find_tensors(args)]
        launched_kernels.add(kernel)
        interpret(kernel, grid, args, order_programs)

    with mock.patch.object(stock, "_interpreter", memory), mock.patch.object(launch, "run_on_cpu", run_checked):
        yield launched_kernels
