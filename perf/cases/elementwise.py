"""Cases for the element-wise losses, with mean reduction. Targets have the inputs' dtype and get no gradient."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.problems import make_problem, use_chunked_reference
from fusedloss.perf.harness.case import BenchmarkProblem, Contender

ALPHA, GAMMA = 0.25, 2.0  # the focal losses' defaults

FAMILY = Family(
    axes=("rows", "columns", "..."),
    standard=["8192x32768/bfloat16"],
    cpu=["8x100/bfloat16"],
    small_calls=["256x512/float32"],
    sweep=sweep.make_case_names(
        f"{sweep.ROW_COUNTS}x1000", f"256x{sweep.CLASS_COUNTS}", sweep.SEGMENTATION_SHAPE, base_shape=(8192, 32768)
    ),
)


@FAMILY.add()
def binary_cross_entropy_with_logits(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    loss_name = "binary_cross_entropy_with_logits"
    return _make_elementwise_problem(
        loss_name, nn.BCEWithLogitsLoss, *_make_multi_label_inputs(shape, dtype), F.binary_cross_entropy_with_logits
    )


@FAMILY.add()
def binary_cross_entropy(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    logits, target = _make_multi_label_inputs(shape, dtype)
    # A wrong prediction of exactly 0 or 1 has a gradient of 1e12, which would dominate the relative error.
    probabilities = logits.sigmoid_().clamp_(torch.finfo(dtype).tiny, 1 - torch.finfo(dtype).eps)
    return _make_elementwise_problem("binary_cross_entropy", nn.BCELoss, probabilities, target, F.binary_cross_entropy)


@FAMILY.add()
def sigmoid_focal_loss(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    def compute_eager_loss(logits: Tensor, target: Tensor) -> Tensor:
        error, alpha_t = (target - logits.sigmoid()).abs(), 1 - ALPHA + (2 * ALPHA - 1) * target
        return (alpha_t * error**GAMMA * F.binary_cross_entropy_with_logits(logits, target, reduction="none")).mean()

    def compute_torchvision_loss(logits: Tensor, target: Tensor) -> Tensor:
        from torchvision import ops  # type: ignore[import-not-found, import-untyped, unused-ignore]

        return ops.sigmoid_focal_loss(logits, target, reduction="mean")

    problem = _make_elementwise_problem(
        "sigmoid_focal_loss", nn.SigmoidFocalLoss, *_make_multi_label_inputs(shape, dtype), compute_eager_loss
    )
    problem.contenders["torchvision"] = Contender(compute_torchvision_loss)
    return problem


@FAMILY.add()
def mse_loss(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    return _make_elementwise_problem(
        "mse_loss", nn.MSELoss, torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype), F.mse_loss
    )


def _make_multi_label_inputs(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return mostly negative logits, and binary targets sampled from their sigmoid."""
    logits = torch.randn(shape, dtype=dtype).mul_(3).sub_(4)
    return logits, logits.sigmoid().bernoulli()


def _make_elementwise_problem(
    loss_name: str, module: type, input: Tensor, target: Tensor, eager_loss: Callable[..., Tensor]
) -> BenchmarkProblem:
    inputs = {"input": input.requires_grad_(), "target": target}
    problem = make_problem(loss_name, module, inputs, eager_loss, lower_bounds.ADDITION, reduction="mean")
    problem.contenders["torch.compile"] = Contender(lambda x, y: eager_loss(x.float(), y.float()), is_compiled=True)
    return use_chunked_reference(problem, loss_name, input.numel())
