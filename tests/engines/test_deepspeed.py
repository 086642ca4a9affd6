"""Under DeepSpeed ZeRO-3, patched models and patched TRL trainers match unpatched ones on the same ranks."""

import contextlib
import functools

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, DistributedType, PartialState
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from fusedloss.integrations.trl import patch_trainer
from tests.support.accuracy import assert_close
from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.training_runs import (
    MICROBATCH_COUNT,
    STEP_COUNT,
    WORLD_SIZE,
    TrainingRun,
    assert_fused_run_matches,
    assert_runs_close,
    run_fused_and_unfused,
    set_launcher_environment,
)
from tests.support.transformers_models import (
    VOCAB_SIZE,
    add_lora,
    apply_patch,
    assert_warns_unfused_once,
    compute_entropy_objective,
    compute_model_loss,
    is_lazy,
    make_batch,
    make_model,
)
from tests.support.trl_trainers import COMMON_CONFIG, drop_timing_metrics, make_trl_trainer

pytestmark = USES_RANK_POOL

HIDDEN_SIZE = 16


def make_deepspeed_config(prefetches):
    """Without `prefetches`, ZeRO-3 releases each parameter after each use. With it, the head stays until backward."""
    zero_config = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    if not prefetches:
        zero_config |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICROBATCH_COUNT,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero_config,
    }


@contextlib.contextmanager
def isolate_deepspeed():
    """Run DeepSpeed on this call's process group, and drop the global state that would outlive that group."""
    with set_launcher_environment(CI=1) as monkeypatch:  # CI disables TRL's telemetry
        monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)  # compiled on first use
        monkeypatch.setattr(deepspeed.comm.comm, "cdb", None)
        monkeypatch.setattr(deepspeed.utils.groups, "_WORLD_GROUP", None)
        monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        # Without an accelerator, accelerate would run each rank as a single process.
        monkeypatch.setattr(PartialState, "_prepare_backend", lambda *args: ("gloo", DistributedType.MULTI_CPU))
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        yield
        AcceleratorState._reset_state(reset_partial_state=True)
        unset_hf_deepspeed_config()


def make_engine(model, prefetches=False):
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=make_deepspeed_config(prefetches))[0]


@isolate_deepspeed()
def train_model(family, is_tied, uses_lora, compute_loss, is_fused, prefetches=False):
    model, run = make_model(family, tie_word_embeddings=is_tied), TrainingRun()
    head = model.lm_head
    model = add_lora(model, target_modules=["q_proj"]) if uses_lora else model
    engine = make_engine(apply_patch(model) if is_fused else model, prefetches)
    for step in range(STEP_COUNT):
        for microbatch in range(MICROBATCH_COUNT):
            with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
                loss = compute_loss(engine, make_batch(100 * dist.get_rank() + 10 * step + microbatch), is_fused)
                assert prefetches or head.weight.numel() == 0, "ZeRO-3 has not released the head"
                engine.backward(loss)
            run.record("loss", loss)
            if microbatch == MICROBATCH_COUNT - 1:
                run.record_parameters(model, "gradient", safe_get_full_grad)
            engine.step()
        run.record_parameters(model, "value", safe_get_full_fp32_param)
    # External parameters stay gathered for the whole forward and backward of their module.
    assert not any(id(head.weight) in module._external_params for module in model.modules())
    engine.destroy()
    return run


@pytest.mark.parametrize(
    ("family", "is_tied", "uses_lora", "compute_loss", "prefetches"),
    [
        pytest.param("phi", False, False, compute_model_loss, False, id="untied, bias"),
        pytest.param("gemma2", True, False, compute_model_loss, True, id="prefetching, tied, softcap"),
        pytest.param("llama", True, False, compute_model_loss, False, id="tied"),
        pytest.param("llama", False, True, compute_model_loss, False, id="frozen head"),
        pytest.param("llama", False, False, compute_entropy_objective, False, id="model_token_stats"),
    ],
)
def test_training_matches_unpatched_model(family, is_tied, uses_lora, compute_loss, prefetches):
    results = run_fused_and_unfused(train_model, family, is_tied, uses_lora, compute_loss, prefetches=prefetches)
    for fused, unfused in results:
        assert_fused_run_matches(fused, unfused)


@isolate_deepspeed()
def run_trainer_on_partitioned_model(directory, is_fused):
    run = TrainingRun()
    make_model().save_pretrained(directory)
    dist.barrier()
    dataset = [{name: value[0] for name, value in make_batch(seed).items()} for seed in range(4)]
    config = COMMON_CONFIG | {"per_device_train_batch_size": 1, "max_steps": STEP_COUNT, "learning_rate": 0.1}
    config |= {"deepspeed": make_deepspeed_config(prefetches=True), "max_grad_norm": 0.0, "use_cpu": False}
    arguments = TrainingArguments(directory, **config)
    model = AutoModelForCausalLM.from_pretrained(directory)  # `arguments` makes it load under `zero.Init`
    assert model.lm_head.weight.numel() == 0
    trainer = Trainer(apply_patch(model) if is_fused else model, arguments, train_dataset=dataset)
    with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
        run.record("training loss", torch.tensor(trainer.train().training_loss))
        run.record("evaluation loss", torch.tensor(trainer.evaluate(dataset)["eval_loss"]))
    run.record_parameters(model, "value", safe_get_full_fp32_param)
    trainer.model_wrapped.destroy()
    return run


def test_trainer_matches_with_model_that_is_partitioned_when_loaded(tmp_path):
    for fused, unfused in run_fused_and_unfused(run_trainer_on_partitioned_model, tmp_path):
        assert_fused_run_matches(fused, unfused)


def compute_loss_from_logits(engine, batch, is_fused, loss_weight):
    outputs = engine(**batch)
    assert is_lazy(outputs.logits) == is_fused
    logits_term = outputs.logits.square().mean()
    return logits_term + loss_weight * outputs.loss if loss_weight else logits_term


@pytest.mark.parametrize(("uses_lora", "loss_weight"), [(False, 0), (True, 1)])
def test_logits_are_differentiable_after_the_head_is_released(uses_lora, loss_weight):
    compute_loss = functools.partial(compute_loss_from_logits, loss_weight=loss_weight)
    for fused, unfused in run_fused_and_unfused(train_model, "phi", False, uses_lora, compute_loss):
        assert_runs_close(fused, unfused)


@isolate_deepspeed()
def compute_losses_with_head_adapter():
    engine = make_engine(apply_patch(add_lora(make_model())))
    with assert_warns_unfused_once("a layer inside its head has hooks"):
        loss = engine(**make_batch()).loss
    engine.destroy()
    return loss.detach(), add_lora(make_model())(**make_batch()).loss.detach()


def test_adapter_on_head_falls_back():
    for actual, expected in run_on_ranks(WORLD_SIZE, compute_losses_with_head_adapter):
        assert_close(actual, expected)


def run_trl_trainer(name, directory, is_tied, uses_lora, prefetches, is_fused):
    with isolate_deepspeed():
        model, run = make_model("llama" if is_tied else "phi", tie_word_embeddings=is_tied), TrainingRun()
        config = {"max_steps": STEP_COUNT, "learning_rate": 0.1, "max_grad_norm": 0.0, "use_cpu": False}
        config |= {"deepspeed": make_deepspeed_config(prefetches), "per_device_train_batch_size": 1}
        config |= {"beta": 0.0} if name == "GRPO" else {}  # else every rank loads a reference model that rank 0 saves
        teacher = make_model("qwen2", tie_word_embeddings=False)
        trainer = make_trl_trainer(name, directory, model, lora=uses_lora, teacher=teacher, **config)
        with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
            (patch_trainer(trainer) if is_fused else trainer).train()
        run.record_parameters(trainer.model, "value", safe_get_full_fp32_param)
        trainer.model_wrapped.destroy()
        return run, list(map(drop_timing_metrics, trainer.state.log_history[:STEP_COUNT]))


@pytest.mark.parametrize(
    ("name", "is_tied", "uses_lora", "prefetches"),
    [
        pytest.param("SFT", True, False, True, id="SFT, tied, prefetching"),
        pytest.param("SFT", False, True, False, id="SFT, frozen head"),
        pytest.param("DPO", False, False, False, id="DPO"),
        pytest.param("GRPO", True, False, False, id="GRPO, tied"),
        pytest.param("Distillation", False, False, True, id="Distillation, prefetching"),
    ],
)
def test_patched_trainer_matches_trl(tmp_path, name, is_tied, uses_lora, prefetches):
    results = run_fused_and_unfused(run_trl_trainer, name, tmp_path, is_tied, uses_lora, prefetches)
    for (fused, fused_metrics), (unfused, unfused_metrics) in results:
        assert_runs_close(fused, unfused)
        assert fused.launch_count > 0 and unfused.launch_count == 0
        assert all(metrics["grad_norm"] > 0 for metrics in fused_metrics)
        assert fused_metrics == [pytest.approx(metrics, rel=1e-5, abs=1e-5) for metrics in unfused_metrics]
