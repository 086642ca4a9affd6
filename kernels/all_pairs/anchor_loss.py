"""The interface of a per-anchor loss function: a Triton function of one anchor's distances to all candidates.

    anchor_loss(row: Row, parameters, options: tl.constexpr, tile: tl.constexpr) -> sums

It reads the distances with `load_pairs`, passes the derivative of the anchor's loss with respect to each distance to
`add_gradient`, and returns a record of scalars. It is compiled twice: with `tile.is_backward` only the derivatives are
used, and without it only the scalars. The compiler removes the unused code. losses/circle.py is an example, and
docs/pair-loss.md explains another.
"""

import dataclasses
from typing import Any, NamedTuple

from fusedloss.kernels.runtime.language import tl, triton

AnchorLossArguments = tuple[Any, Any]  # instances of `AnchorLossSpec.parameters_type` and `.options_type`


class AnchorLossSpec:
    """A per-anchor loss `function`, and the `NamedTuple` classes that it takes and returns.

    `parameters_type` holds run-time values and `options_type` compile-time values. `sums_type` starts with the fields
    of `AnchorSums`. For the "balanced" reduction, its next two fields are the loss and term count of the negatives,
    whose gradients are divided by that count.

    `search_function` is an optional binary-search variant with the same results, which is faster for an anchor with
    many positives. It takes their `SortedPositives` (sorted_positives.py) as its second argument.
    """

    def __init__(
        self,
        function: triton.JITFunction,
        parameters_type: Any,
        options_type: Any,
        sums_type: Any,
        search_function: triton.JITFunction | None = None,
    ) -> None:
        self.function, self.search_function = function, search_function
        self.parameters_type, self.options_type = parameters_type, options_type
        self.sum_count = len(sums_type._fields)
        # Triton turns the fields of a named tuple into run-time values, so kernels take the options as a dataclass.
        self.constexpr_options_type = dataclasses.make_dataclass("Options", options_type._fields, frozen=True)


@dataclasses.dataclass(frozen=True)
class AnchorTile:
    """The `tile` argument of a per-anchor loss function."""

    width: int  # columns in one iteration of a loop over pairs
    block_positives: int  # one iteration of a loop over triplets takes block_positives x block_negatives
    block_negatives: int
    is_backward: bool  # if False, `add_gradient` does nothing
    max_looped_class_size: int | None  # anchors of larger classes use `AnchorLossSpec.search_function`; None: none do


class Row(NamedTuple):
    """One anchor's row of the distance matrix.

    Candidates are sorted by label, so the anchor's positives are the columns in `[first, end)`, except `own`.
    """

    distances: tl.tensor  # pointer to (columns,) float32; read with `load_pairs`
    gradients: tl.tensor  # pointer to (columns,) float32; written by `add_gradient`
    columns: tl.tensor  # the candidate count
    first: tl.tensor
    end: tl.tensor
    own: tl.tensor  # the column of the anchor itself, or -1 if it is not a candidate
    column_to_input: tl.tensor  # pointer to each column's row index in the input, for breaking ties
    input_to_column: tl.tensor  # pointer to the inverse permutation


class Pairs(NamedTuple):
    """An anchor paired with consecutive candidates. The anchor itself and out-of-range columns are in neither mask."""

    column: tl.tensor
    distance: tl.tensor
    positive: tl.tensor  # the mask of the candidates that have the anchor's label
    negative: tl.tensor


class AnchorSums(NamedTuple):
    """One anchor's contribution to the result. A mean is the sum of `loss` over all anchors, over that of `terms`."""

    loss: tl.tensor
    terms: tl.tensor  # the number of terms in `loss`: 0 or 1 for a mean over anchors


@triton.jit
def load_pairs(row: Row, start: tl.tensor, size: tl.constexpr) -> Pairs:
    """Load the columns `[start, start + size)` of `row`."""
    column = start + tl.arange(0, size)
    # The sign bit is not part of the distance: it marks a near pair (distances.py).
    distance = tl.abs(tl.load(row.distances + column, column < row.columns, 0.0))
    has_same_label = (column >= row.first) & (column < row.end)
    is_pair = (column < row.columns) & (column != row.own)
    return Pairs(column, distance, has_same_label & is_pair, ~has_same_label & is_pair)


@triton.jit
def add_gradient(row: Row, column: tl.tensor, gradient: tl.tensor, mask: tl.tensor, tile: tl.constexpr) -> None:
    """Add `gradient` to the derivative of the anchor's loss with respect to its distance to each `column` in `mask`.

    Several additions to one column execute in any order, so they are bitwise reproducible only for integer values.
    """
    if tile.is_backward:
        nonzero_mask = mask & (gradient != 0)
        tl.atomic_add(row.gradients + column, gradient.to(tl.float32), nonzero_mask, sem="relaxed", scope="cta")


@triton.jit
def sum_float64(x: tl.tensor) -> tl.tensor:
    """Sum `x` in float64, because triplet counts exceed the integers that float32 represents exactly."""
    return tl.sum(x.to(tl.float64))
