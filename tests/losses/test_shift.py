"""`shift`, in every function, reference implementation and module that takes it."""

import numpy as np
import pytest
import torch

import fusedloss
from fusedloss import nn, reference
from tests.support.accuracy import (
    assert_agree,
    assert_all_zero,
    assert_identical,
    compile_fullgraph,
    evaluate_in_float64,
    evaluate_loss,
)
from tests.support.inputs import make_leaf

BATCH_SIZE, SEQUENCE_LENGTH, HIDDEN_SIZE, CLASS_COUNT = 2, 5, 8, 11
FUNCTION_NAMES = ["linear_cross_entropy", "linear_token_stats", "token_stats", "linear_distillation_loss"]
SHIFTS = [0, True, 2, np.int64(SEQUENCE_LENGTH - 1)]

parametrize_function = pytest.mark.parametrize("name", FUNCTION_NAMES)
parametrize_namespace = pytest.mark.parametrize("namespace", [fusedloss, reference], ids=["kernel", "reference"])


def make_arguments(name):
    hidden = make_leaf(torch.randn(BATCH_SIZE, SEQUENCE_LENGTH, HIDDEN_SIZE))
    weight = make_leaf(torch.randn(CLASS_COUNT, HIDDEN_SIZE))
    head = {"input": hidden, "linear_weight": weight}
    teacher = {"teacher_input": torch.randn_like(hidden), "teacher_head": torch.randn_like(weight)}
    arguments = {
        "linear_cross_entropy": head | {"token_weight": torch.rand(BATCH_SIZE, SEQUENCE_LENGTH)},
        "linear_token_stats": head | {"score_ids": torch.randint(CLASS_COUNT, (BATCH_SIZE, SEQUENCE_LENGTH, 3))},
        "token_stats": {"logits": make_leaf(torch.randn(BATCH_SIZE, SEQUENCE_LENGTH, CLASS_COUNT))},
        "linear_distillation_loss": {"input": hidden, "head": weight, **teacher, "hard_weight": 0.5},
    }[name]
    return arguments | {"target": torch.randint(CLASS_COUNT, (BATCH_SIZE, SEQUENCE_LENGTH))}


def shift_by_copying(arguments, shift):
    shifted = {name: torch.full_like(arguments[name], -100) for name in ("target", "score_ids") if name in arguments}
    for name, tensor in shifted.items():
        for position in range(SEQUENCE_LENGTH - shift):
            tensor[:, position] = arguments[name][:, position + shift]
    return arguments | shifted


@pytest.mark.parametrize(
    ("name", "namespace", "shift"),
    # The kernels and the reference implementations share `shift_targets`, so each kernel runs only one value.
    [
        pytest.param(name, reference, shift, id=f"reference-{name}-{shift}")
        for name in FUNCTION_NAMES
        for shift in SHIFTS
    ]
    + [
        pytest.param(name, fusedloss, shift, id=f"kernel-{name}-{shift}")
        for name, shift in zip(FUNCTION_NAMES, [2, True, np.int64(SEQUENCE_LENGTH - 1), 2], strict=True)
    ],
)
def test_position_t_predicts_target_t_plus_shift(name, namespace, shift):
    loss, arguments = getattr(namespace, name), make_arguments(name)
    assert_identical(
        evaluate_loss(loss, **arguments, shift=shift), evaluate_loss(loss, **shift_by_copying(arguments, shift))
    )


@parametrize_function
@parametrize_namespace
@pytest.mark.parametrize("shift", [SEQUENCE_LENGTH, 2**70])
def test_shift_of_at_least_the_sequence_length_ignores_every_token(name, namespace, shift):
    result = evaluate_loss(getattr(namespace, name), **make_arguments(name), shift=shift)
    assert_all_zero(result._replace(outputs=[output for output in result.outputs if output.is_floating_point()]))


@parametrize_namespace
def test_distillation_without_a_target_ignores_the_last_positions(namespace):
    arguments = make_arguments("linear_distillation_loss") | {"target": None, "hard_weight": 0.0}
    losses = namespace.linear_distillation_loss(**arguments, shift=2, reduction="none")
    assert losses[:, :-2].all() and not losses[:, -2:].any()


def test_modules_take_an_integer_shift():
    arguments = make_arguments("linear_distillation_loss")
    expected = fusedloss.linear_distillation_loss(**shift_by_copying(arguments, 2))
    assert nn.LinearDistillationLoss(shift=2, hard_weight=arguments.pop("hard_weight"))(**arguments) == expected

    module, hidden = nn.LinearCrossEntropyLoss(HIDDEN_SIZE, CLASS_COUNT, shift=2), arguments["input"]
    expected = fusedloss.linear_cross_entropy(hidden, module.linear.weight, shift_by_copying(arguments, 2)["target"])
    assert module(hidden, arguments["target"]) == expected


@pytest.mark.parametrize("name", ["linear_token_stats", "token_stats"])
def test_compiled_call_follows_a_changing_shift(name):
    compiled, arguments = compile_fullgraph(getattr(fusedloss, name)), make_arguments(name)
    for shift in (2, 3, SEQUENCE_LENGTH + 1):
        expected = evaluate_in_float64(getattr(reference, name), arguments, shift=shift)
        assert_agree(evaluate_loss(compiled, **arguments, shift=shift), expected)


@parametrize_function
@parametrize_namespace
def test_invalid_shift_raises(name, namespace):
    for shift in (-1, 1.0, "false", None, torch.tensor(1)):
        with pytest.raises((TypeError, ValueError), match=r"^shift is "):
            getattr(namespace, name)(**make_arguments(name), shift=shift)
