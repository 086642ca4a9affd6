"""`linear_token_stats` for sampled tokens: per-token temperatures, `support_ids`, and the on-policy ratio."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusedloss import linear_token_stats
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_close,
    compile_fullgraph,
    compute_weighted_sum,
    evaluate_loss,
)
from tests.support.compilation import list_launches
from tests.support.inputs import (
    IGNORE_INDEX,
    apply_layout,
    make_gpu_param,
    make_head_inputs,
    make_leaf,
    make_options,
    parametrize_dtype,
    parametrize_invalid_arguments,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.large_calls import make_head_call, make_indices

CLASS_COUNT = 75


def make_temperatures(*shape):
    return 0.3 + 2 * torch.rand(shape)


def make_ids(target, id_count, class_count=CLASS_COUNT):
    """Return ids with padding and repeats. Some tokens list their target."""
    return torch.randint(-class_count // 4, class_count, (*target.shape, id_count))


def sum_log_probs(result):
    stats, *scores = (result,) if hasattr(result, "log_prob") else result
    return compute_weighted_sum((stats.log_prob, *scores))


parametrize_passes = pytest.mark.parametrize(
    ("dtype", "objective"),
    [(torch.bfloat16, sum_log_probs), (torch.float32, compute_weighted_sum), (torch.float16, compute_weighted_sum)],
    ids=["saved exponentials", "recomputed logits", "float16"],
)


class TestTemperature:
    @parametrize_passes
    @pytest.mark.parametrize("names", [(), ("linear_bias", "logit_scale", "softcap", "shift")], ids=len)
    def test_accuracy(self, dtype, objective, names):
        inputs = make_head_inputs((3, 5), dtype=dtype)
        options = make_options(names, CLASS_COUNT, inputs[2], dtype=dtype) | {"score_ids": make_ids(inputs[2], 4)}
        assert_accurate(
            linear_token_stats, *inputs, temperature=make_temperatures(3, 5), objective=objective, **options
        )

    @parametrize_tiny_tiles
    @pytest.mark.parametrize("is_frozen", [False, True])
    def test_one_value_for_each_sequence_across_chunks(self, tiles, is_frozen):
        hidden, weight, target = make_head_inputs((5, 14), 8, 20)
        options = {"temperature": make_temperatures(5, 1).bfloat16(), "softcap": 2.0, "objective": sum_log_probs}
        assert_accurate(linear_token_stats, hidden, weight.requires_grad_(not is_frozen), target, **options)

    @pytest.mark.parametrize("value", [0.0, -1.0, math.nan])
    def test_invalid_value_gives_nan_unless_its_token_is_ignored(self, value):
        hidden, weight, _ = make_head_inputs((3,))
        target, temperature = torch.tensor([1, IGNORE_INDEX, 2]), torch.tensor([1.0, value, value])
        log_prob = linear_token_stats(hidden, weight, target, temperature=temperature).log_prob
        assert log_prob.isnan().tolist() == [False, False, True]
        target[2] = IGNORE_INDEX
        assert_accurate(linear_token_stats, hidden, weight, target, temperature=temperature)


class TestSupport:
    def test_matches_closed_form(self):
        weight, target = torch.tensor([[1.0], [2.0], [3.0], [4.0]]).log(), torch.tensor([0, 3, IGNORE_INDEX])
        support_ids, score_ids = torch.tensor([[2, 2, -1], [-1, 3, -1], [0, 1, 2]]), torch.tensor([[2, 1, -1]] * 3)
        stats, scores = linear_token_stats(
            torch.ones(3, 1), weight, target, support_ids=support_ids, score_ids=score_ids
        )
        assert_close(stats.log_prob, [math.log(1 / 4), 0, 0])
        assert_close(stats.logsumexp, [math.log(10), math.log(10), 0])
        expected_scores = torch.tensor([[3 / 4, 2 / 4, 1], [3 / 4, 2 / 4, 1], [1, 1, 1]]).log()
        assert_close(scores, expected_scores)

    @parametrize_passes
    def test_accuracy_with_options_and_strided_ids(self, dtype, objective):
        inputs = make_head_inputs((3, 5), dtype=dtype)
        options = make_options(("linear_bias", "softcap", "shift"), CLASS_COUNT, inputs[2], dtype=dtype)
        options["support_ids"] = apply_layout(make_ids(inputs[2], 30).to(torch.int16), "transposed")
        options |= {"score_ids": make_ids(inputs[2], 3), "temperature": make_temperatures(3, 1)}
        assert_accurate(linear_token_stats, *inputs, objective=objective, **options)

    @given(st.sampled_from([(), (0,), (1,), (2, 3)]), st.integers(0, 9), st.integers(1, 12), st.integers(0, 2**16))
    def test_random_shapes(self, token_shape, id_count, class_count, seed):
        torch.manual_seed(seed)
        inputs = make_head_inputs(token_shape, 5, class_count)
        assert_accurate(linear_token_stats, *inputs, support_ids=make_ids(inputs[2], id_count, class_count))

    @parametrize_dtype
    def test_top_k_of_confident_tokens(self, dtype):
        hidden, weight, _ = make_head_inputs((9,), dtype=dtype, logit_std=8.0)
        support_ids = (hidden.double() @ weight.double().T).topk(5).indices
        options = {"support_ids": support_ids, "objective": sum_log_probs}
        assert_accurate(linear_token_stats, hidden, weight, support_ids[:, 0], **options)

    def test_support_of_only_the_target_gives_zero_log_prob_and_gradients(self):
        hidden, weight, target = make_head_inputs((9,))
        result = evaluate_loss(
            linear_token_stats, hidden, weight, target, support_ids=target[:, None], objective=sum_log_probs
        )
        assert not any(tensor.any() for tensor in (result.outputs[0], *result.gradients.values()))

    def test_masked_classes_in_the_support_have_no_effect(self):
        hidden, weight, _ = make_head_inputs((4,))
        bias = torch.zeros(CLASS_COUNT).index_fill(0, torch.tensor([5, 6]), -math.inf)
        support_ids = torch.tensor([[5, 6], [5, 7], [7, 8], [6, -1]])
        assert_accurate(linear_token_stats, hidden, weight, torch.arange(4), linear_bias=bias, support_ids=support_ids)

    def test_gradient_kernel_does_not_search_for_repeated_ids(self):
        """That search is a nested loop over the K ids."""
        with torch.device("cpu"):
            call = make_head_call(512, 256, 4096, loss=linear_token_stats, support_ids=make_indices(512, 2048))
            variants = [launch.variant for launch in list_launches(call, "sm_90")]
        (source,) = (each.source for each in variants if "score_entries" in each.source.name)
        assert source.constants[(source.fn.arg_names.index("has_distinct_ids"),)]


def test_compiled_matches_eager():
    def compute_stats(input, linear_weight, target, ids, temperature):
        options = {"support_ids": ids, "score_ids": ids[:, :2], "temperature": temperature, "shift": True}
        return linear_token_stats(input, linear_weight, target, **options)

    hidden, weight, target = make_head_inputs((5,))
    inputs = {"input": hidden, "linear_weight": weight, "target": target}
    inputs |= {"ids": make_ids(target, 6), "temperature": make_temperatures(5)}
    assert_agree(evaluate_loss(compile_fullgraph(compute_stats), **inputs), evaluate_loss(compute_stats, **inputs))


@parametrize_invalid_arguments(
    {
        "temperature: wrong shape": lambda: {"temperature": torch.ones(3)},
        "temperature: requires a gradient": lambda: {"temperature": make_leaf(torch.ones(37))},
        "support_ids: floating": lambda: {"support_ids": torch.zeros(37, 2)},
        "support_ids: no id dimension": lambda: {"support_ids": torch.zeros(37, dtype=torch.int64)},
    }
)
def test_error_names_invalid_argument(name, change):
    with raises_argument_error(name):
        linear_token_stats(*make_head_inputs(), **change())


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion ends the process")
def test_out_of_range_support_id_raises():
    with pytest.raises(IndexError, match="support_ids"):
        linear_token_stats(*make_head_inputs((3,)), support_ids=torch.full((3, 2), CLASS_COUNT))


class TestOnPolicyRatio:
    @staticmethod
    def assert_same_bits(hidden, weight, target, **options):
        with_gradients = linear_token_stats(hidden, weight, target, **options)
        with torch.no_grad():
            without_gradients = linear_token_stats(hidden, weight, target, **options)
        assert torch.equal(with_gradients.log_prob, without_gradients.log_prob)

    @parametrize_tiny_tiles
    @pytest.mark.parametrize("is_frozen", [False, True])
    def test_log_prob_has_the_same_bits_in_every_chunk(self, tiles, is_frozen):
        hidden, weight, target = make_head_inputs((70,), 8, 40, dtype=torch.bfloat16)
        self.assert_same_bits(hidden, weight.requires_grad_(not is_frozen), target, temperature=0.7)

    @parametrize_dtype
    @pytest.mark.parametrize("names", [(), ("linear_bias", "logit_scale"), ("softcap",)], ids=str)
    @pytest.mark.parametrize("shape", [((37,), 19, 300), make_gpu_param(((4096,), 512, 151_936))], ids=str)
    def test_log_prob_has_the_same_bits_with_options(self, shape, names, dtype):
        inputs = make_head_inputs(*shape, dtype=dtype)
        self.assert_same_bits(*inputs, **make_options(names, shape[2], inputs[2], dtype=dtype))

    def test_log_prob_has_the_same_bits_with_sampling_options(self):
        inputs = make_head_inputs()
        self.assert_same_bits(*inputs, temperature=make_temperatures(37), support_ids=make_ids(inputs[2], 9))

    @pytest.mark.parametrize(("target_bias", "other_bias"), [(-100, 0), (-1e4, 0), (-1e8, 0), (-500, -500), (0, 200)])
    def test_accuracy_without_gradients_where_the_target_logit_is_no_usable_shift(self, target_bias, other_bias):
        hidden, weight, _ = make_head_inputs((5,), class_count=300)
        bias = torch.full((300,), float(other_bias)).index_fill(0, torch.tensor([7]), target_bias)
        inputs = hidden.detach(), weight.detach(), torch.full((5,), 7)
        assert_accurate(linear_token_stats, *inputs, linear_bias=bias, allow_float32_error=True)
