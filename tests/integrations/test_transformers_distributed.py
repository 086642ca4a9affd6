"""A patched model under DDP and FSDP on two processes matches the unpatched model on one process."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close
from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.transformers_models import (
    add_lora,
    assert_dicts_close,
    get_gradients,
    is_lazy,
    make_batch,
    make_model,
    patch_causal_lm,
)

from fusedloss.integrations.transformers import model_token_stats  # isort: skip

pytestmark = USES_RANK_POOL

WORLD_SIZE, STEP_COUNT = 2, 2


def apply_fsdp(model, units=()):
    """Shard `model`, its first layer, and each group of module names in `units`. Each forward frees the weights."""
    fsdp_kwargs = {"mesh": init_device_mesh("cpu", (WORLD_SIZE,)), "reshard_after_forward": True}
    for names in (["model.layers.0"], *units):
        fully_shard([model.get_submodule(name) for name in names], **fsdp_kwargs)
    return fully_shard(model, **fsdp_kwargs)


def apply_replicate(model, units):
    for name in (*units[0], ""):
        replicate(model.get_submodule(name), mesh=init_device_mesh("cpu", (WORLD_SIZE,), mesh_dim_names=("replicate",)))
    return model


def gather_full_tensors(tensors):
    return {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in tensors.items()}


def train_model(model, wrapped_model, ranks, uses_logits):
    """Train on the batches of `ranks`. Return the `(loss, logits)` of each forward, and the final weights.

    The logits are read last, when the weights that produced them have been freed and updated.
    """
    optimizer, all_outputs = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        for rank in ranks:
            outputs = wrapped_model(**make_batch(WORLD_SIZE * step + rank), use_cache=False)
            objective = outputs.loss + outputs.logits.square().mean() if uses_logits else outputs.loss
            (objective / len(ranks)).backward()
            all_outputs.append(outputs)
        optimizer.step()
    weights = gather_full_tensors(model.state_dict())
    expect_lazy = hasattr(model, "_fusedloss_options") and not uses_logits
    assert all(is_lazy(outputs.logits) == expect_lazy for outputs in all_outputs)
    return [(outputs.loss.detach(), outputs.logits.detach()[:]) for outputs in all_outputs], weights


def train_patched_model(family, wrap_model, wrap_kwargs, uses_logits):
    model = patch_causal_lm(make_model(family))
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotFusedWarning)
        return train_model(model, wrap_model(model, **wrap_kwargs), [dist.get_rank()], uses_logits)


def train_unpatched_model(family, uses_logits):
    model = make_model(family)
    return train_model(model, model, range(WORLD_SIZE), uses_logits)


@pytest.mark.parametrize(
    ("family", "wrap_model", "wrap_kwargs", "uses_logits"),
    [
        pytest.param("gemma2", DistributedDataParallel, {}, False, id="ddp"),
        pytest.param("llama", DistributedDataParallel, {"find_unused_parameters": True}, False, id="ddp, find_unused"),
        pytest.param("llama", DistributedDataParallel, {"static_graph": True}, False, id="ddp, static_graph"),
        pytest.param("gemma2", apply_fsdp, {}, False, id="fsdp, root unit"),
        pytest.param("phi", apply_fsdp, {"units": [["lm_head"]]}, False, id="fsdp, head unit"),
        pytest.param("mixtral", apply_fsdp, {"units": [["model.norm", "lm_head"]]}, False, id="fsdp, grouped unit"),
        pytest.param("gemma2", apply_fsdp, {"units": [["model.embed_tokens", "lm_head"]]}, False, id="fsdp, tied unit"),
        pytest.param("granite", apply_fsdp, {"units": [["lm_head"]]}, True, id="fsdp, gradient through logits"),
    ],
)
def test_training_matches_single_process(family, wrap_model, wrap_kwargs, uses_logits):
    # A rank process computes the expected values too, so that both sides run on the CPU.
    ((expected_steps, expected_weights),) = run_on_ranks(1, train_unpatched_model, family, uses_logits)
    results = run_on_ranks(WORLD_SIZE, train_patched_model, family, wrap_model, wrap_kwargs, uses_logits)
    for rank, (steps, weights) in enumerate(results):
        assert_dicts_close(weights, expected_weights)
        for (loss, logits), (expected_loss, expected_logits) in zip(
            steps, expected_steps[rank::WORLD_SIZE], strict=True
        ):
            assert_close(loss, expected_loss)
            assert_close(logits, expected_logits)


def run_fsdp1_step_with_head_adapter(is_patched):
    from peft.utils.other import fsdp_auto_wrap_policy

    model = add_lora(patch_causal_lm(make_model()) if is_patched else make_model())
    wrapped_model = FullyShardedDataParallel(
        model, auto_wrap_policy=fsdp_auto_wrap_policy(model), device_id=torch.device("cpu")
    )
    with pytest.warns(NotFusedWarning, match="FullyShardedDataParallel") if is_patched else contextlib.nullcontext():
        loss = wrapped_model(**make_batch(dist.get_rank()), use_cache=False).loss
    loss.backward()
    return get_gradients(wrapped_model) | {"loss": loss.detach()}


def test_fsdp1_wrapping_the_head_adapter_falls_back():
    pytest.importorskip("peft")
    results = (run_on_ranks(WORLD_SIZE, run_fsdp1_step_with_head_adapter, is_patched) for is_patched in (True, False))
    for actual, expected in zip(*results, strict=True):
        assert_dicts_close(actual, expected)


def run_frozen_head_step(wrap_model, unit):
    model, expected = patch_causal_lm(make_model()), make_model()(**make_batch())
    model.lm_head.requires_grad_(False)
    actual = wrap_model(model, [[unit]])(**make_batch(), use_cache=False)
    actual.loss.backward()
    assert is_lazy(actual.logits)
    assert torch.equal(actual.logits, expected.logits)
    return actual.loss.detach(), expected.loss.detach()


@pytest.mark.parametrize(
    ("wrap_model", "unit"), [(apply_fsdp, "lm_head"), (apply_replicate, "lm_head"), (apply_replicate, "model.layers.0")]
)
def test_logits_are_readable_after_fsdp_frees_a_frozen_head(wrap_model, unit):
    for actual, expected in run_on_ranks(WORLD_SIZE, run_frozen_head_step, wrap_model, unit):
        assert_close(actual, expected)


def run_mixed_precision_step(is_patched):
    model, mesh = make_model(), init_device_mesh("cpu", (WORLD_SIZE,))
    head_policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=head_policy)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    outputs = (patch_causal_lm(model) if is_patched else model)(**make_batch(dist.get_rank()), use_cache=False)
    outputs.loss.backward()
    assert is_lazy(outputs.logits) == is_patched
    grad_weight = model.lm_head.weight.grad.full_tensor()
    return {"loss": outputs.loss.detach(), "logits": outputs.logits.detach()[:], "grad_weight": grad_weight}


def test_fsdp_mixed_precision_with_patch_after_sharding():
    results = (run_on_ranks(WORLD_SIZE, run_mixed_precision_step, is_patched) for is_patched in (True, False))
    for actual, expected in zip(*results, strict=True):
        assert actual["loss"] != actual["loss"].bfloat16(), "the loss was cast to the head's output_dtype"
        assert torch.equal(actual["logits"], expected["logits"])
        for name in ("loss", "grad_weight"):
            assert_close(actual[name], expected[name], torch.bfloat16)


def compute_token_stats_gradients(wrap_model, wrap_kwargs):
    """Return the gradients of the summed negative log-probabilities: distributed, and from one process."""
    local_model, model = make_model(), make_model()
    losses = [local_model(**make_batch(rank), num_items_in_batch=1).loss for rank in range(WORLD_SIZE)]
    (sum(losses) / WORLD_SIZE).backward()
    wrapped_model = wrap_model(model, **wrap_kwargs)
    for _ in range(2):  # DDP reports an unfinished reduction only in the next step
        model.zero_grad()
        (-model_token_stats(wrapped_model, **make_batch(dist.get_rank()), use_cache=False).log_prob.sum()).backward()
    return gather_full_tensors(get_gradients(model)), get_gradients(local_model)


@pytest.mark.parametrize(
    ("wrap_model", "wrap_kwargs"),
    [
        pytest.param(DistributedDataParallel, {"find_unused_parameters": True}, id="ddp"),
        pytest.param(apply_fsdp, {}, id="fsdp, root unit"),
        pytest.param(apply_fsdp, {"units": [["lm_head"]]}, id="fsdp, head unit"),
    ],
)
def test_token_stats_gradients_match_single_process(wrap_model, wrap_kwargs):
    for actual, expected in run_on_ranks(WORLD_SIZE, compute_token_stats_gradients, wrap_model, wrap_kwargs):
        assert_dicts_close(actual, expected)
