"""The passes that avoid the fourth matmul when each token has a grad_output, and each call's matmul count."""

import math

import pytest
import torch

from fusedloss import linear_cross_entropy, linear_token_stats
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_identical,
    compute_weighted_sum,
    evaluate_loss,
    run_backward,
)
from tests.support.head import count_matmuls
from tests.support.inputs import IGNORE_INDEX, make_head_inputs, make_leaf, parametrize_tiny_tiles
from tests.support.memory import MIB, measure_scratch_bytes

TOKEN_COUNT, HIDDEN_SIZE, CLASS_COUNT = 8192, 4096, 128_256


def sum_log_probs(stats):
    return compute_weighted_sum(stats[0])


@parametrize_tiny_tiles
@pytest.mark.parametrize("valid_token_count", [0, 20, 50])
def test_gradients_of_saved_and_recomputed_chunks_accumulate(tiles, valid_token_count):
    """With these tiles, forward saves the exponentials of 32 tokens."""
    hidden, weight, target = make_head_inputs((70,), 8, 20, dtype=torch.bfloat16)
    target.clamp_(min=0)[torch.randperm(70)[valid_token_count:]] = IGNORE_INDEX
    assert_accurate(
        linear_token_stats, hidden, weight, target, linear_bias=make_leaf(torch.randn(20)), objective=sum_log_probs
    )


@parametrize_tiny_tiles
@pytest.mark.parametrize("objective", [sum_log_probs, compute_weighted_sum])
@pytest.mark.parametrize("token_count", [32, 33])
def test_frozen_weight_at_limit_of_saved_exponentials(tiles, token_count, objective):
    hidden, weight, target = make_head_inputs((token_count,), 8, 20, dtype=torch.bfloat16)
    assert_accurate(linear_token_stats, hidden, weight.detach(), target, objective=objective)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_logsumexp_gradient_may_cancel_softmax_gradient(is_frozen):
    hidden, weight, target = make_head_inputs((9,))
    options = {"logit_scale": 0.5, "objective": lambda stats: compute_weighted_sum(stats.log_prob + stats.logsumexp)}
    assert_accurate(linear_token_stats, hidden, weight.requires_grad_(not is_frozen), target, **options)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_replayed_calls_and_second_backward_match_first_call(is_frozen):
    hidden, weight, target = make_head_inputs((3, 3))
    arguments = {"input": hidden, "linear_weight": weight.requires_grad_(not is_frozen), "target": target}
    expected = assert_accurate(linear_token_stats, **arguments, objective=sum_log_probs)
    for _ in range(2):
        stats = linear_token_stats(**arguments)
        assert_identical(run_backward(stats, arguments, objective=sum_log_probs, retain_graph=True), expected)
    assert_agree(run_backward(stats, arguments, objective=sum_log_probs), expected)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_grad_output_of_ignored_token_has_no_effect(is_frozen):
    hidden, weight, _ = make_head_inputs((3,))
    inputs = hidden, weight.requires_grad_(not is_frozen), torch.tensor([1, IGNORE_INDEX, 2])
    grad_output = [2, math.nan, -1]
    assert_accurate(
        linear_token_stats, *inputs, objective=lambda stats: stats.log_prob @ stats[0].new_tensor(grad_output)
    )


def count_call_matmuls(function, *, is_frozen=False, **options):
    """Return the number of full-size matmuls that a call launches on an H100, if no token is ignored or retried."""
    with (
        torch.device("cpu"),
        override_hardware(TARGETS["sm_90"]),
        ShapeOnlyMode(),
        count_matmuls(TOKEN_COUNT, CLASS_COUNT) as fractions,
    ):
        hidden = torch.empty(TOKEN_COUNT, HIDDEN_SIZE, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(CLASS_COUNT, HIDDEN_SIZE, dtype=torch.bfloat16, requires_grad=not is_frozen)
        if "score_ids" in options:
            options["score_ids"] = torch.empty(TOKEN_COUNT, options["score_ids"], dtype=torch.int64)
        evaluate_loss(function, hidden, weight, torch.empty(TOKEN_COUNT, dtype=torch.int64), **options)
    return pytest.approx(sum(fractions))


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (linear_cross_entropy, {"return_stats": True}, 3),
        (linear_cross_entropy, {"reduction": "none", "workspace_mib": 2400}, 3),
        (linear_cross_entropy, {"reduction": "none", "is_frozen": True}, 2),
        (linear_token_stats, {"objective": sum_log_probs}, 3.75),
        (linear_token_stats, {"objective": sum_log_probs, "workspace_mib": 2400}, 3),
        (linear_token_stats, {"objective": sum_log_probs, "is_frozen": True}, 2),
        (linear_token_stats, {"objective": lambda result: result[1].sum(), "score_ids": 64, "workspace_mib": 2400}, 3),
        (linear_token_stats, {"workspace_mib": 2400}, 4),
        (linear_token_stats, {"workspace_mib": 2400, "is_frozen": True}, 3),
        (linear_token_stats, {"objective": sum_log_probs, "workspace_mib": 2400, "is_frozen": True}, 2),
        (
            linear_token_stats,
            {"objective": lambda stats: stats.logsumexp.sum(), "workspace_mib": 2400, "is_frozen": True},
            2,
        ),
    ],
)
def test_matmul_count_at_language_model_size(function, options, expected):
    assert count_call_matmuls(function, **options) == expected


@pytest.mark.parametrize(
    "objective", [lambda result: result[1].sum(), compute_weighted_sum], ids=["saved exponentials", "recomputed logits"]
)
def test_saved_exponentials_are_freed_before_logits_are_recomputed(objective):
    """Runs on the CPU: a GPU's backward runs on another thread, where `intercept_launches` does not apply."""
    with torch.device("cpu"), override_hardware(TARGETS["sm_90"]), intercept_launches(lambda *launch: None):
        inputs, ids = make_head_inputs((2048,), 64, 8192, dtype=torch.bfloat16), torch.randint(8192, (2048, 16))
        peak_bytes = measure_scratch_bytes(
            linear_token_stats, *inputs, score_ids=ids, workspace_mib=24, objective=objective
        )
    assert 12 * MIB < peak_bytes <= 24 * MIB
