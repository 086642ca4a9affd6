"""The float32 table that forward writes, with a row for each field of `AnchorTable` and a column for each anchor."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.runtime.language import tl


class AnchorTable(NamedTuple):
    """The table's rows, in order. Each is (B,) on the host, and a (block_m, 1) tile in the forward kernel.

    `reduce_table` reads the first two. Each `negative_` row directly follows its `positive_` row, so that backward can
    loop over the two.
    """

    term: Tensor  # the anchor's loss; 0 if it has no triplet
    is_counted: Tensor  # 1 if the term counts in the denominator of a mean
    is_valid: Tensor  # 1 if the anchor has a triplet
    positive_distance: Tensor
    negative_distance: Tensor
    positive_squared_distance: Tensor  # squared Euclidean, whichever distance the loss uses
    negative_squared_distance: Tensor
    positive_factor: Tensor  # factor * (anchor - mined row) is that row's part of the term's gradient for the anchor
    negative_factor: Tensor


TABLE_ROW_COUNT = len(AnchorTable._fields)
FIRST_SQUARED_DISTANCE_ROW = tl.constexpr(AnchorTable._fields.index("positive_squared_distance"))
FIRST_FACTOR_ROW = tl.constexpr(AnchorTable._fields.index("positive_factor"))
