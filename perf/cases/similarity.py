"""Cases for multi-similarity, circle loss and NT-Xent.

With the option `references`, candidates come from a memory bank of that many rows.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss
from fusedloss import nn, reference
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.all_pairs import make_pair_masks
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.labeled_batch import (
    BANK_INPUTS,
    accept_positional_bank,
    detach_to_float64,
    make_labeled_batch,
)
from fusedloss.perf.cases.problems import METRIC_LEARNING_PEER
from fusedloss.perf.cases.recipes import make_recipe_contenders
from fusedloss.perf.harness.case import FUSEDLOSS, MODULE, BenchmarkProblem, Contender, LossAndGradients

ALPHA, BETA, BASE, MINING_MARGIN = 2.0, 50.0, 0.5, 0.1
CIRCLE_MARGIN, GAMMA, CIRCLE_MINING_MARGIN = 0.4, 80.0, 0.101
TEMPERATURE = 0.07

FAMILY = Family(
    axes=("batch", "dimension"),
    standard=["256,4096x512/float32", "64x512/float32/references=55000"],
    cpu=["8x20/float32/references=24"],
    small_calls=["256x512/float32"],
    sweep=sweep.LABELED_BATCH,
)


@FAMILY.add(standard=["4096x512/float32/mined"])
def multi_similarity_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, references: int = 0, classes: int | None = None, mined: bool = False
) -> BenchmarkProblem:
    def compute_eager_loss(*inputs: Tensor) -> Tensor:
        cosines, is_positive, is_negative = _compute_similarities(*inputs)
        if mined:
            is_positive, is_negative = _mine_pairs(cosines, is_positive, is_negative, MINING_MARGIN)
        positive_lse = _masked_logsumexp(-ALPHA * (cosines - BASE), is_positive)
        negative_lse = _masked_logsumexp(BETA * (cosines - BASE), is_negative)
        return (F.softplus(positive_lse) / ALPHA + F.softplus(negative_lse) / BETA).mean()

    def compute_peer_loss(embeddings: Tensor, labels: Tensor, *bank: Tensor) -> Tensor:
        pairs = _make_peer_miner()(embeddings, labels, None, *bank) if mined else None
        return _make_peer_multi_similarity_loss()(embeddings, labels, pairs, *bank) / len(embeddings)

    options = {"alpha": ALPHA, "beta": BETA, "base": BASE, "mining_margin": MINING_MARGIN if mined else None}
    inputs = make_labeled_batch(shape, dtype, references, classes)
    return _make_similarity_problem(
        "multi_similarity_loss", nn.MultiSimilarityLoss, inputs, compute_eager_loss, compute_peer_loss, **options
    )


@FAMILY.add(standard=["4096x512/float32/mined"])
def circle_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, references: int = 0, classes: int | None = None, mined: bool = False
) -> BenchmarkProblem:
    def compute_eager_loss(*inputs: Tensor) -> Tensor:
        cosines, is_positive, is_negative = _compute_similarities(*inputs)
        if mined:
            is_positive, is_negative = _mine_pairs(cosines, is_positive, is_negative, CIRCLE_MINING_MARGIN)
        error = torch.where(is_positive, 1 - cosines, cosines)
        logits = GAMMA * (error.detach() + CIRCLE_MARGIN).relu() * (error - CIRCLE_MARGIN)
        terms = F.softplus(_masked_logsumexp(logits, is_positive) + _masked_logsumexp(logits, is_negative))
        return terms.sum() / (terms > 0).sum()

    inputs = make_labeled_batch(shape, dtype, references, classes)
    if mined:  # cosines become multiples of 2 / dimension, so that rounding cannot change which pairs are mined
        inputs = {name: tensor.sign() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    loss_spec = "CircleLoss", CIRCLE_MARGIN, GAMMA
    peer_loss = partial(_compute_unmined_peer_loss, loss_spec)
    options = {"margin": CIRCLE_MARGIN, "gamma": GAMMA, "mining_margin": CIRCLE_MINING_MARGIN if mined else None}
    problem = _make_similarity_problem("circle_loss", nn.CircleLoss, inputs, compute_eager_loss, peer_loss, **options)
    if mined:
        miner_spec = "MultiSimilarityMiner", CIRCLE_MINING_MARGIN
        problem.contenders.update(make_recipe_contenders(miner_spec, loss_spec, is_euclidean=False))
    return problem


@FAMILY.add()
def nt_xent_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, references: int = 0, classes: int | None = None
) -> BenchmarkProblem:
    def compute_eager_loss(*inputs: Tensor) -> Tensor:
        cosines, is_positive, is_negative = _compute_similarities(*inputs)
        terms = F.softplus(_masked_logsumexp(cosines / TEMPERATURE, is_negative)[:, None] - cosines / TEMPERATURE)
        return terms.where(is_positive, 0).sum() / is_positive.sum()

    inputs = make_labeled_batch(shape, dtype, references, classes)
    peer_loss = partial(_compute_unmined_peer_loss, ("NTXentLoss", TEMPERATURE))
    return _make_similarity_problem(
        "nt_xent_loss", nn.NTXentLoss, inputs, compute_eager_loss, peer_loss, temperature=TEMPERATURE
    )


def _make_similarity_problem(
    loss_name: str,
    module: type,
    inputs: dict[str, Tensor],
    eager_loss: Callable[..., Tensor],
    peer_loss: Callable[..., Tensor],
    **options: Any,
) -> BenchmarkProblem:
    def compute_expected() -> LossAndGradients:
        float64_inputs = detach_to_float64(inputs)
        leaf = float64_inputs["embeddings"].requires_grad_()
        loss = getattr(reference, loss_name)(**float64_inputs, **options)
        return {"loss": loss.detach(), "embeddings": torch.autograd.grad(loss, leaf)[0]}

    contenders = {
        FUSEDLOSS: Contender(accept_positional_bank(getattr(fusedloss, loss_name), **options)),
        MODULE: Contender(module(**options)),
        "eager": Contender(eager_loss),
        "torch.compile": Contender(eager_loss, is_compiled=True),
        METRIC_LEARNING_PEER: Contender(peer_loss),
    }
    anchors = inputs["embeddings"].requires_grad_()
    lower_bound = lower_bounds.make_all_pairs_bound(anchors, inputs.get("ref_embeddings", anchors))
    return BenchmarkProblem(inputs, contenders, lower_bound, compute_expected, unbatched_inputs=BANK_INPUTS)


def _compute_similarities(
    embeddings: Tensor, labels: Tensor, ref_embeddings: Tensor | None = None, ref_labels: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cosine similarities, the mask of positive pairs and the mask of negative pairs."""
    normalized = F.normalize(embeddings)
    if ref_embeddings is None or ref_labels is None:
        return normalized @ normalized.T, *make_pair_masks(labels)
    is_same_class = labels[:, None] == ref_labels
    return normalized @ F.normalize(ref_embeddings).T, is_same_class, ~is_same_class


def _mine_pairs(cosines: Tensor, is_positive: Tensor, is_negative: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Return the two masks, restricted to the pairs that the multi-similarity miner selects."""
    min_positive = cosines.where(is_positive, torch.inf).amin(1, True)
    max_negative = cosines.where(is_negative, -torch.inf).amax(1, True)
    return is_positive & (cosines - margin < max_negative), is_negative & (cosines + margin > min_positive)


def _masked_logsumexp(logits: Tensor, mask: Tensor) -> Tensor:
    return logits.where(mask, -1e4).logsumexp(1)  # -inf would make an empty row's gradient NaN


def _compute_unmined_peer_loss(loss_spec: tuple[Any, ...], embeddings: Tensor, labels: Tensor, *bank: Tensor) -> Tensor:
    """Compute the peer's loss over all pairs. `loss_spec` is its class name, then its constructor's arguments."""
    return _make_peer_loss(*loss_spec)(embeddings, labels, None, *bank)


@cache
def _make_peer_loss(name: str, *options: float) -> torch.nn.Module:
    from pytorch_metric_learning import losses

    return getattr(losses, name)(*options)


@cache
def _make_peer_multi_similarity_loss() -> torch.nn.Module:
    """Return a loss that sums over anchors.

    `MeanReducer` omits anchors with no pairs, whereas fusedloss's `reduction="mean"` counts them.
    """
    from pytorch_metric_learning import losses, reducers

    return losses.MultiSimilarityLoss(ALPHA, BETA, BASE, reducer=reducers.SumReducer())


@cache
def _make_peer_miner() -> torch.nn.Module:
    from pytorch_metric_learning import miners

    return miners.MultiSimilarityMiner(MINING_MARGIN)
