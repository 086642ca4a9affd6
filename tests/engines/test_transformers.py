"""A patched model under transformers' tensor parallelism matches the unpatched model on the same ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from transformers.distributed import DistributedConfig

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
    apply_patch,
    assert_warns_unfused_once,
    compute_entropy_objective,
    compute_model_loss,
    is_lazy,
    make_batch,
    make_model,
)

pytestmark = USES_RANK_POOL

VOCAB_SIZE, HIDDEN_SIZE = 102, 16  # an even vocabulary, since transformers 5.17 shards no other


def load_sharded_model(directory, family, config, **distributed_config):
    model = make_model(family, vocab_size=VOCAB_SIZE, num_key_value_heads=2, **config)
    model.save_pretrained(directory, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    with set_launcher_environment() as monkeypatch:
        monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))  # a CUDA build reports "cuda"
        distributed_config = DistributedConfig(tp_size=WORLD_SIZE, **distributed_config)
        model = type(model).from_pretrained(directory, distributed_config=distributed_config)
    assert model.lm_head.weight.to_local().numel() < model.lm_head.weight.numel()
    return model


def train_model(directory, family, config, compute_loss, is_fused, **distributed_config):
    model, run = load_sharded_model(directory, family, config, **distributed_config), TrainingRun()
    if is_fused:
        apply_patch(model)
    data_parallel_rank = dist.get_rank() // WORLD_SIZE
    for step in range(STEP_COUNT):
        for microbatch in range(MICROBATCH_COUNT):
            batch = make_batch(100 * data_parallel_rank + 10 * step + microbatch)
            with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
                loss = compute_loss(model, batch, is_fused)
                (loss / MICROBATCH_COUNT).backward()
            run.record("loss", loss)
        run.apply_sgd_step(model)
    return run


@pytest.mark.parametrize(
    ("family", "is_tied", "compute_loss", "fsdp_size"),
    [
        pytest.param("llama", False, compute_model_loss, 1, id="untied"),
        pytest.param("gemma2", True, compute_model_loss, 1, id="tied, softcap"),
        pytest.param("phi", False, compute_entropy_objective, 1, id="bias, model_token_stats"),
        pytest.param("llama", False, compute_model_loss, 2, id="with fsdp"),
    ],
)
def test_training_matches_unpatched_model(tmp_path, family, is_tied, compute_loss, fsdp_size):
    args = train_model, tmp_path, family, {"tie_word_embeddings": is_tied}, compute_loss
    for fused, unfused in run_fused_and_unfused(*args, world_size=fsdp_size * WORLD_SIZE, fsdp_size=fsdp_size):
        assert_fused_run_matches(fused, unfused)


def run_step_with_logits(directory, is_fused):
    _clear_sharding_prop_cache()  # it holds an earlier test's equal mesh, whose process groups are destroyed
    model, run = load_sharded_model(directory, "phi", {"num_hidden_layers": 0}), TrainingRun()
    forward = torch.compile(apply_patch(model), backend="eager") if is_fused else model
    outputs = forward(**make_batch())
    assert is_lazy(outputs.logits) == is_fused
    if dist.get_rank() == 0:  # a collective here would block
        run.record("logits", outputs.logits[:])
    (outputs.loss + outputs.logits.square().mean()).backward()
    run.apply_sgd_step(model)
    return run


def test_logits_of_compiled_model_are_differentiable_and_readable_by_one_rank(tmp_path):
    for fused, unfused in run_fused_and_unfused(run_step_with_logits, tmp_path):
        assert_runs_close(fused, unfused)


def run_step_with_added_bias(directory, is_fused):
    plan, run = {"lm_head": "colwise_gather_output"}, TrainingRun()
    model = load_sharded_model(directory, "bart", {"tie_word_embeddings": False}, tp_plan=plan)
    with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
        loss = (apply_patch(model) if is_fused else model)(**make_batch()).loss
        loss.backward()
    run.record("loss", loss)
    run.record("gradient of the head", model.lm_head.weight.grad)
    return run


def test_unsharded_bias_after_the_head_is_fused(tmp_path):
    for fused, unfused in run_fused_and_unfused(run_step_with_added_bias, tmp_path):
        assert_fused_run_matches(fused, unfused)


def compute_losses_with_head_sharded_by_column(directory):
    model = load_sharded_model(directory, "llama", {}, tp_plan={"lm_head": "rowwise_split_input"})
    expected = model(**make_batch()).loss
    with assert_warns_unfused_once("forward has been replaced"):
        return apply_patch(model)(**make_batch()).loss.detach(), expected.detach()


def test_head_sharded_by_column_falls_back(tmp_path):
    for actual, expected in run_on_ranks(WORLD_SIZE, compute_losses_with_head_sharded_by_column, tmp_path):
        assert_close(actual, expected)
