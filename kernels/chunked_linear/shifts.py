"""The per-row shifts for an epilogue that stores `exp(logits - shift)`.

A row's maximum is not known until its matmul ends, so the first attempt subtracts the target's logit. A row in which
another logit is far larger records its maximum as its new shift. A second attempt, the retry, recomputes the chunk from
row 0 through the last such row. The host always launches the retry, whose row count is usually 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.runtime.language import tl
from fusedloss.kernels.runtime.launch import Pointer

# The retry's offset in `LogitShifts.row_count`. It is 16 bytes, so both attempts get an aligned pointer and one kernel.
RETRY_COUNT_OFFSET = tl.constexpr(4)
# A spare entry of `LogitShifts.row_count`, which starts at 0 for each chunk. A kernel may count its programs there.
ARRIVAL_COUNT_OFFSET = tl.constexpr(1)
# If a very negative bias masks the target, subtracting its logit would destroy the other logits' precision.
MIN_SHIFT = tl.constexpr(-(2.0**27))
# A row's shift is raised if a logit exceeds it by more than this. Sums of values up to exp(40), and an input divided
# by such a sum, stay within the range of float32 and bfloat16.
MAX_EXPONENT = tl.constexpr(40.0)


class LogitShifts(NamedTuple):
    initial: Pointer = None  # (chunk_size,), float32: approximately the target's logit
    raised: Pointer = None  # (chunk_size,), float32: `initial`, or the row's maximum if that is far larger
    # int32: the number of rows that this attempt computes, and at `RETRY_COUNT_OFFSET`, the number for the next one.
    row_count: Pointer = None

    def get_retry_shifts(self) -> "LogitShifts":
        """Return the views of these buffers that the second attempt uses."""
        return LogitShifts(
            initial=self.raised, raised=self.raised, row_count=self.row_count[RETRY_COUNT_OFFSET.value :]
        )


NO_SHIFTS = LogitShifts()


def allocate_shifts(device_tensor: Tensor, chunk_size: int) -> LogitShifts:
    """Allocate the shifts of one chunk. `row_count` has a third, unread slot, since the retry also stores a count."""
    return LogitShifts(
        allocate_float32(device_tensor, chunk_size),
        allocate_float32(device_tensor, chunk_size),
        device_tensor.new_empty(3 * RETRY_COUNT_OFFSET.value, dtype=torch.int32),
    )
