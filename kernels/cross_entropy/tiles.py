"""Chooses the tile of the cross-entropy kernels, and the spans into which long rows are split among programs.

rows.py defines lanes, spans and peeling. exchange.py explains why a launch that reads its rows twice splits them.
"""

import dataclasses
import functools
import math
from typing import Literal

from fusedloss.kernels.runtime.hardware import Hardware, cdiv, choose_block_size
from fusedloss.kernels.runtime.thresholds import Thresholds, get_thresholds

# The passes that a launch makes over each row: "scan" computes the softmax, and "write" stores the gradient.
RowPasses = Literal["scan", "write", "both"]


@dataclasses.dataclass(frozen=True)
class CrossEntropyTile:
    """A program processes `block_m` rows, `block_n` classes at a time. Each lane has a separate running maximum."""

    block_m: int
    lane_count: int
    vector_size: int  # the number of adjacent classes that a lane loads
    num_warps: int
    peel: bool = False  # split each row into a 16-byte aligned body and two edges

    @property
    def block_n(self) -> int:
        return self.lane_count * self.vector_size

    @property
    def body_alignment(self) -> int:
        """The alignment hint for a row's body, in elements. Without peeling, Triton infers the alignment itself."""
        return self.vector_size if self.peel else 1

    @property
    def edge_steps(self) -> int:
        """The iterations that cover both edges, which have fewer than `2 * vector_size` classes, one for each lane."""
        return cdiv(2 * self.vector_size, self.lane_count) if self.peel else 0


# Each entry is (max_row_bytes, tile_bytes, num_warps), as measured on Hopper. With both passes, all rows in flight must
# fit in L2. So longer rows get larger programs, of which fewer are resident, up to the length at which rows are split.
_LONG_ROW_CONFIGS = {
    "scan": [(math.inf, 8192, 8)],
    "write": [(40 << 10, 8192, 8), (math.inf, 32768, 16)],
    "both": [
        (24 << 10, 4096, 4),
        (72 << 10, 8192, 16),
        (144 << 10, 16384, 16),
        (Thresholds().cross_entropy_max_unsplit_row_bytes, 65536, 32),
        (math.inf, 16384, 8),
    ],
}


@functools.lru_cache(1024)
def choose_tile(
    hardware: Hardware, class_count: int, itemsize: int, coalesce_classes: bool, peel: bool, passes: RowPasses
) -> CrossEntropyTile:
    """Return the tile for rows of `class_count` logits of `itemsize` bytes each.

    Adjacent threads load adjacent classes if `coalesce_classes`, and otherwise adjacent rows.
    """
    vector_size = 16 // itemsize
    element_count = 0  # of the tile; 0 selects a single row
    if hardware.backend == "interpreter":  # its cost is per operation, not per element
        block_n, num_warps = choose_block_size(class_count, 1 << 16), 1
        element_count = min(1 << 16, 64 * block_n)
    elif not coalesce_classes:
        vector_size, block_n, element_count, num_warps = 4, 4 if class_count <= 256 else 64, 4096, 4
    elif class_count < 32:
        vector_size, block_n, element_count, num_warps = 2, 2, 256, 4
    elif class_count < 512:  # few threads for each row, because every thread repeats the per-row arithmetic
        block_n, num_warps = choose_block_size(class_count // 4, 128, 4 * vector_size), 4
        element_count = 128 * vector_size
    elif class_count <= 4096:
        block_n, num_warps = 64 * vector_size, 1
    else:
        tile_bytes, num_warps = next(
            config for max_row_bytes, *config in _LONG_ROW_CONFIGS[passes] if class_count * itemsize <= max_row_bytes
        )
        block_n = tile_bytes * min(num_warps, hardware.max_warps) // num_warps // itemsize
        num_warps = min(num_warps, hardware.max_warps)
    block_n = min(block_n, hardware.max_block_size)
    vector_size = min(vector_size, block_n)
    block_m = choose_block_size(element_count // block_n, max(1, hardware.max_block_size // 4))
    return CrossEntropyTile(block_m, block_n // vector_size, vector_size, num_warps, peel)


def choose_single_pass_span_size(hardware: Hardware, tile: CrossEntropyTile, row_count: int, class_count: int) -> int:
    """Return the classes per program of a launch that reads each row once.

    Rows are split only if they are long, and `row_count` is too small to occupy all SMs.
    """
    program_count = cdiv(row_count, tile.block_m)
    is_short = class_count * tile.block_m <= get_thresholds().cross_entropy_max_unsplit_elements
    if is_short or not 0 < program_count < 2 * hardware.num_sms:
        return class_count
    span_count = math.ceil(4 * hardware.num_sms / program_count)
    return cdiv(class_count, span_count * tile.block_n) * tile.block_n


def choose_two_pass_span_size(hardware: Hardware, tile: CrossEntropyTile, class_count: int, itemsize: int) -> int:
    """Return the classes per program of a launch that reads each row twice, such that the second read hits L2.

    A row has at most one span for each SM, so that all of its programs can be resident at the same time.
    """
    thresholds = get_thresholds()
    if class_count * itemsize <= thresholds.cross_entropy_max_unsplit_row_bytes:
        return class_count
    span_count = min(cdiv(class_count * itemsize, thresholds.cross_entropy_span_bytes), hardware.num_sms)
    return cdiv(class_count, span_count * tile.block_n) * tile.block_n
