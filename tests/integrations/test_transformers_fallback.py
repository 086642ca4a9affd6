"""Where the kernels are disabled or cannot run, a patched model computes its loss from logits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedloss
from tests.support.accuracy import assert_close
from tests.support.transformers_models import (
    LOSS_OPTIONS,
    assert_dicts_close,
    assert_warns_unfused_once,
    compute_expected_loss,
    get_gradients,
    make_batch,
    make_model_pair,
)

# One family for each loss path: the causal and the masked `loss_function`, and `F.cross_entropy` after a nested head.
parametrize_loss_path = pytest.mark.parametrize("family", ["gemma2", "modernbert", "bert"])


def make_eval_pair(family, options=None):
    config_overrides = {"use_cache": False, "attn_implementation": "eager"} if family == "gemma2" else {}
    return [model.eval() for model in make_model_pair(family, options, **config_overrides)]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **kwargs or {})


@parametrize_loss_path
def test_eager_mode_runs_same_operators_as_unpatched_model(family):
    traces, inputs = [], make_batch()
    for model in make_eval_pair(family):
        with fusedloss.eager(), OperatorRecorder() as recorder:
            model(**inputs).loss.backward()
        traces.append(recorder.operators)
    assert traces[0] == traces[1] and torch.ops.aten.nll_loss_forward.default in traces[1]


@parametrize_loss_path
def test_eager_mode_applies_loss_options(family):
    unpatched, patched = make_eval_pair(family, LOSS_OPTIONS)
    with fusedloss.eager():
        outputs = patched(**make_batch())
    expected = compute_expected_loss(unpatched, **LOSS_OPTIONS)
    (expected + outputs.loss).backward()
    assert type(outputs.logits) is torch.Tensor
    assert_close(outputs.loss, expected)
    assert_dicts_close(get_gradients(patched), get_gradients(unpatched))


def compute_float64_loss(model):
    return model.double()(**make_batch()).loss.float()


def compute_torch_func_loss(model):
    def compute_loss(parameters):
        return torch.func.functional_call(model, parameters, (), make_batch()).loss

    return torch.func.grad_and_value(compute_loss)(dict(model.named_parameters()))[1]


def compute_exported_loss(model):
    return torch.export.export(model, (), make_batch()).module()(**make_batch()).loss


LOSS_FUNCTIONS = {
    "float64": compute_float64_loss,
    "torch.func": compute_torch_func_loss,
    "torch.export": compute_exported_loss,
}


@pytest.mark.parametrize(
    ("reason", "family", "has_options"),
    [
        ("float64", "gemma2", False),
        ("float64", "bert", True),
        ("torch.func", "gemma2", True),
        ("torch.func", "bert", False),
        ("torch.export", "gemma2", False),
        ("torch.export", "bert", True),
    ],
)
def test_unsupported_context_warns_once_and_computes_loss(reason, family, has_options):
    options = LOSS_OPTIONS if has_options else {}
    unpatched, patched = make_eval_pair(family, options)
    with assert_warns_unfused_once(reason):
        for _ in range(1 if reason == "torch.export" else 2):
            loss = LOSS_FUNCTIONS[reason](patched)
    assert_close(loss, compute_expected_loss(unpatched, **options))
