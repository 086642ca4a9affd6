"""The modules' constructors, copying and pickling."""

import copy
import inspect
import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from fusedloss import nn
from tests.support.cases import parametrize_cases
from tests.support.ranks import USES_RANK_POOL, run_on_ranks


def copy_and_save_with_a_group():
    group, rows, labels = dist.group.WORLD, torch.randn(4, 8), torch.tensor([0, 1, 0, 1])
    head = nn.LinearCrossEntropyLoss(8, 3, group=group)
    for module in (head, nn.BatchHardTripletLoss(group=group)):
        for copied in (copy.copy(module), copy.deepcopy(torch.nn.Sequential(module))[0]):
            assert copied.group is module.group is group
            assert torch.equal(copied(rows, labels), module(rows, labels))
        with pytest.raises(TypeError, match=r"save its state_dict\(\), or set its group to None"):
            torch.save(module, io.BytesIO())
        torch.save(module.state_dict(), io.BytesIO())
        module.group = None
        torch.save(module, io.BytesIO())
    head.group = group
    assert copy.deepcopy(head).linear.weight.data_ptr() != head.linear.weight.data_ptr()


@USES_RANK_POOL
def test_copies_share_the_group_and_pickling_it_raises():
    run_on_ranks(1, copy_and_save_with_a_group)


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="this PyTorch has no such module")
def test_linear_loss_accepts_the_defaults_of_the_pytorch_module():
    parameters = inspect.signature(torch.nn.LinearCrossEntropyLoss).parameters
    defaults = {name: value.default for name, value in parameters.items() if value.default is not value.empty}
    torch_module, module = torch.nn.LinearCrossEntropyLoss(8, 3), nn.LinearCrossEntropyLoss(8, 3, **defaults)
    module.load_state_dict(torch_module.state_dict())
    rows, target = torch.randn(4, 8), torch.tensor([0, 2, -100, 1])
    torch.testing.assert_close(module(rows, target), torch_module(rows, target))


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "FocalLoss", "LinearCrossEntropyLoss", "BCEWithLogitsLoss"])
def test_float64_weights_are_accepted(name):
    weight, rows = torch.tensor(np.linspace(0.5, 2, 3)), torch.randn(4, 3)
    target = torch.rand(4, 3) if name.startswith("BCE") else torch.tensor([0, 2, 1, 1])
    sizes = (3, 3) if name.startswith("Linear") else ()
    module = getattr(nn, name)(*sizes, weight=weight)
    assert module.weight.dtype == torch.float64
    assert torch.equal(module(rows, target), module.float()(rows, target))


@parametrize_cases(lambda case: case.module_name)
def test_constructor_checks_every_option(case):
    module_class = getattr(nn, case.module_name)
    for name in module_class._option_defaults.keys() - {"group"}:
        with pytest.raises((TypeError, ValueError), match=name):
            module_class(**case.make_constructor_kwargs() | {name: "invalid"})


@pytest.mark.parametrize(
    ("name", "value"), [("label_smoothing", 2.0), ("weight", [1.0, 1.0]), ("shift", -1), ("return_stats", 2)]
)
def test_linear_loss_constructor_checks_ranges_and_the_size_of_weight(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        nn.LinearCrossEntropyLoss(8, 3, **{name: torch.tensor(value) if name == "weight" else value})


def test_subclass_may_change_the_constructor_signature():
    class SmoothedLoss(nn.CrossEntropyLoss):
        def __init__(self, smoothing=0.2):
            super().__init__(label_smoothing=smoothing)

    logits, target = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    assert SmoothedLoss()(logits, target) == nn.CrossEntropyLoss(label_smoothing=0.2)(logits, target)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_unpickled_modules_have_every_current_option(release):
    path = Path(__file__).parents[1] / "stored" / release / "modules.pt"
    stored = torch.load(path, map_location=torch.get_default_device(), weights_only=False)
    for entry in stored.values():
        assert entry["module"]._get_options().keys() == type(entry["module"])._option_defaults.keys()

    head, inputs = stored["LinearCrossEntropyLoss"]["module"], stored["LinearCrossEntropyLoss"]["inputs"]
    head.return_stats = False
    expected = head(*inputs)
    head.return_stats = True
    loss, stats = head(*inputs)
    torch.testing.assert_close(loss, expected)
    assert stats.tokens > 0
