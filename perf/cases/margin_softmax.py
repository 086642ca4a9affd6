"""Cases for the margin softmax, configured as ArcFace or, with the option `no_margin`, as the normalized softmax."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from fusedloss import nn
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.problems import METRIC_LEARNING_PEER, make_problem
from fusedloss.perf.harness.case import BenchmarkProblem, Contender

SCALE, MARGIN = 64.0, 0.5

FAMILY = Family(
    axes=("rows", "dimension", "classes"),
    standard=["1024x512x93431,1000000/bfloat16"],
    cpu=["8x32x50/float32"],
    small_calls=["256x256x1000/float32"],
    sweep=sweep.make_case_names(
        f"{sweep.ROW_COUNTS}x512x10000",
        f"1024x512x{sweep.CLASS_COUNTS}",
        f"1024x{sweep.DIMENSIONS}x10000",
        base_shape=(1024, 512, 93431),
    ),
)


@FAMILY.add(
    standard=[
        "1024x512x1000000/bfloat16/workspace_mib=1100",
        "1024x512x93431/bfloat16/no_margin",
        "1024x512x93431/bfloat16/label_smoothing=0.1",
    ]
)
def margin_softmax_loss(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    workspace_mib: int | None = None,
    no_margin: bool = False,
    label_smoothing: float = 0.0,
) -> BenchmarkProblem:
    row_count, dimension, class_count = shape
    centers, labels = torch.randn(class_count, dimension, dtype=dtype), torch.randint(class_count, (row_count,))
    embeddings = centers[labels] / 2 + torch.randn(row_count, dimension, dtype=dtype)
    inputs = {"embeddings": embeddings.requires_grad_(), "centers": centers.requires_grad_(), "labels": labels}
    options = {
        "scale": SCALE,
        "arc_margin": 0.0 if no_margin else MARGIN,
        "workspace_mib": workspace_mib,
        "label_smoothing": label_smoothing,
    }
    lower_bound = lower_bounds.make_head_matmul_bound(embeddings, centers)
    eager_loss = partial(
        _compute_normalized_softmax_loss if no_margin else _compute_eager_loss, label_smoothing=label_smoothing
    )
    problem = make_problem("margin_softmax_loss", _make_functional_module, inputs, eager_loss, lower_bound, **options)
    if not label_smoothing:  # which the peer does not have
        problem.contenders[METRIC_LEARNING_PEER] = Contender(partial(_compute_peer_loss, no_margin))
    return problem._replace(unbatched_inputs=("centers",))


def _make_functional_module(**options: Any) -> Callable[..., Tensor]:
    """Return a function that calls `MarginSoftmaxLoss` with `centers` as an argument."""
    module = nn.MarginSoftmaxLoss(1, 1, **options)
    return lambda embeddings, centers, labels: functional_call(module, {"centers": centers}, (embeddings, labels))


def _compute_eager_loss(embeddings: Tensor, centers: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    cosines = (F.normalize(embeddings) @ F.normalize(centers).T).float()
    target_cosines = cosines.gather(1, labels[:, None])
    # Past an angle of pi - MARGIN, cos(angle + MARGIN) would rise again, so a constant is subtracted instead.
    margin_cosines = (
        (target_cosines.acos() + MARGIN)
        .cos()
        .where(target_cosines >= -math.cos(MARGIN), target_cosines - MARGIN * math.sin(MARGIN))
    )
    return F.cross_entropy(
        SCALE * cosines.scatter(1, labels[:, None], margin_cosines), labels, label_smoothing=label_smoothing
    )


def _compute_normalized_softmax_loss(
    embeddings: Tensor, centers: Tensor, labels: Tensor, label_smoothing: float
) -> Tensor:
    logits = SCALE * (F.normalize(embeddings) @ F.normalize(centers).T).float()
    return F.cross_entropy(logits, labels, label_smoothing=label_smoothing)


def _compute_peer_loss(no_margin: bool, embeddings: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    return functional_call(_make_peer_module(len(centers), no_margin), {"weight": centers}, (embeddings, labels))


@cache
def _make_peer_module(class_count: int, no_margin: bool) -> torch.nn.Module:
    """Return the peer's module. Its `embedding_size` is 1, because each call replaces `weight`."""
    from pytorch_metric_learning import losses

    if no_margin:
        return losses.NormalizedSoftmaxLoss(class_count, 1, temperature=1 / SCALE)
    return losses.ArcFaceLoss(class_count, 1, margin=MARGIN, scale=SCALE)
