"""`linear_cross_entropy` with probability targets or a K-dimensional weight."""

import pytest
import torch

from fusedloss import linear_cross_entropy, nn
from fusedloss.functional import chunked_head
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_identical,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.inputs import IGNORE_INDEX, make_leaf, make_targets
from tests.support.interpreter_stub import skip_interpreted_kernels
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.workspace import get_min_workspace_mib
from tests.support.wrappers import WRAPPERS, copy_with_reversed_strides, run_wrapped_step

# Whether the target holds probabilities, and `out_features`.
KINDS = {"probabilities": (True, ()), "K-dimensional": (False, (2, 3)), "K-dimensional probabilities": (True, (2,))}
parametrize_kind = pytest.mark.parametrize("kind", KINDS)


def make_arguments(kind, token_shape=(2, 3), dtype=torch.float32, class_count=11, hidden_size=7):
    has_probabilities, out_features = KINDS[kind]
    if has_probabilities:
        target = make_leaf(torch.randn(*token_shape, class_count, *out_features).softmax(len(token_shape)), dtype)
    else:
        target = make_targets((*token_shape, *out_features), class_count)
    return {
        "input": make_leaf(torch.randn(*token_shape, hidden_size), dtype),
        "linear_weight": make_leaf(torch.randn(class_count, *out_features, hidden_size), dtype),
        "target": target,
        "linear_bias": make_leaf(torch.randn(class_count, *out_features), dtype),
    }


@pytest.fixture
def small_chunks(monkeypatch):
    """Split the 6 tokens of `make_arguments` into chunks of 4 and 2."""
    monkeypatch.setattr(chunked_head, "_choose_chunk_size", lambda inputs, options: 4)


@parametrize_kind
@pytest.mark.parametrize(
    ("reduction", "dtype", "autocast"),
    [
        ("mean", torch.float32, None),
        ("none", torch.bfloat16, None),
        ("sum", torch.float16, None),
        ("mean", torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_all_options_over_several_chunks(small_chunks, kind, reduction, dtype, autocast):
    options = {"weight": torch.rand(11) + 0.5, "label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 9.0}
    options |= {"z_loss": 0.01, "token_weight": torch.rand(3, *KINDS[kind][1]), "reduction": reduction}
    assert_accurate(linear_cross_entropy, **make_arguments(kind, dtype=dtype), **options, autocast=autocast)


@parametrize_kind
def test_strided_inputs_with_a_normalizer(kind):
    arguments = make_arguments(kind)
    strided = {name: copy_with_reversed_strides(x).requires_grad_(x.requires_grad) for name, x in arguments.items()}
    assert_accurate(linear_cross_entropy, **strided, normalizer=5.0)


def test_bfloat16_logits_with_a_large_offset_are_not_rounded():
    arguments = make_arguments("probabilities", dtype=torch.bfloat16)
    assert_accurate(linear_cross_entropy, **arguments | {"linear_bias": torch.full((11,), 256.0).bfloat16()})


def test_token_whose_targets_are_all_ignored_may_be_nan():
    arguments = make_arguments("K-dimensional")
    arguments["target"][0, 1] = IGNORE_INDEX
    expected = evaluate_loss(linear_cross_entropy, **arguments)
    arguments["input"].detach()[0, 1] = torch.nan
    assert_identical(evaluate_loss(linear_cross_entropy, **arguments), expected)


@parametrize_kind
def test_mean_over_no_tokens_is_zero(kind):
    assert_all_zero(evaluate_loss(linear_cross_entropy, **make_arguments(kind, (0,))))


@pytest.mark.parametrize("kind", ["probabilities", "K-dimensional"])
def test_compiled_matches_eager(small_chunks, kind):
    arguments = make_arguments(kind, dtype=torch.bfloat16) | {"weight": torch.rand(11), "grad_output": 3.0}
    actual = evaluate_loss(compile_fullgraph(linear_cross_entropy), **arguments)
    assert_agree(actual, evaluate_loss(linear_cross_entropy, **arguments))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_call_matches_plain_call(small_chunks, wrapper):
    arguments = make_arguments("probabilities")
    actual = run_wrapped_step(WRAPPERS[wrapper], linear_cross_entropy, arguments)
    assert_agree(actual, evaluate_loss(linear_cross_entropy, **arguments))


@parametrize_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("token_count", "hidden_size"), [(600, 8), (100, 256)])
def test_peak_memory_is_within_the_workspace(kind, dtype, token_count, hidden_size):
    arguments = make_arguments(kind, (token_count,), dtype, 2000, hidden_size)
    arguments["target"].requires_grad_(kind == "K-dimensional probabilities")
    workspace_mib = get_min_workspace_mib(linear_cross_entropy, **arguments) + 1
    with skip_interpreted_kernels():
        scratch_bytes = measure_scratch_bytes(linear_cross_entropy, **arguments, workspace_mib=workspace_mib)
    assert scratch_bytes <= workspace_mib * MIB


def test_single_token_accepts_a_target_of_one_element():
    hidden, weight = torch.randn(7), torch.randn(11, 7)
    losses = [linear_cross_entropy(hidden, weight, torch.tensor(target), reduction="none") for target in (3, [3])]
    assert torch.equal(*losses)


def test_module_stores_a_k_dimensional_weight_as_a_matrix():
    module = nn.LinearCrossEntropyLoss(7, 11, out_features=(2, 3), bias=True)
    input, weight, target, bias = make_arguments("K-dimensional").values()
    module.load_state_dict({"linear.weight": weight.flatten(0, 2), "linear.bias": bias.flatten()})
    assert (module.num_classes, module.out_features) == (11, (2, 3))
    assert torch.equal(module(input, target), linear_cross_entropy(input, weight, target, linear_bias=bias))


@pytest.mark.parametrize("out_features", [3, (2, 0), (2.0,)], ids=str)
def test_module_rejects_invalid_out_features(out_features):
    with pytest.raises((TypeError, ValueError), match="out_features is"):
        nn.LinearCrossEntropyLoss(7, 11, out_features=out_features)


INVALID_ARGUMENTS = {
    r"shift is True, but .* only a \(V, D\) linear_weight": {"shift": True},
    "tail is '8bit', but": {"tail": "8bit"},
    "group is given": {"group": object()},
    "return_stats is True, but": {"return_stats": True},
    "ignore_index is 0, but must be negative": {"ignore_index": 0},
    r"or probabilities of shape \(2, 3, 11, 2\)": {"target": torch.zeros(2, 3, 2, 11)},
    r"target has shape \(2, 3\), but must have shape \(2, 3, 2\)": {"target": torch.zeros(2, 3, dtype=torch.int64)},
    r"linear_bias has shape \(11,\)": {"linear_bias": torch.zeros(11)},
}


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_error_names_the_invalid_argument(message):
    torch.set_default_device(None)
    with pytest.raises((TypeError, ValueError), match=message):
        linear_cross_entropy(**make_arguments("K-dimensional probabilities") | INVALID_ARGUMENTS[message])
