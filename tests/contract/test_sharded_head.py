"""The three-matmul passes of a head whose classes are sharded over two processes, compared with one process."""

import math

import pytest
import torch
import torch.distributed as dist

from fusedloss import linear_cross_entropy, reference
from tests.support.accuracy import evaluate_in_float64, run_backward
from tests.support.head import count_matmuls
from tests.support.inputs import HEAD_OPTIONS, make_head_inputs, make_leaf, make_options
from tests.support.paths import shrink_tiles
from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.shards import assert_equal_to_unsharded, shard_arguments

pytestmark = [USES_RANK_POOL, pytest.mark.usefixtures("cpu_device")]

CLASS_COUNTS = [44, 31]  # by rank
SHARDING = {"linear_weight": (CLASS_COUNTS, 0), "linear_bias": (CLASS_COUNTS, 0)}


def evaluate_shard(arguments, options_by_rank, backward_count):
    """Return this rank's result of each backward, and its matmul count from a second call that launches no kernel."""
    arguments = shard_arguments(arguments, SHARDING) | options_by_rank[dist.get_rank()]
    with shrink_tiles(16):  # chunks have at most 32 tokens
        loss = linear_cross_entropy(**arguments, group=dist.group.WORLD)
        results = [run_backward(loss, arguments, grad_output=3.0, retain_graph=True) for _ in range(backward_count)]
        with count_matmuls(arguments["target"].numel(), len(arguments["linear_weight"])) as matmuls:
            run_backward(linear_cross_entropy(**arguments, group=dist.group.WORLD), arguments)
    return results, sum(matmuls)


def check_sharded_head(
    input, linear_weight, target, *, matmul_count=3, options_by_rank=({}, {}), backward_count=1, **options
):
    """Assert that each rank runs `matmul_count` matmuls, and that each backward agrees with one process."""
    arguments = {"input": input, "linear_weight": linear_weight, "target": target} | options
    results_by_rank, matmul_counts = zip(
        *run_on_ranks(2, evaluate_shard, arguments, options_by_rank, backward_count), strict=True
    )
    assert matmul_counts == pytest.approx((matmul_count, matmul_count))
    expected = evaluate_in_float64(reference.linear_cross_entropy, arguments, grad_output=3.0)
    for results in zip(*results_by_rank, strict=True):
        assert_equal_to_unsharded(results, expected, SHARDING, input.dtype)


def test_several_chunks_and_a_second_backward():
    check_sharded_head(*make_head_inputs((37,)), backward_count=2)


@pytest.mark.parametrize(
    ("excluded_option", "token_shape", "matmul_count"),
    [("softcap", (2, 19), 3), ("label_smoothing", (2, 5), 3), (None, (2, 5), 4)],
)
def test_only_softcap_with_label_smoothing_needs_four_matmuls(excluded_option, token_shape, matmul_count):
    hidden_states, weight, target = make_head_inputs(token_shape, dtype=torch.bfloat16)
    names = [name for name in HEAD_OPTIONS if name != excluded_option]
    options = make_options(names, 75, target, dtype=torch.bfloat16)
    check_sharded_head(hidden_states, weight, target, matmul_count=matmul_count, **options)


def test_loss_stats():
    hidden_states, weight, _ = make_head_inputs((9,))
    check_sharded_head(hidden_states, weight, (hidden_states @ weight.T).argmax(1), return_stats=True)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_frozen_head_needs_two_matmuls(reduction):
    hidden_states, weight, target = make_head_inputs((9,))
    check_sharded_head(hidden_states, weight.detach(), target, matmul_count=2, reduction=reduction)


def test_per_token_losses_recompute_only_the_tokens_that_do_not_fit():
    hidden_states, weight, target = make_head_inputs((41,), dtype=torch.bfloat16)
    options = make_options(["weight", "label_smoothing", "z_loss", "token_weight"], 75, target, dtype=torch.bfloat16)
    check_sharded_head(hidden_states, weight, target, matmul_count=3 + 9 / 41, reduction="none", **options)


@pytest.mark.parametrize(("label_smoothing", "reduction"), [(0.0, "mean"), (0.1, "mean"), (0.0, "none")])
def test_logit_far_above_the_target_logit_on_either_rank(label_smoothing, reduction):
    hidden_states, weight, _ = make_head_inputs((6,))
    bias = make_leaf(torch.zeros(75).index_put((torch.tensor([3, 4, 70]),), torch.tensor([-200.0, 60.0, 120.0])))
    options = {"linear_bias": bias, "label_smoothing": label_smoothing, "reduction": reduction}
    check_sharded_head(hidden_states, weight, torch.tensor([70, 0, 50, 3, 4, 70]), **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fully_masked_shard_with_large_negative_logits(reduction):
    hidden_states, weight, target = make_head_inputs((9,))
    bias = make_leaf(torch.full((75,), -math.inf).index_fill(0, torch.arange(44), -100))
    check_sharded_head(hidden_states, weight, target.clamp(0, 43), linear_bias=bias, reduction=reduction)


def test_large_component_common_to_all_weight_rows_cancels():
    hidden_states, weight, target = make_head_inputs((21,), dtype=torch.bfloat16)
    weight.detach()[:, 0] = 100
    check_sharded_head(hidden_states, weight, target)


def test_different_workspace_limits_across_ranks_need_four_matmuls():
    check_sharded_head(*make_head_inputs((9,)), options_by_rank=({}, {"workspace_mib": 100}), matmul_count=4)
