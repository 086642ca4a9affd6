"""Context managers that make small inputs take the code paths of large ones. Each is also a decorator."""

import contextlib

import pytest
import torch

from fusedloss.kernels.runtime.hardware import get_hardware, override_hardware
from fusedloss.kernels.runtime.thresholds import Thresholds, override_thresholds

# InfoNCE, SigLIP and the margin softmax have one path for small batches, and one on the linear head's kernels.
parametrize_small_and_head_paths = pytest.mark.usefixtures("path")
parametrize_head_path = pytest.mark.parametrize("path", ["head"], indirect=True)


def force_head_path():
    """Disable the small-batch kernels of InfoNCE, SigLIP and the margin softmax."""
    return override_thresholds(small_batch_max_elements=0)


def force_batch_hard_miner(name):
    """Select the miner `name`: "direct", "single pass", "sorted" or "sorted in parts"."""
    no_limit = 1 << 62
    return override_thresholds(
        batch_hard_direct_max_products=no_limit if name == "direct" else 0,
        batch_hard_single_pass_max_anchors=no_limit if name == "single pass" else 0,
        batch_hard_single_pass_max_products=0,
        batch_hard_max_part_bytes=0 if name == "sorted in parts" else no_limit,
    )


def force_quantized_path():
    """Make `tail="8bit"` quantize at any size, as it does in the interpreter."""
    return override_thresholds(
        quantized_min_tokens=0,
        quantized_min_hidden_size=0,
        quantized_min_classes=0,
        quantized_min_products=0,
        quantized_max_tokens_per_class=1 << 30,
    )


@contextlib.contextmanager
def shrink_tiles(max_block_size, num_sms=3):
    """Limit blocks to `max_block_size` and scale the thresholds with it, so that small inputs cross every boundary."""
    hardware = get_hardware(torch.zeros(1))._replace(num_sms=num_sms, max_block_size=max_block_size)
    thresholds = override_thresholds(
        speculation_min_bytes_per_sm=max_block_size,
        cross_entropy_min_peeled_classes=min(max_block_size, Thresholds().cross_entropy_min_peeled_classes),
        cross_entropy_max_unsplit_elements=4 * max_block_size,
        cross_entropy_max_unsplit_row_bytes=16 * max_block_size,
        cross_entropy_span_bytes=4 * max_block_size,
        linear_max_chunk_size=2 * max_block_size,
        sort_max_compared_rows=2 * max_block_size,
        all_pairs_small_max_rows=max_block_size // 2,
        all_pairs_max_pairs_without_descriptors=4 * max_block_size,
        all_pairs_max_chunk_pairs=32 * max_block_size,
        all_pairs_max_looped_candidates=2 * max_block_size,
        all_pairs_max_looped_class_size=max_block_size // 4,
        all_pairs_quadruple_tile_min_columns=0,
        batch_hard_direct_max_products=128 * max_block_size,
        batch_hard_single_pass_max_anchors=max_block_size,
        batch_hard_single_pass_max_products=2048 * max_block_size,
        batch_hard_max_part_bytes=1024 * max_block_size,
        batch_hard_symmetric_min_rows=3 * max_block_size,
        batch_hard_symmetric_min_dim=3 * max_block_size,
    )
    with override_hardware(hardware), thresholds:
        yield


@contextlib.contextmanager
def force_large_path():
    """Make every loss take its path for large inputs, including speculative gradients, with few tiles."""
    with shrink_tiles(32, num_sms=1), force_head_path(), override_thresholds(all_pairs_small_max_rows=0):
        yield
