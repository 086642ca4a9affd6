"""Public functions and kernels are documented, and the examples in their docstrings run."""

import doctest
import inspect

import pytest
import torch

import fusedloss
from tests.support.kernels import find_kernels

FUNCTION_NAMES = [name for name in fusedloss.__all__ if inspect.isfunction(getattr(fusedloss, name))]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_public_function_has_passing_doctest(name):
    function = getattr(fusedloss, name)
    assert "Returns:" in function.__doc__ or not inspect.signature(function).parameters
    example = doctest.DocTestParser().get_doctest(
        function.__doc__, {"torch": torch, "fusedloss": fusedloss}, name, "", 0
    )
    with torch.device("cpu"):
        failed_count, attempted_count = doctest.DocTestRunner().run(example)
    assert attempted_count > 0
    assert failed_count == 0


def test_kernels_have_unique_names_and_document_their_grids():
    kernels = find_kernels()
    assert len({kernel.__name__ for kernel in kernels}) == len(kernels)
    assert [kernel.__name__ for kernel in kernels if "Grid:" not in (kernel.__doc__ or "")] == []
