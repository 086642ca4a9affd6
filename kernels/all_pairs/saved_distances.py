"""The distances that forward saves for backward, if one chunk holds all anchors.

An eager call saves the chunk's own buffers. An operator that torch.compile traces must have the same outputs for every
batch, with lengths that are one expression of its sizes. So it returns flat buffers, which the chunk views.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.embeddings.pairing import LabeledBatch
from fusedloss.kernels.runtime.thresholds import get_thresholds

# The range of the square tile's side, on all hardware. A traced length cannot depend on the device.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 16, 128
_MIN_LENGTH = 2  # torch.compile would specialize on a length of 0 or 1


class SavedDistances(NamedTuple):
    """`AnchorChunk.distances` and `AnchorChunk.near_flags`, or flat buffers for them."""

    distances: Tensor | None
    near_flags: Tensor | None


NO_SAVED_DISTANCES = SavedDistances(None, None)


def allocate_flat_distances(batch: LabeledBatch) -> SavedDistances:
    """Return uninitialized flat buffers for all pairs of `batch`, which are almost empty if it needs several chunks."""
    embeddings = batch.embeddings
    candidate_count: Any = (embeddings if batch.ref_embeddings is None else batch.ref_embeddings).shape[0]
    tiles_m, tiles_n = (
        (count + _MAX_BLOCK_SIZE - 1) // _MAX_BLOCK_SIZE for count in (embeddings.shape[0], candidate_count)
    )
    max_tiles_m = get_thresholds().all_pairs_max_chunk_pairs // _MAX_BLOCK_SIZE // torch.sym_max(candidate_count, 1)
    is_single_chunk = torch.sym_min(torch.sym_max(max_tiles_m, 1) // torch.sym_max(tiles_m, 1), 1)  # 0 or 1
    tile_count = tiles_m * tiles_n * is_single_chunk
    flag_count = tile_count * (_MAX_BLOCK_SIZE // _MIN_BLOCK_SIZE) ** 2
    return SavedDistances(
        distances=allocate_float32(embeddings, tile_count * _MAX_BLOCK_SIZE**2 + _MIN_LENGTH),
        near_flags=embeddings.new_empty(flag_count + _MIN_LENGTH, dtype=torch.int32),
    )


def view_saved_distances(
    saved: SavedDistances, distances_shape: tuple[int, int], flags_shape: tuple[int, int]
) -> tuple[Tensor, Tensor] | None:
    """Return the buffers in `saved` with these shapes, or None if there are none or they are too short."""
    distances, near_flags = saved
    distance_count, flag_count = distances_shape[0] * distances_shape[1], flags_shape[0] * flags_shape[1]
    if distances is None or near_flags is None or distances.numel() < distance_count:
        return None
    if distances.dim() == 2:
        return distances, near_flags
    return distances[:distance_count].view(distances_shape), near_flags[:flag_count].view(flags_shape)
