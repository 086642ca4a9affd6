"""A patched TRL trainer takes the same step as an unpatched one, with fusedloss's kernels."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import fusedloss
from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close
from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.training_runs import record_and_run_launches
from tests.support.transformers_models import (
    LOSS_OPTIONS,
    assert_dicts_close,
    assert_warns_unfused_once,
    compute_reference_loss,
    frozen_gc,  # noqa: F401
    get_gradients,
    make_batch,
    make_model,
    patch_causal_lm,
    shift_labels,
)
from tests.support.trl_trainers import (
    drop_timing_metrics,
    make_trl_trainer,
    run_training_step,
    trl,
)

patch_trainer = pytest.importorskip("fusedloss.integrations.trl").patch_trainer


@pytest.fixture
def trainer_factory(tmp_path, monkeypatch):
    """`make_trl_trainer` with a temporary output directory and an isolated environment."""
    monkeypatch.setenv("CI", "1")  # disables TRL's telemetry
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # a trainer with bf16 sets it for the whole process
    torch.set_default_device(None)
    return lambda name, model=None, **kwargs: make_trl_trainer(name, tmp_path, model, **kwargs)


@contextlib.contextmanager
def disable_trl_heads():
    """Make any call of TRL's chunked head or chunked divergence raise."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(trl.trainer.utils._ChunkedLogProbFunction, "apply", None)
        monkeypatch.setattr("trl.kernels.chunked_divergence.ChunkedDivergenceFunction.apply", None)
        yield


def get_first_batch(trainer):
    return trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))


def assert_steps_close(actual, expected):
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=1e-5)
    assert actual.metrics["grad_norm"] > 0
    assert_close(actual.update, expected.update)


def assert_fused_step_matches_trl(make_trainer):
    """Compare one step of a patched and of an unpatched result of `make_trainer()`. Return the patched step."""
    expected, trainer = run_training_step(make_trainer()), patch_trainer(make_trainer())
    with disable_trl_heads():
        actual = run_training_step(trainer)
    assert actual.launches and not expected.launches
    assert_steps_close(actual, expected)
    return actual


PADDED_AND_SCALED = {"unpadded_vocab_size": 90, "logit_scale": 0.5}


# Each trainer runs with and without LoRA, since LoRA changes how it gets its reference model.
@pytest.mark.parametrize(
    ("name", "family", "model_config", "trainer_kwargs"),
    [
        pytest.param("SFT", "llama", {}, {"lora": True, "packing": True, "max_length": 8}, id="SFT, lora, packing"),
        pytest.param("SFT", "gemma2", {"unpadded_vocab_size": 90}, {}, id="SFT, softcap, padded vocabulary"),
        pytest.param("SFT", "mixtral", {}, {}, id="SFT, auxiliary loss"),
        pytest.param("SFT", "phi", {}, {"loss_type": "dft"}, id="SFT, dft, bias"),
        pytest.param("DPO", "llama", {}, {"lora": True}, id="DPO, lora"),
        pytest.param("DPO", "phi", PADDED_AND_SCALED, {}, id="DPO, bias, scale, padded vocabulary"),
        pytest.param("KTO", "llama", {}, {"lora": True}, id="KTO, lora"),
        pytest.param("KTO", "llama", {}, {}, id="KTO"),
        pytest.param("GRPO", "llama", {}, {"lora": True}, id="GRPO, lora"),
        pytest.param("GRPO", "gemma2", {}, {"entropy_coef": 0.1}, id="GRPO, softcap, entropy bonus"),
        pytest.param("RLOO", "llama", {}, {"lora": True}, id="RLOO, lora"),
        pytest.param(
            "RLOO", "mixtral", {"output_router_logits": False}, {"router_aux_loss_coef": 0.5}, id="RLOO, auxiliary loss"
        ),
        pytest.param("Distillation", "llama", {}, {"lora": True}, id="Distillation, lora, wider teacher"),
        pytest.param("Distillation", "phi", PADDED_AND_SCALED, {"beta": 0.3}, id="Distillation, softcapped teacher"),
    ],
)
def test_training_step_matches_trl(trainer_factory, name, family, model_config, trainer_kwargs):
    def make_trainer():
        teacher = make_model("gemma2") if (name, family) == ("Distillation", "phi") else None
        return trainer_factory(name, make_model(family, **model_config), teacher=teacher, **trainer_kwargs)

    step = assert_fused_step_matches_trl(make_trainer)
    assert ("aux_loss" in step.metrics) == (family == "mixtral")


def test_mixed_precision_applies_to_policy_and_reference_model(trainer_factory):
    unpatched, patched = trainer_factory("DPO", bf16=True), patch_trainer(trainer_factory("DPO", bf16=True))
    dtypes = []
    for model in (patched.model, patched.ref_model):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    expected, actual = run_training_step(unpatched), run_training_step(patched)
    assert len(dtypes) >= 4 and set(dtypes) == {torch.bfloat16}
    assert actual.metrics["logps/chosen"] == pytest.approx(expected.metrics["logps/chosen"], rel=2**-8)


def test_cast_lm_head_to_fp32_is_applied_under_mixed_precision(trainer_factory):
    def compute_log_probs(trainer):
        input_ids = torch.arange(3, 15, device=trainer.model.device).view(2, 6)
        return trainer._get_per_token_logps_and_entropies(trainer.model, input_ids, torch.ones_like(input_ids), 4)[0]

    trainer = trainer_factory("GRPO", make_model().bfloat16(), bf16=True, cast_lm_head_to_fp32=True)
    expected = compute_log_probs(trainer)
    with disable_trl_heads():
        assert_close(compute_log_probs(patch_trainer(trainer)), expected)


def test_evaluation_matches_trl(trainer_factory):
    trainer = trainer_factory("SFT")
    expected = drop_timing_metrics(trainer.evaluate())
    with disable_trl_heads():
        assert drop_timing_metrics(patch_trainer(trainer).evaluate()) == pytest.approx(expected, rel=1e-5)


MATMUL_KERNELS = {
    "distillation_logits_kernel",
    "linear_cross_entropy_partial_stats_kernel",
    "linear_cross_entropy_exponentials_kernel",
    "linear_cross_entropy_grad_logits_kernel",
    "chunked_linear_hidden_gradient_kernel",
}


def count_matmul_launches(launches):
    """Count the vocabulary matmuls of one chunk, without the retry of the exponentials, which needs an overflow."""
    return sum(
        name in MATMUL_KERNELS or arguments.get("mode") in ("write", "add_always")
        for name, arguments in launches
        if name != "linear_cross_entropy_exponentials_kernel"
        or arguments["shifts"].initial is not arguments["shifts"].raised
    )


@pytest.mark.parametrize(("name", "expected_count"), [("SFT", 3), ("Distillation", 4)])
def test_vocabulary_matmul_count(trainer_factory, name, expected_count):
    trainer = patch_trainer(trainer_factory(name, bf16=True))
    trainer.model.train()
    inputs = get_first_batch(trainer)
    with record_and_run_launches() as forward_launches:
        loss = trainer.compute_loss(trainer.model, inputs)
    with record_and_run_launches() as backward_launches:
        loss.backward()
    assert count_matmul_launches(forward_launches + backward_launches) == expected_count
    # Only a reduced loss computes this gradient in forward. A per-token loss recomputes large logits in backward.
    assert "chunked_linear_hidden_gradient_kernel" in dict(forward_launches)


def test_batch_with_all_labels_ignored_has_zero_loss_and_gradients(trainer_factory):
    trainer = patch_trainer(trainer_factory("SFT"))
    inputs = get_first_batch(trainer)
    inputs["labels"].fill_(-100)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    assert loss == 0 and all(not parameter.grad.any() for parameter in trainer.model.parameters())


def test_compiled_model_is_fused_and_does_not_recompile(trainer_factory):
    trainer = patch_trainer(trainer_factory("SFT", make_model(num_hidden_layers=0)))
    inputs, graphs = get_first_batch(trainer), []
    expected = trainer.compute_loss(trainer.model, inputs)
    compiled_model = torch.compile(trainer.model, backend=lambda graph, _: graphs.append(graph) or graph)
    with disable_trl_heads():
        assert_close(trainer.compute_loss(compiled_model, inputs), expected)
        graph_count = len(graphs)
        assert_close(trainer.compute_loss(compiled_model, inputs), expected)
    assert len(graphs) == graph_count > 0


def test_patch_modifies_only_the_trainer_instance(trainer_factory):
    other_trainer, trainer = trainer_factory("SFT"), trainer_factory("SFT")
    namespaces = [trl.trainer.utils, trl.SFTTrainer, type(trainer.model), trainer.model]
    snapshots = [dict(vars(namespace)) for namespace in namespaces]
    assert patch_trainer(patch_trainer(trainer)) is trainer
    inputs = get_first_batch(trainer)
    trainer.compute_loss(trainer.model, inputs)
    for namespace, snapshot in zip(namespaces, snapshots, strict=True):
        assert all(vars(namespace)[name] is member for name, member in snapshot.items())
    with record_and_run_launches() as launches:
        other_trainer.compute_loss(trainer.model, inputs)
    assert not launches


def test_subclass_with_custom_loss_receives_per_token_values(trainer_factory):
    class SquaredLossTrainer(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **unused_kwargs):
            return model(**inputs, fused_lm_head=True).log_probs.square().mean() / 10

    assert_fused_step_matches_trl(lambda: trainer_factory("SFT", subclass=SquaredLossTrainer))
    with pytest.raises(ValueError, match=r"z_loss must be 0.* compute_loss other than"):
        patch_trainer(
            trainer_factory("SFT", patch_causal_lm(make_model(), **LOSS_OPTIONS), subclass=SquaredLossTrainer)
        )


def test_subclass_that_bypasses_trl_head_warns(trainer_factory):
    class LogitsTrainer(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **unused_kwargs):
            return model(**inputs).loss

    trainer = patch_trainer(trainer_factory("SFT", subclass=LogitsTrainer))
    with pytest.warns(NotFusedWarning, match="LogitsTrainer runs unfused"):
        trainer.compute_loss(trainer.model, get_first_batch(trainer))


@pytest.mark.parametrize("patch_first", [True, False])
def test_sft_applies_loss_options_fused_and_in_eager_mode(trainer_factory, patch_first):
    model = patch_causal_lm(make_model(), **LOSS_OPTIONS) if patch_first else make_model()
    trainer = patch_trainer(trainer_factory("SFT", model, lora=patch_first))
    patch_causal_lm(model, **LOSS_OPTIONS)
    inputs = get_first_batch(trainer)
    logits = trainer.model(inputs["input_ids"], inputs["attention_mask"]).logits
    expected = compute_reference_loss(logits, shift_labels(inputs["labels"]), **LOSS_OPTIONS)
    assert_close(trainer.compute_loss(trainer.model, inputs), expected)
    with fusedloss.eager():
        assert_close(trainer.compute_loss(trainer.model, inputs), expected)


@pytest.mark.parametrize("name", ["SFT", "DPO", "Distillation"])
def test_workspace_option_is_applied(trainer_factory, name):
    trainer = patch_trainer(trainer_factory(name, patch_causal_lm(make_model(), workspace_mib=1e-6)))
    with pytest.raises(ValueError, match="workspace_mib"):
        trainer.train()


def test_tail_option_is_applied(trainer_factory):
    with pytest.raises(TypeError, match="tail is '8bit', which needs bfloat16"):
        patch_trainer(trainer_factory("SFT", patch_causal_lm(make_model(), tail="8bit"))).train()


@pytest.mark.parametrize(
    ("name", "trainer_kwargs", "options"),
    [
        pytest.param("SFT", {"loss_type": "dft"}, {"z_loss": 0.1}, id="dft, z_loss"),
        pytest.param("DPO", {}, {"tail": "8bit"}, id="DPO, tail"),
        pytest.param("Distillation", {}, {"label_smoothing": 0.1}, id="Distillation, label_smoothing"),
    ],
)
def test_sft_only_options_raise_with_other_losses(trainer_factory, name, trainer_kwargs, options):
    trainer = patch_trainer(trainer_factory(name, **trainer_kwargs))
    patch_causal_lm(trainer.model, **options)
    with pytest.raises(ValueError, match="only to SFTTrainer's default loss"):
        trainer.train()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("patch_first", [True, False])
def test_patched_model_in_unpatched_trainer_recommends_patch_trainer(trainer_factory, patch_first, lora):
    def compute_loss(patch_model):
        model = make_model()
        trainer = trainer_factory("SFT", patch_model(model) if patch_first else model, lora=lora)
        patch_model(model)
        return trainer.compute_loss(trainer.model, get_first_batch(trainer))

    with pytest.raises(ValueError, match=r"z_loss must be 0 .*patch_trainer"):
        compute_loss(functools.partial(patch_causal_lm, **LOSS_OPTIONS))
    with pytest.warns(NotFusedWarning, match="patch_trainer"):
        assert compute_loss(patch_causal_lm) == compute_loss(lambda model: model)


@pytest.mark.parametrize("name", ["SFT", "Distillation"])
def test_eager_mode_runs_trl_implementation(trainer_factory, name):
    with fusedloss.eager():
        actual = run_training_step(patch_trainer(trainer_factory(name, patch_causal_lm(make_model()))))
    assert not actual.launches and actual.metrics == run_training_step(trainer_factory(name)).metrics


@pytest.mark.parametrize(
    ("name", "model_fn", "trainer_kwargs", "reason"),
    [
        pytest.param("DPO", make_model, {"use_weighting": True}, "log_sum_sq_probs", id="use_weighting"),
        pytest.param("KTO", lambda: make_model("gemma2"), {}, "soft-capped", id="mean of softcapped logits"),
        pytest.param("SFT", lambda: make_model().double(), {}, "float64", id="float64"),
        pytest.param("SFT", make_model, {"label_smoothing_factor": 0.1}, "label_smoothing_factor", id="loss override"),
    ],
)
def test_unsupported_setup_falls_back_to_trl_and_warns_once(trainer_factory, name, model_fn, trainer_kwargs, reason):
    with assert_warns_unfused_once(reason):
        actual = run_training_step(patch_trainer(trainer_factory(name, model_fn(), **trainer_kwargs)))
    assert_steps_close(actual, run_training_step(trainer_factory(name, model_fn(), **trainer_kwargs)))


def test_dpo_rewards_are_exactly_zero_while_the_model_equals_its_reference(trainer_factory):
    trainer = trainer_factory("DPO")
    trainer.ref_model.load_state_dict(trainer.model.state_dict())
    metrics = run_training_step(patch_trainer(trainer)).metrics
    assert [metrics[f"rewards/{name}"] for name in ("chosen", "rejected", "accuracies")] == [0, 0, 0]


def test_grpo_log_probs_over_a_sampling_mask_match_trl(trainer_factory):
    input_ids = torch.randint(3, 20, (2, 7))
    sampling_mask = torch.cat([input_ids[:, 3:, None], torch.randint(-1, 20, (2, 4, 5))], -1)

    def compute_log_probs(trainer):
        log_probs, entropies, _ = trainer._get_per_token_logps_and_entropies(
            trainer.model, input_ids, torch.ones_like(input_ids), 4, compute_entropy=True, sampling_mask=sampling_mask
        )
        log_probs.sum().backward()
        return get_gradients(trainer.model) | {"log_probs": log_probs, "entropies": entropies}

    expected = compute_log_probs(trainer_factory("GRPO"))
    with disable_trl_heads():
        assert_dicts_close(compute_log_probs(patch_trainer(trainer_factory("GRPO"))), expected)


def make_rollout_batch(trainer, has_sampling_mask):
    """Return a collated batch of two completions, with the sampler's top 3 tokens, of which one is padding."""
    row = trl.trainer.async_grpo_trainer.TreeRow()
    for input_ids, advantage in (([3, 4, 5, 6], 1.0), ([7, 8, 9, 10, 11], -0.5)):
        length = len(input_ids)
        sample = {
            "input_ids": np.array(input_ids),
            "completion_mask": (np.arange(length) >= 2).astype(np.int64),
            "old_log_probs": np.full(length, -5.0, dtype=np.float32),
            "sampling_mask": np.zeros(0, dtype=np.int64),
            "sampling_mask_counts": np.zeros(length, dtype=np.int64),
            "sampler_ids": np.array([[token, token + 20, -1] for token in input_ids]),
            "sampler_log_probs": np.array([[-5.0, -4.5, -np.inf]] * length, dtype=np.float32),
        }
        if has_sampling_mask:  # each completion token was drawn from three candidates
            sample["sampling_mask"] = np.add.outer(input_ids[2:], [0, 20, 9]).flatten()
            sample["sampling_mask_counts"] = 3 * sample["completion_mask"]
        row.add(sample | {"advantage": advantage, "group_id": 0, "metrics": {}})
    return trainer._prepare_inputs(trl.trainer.async_grpo_trainer.DataCollatorForRollout(0)([[row]]))


@pytest.mark.parametrize(("score_centering", "has_sampling_mask"), [(True, True), (True, False), (False, True)])
def test_async_grpo_loss_metrics_and_gradients_match_trl(
    trainer_factory, monkeypatch, score_centering, has_sampling_mask
):
    for name in ("AsyncVLLMClient", "WeightTransferClient", "AsyncRolloutWorker"):  # they need a vLLM server
        monkeypatch.setattr(f"trl.trainer.async_grpo_trainer.{name}", mock.MagicMock())
    monkeypatch.setattr("trl.trainer.async_grpo_trainer.get_peak_flops_per_device", lambda *args: None)  # needs a GPU
    make_trainer = functools.partial(trainer_factory, "AsyncGRPO", score_centering=score_centering)

    def compute_loss(trainer):
        trainer.model.set_attn_implementation("sdpa")  # TRL's tree attention needs FlashAttention
        with record_and_run_launches() as launches:
            loss = trainer.compute_loss(trainer.model, make_rollout_batch(trainer, has_sampling_mask))
            loss.backward()
        metrics = {name: value for name, (value,) in trainer._metrics["train"].items()}
        return get_gradients(trainer.model) | {"loss": loss}, metrics, launches

    expected, expected_metrics, _ = compute_loss(make_trainer())
    with disable_trl_heads():
        actual, actual_metrics, launches = compute_loss(patch_trainer(make_trainer()))
    assert launches and actual["lm_head.weight"].any()
    assert_dicts_close(actual, expected)
    assert actual_metrics == pytest.approx(expected_metrics, rel=1e-5, abs=1e-5)


def test_unsupported_trainer_type_raises():
    with pytest.raises(TypeError, match="trainer is a int, but must be one of TRL's SFTTrainer"):
        patch_trainer(3)


def test_incompatible_private_api_raises_and_trainer_is_not_modified(trainer_factory, monkeypatch):
    def assert_patch_raises(trainer, mismatch):
        attribute_names = set(vars(trainer))
        with pytest.raises(RuntimeError, match=mismatch + r".*fusedloss\[trl\]"):
            patch_trainer(trainer)
        assert set(vars(trainer)) == attribute_names

    trainer = trainer_factory("SFT")
    monkeypatch.setattr(trl.trainer.utils._ChunkedLogProbFunction, "forward", lambda ctx, hidden, new_parameter: None)
    assert_patch_raises(trainer, "new_parameter")
    forward = trainer.model.forward.__func__
    trainer.model.forward = functools.wraps(forward)(lambda *args, **kwargs: None).__get__(trainer.model)
    assert_patch_raises(trainer, "test_trl has wrapped the forward")
    del trainer.model.forward
    assert_patch_raises(trainer, "not the one that add_fused_lm_head installs")
    trainer = trainer_factory("Distillation")
    monkeypatch.setattr(trl.DistillationTrainer, "_compute_loss", lambda self: None)
    assert_patch_raises(trainer, "does not use _chunked_divergence_loss")


def compute_gradients_with_sharded_head():
    """Run on each rank. TRL's forward reads the head's weight without calling the head, so it stays a `DTensor`."""
    from fusedloss.integrations.trl._fused_forward import make_fused_forward

    model = make_model()
    trl.trainer.utils.add_fused_lm_head(model)
    model.forward = make_fused_forward(model, None, lambda: None, is_sum_reduced=False)
    for module in (model.lm_head, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    model(**make_batch(dist.get_rank()), fused_lm_head=True).loss.backward()
    return {name: gradient.full_tensor() for name, gradient in get_gradients(model).items()}


@USES_RANK_POOL
def test_gradient_of_head_in_separate_fsdp_unit_is_averaged_over_ranks():
    with torch.device("cpu"):
        model = make_model()
        for rank in range(2):
            (model(**make_batch(rank)).loss / 2).backward()
    for actual in run_on_ranks(2, compute_gradients_with_sharded_head):
        assert_dicts_close(actual, get_gradients(model))
