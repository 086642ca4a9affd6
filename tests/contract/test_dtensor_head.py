"""A `DTensor` head and input on a 2 x 2 mesh, compared with one process and with PyTorch's placements."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils._pytree import tree_leaves

import fusedloss
from fusedloss import reference
from tests.support.accuracy import assert_close, compile_fullgraph, evaluate_in_float64, run_backward
from tests.support.inputs import make_head_inputs, make_leaf, make_options
from tests.support.ranks import USES_RANK_POOL, CollectiveRecorder, run_on_ranks

pytestmark = [USES_RANK_POOL, pytest.mark.usefixtures("cpu_device")]

LOSS, STATS = "linear_cross_entropy", "linear_token_stats"
REPLICATED, BY_CLASS = (Replicate(), Replicate()), (Replicate(), Shard(0))
BY_BATCH, BY_SEQUENCE = (Shard(0), Replicate()), (Shard(1), Replicate())


def make_arguments(token_shape=(3, 5), class_count=9):
    hidden_states, weight, target = make_head_inputs(token_shape, 8, class_count)
    bias = make_leaf(torch.randn(class_count))
    return {"input": hidden_states, "linear_weight": weight, "target": target, "linear_bias": bias}


def distribute_arguments(arguments, placements):
    mesh = init_device_mesh("cpu", (2, 2))
    placements = dict.fromkeys(["linear_weight", "linear_bias"], BY_CLASS) | placements
    return arguments | {name: distribute_tensor(arguments[name], mesh, value) for name, value in placements.items()}


def evaluate_distributed(name, arguments, placements, is_compiled):
    """Return the full results, and the placements of the outputs."""
    arguments = distribute_arguments(arguments, placements)
    loss = compile_fullgraph(getattr(fusedloss, name)) if is_compiled else getattr(fusedloss, name)
    outputs = tree_leaves(loss(**arguments))
    result = run_backward([output.full_tensor() for output in outputs], arguments)
    tensors = result.get_named_tensors() | {key: value.full_tensor() for key, value in result.gradients.items()}
    return tensors, {output.placements for output in outputs}


def assert_matches_one_process(name, arguments, placements, output_placements, is_compiled=False):
    expected = evaluate_in_float64(getattr(reference, name), arguments).get_named_tensors()
    for tensors, actual in run_on_ranks(4, evaluate_distributed, name, arguments, placements, is_compiled):
        assert actual == {output_placements}
        for key, expected_tensor in expected.items():
            assert_close(tensors[key], expected_tensor, name=key)


@pytest.mark.parametrize(
    ("input_placements", "options", "output_placements"),
    [
        (REPLICATED, {}, REPLICATED),
        (BY_BATCH, {"return_stats": True}, REPLICATED),
        (BY_SEQUENCE, {"reduction": "none"}, BY_SEQUENCE),
        ((Shard(0), Shard(1)), {"reduction": "sum", "reduce_input_grad": False}, (Partial(), Replicate())),
        ((Shard(2), Shard(0)), {}, REPLICATED),
    ],
)
def test_loss(input_placements, options, output_placements):
    arguments = make_arguments() | options
    arguments |= make_options(["weight", "token_weight", "shift", "z_loss"], 9, arguments["target"])
    assert_matches_one_process(LOSS, arguments, {"input": input_placements}, output_placements)


def test_compiled_mean():
    assert_matches_one_process(LOSS, make_arguments(), {"input": BY_BATCH}, REPLICATED, is_compiled=True)


def test_rank_without_tokens():
    placements = dict.fromkeys(["input", "target"], BY_BATCH)
    assert_matches_one_process(LOSS, make_arguments((1, 5)) | {"return_stats": True}, placements, REPLICATED)


def test_replicated_head_with_probability_targets():
    arguments = make_arguments((5,)) | {"target": torch.randn(5, 9).softmax(1)}
    placements = {"input": (Shard(0), Shard(0)), "linear_weight": REPLICATED, "linear_bias": REPLICATED}
    assert_matches_one_process(LOSS, arguments, placements, REPLICATED)


@pytest.mark.parametrize("rows", [BY_BATCH, BY_SEQUENCE])
def test_token_stats(rows):
    arguments = make_arguments() | {"temperature": 0.5 + torch.rand(3, 1), "shift": 2}
    arguments |= {name: torch.randint(-1, 9, (3, 5, 3)) for name in ("score_ids", "support_ids")}
    assert_matches_one_process(STATS, arguments, dict.fromkeys(["input", "target", "score_ids"], rows), rows)


def compare_placements_with_pytorch():
    arguments = distribute_arguments(make_arguments((6,), 8), dict.fromkeys(["input", "target"], BY_BATCH))
    hidden_states, weight, target, bias = arguments.values()
    for reduction in "sum", "none":
        with loss_parallel():
            loss = F.cross_entropy(F.linear(hidden_states, weight, bias), target, reduction=reduction)
            expected = loss, *torch.autograd.grad(loss.sum(), (hidden_states, weight, bias))
        loss = fusedloss.linear_cross_entropy(**arguments, reduction=reduction, reduce_input_grad=False)
        actual = loss, *torch.autograd.grad(loss.sum(), (hidden_states, weight, bias))
        assert [tensor.placements for tensor in actual] == [tensor.placements for tensor in expected]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="loss_parallel() of PyTorch 2.11 needs a 1-D mesh")
def test_placements_match_pytorch():
    run_on_ranks(4, compare_placements_with_pytorch)


def record_collectives():
    arguments = distribute_arguments(make_arguments((6,)), {"input": BY_BATCH})
    with CollectiveRecorder() as recorder:
        fusedloss.linear_cross_entropy(**arguments, reduction="sum").to_local().backward()
    assert arguments["input"].grad.placements == BY_BATCH
    return recorder.calls


def test_input_sharded_by_batch_is_not_gathered():
    """These are the collectives of a call with `group` on 3 tokens, in a chunk of 128."""
    expected = [("allgather", size) for size in (192, 4 * 128, 4 * 128, 36 * 128)] + [("allreduce", 4 * 3 * 8)]
    assert run_on_ranks(4, record_collectives) == [expected] * 4


def check_invalid_arguments_raise():
    arguments = distribute_arguments(make_arguments(), {"input": BY_BATCH})
    for changes, message in [
        ({"vocab_range": (0, 9)}, "placements imply vocab_range"),
        ({"target": arguments["target"][:2]}, r"target has shape \(2, 5\)"),
        ({"token_weight": torch.ones(2, 5)}, r"token_weight has shape \(2, 5\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            fusedloss.linear_cross_entropy(**arguments | changes)


def test_invalid_arguments_raise():
    run_on_ranks(4, check_invalid_arguments_raise)
