"""`cross_entropy`: `grad_output`, speculative gradients, `inplace_backward` and memory use."""

import math

import pytest
import torch

from fusedloss import cross_entropy, reference
from fusedloss.kernels.runtime.thresholds import Thresholds, override_thresholds
from tests.support.accuracy import (
    assert_accurate,
    assert_close,
    assert_identical,
    compile_fullgraph,
    evaluate_loss,
    run_backward,
)
from tests.support.inputs import (
    LAYOUTS,
    LOGIT_OPTIONS,
    apply_layout,
    make_gpu_param,
    make_leaf,
    make_logits_and_target,
    make_options,
    make_probability_targets,
    make_targets,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.memory import measure_peak_bytes, measure_scratch_bytes
from tests.support.paths import shrink_tiles

SHAPE = (7, 37)

# Tiny tiles also enable speculative gradients. This marker does so with one tile for `SHAPE`, which is faster.
with_speculation = pytest.mark.usefixtures("speculation")


@pytest.fixture
def speculation():
    with shrink_tiles(64):
        yield


def repeat_grad_output(grad_output, logits, target):
    """Run forward and backward with `grad_output` until it is predicted; return the last result."""
    return [evaluate_loss(cross_entropy, logits, target, grad_output=grad_output) for _ in range(3)][-1]


def assert_independent_of_history(grad_outputs, shape, dtype, reduction, names):
    """Assert that each of `grad_outputs` gives an accurate result, which is bitwise identical whenever it recurs."""
    logits, target = make_logits_and_target(*shape, dtype=dtype)
    options = make_options(names, shape[1], target)
    first_results = {}
    for grad_output in grad_outputs:
        evaluate = evaluate_loss if grad_output in first_results else assert_accurate
        result = evaluate(cross_entropy, logits, target, reduction=reduction, grad_output=grad_output, **options)
        assert_identical(result, first_results.setdefault(grad_output, result))


@pytest.mark.parametrize(("row_count", "names"), [(9, ()), (7, LOGIT_OPTIONS)], ids=["default options", "all options"])
# The interpreter never polls, so there every `max_poll_count` is equivalent to 0.
@pytest.mark.parametrize("max_poll_count", [0, make_gpu_param(Thresholds().cross_entropy_max_poll_count)])
def test_speculative_gradient_of_split_rows_equals_recomputed_gradient(row_count, names, max_poll_count):
    grad_output = row_count + max_poll_count  # differs between cases, so that the first call is never predicted
    with shrink_tiles(32), override_thresholds(cross_entropy_max_poll_count=max_poll_count):
        assert_independent_of_history([grad_output] * 3, (row_count, 203), torch.float32, "mean", names)


@pytest.mark.parametrize(
    "objective",
    [torch.sum, lambda losses: (losses * torch.arange(4)).sum(), lambda losses: losses[1]],
    ids=["stride 0", "distinct values", "one row"],
)
def test_unreduced_loss_accepts_any_grad_output(objective):
    logits, target = make_leaf(torch.randn(4, 75)), torch.randint(75, (4,))
    assert_accurate(cross_entropy, logits, target, reduction="none", objective=objective)


def test_unreduced_loss_accepts_transposed_grad_output():
    logits, target = make_logits_and_target(3, 7, 5)
    loss_weights = torch.randn(5, 3)
    assert_accurate(
        cross_entropy, logits, target, reduction="none", objective=lambda loss: (loss.T * loss_weights).sum()
    )


def test_logits_saved_by_another_op_are_not_modified(tiles):
    def prepend_tanh(loss):
        return lambda input, target: loss(input.tanh(), target)

    for _ in range(3):
        assert_accurate(
            prepend_tanh(cross_entropy),
            *make_logits_and_target(*SHAPE),
            reference_fn=prepend_tanh(reference.cross_entropy),
        )


@pytest.mark.parametrize(
    ("tiles", "row_count", "class_count", "normalizer"),
    [("tiny", 7, 19, 2**20), make_gpu_param("default", 1024, 65_536, None)],
    indirect=["tiles"],
)
def test_loss_scaled_float16_gradient_does_not_underflow(tiles, row_count, class_count, normalizer):
    logits, target = (
        make_leaf(0.1 * torch.randn(row_count, class_count), torch.float16),
        torch.randint(class_count, (row_count,)),
    )
    gradient_subsets = {"input": torch.arange(class_count) != target[:, None]}
    repeat_grad_output(1.0, logits, target)
    for _ in range(3):
        assert_accurate(
            cross_entropy,
            logits,
            target,
            normalizer=normalizer,
            grad_output=65_536.0,
            gradient_subsets=gradient_subsets,
        )


@with_speculation
def test_forward_allocates_gradient_when_grad_output_is_predicted():
    logits, target = make_logits_and_target(*SHAPE)
    repeat_grad_output(3.0, logits, target)
    assert measure_peak_bytes(lambda: cross_entropy(logits, target))[0] >= logits.nbytes


# Both sequences include correct, wrong and absent predictions.
SHORT_HISTORY = [5.0, 0.3, 0.3, 0.3, 5.0]
LONG_HISTORY = [5.0, 0.3, 0.3, 0.3, 0.3, 1.0, 1.0, 1.0, 5.0, 0.0, 0.0, 0.0, 0.3, 1.0]
HISTORY_CASES = [
    pytest.param(torch.bfloat16, "mean", LOGIT_OPTIONS, id="bfloat16 with all options"),
    pytest.param(torch.float16, "sum", (), id="float16 sum"),
]


@parametrize_tiny_tiles
def test_result_is_bitwise_independent_of_grad_output_history(tiles):
    assert_independent_of_history(LONG_HISTORY, (7, 19), torch.float32, "mean", ())


@with_speculation
@pytest.mark.parametrize(("dtype", "reduction", "names"), HISTORY_CASES)
def test_16_bit_result_is_bitwise_independent_of_grad_output_history(dtype, reduction, names):
    assert_independent_of_history(SHORT_HISTORY, SHAPE, dtype, reduction, names)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "reduction", "names"), [(torch.float32, "mean", ()), *HISTORY_CASES], ids=str)
def test_large_result_is_bitwise_independent_of_grad_output_history(dtype, reduction, names):
    assert_independent_of_history(LONG_HISTORY, (1400, 50257), dtype, reduction, names)


@with_speculation
def test_constant_grad_output_with_changing_data_and_shapes():
    for shape in [SHAPE, SHAPE, SHAPE, (9, 37), (6, 48), (2, 37), SHAPE]:
        assert_accurate(cross_entropy, *make_logits_and_target(*shape), grad_output=0.25)


@pytest.mark.parametrize("pending_grad_output", [2.0, 5.0], ids=["predicted", "mispredicted"])
@with_speculation
def test_other_calls_between_forward_and_backward(pending_grad_output):
    (logits, target), other_batch = make_logits_and_target(*SHAPE), make_logits_and_target(*SHAPE)
    expected = assert_accurate(cross_entropy, logits, target, grad_output=pending_grad_output)
    repeat_grad_output(2.0, *other_batch)
    pending_loss = cross_entropy(logits, target)
    repeat_grad_output(5.0, *other_batch)
    assert_identical(run_backward(pending_loss, {"input": logits}, grad_output=pending_grad_output), expected)


@with_speculation
def test_two_losses_in_one_graph_with_different_grad_outputs():
    def make_two_head_loss(loss):
        return lambda first, second, target: loss(first, target) + 0.3 * loss(second, target)

    (first, target), (second, _) = make_logits_and_target(*SHAPE), make_logits_and_target(*SHAPE)
    repeat_grad_output(1.0, first, target)
    for _ in range(3):
        assert_accurate(
            make_two_head_loss(cross_entropy),
            first,
            second,
            target,
            reference_fn=make_two_head_loss(reference.cross_entropy),
        )


@pytest.mark.parametrize("tiles", ["default", "tiny"], indirect=True)
def test_normalizer_modified_after_forward_has_no_effect(tiles):
    (logits, target), normalizer = make_logits_and_target(*SHAPE), torch.tensor(11.0)
    expected = assert_accurate(cross_entropy, logits, target, normalizer=11.0)
    loss = cross_entropy(logits, target, normalizer=normalizer)
    normalizer.zero_()
    assert_identical(run_backward(loss, {"input": logits}), expected)


@with_speculation
def test_repeated_backward_returns_unaliased_gradients():
    logits, target = make_logits_and_target(*SHAPE)
    expected = repeat_grad_output(3.0, logits, target)
    loss = cross_entropy(logits, target)
    first, second, third = (
        run_backward(loss, {"input": logits}, grad_output=grad_output, retain_graph=True) for grad_output in (3, 7, 3)
    )
    assert_close(second.gradients["input"], expected.gradients["input"] * 7 / 3)
    assert_identical(first, expected)
    first.gradients["input"].zero_()
    assert_identical(third, expected)


@pytest.mark.parametrize("non_finite_value", [math.inf, math.nan])
@with_speculation
def test_non_finite_grad_output_propagates_and_does_not_affect_next_call(non_finite_value):
    logits, target = make_logits_and_target(*SHAPE)
    expected = repeat_grad_output(1.0, logits, target)
    assert not repeat_grad_output(non_finite_value, logits, target).gradients["input"][0].isfinite().any()
    assert_identical(evaluate_loss(cross_entropy, logits, target), expected)


@with_speculation
def test_logits_modified_before_backward_raise_error():
    source, target = make_logits_and_target(*SHAPE)
    logits = source.clone()
    loss = cross_entropy(logits, target)
    logits.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float32, "none"), (torch.bfloat16, "mean"), (torch.float16, "sum")], ids=str
)
def test_inplace_backward_overwrites_logits_with_gradient(dtype, reduction):
    source, target = make_logits_and_target(*SHAPE, dtype=dtype)
    expected = assert_accurate(cross_entropy, source, target, reduction=reduction, grad_output=3.0)
    logits = source.clone()
    loss = cross_entropy(logits, target, reduction=reduction, inplace_backward=True)
    assert torch.equal(logits, source)
    assert_identical(run_backward(loss, {"input": source}, grad_output=3.0), expected)
    assert torch.equal(logits, expected.gradients["input"])


@pytest.mark.parametrize("use_probabilities", [False, True], ids=["indices", "probabilities"])
def test_inplace_backward_with_all_options(tiles, use_probabilities):
    logits, target = make_logits_and_target(5, 37)
    options = make_options(LOGIT_OPTIONS, 37, target)
    target = make_probability_targets(logits) if use_probabilities else target
    assert_accurate(cross_entropy, logits, target, inplace_backward=True, **options)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_inplace_backward_does_not_write_to_storage_gaps(layout):
    source, target = make_logits_and_target(3, 19, 4, 5)
    logits = apply_layout(source, layout)
    storage = torch.zeros(0).set_(logits.untyped_storage())
    is_gap = storage.isnan()
    assert_accurate(cross_entropy, logits, target, inplace_backward=True)
    assert torch.equal(storage.isnan(), is_gap)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "crop", [lambda x: x[:, :, :37], lambda x: x[:, :-1]], ids=["vocabulary padding", "last position"]
)
@with_speculation
def test_gradient_of_cropped_logits_has_same_strides(crop, reduction):
    logits = crop(torch.randn(2, 10, 39)).transpose(1, 2).detach().requires_grad_()
    for _ in range(3):  # launched directly, then recorded, then replayed
        result = assert_accurate(cross_entropy, logits, make_targets(logits[:, 0].shape, 37), reduction=reduction)
        assert result.gradients["input"].stride() == logits.stride()


def test_cropped_logits_under_torch_compile():
    def prepend_crop(loss):
        return lambda input, target: loss(input[:, :37], target)

    logits, target = make_leaf(torch.randn(7, 39)), make_targets((7,), 37)
    reference_fn = prepend_crop(reference.cross_entropy)
    assert_accurate(
        compile_fullgraph(prepend_crop(cross_entropy)), input=logits, target=target, reference_fn=reference_fn
    )


def test_inplace_backward_rejects_overlapping_logits():
    with raises_argument_error("inplace_backward"):
        cross_entropy(make_leaf(torch.randn(1, 75)).expand(9, 75), make_targets((9,), 75), inplace_backward=True)


def test_inplace_backward_with_changing_normalizer_under_torch_compile():
    def make_step(loss, **options):
        return lambda input, target, normalizer: loss(2 * input, target, normalizer=normalizer, **options)

    compiled, reference_fn = (
        compile_fullgraph(make_step(cross_entropy, inplace_backward=True)),
        make_step(reference.cross_entropy),
    )
    for normalizer in (3, 5, 8):
        logits, target = make_logits_and_target(*SHAPE)
        assert_accurate(compiled, reference_fn=reference_fn, input=logits, target=target, normalizer=normalizer)


def test_second_inplace_backward_raises_error():
    source, target = make_logits_and_target(4, 75)
    loss = cross_entropy(source.clone(), target, inplace_backward=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_inplace_backward_raises_error_if_another_op_saved_logits():
    source, target = make_logits_and_target(4, 75)
    loss = cross_entropy(source.tanh(), target, inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("shape", [(2, 3, 16_001), make_gpu_param((4, 1024, 32_000))], ids=str)
class TestMemory:
    """Sequence logits that are transposed to PyTorch's (N, C, T) layout are never copied."""

    @pytest.fixture
    def batch(self, shape):
        logits, target = (
            make_leaf(torch.randn(shape), torch.bfloat16).transpose(1, 2),
            make_targets(shape[:2], shape[2]),
        )
        repeat_grad_output(1.0, logits, target)
        return logits, target

    @pytest.mark.parametrize("grad_output", [1.0, 3.0], ids=["predicted", "mispredicted"])
    def test_only_gradient_has_size_of_logits(self, batch, grad_output):
        assert measure_scratch_bytes(cross_entropy, *batch, grad_output=grad_output) < batch[0].nbytes / 10

    def test_no_gradient_is_allocated_under_no_grad(self, batch):
        with torch.no_grad():
            assert measure_scratch_bytes(cross_entropy, *batch) < batch[0].nbytes / 10

    def test_inplace_backward_allocates_no_gradient(self, batch):
        peak_bytes = measure_scratch_bytes(cross_entropy, *batch, inplace_backward=True) + batch[0].nbytes
        assert peak_bytes < batch[0].nbytes / 10
