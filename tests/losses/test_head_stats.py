"""`linear_cross_entropy(return_stats=True)`."""

import math

import pytest
import torch

from fusedloss import linear_cross_entropy, reference
from tests.support.accuracy import assert_accurate, assert_agree, assert_close, compile_fullgraph, evaluate_loss
from tests.support.inputs import (
    HEAD_OPTIONS,
    IGNORE_INDEX,
    make_head_inputs,
    make_leaf,
    make_options,
    parametrize_tiny_tiles,
)


def make_half_correct_inputs(*args, **kwargs):
    """Return `make_head_inputs(...)` with every second target set to the prediction."""
    hidden, weight, target = make_head_inputs(*args, **kwargs)
    target[..., ::2] = (hidden.float() @ weight.float().T).argmax(-1)[..., ::2]
    return hidden, weight, target


def test_fields_match_closed_form():
    weight, target = make_leaf(torch.tensor([[1.0], [4.0], [3.0]]).log()), torch.tensor([2, IGNORE_INDEX, 1])
    _, stats = linear_cross_entropy(
        torch.ones(3, 1), weight, target, z_loss=0.5, label_smoothing=0.1, return_stats=True
    )
    entropy = -sum(probability * math.log(probability) for probability in (1 / 8, 4 / 8, 3 / 8))
    expected = 2, -math.log(3 / 8 * 4 / 8) / 2, 0.5 * math.log(8) ** 2, 0.5, entropy
    for field, value in zip(stats, expected, strict=True):
        assert_close(field, value)
        assert not field.requires_grad


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("dtype", "omitted_option"),
    [(torch.bfloat16, "label_smoothing"), (torch.float32, "softcap"), (torch.float16, "shift")],
)
def test_options_across_tile_boundaries(tiles, dtype, omitted_option):
    hidden, weight, target = make_half_correct_inputs((2, 18), hidden_size=8, class_count=20, dtype=dtype)
    options = make_options([name for name in HEAD_OPTIONS if name != omitted_option], 20, target, dtype=dtype)
    assert_accurate(linear_cross_entropy, hidden, weight, target, return_stats=True, **options)


@pytest.mark.parametrize("logit_gap", [-12.0, 12.0, 35.0, 100.0])
def test_entropy_near_zero_is_accurate_for_correct_and_incorrect_prediction(logit_gap):
    weight = make_leaf([[logit_gap], [0.0]])
    _, stats = linear_cross_entropy(torch.ones(1, 1), weight, torch.tensor([1]), return_stats=True)
    assert stats.entropy.item() == pytest.approx((1 + abs(logit_gap)) * math.exp(-abs(logit_gap)), abs=1e-7)
    assert stats.accuracy == (logit_gap < 0)


@pytest.mark.parametrize("logit_scale", [0.0, -0.5])
def test_zero_and_negative_logit_scale(logit_scale):
    assert_accurate(linear_cross_entropy, *make_half_correct_inputs((5,)), logit_scale=logit_scale, return_stats=True)


def test_tie_predicts_first_class_and_no_valid_tokens_give_zeros():
    hidden, weight = torch.ones(4, 2), make_leaf(torch.zeros(5, 2))
    assert linear_cross_entropy(hidden, weight, torch.arange(4), return_stats=True)[1].accuracy == 0.25
    for target in (torch.full((4,), IGNORE_INDEX), torch.arange(0)):
        assert not any(linear_cross_entropy(hidden[: len(target)], weight, target, return_stats=True)[1])


@pytest.mark.parametrize("softcap", [None, 10.0])
def test_stats_with_quantized_classes(softcap):
    inputs = make_half_correct_inputs((12,), 32, 700, dtype=torch.bfloat16, logit_std=3.0)
    options = {"return_stats": True, "softcap": softcap, "z_loss": 1e-3}
    actual = evaluate_loss(linear_cross_entropy, *inputs, tail="8bit", **options).get_named_tensors()
    for name, expected in evaluate_loss(reference.linear_cross_entropy, *inputs, **options).get_named_tensors().items():
        assert_close(actual[name], expected, name=name, allowance=0.05 if expected.dim() else 0.01)


def test_compiled_matches_eager():
    def compute_loss(input, linear_weight, target):
        return linear_cross_entropy(input, linear_weight, target, return_stats=True)

    hidden, weight, target = make_half_correct_inputs((5,))
    inputs = {"input": hidden, "linear_weight": weight, "target": target}
    assert_agree(evaluate_loss(compile_fullgraph(compute_loss), **inputs), evaluate_loss(compute_loss, **inputs))
