"""The inputs that every public function accepts or rejects, and the results that it guarantees for them."""

import inspect
import math

import pytest
import torch

from fusedloss import binary_cross_entropy_with_logits, cross_entropy, focal_loss, linear_cross_entropy, mse_loss, nn
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    assert_identical,
    cast_arguments,
    evaluate_in_float64,
    evaluate_loss,
    get_first_output,
    use_deterministic_algorithms,
)
from tests.support.cases import (
    CLASS_COUNT,
    get_differentiable_names,
    get_first_name,
    has_any_argument,
    has_class_targets,
    parametrize_all_functions,
    parametrize_all_losses,
    parametrize_cases,
)
from tests.support.inputs import (
    apply_layout,
    make_head_inputs,
    make_leaf,
    make_logits_and_target,
    make_probability_targets,
    make_weights,
    parametrize_loss,
    raises_argument_error,
)

CONSTANT_NAMES = ("weight", "pos_weight", "token_weight", "normalizer")
LABEL_NAMES = ("labels", "ref_labels", "similar")


def cast_indices(tensors, dtype):
    """Cast the integer targets and labels to `dtype`. For an unsigned dtype, `ignore_index` wraps to a class."""
    return tensors | {
        name: (tensor if dtype.is_signed else tensor % CLASS_COUNT).to(dtype)
        for name, tensor in tensors.items()
        if name in ("target", *LABEL_NAMES) and not tensor.is_floating_point()
    }


@parametrize_all_functions
@pytest.mark.parametrize(
    ("layout", "dtype", "index_dtype", "autocast"),
    [
        pytest.param("sliced", torch.float32, torch.int64, None, id="sliced, float32, int64"),
        pytest.param("transposed", torch.bfloat16, torch.int32, None, id="transposed, bfloat16, int32"),
        pytest.param("cropped", torch.float16, torch.int16, None, id="cropped, float16, int16"),
        pytest.param("odd offset", torch.float32, torch.uint8, torch.bfloat16, id="odd offset, autocast, uint8"),
    ],
)
def test_layouts_and_dtypes_are_accepted_and_inputs_are_unmodified(case, tensors, layout, dtype, index_dtype, autocast):
    tensors |= cast_arguments({name: tensors[name] for name in get_differentiable_names(tensors)}, dtype)
    tensors = {name: apply_layout(tensor, layout) for name, tensor in cast_indices(tensors, index_dtype).items()}
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    result = assert_accurate(case.loss_fn, reference_fn=case.reference_fn, autocast=autocast, **tensors)
    assert all(torch.equal(tensors[name], copies[name]) for name in tensors)
    if autocast is None:  # the loss of 16-bit inputs has float32 accuracy
        assert_close(result.loss, evaluate_in_float64(case.reference_fn, tensors).loss)


@parametrize_all_functions
def test_module_call_with_uint64_indices_is_bitwise_equal_to_function_call(case, tensors):
    """Two separate runs are compared, so this also tests that results are reproducible."""
    loss_fn = case.loss_fn
    if case.module_name:
        module = getattr(nn, case.module_name)(**case.make_constructor_kwargs(), **case.options)
        assert set(module.state_dict()) == set(case.state_keys)

        def loss_fn(**arguments):
            state = {key: arguments.pop(key.replace(".", "_")) for key in case.state_keys}
            return torch.func.functional_call(module, state, kwargs=arguments)

    unsigned = cast_indices(tensors, torch.uint64)
    with use_deterministic_algorithms(case.uses_atomics):
        expected = evaluate_loss(case.loss_fn, **cast_indices(unsigned, torch.int64))
        assert_identical(evaluate_loss(loss_fn, **unsigned), expected)


def has_arbitrary_labels(case):
    """The margin softmax's labels are class indices instead."""
    return has_any_argument(case, "labels") and not has_any_argument(case, "centers")


def convert_labels(tensors, convert):
    return tensors | {name: convert(tensors[name]) for name in LABEL_NAMES if name in tensors}


@parametrize_cases(has_arbitrary_labels)
def test_labels_may_be_boolean(case, tensors):
    result = assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **convert_labels(tensors, torch.Tensor.bool))
    assert_agree(result, evaluate_in_float64(case.reference_fn, tensors))


@parametrize_cases(has_arbitrary_labels)
def test_labels_may_be_a_floating_column_and_nan_equals_no_label(case):
    tensors = case.make_tensors(7)
    fractional, integer = {}, {}
    for name, unique_labels in [("labels", [100, 101]), ("ref_labels", [102, 103])]:
        if name in tensors:
            fractional[name], integer[name] = (0.25 + tensors[name][:, None] / 2).bfloat16(), tensors[name].clone()
            fractional[name][:2], integer[name][:2] = math.nan, torch.tensor(unique_labels)
    result = assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **tensors | fractional)
    assert_agree(result, evaluate_in_float64(case.reference_fn, tensors | integer))


@parametrize_loss(cross_entropy, focal_loss)
def test_float64_and_integer_class_weights_are_cast(loss):
    for weight in (make_weights(9).double(), torch.arange(1, 10)):
        assert_accurate(loss, *make_logits_and_target(5, 9), weight)


def test_float64_targets_and_weights_are_cast():
    logits, _ = make_logits_and_target(5, 9)
    target, weight = make_leaf(make_probability_targets(logits), torch.float64), make_weights(9).double()
    for loss, weights in [
        (cross_entropy, {"weight": weight}),
        (binary_cross_entropy_with_logits, {"weight": weight, "pos_weight": weight}),
        (mse_loss, {"weight": weight}),
    ]:
        assert_accurate(loss, logits, target, **weights)


def test_ignore_index_none_equals_the_default():
    inputs = make_head_inputs((5,))
    assert linear_cross_entropy(*inputs, ignore_index=None) == linear_cross_entropy(*inputs)


@parametrize_all_losses
def test_empty_batch_gives_zero(case):
    assert_all_zero(assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **case.make_tensors(0)))


@parametrize_all_losses
def test_nan_in_a_non_ignored_row_gives_a_nan_loss(case):
    tensors = case.make_tensors(3)
    tensors[get_first_name(tensors)].detach().view(-1)[0] = math.nan
    assert evaluate_loss(case.loss_fn, **tensors).loss.isnan().any()


@parametrize_cases(lambda case: case.module_name and has_any_argument(case, "labels", "similar", "anchor", "queries"))
@pytest.mark.parametrize("scale", [1e-25, 1e25], ids=["underflow", "overflow"])
def test_normalizing_a_row_whose_squared_norm_is_outside_float32_gives_nan(case, scale):
    tensors = case.make_tensors(3)
    matrix_names = [name for name in get_differentiable_names(tensors) if tensors[name].dim() == 2]
    tensors[matrix_names[-1] if "labels" in tensors else get_first_name(tensors)].detach()[1] *= scale
    options = {"distance": "cosine"} if "distance" in inspect.signature(case.loss_fn).parameters else {}
    assert get_first_output(case.loss_fn(**tensors, **options)).isnan().any()


@parametrize_all_functions
def test_integer_input_or_floating_class_target_raises(case, tensors):
    name = get_first_name(tensors)
    with raises_argument_error(name):
        case.loss_fn(**tensors | {name: tensors[name].long()})
    if has_class_targets(case):
        with raises_argument_error("target"):
            case.loss_fn(**tensors | {"target": tensors["target"].float()})


@parametrize_cases(lambda case: has_any_argument(case, *CONSTANT_NAMES))
def test_constant_that_requires_a_gradient_raises(case, tensors):
    for name in tensors.keys() & CONSTANT_NAMES:
        with raises_argument_error(name):
            case.loss_fn(**tensors | {name: tensors[name].float().clone().requires_grad_()})


@parametrize_all_functions
def test_tensor_on_another_device_raises(case, tensors):
    for name in tensors.keys() - {get_first_name(tensors), "normalizer"}:  # `normalizer` is moved to the device
        with raises_argument_error(name):
            case.loss_fn(**tensors | {name: tensors[name].to("meta")})


def test_zero_tensor_without_storage_raises():
    with raises_argument_error("input"):
        mse_loss(torch._efficientzerotensor(3), torch.ones(3))


def test_view_with_the_negative_bit_raises():
    with raises_argument_error("input"):
        cross_entropy(torch.randn(2, 8, dtype=torch.cfloat).conj().imag, torch.arange(2))
