"""`cross_entropy`: shapes, options, extreme values and invalid arguments."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import cross_entropy, reference
from tests.support.accuracy import assert_accurate, assert_all_zero, assert_close, assert_identical, evaluate_loss
from tests.support.cross_entropy import assert_non_target_accurate, parametrize_tiles_std_and_dtype
from tests.support.inputs import (
    FLOAT_DTYPES,
    IGNORE_INDEX,
    LAYOUT_STRATEGY,
    LAYOUTS,
    LOGIT_OPTIONS,
    apply_layout,
    make_gpu_param,
    make_invalid_logit_options,
    make_leaf,
    make_logits_and_target,
    make_options,
    make_probability_targets,
    make_subset_strategy,
    make_targets,
    mark_int64_offsets,
    parametrize_dtype,
    parametrize_invalid_arguments,
    parametrize_option_sets,
    parametrize_reduction,
    raises_argument_error,
)

parametrize_target_type = pytest.mark.parametrize("use_probabilities", [False, True], ids=["indices", "probabilities"])
assert_cross_entropy_accurate = functools.partial(assert_non_target_accurate, cross_entropy)


@parametrize_target_type
@pytest.mark.parametrize(
    ("shape", "reduction"),
    [((7,), "mean"), ((7,), "none"), ((5, 7), "sum"), ((3, 7, 5), "mean"), ((2, 7, 3, 2, 3), "none")],
    ids=str,
)
def test_matches_pytorch(shape, use_probabilities, reduction):
    logits, target = make_logits_and_target(*shape)
    target = make_probability_targets(logits) if use_probabilities else target
    options = {"label_smoothing": 0.1, "reduction": reduction}
    assert_accurate(cross_entropy, logits, target, torch.rand(7), reference_fn=F.cross_entropy, **options)


def test_unbatched_logits_accept_target_of_one_element():
    assert_accurate(cross_entropy, torch.randn(7), torch.tensor([2]), reference_fn=F.cross_entropy)


@parametrize_tiles_std_and_dtype
def test_accuracy_for_low_and_high_logit_variance(tiles, logit_std, dtype):
    assert_cross_entropy_accurate(*make_logits_and_target(5, 75, dtype=dtype, logit_std=logit_std))


GPU_SHAPES = [(100_003, 10), (1024, 32000), (515, 50257), (130, 262_144), (3, 1_000_003), (4, 21, 129, 257)]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 2), torch.float32),
        ((301, 10), torch.bfloat16),
        ((5, 1000), torch.float32),
        ((3, 2047), torch.bfloat16),
        ((3, 2048), torch.bfloat16),
        ((9, 2049), torch.float32),
        ((2, 50257), torch.float32),
        ((1, 200_003), torch.bfloat16),
        *(make_gpu_param(shape, dtype) for shape in GPU_SHAPES for dtype in (torch.float32, torch.bfloat16)),
    ],
    ids=str,
)
def test_accuracy_across_class_counts(shape, dtype):
    assert_cross_entropy_accurate(*make_logits_and_target(*shape, dtype=dtype))


@pytest.mark.parametrize("class_count", [75, 2051])
def test_target_in_peeled_edge_of_misaligned_row(class_count):
    logits, _ = make_logits_and_target(8, class_count, dtype=torch.bfloat16)
    assert_cross_entropy_accurate(logits, torch.tensor([0, 0, -1, 1, -2, 6, -7, -1]) % class_count)


@parametrize_option_sets(LOGIT_OPTIONS)
@parametrize_target_type
def test_option_combinations(names, use_probabilities):
    logits, target = make_logits_and_target(9, 75)
    options = make_options(names, 75, target)
    if use_probabilities:
        assert_accurate(cross_entropy, logits, make_probability_targets(logits), **options)
    else:
        assert_cross_entropy_accurate(logits, target, **options)


@pytest.mark.parametrize(
    ("tiles", "shape", "dtype", "reduction", "use_probabilities"),
    [
        ("default", (9, 75), torch.float16, "none", True),
        ("default", (2, 19, 3, 7), torch.float32, "mean", False),
        ("default", (3, 301), torch.bfloat16, "sum", True),
        ("h100", (9, 75), torch.float16, "none", False),
        ("h100", (2, 19, 3, 7), torch.float32, "mean", True),
        ("h100", (3, 301), torch.bfloat16, "sum", False),
        ("tiny", (5, 37), torch.float16, "none", True),  # peeled rows
        ("tiny", (2, 19, 2, 3), torch.bfloat16, "mean", True),  # rows are adjacent in memory
        ("tiny", (3, 203), torch.float32, "sum", True),  # rows are split among programs
        ("tiny", (3, 203), torch.float32, "mean", False),
    ],
    indirect=["tiles"],
    ids=str,
)
def test_all_options_enabled(tiles, shape, dtype, reduction, use_probabilities):
    logits, target = make_logits_and_target(*shape, dtype=dtype)
    options = make_options(LOGIT_OPTIONS, shape[1], target, reduction=reduction)
    target = make_probability_targets(logits) if use_probabilities else target
    assert_accurate(cross_entropy, logits, target, reduction=reduction, **options)


@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 1.0}, {"logit_scale": -0.5}, {"softcap": 0.5}, {"softcap": 1000.0}, {"softcap": 30}],
    ids=str,
)
def test_extreme_option_values(options):
    assert_cross_entropy_accurate(*make_logits_and_target(9, 75), **options)


@settings(max_examples=15)
@given(
    dtype=st.sampled_from(FLOAT_DTYPES),
    row_count=st.integers(3, 9),
    class_count=st.integers(5, 300) | st.integers(2040, 2060),
    extra_dims=st.lists(st.integers(1, 3), max_size=2),
    use_probabilities=st.booleans(),
    names=make_subset_strategy(LOGIT_OPTIONS),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    layout=st.tuples(LAYOUT_STRATEGY, LAYOUT_STRATEGY),
)
def test_random_shapes_strides_and_options(
    dtype, row_count, class_count, extra_dims, use_probabilities, names, reduction, layout
):
    torch.manual_seed(0)
    logits, target = make_logits_and_target(row_count, class_count, *extra_dims, dtype=dtype)
    options = make_options(names, class_count, target, reduction=reduction)
    tensors = map(apply_layout, (logits, make_probability_targets(logits) if use_probabilities else target), layout)
    assert_accurate(cross_entropy, *tensors, reduction=reduction, **options)


@pytest.mark.parametrize("shape", [(2, 5, 75), (2, 3, 2051), make_gpu_param((4, 128, 50257))], ids=str)
@pytest.mark.parametrize("is_shifted", [False, True], ids=["unshifted", "is_shifted"])
def test_transposed_sequence_logits(shape, is_shifted):
    logits, target = make_leaf(torch.randn(shape), torch.bfloat16), make_targets(shape[:2], shape[2])
    if is_shifted:
        logits, target = logits[:, :-1], target[:, 1:]
    assert_cross_entropy_accurate(logits.transpose(1, 2), target)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_segmentation_logits_with_uint8_target(tiles, memory_format):
    logits, target = make_logits_and_target(2, 21, 3, 3)
    target = target.where(target != IGNORE_INDEX, 255).to(torch.uint8)
    assert_cross_entropy_accurate(logits.contiguous(memory_format=memory_format), target, ignore_index=255)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_k_dimensional_logits_with_non_coalescible_strides(layout):
    logits, target = make_logits_and_target(2, 5, 3, 4, 3)
    assert_cross_entropy_accurate(apply_layout(logits, layout), apply_layout(target, layout), reduction="none")


def test_expanded_logits_and_target():
    assert_cross_entropy_accurate(make_leaf(torch.randn(1, 75)).expand(9, 75), torch.tensor([4]).expand(9))


def test_uint8_target_does_not_wrap_to_negative_ignore_index():
    target = torch.tensor([256 + IGNORE_INDEX, 3], dtype=torch.uint8)  # the first is IGNORE_INDEX modulo 256
    assert_cross_entropy_accurate(make_leaf(torch.randn(2, 200)), target)


@pytest.mark.parametrize("ignore_index", [0, 2, -1, 2**40])
def test_ignore_index_accepts_any_integer(ignore_index):
    target = torch.tensor([1, ignore_index, 3, 4, ignore_index])
    assert_cross_entropy_accurate(make_leaf(torch.randn(5, 7)), target, ignore_index=ignore_index)


def test_unnormalized_probabilities_of_another_dtype():
    logits, _ = make_logits_and_target(9, 75, dtype=torch.bfloat16)
    assert_accurate(cross_entropy, logits, make_leaf(torch.rand(9, 75)), torch.rand(75).bfloat16(), z_loss=0.01)


@parametrize_reduction
def test_all_targets_ignored_gives_zero(reduction):
    logits, target = make_logits_and_target(9, 75)
    assert_all_zero(evaluate_loss(cross_entropy, logits, target.fill_(IGNORE_INDEX), reduction=reduction))


def test_zero_total_class_weight_gives_zero_mean():
    weight = torch.tensor([0.0, 1.0, 1.0])
    assert_all_zero(evaluate_loss(cross_entropy, make_leaf(torch.randn(2, 3)), torch.tensor([0, 0]), weight))


@pytest.mark.parametrize("fill_value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("names", [(), LOGIT_OPTIONS], ids=["default options", "all options"])
def test_non_finite_logits_in_ignored_row_have_no_effect(fill_value, names):
    logits, target = make_logits_and_target(9, 75)
    options = make_options(names, 75, target)
    corrupted_logits = make_leaf(logits.where((target != IGNORE_INDEX)[:, None], fill_value))
    result = evaluate_loss(cross_entropy, corrupted_logits, target, **options)
    assert_identical(result, evaluate_loss(cross_entropy, logits, target, **options))
    assert not result.gradients["input"][target == IGNORE_INDEX].any()


@pytest.mark.parametrize("column", [0, 40, 74], ids=["first", "target", "last"])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_nan_logit_propagates_only_to_its_row(column, softcap):
    logits = torch.randn(3, 75)
    logits[1, column] = math.nan
    losses = cross_entropy(logits, torch.tensor([40, 40, 40]), reduction="none", softcap=softcap)
    assert losses.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("make_normalizer", [int, float, torch.tensor], ids=["int", "float", "tensor"])
def test_micro_batch_losses_with_normalizer_sum_to_full_batch_loss(make_normalizer):
    def accumulate_micro_batches(input, target):
        micro_batches = zip(input.split([1, 7]), target.split([1, 7]), strict=True)
        return sum(cross_entropy(*batch, normalizer=make_normalizer(8)) for batch in micro_batches)

    assert_accurate(
        accumulate_micro_batches, make_leaf(torch.randn(8, 75)), torch.randint(75, (8,)), reference_fn=F.cross_entropy
    )


@pytest.mark.parametrize("make_normalizer", [int, torch.tensor], ids=["number", "tensor"])
def test_zero_normalizer_gives_zero(make_normalizer):
    assert_all_zero(evaluate_loss(cross_entropy, *make_logits_and_target(9, 75), normalizer=make_normalizer(0)))


@parametrize_dtype
def test_leading_negative_infinity_logits(dtype):
    logits = torch.randn(2, 40_000)
    logits[:, :32_768] = -math.inf
    assert_cross_entropy_accurate(make_leaf(logits, dtype), torch.tensor([32_768, 39_999]), grad_output=1024.0)


@pytest.mark.parametrize(
    ("tiles", "options"),
    [
        ("tiny", {}),
        ("tiny", {"softcap": 30.0}),
        ("default", {"softcap": 30.0}),
        ("h100", {"logit_scale": 0.5, "z_loss": 0.01}),
    ],
    indirect=["tiles"],
    ids=str,
)
def test_negative_infinity_logits_with_options(tiles, options):
    logits = torch.randn(3, 75)
    logits[:, :48] = -math.inf
    assert_cross_entropy_accurate(make_leaf(logits), torch.tensor([48, 60, 74]), **options)


@pytest.mark.parametrize("class_count", [3, 40_000])
def test_loss_is_zero_if_only_target_logit_is_finite(class_count):
    target = torch.tensor([0, class_count - 1])
    logits = torch.full((2, class_count), -math.inf).scatter(1, target[:, None], 1.5)
    assert_all_zero(evaluate_loss(cross_entropy, make_leaf(logits), target))


def test_loss_is_infinite_if_target_logit_is_negative_infinity():
    assert cross_entropy(torch.tensor([[-math.inf, 0.0, 1.0]]), torch.tensor([0])) == math.inf


@pytest.mark.parametrize(("class_count", "softcap"), [(1, None), (3, 30.0), (50257, 30.0), (129_920, None)])
def test_zero_logits_give_log_class_count(class_count, softcap):
    result = assert_cross_entropy_accurate(
        make_leaf(torch.zeros(2, class_count)), torch.tensor([0, class_count - 1]), softcap=softcap
    )
    assert_close(result.loss, math.log(class_count))


def test_confident_token_has_accurate_loss_and_gradient():
    result = evaluate_loss(cross_entropy, make_leaf([[20.0, 0.0]]), torch.tensor([0]))
    assert_close(result.loss, math.exp(-20))
    assert_close(result.gradients["input"], [[-math.exp(-20), math.exp(-20)]])


@pytest.mark.parametrize("offset", [-100.0, 10_000.0])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_accuracy_with_constant_logit_offset(offset, label_smoothing):
    logits, target = make_logits_and_target(9, 75)
    assert_cross_entropy_accurate(
        make_leaf(logits + offset), target, label_smoothing=label_smoothing, allow_float32_error=True
    )


@parametrize_dtype
def test_accuracy_when_target_probability_underflows(dtype):
    logits = torch.randn(3, 75)
    logits[1, 40] = -500
    assert_cross_entropy_accurate(make_leaf(logits, dtype), torch.tensor([0, 40, 74]))


def test_logits_masked_with_float32_min():
    logits = torch.randn(3, 75)
    logits[:, :48] = torch.finfo(torch.float32).min
    assert_cross_entropy_accurate(make_leaf(logits), torch.tensor([48, 60, 74]))


@mark_int64_offsets
@pytest.mark.parametrize("classes_innermost", [True, False])
def test_logits_with_int64_offsets(classes_innermost):
    row_count, class_count = 16_400, 131_075
    storage = torch.randn(row_count * class_count, dtype=torch.bfloat16)
    logits = make_leaf(
        storage.view(row_count, class_count) if classes_innermost else storage.view(class_count, row_count).T,
        torch.bfloat16,
    )
    target, valid_rows = torch.full((row_count,), IGNORE_INDEX), [0, row_count - 2, row_count - 1]
    target[valid_rows] = torch.tensor([class_count - 1, 0, class_count - 1])

    result = evaluate_loss(cross_entropy, logits, target)
    expected = evaluate_loss(reference.cross_entropy, make_leaf(logits[valid_rows], torch.float64), target[valid_rows])
    assert_close(result.loss, expected.loss)
    assert_close(result.gradients["input"][valid_rows], expected.gradients["input"])
    assert not result.gradients["input"][1:-2].any()


@parametrize_invalid_arguments(
    make_invalid_logit_options(class_count=7)
    | {
        "input: a scalar": lambda: {"input": torch.tensor(1.0), "target": torch.tensor(0)},
        "target: too short": lambda: {"target": torch.tensor([0, 1, 2])},
        "target: extra dimension": lambda: {"target": torch.zeros(5, 1, dtype=torch.int64)},
        "target: one-hot integers": lambda: {"target": torch.zeros(5, 7, dtype=torch.int64)},
        "target: probabilities of too few classes": lambda: {"target": torch.rand(5, 6)},
        "target: transposed shape": lambda: {"input": torch.randn(5, 7, 2, 3), "target": make_targets((5, 3, 2), 7)},
        "ignore_index: non-negative, with probabilities": lambda: {"target": torch.rand(5, 7), "ignore_index": 0},
    }
)
def test_invalid_argument_error_names_parameter(name, change):
    logits, target = make_logits_and_target(5, 7)
    with raises_argument_error(name):
        cross_entropy(**{"input": logits, "target": target} | change())


def test_invalid_reduction_error_lists_value_and_choices():
    with pytest.raises(ValueError, match=r"(?=.*average)(?=.*mean)(?=.*sum)(?=.*none)"):
        cross_entropy(*make_logits_and_target(5, 7), reduction="average")
