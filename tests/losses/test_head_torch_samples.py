"""`linear_cross_entropy` and its module against PyTorch's, on PyTorch's own OpInfo and ModuleInfo samples."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusedloss
from tests.support.accuracy import assert_accurate, assert_agree, evaluate_in_float64
from tests.support.inputs import FLOAT_DTYPES

pytestmark = [
    pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch has no such function"),
    pytest.mark.xdist_group("torch samples"),  # so that only one worker generates them
]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Return `(fused function, PyTorch's function, arguments)` for each sample, in a list for each dtype."""
    path = tmp_path_factory.mktemp("torch_samples") / "samples.pt"
    command = [sys.executable, "-m", "tests.support.torch_samples", path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    saved = torch.load(path, map_location="cuda" if torch.cuda.is_available() else "cpu", weights_only=False)
    return {
        dtype: [make_function_sample(*sample) for sample in saved["function"][dtype]]
        + [make_module_sample(*sample) for sample in saved["module"][dtype]]
        for dtype in FLOAT_DTYPES
    }


def compute_torch_loss(options=None, **arguments):
    """Call PyTorch's function without `options`, whose chunks may accumulate in less than float64."""
    return F.linear_cross_entropy(**arguments)


def make_function_sample(args, kwargs):
    arguments = dict(zip(("input", "linear_weight", "target"), args, strict=True)) | kwargs
    return fusedloss.linear_cross_entropy, compute_torch_loss, arguments


def make_module_sample(args, kwargs, forward_args):
    """Return the sample with the module's parameters and options as arguments, which the accuracy helpers cast."""

    def call_module(module_class, input, target, linear_weight, linear_bias, **options):
        parameters = {"linear.weight": linear_weight} | ({} if linear_bias is None else {"linear.bias": linear_bias})
        return torch.func.functional_call(module_class(*args, **options), parameters, (input, target))

    input, target = forward_args
    kwargs = kwargs | {"device": input.device}
    linear = torch.nn.LinearCrossEntropyLoss(*args, **kwargs).linear
    return (
        lambda **arguments: call_module(fusedloss.nn.LinearCrossEntropyLoss, **arguments),
        lambda **arguments: call_module(torch.nn.LinearCrossEntropyLoss, **arguments | {"options": None}),
        {"input": input, "target": target, "linear_weight": linear.weight, "linear_bias": linear.bias} | kwargs,
    )


def select_covering_samples(samples):
    """Return a seeded subset in which each kind of target and weight occurs with every value of every argument."""

    def describe_value(value):
        return (value.dim(), value.dtype) if torch.is_tensor(value) else repr(value)

    covered, selected = set(), []
    for sample in random.Random(0).sample(samples, len(samples)):
        arguments = sample[-1]
        kind = arguments["target"].dtype, arguments["linear_weight"].dim(), arguments.get("out_features")
        values = ((name, describe_value(value)) for name, value in arguments.items() if name != "options")
        features = set(itertools.product([kind], [*values, ("options", arguments.get("options") is None)]))
        if not features <= covered:
            covered |= features
            selected.append(sample)
    return selected


def assert_accurate_samples(samples):
    assert samples
    for fused_function, torch_function, arguments in samples:
        # Only the samples with logits in the hundreds, which have 64 classes, exceed float32's resolution.
        has_large_logits = len(arguments["linear_weight"]) == 64
        assert_accurate(fused_function, reference_fn=torch_function, allow_float32_error=has_large_logits, **arguments)


def test_kernels_match_pytorch_on_a_covering_subset(samples):
    assert_accurate_samples(select_covering_samples(samples[torch.float32]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_kernels_match_pytorch_on_every_sample(samples, dtype):
    assert_accurate_samples(samples[dtype])


def test_reference_matches_pytorch_on_every_sample(samples):
    assert len(samples[torch.float32]) >= 998
    for fused_function, torch_function, arguments in samples[torch.float32]:
        with fusedloss.eager():
            actual = evaluate_in_float64(fused_function, arguments)
        assert_agree(actual, evaluate_in_float64(torch_function, arguments))
