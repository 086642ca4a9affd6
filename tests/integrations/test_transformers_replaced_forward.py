"""If other code wraps, replaces or bypasses a patched model's forward, the options are applied or the call raises."""

import copy
import functools
from types import MethodType

import pytest
import torch
import torch.nn.functional as F

from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close
from tests.support.transformers_models import (
    LOSS_OPTIONS,
    VOCAB_SIZE,
    compute_expected_loss,
    is_lazy,
    make_batch,
    make_model,
    make_model_pair,
    patch_causal_lm,
    shift_labels,
    transformers,
)

CausalLMOutput = transformers.modeling_outputs.CausalLMOutput


def forward_with_custom_loss(self, input_ids, labels=None, **kwargs):
    """Read the head's weight and call neither the head nor `loss_function`, as Liger's forward does in training."""
    logits = F.linear(self.model(input_ids).last_hidden_state, self.lm_head.weight)
    target = kwargs["shift_labels"] if labels is None else shift_labels(labels)
    return CausalLMOutput(loss=F.cross_entropy(logits.flatten(0, 1), target.flatten()))


def forward_with_loss_function(self, input_ids, labels):
    """Call the head and `loss_function`, as Liger's forward does in evaluation."""
    logits = self.lm_head(self.model(input_ids).last_hidden_state)
    return CausalLMOutput(loss=self.loss_function(logits=logits, labels=labels, vocab_size=VOCAB_SIZE), logits=logits)


@pytest.fixture(params=["instance method", "instance function", "type(model)", "base class"])
def replacement_target(request):
    return request.param


@pytest.fixture(params=["before patching", "after patching"])
def model_factory(request, replacement_target, monkeypatch):
    """A function that takes a `forward`, and returns a model that is patched with `LOSS_OPTIONS` and uses it."""

    def replace_forward(model, forward):
        owner, value = {
            "instance method": (model, MethodType(forward, model)),
            "instance function": (model, functools.partial(forward, model)),
            "type(model)": (type(model), forward),
            "base class": (transformers.LlamaForCausalLM, forward),
        }[replacement_target]
        monkeypatch.setattr(owner, "forward", value)
        return model

    def make_patched_model(forward):
        if request.param == "before patching":
            return patch_causal_lm(replace_forward(make_model(), forward), **LOSS_OPTIONS)
        return replace_forward(patch_causal_lm(make_model(), **LOSS_OPTIONS), forward)

    return make_patched_model


def test_forward_with_custom_loss_raises_with_options_and_warns_without(model_factory):
    expected, inputs = compute_expected_loss(make_model()), make_batch()
    model = model_factory(forward_with_custom_loss)
    for label_kwargs in ({"labels": inputs["labels"]}, {"shift_labels": shift_labels(inputs["labels"])}):
        with pytest.raises(ValueError, match=r"z_loss must be 0 .* through loss_function"):
            model(inputs["input_ids"], **label_kwargs)
    with pytest.warns(NotFusedWarning, match="through loss_function"):
        assert_close(patch_causal_lm(model)(**inputs).loss, expected)


def test_forward_that_calls_loss_function_is_fused(model_factory):
    expected = compute_expected_loss(make_model(), **LOSS_OPTIONS)
    with torch.no_grad():
        outputs = model_factory(forward_with_loss_function)(**make_batch())
    assert is_lazy(outputs.logits)
    assert_close(outputs.loss, expected)


def test_direct_call_of_replaced_forward_raises():
    original = patch_causal_lm(make_model(), **LOSS_OPTIONS)
    original.forward = MethodType(forward_with_custom_loss, original)
    for model in (original, copy.deepcopy(original)):
        with pytest.raises(ValueError, match="z_loss must be 0"):
            model.forward(**make_batch())


def test_wrapper_that_drops_labels_raises():
    model = patch_causal_lm(make_model(), **LOSS_OPTIONS)
    inner_forward = model.forward

    @functools.wraps(inner_forward)
    def forward(input_ids, labels):
        logits = inner_forward(input_ids).logits
        return CausalLMOutput(loss=F.cross_entropy(logits.flatten(0, 1), shift_labels(labels).flatten()))

    model.forward = forward
    with pytest.raises(ValueError, match="z_loss must be 0"):
        model(**make_batch())


def test_wrapper_receives_no_proxies_and_its_output_attributes_are_preserved():
    unpatched, model = make_model_pair(options=LOSS_OPTIONS)
    inner_forward = model.forward

    def forward(**inputs):
        outputs = inner_forward(**inputs)
        outputs.observed = type(model.lm_head), torch.is_tensor(outputs.logits)
        return outputs

    model.forward = forward
    outputs = model(**make_batch())
    assert outputs.observed == (torch.nn.Linear, True) and is_lazy(outputs.logits)
    assert_close(outputs.loss, compute_expected_loss(unpatched, **LOSS_OPTIONS))


def test_restoring_forward_adds_no_wrapper():
    model = patch_causal_lm(make_model())
    for bind_forward in (MethodType, functools.partial):
        model.forward = bind_forward(forward_with_loss_function, model)
        model.forward = saved_forward = model.forward
        assert model.forward is saved_forward


@pytest.mark.parametrize("options", [LOSS_OPTIONS, {}], ids=["loss options", "defaults"])
def test_loss_function_called_outside_forward(options):
    """Sequence-parallel loops do this, with `shift_labels` and no `labels` in their batches."""
    (unpatched, model), inputs = make_model_pair(options=options), make_batch()
    expected, target = compute_expected_loss(unpatched, **options), shift_labels(inputs["labels"])
    logits = model(inputs["input_ids"], shift_labels=target).logits
    assert type(logits) is torch.Tensor
    assert_close(model.loss_function(logits=logits, labels=None, shift_labels=target, vocab_size=VOCAB_SIZE), expected)
    assert_close(model.loss_function(logits, inputs["labels"], VOCAB_SIZE), expected)


def test_replaced_loss_function_raises_until_restored():
    unpatched, model = make_model_pair(options=LOSS_OPTIONS)
    saved_loss_function, model.loss_function = model.loss_function, lambda logits, **_: logits.std()
    for compute_loss in (lambda: model(**make_batch()), lambda: model.loss_function(torch.ones(2))):
        with pytest.raises(ValueError, match=r"z_loss must be 0 .* loss_function is not"):
            compute_loss()
    model.loss_function = saved_loss_function
    assert_close(model(**make_batch()).loss, compute_expected_loss(unpatched, **LOSS_OPTIONS))
