"""Files that an earlier release saved still load, and reproduce the values that they were saved with."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch

import fusedloss
from tests.support.accuracy import assert_close

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"

pytestmark = pytest.mark.filterwarnings("error::fusedloss.integrations.NotFusedWarning")


def parametrize_releases_with(file_name):
    """Run a test for each release that stored `file_name`. A release omits a file whose format it did not change."""
    releases = sorted(path.parent.name for path in STORED_DIRECTORY.glob(f"*/{file_name}"))
    assert releases
    return pytest.mark.parametrize("release", releases)


@pytest.fixture
def load_cases(release, monkeypatch):
    """Return a function that loads one of the release's files. The release's write.py defines their contents."""
    directory = STORED_DIRECTORY / release
    monkeypatch.syspath_prepend(directory)

    def load_file(file_name, weights_only=False):
        cases = torch.load(directory / file_name, map_location=torch.get_default_device(), weights_only=weights_only)
        assert cases
        return cases

    return load_file


def assert_same_loss(name, module, case):
    result = module(*case["inputs"])
    assert_close(result[0] if isinstance(result, tuple) else result, case["loss"], name=name)


@parametrize_releases_with("modules.pt")
def test_pickled_modules(load_cases):
    for name, case in load_cases("modules.pt").items():
        assert type(case["module"]) is getattr(fusedloss.nn, name)
        assert repr(case["module"]).startswith(name)
        assert_same_loss(name, case["module"], case)


@parametrize_releases_with("state_dicts.pt")
def test_state_dicts(load_cases):
    for name, case in load_cases("state_dicts.pt", weights_only=True).items():
        ones = {key: torch.ones_like(value) for key, value in case["options"].items() if torch.is_tensor(value)}
        module = getattr(fusedloss.nn, name)(**case["options"] | ones)
        module.load_state_dict(case["state"])
        with fusedloss.eager():  # faster than the interpreter; `test_pickled_modules` runs the kernels
            assert_same_loss(name, module, case)


@parametrize_releases_with("memory_banks.pt")
@pytest.mark.parametrize("source", ["pickle", "state dict"])
def test_memory_banks(load_cases, source):
    for case in load_cases("memory_banks.pt").values():
        bank = case["module"]
        if source == "state dict":
            bank = fusedloss.nn.MemoryBank(bank.size, bank.dim)
            bank.load_state_dict(case["state"])
        torch.testing.assert_close(bank(*case["inputs"]), case["references"], rtol=0, atol=0)


@parametrize_releases_with("named_tuples.pt")
def test_named_tuples(load_cases):
    for name, case in load_cases("named_tuples.pt").items():
        assert type(case["value"]) is getattr(fusedloss, name)
        fields = {field: getattr(case["value"], field) for field in case["fields"]}
        torch.testing.assert_close(fields, case["fields"], rtol=0, atol=0)


@parametrize_releases_with("patched.pt")
def test_pickled_patched_models(load_cases):
    pytest.importorskip("transformers")
    for name, case in load_cases("patched.pt").items():
        outputs = case["module"](*case["inputs"])
        assert_close(outputs["loss"], case["loss"], name=name)
        assert outputs["logits"] is None  # it was patched with return_logits=False


@parametrize_releases_with("sentence_transformers.pt")
def test_pickled_sentence_transformers_losses(load_cases):
    pytest.importorskip("sentence_transformers")
    from fusedloss.integrations import sentence_transformers as fused

    for name, case in load_cases("sentence_transformers.pt").items():
        assert type(case["module"]) is getattr(fused, name)
        assert_same_loss(name, case["module"], case)


@pytest.mark.parametrize("release", ["0.3.0"])
def test_sentence_transformers_state_dicts(load_cases):
    pytest.importorskip("sentence_transformers")
    from fusedloss.integrations import sentence_transformers as fused

    for name, case in load_cases("sentence_transformers.pt").items():
        from models_0_3_0 import SentenceEncoder

        loss = getattr(fused, name)(SentenceEncoder(), **case["options"])
        loss.load_state_dict(case["state"])
        assert_same_loss(name, loss, case)


@pytest.fixture
def metric_learning():
    pytest.importorskip("pytorch_metric_learning")
    from fusedloss.integrations import pytorch_metric_learning

    return pytorch_metric_learning


def compute_mined_loss(case):
    indices = case["miner"](*case["inputs"]) if case["miner"] else None
    return case["module"](*case["inputs"], indices)


@parametrize_releases_with("metric_learning.pt")
def test_pickled_metric_learning_modules(load_cases, metric_learning):
    for name, case in load_cases("metric_learning.pt").items():
        assert type(case["module"]) is getattr(metric_learning, type(case["module"]).__name__)
        with fusedloss.eager():  # the library's implementation reads attributes that the kernels do not
            assert_close(compute_mined_loss(copy.deepcopy(case)), case["loss"], name=name)
        if name != "regularized":  # that case is never fused
            assert_close(compute_mined_loss(case), case["loss"], name=name)


@parametrize_releases_with("metric_learning_indices.pt")
def test_pickled_metric_learning_triplets(load_cases, metric_learning):
    case = load_cases("metric_learning_indices.pt")
    torch.testing.assert_close(case["triplets"], metric_learning.BatchHardMiner()(*case["inputs"]))
    assert len(case["triplets"].anchors) == 6


def make_metric_learning_modules(library):
    """Return the modules of metric_learning_state_dicts.pt. The triplet and ArcFace margins were the defaults."""
    return {
        "supcon": library.SupConLoss(torch.nn.Parameter(torch.tensor(1.0))),
        "arcface": library.ArcFaceLoss(5, 4, margin=math.radians(20), scale=8),
        "cosface": library.CosFaceLoss(5, 4, margin=0.2, scale=8),
        "arcface, square": library.ArcFaceLoss(4, 4, margin=math.radians(28.6)),
        "memory, partly filled": library.CrossBatchMemory(library.NTXentLoss(), 4, 20),
        "memory, wrapped": library.CrossBatchMemory(library.TripletMarginLoss(0.05), 4, 11, library.BatchHardMiner()),
    }


@parametrize_releases_with("metric_learning_state_dicts.pt")
def test_metric_learning_state_dicts(load_cases, metric_learning):
    modules = make_metric_learning_modules(metric_learning)
    for name, case in load_cases("metric_learning_state_dicts.pt", weights_only=True).items():
        parent = torch.nn.ModuleDict({"criterion": modules[name]})
        parent.load_state_dict({f"criterion.{key}": value for key, value in case["state"].items()})
        assert_same_loss(name, modules[name], case)


@pytest.mark.parametrize("release", ["0.3.0"])
def test_migrated_metric_learning_pickles_save_the_current_layout(load_cases, metric_learning):
    cases, modules = load_cases("metric_learning.pt"), make_metric_learning_modules(metric_learning)
    for name in "arcface", "cosface", "memory, partly filled", "memory, wrapped":
        modules[name].load_state_dict(pickle.loads(pickle.dumps(cases[name]["module"])).state_dict())
        assert_same_loss(name, modules[name], cases[name])
