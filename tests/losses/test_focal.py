"""The multi-class `focal_loss`."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import focal_loss, reference
from tests.support.accuracy import assert_accurate, assert_all_zero, assert_close, evaluate_loss
from tests.support.cross_entropy import assert_non_target_accurate, parametrize_tiles_std_and_dtype
from tests.support.inputs import (
    IGNORE_INDEX,
    LAYOUT_STRATEGY,
    apply_layout,
    make_gpu_param,
    make_leaf,
    make_logits_and_target,
    make_weights,
    parametrize_invalid_arguments,
    parametrize_reduction,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_scratch_bytes

parametrize_gamma = pytest.mark.parametrize("gamma", [0, 0.5, 1.0, 2.0, 5.0])
assert_focal_accurate = functools.partial(assert_non_target_accurate, focal_loss)


@parametrize_gamma
def test_matches_definition(gamma):
    def compute_naive_focal_loss(input, target, weight, gamma):
        log_probs = input.log_softmax(1)
        return F.nll_loss((1 - log_probs.exp()) ** gamma * log_probs, target, weight)

    assert_focal_accurate(
        *make_logits_and_target(9, 13), weight=make_weights(13), gamma=gamma, reference_fn=compute_naive_focal_loss
    )


@parametrize_tiles_std_and_dtype
def test_accuracy_for_low_and_high_logit_variance(tiles, logit_std, dtype):
    assert_focal_accurate(*make_logits_and_target(4, 75, dtype=dtype, logit_std=logit_std))


@pytest.mark.parametrize(
    ("shape", "reduction"),
    [
        ((9, 2), "sum"),
        ((2, 9001), "mean"),
        ((2, 5, 3, 4), "none"),
        *(make_gpu_param((512, 50_257), reduction) for reduction in ("mean", "sum", "none")),
    ],
    ids=str,
)
def test_accuracy_across_shapes_and_reductions(shape, reduction):
    assert_focal_accurate(
        *make_logits_and_target(*shape), weight=make_weights(shape[1]), reduction=reduction, grad_output=3.0
    )


def test_unbatched_logits():
    assert_accurate(focal_loss, *make_logits_and_target(13))


@settings(max_examples=6)
@given(
    shape=st.lists(st.integers(2, 12), min_size=2, max_size=3),
    layout=st.tuples(LAYOUT_STRATEGY, LAYOUT_STRATEGY),
    gamma=st.floats(0, 4, width=16, allow_subnormal=False),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_random_shapes_strides_and_options(shape, layout, gamma, reduction):
    torch.manual_seed(0)
    assert_focal_accurate(*map(apply_layout, make_logits_and_target(*shape), layout), gamma=gamma, reduction=reduction)


def test_unreduced_loss_accepts_stride_0_grad_output():
    assert_focal_accurate(*make_logits_and_target(5, 75), reduction="none", objective=torch.sum)


@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize("target_logit", [7.0, 17.0, 100.0, -7.0, -100.0, -500.0])
def test_confident_tokens_have_finite_and_accurate_gradients(target_logit, gamma):
    assert_accurate(focal_loss, make_leaf([[target_logit, 0.0, -1.0]]), torch.tensor([0]), gamma=gamma)


@parametrize_gamma
@pytest.mark.parametrize("logits", [[3.0], [3.0, -math.inf, -math.inf]], ids=["one class", "other logits -inf"])
def test_loss_is_zero_if_target_probability_is_1(logits, gamma):
    assert_all_zero(evaluate_loss(focal_loss, make_leaf([logits]), torch.tensor([0]), gamma=gamma))


def test_leading_negative_infinity_logits():
    logits, _ = make_logits_and_target(2, 40_000)
    logits.detach()[:, :32_768] = -math.inf
    assert_focal_accurate(logits, torch.tensor([32_768, 39_999]))


@pytest.mark.parametrize("class_count", [3, 50_257])
def test_zero_logits(class_count):
    loss = focal_loss(torch.zeros(1, class_count), torch.tensor([class_count - 1]))
    assert_close(loss, (1 - 1 / class_count) ** 2 * math.log(class_count))


@pytest.mark.parametrize("offset", [-100, 10_000])
def test_accuracy_with_constant_logit_offset(offset):
    logits, target = make_logits_and_target(5, 75)
    assert_focal_accurate(make_leaf(logits + offset), target)


@parametrize_reduction
def test_all_targets_ignored_gives_zero(reduction):
    logits, target = make_logits_and_target(5, 75)
    assert_all_zero(evaluate_loss(focal_loss, logits, target.fill_(IGNORE_INDEX), reduction=reduction))


def test_zero_total_class_weight_gives_zero_mean():
    assert_all_zero(evaluate_loss(focal_loss, *make_logits_and_target(5, 75), weight=torch.zeros(75)))


@pytest.mark.parametrize("fill_value", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_in_ignored_row_have_no_effect(fill_value):
    logits, _ = make_logits_and_target(3, 75)
    logits.detach()[1] = fill_value
    result = assert_focal_accurate(logits, torch.tensor([4, 7, 9]), ignore_index=7, gamma=0.5)
    assert not result.gradients["input"][1].any()


def test_logits_saved_by_another_op_are_not_modified():
    def prepend_tanh(loss):
        return lambda input, target: loss(input.tanh(), target)

    assert_accurate(
        prepend_tanh(focal_loss), *make_logits_and_target(5, 75), reference_fn=prepend_tanh(reference.focal_loss)
    )


@pytest.mark.gpu
def test_loss_scaled_float16_gradient_does_not_underflow():
    assert_focal_accurate(*make_logits_and_target(256, 65_536, dtype=torch.float16, logit_std=0.1), grad_output=65536.0)


@pytest.mark.parametrize("shape", [(8, 8192), make_gpu_param((2048, 32_000))], ids=str)
def test_probabilities_are_not_materialized(shape):
    logits, target = make_logits_and_target(*shape, dtype=torch.bfloat16)
    assert measure_scratch_bytes(focal_loss, logits, target) <= min(MIB, logits.nbytes / 8)


@parametrize_invalid_arguments(
    {
        "gamma: negative": lambda: {"gamma": -0.5},
        "gamma: not a number": lambda: {"gamma": math.nan},
        "reduction: unknown": lambda: {"reduction": "average"},
        "weight: too short": lambda: {"weight": torch.ones(74)},
        "target: too short": lambda: {"target": torch.arange(4)},
        "target: probabilities": lambda: {"target": torch.rand(5, 75)},
    }
)
def test_invalid_argument_error_names_parameter(name, change):
    logits, target = make_logits_and_target(5, 75)
    with raises_argument_error(name):
        focal_loss(**{"input": logits, "target": target} | change())
