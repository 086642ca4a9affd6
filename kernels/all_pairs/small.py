"""Forward of the all-pairs losses for a small batch, whose time is dominated by launch overhead.

It takes two launches before the reduction, and backward (small_gradients.py) takes one. Distances are computed directly
from the rows, without tensor cores, so there is no float16 split or centering (embeddings/gram.py) and no near-pair
pass (near_pairs.py).

Forward also computes and saves the coefficients: the gradient of anchor i's loss with respect to that anchor is
`sum_j coefficients[i, j] * (a_i - c_j)`, where a_i is the anchor and c_j a candidate. Unlike `PairCoefficients`, they
exclude `grad_output`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossArguments, AnchorLossSpec, AnchorTile, Row, load_pairs
from fusedloss.kernels.all_pairs.distances import NEAR_PAIR_RATIO
from fusedloss.kernels.all_pairs.rows import apply_distance_factor, clear_gradients, store_sums
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    UNDERFLOW_THRESHOLD,
    DistanceTile,
    EmbeddingMatrix,
    choose_distance_tile,
    is_zero_row,
    launch_without_fma,
    load_embeddings,
    load_unnormalized,
    store_inverse_norms,
)
from fusedloss.kernels.embeddings.pairing import (
    InverseNorms,
    LabeledBatch,
    Labels,
    compute_batch_inverse_norms,
    load_self_offset,
    make_anchors_and_candidates,
)
from fusedloss.kernels.embeddings.sorting import LabelSort, allocate_label_sort, count_labels
from fusedloss.kernels.runtime.hardware import Hardware, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer
from fusedloss.kernels.runtime.thresholds import get_thresholds

_MAX_OPERAND_ELEMENTS = 1 << 19  # one program reads at most 2 MiB of float32
_MAX_PRODUCTS = 1 << 28  # at two rows for each program, all programs read at most 512 MiB through L2


@dataclasses.dataclass(frozen=True)
class PairTile(DistanceTile):
    """One iteration takes `block_m` x `block_pairs` pairs, and `block_n` of their coordinates."""

    block_pairs: int


class _SmallBatch(NamedTuple):
    anchors: EmbeddingMatrix
    candidates: EmbeddingMatrix
    labels: Labels
    sorting: LabelSort
    input_to_column: Pointer  # (candidates,), int32: each candidate's sorted index
    tuple_fix: int = TRITON_36_TUPLE_FIX


def is_small_batch(batch: LabeledBatch) -> bool:
    """Return whether rereading all candidates for every two anchors is faster than the tensor-core path's launches."""
    anchor_count, dim = batch.embeddings.shape
    candidate_count = anchor_count if batch.ref_embeddings is None else batch.ref_embeddings.shape[0]
    max_row_count, dim = max(anchor_count, candidate_count), max(dim, 128)
    return (
        max_row_count <= get_thresholds().all_pairs_small_max_rows
        and max_row_count * dim <= _MAX_OPERAND_ELEMENTS
        and 0 < anchor_count * candidate_count * dim <= _MAX_PRODUCTS
    )


@functools.lru_cache(256)
def choose_pair_tile(hardware: Hardware, dim: int, metric: str) -> PairTile:
    block_m, max_block_n, block_pairs = (32, 256, 64) if hardware.backend == "interpreter" else (2, 64, 64)
    max_rows = hardware.max_block_size // 4
    block_n = choose_block_size(dim, min(max_block_n, 4 * max_rows))
    return PairTile(min(block_m, max_rows), block_n, metric, min(block_pairs, max_rows))


def _choose_anchor_tile(hardware: Hardware, candidate_count: int, is_backward: bool) -> AnchorTile:
    is_interpreter = hardware.backend == "interpreter"
    width, block_positives = (choose_block_size(candidate_count, 1024), 64) if is_interpreter else (256, 8)
    width = min(width, hardware.max_block_size // 4)
    return AnchorTile(width, min(block_positives, width), width, is_backward, None)


@triton.jit
def all_pairs_small_prepare_kernel(batch: _SmallBatch, block_labels: tl.constexpr, tile: tl.constexpr) -> None:
    """Sort the labels into `batch.sorting` and `batch.input_to_column`, and store the inverse norms if there are any.

    Grid: one program for each `tile.block_m` anchors or candidates, whichever are more.
    """
    anchors, candidates, labels, sorting = batch.anchors, batch.candidates, batch.labels, batch.sorting
    row = tl.program_id(0) * tile.block_m + tl.arange(0, tile.block_m)
    anchor_mask = row < anchors.length
    label = tl.load(labels.anchors + row, anchor_mask, 0)[:, None]
    class_start, class_size, sorted_row = count_labels(labels.anchors, anchors.length, label, row, block_labels)
    tl.store(sorting.anchors + sorted_row, row, anchor_mask)
    if sorting.candidates is None:
        tl.store(batch.input_to_column + row, sorted_row, anchor_mask)
    else:
        class_start, class_size, _ = count_labels(labels.candidates, candidates.length, label, row, block_labels)
        label = tl.load(labels.candidates + row, row < candidates.length, 0)[:, None]
        _, _, column = count_labels(labels.candidates, candidates.length, label, row, block_labels)
        tl.store(sorting.candidates + column, row, row < candidates.length)
        tl.store(batch.input_to_column + row, column, row < candidates.length)
    tl.store(sorting.first + sorted_row, class_start, anchor_mask)
    tl.store(sorting.end + sorted_row, class_start + class_size, anchor_mask)

    if anchors.inverse_norm is not None:
        store_inverse_norms(anchors, anchors.inverse_norm, tile)
        if sorting.candidates is not None:
            store_inverse_norms(candidates, candidates.inverse_norm, tile)


@triton.jit
def _compute_squares_and_dots(
    batch: _SmallBatch, i: tl.tensor, j: tl.tensor, scale: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return `|scale * (a_i - c_j)|**2`, which is NaN unless finite, and the dot products of the unnormalized rows.

    `i` is (block_m, 1) and `j` is (1, block_pairs). The dot products are 0 unless the batch is normalized.
    """
    anchors, candidates, i, j = batch.anchors, batch.candidates, i[:, :, None], j[:, :, None]
    squares = tl.full([tile.block_m, tile.block_pairs, tile.block_n], 0, tl.float32)
    dots, i_mask, j_mask = squares, i < anchors.length, j < candidates.length
    for start in range(0, anchors.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, None, :]
        difference = load_embeddings(anchors, i, column, i_mask) - load_embeddings(candidates, j, column, j_mask)
        difference *= scale
        squares = tl.fma(difference, difference, squares)
        if anchors.inverse_norm is not None:
            anchor_values = load_unnormalized(anchors, i, column, i_mask)
            dots = tl.fma(anchor_values, load_unnormalized(candidates, j, column, j_mask), dots)
    total = tl.sum(squares, 2)
    return total + 0.0 * total, tl.sum(dots, 2)


@triton.jit
def _compute_distances(
    batch: _SmallBatch, i: tl.tensor, j: tl.tensor, is_pair: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """Return the distances between anchors `i` and candidates `j` where `is_pair`, and 0 elsewhere."""
    anchors, candidates = batch.anchors, batch.candidates
    squares, dots = _compute_squares_and_dots(batch, i, j, 1.0, tile)
    if anchors.inverse_norm is not None:
        # Far pairs (distances.py) use the dot products of the unnormalized rows. Normalization rounds each coordinate,
        # which would break exact ties such as those of orthogonal rows.
        i_mask, j_mask = i < anchors.length, j < candidates.length
        dots *= tl.load(anchors.inverse_norm + i, i_mask, 0.0)
        dots *= tl.load(candidates.inverse_norm + j, j_mask, 0.0)
        half_square = 1.0 - dots
        if tile.distance != "cosine":  # the cosine distance of a zero row is that of an orthogonal row
            half_square -= 0.5 * (is_zero_row(anchors, i, i_mask) + is_zero_row(candidates, j, j_mask))
        squares = tl.where(half_square > NEAR_PAIR_RATIO, 2 * half_square, squares)
    distance = 0.5 * squares if tile.distance == "cosine" else squares
    if tile.distance == "euclidean":
        distance, is_tiny = tl.sqrt_rn(squares), is_pair & (squares < UNDERFLOW_THRESHOLD)
        if tl.max(is_tiny.to(tl.int32)) > 0:  # the distance may be representable although its square underflows
            scaled_squares, _ = _compute_squares_and_dots(batch, i, j, 1 / UNDERFLOW_THRESHOLD, tile)
            distance = tl.where(is_tiny, tl.sqrt_rn(scaled_squares) * UNDERFLOW_THRESHOLD, distance)
    return tl.where(is_pair, distance, 0.0)


@triton.jit
def _store_distances(batch: _SmallBatch, distances: tl.tensor, tile: tl.constexpr) -> None:
    """Compute this program's rows of `distances`, (anchors, candidates), whose rows and columns are sorted by label."""
    sorted_row, anchor_count, candidate_count = get_program_rows(tile), batch.anchors.length, batch.candidates.length
    i = tl.load(batch.sorting.anchors + sorted_row, sorted_row < anchor_count, anchor_count).to(tl.int32)
    for start in range(0, candidate_count, tile.block_pairs):
        j = start + tl.arange(0, tile.block_pairs)[None, :]
        mask = (i < anchor_count) & (j < candidate_count)
        is_pair = mask
        if batch.labels.self_offset is not None:
            is_pair &= j != i + load_self_offset(batch.labels.self_offset, i, i < anchor_count)
        row_ptr = distances + sorted_row * candidate_count
        distance_ptr = row_ptr + tl.load(batch.input_to_column + j, j < candidate_count, 0)
        tl.store(distance_ptr, _compute_distances(batch, i, j, is_pair, tile), mask)


@triton.jit
def _make_row(batch: _SmallBatch, sorted_row: tl.tensor, distances: tl.tensor, gradients: tl.tensor) -> Row:
    """Return the `Row` of the anchor in `sorted_row`. `distances` and `gradients` are (anchors, candidates)."""
    sorting, column_count, self_column = batch.sorting, batch.candidates.length, sorted_row * 0 - 1
    if batch.labels.self_offset is not None:
        i = tl.load(sorting.anchors + sorted_row)
        self_column = tl.load(batch.input_to_column + i + load_self_offset(batch.labels.self_offset, i, i >= 0))
    first, end = tl.load(sorting.first + sorted_row), tl.load(sorting.end + sorted_row)
    order = sorting.anchors if sorting.candidates is None else sorting.candidates
    offset = sorted_row * column_count
    return Row(
        distances + offset, gradients + offset, column_count, first, end, self_column, order, batch.input_to_column
    )


@triton.jit
def all_pairs_small_forward_kernel(
    batch: _SmallBatch,
    parameters: tl.tuple,
    scratch: tl.tensor,
    table: tl.tensor,
    coefficients: tl.tensor,
    sum_count: tl.constexpr,
    loss_fn: tl.constexpr,
    loss_options: tl.constexpr,
    forward_tile: tl.constexpr,
    backward_tile: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute the distances of this program's anchors, and apply `loss_fn` for its sums and for its derivatives.

    Stores `table`, (sum_count, anchors), and `coefficients`, (anchors, candidates), both in input order. `scratch` is
    (2, anchors, candidates), and holds the distances and the derivatives in sorted order.

    Grid: one program for each `tile.block_m` sorted anchors.
    """
    _store_distances(batch, scratch, tile)
    tl.debug_barrier()
    anchor_count, row_start = batch.anchors.length, tl.program_id(0) * tile.block_m
    for sorted_row in range(row_start, tl.minimum(row_start + tile.block_m, anchor_count)):
        row = _make_row(batch, tl.cast(sorted_row, tl.int32), scratch, scratch + anchor_count * batch.candidates.length)
        input_row_ptr = batch.sorting.anchors + sorted_row
        sums = loss_fn(row, parameters, loss_options, forward_tile)
        store_sums(row, sums, table, input_row_ptr, anchor_count, sum_count, forward_tile)
        clear_gradients(row, row.columns, backward_tile)
        loss_fn(row, parameters, loss_options, backward_tile)
        tl.debug_barrier()
        for start in range(0, row.columns, backward_tile.width):
            pairs = load_pairs(row, start, backward_tile.width)
            mask = pairs.column < row.columns
            derivative = tl.load(row.gradients + pairs.column, mask, 0.0, cache_modifier=".cg")
            row_ptr = coefficients + tl.load(input_row_ptr) * row.columns
            out_ptr = row_ptr + tl.load(row.column_to_input + pairs.column, mask, 0)
            tl.store(out_ptr, apply_distance_factor(derivative, pairs.distance, tl.constexpr(tile.distance)), mask)


def allocate_coefficients(batch: LabeledBatch) -> Tensor:
    """Return a flat, uninitialized buffer with one element for each pair, up to the size of the largest small batch.

    torch.compile needs one expression that gives the length for every batch size.
    """
    candidates = batch.embeddings if batch.ref_embeddings is None else batch.ref_embeddings
    pair_count: Any = torch.sym_min(
        batch.embeddings.shape[0] * candidates.shape[0], get_thresholds().all_pairs_small_max_rows ** 2
    )
    return allocate_float32(batch.embeddings, pair_count)


def run_small_forward(
    spec: AnchorLossSpec, arguments: AnchorLossArguments, batch: LabeledBatch, table: Tensor
) -> tuple[InverseNorms, LabelSort, Tensor]:
    """Fill `table` with each anchor's sums, and return the inverse norms, the label sort and the coefficients."""
    embeddings, hardware = batch.embeddings, get_hardware(batch.embeddings)
    norms = compute_batch_inverse_norms(batch, allocate_only=True)
    anchors, candidates, labels = make_anchors_and_candidates(batch, norms)
    sorting, shape = allocate_label_sort(labels, anchors is candidates), (anchors.length, candidates.length)
    input_to_column = torch.empty_like(labels.candidates, dtype=torch.int32)
    small_batch = _SmallBatch(anchors, candidates, labels, sorting, input_to_column)

    max_rows = min(64 if hardware.backend == "interpreter" else 8, hardware.max_block_size // 4)
    tile = choose_distance_tile(embeddings, "", max_rows=max_rows)
    block_labels = choose_block_size(256, hardware.max_block_size // 4)
    launch_without_fma(all_pairs_small_prepare_kernel, max(shape), tile, embeddings, small_batch, block_labels)

    (parameters, options), coefficients = arguments, allocate_coefficients(batch)
    buffers = allocate_float32(embeddings, 2, *shape), table, coefficients
    anchor_tiles = (_choose_anchor_tile(hardware, candidates.length, is_backward) for is_backward in (False, True))
    constants = spec.sum_count, spec.function, spec.constexpr_options_type(*options), *anchor_tiles
    tile = choose_pair_tile(hardware, anchors.dim, batch.distance)
    kernel_arguments = small_batch, parameters, *buffers, *constants
    launch_without_fma(all_pairs_small_forward_kernel, anchors.length, tile, embeddings, *kernel_arguments, num_warps=8)
    return norms, sorting, coefficients
