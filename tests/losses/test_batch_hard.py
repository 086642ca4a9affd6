"""Tests of the results, options and argument checks of `batch_hard_triplet_loss` and `mine_batch_hard`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import batch_hard_triplet_loss, mine_batch_hard, nn, reference
from fusedloss.types import ANCHOR_REDUCTIONS, DISTANCES
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    assert_identical,
    evaluate_loss,
    use_deterministic_algorithms,
)
from tests.support.inputs import (
    BADLY_SCALED_INPUTS,
    LAYOUT_STRATEGY,
    apply_layout,
    make_bank,
    make_gpu_param,
    make_labeled_batch,
    make_leaf,
    parametrize_dtype,
    parametrize_invalid_arguments,
    raises_argument_error,
)
from tests.support.mining import assert_accurate_as_mined
from tests.support.paths import force_batch_hard_miner

# With the `tiles` fixture, "default" and "h100" select the direct miner for small inputs, and "tiny" a tensor-core one.
parametrize_miner = pytest.mark.parametrize("miner", ["direct", "sorted"])


def make_batch_with_lone_anchors():
    """Return overlapping clusters, so that only some terms are active. Rows 4 and 36 are alone in their classes."""
    noise, labels = make_labeled_batch()
    embeddings = noise + 1.2 * torch.randn(5, 19)[labels]
    labels[[4, 36]] = torch.tensor([7, 8])
    return make_leaf(embeddings), labels


class TestWorkedExample:
    @pytest.fixture
    def batch(self):
        return make_leaf([[0], [2], [3], [7], [8.5], [8.625]]), torch.tensor([0, 0, 1, 1, 1, 2])

    def test_mined_indices(self, batch):
        positive, negative = mine_batch_hard(*batch)
        assert_close(positive, [1, 0, 4, 2, 2, -1])
        assert_close(negative, [2, 2, 1, 5, 5, 4])

    @pytest.mark.parametrize(("lone_anchors", "expected"), [("skip", 3.95), ("zero", 3.520833)])
    def test_loss(self, batch, lone_anchors, expected):
        assert_close(assert_accurate_as_mined(*batch, margin=1.5, lone_anchors=lone_anchors).loss, expected)

    def test_stats(self, batch):
        _, stats = batch_hard_triplet_loss(*batch, margin=0.3, return_stats=True)
        assert_close(stats.valid, 5)
        assert_close(stats.active, 4)
        assert_close(stats.positive_distance, 3.8)
        assert_close(stats.negative_distance, 1.35)


@pytest.mark.parametrize(
    ("tiles", "distance", "dtype", "row_count"),
    [  # every pair of values of the first three occurs
        ("default", "euclidean", torch.bfloat16, 37),
        ("default", "squared", torch.float16, 37),
        ("default", "cosine", torch.float32, 37),
        ("tiny", "euclidean", torch.float32, 37),  # above `sort_max_compared_rows`
        ("tiny", "squared", torch.bfloat16, 18),
        ("tiny", "cosine", torch.float16, 18),
        ("h100", "euclidean", torch.float16, 11),
        ("h100", "squared", torch.float32, 11),
        ("h100", "cosine", torch.bfloat16, 11),
    ],
    indirect=["tiles"],
    ids=str,
)
def test_matches_reference_for_each_distance_and_dtype(tiles, distance, dtype, row_count):
    assert_accurate_as_mined(*make_labeled_batch(row_count, dtype=dtype), distance=distance)


@pytest.mark.parametrize("distance", DISTANCES)
def test_normalize_matches_reference(distance):
    embeddings, labels = make_labeled_batch(21)
    embeddings = make_leaf(embeddings * torch.rand(21, 1).add(0.1))
    assert_accurate_as_mined(embeddings, labels, distance=distance, normalize=True)


@pytest.mark.parametrize(
    ("reduction", "soft", "lone_anchors"),
    [  # every pair of values occurs
        ("mean", False, "zero"),
        ("mean", True, "skip"),
        ("mean_nonzero", False, "skip"),
        ("mean_nonzero", True, "zero"),
        ("sum", False, "zero"),
        ("sum", True, "skip"),
        ("none", False, "skip"),
        ("none", True, "zero"),
    ],
)
def test_option_combinations_match_reference(reduction, soft, lone_anchors):
    options = {"reduction": reduction, "soft": soft, "lone_anchors": lone_anchors, "return_stats": True}
    result = assert_accurate_as_mined(*make_batch_with_lone_anchors(), grad_output=3.0, **options)
    _, valid_count, active_count, _, _ = result.outputs
    assert active_count == valid_count if soft else 0 < active_count < valid_count


@pytest.mark.parametrize(
    ("row_count", "dim", "class_count", "dtype"),
    [
        (3, 1, 2, torch.float32),
        (16, 7, 4, torch.bfloat16),
        (12, 2050, 3, torch.float32),
        (130, 8, 2, torch.bfloat16),
        *(
            make_gpu_param(*size, dtype)
            for size in [(64, 2048, 16), (256, 512, 64), (1001, 129, 10), (16_384, 128, 4096), (32_768, 512, 8192)]
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
    ids=str,
)
def test_matches_reference_at_each_size(row_count, dim, class_count, dtype):
    assert_accurate_as_mined(*make_labeled_batch(row_count, dim, class_count, dtype=dtype))


@parametrize_dtype
@settings(max_examples=4)
@given(
    row_count=st.integers(8, 70),
    dim=st.integers(3, 70),
    class_count=st.integers(2, 6),
    ref_row_count=st.none() | st.integers(8, 70),
    layout_pair=st.tuples(LAYOUT_STRATEGY, LAYOUT_STRATEGY),
    options=st.fixed_dictionaries(
        {
            "margin": st.sampled_from([0.3, 2]),
            "soft": st.booleans(),
            "lone_anchors": st.sampled_from(["skip", "zero"]),
            "reduction": st.sampled_from(ANCHOR_REDUCTIONS),
            "return_stats": st.booleans(),
            "distance": st.sampled_from(DISTANCES),
            "normalize": st.booleans(),
        }
    ),
)
def test_random_shapes_strides_and_options_match_reference(
    dtype, row_count, dim, class_count, ref_row_count, layout_pair, options
):
    torch.manual_seed(0)
    batch = map(apply_layout, make_labeled_batch(row_count, dim, class_count, dtype=dtype), layout_pair)
    bank = make_bank(ref_row_count, dim, class_count, dtype=dtype) if ref_row_count else {}
    bank = {name: apply_layout(tensor, layout_pair[1]) for name, tensor in bank.items()}
    assert_accurate_as_mined(*batch, **bank, **options)


def test_unreduced_loss_accepts_grad_output_with_stride_0():
    assert_accurate_as_mined(*make_labeled_batch(21), reduction="none", objective=torch.sum)


@pytest.mark.parametrize(
    ("labels", "reduction"),
    [
        *(([], reduction) for reduction in ANCHOR_REDUCTIONS),
        ([0, 1, 2, 3, 4], "mean"),
        ([0, 1, 2, 3, 4], "none"),
        ([7, 7, 7, 7, 7], "mean_nonzero"),
        ([7, 7, 7, 7, 7], "sum"),
        ([0], "mean"),
    ],
    ids=str,
)
def test_batch_without_triplets_gives_zero(labels, reduction):
    batch = make_leaf(torch.randn(len(labels), 19)), torch.tensor(labels, dtype=torch.int64)
    assert_all_zero(evaluate_loss(batch_hard_triplet_loss, *batch, reduction=reduction, return_stats=True))


@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 4], [7, 7, 7, 7, 7], [0]], ids=str)
def test_lone_anchors_zero_still_requires_a_negative(labels):
    batch = make_leaf(torch.randn(len(labels), 19)), torch.tensor(labels)
    assert_accurate_as_mined(*batch, margin=10.0, lone_anchors="zero", return_stats=True)


def test_mean_nonzero_without_active_terms_is_zero():
    batch = make_leaf([[0.0], [1.0], [100.0], [101.0]]), torch.tensor([0, 0, 1, 1])
    assert_all_zero(evaluate_loss(batch_hard_triplet_loss, *batch, reduction="mean_nonzero"))


@pytest.mark.parametrize("separation", [0.0, 1e-4], ids=["duplicates", "1e-4 apart"])
@pytest.mark.parametrize("near_side", ["positive", "negative"])
def test_nearly_equal_rows_match_reference(separation, near_side):
    embeddings = torch.randn(10, 19).repeat_interleave(2, 0) + separation * torch.randn(20, 19)
    labels = torch.arange(20) // 2 if near_side == "positive" else torch.arange(20) % 4
    assert_accurate_as_mined(make_leaf(embeddings), labels, margin=10.0, return_stats=True)


@pytest.mark.parametrize(
    ("distance", "dtype"),
    [("euclidean", torch.float32), ("squared", torch.float16), ("cosine", torch.float32), ("cosine", torch.bfloat16)],
    ids=str,
)
def test_identical_rows_give_the_margin_and_zero_gradient(distance, dtype):
    embeddings = make_leaf(torch.randn(1, 19).repeat(12, 1), dtype)
    result = evaluate_loss(batch_hard_triplet_loss, embeddings, torch.arange(12) % 3, margin=0.25, distance=distance)
    assert_close(result.loss, 0.25)
    assert_close(result.gradients["embeddings"], torch.zeros(12, 19))


@pytest.mark.parametrize(("dtype", "transform", "scale"), BADLY_SCALED_INPUTS)
class TestBadlyScaledRows:
    @parametrize_miner
    def test_small_batch_matches_reference(self, miner, dtype, transform, scale):
        embeddings, labels = make_labeled_batch(21)
        with force_batch_hard_miner(miner):
            assert_accurate_as_mined(make_leaf(transform(embeddings), dtype), labels, return_stats=True)

    @pytest.mark.gpu
    def test_large_batch_matches_reference(self, dtype, transform, scale):
        embeddings, labels = make_labeled_batch(8192, 128, 512)
        assert_accurate_as_mined(make_leaf(transform(embeddings), dtype), labels, reduction="sum")


@parametrize_miner
@pytest.mark.parametrize(
    ("row", "options"),
    [
        pytest.param(0, {"reduction": "mean_nonzero"}, id="anchor, mean_nonzero"),
        pytest.param(36, {}, id="lone anchor, mean"),  # it is only ever a negative
        pytest.param(36, {"soft": True, "distance": "cosine"}, id="lone anchor, soft cosine"),
    ],
)
def test_one_nan_gives_nan_loss(miner, row, options):
    embeddings, labels = make_batch_with_lone_anchors()
    embeddings.detach()[row, 18] = math.nan
    with force_batch_hard_miner(miner):
        assert batch_hard_triplet_loss(embeddings, labels, **options).isnan()


@parametrize_miner
@pytest.mark.parametrize("pairing", [{"distance": "cosine"}, {"normalize": True}], ids=str)
def test_zero_row_normalizes_to_zero_and_has_zero_gradient(miner, pairing):
    embeddings, labels = make_labeled_batch(21)
    embeddings.detach()[5] = 0
    with force_batch_hard_miner(miner):
        assert not assert_accurate_as_mined(embeddings, labels, **pairing).gradients["embeddings"][5].any()


def test_result_does_not_depend_on_label_values():
    embeddings, labels = make_labeled_batch(21)
    expected = evaluate_loss(batch_hard_triplet_loss, embeddings, labels)
    # Beyond float64's precision, equal in the low 32 bits, and containing the common sentinels -1 and -100.
    for mapped_labels in labels + 2**62, labels << 32, -labels, labels - 100:
        assert_agree(evaluate_loss(batch_hard_triplet_loss, embeddings, mapped_labels), expected)


def test_soft_margin_does_not_overflow():
    batch = make_leaf([[0.0], [200.0], [1.0], [201.0]]), torch.tensor([0, 0, 1, 1])
    assert_close(assert_accurate_as_mined(*batch, soft=True, margin=0.0).loss, 199.0)


def test_soft_margin_is_accurate_for_terms_near_zero():
    batch = make_leaf([[0.0], [1.0], [21.0], [22.0]]), torch.tensor([0, 0, 1, 1])
    assert_accurate_as_mined(*batch, soft=True, margin=0.0)


class TestRefEmbeddings:
    @pytest.mark.parametrize(("tiles", "distance"), [("default", "euclidean"), ("tiny", "cosine")], indirect=["tiles"])
    def test_candidates_come_from_ref_embeddings(self, tiles, distance):
        assert_accurate_as_mined(*make_labeled_batch(19, class_count=6), **make_bank(29), distance=distance)

    @pytest.mark.parametrize(("tiles", "offset"), [("default", 0), ("tiny", 7), ("h100", 12)], indirect=["tiles"])
    def test_ref_offset_excludes_the_anchor_from_its_positives(self, tiles, offset):
        rows, labels = make_labeled_batch(29, class_count=20)
        anchors = slice(offset, offset + 17)
        assert_accurate_as_mined(
            make_leaf(rows[anchors]), labels[anchors], ref_embeddings=rows, ref_labels=labels, ref_offset=offset
        )

    @pytest.mark.parametrize("copy", [lambda labels: labels, torch.clone], ids=["same labels tensor", "cloned labels"])
    def test_no_row_is_excluded_without_ref_offset(self, copy):
        embeddings, labels = make_labeled_batch(9, class_count=9)
        bank = {"ref_embeddings": make_leaf(torch.randn(9, 19)), "ref_labels": copy(labels)}
        assert_close(mine_batch_hard(embeddings, labels, **bank)[0], torch.arange(9))
        assert_accurate_as_mined(embeddings, labels, **bank)

    def test_batch_as_its_ref_embeddings_equals_batch_alone(self):
        def compute_loss(embeddings, labels):
            bank = {"ref_embeddings": embeddings, "ref_labels": labels, "ref_offset": 0}
            return batch_hard_triplet_loss(embeddings, labels, **bank)

        assert_accurate(compute_loss, *make_batch_with_lone_anchors(), reference_fn=reference.batch_hard_triplet_loss)

    def test_module_accepts_ref_offset(self):
        bank = make_bank(12, class_count=8) | {"ref_offset": 3}
        batch = bank["ref_embeddings"][3:8].detach(), bank["ref_labels"][3:8]
        module = nn.BatchHardTripletLoss()
        assert_accurate(module.forward, *batch, reference_fn=reference.batch_hard_triplet_loss, **bank)

    def test_empty_ref_embeddings_give_zero(self):
        assert_all_zero(evaluate_loss(batch_hard_triplet_loss, *make_labeled_batch(), **make_bank(0)))

    @pytest.mark.parametrize("miner", ["direct", "single pass", "sorted"])
    def test_one_nan_in_ref_embeddings_gives_nan_loss(self, miner):
        bank = make_bank(45)
        bank["ref_embeddings"].detach()[30, 2] = math.nan
        with force_batch_hard_miner(miner):
            assert batch_hard_triplet_loss(*make_labeled_batch(9), **bank).isnan()

    @pytest.mark.parametrize(
        ("anchor_count", "ref_row_count", "dim"),
        [(3, 2500, 8), make_gpu_param(64, 55_000, 128), make_gpu_param(700, 55_000, 128)],
    )
    def test_few_anchors_against_many_ref_embeddings(self, anchor_count, ref_row_count, dim):
        assert_accurate_as_mined(*make_labeled_batch(anchor_count, dim, 64), **make_bank(ref_row_count, dim, 1000))


@pytest.mark.parametrize("get_view", [lambda tensor: tensor, lambda tensor: tensor.data], ids=["in place", "via .data"])
@pytest.mark.parametrize(("tiles", "distance"), [("default", "cosine"), ("tiny", "euclidean")], indirect=["tiles"])
def test_ref_embeddings_without_gradient_may_be_overwritten_before_backward(tiles, distance, get_view):
    embeddings, labels = make_labeled_batch(9, class_count=6)
    ref_embeddings, ref_labels = (tensor.detach() for tensor in make_labeled_batch(45))

    def compute_loss_and_overwrite(embeddings, labels):
        bank = {"ref_embeddings": ref_embeddings.clone(), "ref_labels": ref_labels.clone()}
        loss = batch_hard_triplet_loss(embeddings, labels, distance=distance, **bank)
        for tensor in bank.values():
            get_view(tensor).fill_(3)
        return loss

    def compute_reference_loss(embeddings, labels):
        bank = {"ref_embeddings": ref_embeddings.to(embeddings.dtype), "ref_labels": ref_labels}
        return reference.batch_hard_triplet_loss(embeddings, labels, distance=distance, **bank)

    assert_accurate(compute_loss_and_overwrite, embeddings, labels, reference_fn=compute_reference_loss)


@pytest.mark.parametrize("row_count", [37, make_gpu_param(8192)])
def test_deterministic_mode_is_bitwise_reproducible_when_many_anchors_mine_one_row(row_count):
    embeddings, labels = make_labeled_batch(row_count, class_count=2)
    embeddings.detach()[0] = 0  # the nearest row to most others
    with use_deterministic_algorithms():
        first, second = (evaluate_loss(batch_hard_triplet_loss, embeddings, labels) for _ in range(2))
    assert_identical(first, second)
    assert_agree(first, assert_accurate_as_mined(embeddings, labels))


@pytest.mark.parametrize("function", [batch_hard_triplet_loss, mine_batch_hard], ids=["loss", "miner"])
@parametrize_invalid_arguments(
    {
        "embeddings: one dimension": lambda: {"embeddings": torch.randn(37)},
        "embeddings: three dimensions": lambda: {"embeddings": torch.randn(37, 2, 19)},
        "labels: too short": lambda: {"labels": torch.arange(36)},
        "labels: one-hot": lambda: {"labels": torch.eye(37)},
        "distance: unknown": lambda: {"distance": "manhattan"},
        "ref_labels: missing": lambda: make_bank(45) | {"ref_labels": None},
        "ref_labels: too short": lambda: make_bank(45) | {"ref_labels": torch.arange(44)},
        "ref_embeddings: missing": lambda: make_bank(45) | {"ref_embeddings": None},
        "ref_embeddings: different dim": lambda: make_bank(45, 18),
        "ref_offset: without ref_embeddings": lambda: {"ref_offset": 3},
        "ref_offset: negative": lambda: make_bank(45) | {"ref_offset": -1},
        "ref_offset: fewer candidates than anchors": lambda: make_bank(5) | {"ref_offset": 0},
    }
)
def test_error_names_invalid_argument(function, name, change):
    embeddings, labels = make_labeled_batch()
    with raises_argument_error(name):
        function(**{"embeddings": embeddings, "labels": labels} | change())


@pytest.mark.parametrize("name", ["reduction", "lone_anchors"])
def test_error_names_option_with_unknown_value(name):
    with raises_argument_error(name):
        batch_hard_triplet_loss(*make_labeled_batch(), **{name: "other"})
