"""Kernels of the losses on pairs and triplets that the caller has chosen: contrastive and triplet margin loss.

Term n is computed from row n of each of two or three inputs. The distance between inputs i and j has index i + j - 1:
for a triplet, 0 is anchor-positive, 1 is anchor-negative and 2 is positive-negative. A pair has only distance 0, and a
triplet has distance 2 only with `swap`. For each distance, forward saves the squared Euclidean distance and a
coefficient, which multiplies the difference of the two rows to give the term's gradient.

The kernels are memory-bound: two reads of each input and one write of its gradient, plus one read for the norms if the
distance is "cosine". A "speculative" forward also writes the gradients, for a predicted `grad_output`, which saves
backward's read if the prediction is correct (common/speculative_gradients.py).
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.math import hinge, reciprocal_or_zero
from fusedloss.kernels.common.reduction import (
    GradOutput,
    allocate_float32,
    load_grad_scale,
    make_grad_output,
    reduce_table,
    store_fields,
)
from fusedloss.kernels.common.rows import get_block_rows, get_program_rows
from fusedloss.kernels.common.speculative_gradients import (
    Prediction,
    choose_verification_program_count,
    load_predicted_grad_scale,
    verify_prediction,
)
from fusedloss.kernels.embeddings.embedding_matrix import (
    UNDERFLOW_THRESHOLD,
    EmbeddingMatrix,
    choose_streaming_tile,
    compute_contrastive_term,
    compute_distance,
    compute_distance_gradient,
    compute_inverse_norms,
    compute_squared_distance,
    get_column_mask,
    get_contiguous_ptr,
    launch_without_fma,
    make_embedding_matrix,
)
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX

# Forward's table has a column for each term. Its rows are the term, a 1 that counts in the denominator of a mean, the
# three squared distances and the three coefficients.
_FIRST_SQUARED_DISTANCE_ROW, _FIRST_COEFFICIENT_ROW, _TABLE_ROW_COUNT = map(tl.constexpr, (2, 5, 8))


class GivenPairsInputs(NamedTuple):
    """The inputs, each (N, D)."""

    first: Tensor
    second: Tensor
    third: Tensor | None = None  # None for pairs


class PerInputTensors(NamedTuple):
    """An optional tensor for each of `GivenPairsInputs`: its gradient, or its inverse norms."""

    first: Tensor | None = None
    second: Tensor | None = None
    third: Tensor | None = None


class GivenPairsOptions(NamedTuple):
    margin: float
    distance: str
    reduction: str
    squared: bool = False  # pairs only: square each term
    swap: bool = False  # triplets only: the negative's distance is the smaller of distances 1 and 2


class GivenPairsState(NamedTuple):
    """The results of forward that backward reads."""

    table: Tensor  # (_TABLE_ROW_COUNT, N), float32
    inverse_norms: PerInputTensors  # each (N,), float32; None unless the distance is "cosine"


_NO_GRADIENTS = PerInputTensors()


class _InputMatrices(NamedTuple):
    """The inputs as a kernel argument. Kernels index the first three fields by position."""

    first: EmbeddingMatrix
    second: EmbeddingMatrix
    third: EmbeddingMatrix  # repeats `second` for pairs
    distance_count: tl.constexpr  # the number of distances in a term: 1, 2 or 3
    tuple_fix: int = TRITON_36_TUPLE_FIX


class _GradientArguments(NamedTuple):
    out: PerInputTensors  # each (N, D), contiguous; None for an input that needs no gradient
    grad_output: GradOutput | None  # in forward, the predicted value; None unless forward is speculative
    reduction_factor: float  # 1 / N for a mean, else 1
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _store_gradients(
    inputs: _InputMatrices,
    row: tl.tensor,
    squared_distances: tl.tuple,
    coefficients: tl.tuple,
    grad_scale: tl.tensor,
    gradients: _GradientArguments,
    tile: tl.constexpr,
) -> None:
    """Store each `row` of `gradients.out`: `grad_scale` times a sum over the distances that involve that input.

    `squared_distances` and `coefficients` have an entry for each of the three distances.
    """
    row_mask = row < inputs.first.length
    grad_scale *= gradients.reduction_factor
    for start in range(0, inputs.first.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        for i in tl.static_range(3):
            if gradients.out[i] is not None:
                grad_input = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
                for j in tl.static_range(3):
                    if j != i and i + j <= inputs.distance_count:
                        direction = compute_distance_gradient(
                            inputs[i], row, inputs[j], row, squared_distances[i + j - 1], column, row_mask
                        )
                        grad_input += coefficients[i + j - 1] * direction
                ptr = get_contiguous_ptr(gradients.out[i], inputs.first, row, column)
                tl.store(ptr, grad_input * grad_scale, row_mask & get_column_mask(inputs.first, column))


@triton.jit
def _compute_row_distances(
    a: EmbeddingMatrix, b: EmbeddingMatrix, row: tl.tensor, is_used: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `|a[row] - b[row]|**2` and the two results of `compute_distance`; placeholders unless `is_used`."""
    squared_distance = tl.full(row.shape, 0, tl.float32)
    if is_used:
        squared_distance = compute_squared_distance(a, row, b, row, row < a.length, tile.block_n)
    distance, factor = compute_distance(squared_distance, a, row, b, row, row < a.length, tile)
    if is_used and tile.distance == "euclidean":  # a distance may fit in float32 although its square underflows
        may_underflow = (row < a.length) & (squared_distance < UNDERFLOW_THRESHOLD)
        if tl.max(may_underflow.to(tl.int32)) > 0:
            scaled_square = compute_squared_distance(
                a, row, b, row, may_underflow, tile.block_n, 1 / UNDERFLOW_THRESHOLD
            )
            distance = tl.where(may_underflow, tl.sqrt_rn(scaled_square) * UNDERFLOW_THRESHOLD, distance)
            factor = reciprocal_or_zero(distance)
    return squared_distance, distance, factor


@triton.jit
def given_pairs_forward_kernel(
    inputs: _InputMatrices,
    similar_ptr: tl.tensor,
    margin: float,
    table_ptr: tl.tensor,
    gradients: _GradientArguments,
    is_speculative: tl.constexpr,
    squared: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute the term of each pair or triplet of `inputs`, and write the table at `table_ptr`, (_TABLE_ROW_COUNT, N).

    `similar_ptr`, (N,), is nonzero for a pair that the loss pulls together, and is None for triplets. If
    `is_speculative`, also write `gradients.out` for the predicted `gradients.grad_output`, unless that is not finite.

    Grid: one program for each `tile.block_m` rows.
    """
    if is_speculative:
        grad_scale, is_predicted = load_predicted_grad_scale(gradients.grad_output)
    row, row_count = get_program_rows(tile), inputs.first.length
    squared_ap, d_ap, factor_ap = _compute_row_distances(inputs.first, inputs.second, row, True, tile)
    squared_an, d_an, factor_an = _compute_row_distances(
        inputs.first, inputs.third, row, inputs.distance_count > 1, tile
    )
    squared_pn, d_pn, factor_pn = _compute_row_distances(
        inputs.second, inputs.third, row, inputs.distance_count > 2, tile
    )
    weight_pn = tl.full(row.shape, 0, tl.float32)  # the derivative of min(d_an, d_pn) with respect to d_pn
    if inputs.distance_count == 1:
        is_similar = tl.load(similar_ptr + row, row < row_count, 0) != 0
        term, derivative = compute_contrastive_term(d_ap, is_similar, margin, 0.0, squared)
    else:
        if inputs.distance_count == 3:  # a tie splits the gradient equally, as in `torch.minimum`
            weight_pn = tl.where(d_pn < d_an, 1.0, tl.where(d_pn == d_an, 0.5, 0.0))
            d_an = tl.where(d_pn < d_an, d_pn, d_an)
        term, derivative = hinge(d_ap - d_an + margin)
    squared_distances = squared_ap, squared_an, squared_pn
    coefficients = derivative * factor_ap, derivative * factor_an * (weight_pn - 1), -derivative * factor_pn * weight_pn
    fields = (term, row < row_count) + squared_distances + coefficients  # noqa: RUF005  Triton cannot unpack with `*`
    store_fields(table_ptr, row, row_count, fields)
    if is_speculative and is_predicted:
        _store_gradients(inputs, row, squared_distances, coefficients, grad_scale, gradients, tile)


@triton.jit
def _load_three_rows(ptr: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(ptr, mask, 0.0), tl.load(ptr + stride, mask, 0.0), tl.load(ptr + 2 * stride, mask, 0.0)


@triton.jit
def _store_block_gradients(
    inputs: _InputMatrices,
    block_index: tl.tensor,
    table_ptr: tl.tensor,
    gradients: _GradientArguments,
    tile: tl.constexpr,
) -> None:
    row, stride = get_block_rows(block_index, tile), tl.cast(inputs.first.length, tl.int64)
    row_mask = row < inputs.first.length
    squared_distances = _load_three_rows(table_ptr + _FIRST_SQUARED_DISTANCE_ROW * stride + row, stride, row_mask)
    coefficients = _load_three_rows(table_ptr + _FIRST_COEFFICIENT_ROW * stride + row, stride, row_mask)
    grad_scale = load_grad_scale(gradients.grad_output, row, row_mask)
    _store_gradients(inputs, row, squared_distances, coefficients, grad_scale, gradients, tile)


@triton.jit
def given_pairs_backward_kernel(
    inputs: _InputMatrices,
    table_ptr: tl.tensor,
    gradients: _GradientArguments,
    prediction: Prediction,
    tile: tl.constexpr,
) -> None:
    """Write `gradients.out` from `inputs` and forward's table, unless forward's `prediction` was correct.

    Grid: one program for each `tile.block_m` rows. With a `prediction`, fewer programs take the blocks round-robin.
    """
    if prediction is None:
        _store_block_gradients(inputs, tl.program_id(0), table_ptr, gradients, tile)
    else:
        is_correct = verify_prediction(prediction, gradients.grad_output)
        block_count = tl.where(is_correct, 0, tl.cdiv(inputs.first.length, tile.block_m))
        for block_index in range(tl.program_id(0), block_count, tl.num_programs(0)):
            _store_block_gradients(inputs, block_index, table_ptr, gradients, tile)


def _make_input_matrices(
    inputs: GivenPairsInputs, inverse_norms: PerInputTensors, options: GivenPairsOptions
) -> _InputMatrices:
    first = make_embedding_matrix(inputs.first, inverse_norms.first)
    second = make_embedding_matrix(inputs.second, inverse_norms.second)
    if inputs.third is None:
        return _InputMatrices(first, second, second, distance_count=tl.constexpr(1))
    third = make_embedding_matrix(inputs.third, inverse_norms.third)
    return _InputMatrices(first, second, third, distance_count=tl.constexpr(3 if options.swap else 2))


def _make_gradient_arguments(
    out: PerInputTensors, grad_output: Tensor, row_count: int, options: GivenPairsOptions
) -> _GradientArguments:
    reduction_factor = 1 / max(row_count, 1) if options.reduction == "mean" else 1.0
    return _GradientArguments(out, make_grad_output(grad_output, None), reduction_factor)


def allocate_table(first_input: Tensor) -> Tensor:
    return allocate_float32(first_input, _TABLE_ROW_COUNT.value, first_input.shape[0])


def launch_forward(
    inputs: GivenPairsInputs,
    options: GivenPairsOptions,
    similar: Tensor | None,
    out: PerInputTensors = _NO_GRADIENTS,
    prediction: Prediction | None = None,
) -> tuple[Tensor, GivenPairsState]:
    """Return the loss and the state for backward. With a `prediction`, also write speculative gradients to `out`."""
    row_count, tile = len(inputs.first), choose_streaming_tile(inputs.first, options.distance)
    inverse_norms = PerInputTensors(*compute_inverse_norms(inputs, options.distance == "cosine"))
    matrices, table = _make_input_matrices(inputs, inverse_norms, options), allocate_table(inputs.first)
    if prediction is None:
        gradients = _GradientArguments(out, grad_output=None, reduction_factor=1.0)
    else:
        gradients = _make_gradient_arguments(out, prediction.value, row_count, options)
    arguments = matrices, similar, options.margin, table, gradients, prediction is not None, options.squared
    launch_without_fma(given_pairs_forward_kernel, row_count, tile, inputs.first, *arguments)
    loss, _ = reduce_table(table, options.reduction)
    return loss, GivenPairsState(table, inverse_norms)


def launch_backward(
    inputs: GivenPairsInputs,
    options: GivenPairsOptions,
    state: GivenPairsState,
    grad_output: Tensor,
    out: PerInputTensors,
    prediction: Prediction | None = None,
) -> None:
    """Write the gradients to `out`, unless forward's `prediction` equals `grad_output` and they are already there."""
    row_count, tile = len(inputs.first), choose_streaming_tile(inputs.first, options.distance)
    matrices = _make_input_matrices(inputs, state.inverse_norms, options)
    gradients = _make_gradient_arguments(out, grad_output, row_count, options)
    grid_row_count = row_count
    if prediction is not None:
        grid_row_count = choose_verification_program_count(cdiv(row_count, tile.block_m), inputs.first) * tile.block_m
    arguments = matrices, state.table, gradients, prediction
    launch_without_fma(given_pairs_backward_kernel, grid_row_count, tile, inputs.first, *arguments)
