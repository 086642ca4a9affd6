"""`model_token_stats` matches the log-softmax of the model's materialized logits."""

import pytest
import torch
import torch.nn.functional as F

import fusedloss
from tests.support.accuracy import assert_close
from tests.support.transformers_models import (
    add_lora,
    assert_dicts_close,
    assert_warns_unfused_once,
    get_gradients,
    make_batch,
    make_model,
    make_model_pair,
    shift_labels,
)

from fusedloss.integrations.transformers import model_token_stats  # isort: skip

TEMPERATURE = 0.7


def compute_expected_stats(model, labels, shift=True, **inputs):
    logits = model(**inputs, **{} if shift else {"labels": labels}).logits[:, -labels.shape[1] :].double() / TEMPERATURE
    target = shift_labels(labels) if shift else labels
    is_valid, log_probs = target >= 0, logits.log_softmax(-1)
    log_prob = log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    float_fields = log_prob, -(log_probs.exp() * log_probs).sum(-1), logits.logsumexp(-1)
    return fusedloss.TokenStats(*(field * is_valid for field in float_fields), logits.argmax(-1).where(is_valid, -1))


def compute_objective(stats):
    return (stats.log_prob * torch.linspace(-1, 2, stats.log_prob.shape[-1]) + 0.3 * stats.entropy).sum()


def assert_same_stats(reference_model, model, inputs=None, shift=True):
    """Compare the statistics of `model` and their gradients with those from the logits of `reference_model`."""
    inputs = inputs or make_batch()
    expected = compute_expected_stats(reference_model.eval(), shift=shift, **inputs)
    actual = model_token_stats(model.eval(), temperature=TEMPERATURE, **inputs)
    assert torch.equal(actual.prediction, expected.prediction)
    for name in ("log_prob", "entropy", "logsumexp"):
        assert_close(getattr(actual, name), getattr(expected, name), name=name)
    (compute_objective(expected) + compute_objective(actual)).backward()
    assert_dicts_close(get_gradients(model), get_gradients(reference_model))


def get_module_states(model):
    return [(type(module), set(vars(module)), vars(module).get("forward")) for module in model.modules()]


@pytest.mark.parametrize(
    "family", ["gemma2", "cohere", "granite", "bert decoder"], ids=["softcap", "mul", "div", "nested head with bias"]
)
def test_stats_match_logits_and_model_is_not_modified(family):
    model = make_model(family)
    states_before = get_module_states(model)
    assert_same_stats(make_model(family), model)
    assert get_module_states(model) == states_before


def test_head_matmul_is_not_called(monkeypatch):
    model, weights, linear = make_model("gemma2"), [], F.linear
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: weights.append(weight) or linear(x, weight, bias))
    model_token_stats(model, **make_batch())
    assert weights and all(weight is not model.lm_head.weight for weight in weights)


def test_patch_options_do_not_affect_stats():
    assert_same_stats(*make_model_pair("gemma2", {"label_smoothing": 0.3, "return_logits": False}))


@pytest.mark.parametrize(("family", "is_patched"), [("bart", False), ("t5gemma", True), ("xlm-roberta", False)])
def test_seq2seq_and_masked_labels_are_not_shifted(family, is_patched):
    unpatched, patched = make_model_pair(family, {"z_loss": 0.1})
    assert_same_stats(unpatched, patched if is_patched else make_model(family), shift=False)


def test_head_adapter_is_applied_unless_disabled():
    model = add_lora(make_model("granite"))
    assert_same_stats(add_lora(make_model("granite")), model)
    with model.disable_adapter():
        actual = model_token_stats(model, temperature=TEMPERATURE, **make_batch())
    assert_close(actual.log_prob, compute_expected_stats(make_model("granite"), **make_batch()).log_prob)


def test_prompt_tuning_virtual_tokens_are_dropped():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_same_stats(*(peft.get_peft_model(make_model(), config) for _ in range(2)))


def test_logits_to_keep_scores_last_positions():
    inputs = make_batch()
    assert_same_stats(make_model(), make_model(), inputs | {"logits_to_keep": 3, "labels": inputs["labels"][:, -3:]})


def apply_sine_to_logits(model):
    forward = model.forward
    model.forward = lambda **inputs: type(outputs := forward(**inputs))(logits=outputs.logits.sin())


@pytest.mark.parametrize(
    ("modify_model", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda head, args, logits: logits.sin()), "hooks"),
        (apply_sine_to_logits, "operation to its logits"),
        (lambda model: model.double(), "float64"),
    ],
    ids=["hook", "unsupported operation", "float64"],
)
def test_unfusable_model_falls_back_and_warns_once(modify_model, reason):
    reference_model, model = make_model("gemma2"), make_model("gemma2")
    modify_model(reference_model), modify_model(model)
    with assert_warns_unfused_once(reason):
        assert_same_stats(reference_model, model)
        model_token_stats(model, **make_batch())


def test_eager_mode_does_not_warn():
    with fusedloss.eager():
        assert_same_stats(make_model("gemma2"), make_model("gemma2"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"labels": None}, TypeError, "labels is a NoneType"),
        ({"logits_to_keep": 2}, ValueError, "labels .* one label for each position"),
        ({"input_ids": None}, ValueError, "input_ids"),
    ],
    ids=["temperature", "labels", "logits_to_keep", "input_ids"],
)
def test_invalid_argument_raises_and_model_is_not_modified(arguments, error, message):
    model = make_model()
    states_before = get_module_states(model)
    with pytest.raises(error, match=message):
        model_token_stats(model, **make_batch() | arguments)
    assert get_module_states(model) == states_before
