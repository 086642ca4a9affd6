"""Applies a per-anchor loss function (anchor_loss.py) to each row of a chunk's distances.

Forward stores the function's sums, and backward the coefficients (chunk.py) from its derivatives.

Class sizes are known only on the device. So if a loss has a binary-search variant, the first launch skips the anchors
of classes larger than `tile.max_looped_class_size`, and a second launch with a `workspace` loops over those. With
separate launches, the first keeps its low register count.
"""

from typing import NamedTuple

from fusedloss.kernels.all_pairs.anchor_loss import Row, load_pairs
from fusedloss.kernels.all_pairs.chunk import AnchorChunk, PairCoefficients, is_near_pair, load_self_column
from fusedloss.kernels.all_pairs.sorted_positives import SearchWorkspace, sort_positives
from fusedloss.kernels.common.math import reciprocal_or_zero
from fusedloss.kernels.common.reduction import GradOutput, load_grad_scale
from fusedloss.kernels.embeddings.gram import SplitRows
from fusedloss.kernels.embeddings.sorting import ClassRanges
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX


class SortedBatch(NamedTuple):
    anchors: SplitRows
    candidates: SplitRows
    classes: ClassRanges
    chunk: AnchorChunk
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _load_class_size(batch: SortedBatch, chunk_row: tl.tensor) -> tl.tensor:
    """Return the number of candidates that have the label of the anchor in `chunk_row`."""
    anchor = batch.chunk.start + chunk_row
    return tl.load(batch.classes.end + anchor) - tl.load(batch.classes.first + anchor)


@triton.jit
def _make_row(batch: SortedBatch, chunk_row: tl.tensor, gradients: tl.tensor) -> Row:
    """Return the `Row` of the anchor in `chunk_row`. `gradients` has the shape of the chunk's distances."""
    chunk, candidates = batch.chunk, batch.candidates
    first = tl.load(batch.classes.first + chunk.start + chunk_row)
    end = tl.load(batch.classes.end + chunk.start + chunk_row)
    offset = tl.cast(chunk_row, tl.int64) * chunk.stride
    self_column = load_self_column(batch.anchors, candidates, chunk, chunk_row)
    distances_ptr, gradients_ptr = chunk.distances + offset, gradients + offset
    return Row(
        distances_ptr,
        gradients_ptr,
        candidates.length,
        first,
        end,
        self_column,
        candidates.index,
        candidates.sorted_index,
    )


@triton.jit
def _call_loss_fn(
    batch: SortedBatch,
    row: Row,
    workspace: SearchWorkspace | None,
    parameters: tl.tuple,
    loss_fn: tl.constexpr,
    loss_options: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Call `loss_fn` on `row`. With a `workspace`, `loss_fn` is a binary-search variant, so sort the positives."""
    if workspace is None:
        return loss_fn(row, parameters, loss_options, tile)
    else:
        return loss_fn(row, sort_positives(row, workspace, batch.chunk.stride, tile), parameters, loss_options, tile)


@triton.jit
def store_sums(
    row: Row,
    sums: tl.tuple,
    table: tl.tensor,
    input_row_ptr: tl.tensor,
    anchor_count: tl.tensor,
    sum_count: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store `sums` in `table`, (sum_count, anchor_count), in the column whose index `input_row_ptr` points to."""
    tl.static_assert(
        len(sums) == sum_count, "a per-anchor loss function must return the record of sums that it was declared with"
    )
    # A NaN distance must propagate to the loss, even if the loss function does not select that pair.
    nan_or_zero = tl.full([tile.width], 0, tl.float32)
    for start in range(0, row.columns, tile.width):
        nan_or_zero += 0.0 * load_pairs(row, start, tile.width).distance
    column_ptr = table + tl.load(input_row_ptr)
    tl.store(column_ptr, sums[0] + tl.sum(nan_or_zero))
    for field in tl.static_range(1, len(sums)):
        tl.store(column_ptr + field * tl.cast(anchor_count, tl.int64), sums[field])


@triton.jit
def clear_gradients(row: Row, padded_column_count: tl.tensor, tile: tl.constexpr) -> None:
    """Zero `row.gradients`, and synchronize the program's threads."""
    for start in range(0, row.columns, tile.width):
        column = start + tl.arange(0, tile.width)
        tl.store(row.gradients + column, 0.0, column < padded_column_count)
    tl.debug_barrier()


@triton.jit
def apply_distance_factor(value: tl.tensor, distance: tl.tensor, metric: tl.constexpr) -> tl.tensor:
    """Multiply `value` by the scalar f for which the gradient of `distance` with respect to a_i is f * (a_i - c_j)."""
    if metric == "euclidean":
        value *= reciprocal_or_zero(distance)
    elif metric == "squared":
        value *= 2
    return value


@triton.jit
def _compute_row_sums(
    batch: SortedBatch,
    chunk_row: tl.tensor,
    workspace: SearchWorkspace | None,
    parameters: tl.tuple,
    table: tl.tensor,
    sum_count: tl.constexpr,
    loss_fn: tl.constexpr,
    loss_options: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = _make_row(batch, chunk_row, batch.chunk.distances)  # forward writes no gradients, so any pointer is valid
    sums = _call_loss_fn(batch, row, workspace, parameters, loss_fn, loss_options, tile)
    input_row_ptr = batch.anchors.index + batch.chunk.start + chunk_row
    store_sums(row, sums, table, input_row_ptr, batch.anchors.length, sum_count, tile)


@triton.jit
def all_pairs_sums_kernel(
    batch: SortedBatch,
    workspace: SearchWorkspace | None,
    parameters: tl.tuple,
    table: tl.tensor,
    sum_count: tl.constexpr,
    loss_fn: tl.constexpr,
    loss_options: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Apply `loss_fn` to the chunk's distances, and store its sums in `table`, (sum_count, anchors), in input order.

    Grid: one program for each anchor of the chunk, or for each row of `workspace` if that is not None.
    """
    if workspace is not None:
        for index in range(tl.program_id(0), batch.chunk.row_count, tl.num_programs(0)):
            if _load_class_size(batch, index) > tile.max_looped_class_size:
                _compute_row_sums(batch, index, workspace, parameters, table, sum_count, loss_fn, loss_options, tile)
    elif tile.max_looped_class_size is None or _load_class_size(batch, tl.program_id(0)) <= tile.max_looped_class_size:
        _compute_row_sums(batch, tl.program_id(0), workspace, parameters, table, sum_count, loss_fn, loss_options, tile)


@triton.jit
def _compute_row_coefficients(
    batch: SortedBatch,
    chunk_row: tl.tensor,
    workspace: SearchWorkspace | None,
    parameters: tl.tuple,
    positive_grad_output: GradOutput,
    negative_grad_output: GradOutput,
    out: PairCoefficients,
    metric: tl.constexpr,
    loss_fn: tl.constexpr,
    loss_options: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row, anchor = _make_row(batch, chunk_row, out.matrix), batch.chunk.start + chunk_row
    zero = tl.full([tile.width], 0, tl.float32)
    clear_gradients(row, batch.chunk.stride, tile)
    _call_loss_fn(batch, row, workspace, parameters, loss_fn, loss_options, tile)
    tl.debug_barrier()

    # Convert the derivatives to coefficients in place, and reduce those of the far pairs (distances.py).
    input_row = tl.load(batch.anchors.index + anchor)
    positive_scale = load_grad_scale(positive_grad_output, input_row, None)
    negative_scale = load_grad_scale(negative_grad_output, input_row, None)
    row_sum, amax, scaled_amax = zero.to(tl.float64), zero, zero
    for start in range(0, row.columns, tile.width):
        pairs = load_pairs(row, start, tile.width)
        mask = pairs.column < batch.chunk.stride
        g = tl.load(row.gradients + pairs.column, mask, 0.0, cache_modifier=".cg")
        g *= tl.where(pairs.positive, positive_scale, negative_scale)
        g = apply_distance_factor(g, pairs.distance, metric)
        tl.debug_barrier()  # several threads may hold one column, and all must read it before any writes it
        tl.store(row.gradients + pairs.column, g, mask)
        far_g = tl.where(is_near_pair(tl.load(row.distances + pairs.column, mask, 0.0)), 0.0, g)
        row_sum, amax = row_sum + far_g, tl.maximum(amax, tl.abs(far_g))
        scaled_amax = tl.maximum(scaled_amax, tl.abs(far_g) * tl.load(batch.candidates.scale + pairs.column, mask, 0.0))
    tl.atomic_add(out.row_sums + anchor, tl.sum(row_sum), sem="relaxed")
    tl.atomic_max(out.amax, tl.max(scaled_amax), sem="relaxed")
    tl.atomic_max(out.amax + 1, tl.max(amax) * tl.load(batch.anchors.scale + anchor), sem="relaxed")


@triton.jit
def all_pairs_coefficients_kernel(
    batch: SortedBatch,
    workspace: SearchWorkspace | None,
    parameters: tl.tuple,
    positive_grad_output: GradOutput,
    negative_grad_output: GradOutput,
    out: PairCoefficients,
    metric: tl.constexpr,
    loss_fn: tl.constexpr,
    loss_options: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Apply `loss_fn` to the chunk's distances, and store the coefficients in `out`.

    A coefficient is the derivative from `loss_fn`, times `grad_output`, times the factor of `apply_distance_factor`.

    Grid: one program for each anchor of the chunk, or for each row of `workspace` if that is not None.
    """
    if workspace is not None:
        for index in range(tl.program_id(0), batch.chunk.row_count, tl.num_programs(0)):
            if _load_class_size(batch, index) > tile.max_looped_class_size:
                _compute_row_coefficients(
                    batch,
                    index,
                    workspace,
                    parameters,
                    positive_grad_output,
                    negative_grad_output,
                    out,
                    metric,
                    loss_fn,
                    loss_options,
                    tile,
                )
    elif tile.max_looped_class_size is None or _load_class_size(batch, tl.program_id(0)) <= tile.max_looped_class_size:
        _compute_row_coefficients(
            batch,
            tl.program_id(0),
            workspace,
            parameters,
            positive_grad_output,
            negative_grad_output,
            out,
            metric,
            loss_fn,
            loss_options,
            tile,
        )
