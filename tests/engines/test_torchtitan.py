"""In torchtitan's `TrainingEngine`, `FusedLinearLoss` matches `ChunkedLossWrapper` on the same ranks."""

import importlib
import itertools

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.torchtitan_engine import HIDDEN_SIZE, TOKEN_COUNT, VOCAB_SIZE, make_microbatch, start_engine
from tests.support.training_runs import (
    MICROBATCH_COUNT,
    STEP_COUNT,
    WORLD_SIZE,
    TrainingRun,
    assert_bfloat16_run_accurate,
    assert_fused_run_matches,
    assert_runs_close,
    run_fused_and_unfused,
)

# isort: split
import torchtitan
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss, MSELoss
from torchtitan.models.common import Linear
from torchtitan.models.common.mtp import MTPCrossEntropyLoss

import fusedloss.integrations.torchtitan
from fusedloss.integrations.torchtitan import FusedLinearLoss

pytestmark = USES_RANK_POOL


def make_loss_config(loss_fn, is_fused):
    return (FusedLinearLoss if is_fused else ChunkedLossWrapper).Config(loss_fn=loss_fn, num_chunks=2)


def train_model(directory, is_fused, z_loss_weight=None, trains_only_head=False, **engine_kwargs):
    loss_fn, run = CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE, z_loss_weight=z_loss_weight), TrainingRun()
    with start_engine(make_loss_config(loss_fn, is_fused), directory, **engine_kwargs) as engine:
        (model,), context = engine.model_parts, engine.parallelism_context
        if trains_only_head:
            model.requires_grad_(False).lm_head.requires_grad_(True)
        data_rank = dist.get_rank() if context.dp_enabled else 0
        for step in range(STEP_COUNT):
            seeds = range(100 * data_rank + 10 * step, 100 * data_rank + 10 * step + MICROBATCH_COUNT)
            microbatches = list(map(make_microbatch, seeds))
            with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
                result = engine.forward_backward(
                    microbatch_groups=[microbatches] if context.pp_enabled else [[batch] for batch in microbatches],
                    global_loss_token_counts=40 + step,
                    global_routing_token_counts=torch.tensor([48]),
                )
            run.record("loss", result.loss)
            for metrics in itertools.chain(*result.loss_metrics):
                assert bool(metrics) == bool(z_loss_weight)
                for name, value in metrics.items():
                    run.record(name, value)
            run.apply_sgd_step(model)
    return run


TENSOR_PARALLEL = {"tensor_parallel_degree": 2}


@pytest.mark.parametrize(
    ("is_tied", "options"),
    [
        pytest.param(False, {"z_loss_weight": 0.1, "fsdp_reshard_after_forward": "always"}, id="fsdp, z-loss"),
        pytest.param(True, {"fsdp_defer_gradient_reduction": True}, id="fsdp, tied, deferred reduction"),
        pytest.param(False, {"trains_only_head": True}, id="fsdp, frozen decoder"),
        pytest.param(False, TENSOR_PARALLEL | {"z_loss_weight": 0.1}, id="sequence parallel, z-loss"),
        pytest.param(True, TENSOR_PARALLEL | {"enable_sequence_parallel": False}, id="tensor parallel, tied"),
        pytest.param(False, {"pipeline_parallel_degree": 2, "num_pp_microbatches": MICROBATCH_COUNT}, id="pipeline"),
    ],
)
def test_training_matches_chunked_loss(tmp_path, is_tied, options):
    first_runs, last_runs = run_fused_and_unfused(train_model, tmp_path, is_tied=is_tied, **options)
    assert_runs_close(*first_runs)  # a pipeline's first stage has no head
    assert_fused_run_matches(*last_runs)


def test_bfloat16_training_is_as_accurate_as_chunked_loss(tmp_path):
    float32_runs = run_on_ranks(WORLD_SIZE, train_model, tmp_path, is_fused=False, is_tied=True)
    bfloat16_runs = run_fused_and_unfused(train_model, tmp_path, is_tied=True, param_dtype="bfloat16")
    for runs, float32_run in zip(bfloat16_runs, float32_runs, strict=True):
        assert_bfloat16_run_accurate(*runs, float32_run)


def run_multi_token_step(is_fused):
    torch.manual_seed(0)
    loss_fn, run = make_loss_config(MTPCrossEntropyLoss.Config(mtp_scale=0.4), is_fused).build(), TrainingRun()
    head = Linear.Config(in_features=HIDDEN_SIZE, out_features=VOCAB_SIZE, bias=True).build()
    hidden = torch.randn(3, TOKEN_COUNT, HIDDEN_SIZE, requires_grad=True)
    labels = tuple(make_microbatch(seed).labels for seed in range(3))
    loss_fn.set_lm_head(head)
    with run.monitor(VOCAB_SIZE, HIDDEN_SIZE), torch.compiler.set_stance("force_eager"):
        loss, _ = loss_fn(hidden.unbind(), labels, torch.tensor([11, 10, 9]))
        loss.backward()
    run.record("loss", loss)
    run.record("gradient of hidden", hidden.grad)
    run.apply_sgd_step(head)
    return run


def test_multi_token_prediction_matches_chunked_loss():
    for fused, unfused in run_fused_and_unfused(run_multi_token_step, world_size=1):
        assert_fused_run_matches(fused, unfused)


def test_workspace_option_is_applied():
    loss_fn = FusedLinearLoss.Config(workspace_mib=1e-6).build()
    loss_fn.set_lm_head(Linear.Config(in_features=HIDDEN_SIZE, out_features=VOCAB_SIZE).build())
    with pytest.raises(ValueError, match="workspace_mib"):
        loss_fn(torch.randn(4, HIDDEN_SIZE), torch.arange(4))


def test_unsupported_loss_or_head_raises():
    class ScaledLinear(Linear):
        def _linear(self, input, weight, bias):
            return 2 * super()._linear(input, weight, bias)

    with pytest.raises(TypeError, match="loss_fn configures a MSELoss"):
        FusedLinearLoss.Config(loss_fn=MSELoss.Config()).build()
    with pytest.raises(TypeError, match="lm_head is a ScaledLinear"):
        FusedLinearLoss.Config().build().set_lm_head(ScaledLinear(Linear.Config(in_features=2, out_features=2)))


def test_import_raises_if_the_hook_differs(monkeypatch):
    assert torchtitan.__version__ == fusedloss.integrations.torchtitan.TESTED_VERSION
    monkeypatch.setattr(ChunkedLossWrapper, "set_lm_head", lambda self, head, norm: None)
    with pytest.raises(ImportError, match=r"tested with torchtitan 0\.5\.0.* takes \(self, head, norm\)"):
        importlib.reload(fusedloss.integrations.torchtitan)
    monkeypatch.delattr("torchtitan.components.loss.ChunkedLossWrapper")
    with pytest.raises(ImportError, match=r"ChunkedLossWrapper\.set_lm_head cannot be imported"):
        importlib.reload(fusedloss.integrations.torchtitan)
