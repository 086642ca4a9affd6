"""`linear_cross_entropy`: shapes, options, gradients and argument errors.

A mean or a sum computes its gradients in forward, and `reduction="none"` in backward. float16, and label smoothing
with a soft cap, recompute the logits. The parameter sets cover each value on each of these paths that it affects.
"""

import math

import pytest
import torch

from fusedloss import linear_cross_entropy, nn, reference
from tests.support.accuracy import (
    assert_accurate,
    assert_all_zero,
    assert_close,
    assert_identical,
    cast_arguments,
    evaluate_loss,
    run_backward,
)
from tests.support.head import assert_accurate_head
from tests.support.inputs import (
    HEAD_OPTIONS,
    IGNORE_INDEX,
    apply_layout,
    make_gpu_param,
    make_head_inputs,
    make_invalid_head_arguments,
    make_invalid_logit_options,
    make_leaf,
    make_options,
    parametrize_invalid_arguments,
    parametrize_mean_and_none,
    parametrize_reduction,
    parametrize_tiny_tiles,
    raises_argument_error,
)

ALL_BUT_SOFTCAP = tuple(name for name in HEAD_OPTIONS if name != "softcap")
ALL_BUT_SMOOTHING = tuple(name for name in HEAD_OPTIONS if name != "label_smoothing")


@pytest.mark.parametrize(
    ("tiles", "dtype", "reduction", "names"),
    [
        pytest.param("tiny", torch.float32, "none", HEAD_OPTIONS, id="tiny-float32-all options"),
        pytest.param("tiny", torch.bfloat16, "mean", ALL_BUT_SOFTCAP, id="tiny-bfloat16-no softcap"),
        pytest.param("tiny", torch.float16, "mean", (), id="tiny-float16"),
        pytest.param("h100", torch.float32, "mean", (), id="h100-float32"),
        pytest.param("h100", torch.bfloat16, "sum", ALL_BUT_SMOOTHING, id="h100-bfloat16-no smoothing"),
        pytest.param("h100", torch.float16, "mean", HEAD_OPTIONS, id="h100-float16-all options"),
        make_gpu_param("default", torch.float32, "none", HEAD_OPTIONS),
        make_gpu_param("default", torch.bfloat16, "mean", ALL_BUT_SOFTCAP),
        make_gpu_param("default", torch.bfloat16, "sum", ALL_BUT_SMOOTHING),
    ],
    indirect=["tiles"],
)
def test_accuracy_across_tile_boundaries(tiles, dtype, reduction, names):
    hidden, weight, target = make_head_inputs((2, 27), class_count=35, dtype=dtype)
    options = make_options(names, 35, target, dtype=dtype, reduction=reduction)
    assert_accurate_head(hidden, weight, target, reduction=reduction, grad_output=3.0, **options)


@pytest.mark.parametrize(
    ("spread", "dtype"), [(0.1, torch.float16), (8.0, torch.bfloat16), (8.0, torch.float32)], ids=str
)
def test_flat_and_peaked_distributions(spread, dtype):
    assert_accurate_head(*make_head_inputs(dtype=dtype, logit_std=spread), reduction="sum")


@pytest.mark.parametrize(
    ("reduction", "names", "layouts"),
    [
        ("mean", "weight label_smoothing z_loss token_weight", ("transposed", "cropped", "sliced")),
        ("mean", "label_smoothing logit_scale normalizer linear_bias shift", ("sliced", "transposed", "cropped")),
        ("mean", "weight logit_scale softcap linear_bias", ("cropped", "sliced", "odd offset")),
        ("mean", "softcap z_loss normalizer token_weight shift", ("odd offset", "contiguous", "transposed")),
        ("sum", "label_smoothing softcap", ("sliced", "odd offset", "contiguous")),
        ("none", "weight label_smoothing logit_scale z_loss shift", ("contiguous", "transposed", "sliced")),
        ("none", "softcap linear_bias token_weight", ("transposed", "cropped", "transposed")),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_option_combinations_with_strided_inputs(reduction, names, layouts):
    hidden, weight, target = map(apply_layout, make_head_inputs((3, 7)), layouts)
    options = make_options(names.split(), 75, target, reduction=reduction)
    options = {name: apply_layout(value, layouts[2]) for name, value in options.items()}
    assert_accurate_head(hidden, weight, target, reduction=reduction, **options)


@pytest.mark.parametrize(
    ("token_shape", "hidden_size", "class_count", "reduction"),
    [
        ((), 7, 5, "none"),
        ((1,), 1, 2, "mean"),
        ((2, 3, 2), 7, 33, "none"),
        ((32,), 64, 256, "mean"),
        ((5,), 300, 17, "mean"),
        ((300,), 8, 17, "none"),
        *(
            make_gpu_param(*shape, reduction)
            for shape in [((512,), 768, 50_257), ((3, 1001), 1027, 8003), ((256,), 4096, 32_000)]
            for reduction in ("mean", "none")
        ),
    ],
    ids=str,
)
def test_shapes(token_shape, hidden_size, class_count, reduction):
    inputs = make_head_inputs(token_shape, hidden_size, class_count, dtype=torch.bfloat16)
    assert_accurate_head(*inputs, reduction=reduction)


@pytest.mark.parametrize(("hidden_size", "dtype"), [(7, torch.float16), (64, torch.bfloat16)], ids=str)
def test_16_bit_operands_with_odd_storage_offset(hidden_size, dtype):
    inputs = make_head_inputs((9,), hidden_size, dtype=dtype)
    assert_accurate_head(*map(apply_layout, inputs, ("odd offset", "odd offset", "sliced")))


def test_shift_predicts_next_target_of_same_sequence():
    def compute_sliced_loss(input, linear_weight, target, token_weight, shift):
        operands = input[:, :-1], linear_weight, target[:, 1:]
        return reference.linear_cross_entropy(*operands, token_weight=token_weight[:, :-1])

    inputs = make_head_inputs((3, 7))
    assert_accurate_head(*inputs, token_weight=torch.rand(3, 7), shift=True, reference_fn=compute_sliced_loss)


def test_shift_ignores_sequences_of_length_one():
    assert_all_zero(evaluate_loss(linear_cross_entropy, *make_head_inputs((5, 1)), shift=True))


def test_shift_with_uint8_targets_ignores_only_last_position():
    hidden, weight, _ = make_head_inputs((1, 4), class_count=200)
    assert_accurate_head(hidden, weight, torch.tensor([[0, 256 + IGNORE_INDEX, 199, 5]], dtype=torch.uint8), shift=True)


def test_ignore_index_may_be_a_class_index():
    hidden, weight, _ = make_head_inputs((2, 4))
    assert_accurate_head(hidden, weight, torch.tensor([[3, 0, 5, 0], [0, 74, 0, 2]]), ignore_index=0, shift=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction"),
    [
        ((3, 7), torch.bool, "none"),
        ((3, 1), torch.int64, "mean"),
        ((7,), torch.float64, "none"),
        ((), torch.float32, "mean"),
    ],
    ids=str,
)
def test_token_weight_broadcasts_with_any_real_dtype_and_sign(shape, dtype, reduction):
    token_weight = torch.tensor([-2, 0, 1]).repeat(7)[: math.prod(shape)].reshape(shape).to(dtype)
    assert_accurate_head(*make_head_inputs((3, 7)), reduction=reduction, token_weight=token_weight)


@parametrize_reduction
def test_all_targets_ignored_gives_zero(reduction):
    hidden, weight, target = make_head_inputs((5,))
    options = {"linear_bias": make_leaf(torch.randn(75)), "reduction": reduction}
    assert_all_zero(evaluate_loss(linear_cross_entropy, hidden, weight, target.fill_(IGNORE_INDEX), **options))


@parametrize_tiny_tiles
def test_scaled_loss_with_only_last_tokens_not_ignored(tiles):
    hidden, weight, target = make_head_inputs((70,), class_count=21, dtype=torch.bfloat16)
    target[:-3] = IGNORE_INDEX
    bias = make_leaf(torch.randn(21), torch.bfloat16)
    assert_accurate_head(hidden, weight, target, linear_bias=bias, grad_output=3.0)


@parametrize_mean_and_none
def test_non_finite_values_of_ignored_tokens_have_no_effect(reduction):
    hidden, weight, target = make_head_inputs((9,))
    is_valid, token_weight = target != IGNORE_INDEX, torch.rand(9)
    non_finite = torch.where(torch.arange(9) < 4, math.nan, math.inf)  # tokens 3 and 7 are ignored
    options = {"linear_bias": make_leaf(torch.randn(75)), "label_smoothing": 0.1, "z_loss": 0.01}

    def evaluate(hidden, token_weight):
        return evaluate_loss(
            linear_cross_entropy, hidden, weight, target, token_weight=token_weight, reduction=reduction, **options
        )

    corrupted_hidden = make_leaf(hidden.where(is_valid[:, None], non_finite[:, None]))
    actual = evaluate(corrupted_hidden, token_weight.where(is_valid, non_finite))
    assert_identical(actual, evaluate(hidden, token_weight))
    assert not actual.gradients["input"][~is_valid].any()


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_nan_in_weight_gives_nan_loss(softcap):
    hidden, weight, target = make_head_inputs((5,))
    weight.detach()[74, 18] = math.nan
    assert linear_cross_entropy(hidden, weight, target.clamp(max=73), softcap=softcap).isnan()


def test_micro_batches_with_number_and_tensor_normalizer_sum_to_full_batch():
    def accumulate_loss(input, linear_weight, target):
        first_loss = linear_cross_entropy(input[:1], linear_weight, target[:1], normalizer=8)
        return first_loss + linear_cross_entropy(input[1:], linear_weight, target[1:], normalizer=torch.tensor(8))

    hidden, weight, _ = make_head_inputs((8,))
    target = torch.randint(75, (8,))
    assert_accurate(accumulate_loss, hidden, weight, target, reference_fn=reference.linear_cross_entropy)


@pytest.mark.parametrize("make_normalizer", [int, torch.tensor], ids=["number", "tensor"])
def test_zero_normalizer_gives_zero(make_normalizer):
    assert_all_zero(evaluate_loss(linear_cross_entropy, *make_head_inputs((5,)), normalizer=make_normalizer(0)))


@pytest.mark.parametrize(
    "objective", [torch.sum, lambda losses: (losses * torch.arange(4)).sum()], ids=["stride 0", "with a zero"]
)
def test_unreduced_loss_accepts_any_grad_output(objective):
    hidden, weight, _ = make_head_inputs((4,))
    assert_accurate_head(hidden, weight, torch.randint(75, (4,)), reduction="none", objective=objective)


@pytest.mark.parametrize(
    ("trainable", "reduction"),
    [
        ("hidden bias", "mean"),
        ("weight bias", "mean"),
        ("", "mean"),
        ("hidden", "none"),
        ("weight", "none"),
        ("bias", "none"),
    ],
)
def test_any_subset_of_inputs_may_require_grad(trainable, reduction):
    """tests/contract has each input alone with a mean."""
    hidden, weight, target = make_head_inputs((9,), dtype=torch.bfloat16)
    bias = make_leaf(torch.randn(75), torch.bfloat16)
    for name, tensor in {"hidden": hidden, "weight": weight, "bias": bias}.items():
        tensor.requires_grad_(name in trainable)
    result = assert_accurate_head(hidden, weight, target, linear_bias=bias, reduction=reduction, grad_output=3.0)
    assert len(result.gradients) == len(trainable.split())


@parametrize_tiny_tiles
def test_scaled_bfloat16_loss_is_accurate_in_first_and_second_backward(tiles):
    hidden, weight, target = make_head_inputs((53,), 8, 21, dtype=torch.bfloat16)
    tensors = {"input": hidden, "linear_weight": weight, "target": target}
    expected = evaluate_loss(reference.linear_cross_entropy, grad_output=3.0, **cast_arguments(tensors, torch.float64))
    loss = linear_cross_entropy(**tensors)
    for result in [run_backward(loss, tensors, grad_output=3.0, retain_graph=True) for _ in range(2)]:
        for name, gradient in result.gradients.items():
            assert_close(gradient, expected.gradients[name], name=name)


@pytest.mark.parametrize(
    ("autocast", "loss_scale", "hidden_dtype"),
    [(torch.bfloat16, 1.0, torch.bfloat16), (torch.float16, 1024.0, torch.float32)],
    ids=str,
)
def test_float32_parameters_under_autocast(autocast, loss_scale, hidden_dtype):
    hidden, weight, target = make_head_inputs()
    hidden, bias = make_leaf(hidden, hidden_dtype), make_leaf(torch.randn(75))
    assert_accurate_head(hidden, weight, target, linear_bias=bias, autocast=autocast, grad_output=loss_scale)


def test_backward_may_run_under_autocast():
    hidden, weight, target = make_head_inputs((5,))
    expected = evaluate_loss(linear_cross_entropy, hidden, weight, target, autocast=torch.bfloat16)
    with torch.autocast(hidden.device.type, torch.bfloat16):
        actual = run_backward(linear_cross_entropy(hidden, weight, target), {"input": hidden, "linear_weight": weight})
    assert_identical(actual, expected)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_weight_tied_to_embedding_gets_both_gradients(autocast):
    def tie_weight(loss):
        return lambda linear_weight, tokens: loss(linear_weight[tokens], linear_weight, tokens, shift=True)

    embedding, tokens = make_leaf(0.3 * torch.randn(75, 19)), torch.randint(75, (3, 7))
    reference_fn = tie_weight(reference.linear_cross_entropy)
    assert_accurate(tie_weight(linear_cross_entropy), embedding, tokens, reference_fn=reference_fn, autocast=autocast)


def test_float64_class_weight_and_options_none_are_accepted():
    assert_accurate_head(*make_head_inputs((5,)), weight=torch.rand(75, dtype=torch.float64), options=None)


def test_module_creates_weight_with_requested_device_and_dtype():
    module = nn.LinearCrossEntropyLoss(19, 75, device="cpu", dtype=torch.bfloat16)
    assert list(module.state_dict()) == ["linear.weight"]
    weight = module.linear.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((75, 19), torch.bfloat16, "cpu")
    assert weight.requires_grad


CHUNKED_HEAD_CASES = "linear_weight: K-dimensional", "target: probabilities"  # only `linear_token_stats` rejects these


@parametrize_invalid_arguments(
    {name: change for name, change in make_invalid_head_arguments().items() if name not in CHUNKED_HEAD_CASES}
    | make_invalid_logit_options(class_count=75)
    | {
        "token_weight: too short": lambda: {"token_weight": torch.ones(36)},
        "options: wrong type": lambda: {"options": object()},
    }
)
def test_error_names_invalid_argument(name, change):
    hidden, weight, target = make_head_inputs()
    with raises_argument_error(name):
        linear_cross_entropy(**{"input": hidden, "linear_weight": weight, "target": target} | change())
