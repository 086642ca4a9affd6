"""Tests of `triplet_margin_loss` and `contrastive_loss`."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import contrastive_loss, reference, triplet_margin_loss
from tests.support.accuracy import (
    assert_accurate,
    assert_all_zero,
    assert_close,
    assert_identical,
    evaluate_loss,
    run_backward,
)
from tests.support.inputs import (
    BADLY_SCALED_INPUTS,
    DISTANCES,
    LAYOUT_STRATEGY,
    apply_layout,
    get_typical_distance,
    make_gpu_param,
    make_leaf,
    make_normal_leaves,
    mark_int64_offsets,
    parametrize_distance,
    parametrize_dtype,
    parametrize_invalid_arguments,
    parametrize_loss,
    parametrize_reduction,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_peak_bytes, measure_scratch_bytes
from tests.support.paths import shrink_tiles

INPUT_NAMES = {triplet_margin_loss: ("anchor", "positive", "negative"), contrastive_loss: ("x1", "x2")}
SHAPE = (21, 19)

parametrize_both_losses = parametrize_loss(*INPUT_NAMES)


def make_inputs(loss, shape=SHAPE, dtype=torch.float32):
    """Return the tensor arguments of `loss`, by name. Every second pair is similar."""
    rows = make_normal_leaves(INPUT_NAMES[loss], *shape, dtype=dtype)
    is_similar = torch.arange(math.prod(shape[:-1])).view(shape[:-1]) % 2 == 0
    return rows | ({"similar": is_similar} if loss is contrastive_loss else {})


def choose_test_margin(loss, distance="euclidean", dim=SHAPE[1]):
    """Return a margin at which some terms are active and some are 0."""
    typical_distance = get_typical_distance(distance, dim)
    return typical_distance if loss is contrastive_loss else typical_distance / 16


@parametrize_reduction
@pytest.mark.parametrize("swap", [False, True], ids=["no swap", "swap"])
def test_triplet_margin_loss_matches_pytorch(swap, reduction):
    reference_fn = functools.partial(F.triplet_margin_loss, eps=0)
    assert_accurate(
        triplet_margin_loss,
        **make_inputs(triplet_margin_loss),
        swap=swap,
        reduction=reduction,
        reference_fn=reference_fn,
    )


@pytest.mark.parametrize(("squared", "expected"), [(True, [25.0, 4.0, 0.0]), (False, [5.0, 2.0, 0.0])])
def test_contrastive_worked_example(squared, expected):
    x1, x2 = make_leaf([[3.0, 4.0], [3.0, 4.0], [6.0, 8.0]]), make_leaf(torch.zeros(3, 2))
    options = {"margin": 7.0, "squared": squared, "reduction": "none"}
    assert_close(assert_accurate(contrastive_loss, x1, x2, torch.tensor([1, 0, 0]), **options).loss, expected)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((21, 19), torch.float64), ((3, 1, 7), torch.int64), ((19,), torch.bfloat16)], ids=str
)
def test_similar_may_be_floating_or_a_column(shape, dtype):
    tensors, options = make_inputs(contrastive_loss, shape), {"margin": 7.0, "reduction": "none"}
    expected = evaluate_loss(contrastive_loss, **tensors, **options)
    tensors["similar"] = tensors["similar"][..., None].to(dtype)
    assert_identical(assert_accurate(contrastive_loss, **tensors, **options), expected)


@pytest.mark.parametrize("invalid_value", [0.5, -1.0, 1 - 1e-12, math.nan])
def test_floating_similar_other_than_0_or_1_raises_on_cpu(invalid_value):
    with torch.device("cpu"), pytest.raises(RuntimeError, match=r"similar .* only 0 and 1"):
        contrastive_loss(torch.randn(3, 4), torch.randn(3, 4), torch.tensor([0, 1, invalid_value], dtype=torch.float64))


@parametrize_both_losses
@parametrize_distance
@parametrize_dtype
def test_matches_reference_for_each_distance_and_dtype(loss, distance, dtype):
    options = {"distance": distance, "margin": choose_test_margin(loss, distance), "reduction": "none"}
    terms = assert_accurate(loss, **make_inputs(loss, dtype=dtype), **options).loss
    assert terms.any()


@pytest.mark.parametrize(
    ("tiles", "distance"), [("default", "squared"), ("tiny", "euclidean"), ("h100", "cosine")], indirect=["tiles"]
)
@pytest.mark.parametrize(
    ("loss", "options"),
    [(triplet_margin_loss, {"swap": True}), (contrastive_loss, {"squared": False})],
    ids=["swap", "not squared"],
)
def test_non_default_variant_matches_reference(tiles, loss, options, distance):
    assert_accurate(loss, **make_inputs(loss), distance=distance, margin=choose_test_margin(loss, distance), **options)


@parametrize_both_losses
@pytest.mark.parametrize("shape", [(19,), (9, 1), (2, 3, 4, 7), (3, 9001), make_gpu_param((20_001, 512))], ids=str)
def test_matches_reference_at_each_shape(loss, shape):
    assert_accurate(loss, **make_inputs(loss, shape), margin=200.0, reduction="none")


@parametrize_both_losses
@settings(max_examples=5)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(3, 40)),
    input_layouts=st.tuples(LAYOUT_STRATEGY, LAYOUT_STRATEGY, LAYOUT_STRATEGY),
    distance=st.sampled_from(DISTANCES),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_random_shapes_strides_and_options_match_reference(loss, shape, input_layouts, distance, reduction):
    torch.manual_seed(0)
    tensors = make_inputs(loss, shape)
    tensors = dict(zip(tensors, map(apply_layout, tensors.values(), input_layouts), strict=True))
    margin = choose_test_margin(loss, distance, shape[-1])
    assert_accurate(loss, **tensors, margin=margin, distance=distance, reduction=reduction, grad_output=3.0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
class TestBroadcasting:
    def test_each_anchor_broadcasts_against_all_negatives(self, reduction):
        rows = (make_leaf(torch.randn(shape)) for shape in [(4, 1, 7), (4, 1, 7), (1, 5, 7)])
        reference_fn = functools.partial(F.triplet_margin_loss, eps=0)
        assert_accurate(triplet_margin_loss, *rows, swap=True, reduction=reduction, reference_fn=reference_fn)

    def test_all_pairs_of_two_sets(self, reduction):
        x1, x2, similar = make_leaf(torch.randn(4, 1, 7)), make_leaf(torch.randn(5, 7)), torch.rand(4, 5) < 0.5
        assert_accurate(contrastive_loss, x1, x2, similar, margin=4.0, reduction=reduction)


@parametrize_tiny_tiles
class TestSpeculativeGradients:
    """If the inputs are large relative to the tiles, forward writes their gradients for a predicted `grad_output`."""

    @pytest.mark.parametrize(
        ("loss", "options"),
        [(triplet_margin_loss, {"swap": True, "distance": "cosine"}), (contrastive_loss, {"reduction": "sum"})],
    )
    def test_result_is_bitwise_independent_of_earlier_grad_outputs(self, tiles, loss, options):
        arguments = (
            make_inputs(loss) | options | {"margin": choose_test_margin(loss, options.get("distance", "euclidean"))}
        )
        first_results = {}
        for grad_output in [5.0, 0.3, 0.3, 0.3, 5.0, 0.3]:
            evaluate = evaluate_loss if grad_output in first_results else assert_accurate
            result = evaluate(loss, **arguments, grad_output=grad_output)
            assert_identical(result, first_results.setdefault(grad_output, result))

    def test_misprediction_with_more_blocks_than_programs(self, tiles):
        with shrink_tiles(16, num_sms=1):  # 34 blocks of rows, for 32 programs
            evaluate_loss(contrastive_loss, **make_inputs(contrastive_loss), grad_output=2.0)
            assert_accurate(contrastive_loss, **make_inputs(contrastive_loss, (529, 3)), grad_output=3.0)

    def test_only_needed_gradients_are_allocated_and_backward_passes_do_not_alias(self, tiles):
        tensors = make_inputs(triplet_margin_loss, (16, 64))
        tensors["anchor"].requires_grad_(False)
        expected = [assert_accurate(triplet_margin_loss, **tensors) for _ in range(2)][-1]
        peak_bytes, loss = measure_peak_bytes(lambda: triplet_margin_loss(**tensors))
        assert peak_bytes // tensors["anchor"].nbytes == 2
        first, second = (run_backward(loss, tensors, retain_graph=True) for _ in range(2))
        assert_identical(first, expected)
        first.gradients["positive"].zero_()
        assert_identical(second, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_transposed_rows_with_square_tiles(reduction):
    tensors = {
        name: apply_layout(rows, "transposed") for name, rows in make_inputs(triplet_margin_loss, (37, 36)).items()
    }
    with shrink_tiles(16, num_sms=1):  # `choose_streaming_tile` requires 32 rows for each SM
        assert_accurate(triplet_margin_loss, **tensors, distance="cosine", reduction=reduction)


@parametrize_both_losses
def test_unreduced_loss_accepts_grad_output_with_stride_0(loss):
    assert_accurate(loss, **make_inputs(loss), reduction="none", objective=torch.sum)


@parametrize_both_losses
@pytest.mark.parametrize(("dtype", "transform", "scale"), BADLY_SCALED_INPUTS)
def test_badly_scaled_rows_match_reference(loss, dtype, transform, scale):
    tensors = make_inputs(loss)
    transformed = transform(torch.cat([tensors[name] for name in INPUT_NAMES[loss]])).split(SHAPE[0])
    tensors |= {name: make_leaf(rows, dtype) for name, rows in zip(INPUT_NAMES[loss], transformed, strict=True)}
    assert_accurate(loss, **tensors, margin=10 * scale)


@pytest.mark.parametrize("scale", [1e-21, 1e-30])
def test_rows_whose_squared_distances_underflow(scale):
    rows = (make_leaf(scale * torch.randn(SHAPE)) for _ in range(3))
    assert_accurate(triplet_margin_loss, *rows, margin=scale, swap=True)


@parametrize_both_losses
@parametrize_distance
def test_nearly_equal_rows_match_reference(loss, distance):
    tensors, (first, second, *_) = make_inputs(loss), INPUT_NAMES[loss]
    tensors[second] = make_leaf(tensors[first] + 1e-4 * tensors[second])
    # Normalizing in float32 rounds each element by an amount that is not negligible relative to 1e-4.
    assert_accurate(loss, **tensors, margin=100.0, distance=distance, allow_float32_error=distance == "cosine")


@parametrize_both_losses
@parametrize_distance
def test_identical_rows_have_zero_gradients(loss, distance):
    tensors = make_inputs(loss, (2, 19))
    tensors |= {name: make_leaf(tensors[INPUT_NAMES[loss][0]]) for name in INPUT_NAMES[loss]}
    result = evaluate_loss(loss, **tensors, margin=0.5, distance=distance, reduction="none")
    assert_close(result.loss, [0.5, 0.5] if loss is triplet_margin_loss else [0.0, 0.25])
    for gradient in result.gradients.values():
        assert_close(gradient, torch.zeros(2, 19))


def test_one_tensor_may_be_both_anchor_and_positive():
    def bind_anchor_as_positive(loss):
        return lambda rows, negative: loss(rows, rows, negative, 10.0, swap=True)

    tensors = make_normal_leaves(["rows", "negative"], *SHAPE)
    assert_accurate(
        bind_anchor_as_positive(triplet_margin_loss),
        **tensors,
        reference_fn=bind_anchor_as_positive(reference.triplet_margin_loss),
    )


def test_gradient_is_zero_exactly_on_the_hinge():
    origin, near, far = make_leaf([[0.0, 0.0]]), make_leaf([[0.0, 4.0]]), make_leaf([[3.0, 4.0]])
    assert_all_zero(assert_accurate(triplet_margin_loss, origin, near, far))
    assert_all_zero(assert_accurate(contrastive_loss, origin, far, torch.tensor([False]), margin=5.0, squared=False))


@parametrize_both_losses
def test_zero_row_has_cosine_distance_1_and_zero_gradient(loss):
    tensors = make_inputs(loss)
    for index, name in enumerate(INPUT_NAMES[loss]):
        tensors[name].detach()[index] = 0
    result = assert_accurate(loss, **tensors, distance="cosine", margin=2.0)
    assert not any(result.gradients[name][index].any() for index, name in enumerate(INPUT_NAMES[loss]))


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize(("loss", "options"), [(triplet_margin_loss, {"swap": True}), (contrastive_loss, {})])
def test_nan_in_any_input_affects_only_its_term(loss, options, distance):
    tensors = make_inputs(loss)
    for index, name in enumerate(INPUT_NAMES[loss]):
        tensors[name].detach()[index, 18] = math.nan
    terms = loss(**tensors, distance=distance, reduction="none", **options)
    assert torch.equal(terms.isnan(), torch.arange(SHAPE[0]) < len(INPUT_NAMES[loss]))


@parametrize_both_losses
@pytest.mark.parametrize("shape", [(16, 512), make_gpu_param((32_768, 512))], ids=str)
def test_row_differences_are_not_materialized(loss, shape):
    assert measure_scratch_bytes(loss, **make_inputs(loss, shape)) <= min(4 * MIB, math.prod(shape))


@mark_int64_offsets
def test_offsets_beyond_int32():
    x1 = torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16)
    x1[-1, -1] = 3
    x2, similar = x1.new_zeros(1024), x1.new_ones(len(x1), dtype=torch.bool)
    result = evaluate_loss(contrastive_loss, x1.requires_grad_(), x2, similar, reduction="sum")
    assert_close(result.loss, 9.0)
    assert_close(result.gradients["x1"][-1, -2:], [0.0, 6.0])


@parametrize_both_losses
@parametrize_invalid_arguments(
    {
        "distance: unknown": lambda: {"distance": "manhattan"},
        "reduction: only valid for a labeled batch": lambda: {"reduction": "balanced"},
        "margin: NaN": lambda: {"margin": math.nan},
    }
)
def test_error_names_invalid_option(loss, name, change):
    with raises_argument_error(name):
        loss(**make_inputs(loss) | change())


@parametrize_both_losses
def test_error_names_input_that_does_not_broadcast(loss):
    tensors = make_inputs(loss)
    for name in list(tensors)[1:]:
        for invalid_tensor in (tensors[name][1:], tensors[name][..., 1:]):
            with raises_argument_error(name):
                loss(**tensors | {name: invalid_tensor})
