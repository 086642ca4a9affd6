"""`linear_token_stats`: its four statistics and their gradients."""

import math

import pytest
import torch

from fusedloss import linear_cross_entropy, linear_token_stats
from tests.support.accuracy import assert_accurate, assert_close, assert_identical, evaluate_loss
from tests.support.inputs import (
    IGNORE_INDEX,
    apply_layout,
    make_gpu_param,
    make_head_inputs,
    make_invalid_head_arguments,
    make_leaf,
    make_options,
    parametrize_invalid_arguments,
    parametrize_tiny_tiles,
    raises_argument_error,
)

OPTION_NAMES = ("linear_bias", "logit_scale", "softcap", "shift")


def test_fields_match_closed_form():
    weight = torch.tensor([[1.0], [4.0], [3.0]]).log()
    stats = linear_token_stats(torch.ones(2, 1), weight, torch.tensor([2, IGNORE_INDEX]))
    assert stats._fields == ("log_prob", "entropy", "logsumexp", "prediction")
    assert_close(stats.log_prob, [math.log(3 / 8), 0])
    assert_close(stats.entropy, [-sum(probability * math.log(probability) for probability in (1 / 8, 4 / 8, 3 / 8)), 0])
    assert_close(stats.logsumexp, [math.log(8), 0])
    assert_close(stats.prediction, [1, -1])


def test_log_prob_is_negated_unreduced_loss():
    inputs = make_head_inputs((3, 7))
    losses = linear_cross_entropy(*inputs, shift=True, reduction="none")
    assert_close(linear_token_stats(*inputs, shift=True).log_prob, -losses)


@pytest.mark.parametrize(
    ("tiles", "dtype", "names"),
    [
        pytest.param("tiny", torch.float32, OPTION_NAMES, id="tiny-float32-all options"),
        pytest.param("h100", torch.bfloat16, (), id="h100-bfloat16"),
        make_gpu_param("default", torch.float32, OPTION_NAMES),
    ],
    indirect=["tiles"],
)
def test_accuracy_across_tile_boundaries(tiles, dtype, names):
    hidden, weight, target = make_head_inputs(class_count=35, dtype=dtype)
    assert_accurate(linear_token_stats, hidden, weight, target, **make_options(names, 35, target, dtype=dtype))


@pytest.mark.parametrize(
    ("spread", "dtype"), [(0.1, torch.bfloat16), (8.0, torch.float16), (8.0, torch.float32)], ids=str
)
def test_flat_and_peaked_distributions(spread, dtype):
    assert_accurate(linear_token_stats, *make_head_inputs((13,), dtype=dtype, logit_std=spread))


@pytest.mark.parametrize(
    ("dtype", "names", "layouts"),
    [
        (torch.float32, ("linear_bias", "logit_scale"), ("transposed", "cropped", "sliced")),
        (torch.bfloat16, ("logit_scale", "shift"), ("sliced", "odd offset", "transposed")),
        (torch.float16, ("softcap", "shift"), ("cropped", "transposed", "odd offset")),
    ],
    ids=str,
)
def test_option_combinations_with_strided_inputs(dtype, names, layouts):
    hidden, weight, target = map(apply_layout, make_head_inputs((3, 7), dtype=dtype), layouts)
    assert_accurate(linear_token_stats, hidden, weight, target, **make_options(names, 75, target, dtype=dtype))


@pytest.mark.parametrize(
    ("field", "dtype"),
    [(0, torch.float32), (1, torch.float32), (2, torch.bfloat16)],
    ids=["log_prob", "entropy", "logsumexp"],
)
def test_each_statistic_alone_is_differentiable(field, dtype):
    assert_accurate(
        linear_token_stats, *make_head_inputs((9,), dtype=dtype), objective=lambda stats: stats[field].sum()
    )


def test_clipped_policy_objective_with_entropy_bonus():
    old_log_prob, advantage = torch.randn(3, 7) - 6, torch.randn(3, 1)

    def compute_objective(stats):
        log_prob, entropy, _, _ = stats
        ratio = (log_prob - old_log_prob).exp()
        return -(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.01 * entropy).mean()

    assert_accurate(linear_token_stats, *make_head_inputs((3, 7)), shift=True, objective=compute_objective)


@pytest.mark.parametrize(
    ("token_shape", "hidden_size", "class_count"),
    [
        ((), 7, 5),
        ((5,), 7, 1),
        ((2, 3, 2), 64, 256),
        make_gpu_param((2, 256), 768, 50_257),
        make_gpu_param((3001,), 259, 8003),
    ],
    ids=str,
)
def test_shapes(token_shape, hidden_size, class_count):
    assert_accurate(linear_token_stats, *make_head_inputs(token_shape, hidden_size, class_count, dtype=torch.bfloat16))


def test_all_targets_ignored_gives_zero_gradients():
    hidden, weight, target = make_head_inputs((5,))
    result = assert_accurate(linear_token_stats, hidden, weight, target.fill_(7), ignore_index=7)
    assert not any(gradient.any() for gradient in result.gradients.values())


def test_nan_input_and_grad_output_of_ignored_tokens_have_no_effect():
    hidden, weight, target = make_head_inputs((9,))
    is_valid = target != IGNORE_INDEX

    def evaluate(fill_value):
        grad_output = torch.ones(9).where(is_valid, fill_value)
        corrupted_hidden = make_leaf(hidden.where(is_valid[:, None], fill_value))
        return evaluate_loss(
            linear_token_stats, corrupted_hidden, weight, target, objective=lambda stats: sum(stats[:3]) @ grad_output
        )

    assert_identical(evaluate(math.nan), evaluate(0.0))


@parametrize_tiny_tiles
def test_masked_classes_add_no_entropy(tiles):
    """The first tile is fully masked, and the second partly."""
    hidden, weight, _ = make_head_inputs((5,), class_count=40)
    bias = make_leaf(torch.randn(40).where(torch.arange(40) >= 20, -math.inf))
    assert_accurate(linear_token_stats, hidden, weight, torch.randint(20, 40, (5,)), linear_bias=bias)


def test_log_prob_and_entropy_near_zero_are_accurate():
    assert_accurate(
        linear_token_stats,
        make_leaf([[1.0]]),
        make_leaf([[20.0], [0.0]]),
        torch.tensor([0]),
        objective=lambda stats: stats[0].sum(),
    )


@pytest.mark.parametrize("offset", [-100.0, 10_000.0])
def test_common_logit_offset_preserves_accuracy(offset):
    bias = make_leaf(torch.full((75,), offset))
    assert_accurate(linear_token_stats, *make_head_inputs((9,)), linear_bias=bias, allow_float32_error=True)


def test_log_prob_of_minus_500_is_accurate():
    hidden, weight, _ = make_head_inputs((3,))
    bias = make_leaf(torch.zeros(75).where(torch.arange(75) != 40, -500))
    assert_accurate(linear_token_stats, hidden, weight, torch.tensor([0, 40, 74]), linear_bias=bias)


@parametrize_invalid_arguments(make_invalid_head_arguments() | {"softcap: zero": lambda: {"softcap": 0.0}})
def test_error_names_invalid_argument(name, change):
    hidden, weight, target = make_head_inputs()
    with raises_argument_error(name):
        linear_token_stats(**{"input": hidden, "linear_weight": weight, "target": target} | change())


def test_only_token_with_logits_beyond_max_logit_gets_nan():
    hidden, weight, target = make_head_inputs((3,))
    hidden.detach()[1] *= 1e9
    for field in linear_token_stats(hidden, weight, target)[:3]:
        assert field.isnan().tolist() == [False, True, False]
