"""Megatron Core's `GPTModel` with `compute_fused_loss` matches the same model without it, on the same ranks."""

import contextlib
import functools
import importlib.metadata
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.transformer import TransformerConfig

import fusedloss.integrations.megatron
from fusedloss.integrations.megatron import compute_fused_loss
from tests.support.head import count_matmuls
from tests.support.ranks import USES_RANK_POOL, CollectiveRecorder, run_on_ranks
from tests.support.training_runs import (
    MICROBATCH_COUNT,
    STEP_COUNT,
    WORLD_SIZE,
    TrainingRun,
    assert_bfloat16_run_accurate,
    assert_fused_run_matches,
    run_fused_and_unfused,
)

pytestmark = USES_RANK_POOL

VOCAB_SIZE, HIDDEN_SIZE, BATCH_SIZE, SEQUENCE_LENGTH = 102, 16, 3, 6


def make_layer_norm(cls, config, hidden_size, eps=1e-5, **unused_kwargs):
    """Replace Megatron's wrapper of `LayerNorm`, which rejects sequence parallelism because it marks no parameter."""
    norm = torch.nn.LayerNorm(hidden_size, eps, dtype=config.params_dtype)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


@contextlib.contextmanager
def start_model(is_tied=False, tensor_model_parallel_size=WORLD_SIZE, **options):
    """Yield a `GPTModel` in Megatron's DDP, with the CPU in place of the current GPU. There is no dropout."""
    with (
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch.object(type(tensor_parallel.get_cuda_rng_tracker()), "fork", contextlib.nullcontext),
        mock.patch.object(WrappedTorchNorm, "__new__", make_layer_norm),
        torch.compiler.set_stance("force_eager"),
    ):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=HIDDEN_SIZE,
            num_attention_heads=2,
            tensor_model_parallel_size=tensor_model_parallel_size,
            use_cpu_initialization=True,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            init_method_std=0.3,
            add_bias_linear=False,
            **options,
        )
        model = GPTModel(
            config, get_gpt_layer_local_spec(), VOCAB_SIZE, SEQUENCE_LENGTH, share_embeddings_and_output_weights=is_tied
        )
        try:
            ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
            yield DistributedDataParallel(config, ddp_config, model.to(config.params_dtype))
        finally:
            parallel_state.destroy_model_parallel()


def make_microbatch(seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCAB_SIZE, (BATCH_SIZE, SEQUENCE_LENGTH + 1), generator=generator)
    return {
        "input_ids": tokens[:, :-1],
        "labels": tokens[:, 1:],
        "position_ids": torch.arange(SEQUENCE_LENGTH).expand(BATCH_SIZE, -1),
        "attention_mask": torch.ones(1, 1, SEQUENCE_LENGTH, SEQUENCE_LENGTH, dtype=torch.bool).triu(1),
        "loss_mask": torch.randint(3, (BATCH_SIZE, SEQUENCE_LENGTH), generator=generator) / 2,
    }


def train_model(is_fused, reduction="none", step_count=STEP_COUNT, **options):
    run, processor = TrainingRun(), functools.partial(compute_fused_loss, reduction=reduction) if is_fused else None
    with start_model(**options) as model:
        for step in range(step_count):
            model.zero_grad_buffer()
            for index in range(MICROBATCH_COUNT):
                batch = make_microbatch(100 * parallel_state.get_data_parallel_rank() + 10 * step + index)
                with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
                    output = model(**batch, output_processor=processor)
                    loss = output if output.dim() == 0 else output.view(-1) @ batch["loss_mask"].view(-1)
                    (loss / batch["loss_mask"].sum()).backward()
                run.record("loss", output if reduction == "none" else loss)
            finalize_model_grads([model])
            for parameter in model.parameters():
                parameter.grad = parameter.main_grad.to(parameter.dtype)
            run.apply_sgd_step(model)
    return run


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="tensor parallel"),
        pytest.param({"is_tied": True, "reduction": "sum"}, id="tensor parallel, tied, sum"),
        pytest.param({"sequence_parallel": True, "is_tied": True}, id="sequence parallel, tied"),
        pytest.param({"sequence_parallel": True, "reduction": "sum"}, id="sequence parallel, sum"),
        pytest.param(
            {"tensor_model_parallel_size": 1, "use_mup": True, "mup_output_mult": 0.5}, id="data parallel, muP"
        ),
    ],
)
def test_training_matches_the_unfused_model(options):
    for fused, unfused in run_fused_and_unfused(train_model, **options):
        assert_fused_run_matches(fused, unfused)


def test_bfloat16_is_as_accurate_as_the_unfused_model():
    options = {"sequence_parallel": True, "step_count": 1}
    runs = run_fused_and_unfused(train_model, params_dtype=torch.bfloat16, bf16=True, **options)
    for (fused, unfused), float32_run in zip(
        runs, run_on_ranks(WORLD_SIZE, train_model, False, **options), strict=True
    ):
        assert_bfloat16_run_accurate(fused, unfused, float32_run)


def make_processor_arguments(model, sequence_length=SEQUENCE_LENGTH):
    hidden_states = torch.ones(sequence_length, BATCH_SIZE, HIDDEN_SIZE, requires_grad=True)
    arguments = {"hidden_states": hidden_states, "output_layer": model.module.output_layer, "output_weight": None}
    return arguments | {"config": model.config} | make_microbatch(0)


def count_work(sequence_parallel):
    """Return the head's matmul count, its collectives in backward, and the calls of its forward pre-hook."""
    with (
        start_model(sequence_parallel=sequence_parallel) as model,
        count_matmuls(BATCH_SIZE * SEQUENCE_LENGTH, VOCAB_SIZE // WORLD_SIZE) as matmuls,
    ):
        model.module.output_layer.register_forward_pre_hook(hook := mock.Mock(return_value=None))
        losses = compute_fused_loss(**make_processor_arguments(model, SEQUENCE_LENGTH // (1 + sequence_parallel)))
        with CollectiveRecorder() as recorder:
            losses.sum().backward()
    return sum(matmuls), recorder.calls, hook.call_count


@pytest.mark.parametrize(("sequence_parallel", "collective"), [(False, "allreduce"), (True, "reducescatter")])
def test_per_token_losses_take_three_matmuls_and_one_reduction(sequence_parallel, collective):
    expected = 3, [(collective, 4 * BATCH_SIZE * SEQUENCE_LENGTH * HIDDEN_SIZE)], 1
    assert run_on_ranks(WORLD_SIZE, count_work, sequence_parallel) == [expected] * WORLD_SIZE


def check_gradient_is_kept_beside_accumulation_fusion():
    with start_model() as model:
        weight = model.module.output_layer.weight
        weight.grad_added_to_main_grad = True  # as another use of the head sets it, with a kernel that needs CUDA
        compute_fused_loss(**make_processor_arguments(model)).sum().backward()
        assert weight.main_grad.any()


def test_gradient_is_kept_beside_accumulation_fusion():
    run_on_ranks(WORLD_SIZE, check_gradient_is_kept_beside_accumulation_fusion)


def check_unsupported_calls_raise():
    with start_model() as model:
        arguments = make_processor_arguments(model)
        for changes, message in [
            ({"labels": None}, "labels is None"),
            ({"reduction": "mean"}, "reduction is 'mean'"),
            ({"output_layer": torch.nn.Linear(2, 2)}, "output_layer is a Linear"),
            ({"config": mock.Mock(defer_embedding_wgrad_compute=True)}, "defer_embedding_wgrad_compute is True"),
            ({"labels": arguments["labels"].roll(dist.get_rank())}, "target must be the same on every rank"),
        ]:
            with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                compute_fused_loss(**arguments | changes)
        model.module.output_layer.gtp_remat_size = 2
        with pytest.raises(ValueError, match="gtp_remat_size is 2"):
            compute_fused_loss(**arguments)


def test_unsupported_calls_raise():
    run_on_ranks(WORLD_SIZE, check_unsupported_calls_raise)


def test_import_raises_if_the_hook_differs(monkeypatch):
    assert importlib.metadata.version("megatron-core") == fusedloss.integrations.megatron.TESTED_VERSION
    monkeypatch.setattr(GPTModel, "forward", lambda self, input_ids: None)
    with pytest.raises(ImportError, match=r"integrations\.megatron is tested with .* 0\.21\.0.* \(self, input_ids\)"):
        importlib.reload(fusedloss.integrations.megatron)
