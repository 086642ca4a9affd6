"""Tests of the symmetric miner, which computes half the distance matrix of a large float32 batch."""

import math
import re

import pytest
import torch

from fusedloss import batch_hard_triplet_loss, mine_batch_hard, reference
from fusedloss.kernels.batch_hard.miners import symmetric
from fusedloss.kernels.embeddings import gram
from fusedloss.kernels.embeddings.sorting import LabelSort
from fusedloss.kernels.runtime.hardware import TARGETS, get_hardware, override_hardware
from fusedloss.kernels.runtime.thresholds import override_thresholds
from fusedloss.kernels.runtime.tools import offline
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.inputs import make_labeled_batch
from tests.support.mining import assert_accurate_as_mined, assert_mines_hardest, count_refined_keys, run_miner
from tests.support.paths import shrink_tiles


def force_symmetric_miner():
    return override_thresholds(
        batch_hard_direct_max_products=0, batch_hard_symmetric_min_rows=2, batch_hard_symmetric_min_dim=1
    )


@pytest.fixture
def small_tiles():
    """Run the test on the symmetric miner, with blocks of 32."""
    with shrink_tiles(32), force_symmetric_miner():
        yield


@pytest.mark.parametrize(("row_count", "class_count"), [(20, 4), (64, 2), (70, 30), (100, 9)])
def test_odd_and_even_block_counts(small_tiles, row_count, class_count):
    assert_mines_hardest(*make_labeled_batch(row_count, 7, class_count))


@pytest.mark.parametrize("target", ["interpreter", "sm_90"])
def test_non_square_tiles(target):
    with force_symmetric_miner(), override_hardware(TARGETS.get(target) or get_hardware(torch.zeros(1))):
        assert_mines_hardest(*make_labeled_batch(300, 5, 7))


@pytest.mark.parametrize(("distance", "dim"), [("euclidean", 40), ("cosine", 7)])
def test_loss_with_zero_rows_and_lone_anchors_matches_reference(small_tiles, distance, dim):
    rows, labels = make_labeled_batch(50, dim, 30)
    rows.detach()[[3, 44]] = 0
    assert_accurate_as_mined(rows, labels, distance=distance)


@pytest.mark.parametrize(("normalize", "first_label"), [(False, 0), (False, 2), (True, 2)])
def test_ties_across_the_diagonal_resolve_to_lowest_index(small_tiles, monkeypatch, normalize, first_label):
    """Sorting puts one copy of each negative before the anchors, and one after them."""
    # Refining the duplicates would be slow, and their results are not checked.
    monkeypatch.setattr(symmetric, "refine_mined_keys", lambda *_: None)
    anchors, duplicates = torch.randn(32, 16), torch.randn(32, 16)
    labels = torch.tensor([first_label, 1, 2 - first_label]).repeat_interleave(32)
    _, negatives = mine_batch_hard(torch.cat([duplicates, anchors, duplicates]), labels, normalize=normalize)
    assert (negatives[32:64] < 32).all()


def test_tight_clusters_are_refined(small_tiles):
    cluster_index = torch.randint(2, (50,))
    rows = torch.randn(2, 19)[cluster_index] + 1e-4 * torch.randn(50, 19)
    assert_mines_hardest(rows, 3 * cluster_index + torch.randint(3, (50,)))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_row_is_mined_without_refinement(small_tiles, value):
    rows, labels = torch.randn(50, 19), torch.arange(50) % 5
    rows[[7, 49], 2] = value
    assert_mines_hardest(rows, labels)
    assert batch_hard_triplet_loss(rows, labels).isnan()
    assert count_refined_keys(run_miner(symmetric.mine_symmetric, rows, labels)) == [0, 0]


def test_single_class_has_no_negatives(small_tiles):
    rows, labels = torch.randn(40, 7), torch.zeros(40)
    assert torch.equal(*(torch.stack(mine(rows, labels)) for mine in (mine_batch_hard, reference.mine_batch_hard)))


@pytest.mark.parametrize(
    ("row_count", "dim", "dtype", "miner"),
    [
        (3072, 256, torch.float32, "symmetric"),
        (3071, 256, torch.float32, "sorted"),
        (16384, 128, torch.float32, "sorted"),
        (32768, 512, torch.bfloat16, "sorted"),
    ],
)
def test_only_large_float32_batches_use_symmetric_miner(row_count, dim, dtype, miner):
    with (
        torch.device("cpu"),
        ShapeOnlyMode(),
        offline.record_launches("sm_90", lambda kernel, _: kernel.source.name) as names,
    ):
        mine_batch_hard(torch.empty(row_count, dim, dtype=dtype), torch.empty(row_count, dtype=torch.int64))
    assert [name for name in names if "_mine_" in name] == [f"batch_hard_mine_{miner}_kernel"]


@pytest.mark.parametrize("row_count", [3072, 3328], ids=["even block count", "odd block count"])
def test_work_is_at_most_two_full_float16_matmuls(monkeypatch, row_count):
    """Run only the tile schedule, with an H100's tiles and classes that straddle them. A tile takes three matmuls."""
    tile_sizes = []

    def record_tile(a, c, anchors, classes, origin, keys_ptr, side, tile):
        tile_sizes.append(tile.block_m * tile.block_n)

    hash(symmetric.batch_hard_mine_symmetric_kernel)  # Triton caches the hash, and cannot compute it with `record_tile`
    monkeypatch.setattr(symmetric, "_mine_rows_and_columns", record_tile)
    with torch.device("cpu"), override_hardware(TARGETS["sm_90"]):
        labels = torch.arange(row_count) // 7
        first, end = (torch.searchsorted(labels, labels, right=right, out_int32=True) for right in (False, True))
        label_sort = LabelSort(torch.arange(row_count), None, first, end)
        monkeypatch.setattr(symmetric, "sort_by_label", lambda *_, **__: label_sort)
        monkeypatch.setattr(gram, "split_rows", lambda matrix, anchors, order, out, *_: out)
        monkeypatch.setattr(symmetric, "refine_mined_keys", lambda *_: None)
        run_miner(symmetric.mine_symmetric, torch.zeros(row_count, 256), labels)
    assert 1.5 < 3 * sum(tile_sizes) / row_count**2 <= 2


def test_main_loop_does_not_spill_registers():
    """In the SASS, the loop body runs from the first shuffle, in its epilogue, to the tensor-core instructions."""
    with torch.device("cpu"), ShapeOnlyMode(), offline.record_launches("sm_90", offline.Launch) as launches:
        mine_batch_hard(torch.empty(32768, 512), torch.empty(32768, dtype=torch.int64))
    (miner,) = (offline.compile_variant(*launch) for launch in launches if "symmetric" in launch.variant.source.name)
    assert not re.search("STL|LDL", re.search(r"(?s)SHFL.*?HGMMA", miner.binary.asm["sass"])[0])
    assert miner.spilled_bytes <= 40  # scalars that only the loop over the positives uses
