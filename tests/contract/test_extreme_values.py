"""Regression cases in which an intermediate value can overflow, underflow or cancel."""

import math

import pytest
import torch

from fusedloss import binary_cross_entropy_with_logits, info_nce_loss, linear_cross_entropy, mse_loss
from tests.support.accuracy import assert_accurate
from tests.support.inputs import make_head_inputs, make_leaf


def test_float16_head_with_loss_scaling_has_finite_gradients_at_target_probability_one():
    hidden_states, weight = make_leaf(torch.eye(4), torch.float16), make_leaf(90 * torch.eye(4), torch.float16)
    assert_accurate(linear_cross_entropy, hidden_states, weight, torch.arange(4), grad_output=1024.0)


def test_subnormal_token_weight_does_not_corrupt_gradients():
    hidden_states, weight, target = make_head_inputs()
    token_weight = torch.ones(len(target))
    token_weight[0] = 1e-38
    assert_accurate(linear_cross_entropy, hidden_states, weight, target, token_weight=token_weight)


def test_target_gradient_is_accurate_when_z_loss_cancels_the_softmax_gradient():
    hidden_states, weight, bias = make_leaf(torch.zeros(1, 2)), make_leaf(torch.eye(2)), make_leaf([-2.0, -200.0])
    assert_accurate(linear_cross_entropy, hidden_states, weight, torch.tensor([1]), linear_bias=bias, z_loss=0.25)


def test_large_weight_row_of_a_masked_class_does_not_reduce_accuracy():
    hidden_states, weight, target = make_head_inputs()
    bias = torch.zeros(len(weight))
    weight.detach()[0] *= 1e4
    bias[0] = -math.inf
    assert_accurate(linear_cross_entropy, hidden_states, weight, target.where(target != 0, 1), linear_bias=bias)


@pytest.mark.parametrize(("row", "scale"), [(0, 1e5), (3, 1e-5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_info_nce_is_accurate_for_an_extreme_key_norm(row, scale, dtype):
    queries, keys = make_leaf(torch.randn(16, 32), dtype), make_leaf(torch.randn(16, 32), dtype)
    keys.detach()[row] *= scale
    assert_accurate(info_nce_loss, queries, keys)


def test_bfloat16_info_nce_is_accurate_for_nearly_parallel_rows():
    queries, keys = (make_leaf(rows, torch.bfloat16) for rows in torch.randn(32) + 0.05 * torch.randn(2, 48, 32))
    assert_accurate(info_nce_loss, queries, keys, temperature=0.01)


def test_minimum_binary_logit_does_not_overflow_with_pos_weight():
    logits, target = make_leaf([torch.finfo().min, 1.0]), torch.tensor([0.0, 1.0])
    assert_accurate(binary_cross_entropy_with_logits, logits, target, pos_weight=torch.tensor(2.0))


@pytest.mark.filterwarnings("ignore:target of shape", "ignore:Using a target size")
def test_gradient_of_a_broadcast_float16_input_is_summed_before_rounding():
    target = torch.randn(300_000) / 20
    assert_accurate(mse_loss, make_leaf([1e-3], torch.float16), (target - target.mean()).half())
