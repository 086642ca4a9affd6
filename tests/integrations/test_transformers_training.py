"""A patched model under `Trainer`, accelerate, PEFT and `DataParallel`."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close
from tests.support.transformers_models import (
    add_lora,
    assert_dicts_close,
    assert_falls_back,
    assert_same_step,
    frozen_gc,  # noqa: F401
    get_gradients,
    is_lazy,
    make_batch,
    make_model,
    make_model_pair,
    make_trainer,
    patch_causal_lm,
)

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")


@pytest.fixture(autouse=True)
def _isolated_accelerator_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def forbidden_materialization(monkeypatch):
    """Fail the test if anything reads lazy logits."""
    monkeypatch.setattr(
        "fusedloss.integrations.transformers._lazy_tensor._LazyStorage.materialize",
        lambda storage: pytest.fail("the logits were materialized"),
    )


@pytest.mark.usefixtures("forbidden_materialization")
@pytest.mark.parametrize(("family", "step_count"), [("gemma2", 2), ("t5", 1), ("bert", 1)])
def test_trainer_with_gradient_accumulation_matches_unpatched_model(family, step_count, tmp_path):
    models = unpatched, patched = make_model_pair(family)
    expected, actual = (make_trainer(model, tmp_path, max_steps=step_count).train().training_loss for model in models)
    assert actual == pytest.approx(expected, rel=1e-5)
    assert_dicts_close(patched.state_dict(), unpatched.state_dict())


@pytest.mark.usefixtures("forbidden_materialization")
def test_trainer_with_mixed_precision_does_not_materialize_logits(tmp_path):
    trainer = make_trainer(patch_causal_lm(make_model()), tmp_path, bf16=True, max_steps=1)
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < initial_loss


@pytest.mark.parametrize("bf16", [False, True])
def test_compute_metrics_receives_logits(tmp_path, bf16):
    predictions = []

    def record_predictions(evaluation):
        predictions.append(torch.tensor(evaluation.predictions))
        return {}

    expected, actual = (
        make_trainer(model, tmp_path, record_predictions, bf16=bf16).evaluate()["eval_loss"]
        for model in make_model_pair("gemma2")
    )
    assert torch.equal(*predictions)
    assert_close(torch.tensor(actual), expected, torch.bfloat16 if bf16 else torch.float32)


def compute_mean_square(outputs, labels, num_items_in_batch):
    return outputs.logits.square().mean()


@pytest.mark.parametrize("accepts_loss_kwargs", [True, False])
@pytest.mark.parametrize(
    ("setting", "value"), [("label_smoothing_factor", 0.1), ("compute_loss_func", compute_mean_square)]
)
def test_trainer_loss_override_raises_with_options_and_warns_without(tmp_path, setting, value, accepts_loss_kwargs):
    def make_overriding_trainer(**options):
        model = patch_causal_lm(make_model(), **options)
        model.accepts_loss_kwargs = accepts_loss_kwargs
        return make_trainer(model, tmp_path, max_steps=1, **{setting: value})

    with pytest.warns(NotFusedWarning, match=setting):
        make_overriding_trainer().train()
    trainer = make_overriding_trainer(z_loss=0.1)
    trainer.evaluate()
    with pytest.raises(ValueError, match=f"z_loss must be 0 .* {setting}"):
        trainer.train()


@pytest.mark.parametrize("wrapper", ["torch.compile", "worker thread"])
def test_trainer_loss_override_is_detected_through_wrapper(tmp_path, wrapper):
    def call_on_worker_thread(**inputs):  # as `DataParallel` does
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, **inputs).result()

    torch.compiler.reset()
    model = patch_causal_lm(make_model(), z_loss=0.1)
    wrapped_model = torch.compile(model, backend="eager") if wrapper == "torch.compile" else call_on_worker_thread
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        make_trainer(model, tmp_path, label_smoothing_factor=0.1).compute_loss(wrapped_model, make_batch())


def test_stack_inspection_creates_no_reference_cycle():
    model = patch_causal_lm(make_model())

    def make_logits_ref():
        logits = model(make_batch()["input_ids"]).logits
        return weakref.ref(logits)

    gc.disable()
    try:
        assert make_logits_ref()() is None
    finally:
        gc.enable()


def test_patch_persists_after_accelerate_unwraps_model():
    """`unwrap_model` follows `__wrapped__` down to the base class's forward, and binds that to the model."""
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=not torch.cuda.is_available())
    model = accelerator.prepare(patch_causal_lm(make_model()))
    assert_same_step(make_model(), accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_patch_after_accelerate_prepares_model():
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=not torch.cuda.is_available())
    expected = accelerator.prepare(make_model())(**make_batch())
    actual = patch_causal_lm(accelerator.prepare(make_model()))(**make_batch())
    assert is_lazy(actual.logits) and actual.logits.dtype == torch.float32
    assert torch.equal(actual.logits, expected.logits)


@pytest.mark.parametrize("patch_first", [True, False])
def test_head_with_device_map_hooks_is_fused(patch_first):
    model = patch_causal_lm(make_model()) if patch_first else make_model()
    accelerate.dispatch_model(model, {"": torch.zeros(()).device}, force_hooks=True)
    assert hasattr(model.lm_head, "_hf_hook")
    assert_same_step(make_model(), copy.deepcopy(patch_causal_lm(model)))
    assert not get_gradients(model)


@pytest.mark.parametrize(
    ("family", "lora_config"),
    [
        pytest.param("llama", {"target_modules": ["q_proj", "v_proj"]}, id="backbone only"),
        pytest.param("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, id="modules_to_save"),
        pytest.param("granite", {"r": 8, "use_rslora": True}, id="head with rslora"),
        pytest.param("phi", {"lora_bias": True, "lora_dropout": 0.5}, id="head with biases and dropout"),
    ],
)
def test_lora_is_fused(family, lora_config):
    assert_same_step(*(add_lora(model, **lora_config) for model in make_model_pair(family)))


@pytest.mark.filterwarnings("ignore:.*merged")
def test_patch_after_peft_with_two_adapters_active_disabled_and_merged():
    models = unpatched, patched = add_lora(make_model()), patch_causal_lm(add_lora(make_model()))
    for model in models:
        torch.manual_seed(4)
        model.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["lm_head"]))
        model.base_model.set_adapter(["default", "second"])
    assert_same_step(unpatched, patched)
    inputs = make_batch()
    loss_with_adapters = unpatched(**inputs).loss
    with patched.disable_adapter():
        assert_close(patched(**inputs).loss, make_model()(**inputs).loss)
    patched.merge_adapter()
    assert_close(patched(**inputs).loss, loss_with_adapters)
    assert_close(patched.merge_and_unload()(**inputs).loss, loss_with_adapters)


@pytest.mark.filterwarnings("ignore:.*merged")
@pytest.mark.parametrize(
    ("family", "is_tied", "peft_config"),
    [
        pytest.param("gemma2", True, {"trainable_token_indices": [4, 9, 50]}, id="tied"),
        pytest.param("phi", False, {"trainable_token_indices": {"lm_head": [4, 9, 50]}}, id="untied, bias"),
        pytest.param("llama", True, None, id="TrainableTokensConfig"),
    ],
)
def test_trainable_tokens_are_fused_active_disabled_and_merged(family, is_tied, peft_config):
    def add_trainable_tokens(model):
        if peft_config is None:
            return peft.get_peft_model(model, peft.TrainableTokensConfig(token_indices=[4, 9, 50]))
        return add_lora(model, target_modules=["q_proj"], **peft_config)

    models = unpatched, patched = list(map(add_trainable_tokens, make_model_pair(family, tie_word_embeddings=is_tied)))
    for _ in range(2):  # the first update makes the trainable rows differ from the base weight's
        assert_same_step(unpatched, patched)
        assert any("trainable_tokens_delta" in name for name in get_gradients(patched))
        for model in models:
            torch.optim.SGD(model.parameters(), lr=0.5).step()
    inputs = make_batch()
    with patched.disable_adapter():
        assert_close(patched(**inputs).loss, make_model(family, tie_word_embeddings=is_tied)(**inputs).loss)
    patched.merge_adapter()
    assert_close(patched(**inputs).loss, unpatched(**inputs).loss)


def test_dora_on_head_falls_back():
    assert_falls_back(*(add_lora(model, use_dora=True) for model in make_model_pair()), "peft")


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
def test_data_parallel_replica_uses_its_own_weights():
    unpatched, original = make_model("granite"), patch_causal_lm(make_model("granite", initializer_range=0.1))
    replica = original._replicate_for_data_parallel()
    replica._modules = copy.deepcopy(unpatched)._modules
    assert_same_step(unpatched, replica)
