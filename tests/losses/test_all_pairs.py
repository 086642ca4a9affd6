"""Batch-all, semi-hard, contrastive and SupCon losses: definitions, options, shapes and argument checks."""

import functools
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import batch_all_triplet_loss, batch_contrastive_loss, reference, semi_hard_triplet_loss, supcon_loss
from tests.support.accuracy import assert_accurate, assert_agree, assert_all_zero, assert_close, evaluate_loss
from tests.support.all_pairs import (
    LOSSES,
    MARGIN_LOSSES,
    PATHS,
    TRIPLET_LOSSES,
    choose_test_margin,
    make_batch,
    make_integer_batch,
    make_small_unbalanced_batch,
    parametrize_all_pairs_path,
    parametrize_covering_set,
    parametrize_path_cases,
    path_fixture,  # noqa: F401
    rename_to_bank,
    sample_unambiguous,
)
from tests.support.inputs import (
    DISTANCES,
    LAYOUT_STRATEGY,
    apply_layout,
    make_bank,
    make_gpu_param,
    make_leaf,
    make_unbalanced_batch,
    parametrize_invalid_arguments,
    parametrize_loss,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_scratch_bytes

REDUCTIONS = {  # the default is first
    batch_all_triplet_loss: ["mean_nonzero", "mean", "sum"],
    semi_hard_triplet_loss: ["mean", "mean_nonzero", "sum"],
    batch_contrastive_loss: ["balanced", "balanced_nonzero", "mean", "sum"],
    supcon_loss: ["mean", "sum", "none"],
}

parametrize_triplets = pytest.mark.parametrize("triplets", ["all", "hard", "semihard"])


class TestWorkedExample:
    @pytest.fixture
    def batch(self):
        return make_leaf([[0], [2], [3], [7], [8.5], [8.625]]), torch.tensor([0, 0, 1, 1, 1, 2])

    @pytest.mark.parametrize(
        ("loss", "options", "expected"),
        [
            (semi_hard_triplet_loss, {}, 0.53125),
            (batch_all_triplet_loss, {}, 2.875),
            (batch_all_triplet_loss, {"reduction": "mean"}, 1.4375),
            (batch_contrastive_loss, {"squared": False}, 13 / 4 + (0.5 + 1.375) / 11),
        ],
    )
    def test_loss_equals_known_value(self, batch, loss, options, expected):
        assert_close(assert_accurate(loss, *batch, margin=1.5, **options).loss, expected)

    @parametrize_triplets
    def test_batch_all_stats_match_enumerated_triplets(self, batch, triplets):
        x, labels = (tensor.flatten().tolist() for tensor in batch)
        kinds = {"easy": [], "semihard": [], "hard": []}
        for a, p, n in itertools.permutations(range(6), 3):
            if labels[a] == labels[p] != labels[n]:
                d_ap, d_an = abs(x[a] - x[p]), abs(x[a] - x[n])
                kinds["hard" if d_an <= d_ap else "semihard" if d_an < d_ap + 1.5 else "easy"].append((d_ap, d_an))
        d_ap, d_an = torch.tensor(kinds.get(triplets) or list(itertools.chain(*kinds.values()))).T

        _, stats = batch_all_triplet_loss(*batch, margin=1.5, triplets=triplets, return_stats=True)
        assert_close(stats.valid, len(d_ap))
        assert_close(stats.active, (d_an < d_ap + 1.5).sum())
        assert_close(stats.positive_distance, d_ap.mean())
        assert_close(stats.negative_distance, d_an.mean())
        for kind, distances in kinds.items():
            assert_close(getattr(stats, kind), len(distances))


@parametrize_loss(*LOSSES)
@parametrize_tiny_tiles
def test_unbalanced_classes_across_tiles_and_chunks(tiles, loss):
    assert_accurate(loss, **sample_unambiguous(make_unbalanced_batch, **choose_test_margin(loss)))


@parametrize_covering_set(LOSSES)
@pytest.mark.parametrize("tiles", ["h100"], indirect=True)
def test_unbalanced_classes_with_gpu_tiles(tiles, loss):
    assert_accurate(loss, **sample_unambiguous(make_small_unbalanced_batch, **choose_test_margin(loss)))


@parametrize_covering_set(
    MARGIN_LOSSES,
    configuration=[
        ("euclidean", True, torch.float32),
        ("squared", False, torch.float32),
        ("squared", True, torch.bfloat16),
        ("cosine", False, torch.float32),
        ("cosine", False, torch.float16),
    ],
)
def test_distance_normalize_and_dtype(loss, configuration):
    distance, normalize, dtype = configuration
    options = {"distance": distance, "normalize": normalize} | choose_test_margin(loss, distance, normalize)
    assert_accurate(loss, **sample_unambiguous(functools.partial(make_batch, dtype=dtype), **options))


@parametrize_path_cases(
    ("loss", "reduction", "path"),
    [
        (batch_all_triplet_loss, "mean", "tensor cores"),
        (batch_all_triplet_loss, "sum", "small batch"),
        (semi_hard_triplet_loss, "mean_nonzero", "small batch"),
        (semi_hard_triplet_loss, "sum", "tensor cores"),
        (batch_contrastive_loss, "mean", "tensor cores"),
        (batch_contrastive_loss, "sum", "small batch"),
        (supcon_loss, "sum", "small batch"),
        *((batch_contrastive_loss, "balanced_nonzero", path) for path in PATHS),
        *((supcon_loss, "none", path) for path in PATHS),
    ],
)
def test_non_default_reduction(loss, reduction):
    arguments = sample_unambiguous(make_small_unbalanced_batch, reduction=reduction, **choose_test_margin(loss))
    assert_accurate(loss, grad_output=3.0, **arguments)


@parametrize_covering_set(LOSSES)
@settings(max_examples=3)
@given(
    shape=st.tuples(st.integers(6, 12), st.integers(4, 40), st.integers(2, 5)),
    bank_row_count=st.none() | st.integers(6, 30),
    layout=st.tuples(LAYOUT_STRATEGY, LAYOUT_STRATEGY),
    pairing=st.fixed_dictionaries({"distance": st.sampled_from(DISTANCES), "normalize": st.booleans()}),
    data=st.data(),
)
def test_random_shapes_strides_and_options(loss, shape, bank_row_count, layout, pairing, data):
    def sample_tensors():
        tensors = make_batch(*shape) | (make_bank(bank_row_count, *shape[1:]) if bank_row_count else {})
        return dict(zip(tensors, map(apply_layout, tensors.values(), 2 * layout), strict=False))

    torch.manual_seed(0)
    options = {} if loss is supcon_loss else pairing | choose_test_margin(loss, dim=shape[1], **pairing)
    reduction = data.draw(st.sampled_from(REDUCTIONS[loss]))
    assert_accurate(loss, **sample_unambiguous(sample_tensors, reduction=reduction, **options))


@parametrize_loss(batch_contrastive_loss, supcon_loss)
@parametrize_all_pairs_path
def test_strided_anchors_and_bank(loss):
    tensors = make_batch(4) | make_bank(7)
    tensor_layouts = "transposed", "sliced", "cropped", "odd offset"
    strided = dict(zip(tensors, map(apply_layout, tensors.values(), tensor_layouts), strict=True))
    assert_accurate(loss, **strided, **choose_test_margin(loss))


@parametrize_path_cases(
    ("loss", "shape", "path"),
    [
        (batch_all_triplet_loss, (3, 2, 2), "small batch"),
        (semi_hard_triplet_loss, (3, 2, 2), "tensor cores"),
        (batch_all_triplet_loss, (5, 600, 2), "tensor cores"),
        (semi_hard_triplet_loss, (5, 600, 2), "small batch"),
        *((supcon_loss, (5, 600, 2), path) for path in PATHS),
        (batch_contrastive_loss, (66, 8, 2), "small batch"),
        (batch_contrastive_loss, (130, 8, 2), "tensor cores"),
        *(
            make_gpu_param(*case)
            for case in itertools.product(LOSSES, [(256, 512, 32), (1001, 129, 10), (4096, 512, 512)], PATHS)
        ),
    ],
)
def test_row_count_and_dim_below_and_above_one_tile(loss, shape):
    if loss in TRIPLET_LOSSES:
        assert_accurate(loss, **make_integer_batch(*shape), distance="squared", margin=20.0)
    else:
        assert_accurate(loss, **make_batch(*shape), **choose_test_margin(loss, dim=shape[1]))


@pytest.mark.gpu
@parametrize_loss(*LOSSES)
def test_batch_of_many_chunks(loss):
    """The margin exceeds every distance, so no term is near the hinge."""
    options = {} if loss is supcon_loss else {"margin": 50.0}
    assert_accurate(loss, **make_integer_batch(20_001, 32, 2500, dtype=torch.bfloat16), **options)


@pytest.mark.gpu
@parametrize_loss(*LOSSES)
@pytest.mark.parametrize("shape", [(65_536, 512, 8192), (4096, 512, 2)], ids=["65,536 rows", "two classes"])
def test_scratch_memory_is_below_1_gib(loss, shape):
    assert measure_scratch_bytes(loss, **make_batch(*shape)) < 1024 * MIB


class TestBatchAll:
    @parametrize_triplets
    def test_selection_and_stats(self, triplets):
        """The default reduction is "mean_nonzero"; `test_exact_ties_follow_the_definition` covers "mean"."""
        arguments = sample_unambiguous(make_small_unbalanced_batch, margin=0.5, triplets=triplets, return_stats=True)
        assert all(assert_accurate(batch_all_triplet_loss, **arguments).outputs)

    @parametrize_path_cases(
        ("triplets", "distance", "margin", "path"),
        [
            ("all", "squared", 2.0, "small batch"),
            ("all", "squared", 0.0, "tensor cores"),
            ("all", "euclidean", 1.0, "tensor cores"),
            ("hard", "squared", 2.0, "tensor cores"),
            ("hard", "squared", 0.0, "small batch"),
            ("hard", "euclidean", 1.0, "small batch"),
            ("semihard", "squared", 2.0, "tensor cores"),
            ("semihard", "squared", 0.0, "small batch"),
            ("semihard", "euclidean", 1.0, "small batch"),
        ],
    )
    def test_exact_ties_follow_the_definition(self, triplets, distance, margin):
        tensors = make_integer_batch(9, 2 if distance == "squared" else 1)
        options = {"margin": margin, "triplets": triplets, "distance": distance, "reduction": "mean"}
        assert_accurate(batch_all_triplet_loss, **tensors, return_stats=True, **options)

    @pytest.mark.gpu
    @parametrize_triplets
    def test_triplet_counts_above_int32_are_exact(self, triplets):
        options = {"margin": 8.0, "triplets": triplets, "distance": "squared", "return_stats": True}
        result = assert_accurate(batch_all_triplet_loss, **make_integer_batch(4096, 16, 2), **options)
        assert sum(result.outputs[-3:]) == 4096 * 2047 * 2048


class TestSemiHard:
    def test_exact_ties_select_the_lowest_index(self, tiles):
        """With tiny tiles, the 21 candidates span two tiles."""
        tensors = make_integer_batch(4, 2) | rename_to_bank(make_integer_batch(21, 2))
        assert_accurate(semi_hard_triplet_loss, **tensors, distance="squared", margin=2.0)

    @pytest.mark.parametrize(
        ("negatives", "expected_index"),
        [([1.0, 5.0, 3.0, -3.0], 2), ([2.0, 4.0, -2.0, 1.0], 1), ([1.0, -2.0, 0.5, 2.0], 1)],
        ids=["nearest farther negative", "equal distance is not farther", "fallback to the farthest negative"],
    )
    def test_selected_negative(self, negatives, expected_index):
        bank = {"ref_embeddings": make_leaf([[x] for x in [*negatives, 2.0]]), "ref_labels": torch.arange(5)}
        result = assert_accurate(semi_hard_triplet_loss, make_leaf([[0.0]]), torch.tensor([4]), margin=9.0, **bank)
        assert result.gradients["ref_embeddings"].flatten().nonzero().flatten().tolist() == [expected_index, 4]

    @pytest.mark.gpu
    def test_two_classes_of_2048_rows(self):
        assert_accurate(semi_hard_triplet_loss, **make_integer_batch(4096, 16, 2), distance="squared", margin=8.0)


class TestContrastive:
    @parametrize_path_cases(
        ("squared", "reduction", "path"),
        [
            (True, "balanced", "small batch"),
            (True, "balanced_nonzero", "tensor cores"),
            (False, "balanced", "tensor cores"),
            (False, "balanced_nonzero", "small batch"),
        ],
    )
    def test_margin_and_positive_margin(self, squared, reduction):
        options = {"margin": 7.0, "positive_margin": 6.0, "squared": squared, "reduction": reduction}
        assert_accurate(batch_contrastive_loss, **sample_unambiguous(make_small_unbalanced_batch, **options))

    @parametrize_all_pairs_path
    def test_duplicate_has_cosine_distance_zero_and_is_not_counted(self):
        tensors = {"embeddings": make_leaf(torch.randn(4, 19).repeat(2, 1)), "labels": torch.arange(8) % 2}
        assert_accurate(batch_contrastive_loss, **tensors, distance="cosine", reduction="balanced_nonzero")

    @parametrize_all_pairs_path
    def test_pair_exactly_at_its_margin_is_not_counted(self):
        embeddings, labels = make_leaf([[0.0], [2.0], [3.0], [-4.0], [5.0]]), torch.tensor([0, 0, 1, 0, 1])
        options = {"margin": 3.0, "positive_margin": 2.0, "squared": False, "reduction": "balanced_nonzero"}
        assert_accurate(batch_contrastive_loss, embeddings, labels, **options)


class TestSupCon:
    @parametrize_path_cases(
        ("temperature", "path"),
        [*itertools.product([1e-30, 5], PATHS), (1e-8, "tensor cores"), (0.01, "small batch"), (0.07, "small batch")],
    )
    def test_temperature_range(self, temperature):
        assert_accurate(supcon_loss, **make_small_unbalanced_batch(), temperature=temperature)

    def test_temperature_whose_inverse_overflows_float32_gives_nan(self):
        assert supcon_loss(**make_small_unbalanced_batch(), temperature=1e-40).isnan()

    @parametrize_all_pairs_path
    def test_anchors_without_positives_have_zero_loss_under_a_stride_0_grad_output(self):
        tensors = make_small_unbalanced_batch()
        terms = assert_accurate(supcon_loss, **tensors, reduction="none", objective=torch.sum).loss
        assert torch.equal(terms == 0, tensors["labels"] >= 2)

    @parametrize_all_pairs_path
    def test_near_zero_loss_keeps_relative_accuracy(self):
        views = torch.randn(4, 19).repeat(2, 1) + 0.2 * torch.randn(8, 19)
        assert assert_accurate(supcon_loss, make_leaf(views), torch.arange(8) % 4, temperature=0.05).loss < 0.05

    def test_identical_rows_give_the_log_of_the_candidate_count(self):
        assert_close(supcon_loss(**make_batch(transform=lambda rows: rows[:1].expand_as(rows))), math.log(8))


@parametrize_loss(*LOSSES)
@pytest.mark.parametrize("labels", [[0, 1, 2], [7, 7, 7], [0]], ids=["no positives", "no negatives", "one row"])
def test_batch_without_triplets(loss, labels):
    options = {batch_all_triplet_loss: {"return_stats": True}, batch_contrastive_loss: {"margin": 10.0}}.get(loss, {})
    result = assert_accurate(loss, make_leaf(torch.randn(len(labels), 19)), torch.tensor(labels), **options)
    if loss in TRIPLET_LOSSES:
        assert_all_zero(result)


@parametrize_loss(*TRIPLET_LOSSES)
def test_mean_over_no_nonzero_terms_is_zero(loss):
    embeddings, labels = make_leaf([[0.0], [1.0], [100.0], [101.0]]), torch.tensor([0, 0, 1, 1])
    assert_all_zero(evaluate_loss(loss, embeddings, labels, reduction="mean_nonzero"))


@parametrize_covering_set([batch_all_triplet_loss, supcon_loss])
def test_large_and_negative_int64_labels(loss):
    tensors = sample_unambiguous(functools.partial(make_batch, class_count=5), **choose_test_margin(loss))
    label_values = torch.tensor([2**62, 2**62 + 1, 2**62 + 2**32, -1, -100])
    assert_accurate(loss, **tensors | {"labels": label_values[tensors["labels"]]})


@pytest.mark.parametrize(
    ("labels", "ref_labels"),
    [
        (torch.tensor([1, 0, -3, 2**53 + 1]), torch.tensor([1.0, -0.0, -3.0, 2.0**53], dtype=torch.float64)),
        (torch.tensor([1.0, 0.0, -3.0, 1.5], dtype=torch.float16), torch.tensor([1, 0, -3, 2], dtype=torch.int8)),
        (torch.tensor([0.5, math.inf, -0.0, 0.1]), torch.tensor([0.5, math.inf, 0.0, 0.1], dtype=torch.float64)),
        torch.tensor([[1e300, -1e300, 1 + 1e-12, 1], [1e300, -1e300, 1 + 1e-12, 2e300]], dtype=torch.float64).unbind(),
    ],
    ids=["int64 and float64", "float16 and int8", "float32 and float64", "outside float32's range"],
)
def test_labels_are_compared_by_value(labels, ref_labels):
    """The first three elements of `labels` and `ref_labels` are equal, and the last ones differ."""
    tensors, device = make_batch(4) | make_bank(4), torch.get_default_device()
    class_indices = {"labels": torch.arange(4), "ref_labels": torch.tensor([0, 1, 2, 4])}
    expected = evaluate_loss(reference.supcon_loss, **tensors | class_indices)
    tensors |= {"labels": labels.to(device), "ref_labels": ref_labels.to(device)}
    assert_agree(assert_accurate(supcon_loss, **tensors), expected)


@parametrize_loss(*LOSSES)
@parametrize_invalid_arguments(
    {
        "embeddings: 1-D": lambda: {"embeddings": torch.randn(9)},
        "labels: too short": lambda: {"labels": torch.arange(8)},
        "labels: one-hot": lambda: {"labels": torch.eye(9)},
        "labels: complex": lambda: {"labels": torch.zeros(9, dtype=torch.complex64)},
        "reduction: unknown": lambda: {"reduction": "average"},
        "ref_labels: missing": lambda: make_bank(45) | {"ref_labels": None},
        "ref_embeddings: different dim": lambda: make_bank(45, 18),
        "ref_offset: negative": lambda: make_bank(45) | {"ref_offset": -1},
    }
)
def test_error_names_the_invalid_argument(loss, name, change):
    with raises_argument_error(name):
        loss(**make_batch() | change())


@pytest.mark.parametrize(
    ("loss", "name", "value"),
    [
        *((loss, "distance", "manhattan") for loss in MARGIN_LOSSES),
        *((loss, "margin", math.nan) for loss in MARGIN_LOSSES),
        *((loss, "reduction", "none") for loss in MARGIN_LOSSES),
        (batch_all_triplet_loss, "margin", -0.1),
        (batch_all_triplet_loss, "triplets", "easy"),
        (batch_contrastive_loss, "positive_margin", math.inf),
        (supcon_loss, "temperature", 0.0),
    ],
)
def test_error_names_the_invalid_option(loss, name, value):
    with raises_argument_error(name):
        loss(**make_batch(), **{name: value})
