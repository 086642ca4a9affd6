"""`CrossBatchMemory` matches pytorch-metric-learning's, also under activation checkpointing."""

import copy
import itertools
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedloss
from tests.support.accuracy import assert_close
from tests.support.wrappers import CHECKPOINTS

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import losses
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.utils.indexing import get_all_pairs_indices

from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    EMBEDDING_SIZE,
    HARD_MINER,
    LABELS,
    MEAN,
    MEMORY_SIZE,
    MINED_LOSSES,
    NONZERO,
    SIMILARITY_MINER,
    assert_falls_back,
    assert_matches_original,
    make_embeddings,
    make_memory,
    make_memory_step,
    make_module,
    originals,
    parametrize_fused_losses,
)


@parametrize_fused_losses
def test_queue_wraps_around(name, miner):
    assert_matches_original(make_memory_step(name, miner), *map(make_embeddings, (4, 1, 4)))


def test_swap_measures_between_queue_rows():
    step = make_memory_step("TripletMarginLoss", HARD_MINER, swap=True)
    assert_matches_original(step, *map(make_embeddings, (4, 1, 4)))


@pytest.mark.parametrize(("name", "miner"), [("SupConLoss", None), *MINED_LOSSES])
def test_original_memory_with_fused_loss_and_miner(name, miner):
    def run_step(library, *batches):
        modules = types.SimpleNamespace(**vars(library) | {"CrossBatchMemory": losses.CrossBatchMemory})
        return make_memory_step(name, miner)(modules, *batches)

    assert_matches_original(run_step, *map(make_embeddings, (4, 1, 4)))


def test_multiple_losses_with_miners():
    def run_step(library, embeddings):
        loss = losses.MultipleLosses(
            {name: make_module(library, name) for name in ("TripletMarginLoss", "MultiSimilarityLoss", "SupConLoss")},
            {name: make_module(library, miner) for name, miner in MINED_LOSSES},
        )
        return make_memory(library, loss, embeddings.dtype)(embeddings, torch.tensor(LABELS))

    assert_matches_original(run_step, make_embeddings())


@pytest.mark.parametrize("reducer", [MEAN, NONZERO])
def test_lone_anchor_is_not_mined_against_its_copy(reducer):
    step = make_memory_step("MultiSimilarityLoss", SIMILARITY_MINER, labels=[[0, 1, 0, 2, 3]], reducer=reducer)
    embeddings = 1 + 0.3 * make_embeddings(5)
    embeddings[4] *= -1
    assert assert_matches_original(step, embeddings) > 0


def test_pairs_read_by_hook_exclude_self_pairs():
    def run_step(library, embeddings):
        miner = library.MultiSimilarityMiner(epsilon=2)
        miner.register_forward_hook(lambda miner, inputs, pairs: print(len(pairs.positives)))
        memory = make_memory(library, library.MultiSimilarityLoss(), embeddings.dtype, miner)
        return memory(embeddings, torch.tensor(LABELS))

    assert_falls_back("have been read", run_step, make_embeddings())


@pytest.mark.parametrize(("name", "miner"), [("NTXentLoss", None), *MINED_LOSSES])
def test_enqueue_mask_matches_original(name, miner):
    step = make_memory_step(name, miner, torch.tensor([False, False, True, True]), [[0, 1, 0, 1], [2, 3, 2, 3]])
    assert_matches_original(step, make_embeddings(4), make_embeddings(4))


@pytest.mark.parametrize("miner", [None, SIMILARITY_MINER])
def test_unfused_loss_receives_same_pairs_as_in_original(miner):
    step = make_memory_step("ContrastiveLoss", miner, distance=LpDistance(p=1))
    assert_falls_back("ContrastiveLoss runs", step, make_embeddings(4), make_embeddings(1), make_embeddings(4))


def test_original_loss_falls_back():
    def run_step(library, embeddings):
        return make_memory(library, losses.NCALoss(), embeddings.dtype)(embeddings, torch.tensor(LABELS))

    assert_falls_back("CrossBatchMemory runs", run_step, make_embeddings())


def test_pair_function_falls_back():
    def list_parity_pairs(labels, ref_labels):
        return get_all_pairs_indices(labels % 2, ref_labels % 2)

    def run_step(library, embeddings):
        memory = make_memory(library, library.SupConLoss(), embeddings.dtype, pair_function=list_parity_pairs)
        return memory(embeddings, torch.tensor(LABELS))

    assert_falls_back("not a fused miner's", run_step, make_embeddings())


@pytest.mark.parametrize(
    ("run_checkpointed", "name", "miner"),
    [
        pytest.param(run_checkpointed, name, miner, id=f"{checkpoint_name}-{name}")
        for (checkpoint_name, run_checkpointed), (name, miner) in zip(
            CHECKPOINTS.items(), itertools.cycle([*MINED_LOSSES, ("SupConLoss", None)])
        )
    ],
)
def test_checkpointed_gradients_and_queue_match_original(name, miner, run_checkpointed):
    actual_memory, expected_memory = (
        make_memory(library, make_module(library, name), dtype, make_module(library, miner))
        for library, dtype in ((fused, torch.float32), (originals, torch.float64))
    )
    labels = torch.tensor([0, 1, 0, 1])
    for _ in range(3):  # the third batch wraps around
        actual = make_embeddings(4).requires_grad_()
        expected = actual.detach().double().requires_grad_()
        run_checkpointed(actual_memory, actual, labels).backward()
        expected_memory(expected, labels).backward()
        assert_close(actual.grad, expected.grad)
    assert actual_memory.state_dict()["queue_state"] == expected_memory.state_dict()["queue_state"]
    assert torch.equal(actual_memory.embedding_memory.double(), expected_memory.embedding_memory)


@pytest.mark.parametrize(
    ("overflow_step", "use_checkpoint"),
    [(0, False), (1, True), (3, False), (3, True)],
    ids=["empty", "partly filled, checkpointed", "full", "full, checkpointed"],
)
def test_non_finite_row_does_not_affect_later_steps(overflow_step, use_checkpoint):
    memory, labels = make_memory(fused, fused.ContrastiveLoss(), torch.float32), torch.tensor([0, 1, 0, 1])
    with torch.no_grad(), fusedloss.eager():
        for _ in range(overflow_step):
            memory(make_embeddings(4), labels)
    previous = copy.deepcopy(memory)
    embeddings = make_embeddings(4)
    embeddings[1, 0] = torch.inf
    embeddings.requires_grad_()
    loss = checkpoint(memory, embeddings, labels, use_reentrant=False) if use_checkpoint else memory(embeddings, labels)
    loss.backward()
    assert loss.isnan()
    indices = (previous.queue_idx + torch.arange(4)) % MEMORY_SIZE
    source_index = 0 if overflow_step == 1 else indices[1]  # an unused queue row takes a copy of the first
    assert torch.equal(memory.embedding_memory[indices[1]], previous.embedding_memory[source_index])
    assert memory.label_memory[indices[1]] == previous.label_memory[source_index]
    assert torch.equal(memory.embedding_memory[indices[2:]], embeddings[2:])
    assert memory(make_embeddings(4), labels).isfinite()


def test_non_finite_rows_on_both_sides_of_the_first_wraparound():
    memory = fused.CrossBatchMemory(fused.ContrastiveLoss(), EMBEDDING_SIZE, 6)
    first, second = make_embeddings(4).detach(), make_embeddings(4).detach()
    second[[1, 3]] = torch.nan
    memory(first, torch.tensor([0, 1, 2, 3]))
    memory(second, torch.tensor([4, 5, 6, 7]))
    assert torch.equal(memory.embedding_memory, torch.stack([second[2], *first[1:], second[0], first[0]]))
    assert memory.label_memory.tolist() == [6, 1, 2, 3, 4, 0]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputing_an_earlier_call_raises(use_reentrant):
    memory, labels = make_memory(fused, fused.SupConLoss(), torch.float32), torch.tensor([0, 1, 0, 1])
    loss = checkpoint(memory, make_embeddings(4).requires_grad_(), labels, use_reentrant=use_reentrant)
    memory(make_embeddings(4), labels)
    with pytest.raises(RuntimeError, match="outside the checkpointed function"):
        loss.backward()
    assert memory.queue_idx == 8


@pytest.mark.parametrize("has_original_memory", [False, True])
@pytest.mark.parametrize(
    ("name", "miner"), [("TripletMarginLoss", "TripletMarginMiner"), ("ContrastiveLoss", "PairMarginMiner")]
)
def test_indices_tuple_is_added_to_the_result_of_a_deferred_miner(name, miner, has_original_memory):
    def run_step(library, embeddings):
        loss, labels = make_module(library, name), torch.tensor(LABELS)
        memory = make_memory(
            losses if has_original_memory else library, loss, embeddings.dtype, make_module(library, miner)
        )
        return memory(embeddings, labels, make_module(originals, miner)(embeddings, labels))

    with pytest.warns(fusedloss.NotFusedWarning):
        assert_matches_original(run_step, make_embeddings())
