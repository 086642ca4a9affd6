"""Boolean options accept only booleans, 0 and 1. The options are discovered from the functions' signatures."""

import inspect

import numpy as np
import pytest
import torch

import fusedloss
from fusedloss import reference
from tests.support.accuracy import assert_identical, evaluate_loss, use_deterministic_algorithms
from tests.support.cases import CASES, ROW_COUNT


def find_flags(function):
    return [name for name, parameter in inspect.signature(function).parameters.items() if parameter.annotation is bool]


CASE_BY_FUNCTION = {case.name: case for case in reversed(CASES.values())}
FLAGS = [(name, flag) for name in CASE_BY_FUNCTION for flag in find_flags(getattr(fusedloss, name))]

parametrize_flag = pytest.mark.parametrize(("name", "flag"), FLAGS)


@parametrize_flag
@pytest.mark.parametrize("namespace", [fusedloss, reference], ids=["kernel", "reference"])
def test_non_boolean_value_raises(name, flag, namespace):
    case = CASE_BY_FUNCTION[name]
    for value in (2, -1, 0.5, "false", None, torch.tensor(True)):
        with pytest.raises((TypeError, ValueError), match=rf"^{flag} is .*, but must be True or False"):
            getattr(namespace, name)(**case.make_tensors(ROW_COUNT), **{flag: value})


@parametrize_flag
def test_integers_and_numpy_booleans_equal_python_booleans(name, flag):
    def evaluate_with(value):
        torch.manual_seed(0)
        return evaluate_loss(getattr(fusedloss, name), **CASE_BY_FUNCTION[name].make_tensors(4), **{flag: value})

    with use_deterministic_algorithms():
        for value in (0, np.True_):
            assert_identical(evaluate_with(value), evaluate_with(bool(value)))
