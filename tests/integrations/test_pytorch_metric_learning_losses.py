"""The losses give the values and gradients of pytorch-metric-learning's."""

import pytest
import torch

from tests.support.accuracy import assert_close, compile_fullgraph

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import losses
from pytorch_metric_learning.distances import CosineSimilarity, DotProductSimilarity, LpDistance

from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    FUSED_LOSSES,
    HARD_MINER,
    LABELS,
    MEAN,
    MINED_LOSSES,
    NONZERO,
    PAIR_LOSSES,
    SIMILARITY_MINER,
    SUM,
    assert_matches_original,
    make_embeddings,
    make_module,
    make_step,
    originals,
    parametrize_fused_losses,
)


@pytest.mark.parametrize(
    ("name", "miner"),
    [
        *FUSED_LOSSES,
        *((name, HARD_MINER) for name in PAIR_LOSSES[1:]),
        ("ArcFaceLoss", None),
        ("CosFaceLoss", HARD_MINER),
        ("NormalizedSoftmaxLoss", None),
    ],
)
def test_default_settings_match_original(name, miner):
    loss = assert_matches_original(make_step(name, miner), make_embeddings())
    assert loss > 0
    assert loss.dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "miner", "settings"),
    [
        ("TripletMarginLoss", None, {"margin": 0.3, "distance": CosineSimilarity(), "reducer": MEAN}),
        ("TripletMarginLoss", None, {"distance": LpDistance(normalize_embeddings=False, power=2), "reducer": SUM}),
        (
            "TripletMarginLoss",
            HARD_MINER,
            {"swap": True, "distance": DotProductSimilarity(normalize_embeddings=True), "reducer": MEAN},
        ),
        (
            "TripletMarginLoss",
            HARD_MINER,
            {"smooth_loss": True, "distance": LpDistance(normalize_embeddings=False)},
        ),
        ("ContrastiveLoss", None, {"pos_margin": 0.8, "neg_margin": 0.1, "distance": CosineSimilarity()}),
        ("ContrastiveLoss", None, {"pos_margin": 1.2, "neg_margin": 1.4, "reducer": MEAN}),
        ("ContrastiveLoss", None, {"reducer": SUM, "distance": LpDistance(power=2)}),
        ("SupConLoss", None, {"temperature": torch.nn.Parameter(torch.tensor(0.3)), "reducer": MEAN}),
        ("SupConLoss", HARD_MINER, {"temperature": torch.nn.Parameter(torch.tensor(0.3)), "reducer": SUM}),
        ("NTXentLoss", None, {"temperature": 0.5, "reducer": SUM}),
        ("NTXentLoss", None, {"reducer": NONZERO}),
        ("MultiSimilarityLoss", SIMILARITY_MINER, {"reducer": SUM}),
        ("MultiSimilarityLoss", SIMILARITY_MINER, {"alpha": 3, "beta": 20, "base": 0.2, "reducer": NONZERO}),
        ("CircleLoss", None, {"margin": 0.25, "gamma": 30, "reducer": MEAN}),
        ("CircleLoss", SIMILARITY_MINER, {"gamma": 5, "reducer": MEAN}),
        ("ArcFaceLoss", HARD_MINER, {"margin": 1.0, "scale": 8, "reducer": SUM}),
        ("CosFaceLoss", None, {"margin": 0.2, "scale": 8, "reducer": SUM}),
        ("NormalizedSoftmaxLoss", HARD_MINER, {"temperature": 0.3, "distance": CosineSimilarity(), "reducer": SUM}),
    ],
)
def test_custom_settings_match_original(name, miner, settings):
    assert assert_matches_original(make_step(name, miner, **settings), make_embeddings()) > 0


@parametrize_fused_losses
def test_ref_embeddings_match_original(name, miner):
    assert_matches_original(make_step(name, miner, [0, 1, 5], LABELS), make_embeddings(3), make_embeddings())


@pytest.mark.parametrize(("name", "miner"), [("NTXentLoss", None), *MINED_LOSSES])
def test_labels_as_ref_labels_include_the_diagonal(name, miner):
    assert_matches_original(make_step(name, miner), make_embeddings(), make_embeddings())


@pytest.mark.parametrize(("name", "miner"), [("SupConLoss", None), *MINED_LOSSES])
def test_embeddings_as_ref_emb_include_the_diagonal(name, miner):
    assert_matches_original(lambda library, x: make_step(name, miner)(library, x, x), make_embeddings())


@pytest.mark.parametrize(
    ("anchor_count", "ref_count", "distance"), [(8, 3, None), (3, 8, CosineSimilarity()), (8, 8, None)]
)
def test_swap_measures_between_references(anchor_count, ref_count, distance):
    labels, ref_labels = LABELS[:anchor_count], LABELS[:ref_count]
    step = make_step("TripletMarginLoss", HARD_MINER, labels, ref_labels, swap=True, distance=distance)
    assert assert_matches_original(step, make_embeddings(anchor_count), make_embeddings(ref_count)) > 0


@parametrize_fused_losses
def test_anchors_without_positive_or_negative_references(name, miner):
    step = make_step(name, miner, [0, 1], [0, 0, 0], reducer=MEAN)
    assert_matches_original(step, make_embeddings(2), make_embeddings(3))


@pytest.mark.parametrize(("name", "miner"), [("ContrastiveLoss", None), *MINED_LOSSES])
@pytest.mark.parametrize(
    ("labels", "ref_labels"),
    [([0, 1], [0]), ([0, 1], []), ([], [0, 1])],
    ids=["one reference", "no references", "no anchors"],
)
def test_degenerate_references_match_original(name, miner, labels, ref_labels):
    step = make_step(name, miner, labels, ref_labels, reducer=MEAN)
    assert_matches_original(step, make_embeddings(len(labels)), make_embeddings(len(ref_labels)))


@parametrize_fused_losses
@pytest.mark.parametrize("labels", [[7, 7, 7], [0, 1, 2], []], ids=["one class", "distinct labels", "empty"])
def test_degenerate_batches_match_original(name, miner, labels):
    assert_matches_original(make_step(name, miner, labels), make_embeddings(len(labels)))


@pytest.mark.parametrize(
    ("name", "miner"), [("ArcFaceLoss", None), ("CosFaceLoss", None), ("SupConLoss", None), *MINED_LOSSES]
)
def test_one_row_matches_original(name, miner):
    assert_matches_original(make_step(name, miner, labels=[2]), make_embeddings(1))


@pytest.mark.parametrize("name", PAIR_LOSSES)
@pytest.mark.parametrize(("miner", "ref_labels"), [(None, [0, 1]), (HARD_MINER, [0, 1, 0, 1])])
def test_one_positive_pair_and_one_negative_pair(name, miner, ref_labels):
    assert_matches_original(
        make_step(name, miner, [0], ref_labels), make_embeddings(1), make_embeddings(len(ref_labels))
    )


def test_mean_omits_anchors_without_mined_pairs():
    angles = torch.tensor([0.0, 1.0, -1.0])  # only anchor 0 has mined pairs
    embeddings = torch.stack([angles.cos(), angles.sin()], dim=1)
    assert assert_matches_original(make_step("MultiSimilarityLoss", SIMILARITY_MINER, [0, 0, 1]), embeddings) > 0


@pytest.mark.parametrize(
    ("name", "miner"), [("ContrastiveLoss", HARD_MINER), ("MultiSimilarityLoss", SIMILARITY_MINER)]
)
def test_bfloat16_embeddings_give_float32_loss(name, miner):
    assert (
        assert_matches_original(make_step(name, miner), make_embeddings(), dtype=torch.bfloat16).dtype == torch.float32
    )


@parametrize_fused_losses
def test_nan_embedding_gives_nan_loss(name, miner):
    embeddings = make_embeddings()
    embeddings[0, 0] = torch.nan
    assert make_step(name, miner)(fused, embeddings)[0].isnan()


def test_inside_multiple_losses():
    def run_step(library, embeddings):
        names = "TripletMarginLoss", "MultiSimilarityLoss", "ArcFaceLoss"
        loss = losses.MultipleLosses(
            {name: make_module(library, name) for name in names},
            {name: make_module(library, miner) for name, miner in MINED_LOSSES},
            dict(zip(names, [1, 2, 0.1], strict=True)),
        ).to(embeddings.dtype)
        return loss(embeddings, torch.tensor(LABELS)), loss

    assert_matches_original(run_step, make_embeddings())


@pytest.mark.parametrize("name", ["ContrastiveLoss", "ArcFaceLoss", "NormalizedSoftmaxLoss"])
def test_loss_without_miner_compiles_with_fullgraph(name):
    embeddings, labels = make_embeddings(4), torch.tensor([0, 0, 1, 1])
    with torch.no_grad():
        expected = make_module(originals, name).double()(embeddings.double(), labels)
        assert_close(compile_fullgraph(make_module(fused, name))(embeddings, labels), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion ends the process")
def test_margin_softmax_does_not_ignore_a_label_of_minus_100():
    with pytest.raises(IndexError, match="out of range"):
        fused.NormalizedSoftmaxLoss(5, 8)(torch.randn(3, 8), torch.tensor([0, -100, 1]))
