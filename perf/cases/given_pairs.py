"""Cases for the losses over given pairs and triplets."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.all_pairs import CONTRASTIVE_MARGIN
from fusedloss.perf.cases.batch_hard import MARGIN
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.inputs import make_correlated_views
from fusedloss.perf.cases.problems import make_problem
from fusedloss.perf.harness.case import BenchmarkProblem

FAMILY = Family(
    axes=("rows", "dimension"),
    standard=["65536x512/float32"],
    cpu=["8x20/float32"],
    small_calls=["256x512/float32"],
    sweep=sweep.make_case_names(f"{sweep.ROW_COUNTS}x128", f"8192x{sweep.DIMENSIONS}", base_shape=(65536, 512)),
)


@FAMILY.add()
def triplet_margin_loss(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    triplets = *make_correlated_views(2, shape, dtype), *make_correlated_views(1, shape, dtype)
    inputs = dict(zip(("anchor", "positive", "negative"), triplets, strict=True))
    eager_loss = partial(F.triplet_margin_loss, margin=MARGIN, eps=0)
    return make_problem(
        "triplet_margin_loss", nn.TripletMarginLoss, inputs, eager_loss, lower_bounds.COPIES, margin=MARGIN
    )


@FAMILY.add()
def contrastive_loss(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    def compute_eager_loss(x1: Tensor, x2: Tensor, similar: Tensor) -> Tensor:
        distances = (x1 - x2).norm(dim=1)
        return distances.where(similar, (CONTRASTIVE_MARGIN - distances).relu()).square().mean()

    x1, x2 = make_correlated_views(2, shape, dtype)
    inputs = {"x1": x1, "x2": x2, "similar": torch.rand(len(x1)) < 0.5}
    return make_problem(
        "contrastive_loss",
        nn.ContrastiveLoss,
        inputs,
        compute_eager_loss,
        lower_bounds.COPIES,
        margin=CONTRASTIVE_MARGIN,
    )
