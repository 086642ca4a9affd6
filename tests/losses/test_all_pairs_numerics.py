"""The all-pairs losses on ill-conditioned inputs: duplicates, cancellation, extreme scales, zero rows and NaN."""

import functools
import math

import pytest
import torch

from fusedloss import batch_all_triplet_loss, batch_contrastive_loss, reference, semi_hard_triplet_loss, supcon_loss
from tests.support.accuracy import assert_accurate, assert_close, evaluate_loss
from tests.support.all_pairs import (
    LOSSES,
    MARGIN_LOSSES,
    TRIPLET_LOSSES,
    choose_test_margin,
    make_batch,
    make_small_unbalanced_batch,
    parametrize_all_pairs_path,
    parametrize_covering_set,
    parametrize_path_cases,
    path_fixture,  # noqa: F401
    rename_to_bank,
    sample_unambiguous,
)
from tests.support.inputs import (
    BADLY_SCALED_INPUTS,
    DISTANCES,
    make_bank,
    make_leaf,
    make_unbalanced_batch,
    parametrize_tiny_tiles,
)

SCALINGS = {case.id: case.values for case in BADLY_SCALED_INPUTS}
CLUSTER_OUTLIERS = ["zero first row", "bank that is half zeros", "opposite cluster"]

parametrize_normalization = pytest.mark.parametrize("pairing", [{"distance": "cosine"}, {"normalize": True}], ids=str)


class TestExactTies:
    @parametrize_path_cases(
        ("distance", "dtype", "offset", "use_bank", "path"),
        [
            ("euclidean", torch.float32, 0, False, "small batch"),
            ("euclidean", torch.float32, 0, True, "tensor cores"),
            ("euclidean", torch.float16, 1, True, "small batch"),
            ("euclidean", torch.float16, 1, False, "tensor cores"),
            ("squared", torch.bfloat16, 0, False, "small batch"),
            ("squared", torch.bfloat16, 0, True, "tensor cores"),
            ("cosine", torch.float32, 0, True, "small batch"),
            ("cosine", torch.float32, 0, False, "tensor cores"),
            ("cosine", torch.float32, 0.1, False, "small batch"),
            ("cosine", torch.float32, 0.1, True, "tensor cores"),
        ],
    )
    def test_negative_that_duplicates_a_positive_is_not_farther(self, distance, dtype, offset, use_bank):
        def sample_tensors():
            row_count, duplicate_count = (16, 4) if use_bank else (6, 2)
            rows = offset + reference.unit_rows(torch.randn(row_count, 384))
            rows[-duplicate_count:] = rows[:duplicate_count]
            batch = {"embeddings": make_leaf(rows, dtype), "labels": torch.arange(row_count) // 2}
            if not use_bank:
                return batch
            # The first two anchors form near pairs with a candidate and its duplicate.
            anchors = rows[:4] + torch.tensor([[1e-3], [1e-3], [0.05], [0.05]]) * torch.randn(4, 384)
            return {"embeddings": make_leaf(anchors, dtype), "labels": torch.arange(4) // 2} | rename_to_bank(batch)

        arguments = sample_unambiguous(sample_tensors, distance=distance, margin=5.0)
        assert_accurate(semi_hard_triplet_loss, **arguments)
        with torch.no_grad():  # the counts show a broken tie without a backward pass
            assert_accurate(batch_all_triplet_loss, **arguments, triplets="hard", return_stats=True)

    @pytest.mark.parametrize(
        ("tiles", "path", "distance", "anchor_count"),
        [
            ("default", "small batch", "euclidean", 5),
            ("default", "tensor cores", "cosine", 19),
            ("tiny", "tensor cores", "euclidean", 5),
            ("h100", "small batch", "cosine", 3),
            ("h100", "tensor cores", "euclidean", 3),
        ],
        indirect=["tiles", "path"],
    )
    def test_duplicate_candidates_have_equal_distances_in_every_column(self, tiles, path, distance, anchor_count):
        """The expected count is known, so this also checks the reference implementation."""
        candidate_count = 31 if tiles == "tiny" else 139
        duplicates = torch.randn(1, 40).repeat(candidate_count, 1)
        anchors = torch.randn(anchor_count, 40) + 0.7 * duplicates[0]
        duplicates[0] *= -1  # an easy negative, so that centering does not move the duplicates to the origin
        labels, ref_labels = torch.zeros(anchor_count, dtype=torch.int64), (torch.arange(candidate_count) + 1) % 2
        for loss, dtype in [(batch_all_triplet_loss, torch.float32), (reference.batch_all_triplet_loss, torch.float64)]:
            bank = {"ref_embeddings": duplicates.to(dtype), "ref_labels": ref_labels}
            _, stats = loss(anchors.to(dtype), labels, distance=distance, return_stats=True, **bank)
            assert stats.hard == anchor_count * (candidate_count // 2) ** 2

    @parametrize_all_pairs_path
    @parametrize_normalization
    def test_binary_codes_at_equal_angles_have_equal_distances(self, pairing):
        codes, labels = torch.randint(2, (10, 23)) * 2.0 - 1, torch.arange(10) % 2
        _, expected = reference.batch_all_triplet_loss(codes, labels, distance="squared", return_stats=True)
        assert batch_all_triplet_loss(codes, labels, return_stats=True, **pairing)[1].hard == expected.hard

    @parametrize_all_pairs_path
    @parametrize_normalization
    def test_zero_anchor_is_equidistant_from_a_normalized_cluster(self, pairing):
        tensors = make_batch(8, class_count=2, transform=lambda rows: 1 + 0.1 * rows)
        tensors["embeddings"].detach()[3] = 0
        assert_accurate(batch_all_triplet_loss, **tensors, triplets="hard", return_stats=True, **pairing)


class TestCancellation:
    @parametrize_covering_set(MARGIN_LOSSES, gap=[0.0, 1e-4])
    def test_near_pairs_with_equal_and_different_labels(self, loss, gap):
        def sample_tensors():
            # A duplicate ties with its original, so its coordinates are integers.
            rows = torch.randn(5, 19) if gap else torch.randn(5, 19).round()
            rows = torch.cat([rows, rows[:2] + gap * torch.randn(2, 19)])
            return {"embeddings": make_leaf(rows), "labels": torch.tensor([0, 1, 2, 0, 1, 0, 2])}

        options = {"squared": False} if loss is batch_contrastive_loss else {}
        assert_accurate(loss, **sample_unambiguous(sample_tensors, margin=10.0, **options))

    @parametrize_covering_set(MARGIN_LOSSES, distance=DISTANCES)
    def test_identical_rows_give_the_margin_and_zero_gradient(self, loss, distance):
        tensors = make_batch(5, transform=lambda rows: rows[:1].repeat(5, 1))
        result = evaluate_loss(loss, **tensors, margin=0.25, distance=distance)
        assert_close(result.loss, 0.25 if loss in TRIPLET_LOSSES else 0.25**2)
        assert_close(result.gradients["embeddings"], torch.zeros(5, 19))

    @parametrize_covering_set(LOSSES)
    def test_common_offset_of_a_bfloat16_bank_cancels_in_the_gradient(self, loss):
        def sample_tensors():
            bank = make_bank(24)
            bank["ref_embeddings"] = make_leaf(bank["ref_embeddings"] + 100, torch.bfloat16)
            return make_batch(5, dtype=torch.bfloat16) | bank

        options = {} if loss is supcon_loss else {"margin": 450.0 if loss is batch_contrastive_loss else 1.0}
        assert_accurate(loss, **sample_unambiguous(sample_tensors, **options))

    @staticmethod
    def make_tight_cluster(outliers):
        tensors = make_batch(8, 128, transform=lambda rows: 1 + 1e-3 * rows)
        if outliers == "zero first row":
            tensors["embeddings"].detach()[0] = 0
        elif outliers == "opposite cluster":
            tensors["embeddings"].detach()[:4] *= -1
        else:
            rows = torch.cat([1 + 1e-3 * torch.randn(8, 128), torch.zeros(8, 128)])
            tensors |= {"ref_embeddings": make_leaf(rows), "ref_labels": torch.tensor([0, 1, 2, 3] * 2 + [-1] * 8)}
        return tensors

    @parametrize_covering_set(MARGIN_LOSSES, outliers=CLUSTER_OUTLIERS)
    def test_tight_cluster_far_from_the_origin(self, loss, outliers):
        assert_accurate(loss, **self.make_tight_cluster(outliers))

    @parametrize_covering_set([supcon_loss], outliers=CLUSTER_OUTLIERS)
    def test_tight_cluster_of_normalized_rows(self, loss, outliers):
        """Float32 unit rows this close differ in few digits, so float32 eager's error is allowed."""
        assert_accurate(loss, **self.make_tight_cluster(outliers), allow_float32_error=True)


class TestScale:
    @parametrize_covering_set(MARGIN_LOSSES, scaling=SCALINGS)
    def test_badly_scaled_rows(self, loss, scaling):
        dtype, transform, scale = SCALINGS[scaling]
        sample_tensors = functools.partial(make_batch, 6, class_count=2, dtype=dtype, transform=transform)
        assert_accurate(loss, **sample_unambiguous(sample_tensors, margin=scale * choose_test_margin(loss)["margin"]))

    @parametrize_covering_set([supcon_loss], scaling=SCALINGS)
    def test_badly_scaled_rows_with_normalization(self, loss, scaling):
        """Float32 unit rows this close differ in few digits, so float32 eager's error is allowed."""
        dtype, transform, _ = SCALINGS[scaling]
        tensors = make_batch(5, class_count=2, dtype=dtype, transform=transform)
        assert_accurate(loss, **tensors, allow_float32_error=True)

    @parametrize_covering_set(MARGIN_LOSSES, scale=[1e-21, 1e-30])
    def test_squared_distances_that_underflow(self, loss, scale):
        sample_tensors = functools.partial(make_batch, 6, transform=lambda rows: scale * rows)
        options = {"squared": False} if loss is batch_contrastive_loss else {}
        assert_accurate(loss, **sample_unambiguous(sample_tensors, margin=8 * scale, **options))

    @parametrize_path_cases(
        ("loss", "options", "path"),
        [
            (batch_all_triplet_loss, {"normalize": True, "margin": 3.0}, "small batch"),
            (batch_all_triplet_loss, {"normalize": True, "margin": 3.0}, "tensor cores"),
            (semi_hard_triplet_loss, {"distance": "cosine", "margin": 3.0}, "small batch"),
            (batch_contrastive_loss, {"distance": "cosine", "margin": 3.0}, "tensor cores"),
            (supcon_loss, {}, "small batch"),
        ],
    )
    def test_zero_row_normalizes_to_zero_and_has_zero_gradient(self, loss, options):
        tensors = make_batch(6)
        tensors["embeddings"].detach()[5] = 0
        assert not assert_accurate(loss, **tensors, **options).gradients["embeddings"][5].any()


class TestNan:
    @parametrize_covering_set(LOSSES)
    def test_nan_in_a_row_without_positives_gives_a_nan_loss(self, loss):
        tensors = make_small_unbalanced_batch()
        tensors["embeddings"].detach()[tensors["labels"] == 3, 18] = math.nan
        assert loss(**tensors).isnan()

    @parametrize_tiny_tiles
    def test_nan_in_the_last_tile_gives_a_nan_loss(self, tiles):
        tensors = make_unbalanced_batch()
        tensors["embeddings"].detach()[tensors["labels"] == 4, 18] = math.nan
        assert semi_hard_triplet_loss(**tensors).isnan()

    @parametrize_covering_set([batch_all_triplet_loss], triplets=["hard", "semihard"])
    def test_nan_in_unselected_triplets_gives_a_nan_loss(self, loss, triplets):
        tensors = make_batch(5)
        tensors["embeddings"].detach()[4, 18] = math.nan
        assert loss(**tensors, triplets=triplets).isnan()
