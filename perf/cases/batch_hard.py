"""Cases for batch-hard mining and its triplet loss.

With the option `references`, candidates come from a memory bank of that many rows.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import fusedloss
from fusedloss import nn, reference
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.labeled_batch import (
    BANK_INPUTS,
    accept_positional_bank,
    detach_to_float64,
    make_labeled_batch,
)
from fusedloss.perf.cases.problems import METRIC_LEARNING_PEER
from fusedloss.perf.harness import accuracy
from fusedloss.perf.harness.case import FUSEDLOSS, MODULE, BenchmarkProblem, Contender, LossAndGradients, LowerBound
from fusedloss.perf.results import ErrorMetric

MARGIN = 0.3
NORM_RELATIVE_ERROR_LIMIT = 2e-6
LOSS_NOTE = (
    "fusedloss is checked at the indices that it mined, and the other contenders at the reference's. "
    "`mining` is the largest error in a mined squared distance."
)
MINING_NOTE = (
    "Forward only. `mining` is the largest error in a mined squared distance, relative to the largest centered "
    "squared norm. `mining_relative` is relative to the hardest squared distance instead."
)

MinedIndices = tuple[Tensor, Tensor]  # the hardest positive and the hardest negative of each anchor

FAMILY = Family(
    axes=("batch", "dimension"),
    cpu=["24x20/float32"],
    small_calls=["256x512/float32"],
    sweep=sweep.LABELED_BATCH,
)


@FAMILY.add(
    standard=[
        "64x2048/float32",
        "256,4096x512/float32",
        "16384x128/float32",
        "32768x512/float32",
        "16384x128/bfloat16",
        "32768x512/bfloat16",
        "64x512/float32/references=55000",
    ],
    cpu=["8x32/bfloat16/references=40"],
)
def batch_hard_triplet_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, references: int = 0, classes: int | None = None
) -> BenchmarkProblem:
    inputs = make_labeled_batch(shape, dtype, references, classes)
    inputs["embeddings"].requires_grad_()
    get_expected_indices = cache(partial(_mine_reference, inputs))

    def compute_expected(mined: MinedIndices) -> LossAndGradients:
        float64_inputs = detach_to_float64(inputs)
        leaf = float64_inputs["embeddings"].requires_grad_()
        loss: Any = reference.batch_hard_triplet_loss(**float64_inputs, margin=MARGIN, mined=mined)
        return {"loss": loss.detach(), "embeddings": torch.autograd.grad(loss, leaf)[0]}

    def check_at_mined_indices(result: LossAndGradients) -> dict[str, ErrorMetric]:
        """Check `result` at fusedloss's mined indices, because rounding may resolve a near-tie either way."""
        mined = accept_positional_bank(fusedloss.mine_batch_hard)(*inputs.values())
        mining_errors = _compute_mining_errors(inputs, torch.stack(mined), get_expected_indices())
        return accuracy.compute_errors(result, compute_expected(mined), dtype) | mining_errors

    contenders = {
        FUSEDLOSS: Contender(
            accept_positional_bank(fusedloss.batch_hard_triplet_loss, margin=MARGIN), check=check_at_mined_indices
        ),
        MODULE: Contender(nn.BatchHardTripletLoss(margin=MARGIN), check=check_at_mined_indices),
        "eager": Contender(_compute_eager_loss),
        "eager-best": Contender(_compute_loss_of_mined_pairs),
        "torch.compile": Contender(_compute_eager_loss, is_compiled=True),
        "torch.compile-best": Contender(_compute_loss_of_mined_pairs, is_compiled=True),
        METRIC_LEARNING_PEER: Contender(_compute_peer_loss),
    }
    return BenchmarkProblem(
        inputs,
        contenders,
        _make_lower_bound(inputs),
        lambda: compute_expected(get_expected_indices()),
        note=LOSS_NOTE,
        unbatched_inputs=BANK_INPUTS,
    )


@FAMILY.add(standard=["256,32768x512/float32"])
def mine_batch_hard(
    shape: tuple[int, ...], dtype: torch.dtype, *, references: int = 0, classes: int | None = None
) -> BenchmarkProblem:
    inputs = make_labeled_batch(shape, dtype, references, classes)
    get_expected_indices = cache(partial(_mine_reference, inputs))
    contenders = {
        FUSEDLOSS: Contender(accept_positional_bank(fusedloss.mine_batch_hard)),
        "eager": Contender(_mine_eager),
        "torch.compile": Contender(_mine_eager, is_compiled=True),
        METRIC_LEARNING_PEER: Contender(lambda *inputs: _mine_with_peer(*inputs)[1:]),
    }
    problem = BenchmarkProblem(
        inputs,
        contenders,
        _make_lower_bound(inputs),
        lambda: {"loss": torch.stack(get_expected_indices())},
        unbatched_inputs=BANK_INPUTS,
    )
    return problem._replace(
        note=MINING_NOTE, check=lambda result: _compute_mining_errors(inputs, result["loss"], get_expected_indices())
    )


def _make_lower_bound(inputs: dict[str, Tensor]) -> LowerBound:
    return lower_bounds.make_all_pairs_bound(inputs["embeddings"], inputs.get("ref_embeddings", inputs["embeddings"]))


def _mine_reference(inputs: dict[str, Tensor]) -> MinedIndices:
    return reference.mine_batch_hard(**detach_to_float64(inputs))


def _compute_mining_errors(
    inputs: dict[str, Tensor], mined: Tensor, expected_indices: MinedIndices
) -> dict[str, ErrorMetric]:
    """Compare the squared distances at `mined`, of shape (2, anchors), with those at `expected_indices`."""
    float64_inputs = detach_to_float64(inputs)
    anchors = float64_inputs["embeddings"]
    candidates = float64_inputs.get("ref_embeddings", anchors)
    actual, expected = (
        reference.row_distances(anchors, candidates[indices], "squared")
        for indices in (mined, torch.stack(expected_indices))
    )
    max_error = (actual - expected).abs().max().item()
    max_squared_norm = reference.row_distances(candidates, candidates.mean(0), "squared").max().item()
    return {
        "mining": accuracy.make_error_metric(max_error / (max_squared_norm or 1), NORM_RELATIVE_ERROR_LIMIT),
        "mining_relative": accuracy.make_error_metric(
            accuracy.compute_mining_error(actual, expected).max().item(), accuracy.MINING_ERROR_LIMIT
        ),
    }


def compute_distance_matrix(anchors: Tensor, candidates: Tensor) -> Tensor:
    squared = anchors.square().sum(1, keepdim=True) + candidates.square().sum(1) - 2 * anchors @ candidates.T
    return squared.clamp(min=max(1e-12, torch.finfo(squared.dtype).tiny)).sqrt()


def _compute_eager_loss(anchors: Tensor, labels: Tensor, *bank: Tensor) -> Tensor:
    """Compute the loss in the usual way, which differentiates through the full distance matrix."""
    candidates, candidate_labels = bank or (anchors, labels)
    distances, is_same_class = compute_distance_matrix(anchors, candidates), labels[:, None] == candidate_labels
    return _compute_hinge_loss(
        distances.where(is_same_class, 0).max(1).values, distances.where(~is_same_class, torch.inf).min(1).values
    )


def _mine_eager(anchors: Tensor, labels: Tensor, *bank: Tensor) -> MinedIndices:
    candidates, candidate_labels = bank or (anchors, labels)
    with torch.no_grad():
        scores = anchors @ candidates.T - candidates.square().sum(1) / 2  # higher is closer
        is_same_class = labels[:, None] == candidate_labels
        return scores.where(is_same_class, torch.inf).argmin(1), scores.where(~is_same_class, -torch.inf).argmax(1)


def _compute_loss_of_mined_pairs(anchors: Tensor, labels: Tensor, *bank: Tensor) -> Tensor:
    """Compute the loss in the fastest known PyTorch form, which differentiates only the two mined distances."""
    candidates = bank[0] if bank else anchors
    positive, negative = _mine_eager(anchors, labels, *bank)
    return _compute_hinge_loss(
        (anchors - candidates[positive]).norm(dim=1), (anchors - candidates[negative]).norm(dim=1)
    )


def _compute_hinge_loss(positive_distances: Tensor, negative_distances: Tensor) -> Tensor:
    return (positive_distances - negative_distances + MARGIN).relu().mean()


def _mine_with_peer(anchors: Tensor, labels: Tensor, *bank: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    miner, _ = _make_peer_modules()
    return miner(anchors, labels, None, *bank)


def _compute_peer_loss(anchors: Tensor, labels: Tensor, *bank: Tensor) -> Tensor:
    _, loss = _make_peer_modules()
    return loss(anchors, labels, _mine_with_peer(anchors, labels, *bank), *bank)


@cache
def _make_peer_modules() -> tuple[torch.nn.Module, torch.nn.Module]:
    from pytorch_metric_learning import distances, losses, miners, reducers

    euclidean = distances.LpDistance(normalize_embeddings=False)
    loss = losses.TripletMarginLoss(margin=MARGIN, distance=euclidean, reducer=reducers.MeanReducer())
    return miners.BatchHardMiner(distance=euclidean), loss
