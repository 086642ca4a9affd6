"""Assertions and parameter sets that the tests of `cross_entropy` and `focal_loss` share."""

import pytest
import torch

from tests.support.accuracy import assert_accurate

# Every tile configuration and every dtype occurs with both a low and a high standard deviation of the logits.
parametrize_tiles_std_and_dtype = pytest.mark.parametrize(
    ("tiles", "logit_std", "dtype"),
    [
        ("default", 0.1, torch.bfloat16),
        ("default", 8.0, torch.float16),
        ("tiny", 0.1, torch.float32),
        ("tiny", 8.0, torch.bfloat16),
        ("h100", 0.1, torch.float16),
        ("h100", 8.0, torch.float32),
    ],
    indirect=["tiles"],
    ids=str,
)


def assert_non_target_accurate(loss, logits, target, **options):
    """Run `assert_accurate`, and also check the gradient of the non-target classes separately.

    The target's entry dominates the norm of the gradient, and would otherwise hide errors in the other entries.
    """
    class_index = torch.arange(logits.shape[1]).view(-1, *[1] * (logits.dim() - 2))
    is_non_target = class_index != target.unsqueeze(1)
    return assert_accurate(loss, logits, target, gradient_subsets={"input": is_non_target}, **options)
