"""The miners return pytorch-metric-learning's indices, and their deferred pairs work with any loss."""

import pickle

import pytest
import torch

from fusedloss.integrations import NotFusedWarning

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import losses, miners
from pytorch_metric_learning.distances import CosineSimilarity, LpDistance
from pytorch_metric_learning.utils.indexing import get_all_pairs_indices

from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    HARD_MINER,
    LABELS,
    MINED_LOSSES,
    OTHER_MINED_LOSSES,
    SIMILARITY_MINER,
    assert_falls_back,
    assert_matches_original,
    make_embeddings,
    make_module,
    originals,
)


def make_compiled_step(loss_library, name, miner_name):
    """Return a step that is compiled for the fused library. `loss_library` defaults to the miner's if None."""

    def run_step(library, embeddings):
        loss, miner = make_module(loss_library or library, name), make_module(library, miner_name)
        labels = torch.tensor(LABELS)

        def compute_loss(x):
            return loss(x, labels, miner(x, labels))

        torch.compiler.reset()
        return (torch.compile(compute_loss, backend="eager") if library is fused else compute_loss)(embeddings)

    return run_step


@pytest.mark.parametrize(("name", "miner"), MINED_LOSSES + OTHER_MINED_LOSSES)
def test_compiled_step_is_fused(name, miner):
    assert_matches_original(make_compiled_step(None, name, miner), make_embeddings())


def test_compiled_original_loss_reads_deferred_pairs():
    step = make_compiled_step(originals, "ContrastiveLoss", SIMILARITY_MINER)
    with pytest.warns(NotFusedWarning, match="are read"):
        assert_matches_original(step, make_embeddings())


@pytest.mark.parametrize("name", ["ArcFaceLoss", "LiftedStructureLoss", "MarginLoss", "NCALoss", "FastAPLoss"])
def test_original_losses_accept_deferred_pairs(name):
    def run_step(library, embeddings):
        labels = torch.tensor(LABELS)
        pairs = make_module(library, SIMILARITY_MINER)(embeddings, labels)
        return make_module(originals, name).to(embeddings.dtype)(embeddings, labels, pairs)

    assert_falls_back("are read", run_step, make_embeddings())


@pytest.mark.parametrize("distance", [None, CosineSimilarity(), LpDistance(normalize_embeddings=False)])
def test_batch_hard_indices_match_original(distance):
    embeddings, labels, miner = make_embeddings(), torch.tensor(LABELS), fused.BatchHardMiner(distance=distance)
    expected = miners.BatchHardMiner(distance=distance)(embeddings.double(), labels)
    torch.testing.assert_close(miner(embeddings, labels)._asdict(), expected._asdict())


def test_deferred_pairs_act_as_tuple_of_indices_at_mining_time():
    embeddings, labels, miner = make_embeddings(), torch.tensor(LABELS), fused.MultiSimilarityMiner(0.2)
    expected, pairs = miners.MultiSimilarityMiner(0.2)(embeddings, labels), miner(embeddings, labels)
    embeddings.normal_(), labels.zero_()
    with pytest.warns(NotFusedWarning, match="are read"):
        assert torch.equal(torch.cat(pairs, dim=0), torch.cat(expected))
    for converted in tuple(pairs), pairs[:], pairs + (), () + pairs, pickle.loads(pickle.dumps(pairs)):  # noqa: RUF005
        torch.testing.assert_close(converted, expected)
    assert torch.equal(pairs.negatives, expected.negatives)
    assert torch.equal(next(reversed(pairs)), expected.negatives)
    with pytest.raises(TypeError, match="item assignment"):
        pairs[0] = expected[0]


@pytest.mark.parametrize("miner", [HARD_MINER, SIMILARITY_MINER])
def test_miner_with_candidate_pairs_falls_back(miner):
    def run_step(library, embeddings):
        labels = torch.tensor(LABELS)
        candidates = [indices[::2] for indices in get_all_pairs_indices(labels)]
        mined = make_module(library, miner)(embeddings, labels, candidates)
        return losses.ContrastiveLoss()(embeddings, labels, mined)

    assert_falls_back("not a fused miner's", run_step, make_embeddings())


def test_tuples_per_anchor_falls_back():
    def run_step(library, embeddings):
        labels, miner = torch.tensor(LABELS), make_module(library, SIMILARITY_MINER, tuples_per_anchor=1)
        return losses.MultiSimilarityLoss()(embeddings, labels, miner(embeddings, labels))

    assert_falls_back("tuples_per_anchor", run_step, make_embeddings())


@pytest.mark.parametrize("change", ["other embeddings", "modified embeddings", "modified indices"])
def test_pairs_that_kernel_cannot_reproduce_fall_back(change):
    def run_step(library, embeddings, other_embeddings):
        embeddings, labels = embeddings.clone(), torch.tensor(LABELS)
        pairs = library.MultiSimilarityMiner()(other_embeddings if change == "other embeddings" else embeddings, labels)
        if change == "modified embeddings":
            embeddings.add_(other_embeddings)
        if change == "modified indices":
            pairs[0][1:], pairs[1][1:] = pairs[0][0], pairs[1][0]
        return library.MultiSimilarityLoss()(embeddings, labels, pairs)

    assert_falls_back("mined from other embeddings", run_step, make_embeddings(), make_embeddings())


def test_pairs_mined_from_a_copy_need_no_labels():
    def run_step(library, embeddings):
        with torch.inference_mode():
            pairs = library.MultiSimilarityMiner()(embeddings.clone(), torch.tensor(LABELS))
        if library is originals:
            pairs = [indices.clone() for indices in pairs]
        return library.MultiSimilarityLoss()(embeddings, indices_tuple=pairs)

    assert_matches_original(run_step, make_embeddings())
