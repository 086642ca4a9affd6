"""The memory that the losses on a linear head allocate beyond their inputs and gradients."""

import pytest
import torch

from fusedloss import linear_cross_entropy, linear_token_stats
from tests.support.accuracy import assert_accurate, evaluate_loss
from tests.support.inputs import (
    HEAD_OPTIONS,
    IGNORE_INDEX,
    apply_layout,
    make_gpu_param,
    make_head_inputs,
    make_options,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_peak_bytes, measure_scratch_bytes
from tests.support.workspace import get_min_workspace_mib

# (token shape, hidden size, class count). The logits of SMALL_SHAPE exceed its minimum workspace of 1 MiB.
SMALL_SHAPE, LARGE_SHAPE = ((2, 256), 16, 1100), ((2, 1024), 1024, 16_001)

# (function, dtype, layout, names of the enabled options, other keyword arguments)
CONFIGS = {
    "bfloat16": (linear_cross_entropy, torch.bfloat16, "contiguous", (), {}),
    "strided with all options": (linear_cross_entropy, torch.float32, "sliced", HEAD_OPTIONS, {}),
    "autocast": (linear_cross_entropy, torch.float32, "contiguous", (), {"autocast": torch.bfloat16}),
    "float16": (linear_cross_entropy, torch.float16, "contiguous", (), {}),
    "token stats": (linear_token_stats, torch.bfloat16, "contiguous", ("linear_bias",), {}),
}


@pytest.mark.parametrize(("function", "dtype", "layout", "option_names", "kwargs"), CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize(
    ("shape", "multiple"), [(SMALL_SHAPE, 1), make_gpu_param(LARGE_SHAPE, 1), make_gpu_param(LARGE_SHAPE, 3)], ids=str
)
def test_error_reports_minimum_workspace_mib_and_peak_memory_is_within_limit(
    shape, multiple, function, dtype, layout, option_names, kwargs
):
    hidden, weight, target = (apply_layout(tensor, layout) for tensor in make_head_inputs(*shape, dtype=dtype))
    # Ignored tokens save interpreter time. They change no allocation, since the host never reads the targets.
    if shape == SMALL_SHAPE:
        target[:, 64:] = IGNORE_INDEX
    inputs = hidden, weight, target
    options = make_options(option_names, len(weight), target, dtype=dtype) | kwargs
    min_workspace_mib = get_min_workspace_mib(function, *inputs, **options)
    with raises_argument_error("workspace_mib"):
        evaluate_loss(function, *inputs, workspace_mib=min_workspace_mib - 1, **options)

    options["workspace_mib"] = multiple * min_workspace_mib
    assert_accurate(function, *inputs, **options)
    if shape == SMALL_SHAPE:
        target.fill_(IGNORE_INDEX)
    assert measure_scratch_bytes(function, *inputs, **options) <= options["workspace_mib"] * MIB


@pytest.mark.gpu
@pytest.mark.parametrize(("workspace_mib", "max_mib"), [(None, 640), (256, 256)])
@pytest.mark.parametrize("shape", [((16_384,), 768, 50_257), ((8192,), 2048, 128_256)], ids=str)
def test_peak_memory_is_within_workspace_at_language_model_size(shape, workspace_mib, max_mib):
    inputs = make_head_inputs(*shape, dtype=torch.bfloat16)
    scratch_bytes = measure_scratch_bytes(linear_cross_entropy, *inputs, workspace_mib=workspace_mib, grad_output=3.0)
    assert scratch_bytes <= max_mib * MIB


@pytest.mark.parametrize("shape", [((4,), 128, 256), make_gpu_param(((4,), 4096, 32_000))], ids=str)
def test_frozen_weight_allocates_no_gradient_buffer(shape):
    hidden, weight, target = make_head_inputs(*shape)

    def measure_calls(linear_weight):
        def run_calls():
            for _ in range(3):  # the first call, the recorded call, and a replay
                evaluate_loss(linear_cross_entropy, hidden, linear_weight, target)

        return measure_peak_bytes(run_calls)[0]

    assert measure_calls(weight) - measure_calls(weight.detach()) > 0.9 * weight.nbytes
    with torch.no_grad():
        assert measure_calls(weight) == measure_calls(weight.detach())


def test_measure_peak_bytes_counts_freed_buffers():
    peak_bytes, _ = measure_peak_bytes(lambda: [torch.zeros(MIB, dtype=torch.uint8).numel() for _ in range(3)])
    assert peak_bytes == MIB
