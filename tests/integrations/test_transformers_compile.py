"""A patched model under torch.compile.

Most models here have no transformer layers, which the patch does not modify and which are slow to trace.
"""

import functools
import subprocess
import sys
from types import MethodType

import pytest
import torch

import fusedloss
from tests.support.accuracy import assert_close
from tests.support.transformers_models import (
    LOSS_OPTIONS,
    assert_dicts_close,
    assert_same_step,
    compute_expected_loss,
    get_gradients,
    make_batch,
    make_model_pair,
    make_trainer,
)


@pytest.fixture(autouse=True)
def _empty_compile_cache():
    torch.compiler.reset()


def assert_same_step_without_logits(unpatched, patched, inputs):
    expected, actual = unpatched(**inputs), patched(**inputs)
    (expected.loss + actual.loss).backward()
    assert actual.logits is None
    assert_close(actual.loss, expected.loss)
    assert_dicts_close(get_gradients(patched), get_gradients(unpatched))


@pytest.mark.parametrize(("return_logits", "layer_count"), [(True, 0), (False, 1)])
def test_causal_model_and_loss_compile_to_one_graph(return_logits, layer_count):
    unpatched, patched = make_model_pair("gemma2", {"return_logits": return_logits}, num_hidden_layers=layer_count)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    patched.compile(backend=record_graph, fullgraph=not return_logits)
    for seed in range(2):
        inputs = make_batch(seed) | {"use_cache": False, "num_items_in_batch": torch.tensor(9 + seed)}
        (assert_same_step if return_logits else assert_same_step_without_logits)(unpatched, patched, inputs)
    assert len(graphs) == 1


@pytest.mark.parametrize(("family", "layer_count", "fullgraph"), [("modernbert", 1, True), ("bert", 0, False)])
def test_masked_model_compiles_once(family, layer_count, fullgraph):
    """BERT's graph breaks at its loss: torch.compile passes only tensors to a module that the forward constructs."""
    unpatched, patched = make_model_pair(family, {"return_logits": False}, num_hidden_layers=layer_count)
    patched.compile(backend="eager", fullgraph=fullgraph)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same_step_without_logits(unpatched.eval(), patched.eval(), make_batch())


@pytest.mark.parametrize("compile_target", ["model with wrapped forward", "forward"])
def test_replaced_forward_compiles_with_fullgraph(compile_target):
    unpatched, model = make_model_pair(options=LOSS_OPTIONS | {"return_logits": False}, num_hidden_layers=0)
    graphs = []
    compile_fullgraph = functools.partial(
        torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    if compile_target == "forward":
        model.forward = compile_fullgraph(model.forward)
    else:
        model.forward = MethodType(torch.autocast("cpu", enabled=False)(model.forward.__func__), model)
        model = compile_fullgraph(model)
    for _ in range(2):
        assert_close(model(**make_batch(), use_cache=False).loss, compute_expected_loss(unpatched, **LOSS_OPTIONS))
        assert type(model(make_batch()["input_ids"], use_cache=False).logits) is torch.Tensor
    assert len(graphs) == 2  # with and without labels


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {}), ("gemma2", LOSS_OPTIONS), ("bert", {})],
    ids=["gemma2", "gemma2 with loss options", "bert"],
)
def test_eager_mode_compiles_with_fullgraph(family, options):
    unpatched, patched = make_model_pair(family, options, num_hidden_layers=0, use_cache=False)
    with fusedloss.eager():
        loss = torch.compile(patched.eval(), backend="eager", fullgraph=True)(**make_batch()).loss
    assert_close(loss, compute_expected_loss(unpatched.eval(), **options))


def train_with_torch_compile(output_directory):
    unpatched, patched = make_model_pair(num_hidden_layers=0)
    make_trainer(patched, output_directory, torch_compile=True, torch_compile_backend="eager").train()
    make_trainer(unpatched, output_directory).train()
    assert_dicts_close(patched.state_dict(), unpatched.state_dict())


def test_trainer_compiles_first_call_in_a_new_process(tmp_path):
    """In a new process, no eager call has initialized any state that torch.compile guards on."""
    script = f"""
import gc
gc.disable()  # collections during the imports would add seconds
import sys, warnings, torch, fusedloss
from {__name__} import train_with_torch_compile
gc.freeze()
warnings.simplefilter("error", fusedloss.NotFusedWarning)
if torch.cuda.is_available():
    torch.set_default_device("cuda")
train_with_torch_compile(sys.argv[1])
"""
    process = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
