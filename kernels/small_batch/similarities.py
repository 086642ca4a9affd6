"""The matmul of forward: the dot product or cosine of every query with every key, stored in float32."""

from torch import Tensor

from fusedloss.kernels.common.matmul import get_triton_dtype
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    get_column_mask,
    get_contiguous_ptr,
    load_unnormalized,
    make_embedding_matrix,
    reduce_inverse_norms,
)
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import launch
from fusedloss.kernels.small_batch.tiles import choose_product_tile, round_to_tf32
from fusedloss.kernels.small_batch.types import SmallBatchInputs, SmallBatchOptions, SmallBatchState


@triton.jit
def _load_rounded(
    matrix: EmbeddingMatrix,
    row: tl.tensor,
    column: tl.tensor,
    rounded_copy: tl.tensor,
    should_store: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the elements of `matrix` at (`row`, `column`), in float32.

    If `rounded_copy` is given, they are rounded to `dtype`, and stored there if `should_store`.
    """
    elements = load_unnormalized(matrix, row, column, row < matrix.length)
    if rounded_copy is not None:
        # Rows that will be normalized are rounded to float16's precision, but may lie outside its range.
        keeps_range: tl.constexpr = dtype == tl.float16 and matrix.inverse_norm is not None
        elements = round_to_tf32(elements) if keeps_range else elements.to(dtype).to(tl.float32)
        tl.store(
            get_contiguous_ptr(rounded_copy, matrix, row, column),
            elements,
            should_store & (row < matrix.length) & get_column_mask(matrix, column),
        )
    return elements


@triton.jit
def _compute_and_store_inverse_norms(
    matrix: EmbeddingMatrix, row: tl.tensor, squares: tl.tensor, amax: tl.tensor, should_store: tl.tensor
) -> tl.tensor:
    """Reduce `squares` and `amax` to each row's inverse norm. Return it, and store it in `matrix` if `should_store`."""
    inverse_norm = reduce_inverse_norms(squares, amax)
    tl.store(matrix.inverse_norm + row, inverse_norm, should_store & (row < matrix.length))
    return inverse_norm


@triton.jit
def small_batch_similarities_kernel(
    queries: EmbeddingMatrix,
    keys: EmbeddingMatrix,
    rounded_queries: tl.tensor,
    rounded_keys: tl.tensor,
    out: tl.tensor,
    dtype: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store the (N, M) similarities in `out`, and the inverse norms and the rounded copies that are not None.

    Grid: one program for each tile of `out`, with queries along axis 0 and keys along axis 1.
    """
    query, key = get_program_rows(tile), tl.program_id(1) * tile.block_n + tl.arange(0, tile.block_n)[:, None]
    stores_queries, stores_keys = tl.program_id(1) == 0, tl.program_id(0) == 0
    dots = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    query_squares = tl.full([tile.block_m, tile.block_k], 0, tl.float32)
    key_squares = tl.full([tile.block_n, tile.block_k], 0, tl.float32)
    query_amax, key_amax = query_squares, key_squares
    for start in range(0, queries.dim, tile.block_k):
        column = start + tl.arange(0, tile.block_k)[None, :]
        q = _load_rounded(queries, query, column, rounded_queries, stores_queries, dtype)
        k = _load_rounded(keys, key, column, rounded_keys, stores_keys, dtype)
        dots = tl.dot(q, tl.trans(k), dots, input_precision=tile.precision)
        query_squares, query_amax = tl.fma(q, q, query_squares), tl.maximum(query_amax, tl.abs(q))
        key_squares, key_amax = tl.fma(k, k, key_squares), tl.maximum(key_amax, tl.abs(k))
    if queries.inverse_norm is not None:
        dots *= _compute_and_store_inverse_norms(queries, query, query_squares, query_amax, stores_queries)
        dots *= tl.trans(_compute_and_store_inverse_norms(keys, key, key_squares, key_amax, stores_keys))
    key_column = tl.trans(key)
    tl.store(out + query * keys.length + key_column, dots, (query < queries.length) & (key_column < keys.length))


def compute_similarities(batch: SmallBatchInputs, options: SmallBatchOptions, state: SmallBatchState) -> Tensor:
    """Return the (N, M) float32 similarities of `batch`, and fill `state.queries` and `state.keys`."""
    queries, keys = batch.queries, batch.keys
    out = allocate_float32(queries, len(queries), len(keys))
    tile = choose_product_tile(queries, options.dtype, block_m=32, block_n=32, block_k=32)
    matrices = (
        make_embedding_matrix(queries, state.queries.inverse_norm),
        make_embedding_matrix(keys, state.keys.inverse_norm),
    )
    arguments = *matrices, state.queries.rounded, state.keys.rounded, out, get_triton_dtype(options.dtype), tile
    grid = cdiv(len(queries), tile.block_m), cdiv(len(keys), tile.block_n)
    launch(small_batch_similarities_kernel, grid, queries, *arguments, num_warps=4, num_stages=3)
    return out
