"""A patched causal model computes the same loss and gradients as the unpatched model, without the logits."""

import contextlib
import copy
import inspect

import pytest
import torch
import torch.nn.functional as F

from fusedloss.integrations import NotFusedWarning
from fusedloss.reference import relative_error
from tests.support.accuracy import assert_close
from tests.support.memory import measure_peak_bytes
from tests.support.paths import force_quantized_path
from tests.support.transformers_models import (
    BERT_CONFIG,
    CAUSAL_FAMILIES,
    LOSS_OPTIONS,
    VOCAB_SIZE,
    assert_falls_back,
    assert_same_step,
    compute_expected_loss,
    copy_by_pickling,
    get_gradients,
    is_lazy,
    make_batch,
    make_model,
    make_model_pair,
    patch_causal_lm,
    transformers,
)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.fast] if name == "llama" else []) for name in CAUSAL_FAMILIES]
)
def test_family_matches_unpatched_model(family):
    assert_same_step(*make_model_pair(family))


def test_vision_language_model_matches_unpatched_model():
    vision_config = transformers.CLIPVisionConfig(**BERT_CONFIG, image_size=4, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision_config, text_config=make_model().config, image_token_id=2, vision_feature_layer=-1
    )
    unpatched = transformers.LlavaForConditionalGeneration(config)
    unpatched.model.vision_tower.requires_grad_(False)  # the gradient of its key bias is only rounding error
    inputs = make_batch() | {"pixel_values": torch.randn(2, 3, 4, 4)}
    inputs["input_ids"][:, 0] = config.image_token_id
    assert_same_step(unpatched, patch_causal_lm(copy.deepcopy(unpatched)), inputs)
    assert unpatched.model.multi_modal_projector.linear_1.weight.grad.any()


def make_pair_with_logit_transform(transform):
    """Return an unpatched and a patched model whose forward applies `transform` to the head's output."""

    class TransformedLlama(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = transform(self.lm_head(self.model(input_ids).last_hidden_state.to(self.lm_head.weight.dtype)))
            loss = self.loss_function(logits, labels, logits.shape[-1])
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    unpatched = TransformedLlama(make_model().config)
    return unpatched, patch_causal_lm(copy.deepcopy(unpatched))


def test_scale_factors_before_and_after_tanh_are_fused():
    assert_same_step(*make_pair_with_logit_transform(lambda z: (2 * (z.float().contiguous() * 3 / 4).tanh()) / 0.5))


UNSUPPORTED_TRANSFORMS = {
    "scalar offset": lambda z: z + 1,
    "bias after scale": lambda z: z * 2 + torch.linspace(0, 2, VOCAB_SIZE),
    "per-position bias": lambda z: z + torch.linspace(0, 2, 6 * VOCAB_SIZE).view(6, -1),
    "negative scale": lambda z: z * -2,
    "two softcaps": lambda z: z.tanh().tanh(),
    "tensor scale": lambda z: torch.linspace(0, 2, VOCAB_SIZE) * z,
    "in place": lambda z: z.mul_(2),
    "scale after in place": lambda z: (z.mul_(2), z)[1] * 3,
    "indexing": lambda z: torch.cat([z[..., 5:], z[..., :5]], -1),
    "keyword argument": lambda z: F.log_softmax(input=z * 2, dim=1),
}


@pytest.mark.parametrize("name", UNSUPPORTED_TRANSFORMS)
def test_unsupported_logit_transform_falls_back(name):
    assert_falls_back(*make_pair_with_logit_transform(UNSUPPORTED_TRANSFORMS[name]), "operation to its logits")


class DoublingLinear(torch.nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


@pytest.mark.parametrize(
    ("modify_model", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda head, args, logits: logits.square()), "hooks"),
        (lambda model: model.lm_head.register_forward_pre_hook(lambda head, args: 2 * args[0]), "hooks"),
        (lambda model: model.lm_head.register_full_backward_pre_hook(lambda head, grads: (2 * grads[0],)), "hooks"),
        (lambda model: setattr(model.lm_head, "__class__", DoublingLinear), "DoublingLinear"),
        (lambda model: setattr(model.lm_head, "forward", lambda x: -F.linear(x, model.lm_head.weight)), "replaced"),
        (lambda model: setattr(model, "loss_function", lambda logits, **_: logits.std()), "loss_function is not"),
        (lambda model: model.double(), "float64"),
    ],
    ids=["hook", "pre-hook", "backward hook", "subclass", "forward", "loss_function", "float64"],
)
def test_unsupported_modification_after_patching_falls_back(modify_model, reason):
    models = make_model_pair()
    for model in models:
        modify_model(model)
    assert_falls_back(*models, reason)


FORWARD_ARGUMENTS = {
    "int num_items_in_batch, shift_labels": lambda labels: {
        "num_items_in_batch": 23,
        "shift_labels": labels.flip(1).contiguous(),
    },
    "tensor num_items_in_batch, int logits_to_keep": lambda labels: {
        "num_items_in_batch": torch.tensor(23, device="cpu"),
        "logits_to_keep": 4,
        "labels": labels[:, -4:],
    },
    "tensor logits_to_keep": lambda labels: {"logits_to_keep": torch.tensor([1, 3]), "shift_labels": labels[:, [2, 4]]},
    "ignore_index, output_hidden_states": lambda labels: {
        "ignore_index": 7,
        "labels": labels.where(labels >= 0, 7),
        "output_hidden_states": True,
    },
}


@pytest.mark.parametrize("name", FORWARD_ARGUMENTS)
def test_forward_arguments_are_applied(name):
    inputs = make_batch()
    assert_same_step(*make_model_pair(), inputs | FORWARD_ARGUMENTS[name](inputs["labels"]))


def test_positional_labels_and_tuple_outputs():
    unpatched, patched = make_model_pair()
    kwargs = dict.fromkeys(inspect.signature(unpatched.forward).parameters) | make_batch()
    args = list(kwargs.values())[: list(kwargs).index("labels") + 1]
    loss, logits, *_ = patched(*args, return_dict=False)
    assert is_lazy(logits)
    assert_close(loss, unpatched(**make_batch()).loss)


@pytest.mark.parametrize("hooked_module", [None, "cls", "cls.predictions.decoder"])
def test_loss_options_are_applied_fused_and_unfused(hooked_module):
    unpatched, patched = make_model_pair("bert decoder")
    if hooked_module:
        patched.get_submodule(hooked_module).register_forward_hook(lambda _, args, logits: torch.Tensor.clone(logits))
    patch_causal_lm(patched, **LOSS_OPTIONS)
    with pytest.warns(NotFusedWarning, match="hooks") if hooked_module else contextlib.nullcontext():
        assert_close(patched(**make_batch()).loss, compute_expected_loss(unpatched, **LOSS_OPTIONS))


@force_quantized_path()
def test_tail_option_is_applied():
    gradients = {}
    for tail in ("exact", "8bit"):
        model = patch_causal_lm(make_model(vocab_size=600).bfloat16(), tail=tail)
        model(**make_batch()).loss.backward()
        gradients[tail] = model.lm_head.weight.grad
    assert 0 < relative_error(gradients["8bit"], gradients["exact"].double()) < 0.02


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="patch it before wrapping it"):
        patch_causal_lm(torch.nn.Sequential(make_model()))
    with pytest.raises(TypeError, match="LlamaModel, but must have a language modeling head"):
        patch_causal_lm(make_model().model)
    with pytest.raises(ValueError, match="label_smoothing is 2"):
        patch_causal_lm(make_model(), label_smoothing=2)
    with pytest.raises(ValueError, match="tail is 'fast'"):
        patch_causal_lm(make_model(), tail="fast")


def test_model_is_usable_after_error_in_forward():
    unpatched, patched = make_model_pair()
    with pytest.raises(ValueError, match="one class index for each token"):
        patched(**make_batch(), logits_to_keep=2)
    assert type(patched.lm_head) is torch.nn.Linear
    assert_same_step(unpatched, patched)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    unpatched, patched = make_model_pair()
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_step(unpatched, patched, make_batch() | {"use_cache": False})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_matches_float64_head(dtype):
    """Both backbones compute the same hidden states, so a float64 loss on those isolates the head's error."""
    unpatched, patched = make_model_pair("gemma2", tie_word_embeddings=False)
    inputs = make_batch()
    with torch.autocast(torch.get_default_device().type, dtype):
        expected, actual = unpatched(**inputs, output_hidden_states=True), patched(**inputs)
    actual.loss.backward()
    hidden, weight = (x.detach().to(dtype).double() for x in (expected.hidden_states[-1], unpatched.lm_head.weight))
    logits = 1.5 * torch.tanh(F.linear(hidden[:, :-1], weight.requires_grad_()) / 1.5)
    expected_loss = F.cross_entropy(logits.flatten(0, 1), inputs["labels"][:, 1:].flatten())
    assert_close(actual.loss, expected_loss, dtype)
    assert_close(patched.lm_head.weight.grad, torch.autograd.grad(expected_loss, weight)[0], dtype)
    assert is_lazy(actual.logits) and actual.logits.dtype == dtype
    assert torch.equal(actual.logits, expected.logits)


def test_peak_memory_is_below_half_the_logits():
    vocab_size, workspace_mib = (1 << 17, 32) if torch.cuda.is_available() else (2048, 1)
    inputs = make_batch(batch_size=32, length=16)
    inputs["labels"][2:] = -100  # this shortens the interpreter's run, and changes no allocation
    logits_bytes = 4 * vocab_size * inputs["labels"].numel()

    def measure_step_bytes(model):
        model(**make_batch()).loss.backward()  # allocates the gradients and the libraries' workspaces
        return measure_peak_bytes(lambda: model(**inputs).loss.backward())[0]

    unpatched, patched = make_model_pair(options={"workspace_mib": workspace_mib}, vocab_size=vocab_size)
    assert measure_step_bytes(unpatched) > 2 * logits_bytes
    assert measure_step_bytes(patched) < logits_bytes / 2


def test_calls_without_labels_are_unchanged():
    unpatched, patched = make_model_pair("gemma2")
    prompts = make_batch()["input_ids"]
    assert type(patched(prompts).logits) is torch.Tensor
    assert torch.equal(*(model.generate(prompts, max_new_tokens=3, do_sample=False) for model in (unpatched, patched)))


def test_save_pretrained_writes_identical_files(tmp_path):
    contents = []
    for name, model in zip(("unpatched", "patched"), make_model_pair("gpt2"), strict=True):
        model(**make_batch())
        model.save_pretrained(tmp_path / name)
        contents.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert contents[0] == contents[1]


@pytest.mark.parametrize("copy_model", [copy.deepcopy, copy_by_pickling])
def test_copy_is_patched_and_shares_no_state(copy_model):
    unpatched, original = make_model_pair(options={"z_loss": 0.1})
    copied = copy_model(original)
    torch.nn.init.zeros_(original.lm_head.weight)
    assert_close(copied(**make_batch()).loss, compute_expected_loss(unpatched, z_loss=0.1))
    assert_same_step(unpatched, patch_causal_lm(copied))
    assert not get_gradients(original) and original._fusedloss_options.z_loss == 0.1


@pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["untied", "tied"])
def test_vocabulary_resized_after_patching(family):
    models, inputs = make_model_pair(family), make_batch()
    for model in models:
        torch.manual_seed(2)
        model.resize_token_embeddings(VOCAB_SIZE + 9, mean_resizing=False)
    inputs["labels"][1, -1] = VOCAB_SIZE + 8
    assert_same_step(*models, inputs)
