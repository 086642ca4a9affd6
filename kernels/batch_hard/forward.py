"""The forward pass: mine each anchor's hardest positive and negative, and compute its term from their distances.

The two distances are recomputed from coordinate differences, so a miner's rounding error affects only which rows are
mined. Apart from mining, the pass costs O(B D).
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.batch_hard.key_buffer import NEGATIVE, POSITIVE, load_final_key
from fusedloss.kernels.batch_hard.miners.direct import choose_direct_tile, mine_directly, should_mine_directly
from fusedloss.kernels.batch_hard.miners.single_pass import mine_single_pass, should_mine_single_pass
from fusedloss.kernels.batch_hard.miners.sorted import mine_sorted
from fusedloss.kernels.batch_hard.miners.symmetric import mine_symmetric, should_mine_symmetric
from fusedloss.kernels.batch_hard.table import TABLE_ROW_COUNT, AnchorTable
from fusedloss.kernels.common.math import hinge, softplus_and_sigmoid
from fusedloss.kernels.common.reduction import allocate_float32, store_fields
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    choose_distance_tile,
    compute_distance,
    compute_squared_distance,
    get_column_mask,
    get_contiguous_ptr,
    launch_without_fma,
    load_unnormalized,
)
from fusedloss.kernels.embeddings.keys import unpack_index
from fusedloss.kernels.embeddings.pairing import InverseNorms, LabeledBatch, Labels, make_anchors_and_candidates
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.language import tl, triton


class BatchHardOptions(NamedTuple):
    margin: float
    soft: bool  # use softplus instead of the hinge
    include_lone_anchors: bool  # an anchor without a positive has a term, with d_ap = 0
    reduction: str


class BackwardPreparation(NamedTuple):
    """The optional work that the forward kernel does for backward."""

    zero_gradient: bool  # zero the embeddings' gradient, if the batch is small enough that one launch less matters
    copy_mined_rows: bool  # copy the mined `ref_embeddings`, so that the caller may overwrite them before backward


class BatchHardOutputs(NamedTuple):
    """The forward kernel's contiguous outputs. The last three are None unless `BackwardPreparation` requests them."""

    mined_indices: Tensor  # (2, B), int64: the positives, then the negatives; -1 if there is none
    table: Tensor  # (TABLE_ROW_COUNT, B), float32: see `AnchorTable`
    zeroed_gradient: Tensor | None  # (B, D), float32
    mined_rows: Tensor | None  # (2 B, D), in the dtype of `ref_embeddings` and the order of `mined_indices`
    mined_inverse_norms: Tensor | None  # (2 B,), float32, if rows are normalized


class _RuntimeOptions(NamedTuple):
    """The options that are not `tl.constexpr`, so that changing them does not recompile the kernel."""

    margin: float
    include_lone_anchors: bool
    is_mean_nonzero: bool  # the denominator of the mean counts only the terms above 0


@triton.jit
def _copy_mined_rows(
    out: BatchHardOutputs,
    candidates: EmbeddingMatrix,
    mined_index: tl.tensor,
    out_row: tl.tensor,
    row_mask: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Copy `candidates[mined_index]` to `out.mined_rows[out_row]`, with zeros where `mined_index` is -1."""
    is_mined = row_mask & (mined_index >= 0)
    for start in range(0, candidates.dim, block_size):
        column = start + tl.arange(0, block_size)[None, :]
        ptr = get_contiguous_ptr(out.mined_rows, candidates, out_row, column)
        x = load_unnormalized(candidates, mined_index, column, is_mined)
        tl.store(ptr, x, row_mask & get_column_mask(candidates, column))
    if out.mined_inverse_norms is not None:
        inverse_norm_ptr = out.mined_inverse_norms + out_row
        tl.store(inverse_norm_ptr, tl.load(candidates.inverse_norm + mined_index, is_mined, 0.0), row_mask)


@triton.jit
def batch_hard_forward_kernel(
    anchors: EmbeddingMatrix,
    candidates: EmbeddingMatrix,
    labels: Labels,
    keys_ptr: tl.tensor,
    runtime_options: _RuntimeOptions,
    out: BatchHardOutputs,
    soft: tl.constexpr,
    has_transposed_keys: tl.constexpr,
    block_candidates: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Read each anchor's positive and negative from the key buffer at `keys_ptr`, compute its term, and write `out`.

    If `keys_ptr` is None, the kernel mines them itself, from `block_candidates` candidates at a time.
    `has_transposed_keys` is as in `allocate_keys`.

    Grid: one program for each `tile.block_m` anchors.
    """
    row = get_program_rows(tile)
    row_mask = row < anchors.length
    if out.zeroed_gradient is not None:
        for start in range(0, anchors.dim, tile.block_n):
            column = start + tl.arange(0, tile.block_n)[None, :]
            ptr = get_contiguous_ptr(out.zeroed_gradient, anchors, row, column)
            tl.store(ptr, 0.0, row_mask & get_column_mask(anchors, column))
    if keys_ptr is None:
        positive_key, negative_key = mine_directly(anchors, candidates, labels, row, block_candidates, tile)
    else:
        positive_key = load_final_key(keys_ptr, anchors, row, POSITIVE, has_transposed_keys, tile)
        negative_key = load_final_key(keys_ptr, anchors, row, NEGATIVE, has_transposed_keys, tile)
    positive_index, negative_index = unpack_index(positive_key), unpack_index(negative_key)

    is_valid = row_mask & (negative_index >= 0) & ((positive_index >= 0) | runtime_options.include_lone_anchors)
    has_positive = is_valid & (positive_index >= 0)
    squared_ap = compute_squared_distance(anchors, row, candidates, positive_index, has_positive, tile.block_n)
    squared_an = compute_squared_distance(anchors, row, candidates, negative_index, is_valid, tile.block_n)
    d_ap, factor_ap = compute_distance(squared_ap, anchors, row, candidates, positive_index, has_positive, tile)
    d_an, factor_an = compute_distance(squared_an, anchors, row, candidates, negative_index, is_valid, tile)
    if soft:
        term, derivative, _, _ = softplus_and_sigmoid(d_ap - d_an + runtime_options.margin)
    else:
        term, derivative = hinge(d_ap - d_an + runtime_options.margin)

    term = tl.where(is_valid, term, 0.0)
    fields = AnchorTable(
        term=term,
        is_counted=tl.where(runtime_options.is_mean_nonzero, term > 0, is_valid),
        is_valid=is_valid,
        positive_distance=d_ap,
        negative_distance=d_an,
        positive_squared_distance=squared_ap,
        negative_squared_distance=squared_an,
        positive_factor=tl.where(has_positive, derivative * factor_ap, 0.0),
        negative_factor=tl.where(is_valid, -derivative * factor_an, 0.0),
    )
    store_fields(out.table, row, anchors.length, fields)
    store_fields(out.mined_indices, row, anchors.length, (positive_index, negative_index))
    if out.mined_rows is not None:
        _copy_mined_rows(out, candidates, positive_index, row, row_mask, tile.block_n)
        _copy_mined_rows(out, candidates, negative_index, row.to(tl.int64) + anchors.length, row_mask, tile.block_n)


def allocate_outputs(batch: LabeledBatch, *, zero_gradient: bool, copy_mined_rows: bool) -> BatchHardOutputs:
    embeddings, (anchor_count, dim) = batch.embeddings, batch.embeddings.shape
    source = batch.ref_embeddings if copy_mined_rows else None
    copies_norms = source is not None and batch.normalize
    return BatchHardOutputs(
        mined_indices=batch.labels.new_empty((2, anchor_count)),
        table=allocate_float32(embeddings, TABLE_ROW_COUNT, anchor_count),
        zeroed_gradient=allocate_float32(embeddings, anchor_count, dim) if zero_gradient else None,
        mined_rows=None if source is None else source.new_empty((2 * anchor_count, dim)),
        mined_inverse_norms=allocate_float32(embeddings, 2 * anchor_count) if copies_norms else None,
    )


def launch_forward(
    batch: LabeledBatch, inverse_norms: InverseNorms, options: BatchHardOptions, preparation: BackwardPreparation
) -> BatchHardOutputs:
    """Choose a miner by the size of `batch` and run it, then launch the forward kernel."""
    anchors, candidates, labels = make_anchors_and_candidates(batch, inverse_norms)
    embeddings, distance = batch.embeddings, batch.distance
    is_direct = should_mine_directly(anchors, candidates)
    is_symmetric = not is_direct and should_mine_symmetric(anchors, candidates)
    if is_direct:
        keys = None
        tile, block_candidates = choose_direct_tile(get_hardware(embeddings), anchors.dim, distance)
    else:
        if is_symmetric:
            keys = mine_symmetric(anchors, candidates, labels, distance)
        elif should_mine_single_pass(anchors, candidates):
            keys = mine_single_pass(anchors, candidates, labels, distance)
        else:
            keys = mine_sorted(anchors, candidates, labels, distance)
        tile, block_candidates = choose_distance_tile(embeddings, distance), 0
    runtime_options = _RuntimeOptions(
        options.margin, options.include_lone_anchors, is_mean_nonzero=options.reduction == "mean_nonzero"
    )
    out = allocate_outputs(
        batch, zero_gradient=preparation.zero_gradient and is_direct, copy_mined_rows=preparation.copy_mined_rows
    )
    arguments = anchors, candidates, labels, keys, runtime_options, out, options.soft, is_symmetric, block_candidates
    num_warps = 8 if is_direct else 4
    launch_without_fma(batch_hard_forward_kernel, anchors.length, tile, embeddings, *arguments, num_warps=num_warps)
    return out
