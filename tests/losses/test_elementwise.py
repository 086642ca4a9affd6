"""The two binary cross-entropies, `sigmoid_focal_loss` and `mse_loss`."""

import inspect
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import binary_cross_entropy, binary_cross_entropy_with_logits, mse_loss, sigmoid_focal_loss
from tests.support.accuracy import assert_accurate, assert_all_zero, assert_close, evaluate_loss
from tests.support.assertions import assert_device_assertion_fails
from tests.support.inputs import (
    LAYOUT_STRATEGY,
    apply_layout,
    make_gpu_param,
    make_leaf,
    make_probabilities,
    make_weights,
    mark_int64_offsets,
    parametrize_invalid_arguments,
    parametrize_loss,
    parametrize_reduction,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_scratch_bytes

LOSSES = [binary_cross_entropy_with_logits, binary_cross_entropy, sigmoid_focal_loss, mse_loss]
WEIGHTED_LOSSES = [binary_cross_entropy_with_logits, binary_cross_entropy, mse_loss]
SHAPE = (5, 19)

parametrize_elementwise_loss = parametrize_loss(*LOSSES)


def make_input_and_target(loss, shape=SHAPE, dtype=torch.float32):
    """Return a valid input of `loss`, and a target of probabilities."""
    input = (
        make_probabilities(*shape, dtype=dtype)
        if loss is binary_cross_entropy
        else make_leaf(3 * torch.randn(shape), dtype)
    )
    return input, make_probabilities(*shape, dtype=dtype)


def make_weight_kwargs(loss, shape=SHAPE):
    """Return a value for each weight argument that `loss` accepts."""
    weights = {"weight": make_weights(*shape), "pos_weight": 3 * make_weights(*shape[-1:])}
    return {name: value for name, value in weights.items() if name in inspect.signature(loss).parameters}


@parametrize_loss(*WEIGHTED_LOSSES)
@parametrize_reduction
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
def test_matches_pytorch(loss, reduction, weighted):
    weights = make_weight_kwargs(loss) if weighted else {}
    assert_accurate(
        loss,
        *make_input_and_target(loss),
        reference_fn=getattr(F, loss.__name__),
        reduction=reduction,
        grad_output=3.0,
        **weights,
    )


@parametrize_elementwise_loss
@pytest.mark.parametrize(
    ("tiles", "dtype"),
    [
        ("tiny", torch.float32),
        ("default", torch.bfloat16),
        ("h100", torch.bfloat16),
        ("default", torch.float16),
    ],
    indirect=["tiles"],
    ids=str,
)
def test_accuracy_for_each_dtype(tiles, loss, dtype):
    assert_accurate(loss, *make_input_and_target(loss, dtype=dtype), reduction="mean", **make_weight_kwargs(loss))


@parametrize_elementwise_loss
@pytest.mark.parametrize("shape", [(), (1,), (2, 3, 4, 5), (20_001,), make_gpu_param((2051, 4099))], ids=str)
def test_accuracy_across_shapes(loss, shape):
    assert_accurate(loss, *make_input_and_target(loss, shape), reduction="mean")


@parametrize_elementwise_loss
@settings(max_examples=6)
@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    layout=st.tuples(LAYOUT_STRATEGY, LAYOUT_STRATEGY, LAYOUT_STRATEGY),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    weighted=st.booleans(),
)
def test_random_shapes_strides_and_options(loss, shape, layout, reduction, weighted):
    torch.manual_seed(0)
    weights = {
        name: apply_layout(value, layout[2]) for name, value in make_weight_kwargs(loss, shape).items() if weighted
    }
    assert_accurate(
        loss, *map(apply_layout, make_input_and_target(loss, shape), layout), reduction=reduction, **weights
    )


def test_channels_last_logits_with_contiguous_target():
    logits, target = make_input_and_target(sigmoid_focal_loss, (2, 3, 4, 5))
    assert_accurate(sigmoid_focal_loss, make_leaf(logits.contiguous(memory_format=torch.channels_last)), target)


@parametrize_elementwise_loss
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_target_of_another_dtype(loss, dtype):
    input, target = make_input_and_target(loss)
    assert_accurate(loss, input, (target > 0.5).to(dtype), reduction="mean")


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("loss", "name", "shape"),
    [
        (binary_cross_entropy_with_logits, "weight", ()),
        (binary_cross_entropy_with_logits, "weight", (3, 1, 5)),
        (binary_cross_entropy_with_logits, "pos_weight", (5,)),
        (binary_cross_entropy_with_logits, "pos_weight", (3, 1, 1)),
        (binary_cross_entropy, "weight", (4, 1)),
    ],
)
def test_weights_broadcast(tiles, loss, name, shape):
    assert_accurate(
        loss,
        *make_input_and_target(loss, (3, 4, 5)),
        reference_fn=getattr(F, loss.__name__),
        **{name: make_weights(*shape)},
    )


@parametrize_elementwise_loss
def test_unreduced_loss_accepts_stride_0_grad_output(loss):
    assert_accurate(loss, *make_input_and_target(loss), reduction="none", objective=torch.sum)


@parametrize_elementwise_loss
@pytest.mark.parametrize("shape", [(64, 64), make_gpu_param((2048, 4096))], ids=str)
def test_loss_scaled_float16_gradient_does_not_underflow(loss, shape):
    input, target = make_input_and_target(loss, shape, torch.float16)
    assert_accurate(loss, input, target.detach(), reduction="mean", grad_output=65536.0)


@parametrize_elementwise_loss
@pytest.mark.parametrize("nan_argument_index", [0, 1], ids=["input", "target"])
def test_nan_propagates_only_to_its_element(loss, nan_argument_index):
    tensors = make_input_and_target(loss)
    tensors[nan_argument_index].detach()[4, 18] = math.nan
    assert torch.equal(loss(*tensors, reduction="none").isnan(), tensors[nan_argument_index].isnan())


class TestLogits:
    @pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
    @pytest.mark.parametrize("logit", [20.0, -20.0, 60.0])
    def test_confident_element_has_accurate_loss_and_gradient(self, logit, weighted):
        weights = {"pos_weight": torch.tensor([3.0])} if weighted else {}
        expected_loss = math.exp(-abs(logit)) * (3 if weighted and logit > 0 else 1)
        result = evaluate_loss(
            binary_cross_entropy_with_logits, make_leaf([logit]), torch.tensor([logit > 0]), **weights
        )
        assert_close(result.loss / expected_loss, 1.0)
        assert_close(result.gradients["input"] / expected_loss, [-math.copysign(1, logit)])

    @parametrize_loss(binary_cross_entropy_with_logits, sigmoid_focal_loss)
    def test_large_and_zero_logits(self, loss):
        logits = make_leaf([-1e4, -100, 0, 100, 1e4] * 2)
        assert_accurate(loss, logits, torch.arange(10) < 5, reduction="none")


class TestProbabilities:
    @pytest.mark.parametrize("target", [0.0, 0.3, 1.0])
    @pytest.mark.parametrize("probability", [0.0, 1.0, 1e-30, 1e-8, 1 - 2**-24])
    def test_clamping_near_0_and_1_matches_pytorch(self, probability, target):
        tensors = make_leaf([probability]), torch.tensor([target])
        assert_accurate(binary_cross_entropy, *tensors, reference_fn=F.binary_cross_entropy)

    @pytest.mark.parametrize("invalid_probability", [-1e-6, 1.000001, math.inf])
    def test_out_of_range_input_raises_error_on_cpu(self, invalid_probability):
        with torch.device("cpu"), pytest.raises(ValueError, match=r"\binput\b"):
            binary_cross_entropy(torch.tensor([0.5, invalid_probability]), torch.ones(2))

    @pytest.mark.gpu
    def test_out_of_range_input_fails_device_assertion(self):
        assert_device_assertion_fails(
            "fusedloss.binary_cross_entropy(torch.tensor([0.5, 1.5]), torch.ones(2))", "input"
        )


class TestSigmoidFocal:
    @pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2), (-1, 2.0), (0.0, 0.5), (1.0, 1.0), (0.7, 3.5), (0.7, 0)])
    def test_accuracy_across_alpha_and_gamma(self, alpha, gamma):
        assert_accurate(sigmoid_focal_loss, *make_input_and_target(sigmoid_focal_loss), alpha, gamma)

    def test_equals_binary_cross_entropy_without_alpha_and_gamma(self):
        def compute_unreduced_bce(inputs, targets, **_):
            return F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")

        assert_accurate(
            sigmoid_focal_loss,
            *make_input_and_target(sigmoid_focal_loss),
            alpha=-1,
            gamma=0,
            reference_fn=compute_unreduced_bce,
        )

    @pytest.mark.parametrize("is_correct", [True, False], ids=["correct", "incorrect"])
    @pytest.mark.parametrize("magnitude", [7.0, 17.0, 40.0, 100.0])
    def test_gamma_below_1_has_finite_gradients_at_confident_logits(self, magnitude, is_correct):
        assert_accurate(
            sigmoid_focal_loss,
            make_leaf([magnitude, -magnitude]),
            torch.tensor([is_correct, not is_correct]),
            gamma=0.5,
        )


class TestSquaredError:
    @parametrize_reduction
    @pytest.mark.parametrize("shapes", [((4, 5), (5,)), ((4, 1), (4,)), ((), (3, 2))], ids=str)
    def test_input_and_target_broadcast(self, shapes, reduction):
        tensors = [make_leaf(torch.randn(shape)) for shape in shapes]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # PyTorch warns that this is often a mistake
            assert_accurate(mse_loss, *tensors, reference_fn=F.mse_loss, reduction=reduction)

    def test_zero_total_weight_gives_zero_mean(self):
        assert_all_zero(evaluate_loss(mse_loss, *make_input_and_target(mse_loss), weight=torch.zeros(SHAPE)))

    def test_float16_square_does_not_overflow(self):
        tensors = make_leaf([300.0, 1.0], torch.float16), make_leaf([-300.0, 1.0], torch.float16)
        assert_close(assert_accurate(mse_loss, *tensors).loss, 180_000.0)

    def test_accuracy_with_constant_offset(self):
        assert_accurate(mse_loss, *(make_leaf(tensor + 10_000) for tensor in make_input_and_target(mse_loss)))


@parametrize_elementwise_loss
@pytest.mark.parametrize("shape", [(256, 256), make_gpu_param((4096, 4096))], ids=str)
def test_mean_allocates_no_terms_casts_or_expanded_weights(loss, shape):
    input, target = make_input_and_target(loss, shape, torch.bfloat16)
    weights = make_weight_kwargs(loss, shape if loss is mse_loss else shape[1:])
    assert measure_scratch_bytes(loss, input, target > 0.5, reduction="mean", **weights) <= min(MIB, input.nbytes / 8)


@mark_int64_offsets
def test_input_with_int64_offsets():
    logits = torch.zeros(2**15 + 1, 2**16, dtype=torch.bfloat16)
    target = torch.zeros_like(logits, dtype=torch.bool)
    logits[-1, -1], target[-1, -2] = 2.0**30, True
    result = evaluate_loss(binary_cross_entropy_with_logits, logits.requires_grad_(), target, reduction="sum")
    assert_close(result.loss, (logits.numel() - 1) * math.log(2) + 2**30)
    assert_close(result.gradients["input"][-1, -3:], [0.5, -0.5, 1.0])


@parametrize_elementwise_loss
def test_invalid_target_or_reduction_error_names_parameter(loss):
    input, target = make_input_and_target(loss)
    with raises_argument_error("targets?"):
        loss(input, target[:, 1:])
    with raises_argument_error("reduction"):
        loss(input, target, reduction="average")


@parametrize_loss(binary_cross_entropy_with_logits, binary_cross_entropy, sigmoid_focal_loss)
def test_binary_target_does_not_broadcast(loss):
    input, target = make_input_and_target(loss)
    with raises_argument_error("targets?"):
        loss(input, target[0])


@parametrize_loss(*WEIGHTED_LOSSES)
@pytest.mark.parametrize("shape", [(18,), (2, *SHAPE)], ids=["mismatched dimension", "more dimensions"])
def test_non_broadcastable_weight_error_names_parameter(loss, shape):
    for name in make_weight_kwargs(loss):
        with raises_argument_error(name):
            loss(*make_input_and_target(loss), **{name: make_weights(*shape)})


@parametrize_invalid_arguments(
    {
        "alpha: above 1": lambda: {"alpha": 1.5},
        "gamma: negative": lambda: {"gamma": -1.0},
        "gamma: not a number": lambda: {"gamma": math.nan},
    }
)
def test_invalid_focal_option_error_names_parameter(name, change):
    with raises_argument_error(name):
        sigmoid_focal_loss(*make_input_and_target(sigmoid_focal_loss), **change())
