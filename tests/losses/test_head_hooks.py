"""The chunked linear layer's logit mask and target transform, with example hooks in `linear_cross_entropy`."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from fusedloss import linear_cross_entropy
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.extension import LinearCrossEntropyCall
from fusedloss.kernels.runtime import launch_replay
from fusedloss.kernels.runtime.tools.offline import compile_launches
from tests.support.accuracy import assert_accurate, evaluate_loss
from tests.support.inputs import make_head_inputs, parametrize_mean_and_none, parametrize_tiny_tiles

TOKEN_COUNT, CLASS_COUNT = 18, 40


class GroupMask(NamedTuple):
    """A `LogitMask` that excludes the other classes in the target's group."""

    groups: torch.Tensor
    is_excluded: tl.constexpr


@triton.jit
def _is_in_target_group(mask, token, target, column, column_mask):
    target_group = tl.load(mask.groups + target, target >= 0, -1)
    column_group = tl.load(mask.groups + column, column_mask, -2)
    return (target_group[:, None] == column_group[None, :]) & (target[:, None] != column[None, :])


class SineTransform(NamedTuple):
    """A nonlinear `TargetTransform`."""

    margin: float
    apply: tl.constexpr


@triton.jit
def _apply_sine_transform(transform, logit):
    return logit + 0.5 * tl.sin(logit) - transform.margin, 1 + 0.5 * tl.cos(logit)


def compute_reference_loss(input, linear_weight, target, *, groups=None, margin=None, **options):
    """Return the cross-entropy in eager PyTorch, with a `GroupMask` of `groups` and a `SineTransform` of `margin`."""
    logits, is_target = F.linear(input, linear_weight), torch.arange(CLASS_COUNT) == target[:, None]
    if groups is not None:
        logits = logits.masked_fill((groups == groups[target.clamp(min=0), None]) & ~is_target, -torch.inf)
    if margin is not None:
        logits = torch.where(is_target, logits + 0.5 * logits.sin() - margin, logits)
    return F.cross_entropy(logits, target, **options)


def install_hooks(monkeypatch, **hooks):
    """Make `linear_cross_entropy` pass `hooks` to its context."""
    monkeypatch.setattr(launch_replay, "ENABLED", False)  # the hooks are not part of the replay cache's key
    monkeypatch.setattr(LinearCrossEntropyCall, "make_context", lambda call: HeadContext(*call, **hooks))


@parametrize_tiny_tiles
@parametrize_mean_and_none
def test_logit_mask_excludes_classes(monkeypatch, tiles, reduction):
    groups = torch.arange(CLASS_COUNT) % 3
    install_hooks(monkeypatch, mask=GroupMask(groups, tl.constexpr(_is_in_target_group)))
    inputs = make_head_inputs((TOKEN_COUNT,), class_count=CLASS_COUNT)
    reference_fn = functools.partial(compute_reference_loss, groups=groups)
    assert_accurate(linear_cross_entropy, *inputs, reference_fn=reference_fn, reduction=reduction)


@parametrize_mean_and_none
@pytest.mark.parametrize(("margin", "label_smoothing"), [(2.0, 0.1), (100.0, 0.0)])
def test_target_transform_replaces_target_logit(monkeypatch, reduction, margin, label_smoothing):
    install_hooks(monkeypatch, target_transform=SineTransform(margin, tl.constexpr(_apply_sine_transform)))
    inputs = make_head_inputs((TOKEN_COUNT,), class_count=CLASS_COUNT)
    reference_fn = functools.partial(compute_reference_loss, margin=margin)
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    assert_accurate(linear_cross_entropy, *inputs, reference_fn=reference_fn, **options)


@parametrize_mean_and_none
def test_both_hooks_compile_for_sm_90(monkeypatch, reduction):
    with torch.device("cpu"):
        mask = GroupMask(torch.arange(CLASS_COUNT), tl.constexpr(_is_in_target_group))
        install_hooks(monkeypatch, mask=mask, target_transform=SineTransform(2.0, tl.constexpr(_apply_sine_transform)))
        inputs = make_head_inputs((TOKEN_COUNT,), class_count=CLASS_COUNT, dtype=torch.bfloat16)
        with compile_launches("sm_90") as launches:
            evaluate_loss(linear_cross_entropy, *inputs, reduction=reduction)
    kernels_with_transform = {launch.name for launch in launches if "sin" in launch.binary.asm["ttir"]}
    step = "complete_chunk" if reduction == "mean" else "finalize"
    assert f"linear_cross_entropy_{step}_kernel" in kernels_with_transform
