"""An autograd Function that computes nothing: the lower bound on the host time of a fused loss."""

from typing import Any

import torch
from torch import Tensor

from fusedloss.perf.harness.case import Step


class _EmptyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return torch.empty_like(*ctx.saved_tensors)


def prepare_empty_function(leaf: Tensor, *_: Tensor) -> Step:
    """Return a step that runs the Function's forward and backward on `leaf`. Further inputs are ignored."""

    def run_step() -> None:
        _EmptyFunction.apply(leaf).backward()
        leaf.grad = None

    return run_step
