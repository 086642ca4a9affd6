"""`DTensor` logits on four processes, compared with one process. Shards are uneven, and some are empty."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils._pytree import tree_leaves

import fusedloss
from fusedloss import reference
from tests.support.accuracy import assert_close, compile_fullgraph, evaluate_in_float64, run_backward
from tests.support.inputs import (
    LOGIT_OPTIONS,
    make_leaf,
    make_logits_and_target,
    make_options,
    make_probability_targets,
)
from tests.support.ranks import USES_RANK_POOL, CollectiveRecorder, run_on_ranks

pytestmark = [USES_RANK_POOL, pytest.mark.usefixtures("cpu_device")]

WORLD_SIZE = 4


def make_mesh(ndim):
    return init_device_mesh("cpu", (WORLD_SIZE,) if ndim == 1 else (2, 2))


def evaluate_distributed(name, arguments, placements, is_compiled):
    """Distribute the arguments named in `placements`. Return the full results, and the placements of the outputs."""
    mesh = make_mesh(len(next(iter(placements.values()))))
    arguments |= {key: distribute_tensor(arguments[key], mesh, value) for key, value in placements.items()}
    loss = compile_fullgraph(getattr(fusedloss, name)) if is_compiled else getattr(fusedloss, name)
    outputs = tree_leaves(loss(**arguments))
    result = run_backward([output.full_tensor() for output in outputs], arguments)
    assert all(gradient.placements == arguments[key].placements for key, gradient in result.gradients.items())
    tensors = result.get_named_tensors() | {key: value.full_tensor() for key, value in result.gradients.items()}
    return tensors, {output.placements for output in outputs}


def assert_matches_one_process(name, arguments, placements, output_placements, is_compiled=False):
    expected = evaluate_in_float64(getattr(reference, name), arguments).get_named_tensors()
    for tensors, actual in run_on_ranks(WORLD_SIZE, evaluate_distributed, name, arguments, placements, is_compiled):
        assert actual == {tuple(output_placements)}
        for key, expected_tensor in expected.items():
            assert_close(tensors[key], expected_tensor, name=key)


@pytest.mark.parametrize(
    ("placements", "reduction", "output_placements", "is_compiled"),
    [
        ([Shard(1)], "mean", [Replicate()], False),
        ([Shard(0)], "mean", [Replicate()], False),
        ([Shard(0), Shard(1)], "sum", [Partial(), Replicate()], False),
        ([Shard(1), Shard(2)], "none", [Replicate(), Shard(1)], False),
        ([Replicate(), Shard(0)], "mean", [Replicate(), Replicate()], False),
        ([Shard(0), Shard(1)], "mean", [Replicate(), Replicate()], True),
    ],
)
def test_cross_entropy(placements, reduction, output_placements, is_compiled):
    logits, target = make_logits_and_target(5, 9, 3)
    arguments = {"input": logits, "target": target, "reduction": reduction}
    arguments |= make_options(set(LOGIT_OPTIONS) - {"normalizer"}, 9, target)
    assert_matches_one_process("cross_entropy", arguments, {"input": placements}, output_placements, is_compiled)


def test_probability_targets():
    logits, _ = make_logits_and_target(5, 9)
    arguments = {"input": logits, "target": make_probability_targets(logits)}
    assert_matches_one_process(
        "cross_entropy", arguments, dict.fromkeys(arguments, (Shard(0), Shard(1))), [Replicate()] * 2
    )


def test_dtensor_weight_and_normalizer():
    logits, target = make_logits_and_target(5, 9)
    arguments = {"input": logits, "target": target} | make_options(["weight", "normalizer"], 9, target)
    placements = {"input": [Shard(0)], "target": [Shard(0)], "weight": [Shard(0)], "normalizer": [Replicate()]}
    assert_matches_one_process("cross_entropy", arguments, placements, [Replicate()])


def test_focal_loss():
    arguments = dict(zip(["input", "target"], make_logits_and_target(5, 9), strict=True))
    placements = {"input": [Shard(0), Shard(1)], "target": [Shard(0), Replicate()]}
    assert_matches_one_process("focal_loss", arguments, placements, [Replicate()] * 2)


@pytest.mark.parametrize(
    ("placements", "rows"),
    [
        ([Shard(2)], [Replicate()]),
        ([Shard(0), Shard(1)], [Shard(0), Shard(1)]),
        ([Shard(1), Shard(2)], [Shard(1), Replicate()]),
    ],
)
def test_token_stats_with_shift_and_temperatures(placements, rows):
    arguments = {"logits": make_leaf(torch.randn(3, 5, 9)), "target": torch.randint(9, (3, 5)), "shift": 2}
    arguments["temperature"] = 0.5 + torch.rand(3, 1)
    temperature_placements = [placement if placement == Shard(0) else Replicate() for placement in rows]
    placements = {"logits": placements, "target": rows, "temperature": temperature_placements}
    assert_matches_one_process("token_stats", arguments, placements, rows)


def compare_with_loss_parallel():
    logits, target = make_logits_and_target(8, 12)
    logits = distribute_tensor(logits, make_mesh(1), [Shard(1)])
    for reduction in "mean", "sum", "none":
        results = []
        for loss_fn in F.cross_entropy, functools.partial(fusedloss.cross_entropy, inplace_backward=True):
            with loss_parallel():
                loss = loss_fn(logits, target, reduction=reduction)
                results.append((loss, *torch.autograd.grad(loss.sum(), logits)))
        for expected, actual in zip(*results, strict=True):
            assert actual.placements == expected.placements
            assert_close(actual.to_local(), expected.to_local())


def test_results_and_placements_match_loss_parallel():
    run_on_ranks(WORLD_SIZE, compare_with_loss_parallel)


def check_partial_logits():
    logits, target = make_logits_and_target(5, 9)
    partial = DTensor.from_local(logits / WORLD_SIZE, make_mesh(1), [Partial()])
    assert_close(fusedloss.cross_entropy(partial, target).to_local(), reference.cross_entropy(logits, target))


def test_partial_logits_are_reduced_first():
    run_on_ranks(WORLD_SIZE, check_partial_logits)


def record_collectives(shard_dim, reduction):
    logits, target = make_logits_and_target(64, 12)
    logits = distribute_tensor(logits, make_mesh(1), [Shard(shard_dim)])
    with CollectiveRecorder() as recorder:
        fusedloss.cross_entropy(logits, target, reduction=reduction).sum().backward()
    return recorder.calls


@pytest.mark.parametrize(
    ("shard_dim", "reduction", "expected"),
    [
        (0, "none", []),
        (0, "sum", []),
        (0, "mean", [("allreduce", 8), ("allreduce", 4)]),
        (1, "mean", [("allgather", 192), ("allgather", 64 * 20)]),
    ],
)
def test_logits_are_not_gathered(shard_dim, reduction, expected):
    assert run_on_ranks(WORLD_SIZE, record_collectives, shard_dim, reduction) == [expected] * WORLD_SIZE


def check_invalid_arguments_raise():
    mesh, (logits, target) = make_mesh(2), make_logits_and_target(8, 12)
    by_row = distribute_tensor(logits, mesh, [Shard(0), Replicate()])
    with pytest.raises(ValueError, match="at most one may shard the classes"):
        fusedloss.cross_entropy(distribute_tensor(logits, mesh, [Shard(1), Shard(1)]), target)
    with pytest.raises(ValueError, match="imply group and vocab_range"):
        fusedloss.token_stats(by_row, target, group=dist.group.WORLD)
    with pytest.raises(ValueError, match=r"target has shape \(4,\).*over all ranks"):
        fusedloss.cross_entropy(by_row, target[:4])
    with pytest.raises(ValueError, match="target is on DeviceMesh"):
        fusedloss.cross_entropy(by_row, distribute_tensor(target, make_mesh(1)))


def test_invalid_arguments_raise():
    run_on_ranks(WORLD_SIZE, check_invalid_arguments_raise)
