"""Backward in one launch. A program computes full rows of a gradient, so it also applies the norms' derivative."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.matmul import is_aligned
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, load_grad_scale, make_grad_output
from fusedloss.kernels.common.rows import get_block_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    get_column_mask,
    get_contiguous_ptr,
    load_embeddings,
    load_unnormalized,
    make_embedding_matrix,
)
from fusedloss.kernels.embeddings.normalization import store_projected_gradient
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch
from fusedloss.kernels.small_batch.tiles import choose_product_tile, get_full_sm_launch_options, round_to_tf32
from fusedloss.kernels.small_batch.types import RowState, SmallBatchInputs, SmallBatchOptions, SmallBatchState


class SmallBatchGradients(NamedTuple):
    """The gradients of `SmallBatchInputs`: contiguous, in the inputs' dtypes, and None where not needed."""

    queries: Tensor | None
    keys: Tensor | None
    scale: Tensor | None
    bias: Tensor | None


class GradSimilarities(NamedTuple):
    """The derivatives that forward saved in `SmallBatchState`."""

    row_terms: Pointer  # `grad_similarities`
    column_terms: Pointer | None  # `column_grad_similarities`
    term_table: Pointer
    query_count: int
    key_count: int
    has_ignored_terms: tl.constexpr


@triton.jit
def _get_valid_mask(saved: GradSimilarities, index: tl.tensor, count: tl.tensor, is_query: tl.constexpr) -> tl.tensor:
    """Return whether each `index` is below `count`, and is not a query whose term has a weight of 0."""
    mask = index < count
    if is_query and saved.has_ignored_terms:
        mask &= tl.load(saved.term_table + saved.query_count + index, mask, 0.0) != 0
    return mask


@triton.jit
def _load_grad_similarities(
    saved: GradSimilarities, grad_output: GradOutput, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Return the gradient with respect to the similarities at (`query`, `key`), with `grad_output` applied."""
    offset, query_mask = query * saved.key_count + key, _get_valid_mask(saved, query, saved.query_count, True)
    gradient = tl.load(saved.row_terms + offset, query_mask & (key < saved.key_count), 0.0)
    gradient *= load_grad_scale(grad_output, query, query_mask)
    if saved.column_terms is not None:
        has_column_term = key < saved.query_count
        column_gradient = tl.load(saved.column_terms + offset, query_mask & has_column_term, 0.0)
        gradient += column_gradient * load_grad_scale(grad_output, key, has_column_term)
    return gradient


@triton.jit
def _accumulate_product(
    grad_similarities: tl.tensor, rows: tl.tensor, accumulator: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """Return `accumulator + grad_similarities @ rows`, without rounding `grad_similarities` to TF32.

    A softmax's gradient sums to zero, so an offset that all `rows` share cancels, but rounding errors would be
    multiplied by it. TF32 holds 16-bit `rows` exactly, so a high and a low part of `grad_similarities` are sufficient.
    """
    if tile.precision == "tf32":
        high = round_to_tf32(grad_similarities)
        accumulator = tl.dot(grad_similarities - high, rows, accumulator, tile.precision)
        grad_similarities = high
    return tl.dot(grad_similarities, rows, accumulator, tile.precision)


@triton.jit
def _store_row_gradients(
    matrix: EmbeddingMatrix,
    row: tl.tensor,
    other_matrix: EmbeddingMatrix,
    is_query_side: tl.constexpr,
    saved: GradSimilarities,
    grad_output: GradOutput,
    scratch: EmbeddingMatrix,
    out: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store the gradient with respect to rows `row` of `matrix` in `out`.

    `matrix` holds the queries and `other_matrix` the keys if `is_query_side`, and the reverse if not. `scratch` holds
    the gradient until its component along each row is known.
    """
    row_mask, is_valid = row < matrix.length, _get_valid_mask(saved, row, matrix.length, is_query_side)
    for column_start in range(0, matrix.dim, tile.block_n):
        column = column_start + tl.arange(0, tile.block_n)[None, :]
        accumulator = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
        for start in range(0, other_matrix.length, tile.block_k):
            other_row = start + tl.arange(0, tile.block_k)
            along_columns, along_rows = other_row[None, :], other_row[:, None]
            query = row if is_query_side else along_columns
            key = along_columns if is_query_side else row
            grad_similarities = _load_grad_similarities(saved, grad_output, query, key)
            if other_matrix.inverse_norm is not None:
                grad_similarities *= tl.load(
                    other_matrix.inverse_norm + along_columns,
                    _get_valid_mask(saved, along_columns, other_matrix.length, not is_query_side),
                    0.0,
                )
            operand_mask = _get_valid_mask(saved, along_rows, other_matrix.length, not is_query_side)
            operand = load_unnormalized(other_matrix, along_rows, column, operand_mask)
            accumulator = _accumulate_product(grad_similarities, operand, accumulator, tile)
        scratch_ptr = get_contiguous_ptr(scratch.data, matrix, row, column)
        tl.store(scratch_ptr, accumulator, row_mask & get_column_mask(matrix, column))
        if is_query_side and saved.has_ignored_terms:
            ignored_mask = row_mask & ~is_valid & get_column_mask(matrix, column)
            tl.store(get_contiguous_ptr(out, matrix, row, column), 0.0, ignored_mask)
    tl.debug_barrier()  # each thread next reads elements of `scratch` that other threads stored
    store_projected_gradient(matrix, row, is_valid, load_embeddings, scratch, out, tile)


@triton.jit
def _store_scalar_gradient(
    saved: GradSimilarities, table_row: tl.constexpr, grad_output: GradOutput, out: tl.tensor, tile: tl.constexpr
) -> None:
    """Store in `out` the gradient of the scalar whose per-term derivatives are `saved.term_table[table_row]`."""
    total = tl.full([tile.block_n], 0, tl.float32)
    for start in range(0, saved.query_count, tile.block_n):
        term = start + tl.arange(0, tile.block_n)
        term_mask = term < saved.query_count
        derivative = tl.load(saved.term_table + table_row * saved.query_count + term, term_mask, 0.0)
        total += derivative * load_grad_scale(grad_output, term, term_mask)
    tl.store(out, tl.sum(total))


@triton.jit
def small_batch_gradients_kernel(
    queries: EmbeddingMatrix,
    keys: EmbeddingMatrix,
    saved: GradSimilarities,
    grad_output: GradOutput,
    query_scratch: "EmbeddingMatrix | None",
    key_scratch: "EmbeddingMatrix | None",
    out: SmallBatchGradients,
    tile: tl.constexpr,
) -> None:
    """Store each gradient in `out` that is not None.

    Grid: one program for each `tile.block_m` queries, then for each `tile.block_m` keys, then one for the scalars.
    Rows that need no gradient get no programs.
    """
    block_index = tl.program_id(0)
    if block_index == tl.num_programs(0) - 1:
        if out.scale is not None:
            _store_scalar_gradient(saved, 2, grad_output, out.scale, tile)
        if out.bias is not None:
            _store_scalar_gradient(saved, 3, grad_output, out.bias, tile)
    else:
        query_block_count = 0 if out.queries is None else tl.cdiv(queries.length, tile.block_m)
        if block_index < query_block_count:
            if out.queries is not None:
                query = get_block_rows(block_index, tile)
                _store_row_gradients(queries, query, keys, True, saved, grad_output, query_scratch, out.queries, tile)
        elif out.keys is not None:
            key = get_block_rows(block_index - query_block_count, tile)
            _store_row_gradients(keys, key, queries, False, saved, grad_output, key_scratch, out.keys, tile)


def _allocate_scratch(gradient: Tensor | None, row_state: RowState) -> EmbeddingMatrix | None:
    """Return a float32 matrix shaped like `gradient`, whose loads are multiplied by `row_state.inverse_norm`."""
    if gradient is None:
        return None
    return make_embedding_matrix(allocate_float32(gradient, *gradient.shape), row_state.inverse_norm)


def compute_small_batch_gradients(
    batch: SmallBatchInputs,
    options: SmallBatchOptions,
    state: SmallBatchState,
    grad_output: Tensor,
    denominator: Tensor | None,
    out: SmallBatchGradients,
) -> None:
    """Store the gradients for `grad_output` in `out`. `state` is not modified, so backward may run again."""
    queries, keys = batch.queries, batch.keys
    block_k = 32 if is_aligned(queries) and is_aligned(keys) else 16  # unaligned loads need a pointer per element
    tile = choose_product_tile(queries, options.dtype, block_m=16, block_n=128, block_k=block_k)
    block_count = sum(cdiv(len(gradient), tile.block_m) for gradient in (out.queries, out.keys) if gradient is not None)
    arguments = (
        state.queries.make_matrix(queries),
        state.keys.make_matrix(keys),
        GradSimilarities(
            state.grad_similarities,
            state.column_grad_similarities,
            state.term_table,
            len(queries),
            len(keys),
            tl.constexpr(options.has_ignored_terms),
        ),
        make_grad_output(grad_output, denominator),
        _allocate_scratch(out.queries, state.queries),
        _allocate_scratch(out.keys, state.keys),
    )
    launch_options = get_full_sm_launch_options(queries)
    launch(small_batch_gradients_kernel, (block_count + 1,), queries, *arguments, out, tile, **launch_options)
