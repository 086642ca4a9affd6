"""In verl's FSDP engine, `patch_verl` matches the unfused path, and verl's own PyTorch back end, on two ranks."""

# ruff: noqa: E402

import contextlib
import importlib

import pytest
import torch
import torch.distributed as dist
import verl
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CpuPlatform(PlatformCUDA):
    """verl has no platform for the CPU. Its engine reads the platform when it is imported."""

    device_name = "cpu"

    def current_device(self):
        return "cpu"


set_platform(CpuPlatform())

from verl.models.transformers import fused_lm_head, monkey_patch
from verl.trainer.config import CheckpointConfig
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine.fsdp import transformer_impl

import fusedloss.integrations.verl
from fusedloss.integrations.verl import patch_verl
from tests.support.accuracy import assert_close
from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.training_runs import (
    MICROBATCH_COUNT,
    STEP_COUNT,
    WORLD_SIZE,
    TrainingRun,
    assert_bfloat16_run_accurate,
    assert_fused_run_matches,
    run_fused_and_unfused,
)
from tests.support.transformers_models import VOCAB_SIZE, add_lora, assert_dicts_close, get_gradients, make_model

pytestmark = USES_RANK_POOL

HIDDEN_SIZE, TEMPERATURE = 16, 0.7


@contextlib.contextmanager
def undo_patches(model_class):
    """Restore what `patch_verl` replaces, and the `forward` that verl replaces on `model_class`."""
    attributes = (
        (fused_lm_head, "_fused_forward"),
        (monkey_patch, "patch_forward_with_backends"),
        (model_class, "forward"),
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        for owner, name in attributes:
            monkeypatch.setattr(owner, name, getattr(owner, name))
        monkeypatch.setattr(monkey_patch, "is_trl_available", lambda: False)  # verl imports a class that TRL 1.21 lacks
        yield monkeypatch


def make_rollouts(seed, **settings):
    """Return two sequences of different lengths for each microbatch."""
    generator, lengths = torch.Generator().manual_seed(seed), [5, 3, 4, 6]
    columns = {
        "input_ids": [torch.randint(3, VOCAB_SIZE, (length,), generator=generator) for length in lengths],
        "position_ids": [torch.arange(length) for length in lengths],
        "loss_mask": [torch.arange(length) < length - 1 for length in lengths],
        "advantages": [torch.randn(length, generator=generator) for length in lengths],
    }
    settings |= {"temperature": TEMPERATURE, "calculate_entropy": True, "use_dynamic_bsz": False, "pad_token_id": 0}
    return get_tensordict(
        {name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in columns.items()},
        settings | {"micro_batch_size_per_gpu": len(lengths) // MICROBATCH_COUNT},
    )


def compute_policy_loss(model_output, data, dp_group):
    terms = data["advantages"].values() * model_output["log_probs"].values() + 0.1 * model_output["entropy"].values()
    return -terms[data["loss_mask"].values()].mean(), {}


def train_model(directory, family, is_tied, is_fused, *, baseline_is_chunked=False, packs=True, **engine_options):
    model, run = make_model(family, tie_word_embeddings=is_tied), TrainingRun()
    model.save_pretrained(directory)
    dist.barrier()
    settings = {"use_fused_kernels": is_fused or baseline_is_chunked, "use_remove_padding": packs}
    model_config = HFModelConfig(
        path=str(directory),
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        fused_kernel_options={"impl_backend": "triton" if is_fused else "torch"},
        **settings,
    )
    engine_options = {"strategy": "fsdp2", "mixed_precision": {"param_dtype": "fp32"}} | engine_options
    engine_config = FSDPEngineConfig(use_torch_compile=False, **engine_options)
    with undo_patches(type(model)) as monkeypatch:
        monkeypatch.setattr(transformer_impl, "log_gpu_memory_usage", lambda *args, **kwargs: None)
        if is_fused:
            patch_verl()
        optimizer_config = FSDPOptimizerConfig(total_training_steps=STEP_COUNT)
        engine = transformer_impl.FSDPEngineWithLMHead(
            model_config, engine_config, optimizer_config, CheckpointConfig()
        )
        engine.initialize()
        for step in range(STEP_COUNT):
            rollouts = make_rollouts(100 * dist.get_rank() + step, **settings)
            with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
                outputs = engine.forward_backward_batch(rollouts, None, forward_only=True)["model_output"]
                losses = engine.forward_backward_batch(rollouts, compute_policy_loss)["loss"]
            for name in ("log_probs", "entropy"):
                run.record(name, outputs[name].values()[rollouts["loss_mask"].values()])
            run.record("losses", torch.tensor(losses))
            run.apply_sgd_step(engine.module)
    return run


@pytest.mark.parametrize(
    ("family", "is_tied", "options"),
    [
        pytest.param("phi", False, {}, id="untied, bias"),
        pytest.param("llama", True, {"packs": False}, id="tied, padded"),
        pytest.param("llama", False, {"baseline_is_chunked": True}, id="verl's torch back end"),
    ],
)
def test_training_matches_verl(tmp_path, family, is_tied, options):
    for fused, unfused in run_fused_and_unfused(train_model, tmp_path, family, is_tied, **options):
        assert_fused_run_matches(fused, unfused)


def test_bfloat16_training_is_as_accurate_as_verl(tmp_path):
    args = train_model, tmp_path, "llama", False
    float32_runs = run_on_ranks(WORLD_SIZE, *args, is_fused=False)
    for runs, float32_run in zip(run_fused_and_unfused(*args, mixed_precision=None), float32_runs, strict=True):
        assert_bfloat16_run_accurate(*runs, float32_run)


def test_top_k_log_probs_match_logits():
    expected_model, model = make_model("phi"), make_model("phi")
    input_ids, top_ids = torch.randint(VOCAB_SIZE, (2, 5)), torch.randint(VOCAB_SIZE, (2, 5, 3))
    log_probs = (expected_model(input_ids).logits / TEMPERATURE).log_softmax(-1)
    expected = log_probs.gather(-1, torch.cat([input_ids.roll(-1, -1)[..., None], top_ids], -1))
    with undo_patches(type(model)):
        patch_verl()
        monkey_patch.apply_monkey_patch(model, use_fused_kernels=True, fused_kernels_backend="triton")
        outputs = model(input_ids, temperature=TEMPERATURE, topk_labels=top_ids)
    actual = torch.cat([outputs.log_probs[..., None], outputs.topk_log_probs], -1)
    (actual.square().mean() + expected.square().mean()).backward()
    assert_close(actual, expected)
    assert_dicts_close(get_gradients(model), get_gradients(expected_model))


@pytest.mark.parametrize(
    ("family", "field"),
    [("gemma2", "final_logit_softcapping"), ("cohere", "logit_scale"), ("granite", "logits_scaling")],
)
def test_model_that_transforms_its_logits_raises_only_if_fused(family, field):
    model = make_model(family)
    with undo_patches(type(model)):
        patch_verl()
        monkey_patch.apply_monkey_patch(model)
        with pytest.raises(ValueError, match=f"use_fused_kernels must be False .* its {field} is"):
            monkey_patch.apply_monkey_patch(model, use_fused_kernels=True, fused_kernels_backend="torch")


def test_adapter_on_head_raises():
    model = make_model()
    with undo_patches(type(model)):
        patch_verl()
        monkey_patch.apply_monkey_patch(model, use_fused_kernels=True, fused_kernels_backend="torch")
        with pytest.raises(TypeError, match=r"lm_head is a peft\..*Linear, but must be an nn\.Linear"):
            add_lora(model)(torch.tensor([[3, 4]]))


def test_import_raises_if_the_hook_differs(monkeypatch):
    assert verl.__version__ == fusedloss.integrations.verl.TESTED_VERSION
    monkeypatch.setattr(fused_lm_head, "_fused_forward", lambda self, hidden_states, labels: None)
    with pytest.raises(ImportError, match=r"tested with verl 0\.10\.0.* takes \(self, hidden_states, labels\)"):
        importlib.reload(fusedloss.integrations.verl)
