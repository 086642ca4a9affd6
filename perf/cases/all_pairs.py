"""Cases for the losses over all pairs of a labeled batch.

The option `classes` sets the number of classes. By default, a class has about eight rows. The option `mined`
selects what a pytorch-metric-learning miner does, and adds the contenders of recipes.py.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.batch_hard import MARGIN, compute_distance_matrix
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.inputs import get_class_count, make_clustered_embeddings
from fusedloss.perf.cases.problems import METRIC_LEARNING_PEER, make_problem
from fusedloss.perf.cases.recipes import make_recipe_contenders
from fusedloss.perf.harness.case import BenchmarkProblem, Contender

CONTRASTIVE_MARGIN = 1.4  # about the median distance, so that half of the negative pairs are active
POSITIVE_MINING_MARGIN, NEGATIVE_MINING_MARGIN = 1.26, 1.39  # their squares are not multiples of 1 / GRID_RESOLUTION**2
TEMPERATURE = 0.1
GRID_RESOLUTION = 64

BATCH_ALL_NOTE = (
    "Rounding may move a triplet across a hinge boundary. The limits make no allowance for that: the boundaries lie "
    "in the tails of the distance distribution, and from 4096 rows on, one such triplet changes the gradient by at "
    "most 2e-6."
)
SEMI_HARD_NOTE = (
    f"Coordinates are multiples of 1/{GRID_RESOLUTION}, so squared distances are exact in float32 and rounding "
    f"cannot change which negative is mined. {METRIC_LEARNING_PEER} mines differently, so it is timed but not checked."
)

FAMILY = Family(
    axes=("batch", "dimension"),
    standard=["256,4096,65536x512/float32"],
    cpu=["16x20/float32"],
    small_calls=["256x512/float32"],
    sweep=sweep.LABELED_BATCH,
)


@FAMILY.add(
    standard=[
        "4096x512/float32/triplets=semihard",
        "4096x512/float32/classes=2",
        "256,4096x512/float32/mined/triplets=semihard",
    ]
)
def batch_all_triplet_loss(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    triplets: Literal["all", "semihard"] = "all",
    classes: int | None = None,
    mined: bool = False,
) -> BenchmarkProblem:
    max_positive_count = _get_max_positive_count(shape[0], classes)

    def compute_eager_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        d_ap, d_an, is_positive, is_negative = _gather_triplet_distances(embeddings, labels, max_positive_count)
        is_selected = is_positive & is_negative & (d_an > d_ap) if triplets == "semihard" else is_positive & is_negative
        terms = (d_ap - d_an + MARGIN).relu().where(is_selected, 0)
        return terms.sum() / (terms > 0).sum()

    batch = make_clustered_embeddings(shape[0], shape[1], dtype, classes)
    peer = Contender(partial(_compute_peer_triplet_loss, triplets))
    problem = _make_batch_problem(
        "batch_all_triplet_loss",
        nn.BatchAllTripletLoss,
        batch,
        compute_eager_loss,
        peer,
        margin=MARGIN,
        triplets=triplets,
        mining_margin=MARGIN if mined else None,  # omits only terms of 0, so `compute_eager_loss` needs no change
    )
    if mined:
        miner, loss = ("TripletMarginMiner", MARGIN, triplets), ("TripletMarginLoss", MARGIN)
        problem.contenders.update(make_recipe_contenders(miner, loss, is_euclidean=True))
    return problem._replace(note=BATCH_ALL_NOTE)


@FAMILY.add(standard=["4096x512/float32/classes=2"])
def semi_hard_triplet_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, classes: int | None = None
) -> BenchmarkProblem:
    max_positive_count = _get_max_positive_count(shape[0], classes)

    def compute_eager_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        d_ap, d_an, is_positive, is_negative = _gather_triplet_distances(embeddings, labels, max_positive_count)
        with torch.no_grad():
            nearest_distance, nearest_index = d_an.where(is_negative & (d_an > d_ap), torch.inf).min(2, keepdim=True)
            negative_index = nearest_index.where(
                nearest_distance < torch.inf, d_an.where(is_negative, -torch.inf).argmax(2, keepdim=True)
            )
        terms = (d_ap - d_an.mT.gather(1, negative_index) + MARGIN).relu()
        return terms.where(is_positive, 0).sum() / is_positive.sum()

    peer = Contender(partial(_compute_peer_triplet_loss, "semihard"), check=lambda result: {})
    batch = _make_grid_batch(shape, dtype, classes)
    problem = _make_batch_problem(
        "semi_hard_triplet_loss", nn.SemiHardTripletLoss, batch, compute_eager_loss, peer, margin=MARGIN
    )
    return problem._replace(note=SEMI_HARD_NOTE)


@FAMILY.add(standard=["4096x512/float32/mined"])
def batch_contrastive_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, classes: int | None = None, mined: bool = False
) -> BenchmarkProblem:
    if mined:
        return _make_mined_contrastive_problem(_make_grid_batch(shape, dtype, classes))

    def compute_eager_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        distances, (is_positive, is_negative) = compute_distance_matrix(embeddings, embeddings), make_pair_masks(labels)
        positive_terms, negative_terms = distances.square(), (CONTRASTIVE_MARGIN - distances).relu().square()
        return (
            positive_terms.where(is_positive, 0).sum() / is_positive.sum()
            + negative_terms.where(is_negative, 0).sum() / is_negative.sum()
        )

    batch = make_clustered_embeddings(shape[0], shape[1], dtype, classes)
    return _make_batch_problem(
        "batch_contrastive_loss", nn.BatchContrastiveLoss, batch, compute_eager_loss, margin=CONTRASTIVE_MARGIN
    )


@FAMILY.add()
def supcon_loss(shape: tuple[int, ...], dtype: torch.dtype, *, classes: int | None = None) -> BenchmarkProblem:
    def compute_eager_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        normalized, (is_positive, is_negative) = F.normalize(embeddings), make_pair_masks(labels)
        logits = normalized @ normalized.T / TEMPERATURE
        mean_positive_logits = logits.where(is_positive, 0).sum(1) / is_positive.sum(1)
        return (logits.where(is_positive | is_negative, -torch.inf).logsumexp(1) - mean_positive_logits).mean()

    batch = make_clustered_embeddings(shape[0], shape[1], dtype, classes)
    peer = Contender(lambda *inputs: make_peer_supcon_loss(TEMPERATURE)(*inputs))
    return _make_batch_problem("supcon_loss", nn.SupConLoss, batch, compute_eager_loss, peer, temperature=TEMPERATURE)


def _make_mined_contrastive_problem(batch: tuple[Tensor, Tensor]) -> BenchmarkProblem:
    """Return the problem of `PairMarginMiner` followed by `ContrastiveLoss`, whose terms are not squared."""

    def compute_eager_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        distances, (is_positive, is_negative) = compute_distance_matrix(embeddings, embeddings), make_pair_masks(labels)
        is_positive = is_positive & (distances > POSITIVE_MINING_MARGIN)
        is_negative = is_negative & (distances < NEGATIVE_MINING_MARGIN)
        positive_loss = distances.where(is_positive, 0).sum() / is_positive.sum().clamp(min=1)
        negative_loss = (CONTRASTIVE_MARGIN - distances).where(is_negative, 0).sum() / is_negative.sum().clamp(min=1)
        return positive_loss + negative_loss

    problem = _make_batch_problem(
        "batch_contrastive_loss",
        nn.BatchContrastiveLoss,
        batch,
        compute_eager_loss,
        margin=CONTRASTIVE_MARGIN,
        mining_margin=NEGATIVE_MINING_MARGIN,
        positive_mining_margin=POSITIVE_MINING_MARGIN,
        squared=False,
        reduction="balanced_nonzero",
    )
    miner = "PairMarginMiner", POSITIVE_MINING_MARGIN, NEGATIVE_MINING_MARGIN
    problem.contenders.update(
        make_recipe_contenders(miner, ("ContrastiveLoss", 0.0, CONTRASTIVE_MARGIN), is_euclidean=True)
    )
    return problem


def _make_grid_batch(shape: tuple[int, ...], dtype: torch.dtype, class_count: int | None) -> tuple[Tensor, Tensor]:
    """Return a batch whose squared distances are exact in float32, so that rounding cannot change what is mined."""
    embeddings, labels = make_clustered_embeddings(shape[0], shape[1], dtype, class_count)
    return (embeddings * GRID_RESOLUTION).round() / GRID_RESOLUTION, labels


def _make_batch_problem(
    loss_name: str,
    module: type,
    batch: tuple[Tensor, Tensor],
    eager_loss: Callable[..., Tensor],
    peer: Contender | None = None,
    **options: Any,
) -> BenchmarkProblem:
    embeddings, labels = batch
    inputs = {"embeddings": embeddings.requires_grad_(), "labels": labels}
    lower_bound = lower_bounds.make_all_pairs_bound(embeddings, embeddings)
    problem = make_problem(loss_name, module, inputs, eager_loss, lower_bound, **options)
    return problem._replace(contenders=problem.contenders | ({METRIC_LEARNING_PEER: peer} if peer else {}))


def make_pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (rows, rows) masks of positive pairs, without the diagonal, and of negative pairs."""
    is_same_class = labels[:, None] == labels
    return is_same_class & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device), ~is_same_class


def _get_max_positive_count(row_count: int, class_count: int | None) -> int:
    return max(1, cdiv(row_count, get_class_count(row_count, class_count)) - 1)


def _gather_triplet_distances(
    embeddings: Tensor, labels: Tensor, max_positive_count: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the anchor-positive and anchor-negative distances, and the mask of each.

    They broadcast to (anchors, `max_positive_count`, rows), which avoids a tensor of rows cubed.
    """
    distances, (is_positive, is_negative) = compute_distance_matrix(embeddings, embeddings), make_pair_masks(labels)
    is_valid, index = is_positive.float().topk(min(max_positive_count, len(labels)))
    return distances.gather(1, index)[..., None], distances[:, None], is_valid.bool()[..., None], is_negative[:, None]


def _compute_peer_triplet_loss(triplets: str, embeddings: Tensor, labels: Tensor) -> Tensor:
    miner, loss = _make_peer_triplet_modules()
    return loss(embeddings, labels, miner(embeddings, labels) if triplets == "semihard" else None)


@cache
def _make_peer_triplet_modules() -> tuple[torch.nn.Module, torch.nn.Module]:
    from pytorch_metric_learning import distances, losses, miners

    options = {"margin": MARGIN, "distance": distances.LpDistance(normalize_embeddings=False)}
    return miners.TripletMarginMiner(type_of_triplets="semihard", **options), losses.TripletMarginLoss(**options)


@cache
def make_peer_supcon_loss(temperature: float) -> torch.nn.Module:
    from pytorch_metric_learning import losses

    return losses.SupConLoss(temperature=temperature)
