"""Fixtures of the contract tests."""

import pytest
import torch

from tests.support.cases import ROW_COUNT


@pytest.fixture
def tensors(case):
    return case.make_tensors(ROW_COUNT)


@pytest.fixture
def cpu_device():
    """Make the CPU the default device, even if there is a GPU."""
    with torch.device("cpu"):
        yield
