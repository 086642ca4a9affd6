"""A 16-bit `linear_weight` whose `grad_dtype` is float32 gets a gradient that was never rounded to 16 bits."""

import pytest
import torch

from fusedloss import linear_cross_entropy, linear_token_stats, nn
from tests.support.accuracy import assert_close, compile_fullgraph, evaluate_loss
from tests.support.inputs import make_head_inputs, make_leaf, parametrize_tiny_tiles
from tests.support.paths import force_quantized_path


def assert_unrounded_gradient(loss, hidden, weight, target, **options):
    """Compare with the gradient of a float32 copy of `weight` under autocast, whose matmuls have the same operands."""
    weight.grad_dtype = torch.float32
    options["grad_output"] = 3.0
    actual = evaluate_loss(loss, hidden, weight, target, **options).gradients["linear_weight"]
    expected = evaluate_loss(loss, hidden, make_leaf(weight), target, autocast=weight.dtype, **options)
    assert actual.dtype == torch.float32
    assert_close(actual, expected.gradients["linear_weight"])
    assert not torch.equal(actual, actual.to(weight.dtype).float())


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("loss", "dtype", "options"),
    [
        (linear_cross_entropy, torch.bfloat16, {}),
        (linear_cross_entropy, torch.bfloat16, {"reduction": "none"}),
        (linear_cross_entropy, torch.float16, {}),
        (linear_token_stats, torch.bfloat16, {}),
    ],
    ids=["three matmuls", "per token", "float16", "token stats"],
)
def test_gradient_over_several_chunks(tiles, loss, dtype, options):
    assert_unrounded_gradient(loss, *make_head_inputs((50,), 16, 20, dtype=dtype), **options)


def test_gradient_with_8bit_tail():
    with force_quantized_path():
        inputs = make_head_inputs((9,), 16, 300, dtype=torch.bfloat16)
        assert_unrounded_gradient(linear_cross_entropy, *inputs, tail="8bit")


def test_gradient_with_probability_targets():
    hidden, weight, _ = make_head_inputs((5,), dtype=torch.bfloat16)
    assert_unrounded_gradient(linear_cross_entropy, hidden, weight, torch.rand(5, 75))


def test_module_passes_its_weight_as_a_leaf():
    module = nn.LinearCrossEntropyLoss(19, 75, dtype=torch.bfloat16)
    module.linear.weight.grad_dtype = torch.float32
    hidden, _, target = make_head_inputs((5,), dtype=torch.bfloat16)
    module(hidden, target).backward()
    assert not torch.equal(module.linear.weight.grad, module.linear.weight.grad.bfloat16().float())


def test_compiled_gradient_is_float32_and_within_the_16_bit_tolerance():
    hidden, weight, target = make_head_inputs((5,), dtype=torch.bfloat16)
    weight.grad_dtype = torch.float32
    actual, expected = (
        evaluate_loss(loss, hidden, weight, target).gradients["linear_weight"]
        for loss in (compile_fullgraph(linear_cross_entropy), linear_cross_entropy)
    )
    assert actual.dtype == torch.float32
    assert_close(actual, expected, torch.bfloat16)
