"""`linear_cross_entropy(tail="8bit")`. It approximates, so `assert_within_tolerance` sets separate tolerances."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedloss
from fusedloss import linear_cross_entropy, reference
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.thresholds import Thresholds, override_thresholds
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from fusedloss.reference import relative_error
from tests.support.accuracy import (
    assert_all_zero,
    assert_identical,
    cast_arguments,
    compile_fullgraph,
    evaluate_loss,
    run_backward,
)
from tests.support.inputs import (
    HEAD_OPTIONS,
    IGNORE_INDEX,
    LAYOUT_STRATEGY,
    apply_layout,
    make_head_inputs,
    make_leaf,
    make_options,
    make_subset_strategy,
    raises_argument_error,
)
from tests.support.interpreter_stub import skip_interpreted_kernels
from tests.support.memory import MIB, AllocationCounter, measure_scratch_bytes
from tests.support.paths import force_quantized_path, shrink_tiles
from tests.support.workspace import get_min_workspace_mib

SUPPORTED_OPTIONS = tuple(name for name in HEAD_OPTIONS if name != "label_smoothing")
QUANTIZED_KERNEL = "linear_cross_entropy_quantized_exponentials_kernel"
MAX_TARGET = 99  # tests that modify a quantized class clamp the targets to this, since every target is an exact class


@pytest.fixture(autouse=True)
def _quantized_path():
    with force_quantized_path():
        yield


def use_smallest_tiles():
    """Use the smallest tiles that 8-bit tensor cores support: 32 x 32, in chunks of 64 tokens."""
    return shrink_tiles(32)


def make_inputs(token_shape=(37,), hidden_size=40, class_count=700, dtype=torch.bfloat16, spread=1.5):
    """Return inputs with such flat logits that the quantized classes have most of the probability, unlike real text."""
    return make_head_inputs(token_shape, hidden_size, class_count, dtype=dtype, logit_std=spread)


def make_small_inputs():
    """Return inputs with one tile of quantized classes, for tests that do not measure the quantization error."""
    return make_inputs((9,), 16, 300)


def evaluate_quantized(*args, **kwargs):
    return evaluate_loss(linear_cross_entropy, *args, tail="8bit", **kwargs)


def evaluate_reference(input, linear_weight, target, grad_output=1.0, **options):
    """Evaluate the reference implementation in float64, on matmul operands that are rounded to bfloat16."""
    operands = cast_arguments({"input": input, "linear_weight": linear_weight}, torch.bfloat16)
    arguments = cast_arguments(operands | options, torch.float64)
    return evaluate_loss(reference.linear_cross_entropy, target=target, grad_output=grad_output, **arguments)


def assert_within_tolerance(input, linear_weight, target, *, max_median_row_error=0.06, autocast=None, **options):
    """Check the quantized loss and gradients against the reference implementation, and return them.

    One quantized probability has an error of 6% on average and 20% at most, but the errors of many classes cancel.
    """
    result = evaluate_quantized(input, linear_weight, target, autocast=autocast, **options)
    expected = evaluate_reference(input, linear_weight, target, **options)
    arguments = {"input": input, "linear_weight": linear_weight} | options

    assert relative_error(result.loss, expected.loss) <= 0.002
    assert result.gradients.keys() == expected.gradients.keys()
    for name, gradient in result.gradients.items():
        expected_gradient = expected.gradients[name]
        assert gradient.dtype == arguments[name].dtype
        assert relative_error(gradient, expected_gradient) <= 0.02, name
        if name != "input":  # check each class, since the targets' rows dominate the norm
            rows, expected_rows = (x.double().reshape(len(x), -1) for x in (gradient, expected_gradient))
            is_nonzero = expected_rows.any(1)
            assert not rows[~is_nonzero].any(), name
            errors = ((rows - expected_rows).norm(dim=1) / expected_rows.norm(dim=1))[is_nonzero]
            assert not len(errors) or (errors.median() <= max_median_row_error and errors.max() <= 0.5), name
    return result


@pytest.mark.fast
def test_result_is_within_tolerance_and_differs_from_exact():
    """The other tests would pass trivially if the call were exact, or if the quantized classes were negligible."""
    inputs = make_inputs()
    quantized = assert_within_tolerance(*inputs, reduction="sum")
    exact = evaluate_loss(linear_cross_entropy, *inputs, reduction="sum")
    assert (quantized.gradients["linear_weight"] != exact.gradients["linear_weight"]).float().mean() > 0.5


@pytest.mark.parametrize("tiles", ["h100"], indirect=True)
def test_h100_tiles(tiles):
    assert_within_tolerance(*make_inputs((130,), 40, 520), reduction="sum")


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (("weight", "logit_scale", "normalizer", "linear_bias"), "transposed"),
        (("softcap", "z_loss", "token_weight", "shift"), "odd offset"),
        (SUPPORTED_OPTIONS, "sliced"),
    ],
    ids=["logit_scale and bias", "softcap and token options", "all"],
)
def test_options_and_layouts(names, layout):
    hidden, weight, target = (apply_layout(tensor, layout) for tensor in make_inputs((2, 19)))
    options = make_options(names, len(weight), target, dtype=torch.bfloat16)
    assert_within_tolerance(hidden, weight, target, **{name: apply_layout(options[name], layout) for name in names})


@settings(max_examples=3)
@given(
    st.integers(1, 70),
    st.integers(24, 40),
    st.integers(33, 130),
    LAYOUT_STRATEGY,
    make_subset_strategy(SUPPORTED_OPTIONS),
)
def test_random_shapes_layouts_and_options(token_count, hidden_size, class_count, layout, names):
    torch.manual_seed(token_count)
    inputs = [apply_layout(x, layout) for x in make_inputs((token_count,), hidden_size, class_count, spread=1.0)]
    options = make_options(names, class_count, inputs[2], dtype=torch.bfloat16)
    options = {name: apply_layout(value, layout) for name, value in options.items()}
    with use_smallest_tiles():
        assert_within_tolerance(*inputs, **options, max_median_row_error=0.08)


@pytest.mark.parametrize("leaf_name", ["input", "linear_weight", "linear_bias"])
def test_only_one_input_requires_a_gradient(leaf_name):
    hidden, weight, target = make_inputs()
    bias = make_leaf(torch.randn(len(weight)), torch.bfloat16)
    for name, tensor in {"input": hidden, "linear_weight": weight, "linear_bias": bias}.items():
        tensor.requires_grad_(name == leaf_name)
    result = assert_within_tolerance(hidden, weight, target, linear_bias=bias, softcap=8.0)
    assert result.gradients.keys() == {leaf_name}


def test_float32_inputs_under_autocast_with_grad_output():
    inputs = make_inputs((70,), 33, 150, torch.float32)
    with use_smallest_tiles():
        assert_within_tolerance(*inputs, autocast=torch.bfloat16, grad_output=-3.0)


def test_weight_gradient_of_13_chunks_is_accumulated_in_float32():
    hidden, weight, target = make_inputs((13 * 32,), 24, 64)
    with use_smallest_tiles(), override_thresholds(linear_max_chunk_size=32):
        assert_within_tolerance(hidden, weight, target.clamp(max=9))


@pytest.mark.parametrize(
    ("distinct_count", "class_count"), [(1, 100), (33, 100), (33, 33)], ids=["one", "two tiles", "all classes"]
)
def test_distinct_target_count(distinct_count, class_count):
    hidden, weight, _ = make_inputs((64,), 24, class_count)
    with use_smallest_tiles():
        assert_within_tolerance(hidden, weight, torch.arange(64) % distinct_count)


@pytest.mark.parametrize(
    ("softcap", "excess_by_token"),
    [(None, {5: 500, 257: 30, 258: 4}), (1e4, {5: 12, 6: 4, 258: 500})],
    ids=["no softcap", "softcap"],
)
def test_quantized_class_with_a_large_logit(softcap, excess_by_token):
    """Three tokens have a logit of `6 + excess` for a quantized class.

    Its boosted exponential overflows float8, so two non-adjacent row blocks are retried. An excess of 500 also causes a
    retry of the exact classes.
    """
    hidden, weight, target = make_inputs((260,), 40, 520)
    target = target.clamp(0, MAX_TARGET)  # no token is ignored, so the overflows are in blocks 0 and 2 of 128 rows
    hidden.data[:, 0], weight.data[:, 0], weight.data[-1] = 0, 0, 0
    weight.data[-1, 0] = 1
    for token, excess in excess_by_token.items():
        hidden.data[token, 0] = excess + 30
    options = {"linear_bias": torch.zeros(520).index_fill(0, torch.tensor([519]), -24), "softcap": softcap}
    actual = assert_within_tolerance(hidden, weight, target, **options).gradients["input"]
    expected = evaluate_reference(hidden, weight, target, **options).gradients["input"]
    # One class has nearly all of such a token's probability, so no other rounding errors cancel that class's.
    for token in excess_by_token:
        assert relative_error(actual[token], expected[token]) < 0.15, token


@pytest.mark.parametrize("target_logit", [16, 26])
def test_small_gradients_of_a_confident_batch_are_not_flushed(target_logit):
    _, weight, target = make_inputs(hidden_size=256, class_count=512)
    weight = torch.nn.functional.normalize(weight.detach().float())
    hidden = target_logit * weight[target.clamp(min=0)]
    assert_within_tolerance(make_leaf(hidden, torch.bfloat16), make_leaf(weight, torch.bfloat16), target)


def test_gradients_of_rare_classes_are_not_flushed():
    hidden, weight, target = make_inputs()
    bias = make_leaf(torch.linspace(0, -19, 700), torch.bfloat16)
    assert_within_tolerance(hidden, weight, target.clamp(max=MAX_TARGET), linear_bias=bias)


@pytest.mark.parametrize(
    ("classes", "mask_value"), [([650], -1e7), (list(range(100, 700, 2)), -1e9)], ids=["one outlier", "many masked"]
)
def test_large_weight_rows_of_masked_classes_get_zero_gradient_and_add_no_error(classes, mask_value):
    hidden, weight, target = make_inputs()
    infinite_classes = [101, 651]
    weight.data[classes + infinite_classes] *= 1e5
    bias = torch.zeros(700)
    bias[classes], bias[infinite_classes] = mask_value, -math.inf
    assert_within_tolerance(hidden, weight, target.clamp(max=MAX_TARGET), linear_bias=make_leaf(bias, torch.bfloat16))


@pytest.mark.parametrize("outlier", ["token", "class"])
def test_unmasked_outlier_row_adds_no_error_to_other_tokens(outlier):
    hidden, weight, target = make_inputs()
    target = target.clamp(max=MAX_TARGET)
    hidden.data[:, 0], weight.data[:, 0] = 1, 0.1
    if outlier == "token":
        hidden.data[0, 0] = 1e5  # adds the same offset to all of its logits
    else:
        weight.data[650, 0] = -1e5
    actual = evaluate_quantized(hidden, weight.detach(), target).gradients["input"]
    expected = evaluate_reference(hidden, weight, target).gradients["input"]
    assert relative_error(actual[1:], expected[1:]) <= 0.02


def test_outlier_row_gives_nan_if_targets_fill_the_exact_classes():
    hidden, weight, _ = make_inputs((32,), 24, 100)
    weight.data[99] *= 1e5
    with use_smallest_tiles():
        assert linear_cross_entropy(hidden, weight, torch.arange(32), tail="8bit").isnan()


@pytest.mark.parametrize(("logit_offset", "softcap"), [(-100, None), (10_000, None), (0, 2.0)])
def test_common_component_of_weight_rows_adds_no_error(logit_offset, softcap):
    hidden, weight, target = make_inputs(class_count=512)
    hidden.data[:, 0], weight.data[:, 0] = logit_offset / 100, 100
    assert_within_tolerance(hidden, weight, target, softcap=softcap)


def test_dither_decorrelates_rounding_for_zero_weight_and_identical_tokens():
    hidden, weight, _ = make_inputs((128,))
    hidden, weight = make_leaf(hidden[:1].expand(128, -1), torch.bfloat16), make_leaf(0 * weight, torch.bfloat16)
    assert_within_tolerance(hidden, weight, torch.arange(128), max_median_row_error=0.02)


@pytest.mark.parametrize("token_count", [0, 9])
def test_batch_without_valid_tokens_gives_zeros(token_count):
    hidden, weight, target = make_inputs((token_count,), 16, 300)
    assert_all_zero(evaluate_quantized(hidden, weight, torch.full_like(target, IGNORE_INDEX)))


@pytest.mark.parametrize(("operand_index", "row"), [(0, 0), (1, 1025)], ids=["token", "class outside the sample"])
def test_nan_propagates_to_the_loss(operand_index, row):
    inputs = make_inputs((9,), 16, max(300, row + 1))
    inputs[operand_index].data[row, 3] = math.nan
    inputs[1].requires_grad_(False)
    assert linear_cross_entropy(*inputs, tail="8bit").isnan()


def test_replay_and_torch_compile_are_bitwise_identical_and_ignored_tokens_are_not_read():
    def compute_loss(input, linear_weight, target):
        return linear_cross_entropy(input, linear_weight, target, tail="8bit")

    for _ in range(2):  # the second call is recorded
        evaluate_loss(compute_loss, *make_small_inputs())
    hidden, weight, target = make_small_inputs()
    replayed = assert_within_tolerance(hidden, weight, target)
    hidden.data[target == IGNORE_INDEX] = math.nan
    assert_identical(evaluate_loss(compile_fullgraph(compute_loss), hidden, weight, target), replayed)


def test_second_backward_agrees_with_the_first():
    hidden, weight, target = make_inputs(class_count=512)
    loss, leaves = linear_cross_entropy(hidden, weight, target, tail="8bit"), {"hidden": hidden, "weight": weight}
    first, second = (run_backward(loss, leaves, grad_output=3.0, retain_graph=True) for _ in range(2))
    for name, gradient in first.gradients.items():
        assert relative_error(second.gradients[name], gradient.double()) < 0.02


@torch.no_grad()
def test_call_without_gradients_is_exact_and_accepts_any_options():
    inputs, options = make_inputs((9,), 16, 300, torch.float32), {"reduction": "none", "label_smoothing": 0.1}
    assert torch.equal(*(linear_cross_entropy(*inputs, tail=tail, **options) for tail in ("exact", "8bit")))


def test_module_forwards_the_tail_option():
    hidden, _, target = make_small_inputs()
    module = fusedloss.nn.LinearCrossEntropyLoss(16, 300, dtype=torch.bfloat16, tail="8bit").requires_grad_(False)
    losses = {tail: linear_cross_entropy(hidden, module.linear.weight, target, tail=tail) for tail in ("exact", "8bit")}
    assert losses["8bit"] == module(hidden, target) != losses["exact"]
    assert module.state_dict().keys() == {"linear.weight"}


@pytest.mark.parametrize(
    ("name", "value"), [("tail", "4bit"), ("reduction", "none"), ("label_smoothing", 0.1), ("group", "any")]
)
def test_unsupported_option_raises(name, value):
    with pytest.raises(ValueError, match=rf"tail is .*{'8bit' if name == 'tail' else name}"):
        linear_cross_entropy(*make_inputs(), **{"tail": "8bit", name: value})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_unsupported_dtype_raises(dtype):
    with pytest.raises(TypeError, match=r"tail .* bfloat16"):
        linear_cross_entropy(*make_inputs(dtype=dtype), tail="8bit")


@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_gpu_without_float8_raises(gpu):
    with override_hardware(TARGETS[gpu]), raises_argument_error("tail") as error:
        linear_cross_entropy(*make_inputs(), tail="8bit")
    assert gpu in str(error.value)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["bfloat16", "autocast"])
def test_error_reports_minimum_workspace_mib_and_peak_memory_is_within_limit(autocast):
    inputs = make_inputs((600,), 64, 1100, torch.float32 if autocast else torch.bfloat16)
    options = {"tail": "8bit", "autocast": autocast}
    min_mib = get_min_workspace_mib(linear_cross_entropy, *inputs, **options)
    with raises_argument_error("workspace_mib"):
        evaluate_loss(linear_cross_entropy, *inputs, workspace_mib=min_mib - 1, **options)
    with skip_interpreted_kernels():
        for _ in range(2):  # the second call is recorded, so it retains every buffer until it returns
            scratch_bytes = measure_scratch_bytes(linear_cross_entropy, *inputs, workspace_mib=min_mib, **options)
            assert scratch_bytes <= min_mib * MIB


def trace_h100_call(token_count, hidden_size, class_count):
    """Return the names of the kernels that a call launches on an H100, and the bytes allocated beyond the gradients."""
    kernel_names = set()
    with (
        torch.device("cpu"),
        ShapeOnlyMode(),
        override_hardware(TARGETS["sm_90"]),
        override_thresholds(**Thresholds()._asdict()),
        intercept_launches(lambda kernel, *_: kernel_names.add(kernel.__name__)),
    ):
        leaves = [make_leaf(torch.empty(size, hidden_size), torch.bfloat16) for size in (token_count, class_count)]
        target = torch.zeros(token_count, dtype=torch.int64)
        with AllocationCounter() as allocations:
            torch.autograd.grad(linear_cross_entropy(*leaves, target, tail="8bit"), leaves)
    return kernel_names, allocations.total - sum(leaf.nbytes for leaf in leaves)


UNPROFITABLE_SHAPES = {
    "few tokens": (512, 4096, 128_256),
    "small hidden size": (65_536, 256, 50_000),
    "few classes": (16_384, 4096, 8192),
    "many tokens per class": (65_536, 1024, 32_000),
    "few products": (2048, 512, 32_000),
}


@pytest.mark.parametrize("shape", UNPROFITABLE_SHAPES.values(), ids=UNPROFITABLE_SHAPES)
def test_shape_outside_the_thresholds_is_not_quantized(shape):
    kernel_names, _ = trace_h100_call(*shape)
    assert kernel_names and QUANTIZED_KERNEL not in kernel_names


def test_llama_3_shape_is_quantized_in_less_memory_than_its_logits():
    kernel_names, allocated_bytes = trace_h100_call(8192, 4096, 128_256)
    assert QUANTIZED_KERNEL in kernel_names
    assert allocated_bytes < 8192 * 128_256 * 2


@pytest.mark.gpu
def test_captured_graph_replays_on_new_data():
    inputs, new_inputs = make_inputs(), make_inputs()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            evaluate_quantized(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = evaluate_quantized(*inputs)
    for tensor, new_tensor in zip(inputs, new_inputs, strict=True):
        tensor.data.copy_(new_tensor)
    graph.replay()
    assert_identical(captured, assert_within_tolerance(*new_inputs))
