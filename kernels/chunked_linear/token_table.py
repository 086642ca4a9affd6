"""Per-token float32 tables of shape (field_count, N), and the gradient coefficients.

The tables are indexed by position, a token's index in the compacted order: see compaction.py.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, get_token_count
from fusedloss.kernels.runtime.language import tl, triton


class GradCoefficients(NamedTuple):
    """The per-token values from which an epilogue computes a row of G, stored as a (field_count, N) table.

    G is the gradient with respect to the logits; linear_cross_entropy/coefficients.py gives its formula in these
    fields. A loss leaves the fields that it does not use at zero. This package reads `grad_bound`, and divides every
    field except `max` by the float16 scales.
    """

    max: tl.tensor  # subtracted from the logits; inf for an ignored token, which makes its exponentials zero
    softmax_factor: tl.tensor
    entropy_factor: tl.tensor
    grad_loss: tl.tensor  # the gradient with respect to the token's loss, including any denominator and weight
    grad_target: tl.tensor  # the gradient with respect to the target's raw logit, before the logit scale and the cap
    grad_bound: tl.tensor  # an upper bound on the magnitude of the token's row of G, before the scales and the cap


@triton.jit
def load_token_field(
    table_ptr: tl.tensor, field_index: tl.constexpr, chunk: TokenChunk, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Load field `field_index` of a (field_count, N) table for each `row` of `chunk`."""
    return tl.load(table_ptr + field_index * tl.cast(get_token_count(chunk), tl.int64) + chunk.start + row, mask, 0.0)


@triton.jit
def load_coefficients(table_ptr: tl.tensor, chunk: TokenChunk, row: tl.tensor) -> GradCoefficients:
    """Load the coefficients for each `row` of `chunk`. They are zero past the last token."""
    mask = chunk.start + row < get_token_count(chunk)
    return GradCoefficients(
        load_token_field(table_ptr, 0, chunk, row, mask),
        load_token_field(table_ptr, 1, chunk, row, mask),
        load_token_field(table_ptr, 2, chunk, row, mask),
        load_token_field(table_ptr, 3, chunk, row, mask),
        load_token_field(table_ptr, 4, chunk, row, mask),
        load_token_field(table_ptr, 5, chunk, row, mask),
    )


def allocate_zero_coefficients(device_tensor: Tensor, token_count: int) -> tuple[Tensor, GradCoefficients]:
    """Return a zeroed table of `GradCoefficients`, and a view of each of its fields."""
    table = device_tensor.new_zeros(len(GradCoefficients._fields), token_count)
    return table, GradCoefficients(*table.unbind())
