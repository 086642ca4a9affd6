"""torchtitan's `TrainingEngine` with a tiny Llama, on CPU ranks. Import this module before torchtitan.

The data loader's library, which has no build for Python 3.15, TensorBoard and the GPU memory monitor are mocks. Causal
attention replaces FlexAttention, which has no backward on the CPU.
"""

# ruff: noqa: E402

import contextlib
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

for _name in ("grain", "grain.python", "grain.experimental", "tensorboard.compat.proto.summary_pb2"):
    sys.modules[_name] = mock.MagicMock()
sys.modules["torch.utils.tensorboard"] = mock.MagicMock()
with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
    import torchtitan.tools.utils  # noqa: F401

from torchtitan import training_engine
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config.configs import DebugConfig, PrecisionConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.llama3 import flavors

from tests.support.training_runs import set_launcher_environment

VOCAB_SIZE, HIDDEN_SIZE, TOKEN_COUNT = 102, 16, 12


def _compute_causal_attention(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **unused_kwargs):
    heads = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
    return F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


def _make_model_config(parallelism, is_tied):
    config = flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=TOKEN_COUNT, attn_backend="flex")
    config.dim = config.norm.normalized_shape = HIDDEN_SIZE
    config.tok_embeddings.embedding_dim = config.lm_head.in_features = HIDDEN_SIZE
    config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = VOCAB_SIZE
    config.lm_head.param_init = flavors._output_linear_init(HIDDEN_SIZE)
    config.enable_weight_tying = is_tied
    config.layers = flavors._build_llama3_layers(
        n_layers=2,
        dim=HIDDEN_SIZE,
        n_heads=2,
        hidden_dim=32,
        rope=flavors.ComplexRoPE.Config(dim=HIDDEN_SIZE // 2, max_context_length=TOKEN_COUNT),
        attn_backend="flex",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    return config


@contextlib.contextmanager
def start_engine(loss_config, output_directory, *, is_tied, param_dtype="float32", **parallelism_config):
    """Yield an initialized engine, whose weights are the same on each call."""
    _clear_sharding_prop_cache()  # it holds the meshes of this process's earlier engines, which FSDP rejects
    parallelism = ParallelismConfig(**parallelism_config)
    config = training_engine.TrainingEngine.Config(
        loss=loss_config,
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.1)])),
        training=TrainingConfig(num_tokens_per_microbatch_per_dp_rank=TOKEN_COUNT, disable_accelerator_graphs=True),
        parallelism=parallelism,
        debug=DebugConfig(seed=0),
    )
    with set_launcher_environment() as monkeypatch, torch.compiler.set_stance("force_eager"):
        monkeypatch.setattr(training_engine, "build_device_memory_monitor", mock.MagicMock())
        monkeypatch.setattr(training_engine.dist_utils, "set_pg_timeouts", mock.MagicMock())  # needs a device index
        monkeypatch.setattr(FlexInnerAttention, "forward", _compute_causal_attention)
        if param_dtype != "float32":  # the CPU has no matmul whose output is wider than its operands
            monkeypatch.setattr("torchtitan.models.common.linear.linear.uses_inplace_wgrad_accum", lambda *args: False)
        engine = training_engine.TrainingEngine(
            config,
            model_config=_make_model_config(parallelism, is_tied),
            precision=PrecisionConfig(param_dtype=param_dtype),
            max_num_documents=None,
            output_dir=str(output_directory),
        )
        engine.initialize(hf_assets_path=str(output_directory))
        for module in engine.model_parts[0].modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        yield engine


def make_microbatch(seed):
    """Return one document, whose count of ignored labels depends on `seed`."""
    tokens = torch.randint(VOCAB_SIZE, (TOKEN_COUNT + 1,), generator=torch.Generator().manual_seed(seed))
    labels = tokens[1:].clone()
    labels[: 1 + seed % 3] = -100
    return TokenizedTrainingMicrobatch(
        input=tokens[:-1],
        labels=labels,
        positions=torch.arange(TOKEN_COUNT),
        padding_mask=torch.zeros(TOKEN_COUNT, dtype=torch.bool),
        loss_token_counts=(labels >= 0).sum(),
        routing_token_counts=torch.tensor([TOKEN_COUNT]),
    )
