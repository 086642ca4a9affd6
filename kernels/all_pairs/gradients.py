"""Accumulates the gradients of the anchors and the candidates from a chunk's coefficient matrix G (chunk.py).

    sum_j G[i, j] * (a_i - c_j) = (sum_j G[i, j]) * a_i - (G @ C)[i]

a_i is an anchor, and c_j is row j of the candidates, C. The matmul runs on tensor cores, with G split into high and low
float16 parts like the embeddings (embeddings/gram.py). The subtraction would cancel for near pairs (distances.py), so
near_pairs.py adds those. Each element of a sum has one writer in a launch, so results are bitwise reproducible.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.all_pairs.chunk import AnchorChunk, EmbeddingSet, GradAccumulator, PairCoefficients, is_near_pair
from fusedloss.kernels.all_pairs.near_pairs import add_near_gradient
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    Operand,
    PointerOperand,
    choose_split_k,
    count_tiles,
    count_tiles_on_device,
    get_tile_origin,
    launch_matmul,
    make_operands,
    make_pointer_operand,
    matmul,
    segmented_matmul,
    store_tile,
)
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.embeddings.gram import SplitRows, compute_float16_scale_pair, store_hi_lo
from fusedloss.kernels.runtime.hardware import Hardware, cdiv, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import launch


@triton.jit
def _load_far_coefficients(
    chunk: AnchorChunk, coefficients: PairCoefficients, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Load `G[row, column]`, with 0 for near pairs."""
    offset = row.to(tl.int64) * chunk.stride + column
    is_near = is_near_pair(tl.load(chunk.distances + offset))
    return tl.where(is_near, 0.0, tl.load(coefficients.matrix + offset, row < chunk.row_count, 0.0))


@triton.jit
def _load_amax(amax_ptr: tl.tensor, is_symmetric: tl.constexpr) -> tl.tensor:
    """Return an upper bound on the magnitude of the scaled G, or of the scaled `G + G.T` if `is_symmetric`."""
    return tl.load(amax_ptr) + tl.load(amax_ptr + 1) if is_symmetric else tl.load(amax_ptr)


@triton.jit
def all_pairs_pack_kernel(
    chunk: AnchorChunk,
    coefficients: PairCoefficients,
    anchors: SplitRows,
    candidates: SplitRows,
    packed: tl.tuple,
    column_sums: tl.tensor,
    is_symmetric: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Store the far pairs' G in `packed` as high and low float16 parts, and add its column sums to `column_sums`.

    `packed` is `GradientScratch.packed`. Each copy is multiplied by the row scales of the other operand of its matmul,
    because that operand's float16 parts exclude them. If `is_symmetric`, the copy holds `G + G.T`.

    Grid: one program for each `block_n` candidates.
    """
    column = tl.program_id(0) * block_n + tl.arange(0, block_n)[None, :]
    partial_sums = tl.full([block_m, block_n], 0, tl.float64)
    for row_start in range(0, chunk.row_count, block_m):
        row = row_start + tl.arange(0, block_m)[:, None]
        values = _load_far_coefficients(chunk, coefficients, row, column)
        partial_sums += values
        if is_symmetric:
            values += _load_far_coefficients(chunk, coefficients, column, row)
        for copy in tl.static_range(2):
            if packed[copy] is not None:
                scale = tl.load(candidates.scale + column if copy == 0 else anchors.scale + chunk.start + row)
                float16_scale, _ = compute_float16_scale_pair(_load_amax(coefficients.amax + copy, is_symmetric))
                lo_ptr = packed[copy] + row.to(tl.int64) * (2 * chunk.stride) + column
                store_hi_lo(lo_ptr, chunk.stride, values * scale * float16_scale, None, True)
    if column_sums is not None:
        tl.atomic_add(column_sums + column, tl.sum(partial_sums, 0, keep_dims=True), sem="relaxed")


@triton.jit(do_not_specialize=["k_steps"], do_not_specialize_on_alignment=["split_k"])
def all_pairs_matmul_kernel(
    g: "Operand",
    embeddings: "Operand",
    out: PointerOperand,
    row_count: int,
    k_steps: int,
    split_k: int,
    g_stride: int,
    amax_ptr: tl.tensor,
    center_id: tl.tensor,
    is_symmetric: tl.constexpr,
    form: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Add `g @ embeddings` to `out`, or `g.T @ embeddings` if `form` is "a.T b". Both hold high and low float16 parts.

    `center_id` is None for float32 inputs. Otherwise it is `SplitRows.center_id`, and `embeddings` has low parts only
    if it is nonzero. The `k_steps` blocks of the reduction dimension are divided into `split_k` ranges, each of which
    writes a separate `row_count` rows of `out`. `amax_ptr` points to the element of `PairCoefficients.amax` that
    determined the scale of `g`, which is undone here.

    Grid: any number of persistent programs, which loop over the (range, output tile) pairs.
    """
    tile_count, steps_per_split = count_tiles_on_device(row_count, out.columns, tile), tl.cdiv(k_steps, split_k)
    _, inverse_scale = compute_float16_scale_pair(_load_amax(amax_ptr, is_symmetric))
    for work_index in range(tl.program_id(0), tile_count * split_k, tl.num_programs(0)):
        row_start, column_start = get_tile_origin(work_index % tile_count, row_count, out.columns, tile)
        first_step = work_index // tile_count * steps_per_split
        step_count, k_start = tl.minimum(steps_per_split, k_steps - first_step), first_step * tile.block_k
        hi_lo_offsets = g_stride, out.columns, 0 if center_id is None else tl.where(tl.load(center_id) != 0, 1, 2)
        total = segmented_matmul(g, embeddings, row_start, column_start, k_start, step_count, form, tile, hi_lo_offsets)
        if center_id is not None:
            # The passes above skip the low part of `g`. Running only the last pass, with `g` read from column 0, adds
            # that part times the high part of `embeddings`.
            total += matmul(
                g, embeddings, row_start, column_start, k_start, step_count, form, tile, (0, out.columns, 2)
            )
        store_tile(out, work_index // tile_count * row_count + row_start, column_start, total * inverse_scale, True)


class GradientScratch(NamedTuple):
    """The buffers of backward, which all chunks reuse."""

    coefficients: Tensor  # `PairCoefficients.matrix`
    # G as high and low float16 parts, for the anchors' matmul and for the candidates'. None skips that matmul.
    packed: tuple[Tensor | None, Tensor | None]
    partial_sums: Tensor | None  # (split_k, rows, width), if the anchors' matmul uses split-K
    is_symmetric: bool  # the anchors are the candidates and fit in one chunk, so one matmul with G + G.T suffices


def allocate_gradient_scratch(
    distances: Tensor,
    width: int,
    tile: MatmulTile,
    *,
    needs_anchor_grad: bool,
    needs_candidate_grad: bool,
    is_symmetric: bool,
) -> GradientScratch:
    """Allocate the scratch for chunks with the shape of `distances`, and embeddings padded to `width`."""
    row_count, stride = distances.shape
    anchor_g, candidate_g = (
        distances.new_empty((row_count, 2 * stride), dtype=torch.float16) if is_needed else None
        for is_needed in (needs_anchor_grad, needs_candidate_grad and not is_symmetric)
    )
    can_split = needs_anchor_grad and stride > 32 * tile.block_k and not is_symmetric
    split_k = choose_split_k(row_count, width, stride, tile) if can_split else 1
    partial_sums = allocate_float32(distances, split_k, row_count, width) if split_k > 1 else None
    return GradientScratch(torch.empty_like(distances), (anchor_g, candidate_g), partial_sums, is_symmetric)


def _choose_pack_tile(hardware: Hardware, tile: MatmulTile, column_count: int) -> tuple[int, int, int]:
    """Return `block_m`, `block_n` and `num_warps` for `all_pairs_pack_kernel`. The blocks divide those of `tile`."""
    if hardware.backend == "interpreter":
        return tile.block_m, tile.block_n, 1
    block_n = 32 if column_count >= 32 * hardware.num_sms else 16  # at least one program for each SM, if possible
    return tile.block_m, min(block_n, tile.block_n), 8


def accumulate_gradients(
    anchors: EmbeddingSet,
    candidates: EmbeddingSet,
    chunk: AnchorChunk,
    coefficients: PairCoefficients,
    scratch: GradientScratch,
    accumulators: tuple[GradAccumulator, GradAccumulator],
    metric: str,
    tile: MatmulTile,
) -> None:
    """Add the contribution of `chunk` to the (anchor, candidate) `accumulators` that `scratch` was allocated for."""
    anchor_accumulator, candidate_accumulator = accumulators
    (anchor_g, candidate_g), is_symmetric = scratch.packed, scratch.is_symmetric
    matrix, amax = coefficients.matrix, coefficients.amax

    column_sums = candidate_accumulator.coefficient_sums if is_symmetric or candidate_g is not None else None
    block_m, block_n, num_warps = _choose_pack_tile(get_hardware(matrix), tile, chunk.stride)
    arguments = chunk, coefficients, anchors.split, candidates.split, scratch.packed, column_sums, is_symmetric
    launch(all_pairs_pack_kernel, (chunk.stride // block_n,), matrix, *arguments, block_m, block_n, num_warps=num_warps)

    center_id = None if anchors.split.is_float32.value else anchors.split.center_id

    def add_matmul(g: Tensor, hi_lo: Tensor, out: Tensor, g_amax: Tensor, form: str, k: int, split_k: int = 1) -> None:
        row_count = len(out) // split_k
        operands = *make_operands(g, hi_lo, form, tile), make_pointer_operand(out)
        arguments = *operands, row_count, k // tile.block_k, split_k, chunk.stride, g_amax, center_id, is_symmetric
        tile_count = split_k * count_tiles(row_count, out.shape[1], tile)
        launch_matmul(all_pairs_matmul_kernel, tile_count, tile, g, *arguments, form)

    padded_row_count = cdiv(chunk.row_count, tile.block_m) * tile.block_m
    chunk_rows = slice(chunk.start, chunk.start + padded_row_count)
    if anchor_g is not None:
        out = anchor_accumulator.weighted_sums[chunk_rows]
        if scratch.partial_sums is None:
            add_matmul(anchor_g, candidates.split.hi_lo, out, amax, "a b", chunk.stride)
        else:
            split_k = len(scratch.partial_sums)
            partial_sums = scratch.partial_sums.zero_().flatten(0, 1)[: split_k * padded_row_count]
            add_matmul(anchor_g, candidates.split.hi_lo, partial_sums, amax, "a b", chunk.stride, split_k)
            out.add_(partial_sums.view(split_k, padded_row_count, -1).sum(0))
        add_near_gradient(
            anchors, candidates, chunk, matrix, anchor_accumulator, "both" if is_symmetric else "anchors", metric, tile
        )
    if candidate_g is not None:
        out = candidate_accumulator.weighted_sums
        add_matmul(candidate_g, anchors.split.hi_lo[chunk_rows], out, amax[1:], "a.T b", padded_row_count)
        add_near_gradient(candidates, anchors, chunk, matrix, candidate_accumulator, "candidates", metric, tile)
