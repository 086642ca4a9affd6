"""Every loss under `torch.compile`, and in programs of which only the forward or the backward is compiled."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd, maybe_mark_dynamic

import fusedloss
from fusedloss import cross_entropy, reference
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_close,
    compile_fullgraph,
    evaluate_in_float64,
    run_backward,
)
from tests.support.cases import CASES, ROW_COUNT, parametrize_all_functions
from tests.support.inputs import make_leaf, make_logits_and_target
from tests.support.paths import shrink_tiles

FAMILY_LABELS = ["focal_loss", "binary_cross_entropy", "linear_cross_entropy", "info_nce_loss"]
FAMILY_LABELS += ["batch_hard_triplet_loss", "semi_hard_triplet_loss", "triplet_margin_loss"]

parametrize_family = pytest.mark.parametrize("case", [CASES[label] for label in FAMILY_LABELS], ids=FAMILY_LABELS)


def compile_case(case):
    loss_fn = case.loss_fn
    return compile_fullgraph(lambda **tensors: loss_fn(**tensors))


def assert_one_graph_serves_two_batch_sizes(case):
    """Compile `case` once with a symbolic batch size, and run it on row counts that need different block sizes."""
    compiled, small, large = compile_case(case), case.make_tensors(4), case.make_tensors(9)
    for name, tensor in small.items():
        if tensor.shape != large[name].shape:
            maybe_mark_dynamic(tensor, 0)
    assert_accurate(compiled, reference_fn=case.reference_fn, grad_output=1.25, **small)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_accurate(compiled, reference_fn=case.reference_fn, grad_output=2.25, **large)


@parametrize_all_functions
def test_compiles_without_graph_breaks_and_does_not_recompile_for_a_new_batch_size(case):
    assert_one_graph_serves_two_batch_sizes(case)


@pytest.mark.parametrize(("label", "name"), [("supcon_loss with a bank", "labels"), ("contrastive_loss", "similar")])
def test_floating_label_column_compiles_without_graph_breaks(label, name):
    def make_tensors(row_count):
        tensors = CASES[label].make_tensors(row_count)
        return tensors | {key: tensors[key][:, None].double() for key in (name, "ref_labels") if key in tensors}

    assert_one_graph_serves_two_batch_sizes(CASES[label]._replace(make_tensors=make_tensors))


@pytest.mark.fast
def test_static_shapes_compile():
    case = CASES["mse_loss"]
    assert_accurate(compile_case(case), reference_fn=case.reference_fn, **case.make_tensors(ROW_COUNT))


@pytest.mark.parametrize("name", ["binary_cross_entropy_with_logits", "cross_entropy", "info_nce_loss"])
def test_same_tensor_as_two_arguments_compiles(name):
    loss_fn, reference_fn = getattr(fusedloss, name), getattr(reference, name)
    assert_accurate(
        compile_fullgraph(lambda x: loss_fn(x, x)),
        reference_fn=lambda x: reference_fn(x, x),
        x=make_leaf(torch.rand(6, 8)),
        allow_float32_error=True,
    )


def test_module_with_a_numpy_option_compiles():
    logits, target = make_logits_and_target(6, 8)
    compiled = compile_fullgraph(fusedloss.nn.CrossEntropyLoss(label_smoothing=np.float64(0.1)))
    assert_close(compiled(logits, target), F.cross_entropy(logits.double(), target, label_smoothing=0.1))


def test_changing_normalizer_recompiles_at_most_once():
    logits, target = make_logits_and_target(6, 8)
    compiled = compile_fullgraph(lambda normalizer: cross_entropy(logits, target, normalizer=normalizer))
    for normalizer, stance in [(3, "default"), (4, "default"), (7, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_close(compiled(normalizer), F.cross_entropy(logits.double(), target, reduction="sum") / normalizer)


@pytest.fixture
def _speculative_gradients():
    """Make an eager forward compute gradients, as on large inputs, so that it saves the most state for backward."""
    torch.compiler.reset()
    with shrink_tiles(64, num_sms=1):
        yield


@parametrize_family
@pytest.mark.usefixtures("_speculative_gradients")
def test_compiled_autograd_after_an_eager_forward(case, tensors):
    expected, outputs = evaluate_in_float64(case.reference_fn, tensors), case.loss_fn(**tensors)
    for _ in range(2):
        with compiled_autograd._enable(torch.compile(backend="eager")):
            result = run_backward(outputs, tensors, retain_graph=True)
        assert_agree(result, expected)
        for gradient in result.gradients.values():
            gradient.fill_(math.nan)


@pytest.mark.parametrize("name", ["supcon_loss", "nt_xent_loss"])
def test_compiled_autograd_after_a_compiled_forward_with_a_tensor_temperature(name):
    case = CASES["nt_xent_loss"]._replace(name=name)
    tensors, loss_fn = case.make_tensors(4), case.loss_fn
    torch.compiler.reset()
    loss = torch.compile(lambda: loss_fn(**tensors), backend="aot_eager", fullgraph=True)()
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        result = run_backward(loss, tensors)
    assert_agree(result, evaluate_in_float64(case.reference_fn, tensors))


@parametrize_family
@pytest.mark.usefixtures("_speculative_gradients")
def test_loss_with_compilation_disabled_inside_a_compiled_step(case, tensors):
    compute_loss = torch.compiler.disable(lambda: case.loss_fn(**tensors))
    torch.compile(lambda: (2 * compute_loss()).backward(), backend="aot_eager")()
    for name, expected in evaluate_in_float64(case.reference_fn, tensors, grad_output=2.0).gradients.items():
        assert_close(tensors[name].grad, expected, name=name)
