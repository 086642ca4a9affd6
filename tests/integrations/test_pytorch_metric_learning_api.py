"""The classes have the signatures, state dicts and errors of pytorch-metric-learning's."""

import importlib.metadata
import inspect
import pickle

import pytest
import torch

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import losses, miners, reducers

from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    EMBEDDING_SIZE,
    HARD_MINER,
    LABELS,
    PAIR_LOSSES,
    SIMILARITY_MINER,
    assert_falls_back,
    assert_matches_original,
    make_embeddings,
    make_memory,
    make_memory_step,
    make_module,
    make_step,
    originals,
)


@pytest.mark.parametrize("name", fused.__all__)
def test_signatures_and_state_dicts_match_original(name):
    def make_any_module(library):
        is_memory = name == "CrossBatchMemory"
        return make_memory(library, library.SupConLoss(), torch.float32) if is_memory else make_module(library, name)

    def get_positional_parameters(method):
        parameters = inspect.signature(method).parameters.values()
        return [(item.name, item.default) for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]

    actual, expected = pickle.loads(pickle.dumps(make_any_module(fused))), make_any_module(originals)
    assert isinstance(actual, type(expected))
    assert type(actual).__init__ is type(expected).__init__
    assert get_positional_parameters(actual.forward) == get_positional_parameters(expected.forward)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_classes_assigned_into_the_library_modules(monkeypatch):
    for name in fused.__all__:
        monkeypatch.setattr(miners if "Miner" in name else losses, name, getattr(fused, name))
    for name in [*PAIR_LOSSES, "ArcFaceLoss", "CosFaceLoss"]:  # each reads the pairs or falls back
        step = make_step(name, SIMILARITY_MINER, reducer=reducers.PerAnchorReducer())
        assert_falls_back("its pairs are read", step, make_embeddings())
    step = make_memory_step("TripletMarginLoss", HARD_MINER)
    assert_matches_original(step, *map(make_embeddings, (4, 1, 4)))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SupConLoss", {"labels": None}, "labels"),
        (HARD_MINER, {"labels": None}, "labels"),
        ("CosFaceLoss", {"labels": None}, "labels"),
        (SIMILARITY_MINER, {"labels": torch.zeros(7)}, "labels"),
        ("SupConLoss", {"labels": torch.zeros(8, 1)}, "labels"),
        ("SupConLoss", {"ref_emb": torch.zeros(3, EMBEDDING_SIZE)}, "ref_labels"),
        (HARD_MINER, {"ref_labels": torch.zeros(3)}, "ref_labels"),
        ("CosFaceLoss", {"ref_emb": torch.zeros(3, EMBEDDING_SIZE), "ref_labels": torch.zeros(3)}, "ref_emb"),
    ],
)
@pytest.mark.parametrize("library", [fused, originals], ids=["fused", "original"])
def test_invalid_arguments_raise_as_in_the_original(library, name, arguments, message):
    with torch.device("cpu"), pytest.raises(ValueError, match=message):
        make_module(library, name)(make_embeddings(), **{"labels": torch.tensor(LABELS)} | arguments)


def test_arcface_margin_in_degrees_raises():
    with pytest.raises(ValueError, match=r"pass math.radians\(28.6\)"):
        make_module(fused, "ArcFaceLoss", margin=28.6)(make_embeddings(), torch.tensor(LABELS))


def test_import_with_library_version_2_raises(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.9.0")
    with pytest.raises(ImportError, match=r"requires pytorch-metric-learning 3, but 2\.9\.0 is installed"):
        importlib.reload(fused._version_check)
