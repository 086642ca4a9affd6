"""Host time dominates small calls, so these tests count the host's launches, allocations and checks."""

import pytest
import torch

import fusedloss
from fusedloss.functional.checks import cache_check, check_integer
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches

pytestmark = pytest.mark.fast


class TensorCallRecorder(torch.overrides.TorchFunctionMode):
    """Records the names of the PyTorch calls that return a tensor. A replay repeats each of them, views included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and function.__name__ != "fill_":  # the suite poisons new tensors
            self.names.append(function.__name__)
        return result


@pytest.mark.parametrize(
    ("name", "allocation_count"),
    [
        ("cross_entropy", 5),
        ("focal_loss", 5),
        ("mse_loss", 3),
        ("binary_cross_entropy", 3),
        ("binary_cross_entropy_with_logits", 3),
        ("sigmoid_focal_loss", 3),
    ],
)
def test_forward_and_backward_take_three_launches_and_few_allocations(name, allocation_count):
    input, grad_output = torch.zeros(256, 1000, requires_grad=True), torch.ones(())
    target = torch.zeros(256, dtype=torch.int64) if name in ("cross_entropy", "focal_loss") else torch.zeros(256, 1000)
    launches = []
    with (
        override_hardware(TARGETS["sm_90"]),
        intercept_launches(lambda kernel, *_: launches.append(kernel)),
        TensorCallRecorder() as recorder,
    ):
        loss = getattr(fusedloss, name)(input, target, reduction="mean")
        with torch.no_grad():
            loss.grad_fn.apply(grad_output)  # called directly, since the autograd engine would disable the mode
    assert len(launches) == 3
    assert len(recorder.names) == allocation_count, recorder.names


def test_cached_check_runs_once_per_valid_value_and_still_rejects_invalid_ones():
    checked_values = []
    check_count = cache_check(lambda value: checked_values.append(value) or check_integer("count", value))
    assert [check_count(1), check_count(1), check_count(2)] == [1, 1, 2] and checked_values == [1, 2]
    for invalid_value in 1.0, [1]:
        with pytest.raises(TypeError, match="count is"):
            check_count(invalid_value)
