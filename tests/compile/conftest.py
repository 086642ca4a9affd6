"""These tests record or compile launches for GPUs that the machine need not have. No kernel runs."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _checked_environment():
    """Override the suite's fixture, whose poisoning would write to every page of the large buffers here."""
    with torch.device("cpu"):
        yield
