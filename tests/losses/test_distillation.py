"""`distillation_loss` and `linear_distillation_loss` against their float64 reference implementations."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from fusedloss import LinearHead, distillation_loss, linear_distillation_loss
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    assert_identical,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.distillation import (
    assert_accurate_linear_distillation,
    compute_fused_loss,
    compute_reference_loss,
    make_distillation_inputs,
    make_distillation_targets,
)
from tests.support.inputs import FLOAT_DTYPES, IGNORE_INDEX

ARGUMENT_NAMES = ("input", "head", "teacher_input", "teacher_head", "target")

parametrize_divergence = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0], ids=["forward KL", "mixture", "reverse KL"])


def assert_accurate_distillation(logits, *args, **options):
    return assert_accurate(distillation_loss, logits.requires_grad_(), *args, **options)


@pytest.mark.parametrize(("beta", "tiles"), [(0, "tiny"), (0.3, "tiny"), (1, "h100")], indirect=["tiles"])
def test_logits_that_span_several_tiles(beta, tiles):
    logits, teacher_logits = 3 * torch.randn(2, 2, 2, 43 if tiles == "tiny" else 4099)
    target = make_distillation_targets((2, 2), 43)
    options = {"beta": beta, "temperature": 2.0, "hard_weight": 0.5, "reduction": "none"}
    assert_accurate_distillation(logits, teacher_logits, target, **options)


def test_loss_matches_closed_form():
    s, t, m = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1]), torch.tensor([0.6, 0.4])

    def kl(p, q):
        return (p * (p / q).log()).sum().item()

    for beta, expected in {0: kl(t, s), 1: kl(s, t), 0.25: 0.25 * kl(t, m) + 0.75 * kl(s, m)}.items():
        loss = distillation_loss(3 * s.log(), 3 * t.log(), torch.tensor(1), beta=beta, temperature=3, hard_weight=2)
        assert_close(loss, expected + 2 * math.log(2))


@pytest.mark.parametrize(
    ("distance", "offset", "beta"),
    [
        # The distance selects the form of each divergence. The offset affects only the logits' difference.
        (1e-3, 100, 0.0),
        (1e-3, 0, 1e-4),
        (1e-3, 100, 0.5),
        (1e-3, 0, 0.9999),
        (1e-3, 0, 1.0),
        (0.3, 1e4, 0.0),
        (0.3, 1e4, 0.5),
        (0.3, 1e4, 1.0),
        *((30, 0, beta) for beta in (0.0, 1e-4, 0.5, 0.9999, 1.0)),
    ],
)
def test_float32_is_accurate_at_any_distance_from_the_teacher(distance, offset, beta):
    logits = 3 * torch.randn(4, 1000)
    assert_accurate_distillation(logits, logits + distance * torch.randn(4, 1000) + offset, beta=beta, temperature=0.7)


@parametrize_divergence
@pytest.mark.parametrize("teacher_logit", [21, 1], ids=["teacher agrees", "teacher disagrees"])
def test_student_with_a_dominant_class(beta, teacher_logit):
    logits, teacher_logits = torch.randn(2, 3, 50)
    logits[:, 7], teacher_logits[:, 7] = 20, teacher_logit
    assert_accurate_distillation(logits, teacher_logits, torch.full((3,), 7), beta=beta, hard_weight=1.0)


@parametrize_divergence
def test_classes_masked_in_both_models_get_zero_gradient(beta):
    both_logits = torch.randn(2, 3, 60)
    both_logits[..., 20:40], both_logits[..., 40:] = -math.inf, torch.finfo(torch.float32).min
    target = make_distillation_targets((3,), 20)
    result = assert_accurate_distillation(*both_logits, target, beta=beta, hard_weight=0.1, temperature=2.0)
    assert not result.gradients["logits"][:, 20:].any()


def test_classes_masked_in_one_model():
    unmasked, masked = torch.randn(2, 3, 60)
    masked[:, 5:] = -math.inf
    for beta in (0.0, 0.5):
        assert_accurate_distillation(unmasked.clone(), masked, beta=beta)
    for beta in (0.5, 1.0):
        assert_accurate_distillation(masked.clone(), unmasked, beta=beta)
    assert distillation_loss(masked, unmasked) == distillation_loss(unmasked, masked, beta=1) == math.inf


@parametrize_divergence
def test_nan_propagates_only_from_non_ignored_tokens(beta):
    logits, teacher_logits = torch.randn(2, 4, 9)
    logits[:2, 3], teacher_logits[2, 4] = math.nan, math.nan
    target = torch.tensor([IGNORE_INDEX, 0, 0, 0])
    logits.requires_grad_()
    result = evaluate_loss(distillation_loss, logits, teacher_logits, target, beta=beta, reduction="none")
    assert result.loss.isnan().tolist() == [False, True, True, False]
    assert not result.gradients["logits"][0].any()


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.data())
def test_random_shapes_layouts_and_options(data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    shape, class_count = draw_choice((), (1,), (5,), (2, 3)), draw_choice(2, 33, 130, 600)
    logits = torch.randn(class_count, *shape).to(draw_choice(*FLOAT_DTYPES)).movedim(0, -1)
    teacher_logits = torch.randn(*shape, class_count + 3).to(draw_choice(*FLOAT_DTYPES))[..., 3:]
    options = {
        "beta": draw_choice(0, 0.5, 1),
        "temperature": draw_choice(1, 0.5),
        "reduction": draw_choice("mean", "sum", "none"),
    }
    logits = draw_choice(logits, logits.contiguous())
    target = draw_choice(None, make_distillation_targets(shape, class_count))
    assert_accurate_distillation(logits, teacher_logits, target, **options)


@pytest.mark.parametrize(
    ("beta", "dtype", "tiles"),
    [(0.0, torch.bfloat16, "tiny"), (0.3, torch.float32, "default"), (1.0, torch.float16, "h100")],
    indirect=["tiles"],
    ids=str,
)
def test_linear_loss_with_all_options(beta, dtype, tiles):
    class_count = 21 if tiles == "tiny" else 260
    options = {
        "linear_bias": torch.randn(class_count).to(dtype).requires_grad_(),
        "teacher_bias": torch.randn(class_count),
        "scale_and_cap": (0.7, 4.0),
        "teacher_scale_and_cap": (1.3, 6.0),
        "normalizer": torch.tensor(11),
    }
    inputs = make_distillation_inputs((2, 17), class_count, dtype, (9, 16))
    assert_accurate_linear_distillation(
        *inputs, beta=beta, temperature=1.5, hard_weight=0.4, shift=True, return_stats=True, grad_output=3.0, **options
    )


@pytest.mark.parametrize(("reduction", "frozen_index"), [("none", 0), ("sum", 1)], ids=["hidden states", "weight"])
def test_linear_loss_without_target_and_with_a_frozen_input(reduction, frozen_index):
    inputs = make_distillation_inputs(dtype=torch.bfloat16)[:4]
    inputs[frozen_index].requires_grad_(False)
    assert_accurate_linear_distillation(*inputs, reduction=reduction, ignore_index=0)


@pytest.mark.parametrize(("beta", "dtype"), list(zip([0.3, 1.0, 0.0], FLOAT_DTYPES, strict=True)), ids=str)
def test_linear_loss_is_accurate_for_a_student_near_its_teacher(beta, dtype):
    hidden, weight, _, _, target = make_distillation_inputs(dtype=dtype)
    teacher_bias = 1e-3 * torch.randn(len(weight))
    if dtype == torch.float32:  # round the inputs, so that the logits are exact in float32
        hidden, weight = ((8 * x.detach()).round().div(8).requires_grad_() for x in (hidden, weight))
        teacher_bias = (2**16 * teacher_bias).round() / 2**16
    options = {"teacher_bias": teacher_bias, "beta": beta, "grad_output": 2.0**14, "return_stats": True}
    assert_accurate_linear_distillation(hidden, weight, hidden.detach(), weight.detach(), target, **options)


def test_linear_loss_with_padding_classes_masked_by_the_bias():
    bias = torch.zeros(75).index_fill(0, torch.arange(60, 75), -math.inf)
    options = {"linear_bias": bias.clone().requires_grad_(), "teacher_bias": bias}
    assert_accurate_linear_distillation(*make_distillation_inputs()[:4], beta=0.5, return_stats=True, **options)


def test_common_offset_of_weight_rows_adds_no_gradient_error():
    hidden, weight, *other_inputs = make_distillation_inputs(dtype=torch.bfloat16)
    assert_accurate_linear_distillation(hidden, (weight.detach() + 16).requires_grad_(), *other_inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_identical_models_ignored_batch_and_empty_batch_give_zeros(dtype):
    hidden, weight, *teacher, target = make_distillation_inputs(dtype=dtype)
    assert_all_zero(evaluate_loss(compute_fused_loss, hidden, weight, hidden.detach(), weight.detach(), beta=0.5))
    assert_all_zero(evaluate_loss(compute_fused_loss, hidden, weight, *teacher, torch.full_like(target, IGNORE_INDEX)))
    assert_all_zero(evaluate_loss(compute_fused_loss, *make_distillation_inputs((0,), dtype=dtype)))


def test_autocast_casts_both_models():
    *tensors, target = make_distillation_inputs()
    rounded = [x.detach().bfloat16().double().requires_grad_(x.requires_grad) for x in tensors]
    actual = evaluate_loss(compute_fused_loss, *tensors, target, autocast=torch.bfloat16)
    expected = evaluate_loss(compute_reference_loss, *rounded, target)
    assert_close(actual.loss, expected.loss)
    for name, gradient in actual.gradients.items():
        assert_close(gradient, expected.gradients[name], torch.bfloat16)


def test_teacher_gets_no_gradient_from_precomputed_or_recomputed_backward():
    *tensors, target = make_distillation_inputs()
    loss = linear_distillation_loss(*(x.requires_grad_() for x in tensors), target)
    first, second = (torch.autograd.grad(k * loss, tensors, retain_graph=True, allow_unused=True) for k in (2, 4))
    assert first[2:] == second[2:] == (None, None)
    assert_close(second[0], 2 * first[0])
    assert_close(second[1], 2 * first[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_replayed_call_is_bitwise_identical(dtype):
    for _ in range(2):  # the second call is recorded
        evaluate_loss(compute_fused_loss, *make_distillation_inputs(dtype=dtype), grad_output=2.0)
    inputs = make_distillation_inputs(dtype=dtype)
    replayed = evaluate_loss(compute_fused_loss, *inputs)
    # `workspace_mib` is part of the cache key, so this call is not replayed.
    assert_identical(replayed, evaluate_loss(compute_fused_loss, *inputs, workspace_mib=64))


def test_softcap_and_stats_compile_without_graph_breaks():
    def compute_loss(input, head, teacher_input, teacher_head, target):
        student_head = LinearHead(head, softcap=5.0)
        loss, stats = linear_distillation_loss(
            input, student_head, teacher_input, teacher_head, target, return_stats=True
        )
        return loss + distillation_loss(input @ head.T, teacher_input @ teacher_head.T, beta=0.5), stats

    arguments = dict(zip(ARGUMENT_NAMES, make_distillation_inputs(), strict=True))
    actual = evaluate_loss(compile_fullgraph(compute_loss), grad_output=3.0, **arguments)
    assert_agree(actual, evaluate_loss(compute_loss, grad_output=3.0, **arguments))


INVALID_ARGUMENTS = {
    "beta is 1.5": {"beta": 1.5},
    "temperature is 0": {"temperature": 0},
    "hard_weight is 1, but must be 0 without a target": {"hard_weight": 1, "target": None},
    "head is a Linear": {"head": torch.nn.Linear(19, 75)},
    "teacher_head has 76 classes, .* pass num_classes=": {"teacher_head": torch.zeros(76, 24)},
    "num_classes is 76, .* the 75 classes of head": {"teacher_head": torch.zeros(76, 24), "num_classes": 76},
    "num_classes is 0": {"num_classes": 0},
    "num_classes is 2.5": {"num_classes": 2.5},
    "teacher_head is torch.float16": {"teacher_head": torch.zeros(75, 24).half()},
    "teacher_head.softcap": {"teacher_head": LinearHead(torch.zeros(75, 24), softcap=-1)},
    "head.bias has shape": {"head": LinearHead(torch.zeros(75, 19), torch.zeros(3))},
    "teacher_input has shape": {"teacher_input": torch.zeros(10, 24)},
    "target is torch.float32": {"target": torch.zeros(2, 5)},
    "target is out of range": {"target": torch.full((2, 5), 75)},
    "needs workspace_mib of at least": {"workspace_mib": 0.01},
}


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_error_names_the_invalid_argument(message):
    torch.set_default_device(None)  # on a GPU, an out-of-range target would invalidate the CUDA context
    arguments = dict(zip(ARGUMENT_NAMES, make_distillation_inputs(), strict=True))
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        linear_distillation_loss(**arguments | INVALID_ARGUMENTS[message])
