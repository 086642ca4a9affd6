"""The records that the kernels of the tensor-core path share. All but `EmbeddingSet.matrix` are in label order.

A pair is "near" if its distance is so small relative to the norms that computing it from a matmul suffers from
cancellation (distances.py). Other pairs are "far".
"""

from typing import NamedTuple

import torch

from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix
from fusedloss.kernels.embeddings.gram import SplitRows
from fusedloss.kernels.embeddings.pairing import load_self_offset
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer


class EmbeddingSet(NamedTuple):
    """The anchors or the candidates, in both representations."""

    matrix: EmbeddingMatrix  # the input, in its original order
    split: SplitRows  # sorted by label, and split into high and low float16 parts for the tensor cores
    tuple_fix: int = TRITON_36_TUPLE_FIX


class AnchorChunk(NamedTuple):
    """The distances from `row_count` consecutive sorted anchors to all candidates, padded to a multiple of the tile."""

    distances: Pointer  # (padded row count, stride), float32; the sign bit marks a near pair
    near_flags: Pointer  # (row tiles, column tiles), int32: nonzero if the tile contains a near pair
    start: int  # the sorted index of the first anchor
    row_count: int
    stride: int  # the padded candidate count
    self_offset: int | Pointer | None  # as in `LabeledBatch`: it applies to unsorted indices


class PairCoefficients(NamedTuple):
    """A chunk's coefficient matrix G, and its statistics.

    The gradient with respect to anchor i is `sum_j G[i, j] * (a_i - c_j)`, and that with respect to candidate j is
    `sum_i G[i, j] * (c_j - a_i)`. a_i and c_j are the rows after any normalization, and G includes `grad_output`.
    """

    matrix: Pointer  # G: float32, with the shape of `AnchorChunk.distances`
    row_sums: Pointer  # the anchors' `GradAccumulator.coefficient_sums`
    # (2,), float32: the maximum over far pairs of |G| times the candidate's scale, and of |G| times the anchor's scale.
    # A row's scale is its `SplitRows.scale`. The maxima determine the factors that bring G into float16's range.
    amax: Pointer


class GradAccumulator(NamedTuple):
    """The partial gradient of the anchors or the candidates: `coefficient_sums[:, None] * rows - weighted_sums`."""

    # (padded row count,): the sum of G over far pairs. It is float64 because positives and negatives cancel.
    coefficient_sums: Pointer
    # (padded row count, `SplitRows.padded_dim`), float32: the far pairs' G times the rows of the other set, minus the
    # near pairs' entire gradient.
    weighted_sums: Pointer
    amax: Pointer  # storage for `PairCoefficients.amax`, allocated here so that one launch zeroes all three fields


def allocate_accumulator(split: SplitRows) -> GradAccumulator:
    """Return a zeroed accumulator for the rows of `split`."""
    row_count = len(split.scale)
    sizes = 2 * row_count, row_count * split.padded_dim, 2
    coefficient_sums, weighted_sums, amax = split.scale.new_zeros(sum(sizes)).split(sizes)
    return GradAccumulator(coefficient_sums.view(torch.float64), weighted_sums.view(row_count, split.padded_dim), amax)


@triton.jit
def load_self_column(anchors: SplitRows, candidates: SplitRows, chunk: AnchorChunk, row: tl.tensor) -> tl.tensor:
    """Return the column in which each `row` of `chunk` is paired with itself, or -1 if anchors are not candidates."""
    column = row * 0 - 1
    if chunk.self_offset is not None:
        input_row = tl.load(anchors.index + chunk.start + row)
        offset = load_self_offset(chunk.self_offset, input_row, row < chunk.row_count)
        column = tl.load(candidates.sorted_index + input_row + offset, row < chunk.row_count, -1)
    return column


@triton.jit
def is_near_pair(stored_distance: tl.tensor) -> tl.tensor:
    """Return whether the sign bit of an element of `AnchorChunk.distances` is set, as it also is in -0.0."""
    return stored_distance.to(tl.int32, bitcast=True) < 0
