"""`TripletMarginMiner` and `PairMarginMiner`, followed by their loss, match pytorch-metric-learning's."""

import contextlib
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss.integrations import NotFusedWarning
from tests.support.all_pairs import force_tensor_core_path

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning.distances import CosineSimilarity, LpDistance

from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    LABELS,
    MEAN,
    NONZERO,
    PAIR_MINER,
    SUM,
    TRIPLET_MINER,
    assert_falls_back,
    assert_matches_original,
    make_embeddings,
    make_memory,
    make_module,
    make_step,
    originals,
)

TRIPLET_TYPES = ["all", "hard", "semihard", "easy"]
SQUARED = LpDistance(normalize_embeddings=False, power=2)
DISTANCES = [LpDistance(), SQUARED, CosineSimilarity()]


@pytest.mark.parametrize("triplets", TRIPLET_TYPES)
def test_triplet_miner_with_a_smaller_margin_than_the_loss(triplets):
    miner_settings = {"margin": 0.2, "type_of_triplets": triplets}
    step = make_step("TripletMarginLoss", TRIPLET_MINER, miner_settings=miner_settings, margin=0.6)
    assert assert_matches_original(step, make_embeddings()) > 0


@pytest.mark.parametrize("triplets", TRIPLET_TYPES)
def test_triplets_exactly_at_the_miner_margin(triplets):
    embeddings = torch.tensor([[0.0], [1.0], [2.0], [-1.0], [4.0]])  # d_an - d_ap is 0 and 3 for anchor 0
    miner_settings = {"margin": 3.0, "type_of_triplets": triplets, "distance": SQUARED}
    options = {"margin": 20.0, "distance": SQUARED, "reducer": MEAN, "miner_settings": miner_settings}
    assert assert_matches_original(
        make_step("TripletMarginLoss", TRIPLET_MINER, [0, 0, 1, 1, 2], **options), embeddings
    )


def test_pairs_exactly_at_the_miner_margins():
    embeddings = torch.tensor([[0.0], [1.0], [2.0], [-1.0], [4.0]])
    miner_settings = {"pos_margin": 1.0, "neg_margin": 4.0, "distance": SQUARED}
    options = {"neg_margin": 20.0, "distance": SQUARED, "reducer": MEAN, "miner_settings": miner_settings}
    assert assert_matches_original(make_step("ContrastiveLoss", PAIR_MINER, [0, 0, 1, 1, 2], **options), embeddings)


@pytest.mark.parametrize("reducer", [MEAN, NONZERO])
@pytest.mark.parametrize(
    ("name", "miner", "miner_settings"),
    [
        ("TripletMarginLoss", TRIPLET_MINER, {"margin": -3.0}),
        ("TripletMarginLoss", TRIPLET_MINER, {"margin": 3.0, "type_of_triplets": "easy"}),
        ("ContrastiveLoss", PAIR_MINER, {"pos_margin": 3.0, "neg_margin": 0.0}),
        ("CircleLoss", "MultiSimilarityMiner", {"epsilon": -3.0}),
    ],
)
def test_nothing_mined_gives_zero(name, miner, miner_settings, reducer):
    step = make_step(name, miner, miner_settings=miner_settings, reducer=reducer)
    assert assert_matches_original(step, make_embeddings()) == 0


@settings(max_examples=12)
@given(
    labels=st.lists(st.integers(0, 2), min_size=5, max_size=9),
    triplets=st.sampled_from([*TRIPLET_TYPES, None]),  # None selects `PairMarginMiner`
    margins=st.tuples(*[st.sampled_from([0.0, 0.3, 0.7, 1.3])] * 2),
    miner_margins=st.tuples(*[st.sampled_from([-0.2, 0.1, 0.5, 1.1])] * 2),
    loss_settings=st.fixed_dictionaries(
        {"distance": st.sampled_from(DISTANCES), "reducer": st.sampled_from([MEAN, NONZERO, SUM])}
    ),
    use_queue=st.booleans(),
    use_tensor_cores=st.booleans(),
)
def test_random_settings(labels, triplets, margins, miner_margins, loss_settings, use_queue, use_tensor_cores):
    def run_step(library, embeddings, queued_embeddings):
        label_tensor, distance = torch.tensor(labels), loss_settings["distance"]
        if triplets is None:
            loss = library.ContrastiveLoss(*margins, **loss_settings)
            miner = library.PairMarginMiner(*miner_margins, distance=distance)
        else:
            loss = library.TripletMarginLoss(margins[0], **loss_settings)
            miner = library.TripletMarginMiner(miner_margins[0], triplets, distance=distance)
        if not use_queue:
            return loss(embeddings, label_tensor, miner(embeddings, label_tensor))
        memory = make_memory(library, loss, embeddings.dtype, miner)
        return memory(queued_embeddings, torch.tensor([0, 1, 0])) + memory(embeddings, label_tensor)

    torch.manual_seed(0)
    with force_tensor_core_path() if use_tensor_cores else contextlib.nullcontext():
        assert_matches_original(run_step, make_embeddings(len(labels)), make_embeddings(3))


def test_mined_triplets_ignore_triplets_per_anchor():
    assert assert_matches_original(
        make_step("TripletMarginLoss", TRIPLET_MINER, triplets_per_anchor=1), make_embeddings()
    )


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize(("miner", "arguments"), [(TRIPLET_MINER, (0.5, "semihard")), (PAIR_MINER, (0.4, 0.9))])
def test_indices_that_are_read_match_original(miner, arguments, distance):
    embeddings, labels = make_embeddings() / 3, torch.tensor(LABELS)
    expected, actual = (
        getattr(library, miner)(*arguments, distance=distance)(embeddings, labels) for library in (originals, fused)
    )
    assert len(actual) == len(expected) and len(expected.positives) > 0
    with pytest.warns(NotFusedWarning, match=f"{miner} runs .* are read"):
        torch.testing.assert_close(actual._asdict(), expected._asdict())
    assert type(pickle.loads(pickle.dumps(actual))) is type(expected)


def test_miner_settings_are_those_at_mining_time():
    def run_step(library, embeddings):
        labels, miner = torch.tensor(LABELS), make_module(library, TRIPLET_MINER)
        triplets = miner(embeddings, labels)
        miner.margin, miner.type_of_triplets, miner.distance.power = 1.0, "easy", 2
        return library.TripletMarginLoss(0.5)(embeddings, labels, triplets)

    assert assert_matches_original(run_step, make_embeddings()) > 0


@pytest.mark.parametrize(
    ("name", "miner", "options", "reason"),
    [
        ("TripletMarginLoss", TRIPLET_MINER, {"distance": CosineSimilarity()}, "differs from TripletMarginMiner's"),
        ("ContrastiveLoss", PAIR_MINER, {"distance": LpDistance(normalize_embeddings=False)}, "its distance differs"),
        ("TripletMarginLoss", TRIPLET_MINER, {"swap": True}, "swap"),
        ("TripletMarginLoss", PAIR_MINER, {}, "not fused with PairMarginMiner"),
        ("ContrastiveLoss", TRIPLET_MINER, {}, "not fused with TripletMarginMiner"),
        ("NormalizedSoftmaxLoss", TRIPLET_MINER, {}, "its triplets are read"),
    ],
)
def test_unsupported_combination_falls_back(name, miner, options, reason):
    assert_falls_back(reason, make_step(name, miner, **options), make_embeddings())
