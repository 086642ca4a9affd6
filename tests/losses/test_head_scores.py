"""`linear_token_stats` with `temperature` and `score_ids`."""

import math

import pytest
import torch

from fusedloss import linear_token_stats, reference
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_close,
    assert_identical,
    compile_fullgraph,
    compute_weighted_sum,
    evaluate_loss,
)
from tests.support.inputs import (
    IGNORE_INDEX,
    apply_layout,
    make_head_inputs,
    make_leaf,
    make_options,
    parametrize_dtype,
    parametrize_invalid_arguments,
    parametrize_tiny_tiles,
    raises_argument_error,
)


def make_score_ids(target, class_count, id_count=5):
    """Return random ids that include padding, a repeated id and the target."""
    ids = torch.randint(-3, class_count, (*target.shape, id_count))
    ids[..., -1], ids[..., 1] = ids[..., 0], target
    return ids


def sum_log_probs_and_scores(result):
    stats, scores = result
    return compute_weighted_sum((stats.log_prob, scores))


def test_scores_match_closed_form():
    weight, ids = torch.tensor([[1.0], [16.0], [9.0]]).log(), torch.tensor([[1, -1, 0, 1], [0, 1, 2, 0]])
    stats, scores = linear_token_stats(
        torch.ones(2, 1), weight, torch.tensor([2, IGNORE_INDEX]), temperature=2, score_ids=ids
    )
    assert_close(stats.log_prob, [math.log(3 / 8), 0])
    assert_close(scores, [[math.log(4 / 8), 0, math.log(1 / 8), math.log(4 / 8)], [0, 0, 0, 0]])


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("dtype", "objective"),
    [(torch.bfloat16, sum_log_probs_and_scores), (torch.float16, compute_weighted_sum)],
    ids=["saved exponentials", "recomputed logits"],
)
def test_accuracy_across_tile_boundaries(tiles, dtype, objective):
    hidden, weight, target = make_head_inputs((34,), 8, 20, dtype=dtype)
    ids = make_score_ids(target.clamp_(min=0), 20, 17)
    assert_accurate(linear_token_stats, hidden, weight, target, score_ids=ids, objective=objective)


@pytest.mark.parametrize(
    ("names", "layouts", "objective"),
    [
        (
            ("linear_bias", "softcap", "shift"),
            ("transposed", "sliced", "cropped", "transposed"),
            sum_log_probs_and_scores,
        ),
        (("logit_scale", "softcap"), ("sliced", "transposed", "odd offset", "sliced"), compute_weighted_sum),
    ],
    ids=["saved exponentials", "recomputed logits"],
)
def test_options_with_strided_inputs(names, layouts, objective):
    inputs = make_head_inputs((3, 5))
    *inputs, ids = map(apply_layout, (*inputs, make_score_ids(inputs[2], 75).to(torch.int16)), layouts)
    options = make_options(names, 75, inputs[2])
    assert_accurate(linear_token_stats, *inputs, temperature=0.7, score_ids=ids, objective=objective, **options)


@parametrize_dtype
def test_student_near_teacher_with_common_offset_in_weight_rows(dtype):
    hidden, weight, target = make_head_inputs((6,), 8, 12, dtype=dtype)
    weight.detach()[:, 0] = 20
    teacher = (hidden.double() @ weight.double().T + 0.02 * torch.randn(6, 12)).softmax(1).detach().float()
    options = {"score_ids": torch.arange(12).expand(6, 12), "objective": lambda result: (teacher * result[1]).sum()}
    assert_accurate(linear_token_stats, hidden, weight, target, allow_float32_error=dtype == torch.float32, **options)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_score_difference_cancels_softmax_gradient(is_frozen):
    hidden, weight, target = make_head_inputs((6,), dtype=torch.bfloat16)
    options = {"score_ids": torch.randint(75, (6, 2)), "objective": lambda result: result[1].diff().sum()}
    assert_accurate(linear_token_stats, hidden, weight.requires_grad_(not is_frozen), target, **options)


def test_grad_output_of_padding_and_ignored_tokens_has_no_effect():
    hidden, weight, target = make_head_inputs((9,))
    target[3], ids = IGNORE_INDEX, make_score_ids(target, 75)
    is_scored = (ids >= 0) & (target != IGNORE_INDEX)[:, None]

    def evaluate(fill_value):
        def compute_objective(result):
            return (result[1] * torch.ones(9, 5).where(is_scored, fill_value)).sum()

        return evaluate_loss(linear_token_stats, hidden, weight, target, score_ids=ids, objective=compute_objective)

    assert_identical(evaluate(math.nan), evaluate(0.0))


def test_score_of_masked_class_is_minus_infinity():
    inputs, bias = (torch.ones(1, 1), make_leaf(torch.zeros(3, 1)), torch.tensor([0])), torch.tensor([0, 0, -math.inf])
    options = {"score_ids": torch.tensor([[2]]), "linear_bias": bias, "objective": lambda result: result[1].sum()}
    actual, expected = (
        evaluate_loss(function, *inputs, **options) for function in (linear_token_stats, reference.linear_token_stats)
    )
    assert actual.outputs[-1] == -math.inf
    assert_close(actual.gradients["linear_weight"], expected.gradients["linear_weight"])


@pytest.mark.parametrize(("token_shape", "id_count"), [((), 2), ((0,), 2), ((3,), 0)], ids=str)
def test_unbatched_token_empty_batch_and_zero_ids(token_shape, id_count):
    ids = torch.randint(75, (*token_shape, id_count))
    assert_accurate(
        linear_token_stats, *make_head_inputs(token_shape), score_ids=ids, objective=sum_log_probs_and_scores
    )


def test_compiled_matches_eager():
    def compute_stats(input, linear_weight, target, score_ids):
        return linear_token_stats(input, linear_weight, target, score_ids=score_ids, temperature=2.0, shift=True)

    hidden, weight, target = make_head_inputs((5,))
    inputs = {"input": hidden, "linear_weight": weight, "target": target, "score_ids": make_score_ids(target, 75)}
    assert_agree(evaluate_loss(compile_fullgraph(compute_stats), **inputs), evaluate_loss(compute_stats, **inputs))


@parametrize_invalid_arguments(
    {
        "temperature: zero": lambda: {"temperature": 0.0},
        "score_ids: floating": lambda: {"score_ids": torch.zeros(37, 2)},
        "score_ids: no id dimension": lambda: {"score_ids": torch.zeros(37, dtype=torch.int64)},
    }
)
def test_error_names_invalid_argument(name, change):
    with raises_argument_error(name):
        linear_token_stats(*make_head_inputs(), **change())


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion ends the process")
def test_out_of_range_id_raises():
    with pytest.raises(IndexError, match="score_ids"):
        linear_token_stats(*make_head_inputs((3,)), score_ids=torch.full((3, 2), 75))
