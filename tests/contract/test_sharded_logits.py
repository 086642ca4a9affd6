"""`vocab_range`, and `token_stats` with `group`, on three processes, compared with one process on all classes."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedloss
from fusedloss import reference
from tests.support.accuracy import compile_fullgraph, evaluate_in_float64, evaluate_loss
from tests.support.inputs import (
    LOGIT_OPTIONS,
    make_leaf,
    make_logits_and_target,
    make_options,
    make_probability_targets,
)
from tests.support.paths import shrink_tiles
from tests.support.ranks import USES_RANK_POOL, CollectiveRecorder, run_on_ranks
from tests.support.shards import assert_equal_to_unsharded, shard_arguments

pytestmark = [USES_RANK_POOL, pytest.mark.usefixtures("cpu_device")]

WORLD_SIZE = 3
EXCHANGE = "allgather", 192  # the comparison of the ranks' arguments


def get_vocab_range(class_counts):
    return sum(class_counts[: dist.get_rank()]), sum(class_counts)


def evaluate_shard(name, arguments, sharding, *, has_range=True, is_compiled=False, block_size=1024, **options):
    class_counts, _ = next(iter(sharding.values()))
    vocab_range = get_vocab_range(class_counts) if has_range else None
    loss = functools.partial(getattr(fusedloss, name), group=dist.group.WORLD, vocab_range=vocab_range, **options)
    with shrink_tiles(block_size):
        return evaluate_loss(compile_fullgraph(loss) if is_compiled else loss, **shard_arguments(arguments, sharding))


def assert_matches_one_process(name, arguments, sharding, **options):
    results = run_on_ranks(WORLD_SIZE, evaluate_shard, name, arguments, sharding, **options)
    expected = evaluate_in_float64(getattr(reference, name), arguments)
    assert_equal_to_unsharded(results, expected, sharding, next(iter(arguments.values())).dtype)


@pytest.mark.parametrize(
    ("class_counts", "is_weight_sharded", "is_compiled"),
    [
        ([25, 23, 25], True, False),
        ([2, 0, 2], False, False),
        ([1, 0, 0], True, False),
        ([1, 0, 0], False, False),
        ([2, 0, 2], True, True),
    ],
)
def test_cross_entropy_with_all_options(class_counts, is_weight_sharded, is_compiled):
    logits, target = make_logits_and_target(5, sum(class_counts), 3)
    arguments = {"input": logits, "target": target} | make_options(LOGIT_OPTIONS, sum(class_counts), target)
    sharding = {"input": (class_counts, 1)} | ({"weight": (class_counts, 0)} if is_weight_sharded else {})
    assert_matches_one_process("cross_entropy", arguments, sharding, is_compiled=is_compiled)


def test_cross_entropy_with_probability_targets():
    logits, _ = make_logits_and_target(5, 73)
    arguments = {"input": logits, "target": make_probability_targets(logits)}
    assert_matches_one_process("cross_entropy", arguments, dict.fromkeys(arguments, ([25, 25, 23], 1)))


@pytest.mark.parametrize(
    ("class_counts", "dtype", "options"),
    [
        ([0, 44, 31], torch.float32, {"has_range": False, "block_size": 4}),
        ([25, 25, 23], torch.bfloat16, {"inplace_backward": True}),
        ([2, 2, 0], torch.float32, {"is_compiled": True}),
    ],
)
def test_token_stats_with_all_options(class_counts, dtype, options):
    logits, target = (
        make_leaf(3 * torch.randn(2, 3, sum(class_counts)), dtype),
        torch.randint(sum(class_counts), (2, 3)),
    )
    arguments = {"logits": logits, "target": target, "temperature": 0.5 + torch.rand(2, 1), "ignore_index": 1}
    arguments |= {"logit_scale": 0.7, "softcap": 4.0, "shift": True}
    assert_matches_one_process("token_stats", arguments, {"logits": (class_counts, 2)}, **options)


def test_token_stats_with_ties_across_ranks_masked_shards_and_confident_tokens():
    logits = torch.randn(4, 30)
    logits[0, [12, 25]], logits[1, :20], logits[2, 15], logits[3] = 9, -math.inf, 40, 0
    arguments = {"logits": make_leaf(logits), "target": torch.tensor([25, 21, 15, 29]), "temperature": 0.7}
    assert_matches_one_process("token_stats", arguments, {"logits": ([10, 10, 10], 1)})


@pytest.mark.parametrize("name", ["cross_entropy", "token_stats"])
def test_empty_batch(name):
    logits_name = "input" if name == "cross_entropy" else "logits"
    arguments = {logits_name: make_leaf(torch.zeros(0, 30)), "target": torch.zeros(0, dtype=torch.int64)}
    assert_matches_one_process(name, arguments, {logits_name: ([10, 10, 10], 1)})


def record_collectives(name, **options):
    with CollectiveRecorder() as recorder:
        loss = functools.partial(
            getattr(fusedloss, name), group=dist.group.WORLD, vocab_range=get_vocab_range([10] * 3)
        )
        evaluate_loss(loss, *make_logits_and_target(32, 10), **options)
    return recorder.calls


@pytest.mark.parametrize("name", ["cross_entropy", "token_stats"])
def test_forward_and_backward_take_two_all_gathers(name):
    assert run_on_ranks(WORLD_SIZE, record_collectives, name) == [[EXCHANGE, ("allgather", 32 * 20)]] * WORLD_SIZE


def test_sharded_class_weights_add_one_all_reduce():
    calls = run_on_ranks(WORLD_SIZE, record_collectives, "cross_entropy", weight=torch.ones(10))
    assert calls == [[EXCHANGE, ("allreduce", 30 * 4), ("allgather", 32 * 20)]] * WORLD_SIZE


def check_disagreement_raises(name, changes, message, has_range, is_compiled=False):
    """Apply `changes` to the arguments of rank 1, and check that this rank raises after only one collective."""
    arguments = {"logits": torch.zeros(4, 10), "target": torch.arange(4), "group": dist.group.WORLD}
    arguments |= {"vocab_range": get_vocab_range([10] * 3) if has_range else None}
    arguments |= changes if dist.get_rank() == 1 else {}
    loss = compile_fullgraph(getattr(fusedloss, name)) if is_compiled else getattr(fusedloss, name)
    recorder = CollectiveRecorder()
    with (
        pytest.raises((RuntimeError, ValueError), match=message),
        contextlib.nullcontext() if is_compiled else recorder,
    ):
        loss(arguments.pop("logits"), **arguments)
    assert is_compiled or recorder.calls == [EXCHANGE]


@pytest.mark.parametrize("has_range", [False, True])
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("cross_entropy", {"logits": torch.zeros(20, 10), "target": torch.arange(20)}, "the number of targets must"),
        ("cross_entropy", {"target": torch.tensor([0, 1, 3, 2])}, "target must be the same"),
        ("cross_entropy", {"target": torch.zeros(4, 10)}, "target must be the same"),
        ("cross_entropy", {"z_loss": 1e-4}, "every scalar option must"),
        ("cross_entropy", {"normalizer": 3}, "normalizer must"),
        ("cross_entropy", {"weight": torch.ones(10)}, "weight must be None on all ranks"),
        ("token_stats", {"temperature": 0.999}, "every scalar option must"),
        ("token_stats", {"temperature": torch.ones(4)}, "temperature must"),
    ],
)
def test_ranks_that_disagree_all_raise(name, changes, message, has_range):
    run_on_ranks(WORLD_SIZE, check_disagreement_raises, name, changes, message, has_range)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_range": None}, "the total of vocab_range must"),
        ({"vocab_range": (10, 29)}, "the total of vocab_range must"),
        ({"vocab_range": (9, 30)}, "must cover all 30 classes once"),
        ({"logits": torch.zeros(4, 9)}, "must cover all 30 classes once"),
        ({"logits": torch.zeros(4, 11)}, r"at most ceil\(total / world_size\) = 10 classes"),
    ],
)
def test_invalid_vocab_range_on_one_rank_raises_on_all(changes, message):
    run_on_ranks(WORLD_SIZE, check_disagreement_raises, "cross_entropy", changes, message, True)


def test_compiled_ranks_that_disagree_all_raise():
    changes = {"logits": torch.zeros(20, 10), "target": torch.arange(20)}
    run_on_ranks(WORLD_SIZE, check_disagreement_raises, "cross_entropy", changes, "the number of targets", True, True)


def check_different_weights_raise():
    weight = torch.full((30,), 1.0 + dist.get_rank())
    with pytest.raises(ValueError, match="the same weights of all classes"):
        fusedloss.cross_entropy(*make_logits_and_target(4, 10), weight, group=dist.group.WORLD)


def test_different_weights_of_all_classes_raise():
    run_on_ranks(WORLD_SIZE, check_different_weights_raise)


def check_data_parallel_probabilities_raise():
    logits = torch.randn(4, 30)
    with pytest.raises(ValueError, match="this rank has 30 classes"):
        fusedloss.cross_entropy(logits, logits.softmax(1), group=dist.group.WORLD, vocab_range=(0, 30))


def test_vocab_range_detects_unsharded_probability_targets():
    run_on_ranks(WORLD_SIZE, check_data_parallel_probabilities_raise)


@pytest.mark.parametrize(
    ("vocab_range", "error"), [(5, TypeError), ((0, 5, 1), TypeError), ((0, 5.0), TypeError), ((0, 0), ValueError)]
)
def test_malformed_vocab_range_raises(vocab_range, error):
    with pytest.raises(error, match="vocab_range"):
        fusedloss.cross_entropy(
            *make_logits_and_target(3, 5), group=mock.Mock(dist.ProcessGroup), vocab_range=vocab_range
        )
