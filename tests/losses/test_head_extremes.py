"""`linear_cross_entropy` on inputs that can overflow exponentials, lose precision in sums, or need 64-bit offsets.

A mean in float32 or bfloat16 takes the three-matmul pass. `reduction="none"` and float16 compute gradients in backward.
"""

import math

import pytest
import torch

from fusedloss import linear_cross_entropy, reference
from fusedloss.kernels.runtime.thresholds import override_thresholds
from tests.support.accuracy import assert_accurate, assert_all_zero, assert_close, evaluate_loss
from tests.support.head import assert_accurate_head
from tests.support.inputs import (
    make_gpu_param,
    make_head_inputs,
    make_leaf,
    mark_int64_offsets,
    parametrize_mean_and_none,
    parametrize_tiny_tiles,
)

CLASS_COUNT = 75  # the default of `make_head_inputs`


def parametrize_cases(names, *cases):
    return pytest.mark.parametrize(names, cases, ids=str)


def make_high_loss_inputs(loss, token_count, hidden_size, class_count, dtype):
    """Return arguments in which only token -3 has the last class as its target, and the bias lowers that by `loss`."""
    hidden, weight, target = make_head_inputs((token_count,), hidden_size, class_count, dtype=dtype)
    target.clamp_(max=class_count - 2)[-3] = class_count - 1
    bias = torch.zeros(class_count)
    bias[-1] = -loss
    return {"input": hidden, "linear_weight": weight, "target": target, "linear_bias": make_leaf(bias, dtype)}


def assert_repeated_batch_accumulates(token_count, hidden_size, class_count, repeat_count):
    """Check that `repeat_count` copies of a bfloat16 batch multiply the loss and the parameters' gradients."""
    hidden, weight, target = make_head_inputs((token_count,), hidden_size, class_count, dtype=torch.bfloat16)
    bias = make_leaf(torch.randn(class_count), torch.bfloat16)
    hidden64, weight64, bias64 = (make_leaf(tensor, torch.float64) for tensor in (hidden, weight, bias))
    single = evaluate_loss(
        reference.linear_cross_entropy, hidden64, weight64, target, linear_bias=bias64, reduction="sum"
    )
    inputs = make_leaf(hidden.repeat(repeat_count, 1), torch.bfloat16), weight, target.repeat(repeat_count)
    actual = evaluate_loss(linear_cross_entropy, *inputs, linear_bias=bias, reduction="sum")

    assert_close(actual.loss, repeat_count * single.loss, torch.bfloat16)
    assert_close(actual.gradients["input"], single.gradients["input"].repeat(repeat_count, 1))
    for name in ("linear_weight", "linear_bias"):
        assert_close(actual.gradients[name], repeat_count * single.gradients[name], name=name)


@pytest.mark.parametrize("class_count", [1, 3, make_gpu_param(50_257), make_gpu_param(129_920)])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_loss_of_zero_logits_is_log_of_class_count(class_count, softcap):
    inputs = make_head_inputs((5,), 16, class_count, logit_std=0.0)
    assert_close(assert_accurate_head(*inputs, softcap=softcap).loss, math.log(class_count))


@parametrize_mean_and_none
def test_loss_and_gradient_are_accurate_for_target_probability_near_one(reduction):
    inputs = make_leaf([[1.0]]), make_leaf([[20.0], [0.0]]), torch.tensor([0])
    assert_close(assert_accurate_head(*inputs, reduction=reduction).loss.sum(), math.exp(-20))


class TestMaskedClasses:
    @staticmethod
    def assert_accurate_with_masked_prefix(masked_count, class_count, reduction):
        hidden, weight, _ = make_head_inputs((5,), 16, class_count)
        bias = make_leaf(torch.randn(class_count).index_fill(0, torch.arange(masked_count), -math.inf))
        target = torch.randint(masked_count, class_count, (5,))
        assert_accurate_head(hidden, weight, target, linear_bias=bias, reduction=reduction)

    @pytest.mark.parametrize(
        ("tiles", "reduction"),
        [("tiny", "mean"), ("tiny", "none"), ("default", "none"), ("h100", "mean")],
        indirect=["tiles"],
    )
    def test_fully_masked_leading_tiles(self, tiles, reduction):
        self.assert_accurate_with_masked_prefix(48, CLASS_COUNT, reduction)

    @pytest.mark.gpu
    @parametrize_mean_and_none
    def test_mostly_masked_large_vocabulary(self, reduction):
        self.assert_accurate_with_masked_prefix(32_768, 40_000, reduction)

    @parametrize_mean_and_none
    def test_results_are_zero_if_only_target_is_unmasked(self, reduction):
        hidden, weight, target = make_head_inputs((5,))
        bias = make_leaf(torch.zeros(CLASS_COUNT).where(torch.arange(CLASS_COUNT) == 40, -math.inf))
        assert_all_zero(
            evaluate_loss(linear_cross_entropy, hidden, weight, target.fill_(40), linear_bias=bias, reduction=reduction)
        )


class TestOffsetLogits:
    @parametrize_cases(
        ("offset", "dtype", "reduction"),
        (-100.0, torch.bfloat16, "mean"),
        (10_000.0, torch.float32, "mean"),
        (10_000.0, torch.bfloat16, "none"),
    )
    def test_offset_in_bias(self, offset, dtype, reduction):
        options = {"linear_bias": make_leaf(torch.full((CLASS_COUNT,), offset), dtype), "reduction": reduction}
        assert_accurate_head(*make_head_inputs(dtype=dtype), **options, allow_float32_error=True)

    @parametrize_cases(
        ("offset", "dtype", "reduction"),
        (-100.0, torch.float32, "none"),
        (-100.0, torch.bfloat16, "mean"),
        (10_000.0, torch.float32, "mean"),
        (10_000.0, torch.bfloat16, "none"),
    )
    def test_offset_in_constant_weight_column(self, offset, dtype, reduction):
        hidden, weight, target = make_head_inputs(dtype=dtype)
        hidden.detach()[:, 0], weight.detach()[:, 0] = 1.0, offset
        assert_accurate_head(hidden, weight, target, reduction=reduction, allow_float32_error=True)


class TestHighLossTokens:
    """Tokens whose target's logit is far below the row's maximum. Beyond `MAX_EXPONENT`, their rows are retried."""

    @pytest.mark.parametrize("tiles", ["tiny", "h100"], indirect=True)
    def test_loss_of_500_in_later_rows(self, tiles):
        assert_accurate_head(**make_high_loss_inputs(500, 53, 19, 37, torch.bfloat16))

    @parametrize_cases(
        ("loss", "dtype"),
        (15, torch.bfloat16),
        (15, torch.float16),
        (55, torch.float32),
        (80, torch.bfloat16),
        (500, torch.float32),
        (500, torch.float16),
    )
    def test_losses_below_and_above_retry_threshold(self, loss, dtype):
        assert_accurate_head(**make_high_loss_inputs(loss, 9, 19, CLASS_COUNT, dtype), grad_output=3.0)

    @parametrize_cases("options", {"reduction": "none"}, {"label_smoothing": 0.1, "z_loss": 0.01}, {"softcap": 400.0})
    def test_loss_of_500_with_options(self, options):
        assert_accurate_head(**make_high_loss_inputs(500, 9, 19, CLASS_COUNT, torch.float32), **options)

    @parametrize_cases("dtype", torch.float32, torch.bfloat16)
    def test_high_loss_for_every_token(self, dtype):
        assert_accurate_head(*make_head_inputs(dtype=dtype, logit_std=200.0), allow_float32_error=True)

    @pytest.mark.gpu
    def test_loss_of_500_in_large_batch(self):
        assert_accurate_head(**make_high_loss_inputs(500, 3001, 256, 16_001, torch.bfloat16))


class TestFloat16Underflow:
    @pytest.mark.parametrize(
        ("token_count", "class_count", "normalizer"), [(8, 512, 131_072), make_gpu_param(1024, 65_536, None)]
    )
    def test_loss_scaled_gradient_is_not_flushed_to_zero(self, token_count, class_count, normalizer):
        inputs = make_head_inputs((token_count,), 32, class_count, dtype=torch.float16, logit_std=0.1)
        assert_accurate_head(*inputs, normalizer=normalizer, grad_output=65_536.0)

    @pytest.mark.parametrize(
        ("tiles", "label_smoothing", "weight_ratio"),
        [("default", 0.0, 1e14), ("tiny", 0.1, 1e14), ("h100", 0.1, 1e6)],
        indirect=["tiles"],
    )
    def test_hidden_gradients_of_low_weight_tokens_are_accurate(self, tiles, label_smoothing, weight_ratio):
        inputs = make_head_inputs((37,), 16, 40)
        assert_accurate(
            linear_cross_entropy,
            *inputs,
            linear_bias=make_leaf(torch.randn(40)),
            token_weight=torch.ones(37).index_fill(0, torch.tensor([0]), weight_ratio),
            label_smoothing=label_smoothing,
            autocast=torch.float16,
            gradient_subsets={"input": slice(1, None)},
        )

    def test_low_weight_token_contributes_to_weight_gradient(self):
        hidden, weight, _ = make_head_inputs((2,), 16, 40)
        hidden.detach()[:, 0], weight.detach()[:, 0] = torch.tensor([1.0, 0.0]), 0
        weight.detach()[5, 0] = -100  # token 0 gives no probability to class 5, the target of token 1
        assert_accurate(
            linear_cross_entropy,
            hidden,
            weight,
            torch.tensor([3, 5]),
            token_weight=torch.tensor([1e7, 1.0]),
            autocast=torch.float16,
            gradient_subsets={"linear_weight": 5},
        )


class TestMaxLogit:
    """A token whose maximum logit is too large in magnitude for float32's precision gets NaN results."""

    @staticmethod
    def assert_all_nan(*inputs, **options):
        result = evaluate_loss(linear_cross_entropy, *inputs, **options)
        for name, value in result.get_named_tensors().items():
            assert value.isnan().all(), name

    @parametrize_cases(
        ("spread", "dtype", "reduction"),
        (1e9, torch.float32, "mean"),
        (1e9, torch.bfloat16, "none"),
        (1e20, torch.bfloat16, "mean"),
        (1e20, torch.float32, "none"),
    )
    def test_spread_beyond_limit_gives_nan(self, spread, dtype, reduction):
        self.assert_all_nan(*make_head_inputs((3,), dtype=dtype, logit_std=spread), reduction=reduction)

    @parametrize_cases(
        ("offset", "dtype", "reduction"),
        (1e9, torch.bfloat16, "mean"),
        (-1e9, torch.float32, "mean"),
        (-1e9, torch.bfloat16, "none"),
    )
    def test_offset_beyond_limit_gives_nan(self, offset, dtype, reduction):
        bias = torch.full((CLASS_COUNT,), offset)
        self.assert_all_nan(*make_head_inputs((3,), dtype=dtype), linear_bias=bias, reduction=reduction)

    @parametrize_cases(("dtype", "reduction"), (torch.float32, "mean"), (torch.bfloat16, "none"))
    def test_spread_just_within_limit_is_accurate(self, dtype, reduction):
        inputs = make_head_inputs(dtype=dtype, logit_std=3e7)
        assert_accurate(linear_cross_entropy, *inputs, reduction=reduction, allow_float32_error=True)

    @parametrize_cases(("dtype", "reduction"), (torch.bfloat16, "mean"), (torch.float32, "none"))
    def test_negative_offset_just_within_limit_is_accurate(self, dtype, reduction):
        inputs = make_head_inputs(dtype=dtype, logit_std=1e6)
        options = {"linear_bias": torch.full((CLASS_COUNT,), -9e7), "reduction": reduction}
        assert_accurate(linear_cross_entropy, *inputs, **options, allow_float32_error=True)

    @parametrize_cases(("dtype", "reduction"), (torch.float32, "mean"), (torch.bfloat16, "none"))
    def test_limit_does_not_apply_to_masked_classes(self, dtype, reduction):
        hidden, weight, target = make_head_inputs(dtype=dtype)
        target[0] = CLASS_COUNT - 1
        bias = torch.zeros(CLASS_COUNT).index_fill(0, torch.arange(70, CLASS_COUNT), -1e9)
        assert_accurate(linear_cross_entropy, hidden, weight, target, linear_bias=bias, reduction=reduction)


@parametrize_tiny_tiles
def test_gradients_accumulate_accurately_over_32_chunks(tiles):
    with override_thresholds(linear_max_chunk_size=16):
        assert_repeated_batch_accumulates(2, 8, 13, repeat_count=256)


@mark_int64_offsets
def test_logit_count_above_int32_range():
    assert_repeated_batch_accumulates(64, 256, 131_075, repeat_count=1024)


@mark_int64_offsets
@parametrize_mean_and_none
def test_weight_element_count_above_int32_range(reduction):
    # The bias masks all but the last `active_count` classes, so that the reference implementation fits in memory.
    hidden_size, class_count, active_count = 4096, 524_400, 1000
    hidden, active_weight, target = make_head_inputs((16,), hidden_size, active_count, dtype=torch.bfloat16)
    target.clamp_(min=0)[-1] = active_count - 1
    weight = torch.zeros(class_count, hidden_size, dtype=torch.bfloat16)
    bias = torch.full((class_count,), -10_000.0, dtype=torch.bfloat16)
    weight[-active_count:], bias[-active_count:] = active_weight.detach(), 0

    inputs = hidden, weight.requires_grad_(), target + class_count - active_count
    actual = evaluate_loss(linear_cross_entropy, *inputs, linear_bias=bias, reduction=reduction)
    float64_inputs = make_leaf(hidden, torch.float64), make_leaf(active_weight, torch.float64), target
    expected = evaluate_loss(reference.linear_cross_entropy, *float64_inputs, reduction=reduction)
    assert_close(actual.loss, expected.loss, torch.bfloat16)
    assert_close(actual.gradients["input"], expected.gradients["input"])
    assert_close(actual.gradients["linear_weight"][-active_count:], expected.gradients["linear_weight"])
    assert not actual.gradients["linear_weight"][:-active_count].any()


@pytest.mark.download
@pytest.mark.parametrize("min_class_count", [512, make_gpu_param(50_257)])
def test_gpt2_hidden_states_and_weight(min_class_count):
    """GPT-2's logits are near -100, because of a direction that all rows of its weight share."""
    transformers = pytest.importorskip("transformers")
    text = (
        "The ferry left the harbour at dawn, and by noon the passengers could see the mountains of the northern "
        "coast. Nobody on board had expected snow in June."
    )
    with torch.device("cpu"), torch.no_grad():
        try:
            token_ids = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").encode(text)
            model = transformers.AutoModel.from_pretrained("openai-community/gpt2")
        except OSError as error:
            pytest.skip(f"GPT-2 cannot be downloaded: {error}")
        hidden = model(torch.tensor([token_ids])).last_hidden_state[0]
    vocabulary = sorted({*range(min_class_count), *token_ids})
    hidden, weight = make_leaf(hidden, torch.bfloat16), make_leaf(model.wte.weight[vocabulary], torch.bfloat16)
    target = torch.tensor([vocabulary.index(token_id) for token_id in token_ids])
    assert_accurate_head(hidden, weight, target, shift=True)
