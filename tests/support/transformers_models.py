"""Tiny transformers models and batches, and assertions that compare a patched model with an unpatched one.

Importing this module skips the importing test module if transformers is not installed.
"""

import contextlib
import copy
import gc
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F

from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close

transformers = pytest.importorskip("transformers")

from fusedloss.integrations.transformers import (  # noqa: E402
    model_token_stats,
    patch_causal_lm,
    patch_masked_lm,
    patch_seq2seq_lm,
)

VOCAB_SIZE = 101
LOSS_OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.1}

TOKEN_CONFIG = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BASE_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
BERT_CONFIG = BASE_CONFIG | {"intermediate_size": 16}
LLAMA_CONFIG = BERT_CONFIG | {"num_key_value_heads": 1, "head_dim": 8}
GEMMA2_CONFIG = LLAMA_CONFIG | {"final_logit_softcapping": 1.5}
T5_CONFIG = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART_CONFIG = {"d_model": 16, "init_std": 0.3, "decoder_start_token_id": 2} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16, "layerdrop": 0.0}.items()
}

# Each key is a `model_type` of transformers, optionally followed by a space and a variant.
CAUSAL_FAMILIES = {
    "llama": LLAMA_CONFIG,
    "qwen2": LLAMA_CONFIG,
    "qwen3": LLAMA_CONFIG,
    "mistral": LLAMA_CONFIG,
    "mixtral": LLAMA_CONFIG | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gemma2": GEMMA2_CONFIG,
    "gemma3_text": LLAMA_CONFIG | {"final_logit_softcapping": 0.75},
    "cohere": LLAMA_CONFIG | {"logit_scale": 0.25},
    "granite": LLAMA_CONFIG | {"logits_scaling": 3.0},
    "phi": BERT_CONFIG,
    "gpt2": BASE_CONFIG | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "bloom": BASE_CONFIG,
    "bert decoder": BERT_CONFIG | {"is_decoder": True, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "trocr": BASE_CONFIG | {"decoder_ffn_dim": 16, "dropout": 0.0},
}
SEQ2SEQ_FAMILIES = {
    "t5": T5_CONFIG,
    "mt5": T5_CONFIG,
    "m2m_100": BART_CONFIG,
    "bart": BART_CONFIG,
    "whisper": BART_CONFIG | {"num_mel_bins": 4, "max_source_positions": 3},
    "t5gemma": {"encoder": TOKEN_CONFIG | GEMMA2_CONFIG, "decoder": TOKEN_CONFIG | GEMMA2_CONFIG},
}
MASKED_FAMILIES = {
    "bert": BERT_CONFIG,
    "xlm-roberta": BERT_CONFIG,
    "modernbert": BERT_CONFIG | {"cls_token_id": 1, "sep_token_id": 2},
}


@pytest.fixture(autouse=True)
def frozen_gc():
    """Exclude existing objects from garbage collection, in the test modules that import this fixture.

    `Trainer.train` calls `gc.collect()`, which takes a second if it scans the objects of the imported libraries.
    """
    gc.freeze()
    yield
    gc.unfreeze()


def make_model(family="llama", **config_overrides):
    """Return an unpatched model, with the same weights on each call and nonzero biases in its head."""
    family_config = copy.deepcopy((CAUSAL_FAMILIES | SEQ2SEQ_FAMILIES | MASKED_FAMILIES)[family])
    config = transformers.AutoConfig.for_model(family.split()[0], **TOKEN_CONFIG | family_config | config_overrides)
    if family in SEQ2SEQ_FAMILIES:
        task = "SpeechSeq2Seq" if family == "whisper" else "Seq2SeqLM"
    else:
        task = "MaskedLM" if family in MASKED_FAMILIES else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    for bias in (model.get_output_embeddings().bias, getattr(model, "final_logits_bias", None)):
        if bias is not None:
            torch.nn.init.normal_(bias)
    if family not in CAUSAL_FAMILIES or family in ("bert decoder", "trocr"):
        _freeze_key_biases(model)
    return model


def _freeze_key_biases(model):
    """Freeze attention's key biases, whose gradient is only rounding error in a model without rotary positions."""
    for name, parameter in model.named_parameters():
        if name.endswith(("k_proj.bias", "key.bias")):
            parameter.requires_grad_(False)


def apply_patch(model, **options):
    """Patch `model` with the public function for its kind."""
    if model.config.is_encoder_decoder:
        return patch_seq2seq_lm(model, **options)
    return (patch_masked_lm if type(model).__name__.endswith("ForMaskedLM") else patch_causal_lm)(model, **options)


def make_model_pair(family="llama", options=None, **config_overrides):
    """Return an unpatched model, and an equal model that is patched with `options`."""
    patched = apply_patch(make_model(family, **config_overrides), **options or {})
    return make_model(family, **config_overrides), patched


def add_lora(model, **config_overrides):
    """Wrap a causal `model` in PEFT, by default with nonzero adapters on the query projection and on the head."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    config = {"r": 4, "lora_alpha": 12, "init_lora_weights": False, "target_modules": ["q_proj", "lm_head"]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config | config_overrides))


def make_batch(seed=0, batch_size=2, length=6):
    """Return `input_ids` and `labels`. The first row starts with ignored labels, whose count depends on `seed`."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    input_ids = torch.randint(3, VOCAB_SIZE, (batch_size, length), generator=generator)
    labels = input_ids.clone()
    labels[0, : 2 + seed % 3] = -100
    return {"input_ids": input_ids, "labels": labels}


def make_trainer(model, output_directory, compute_metrics=None, compute_loss_func=None, **argument_overrides):
    """Return a `Trainer` for two steps of two micro-batches, which differ in their counts of non-ignored tokens."""
    torch.set_default_device(None)  # the data loader needs the CPU, and `Trainer` moves each batch itself
    dataset = [{name: value[0].tolist() for name, value in make_batch(seed, batch_size=1).items()} for seed in range(4)]
    class_prefix = "Seq2Seq" if model.config.is_encoder_decoder else ""
    arguments = getattr(transformers, f"{class_prefix}TrainingArguments")(
        output_directory,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0.0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        **argument_overrides,
    )
    return getattr(transformers, f"{class_prefix}Trainer")(
        model,
        arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        compute_metrics=compute_metrics,
        compute_loss_func=compute_loss_func,
    )


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def shift_labels(labels):
    """Return the targets of a causal model: position `t` gets `labels[:, t + 1]`, and the last position is ignored."""
    return F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous()


def compute_reference_loss(logits, target, label_smoothing=0.0, z_loss=0.0):
    """Compute a patched model's loss in PyTorch, from `logits` of shape `(B, T, V)` and `target` of shape `(B, T)`."""
    logits, target = logits.flatten(0, 1), target.flatten()
    z_term = logits[target >= 0].logsumexp(1).square().mean()
    return F.cross_entropy(logits, target, label_smoothing=label_smoothing) + z_loss * z_term


def compute_expected_loss(unpatched, **loss_options):
    """Compute the loss that a causal or masked model must have on `make_batch()` if patched with `loss_options`."""
    inputs = make_batch()
    is_masked = type(unpatched).__name__.endswith("ForMaskedLM")
    target = inputs["labels"] if is_masked else shift_labels(inputs["labels"])
    return compute_reference_loss(unpatched(inputs["input_ids"]).logits, target, **loss_options)


def compute_model_loss(model, batch, is_fused):
    return model(**batch).loss


def compute_entropy_objective(model, batch, is_fused):
    """Return the mean of entropy minus log-probability: from `model_token_stats` if `is_fused`, else from logits."""
    if is_fused:
        stats = model_token_stats(model, **batch)
        return (stats.entropy - stats.log_prob).mean()
    target, log_probs = shift_labels(batch["labels"]), model(input_ids=batch["input_ids"]).logits.log_softmax(-1)
    log_prob = log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    return ((-(log_probs.exp() * log_probs).sum(-1) - log_prob) * (target >= 0)).mean()


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def is_lazy(logits):
    """Return True if `logits` is a lazy tensor whose values have not been computed."""
    return not getattr(logits, "is_materialized", True)


def assert_dicts_close(actual, expected):
    assert expected and list(actual) == list(expected)
    for name, value in actual.items():
        assert_close(value, expected[name], name=name)


def assert_same_step(unpatched, patched, inputs=None, *, objective=lambda outputs: outputs.loss, expect_lazy=True):
    """Compare the loss, the gradients of `objective` and the logits. `expect_lazy` applies after the backward."""
    all_outputs = []
    for model in (unpatched, patched):
        model.zero_grad()
        torch.manual_seed(1)
        all_outputs.append(model(**inputs or make_batch()))
        objective(all_outputs[-1]).backward()
    expected, actual = all_outputs
    assert_close(actual.loss, expected.loss)
    assert_dicts_close(get_gradients(patched), get_gradients(unpatched))
    assert is_lazy(actual.logits) == expect_lazy
    assert actual.logits.dtype == expected.logits.dtype
    assert_close(actual.logits, expected.logits)


@contextlib.contextmanager
def assert_warns_unfused_once(reason):
    """Assert that the block emits exactly one `NotFusedWarning`, whose message matches `reason`."""
    with pytest.warns(NotFusedWarning, match=reason) as records:
        warnings.simplefilter("always")
        yield
    assert sum(record.category is NotFusedWarning for record in records) == 1


def assert_falls_back(unpatched, patched, reason):
    """Assert that `patched` takes the same step as `unpatched` from materialized logits, and warns once."""
    with assert_warns_unfused_once(reason):
        assert_same_step(unpatched, patched, expect_lazy=False)
        patched(**make_batch())
