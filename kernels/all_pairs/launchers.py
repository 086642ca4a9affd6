"""The tensor-core path of the all-pairs losses. It processes chunks of anchors, so memory does not grow as B x B.

Forward computes the distances with one matmul, then each anchor's sums. Backward recomputes the distances unless they
fit in one chunk and were saved, then computes the coefficients (chunk.py), and runs one matmul each for the anchors'
and the candidates' gradient. One matmul gives both if the anchors are the candidates and fit in one chunk.

Each matmul is three float16 matmuls of high and low parts: see embeddings/gram.py. 16-bit rows that need no centering
have no low part, so their distances take one float16 matmul and each gradient takes two.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossArguments, AnchorLossSpec, AnchorTile
from fusedloss.kernels.all_pairs.chunk import (
    AnchorChunk,
    EmbeddingSet,
    PairCoefficients,
    allocate_accumulator,
)
from fusedloss.kernels.all_pairs.distances import compute_distances
from fusedloss.kernels.all_pairs.finalize import finalize_gradient
from fusedloss.kernels.all_pairs.gradients import accumulate_gradients, allocate_gradient_scratch
from fusedloss.kernels.all_pairs.rows import SortedBatch, all_pairs_coefficients_kernel, all_pairs_sums_kernel
from fusedloss.kernels.all_pairs.saved_distances import NO_SAVED_DISTANCES, SavedDistances, view_saved_distances
from fusedloss.kernels.all_pairs.sorted_positives import SearchWorkspace, make_search_workspace
from fusedloss.kernels.common.matmul import MatmulTile, choose_matmul_tile
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32
from fusedloss.kernels.embeddings.gram import split_anchors_and_candidates
from fusedloss.kernels.embeddings.pairing import InverseNorms, LabeledBatch, make_anchors_and_candidates
from fusedloss.kernels.embeddings.sorting import LabelSort, get_class_ranges
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.launch import launch
from fusedloss.kernels.runtime.thresholds import get_thresholds


class AllPairsNeedsGrad(NamedTuple):
    embeddings: bool
    ref_embeddings: bool


class AllPairsGradients(NamedTuple):
    embeddings: Tensor | None
    ref_embeddings: Tensor | None


@functools.cache
def _make_square_tile(tile: MatmulTile, disable_descriptors: bool) -> MatmulTile:
    """Return `tile` with both blocks set to the smaller one, because `segmented_matmul` holds two accumulators.

    near_pairs.py also requires a square tile. `disable_descriptors` is for a batch with so few pairs that tensor
    descriptors would cost the host more time than they save the device.
    """
    block_size = min(tile.block_m, tile.block_n)
    return dataclasses.replace(
        tile,
        block_m=block_size,
        block_n=block_size,
        num_stages=4 if tile.use_descriptors else tile.num_stages,
        use_descriptors=tile.use_descriptors and not disable_descriptors,
    )


def allocate_sums_table(spec: AnchorLossSpec, embeddings: Tensor) -> Tensor:
    """Return an uninitialized (spec.sum_count, anchors) table. It is float64 so that triplet counts are exact."""
    return embeddings.new_empty((spec.sum_count, embeddings.shape[0]), dtype=torch.float64)


class AllPairsLauncher:
    """Runs one forward or backward pass over a batch with at least one anchor and one candidate.

    The constructor launches the kernels that split the rows into float16 parts, in the order of `sorting`.
    """

    def __init__(
        self,
        spec: AnchorLossSpec,
        arguments: AnchorLossArguments,
        batch: LabeledBatch,
        norms: InverseNorms,
        sorting: LabelSort,
    ) -> None:
        self.spec, (self.parameters, self.options) = spec, arguments
        self.batch, self.hardware = batch, get_hardware(batch.embeddings)
        anchors, candidates, labels = make_anchors_and_candidates(batch, norms)
        self.anchor_count, self.candidate_count = anchors.length, candidates.length
        thresholds = get_thresholds()

        has_few_pairs = self.anchor_count * self.candidate_count <= thresholds.all_pairs_max_pairs_without_descriptors
        self.tile = _make_square_tile(choose_matmul_tile(batch.embeddings, torch.float16), has_few_pairs)
        orders = sorting.anchors, sorting.candidates
        anchor_split, candidate_split = split_anchors_and_candidates(
            anchors, candidates, orders, batch.distance, self.tile
        )
        self.anchors, self.candidates = EmbeddingSet(anchors, anchor_split), EmbeddingSet(candidates, candidate_split)
        self.classes = get_class_ranges(sorting, labels)

        max_rows, block_m = thresholds.all_pairs_max_chunk_pairs // self.candidate_count, self.tile.block_m
        self.rows_per_chunk = min(self.anchor_count, max(block_m, max_rows // block_m * block_m))
        self.is_single_chunk = self.rows_per_chunk == self.anchor_count
        self.max_looped_class_size = None  # None disables the binary-search variant
        if spec.search_function is not None and self.candidate_count > thresholds.all_pairs_max_looped_candidates:
            self.max_looped_class_size = thresholds.all_pairs_max_looped_class_size

    def forward(self, table: Tensor, flat_buffers: SavedDistances) -> SavedDistances:
        """Fill `table` with each anchor's sums, and return the distances if backward can reuse them.

        If a single chunk fits in `flat_buffers`, from `allocate_flat_distances`, its distances are stored there.
        """
        distances, near_flags = self._view_saved_distances(flat_buffers) or self._allocate_distances()
        workspace = self._make_workspace(torch.empty_like(distances)) if self.max_looped_class_size else None
        for chunk in self._make_chunks(distances, near_flags):
            compute_distances(self.anchors, self.candidates, chunk, self.batch.distance, self.tile)
            self._launch_anchor_loss(chunk, workspace, table, self.spec.sum_count, is_backward=False)
        return SavedDistances(distances, near_flags) if self.is_single_chunk else NO_SAVED_DISTANCES

    def backward(
        self,
        saved: SavedDistances,
        positive_grad_output: GradOutput,
        negative_grad_output: GradOutput,
        needs_grad: AllPairsNeedsGrad,
    ) -> AllPairsGradients:
        """Return the gradients that `needs_grad` selects.

        `positive_grad_output` and `negative_grad_output` differ only for the "balanced" reduction, in the denominator.
        """
        anchors, candidates, metric, tile = self.anchors, self.candidates, self.batch.distance, self.tile
        anchors_are_candidates = self.batch.ref_embeddings is None  # then both gradients add to one accumulator
        anchor_accumulator = candidate_accumulator = allocate_accumulator(anchors.split)
        if needs_grad.ref_embeddings:
            candidate_accumulator = allocate_accumulator(candidates.split)
        accumulators = anchor_accumulator, candidate_accumulator

        saved_buffers = self._view_saved_distances(saved)
        distances, near_flags = saved_buffers or self._allocate_distances()
        scratch = allocate_gradient_scratch(
            distances,
            anchors.split.padded_dim,
            tile,
            needs_anchor_grad=needs_grad.embeddings,
            needs_candidate_grad=anchors_are_candidates or needs_grad.ref_embeddings,
            is_symmetric=anchors_are_candidates and self.is_single_chunk,
        )
        coefficients = PairCoefficients(
            scratch.coefficients, anchor_accumulator.coefficient_sums, anchor_accumulator.amax
        )
        # `scratch.packed` is written only after the loss function has run, so the workspace can alias it.
        packed = next(buffer for buffer in scratch.packed if buffer is not None)
        workspace = self._make_workspace(packed) if self.max_looped_class_size else None

        for chunk in self._make_chunks(distances, near_flags):
            if saved_buffers is None:
                compute_distances(anchors, candidates, chunk, metric, tile)
            if chunk.start > 0:
                coefficients.amax.zero_()
            arguments = positive_grad_output, negative_grad_output, coefficients, metric
            self._launch_anchor_loss(chunk, workspace, *arguments, is_backward=True)
            accumulate_gradients(anchors, candidates, chunk, coefficients, scratch, accumulators, metric, tile)
        return AllPairsGradients(
            finalize_gradient(anchors, anchor_accumulator, tile) if needs_grad.embeddings else None,
            finalize_gradient(candidates, candidate_accumulator, tile) if needs_grad.ref_embeddings else None,
        )

    def _get_chunk_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the shapes of `AnchorChunk.distances` and `AnchorChunk.near_flags`."""
        block_m, block_n = self.tile.block_m, self.tile.block_n
        tiles_m, tiles_n = cdiv(self.rows_per_chunk, block_m), cdiv(self.candidate_count, block_n)
        return (tiles_m * block_m, tiles_n * block_n), (tiles_m, tiles_n)

    def _allocate_distances(self) -> tuple[Tensor, Tensor]:
        embeddings, (distances_shape, flags_shape) = self.batch.embeddings, self._get_chunk_shapes()
        return allocate_float32(embeddings, *distances_shape), embeddings.new_empty(flags_shape, dtype=torch.int32)

    def _view_saved_distances(self, saved: SavedDistances) -> tuple[Tensor, Tensor] | None:
        return view_saved_distances(saved, *self._get_chunk_shapes()) if self.is_single_chunk else None

    def _make_chunks(self, distances: Tensor, near_flags: Tensor) -> list[AnchorChunk]:
        """Return the chunks that cover all anchors. They share the buffers `distances` and `near_flags`."""
        anchor_count, chunk_size, stride = self.anchor_count, self.rows_per_chunk, distances.shape[1]
        self_offset = self.batch.self_offset
        return [
            AnchorChunk(distances, near_flags, start, min(chunk_size, anchor_count - start), stride, self_offset)
            for start in range(0, anchor_count, chunk_size)
        ]

    def _make_workspace(self, buffer: Tensor) -> SearchWorkspace:
        stride = cdiv(self.candidate_count, self.tile.block_n) * self.tile.block_n
        return make_search_workspace(buffer, stride, min(self.rows_per_chunk, 8 * self.hardware.num_sms))

    def _launch_anchor_loss(
        self, chunk: AnchorChunk, workspace: SearchWorkspace | None, *kernel_arguments: object, is_backward: bool
    ) -> None:
        """Launch a kernel of rows.py on `chunk`, and again with the binary-search variant if there is a `workspace`.

        `kernel_arguments` are the arguments in which the forward and the backward kernel differ.
        """
        kernel = all_pairs_coefficients_kernel if is_backward else all_pairs_sums_kernel
        batch = SortedBatch(self.anchors.split, self.candidates.split, self.classes, chunk)
        options = self.spec.constexpr_options_type(*self.options)

        tile, num_warps = self._choose_anchor_tile(chunk, self.rows_per_chunk, 1024, is_backward)
        arguments = batch, None, self.parameters, *kernel_arguments, self.spec.function, options, tile
        launch(kernel, (chunk.row_count,), chunk.distances, *arguments, num_warps=num_warps)
        if workspace is not None:
            program_count = len(workspace.slots)
            tile, num_warps = self._choose_anchor_tile(chunk, program_count, 256, is_backward)
            constants = self.spec.search_function, options, tile
            search_arguments = batch, workspace, self.parameters, *kernel_arguments, *constants
            # Without an explicit register limit, ptxas spills a few registers to increase occupancy.
            register_limit = {"maxnreg": 128} if self.hardware.backend == "cuda" else {}
            launch(kernel, (program_count,), chunk.distances, *search_arguments, num_warps=num_warps, **register_limit)

    def _choose_anchor_tile(
        self, chunk: AnchorChunk, program_count: int, base_width: int, is_backward: bool
    ) -> tuple[AnchorTile, int]:
        """Return the tile and `num_warps`. Both grow for long rows, and grow more if `program_count` is small."""
        hardware, thresholds = self.hardware, get_thresholds()
        if program_count <= 2 * hardware.num_sms and chunk.stride >= thresholds.all_pairs_quadruple_tile_min_columns:
            multiplier = 4
        else:
            multiplier = 2 if chunk.stride >= thresholds.all_pairs_double_tile_min_columns else 1
        width, block_positives, block_negatives = base_width * multiplier, 8, 128 * multiplier
        if hardware.backend == "interpreter":
            width, block_positives, block_negatives = choose_block_size(chunk.stride, 4096), 64, 1024
        width = min(width, hardware.max_block_size)
        blocks = width, min(block_positives, width), min(block_negatives, width)
        return AnchorTile(*blocks, is_backward, self.max_looped_class_size), 4 * multiplier
