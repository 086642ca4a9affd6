"""Tests of the miners behind `mine_batch_hard`: ties, the single-pass miner, refinement and scratch memory."""

import functools
import math

import pytest
import torch

from fusedloss import batch_hard_triplet_loss, mine_batch_hard, reference
from fusedloss.kernels.batch_hard.miners.single_pass import mine_single_pass
from fusedloss.kernels.batch_hard.miners.sorted import mine_sorted
from fusedloss.kernels.batch_hard.refinement import compute_refinement_threshold
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.thresholds import override_thresholds
from fusedloss.perf.harness.accuracy import MINING_ERROR_LIMIT
from tests.support.accuracy import assert_close
from tests.support.inputs import (
    BADLY_SCALED_INPUTS,
    apply_layout,
    make_bank,
    make_gpu_param,
    make_labeled_batch,
    parametrize_tiny_tiles,
)
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.mining import assert_accurate_as_mined, assert_mines_hardest, count_refined_keys, run_miner
from tests.support.paths import force_batch_hard_miner


@pytest.mark.parametrize(
    ("tiles", "dtype"),
    [("default", torch.bfloat16), ("tiny", torch.float32), ("tiny", torch.bfloat16), ("h100", torch.float32)],
    indirect=["tiles"],
    ids=str,
)
def test_ties_resolve_to_lowest_index(tiles, dtype):
    unique_rows, labels, source_index = torch.randn(6, 19).to(dtype), torch.arange(6) // 2, torch.arange(21) % 6
    expected = torch.stack(reference.mine_batch_hard(unique_rows.double(), labels))[:, source_index]
    assert_close(torch.stack(mine_batch_hard(unique_rows[source_index], labels[source_index])), expected)


@parametrize_tiny_tiles
class TestSinglePassMiner:
    """At most one tile of anchors, or few pairs in total, are mined without sorting `ref_embeddings`."""

    @pytest.mark.parametrize(
        ("distance", "dtype", "layout"),
        [
            ("euclidean", torch.float32, "transposed"),
            ("squared", torch.bfloat16, "cropped"),
            ("cosine", torch.float16, "sliced"),
        ],
    )
    def test_matches_reference_for_each_distance_and_dtype(self, tiles, distance, dtype, layout):
        bank = {name: apply_layout(tensor, layout) for name, tensor in make_bank(21, dtype=dtype).items()}
        bank["ref_embeddings"].detach()[5] = 0
        assert_accurate_as_mined(*make_labeled_batch(9, class_count=6), **bank, distance=distance)

    def test_two_tiles_of_anchors_match_reference(self, tiles):
        assert_accurate_as_mined(*make_labeled_batch(21), **make_bank(12))

    @pytest.mark.parametrize(("dtype", "transform", "scale"), BADLY_SCALED_INPUTS)
    def test_badly_scaled_ref_embeddings_that_contain_the_anchors(self, tiles, dtype, transform, scale):
        rows, labels = make_labeled_batch(30, class_count=12)
        rows = transform(rows.detach()).to(dtype)
        assert_mines_hardest(rows[14:23], labels[14:23], ref_embeddings=rows, ref_labels=labels, ref_offset=14)

    def test_ties_resolve_to_lowest_index(self, tiles):
        anchors, unique_rows = torch.randn(6, 19), torch.randn(6, 19)
        labels, source_index = torch.arange(6) // 2, torch.arange(37) % 6
        expected = reference.mine_batch_hard(anchors, labels, ref_embeddings=unique_rows, ref_labels=labels)
        bank = {"ref_embeddings": unique_rows[source_index], "ref_labels": labels[source_index]}
        assert_close(torch.stack(mine_batch_hard(anchors, labels, **bank)), torch.stack(expected))

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    @pytest.mark.parametrize("name", ["embeddings", "ref_embeddings"])
    def test_non_finite_first_row_gives_nan_loss(self, tiles, name, value):
        tensors = {"embeddings": torch.rand(9, 19), "ref_embeddings": torch.randn(21, 19)}
        tensors["ref_embeddings"][:, 2].abs_()  # so that all dot products of an infinite anchor have the same sign
        tensors[name][0, 2] = value
        assert batch_hard_triplet_loss(**tensors, labels=torch.arange(9) % 3, ref_labels=torch.arange(21) % 3).isnan()


def make_tight_cluster(row_count, dim=19):
    return 1 + 1e-3 * torch.randn(row_count, dim)


def make_clusters(row_count, cluster_count, std):
    return torch.randn(cluster_count, 19)[torch.randint(cluster_count, (row_count,))] + std * torch.randn(row_count, 19)


def fill_rows(rows, index, value):
    rows[index] = value
    return rows


# Batches of 60 rows for which no single center prevents cancellation, and the keywords to mine them with.
CLUSTERED_BATCHES = {
    "two clusters": (lambda: make_clusters(60, 2, 1e-4), {}),
    "normalized": (lambda: make_clusters(60, 5, 1e-6), {"normalize": True}),
    "cosine with zero rows": (lambda: fill_rows(make_clusters(60, 2, 1e-4), [0, 20], 0), {"distance": "cosine"}),
    "outliers": (lambda: fill_rows(make_tight_cluster(60), slice(0, 60, 2), 1e6), {}),
    "NaN": (lambda: fill_rows(make_clusters(60, 2, 1e-4), 11, math.nan), {}),
    "float16": (lambda: (1000 * make_clusters(60, 2, 3e-4)).half(), {}),
    "bfloat16": (lambda: fill_rows(make_clusters(60, 2, 1e-4).T, 0, 1).T.bfloat16(), {}),
}


class TestRefinement:
    """Near rows are ranked by their exact distances, whatever other rows the batch contains."""

    @pytest.mark.parametrize(
        ("miner", "has_ref_embeddings", "batch_name"),
        [
            *(("direct", False, name) for name in ("two clusters", "normalized", "cosine with zero rows", "NaN")),
            *(("sorted", False, name) for name in CLUSTERED_BATCHES),
            *(("sorted", True, name) for name in ("cosine with zero rows", "float16")),
            *(("sorted in parts", True, name) for name in ("normalized", "NaN")),
            *(("single pass", True, name) for name in ("cosine with zero rows", "outliers", "NaN", "bfloat16")),
        ],
    )
    def test_clustered_batch_is_mined_exactly(self, miner, has_ref_embeddings, batch_name):
        make_rows, pairing = CLUSTERED_BATCHES[batch_name]
        rows = make_rows()
        half_space = (rows[:, 1] > rows[:, 1].nanmean()).long()  # so that positives are in the anchor's cluster too
        labels = 3 * half_space + torch.randint(3, (len(rows),))
        if has_ref_embeddings:
            pairing = pairing | {"ref_embeddings": rows, "ref_labels": labels, "ref_offset": 11}
            rows, labels = rows[11:45], labels[11:45]
        with force_batch_hard_miner(miner):
            assert_mines_hardest(rows, labels, **pairing)

    @parametrize_tiny_tiles
    @pytest.mark.parametrize("anchor_count", [9, 33], ids=["single pass", "sorted"])
    def test_clusters_that_span_several_tiles(self, tiles, anchor_count):
        rows, labels = make_clusters(50, 2, 1e-4)[:, :5], torch.randint(22, (50,))
        bank = {"ref_embeddings": rows, "ref_labels": labels, "ref_offset": 0}
        assert_mines_hardest(rows[:anchor_count], labels[:anchor_count], **bank)

    def test_ref_embeddings_that_are_half_zero_rows(self):
        rows, labels = fill_rows(make_tight_cluster(512, 128), slice(256, None), 0), torch.arange(512) % 8
        labels[256:] = -1
        with force_batch_hard_miner("single pass"):
            assert_mines_hardest(make_tight_cluster(32, 128), labels[:32], ref_embeddings=rows, ref_labels=labels)

    def test_tight_cluster_whose_first_row_is_zero(self):
        with force_batch_hard_miner("sorted"):
            assert_mines_hardest(fill_rows(make_tight_cluster(140, 128), 0, 0), torch.arange(140) // 4)

    @pytest.mark.gpu
    @pytest.mark.parametrize("dim", [8, 128, 512, 2048])
    @pytest.mark.parametrize("std", [1e-4, 0.1, 0.15, 0.2, 0.3, 0.5])
    def test_clusters_on_both_sides_of_the_threshold(self, dim, std):
        cluster_index = torch.randint(8, (8192,))
        rows = torch.randn(8, dim)[cluster_index] + std * torch.randn(8192, dim)
        assert_mines_hardest(rows, 4 * cluster_index + torch.randint(4, (8192,)))

    @pytest.mark.parametrize("value", [0.0, 1e6])
    def test_two_outliers_cause_no_refinement_of_other_anchors(self, value):
        rows, labels = fill_rows(make_tight_cluster(64, 128), [0, 63], value), torch.arange(64) % 8
        assert max(count_refined_keys(run_miner(mine_sorted, rows, labels))) <= 2
        padded_bank = torch.cat([make_tight_cluster(8, 128), torch.zeros(56, 128)])
        assert max(count_refined_keys(run_miner(mine_single_pass, rows, labels, padded_bank, torch.arange(64)))) <= 2

    @pytest.mark.parametrize(("std", "refined_positive_count"), [(0.3, 0), (0.01, 64)])
    def test_tight_classes_refine_only_positives(self, std, refined_positive_count):
        labels = torch.arange(64) % 16
        rows = reference.unit_rows(torch.randn(16, 128)[labels] + std * torch.randn(64, 128))
        assert count_refined_keys(run_miner(mine_sorted, rows, labels)) == [refined_positive_count, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [512, 1024, 2048, 4096])
@pytest.mark.parametrize("anchor_count", [64, 2048])
@pytest.mark.parametrize("has_ref_embeddings", [True, False])
def test_near_ties_collinear_with_the_anchor_are_within_mining_limit(has_ref_embeddings, anchor_count, dim, dtype):
    """Each anchor has two nearly equidistant multiples of itself, just beyond the refinement threshold.

    This maximizes the difference between their dot products with the anchor, and so between their truncation errors.
    """
    anchors = torch.randn(anchor_count, dim)
    offsets = (compute_refinement_threshold(dim) * (1 + torch.rand(anchor_count, 1) ** 2)).sqrt()
    skew = 1 + 1e-3 * (torch.rand(anchor_count, 1) - 0.5)
    candidates = torch.cat([anchors * (1 + offsets), anchors * (1 - offsets * skew), torch.randn(2048, dim)])
    rows, labels = torch.cat([anchors, candidates]).to(dtype), torch.arange(anchor_count + len(candidates))
    if has_ref_embeddings:
        bank = {"ref_embeddings": rows[anchor_count:], "ref_labels": labels[anchor_count:]}
        negatives = anchor_count + mine_batch_hard(rows[:anchor_count], labels[:anchor_count], **bank)[1]
    else:
        negatives = mine_batch_hard(rows, labels)[1][:anchor_count]

    # A multiple of another anchor may be nearer still, so the two multiples give only an upper bound on the distance.
    anchors, outer, inner = rows[: 3 * anchor_count].double().chunk(3)
    actual, *bounds = ((other - anchors).square().sum(1) for other in (rows[negatives].double(), outer, inner))
    assert (actual / torch.minimum(*bounds)).max() - 1 <= MINING_ERROR_LIMIT * max(1, dim / 1024)


@pytest.mark.parametrize(
    ("anchor_count", "ref_row_count", "thresholds", "max_mib"),
    [
        pytest.param(65, 1_000_000, {}, 136, id="16 parts of the default size"),
        pytest.param(256, 187_500, {"batch_hard_max_part_bytes": 8 * MIB}, 8.5, id="48 parts of 8 MiB"),
    ],
)
def test_scratch_memory_is_bounded_by_part_size(monkeypatch, anchor_count, ref_row_count, thresholds, max_mib):
    """No kernel runs, so `ref_embeddings` can be one expanded row. The second call is recorded, the third replayed."""
    monkeypatch.setattr("fusedloss.kernels.runtime.launch.run_on_cpu", lambda *launch: None)
    embeddings, labels = make_labeled_batch(anchor_count, 512, dtype=torch.bfloat16)
    bank = {
        "ref_embeddings": embeddings[:1].detach().expand(ref_row_count, -1),
        "ref_labels": torch.arange(ref_row_count),
    }
    compute_loss = functools.partial(batch_hard_triplet_loss, **bank)
    with override_hardware(TARGETS["sm_90"]), override_thresholds(**thresholds):
        scratch_bytes = max(measure_scratch_bytes(compute_loss, embeddings, labels) for _ in range(3))
    assert scratch_bytes <= max_mib * MIB + 16 * embeddings.numel()


@pytest.mark.parametrize(("row_count", "dim", "max_mib"), [(256, 4, 0.06), make_gpu_param(32_768, 512, 130)])
def test_distance_matrix_is_not_materialized(row_count, dim, max_mib):
    batch = make_labeled_batch(row_count, dim, row_count // 4)
    assert measure_scratch_bytes(batch_hard_triplet_loss, *batch) <= max_mib * MIB
