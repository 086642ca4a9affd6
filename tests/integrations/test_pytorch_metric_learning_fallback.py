"""A call that the kernels do not support runs pytorch-metric-learning's implementation, and warns once."""

import pytest
import torch

import fusedloss
from fusedloss.integrations import NotFusedWarning

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import miners, reducers, regularizers
from pytorch_metric_learning.distances import DotProductSimilarity, LpDistance

from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    LABELS,
    NONZERO,
    SIMILARITY_MINER,
    SUM,
    assert_falls_back,
    assert_matches_original,
    make_embeddings,
    make_module,
    make_step,
    originals,
)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("TripletMarginLoss", {"distance": LpDistance(p=1)}, "its distance"),
        ("TripletMarginLoss", {"distance": DotProductSimilarity(normalize_embeddings=False)}, "its distance"),
        ("TripletMarginLoss", {"swap": True}, "swap"),
        ("TripletMarginLoss", {"smooth_loss": True}, "smooth_loss"),
        ("TripletMarginLoss", {"triplets_per_anchor": 2}, "triplets_per_anchor"),
        ("TripletMarginLoss", {"margin": -0.1}, "its margin"),
        ("TripletMarginLoss", {"margin": torch.nn.Parameter(torch.tensor(0.2))}, "its margin"),
        ("TripletMarginLoss", {"reducer": reducers.PerAnchorReducer()}, "its reducer"),
        ("ContrastiveLoss", {"reducer": reducers.MultipleReducers({"pos_loss": SUM})}, "different reducers"),
        ("SupConLoss", {"distance": LpDistance()}, "its distance"),
        ("SupConLoss", {"embedding_regularizer": regularizers.LpRegularizer()}, "embedding_regularizer"),
        ("ArcFaceLoss", {"reducer": NONZERO}, "its reducer"),
        ("NormalizedSoftmaxLoss", {"temperature": torch.nn.Parameter(torch.tensor(0.2))}, "its temperature"),
        ("NormalizedSoftmaxLoss", {"distance": LpDistance()}, "its distance"),
        ("CircleLoss", {"reducer": reducers.ThresholdReducer(low=1)}, "its reducer"),
        ("CosFaceLoss", {"weight_regularizer": regularizers.RegularFaceRegularizer()}, "weight_regularizer"),
    ],
)
def test_unsupported_setting_falls_back(name, settings, reason):
    assert_falls_back(reason, make_step(name, **settings), make_embeddings())


@pytest.mark.parametrize(
    ("name", "miner", "reason"),
    [
        ("TripletMarginLoss", SIMILARITY_MINER, "not fused with MultiSimilarityMiner"),
        ("TripletMarginLoss", miners.TripletMarginMiner(), "not a fused miner's"),
        ("ContrastiveLoss", miners.PairMarginMiner(), "not a fused miner's"),
    ],
)
def test_unsupported_loss_and_miner_combinations(name, miner, reason):
    def run_step(library, embeddings):
        miner_module, labels = make_module(library, miner) if miner is SIMILARITY_MINER else miner, torch.tensor(LABELS)
        return make_module(library, name)(embeddings, labels, miner_module(embeddings, labels))

    assert_falls_back(reason, run_step, make_embeddings())


def test_mat_argument_falls_back():
    def run_step(library, embeddings):
        return library.ContrastiveLoss()(embeddings, torch.tensor(LABELS), mat=(embeddings @ embeddings.T).abs())

    assert_falls_back("given mat", run_step, make_embeddings())


def test_subclass_that_overrides_formula_falls_back():
    def run_step(library, embeddings):
        class Squared(library.ContrastiveLoss):
            def pair_loss(self, mat, pairs):
                return super().pair_loss(mat**2, pairs)

        return Squared()(embeddings, torch.tensor(LABELS))

    assert_falls_back("overrides pair_loss", run_step, make_embeddings())


def test_subclass_that_only_sets_defaults_is_fused():
    def run_step(library, embeddings):
        class Summed(library.NTXentLoss):
            def default_reducer(self):
                return SUM

        return Summed()(embeddings, torch.tensor(LABELS))

    assert_matches_original(run_step, make_embeddings())


def test_float64_warns_unless_eager_is_forced():
    step = make_step("MultiSimilarityLoss", SIMILARITY_MINER)
    with pytest.warns(NotFusedWarning, match="float64"):
        assert step(fused, embeddings := make_embeddings().double())[0] == step(originals, embeddings)[0]
    with fusedloss.eager():
        assert step(fused, embeddings.float())[0] == step(originals, embeddings.float())[0]
