"""Losses over all pairs or triplets of a labeled batch."""

from typing import Literal, overload

from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss import reference
from fusedloss.autograd.all_pairs import PairOperators
from fusedloss.dispatch import should_use_reference
from fusedloss.flags import check_flag
from fusedloss.functional.anchor_losses import apply_anchor_loss, apply_temperature_loss, check_optional_number
from fusedloss.functional.checks import check_choice, check_number, check_temperature
from fusedloss.functional.labeled_batch import check_pairing, get_reference_kwargs, sum_over_anchors
from fusedloss.kernels.all_pairs.losses import batch_all, contrastive, semi_hard, supcon
from fusedloss.pairing import Pairing
from fusedloss.stats import BatchAllStats
from fusedloss.types import (
    ANCHOR_REDUCTIONS,
    CONTRASTIVE_REDUCTIONS,
    PAIR_REDUCTIONS,
    TRIPLETS,
    AnchorReduction,
    ContrastiveReduction,
    Distance,
    PairReduction,
    Triplets,
)

_BATCH_ALL = PairOperators(batch_all.SPEC)
_CONTRASTIVE = PairOperators(contrastive.SPEC)
_SEMI_HARD = PairOperators(semi_hard.SPEC)
_SUPCON = [PairOperators(spec) for spec in supcon.SPECS]


@overload
def batch_all_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = ...,
    triplets: Triplets = ...,
    mining_margin: float | None = ...,
    reduction: PairReduction = ...,
    return_stats: Literal[False] = ...,
    distance: Distance = ...,
    normalize: bool = ...,
    ref_embeddings: Tensor | None = ...,
    ref_labels: Tensor | None = ...,
    ref_offset: int | None = ...,
    group: ProcessGroup | None = ...,
) -> Tensor: ...
@overload
def batch_all_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = ...,
    triplets: Triplets = ...,
    mining_margin: float | None = ...,
    reduction: PairReduction = ...,
    return_stats: Literal[True],
    distance: Distance = ...,
    normalize: bool = ...,
    ref_embeddings: Tensor | None = ...,
    ref_labels: Tensor | None = ...,
    ref_offset: int | None = ...,
    group: ProcessGroup | None = ...,
) -> tuple[Tensor, BatchAllStats]: ...
@overload
def batch_all_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = ...,
    triplets: Triplets = ...,
    mining_margin: float | None = ...,
    reduction: PairReduction = ...,
    return_stats: bool,
    distance: Distance = ...,
    normalize: bool = ...,
    ref_embeddings: Tensor | None = ...,
    ref_labels: Tensor | None = ...,
    ref_offset: int | None = ...,
    group: ProcessGroup | None = ...,
) -> Tensor | tuple[Tensor, BatchAllStats]: ...
def batch_all_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.3,
    triplets: Triplets = "all",
    mining_margin: float | None = None,
    reduction: PairReduction = "mean_nonzero",
    return_stats: bool = False,
    distance: Distance = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor | tuple[Tensor, BatchAllStats]:
    """Compute `max(0, d_ap - d_an + margin)` over all triplets, without materializing them.

    `d_ap` is the distance from an anchor to a positive, and `d_an` its distance to a negative.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        margin: at least 0.
        triplets: "all", "hard" (`d_an <= d_ap`) or "semihard" (`d_ap < d_an < d_ap + margin`). With a
            `mining_margin`, also "easy" (`d_an > d_ap + mining_margin`).
        mining_margin: if not None, "all", "hard" and "semihard" select only triplets with
            `d_an <= d_ap + mining_margin`. This replaces the upper bound of "semihard".
        reduction: "mean" (over the selected triplets), "mean_nonzero" (over nonzero terms) or "sum".
        return_stats: also return `BatchAllStats`.
        distance: "euclidean", "squared" or "cosine" (one minus the similarity).
        normalize: scale rows to unit length first.
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar, or with `return_stats` the pair `(loss, stats)`. A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[0.0], [2.0], [3.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.batch_all_triplet_loss(embeddings, labels, margin=0.5)
        tensor(1.5000)
    """
    pairing = check_pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    parameters, options = make_batch_all_arguments(margin, triplets, mining_margin, reduction, return_stats)

    if should_use_reference("batch_all_triplet_loss", embeddings, ref_embeddings):
        return reference.batch_all_triplet_loss(
            margin=margin,
            triplets=triplets,
            mining_margin=mining_margin,
            reduction=reduction,
            return_stats=return_stats,
            **get_reference_kwargs(pairing),
        )
    return _apply_batch_all(pairing, parameters, options, reduction)


def semi_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.3,
    reduction: PairReduction = "mean",
    distance: Distance = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute FaceNet's triplet loss: `max(0, d_ap - d_an + margin)` for each ordered positive pair.

    The negative is the nearest one that is farther from the anchor than the positive. If there is none, it is the
    farthest negative.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        margin: how much farther than the positive the negative should be.
        reduction: "mean" (over positive pairs that have a negative), "mean_nonzero" (over nonzero terms) or "sum".
        distance: "euclidean", "squared" or "cosine" (one minus the similarity).
        normalize: scale rows to unit length first.
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar. A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[0.0], [2.0], [3.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.semi_hard_triplet_loss(embeddings, labels, margin=0.5)
        tensor(0.7500)
    """
    pairing = check_pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    parameters, options = make_semi_hard_arguments(margin, reduction)

    if should_use_reference("semi_hard_triplet_loss", embeddings, ref_embeddings):
        return reference.semi_hard_triplet_loss(margin=margin, reduction=reduction, **get_reference_kwargs(pairing))
    loss, _ = apply_anchor_loss(_SEMI_HARD, pairing, parameters, options, reduction)
    return loss


def batch_contrastive_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 1.0,
    positive_margin: float = 0.0,
    mining_margin: float | None = None,
    positive_mining_margin: float | None = None,
    squared: bool = True,
    reduction: ContrastiveReduction = "balanced",
    distance: Distance = "euclidean",
    normalize: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute the contrastive loss over all ordered pairs.

    At distance `d`, the term is `max(0, d - positive_margin)` if the labels are equal, else `max(0, margin - d)`.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        margin: the distance above which a negative pair has zero loss.
        positive_margin: the distance below which a positive pair has zero loss.
        mining_margin: select only the negative pairs with `d < mining_margin`. None selects all.
        positive_mining_margin: select only the positive pairs with `d > positive_mining_margin`. None selects all.
        squared: square both terms.
        reduction: "balanced" (the mean over positive pairs plus the mean over negative pairs), "balanced_nonzero"
            (the same over nonzero terms), "mean" or "sum". A mean counts only selected pairs.
        distance: "euclidean", "squared" or "cosine" (one minus the similarity).
        normalize: scale rows to unit length first.
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar. A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[0.0], [2.0], [3.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.batch_contrastive_loss(embeddings, labels, margin=2.0)
        tensor(4.5000)
    """
    pairing = check_pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
    parameters, options = make_contrastive_arguments(
        margin, positive_margin, mining_margin, positive_mining_margin, squared, reduction
    )

    if should_use_reference("batch_contrastive_loss", embeddings, ref_embeddings):
        return reference.batch_contrastive_loss(
            margin=margin,
            positive_margin=positive_margin,
            mining_margin=mining_margin,
            positive_mining_margin=positive_mining_margin,
            squared=squared,
            reduction=reduction,
            **get_reference_kwargs(pairing),
        )
    loss, _ = apply_anchor_loss(_CONTRASTIVE, pairing, parameters, options, reduction)
    return loss


def supcon_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.1,
    reduction: AnchorReduction = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute the supervised contrastive loss.

    An anchor's term is the mean over its positives of `-log softmax(similarity / temperature)`. The softmax is over its
    cosine similarities to all other rows. Anchors with no positive are excluded.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        temperature: above 0. A number, or a tensor of one element, which may be learned.
        reduction: "mean", "mean_nonzero" (over nonzero terms), "sum" or "none".
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar, or `(B,)` for "none", with 0 for excluded anchors. A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.supcon_loss(embeddings, labels, temperature=1.0)
        tensor(0.3133)
    """
    pairing = check_pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    check_choice("reduction", reduction, ANCHOR_REDUCTIONS)
    temperature = check_temperature(temperature, embeddings)

    if should_use_reference("supcon_loss", embeddings, ref_embeddings):
        return reference.supcon_loss(
            temperature=temperature, reduction=reduction, **get_reference_kwargs(pairing, "distance", "normalize")
        )
    return apply_temperature_loss(_SUPCON, pairing, temperature, reduction)


def make_batch_all_arguments(
    margin: float, triplets: str, mining_margin: float | None, reduction: str, return_stats: bool
) -> tuple[batch_all.BatchAllParameters, batch_all.BatchAllOptions]:
    """Check the arguments of `batch_all_triplet_loss`, and return them as the kernels' parameters and options."""
    check_choice("triplets", triplets, TRIPLETS)
    check_choice("reduction", reduction, PAIR_REDUCTIONS)
    if triplets == "easy" and mining_margin is None:
        raise ValueError("triplets is 'easy', which requires a mining_margin, but mining_margin is None")
    parameters = batch_all.BatchAllParameters(
        margin=check_number("margin", margin, 0), mining_margin=check_optional_number("mining_margin", mining_margin)
    )
    options = batch_all.BatchAllOptions(
        triplets=triplets,
        count_nonzero=reduction == "mean_nonzero",
        compute_stats=check_flag("return_stats", return_stats),
    )
    return parameters, options


def make_semi_hard_arguments(
    margin: float, reduction: str
) -> tuple[semi_hard.SemiHardParameters, semi_hard.SemiHardOptions]:
    """Check the arguments of `semi_hard_triplet_loss`, and return them as the kernels' parameters and options."""
    check_choice("reduction", reduction, PAIR_REDUCTIONS)
    parameters = semi_hard.SemiHardParameters(margin=check_number("margin", margin))
    options = semi_hard.SemiHardOptions(count_nonzero=reduction == "mean_nonzero")
    return parameters, options


def make_contrastive_arguments(
    margin: float,
    positive_margin: float,
    mining_margin: float | None,
    positive_mining_margin: float | None,
    squared: bool,
    reduction: str,
) -> tuple[contrastive.ContrastiveParameters, contrastive.ContrastiveOptions]:
    """Check the arguments of `batch_contrastive_loss`, and return them as the kernels' parameters and options."""
    check_choice("reduction", reduction, CONTRASTIVE_REDUCTIONS)
    parameters = contrastive.ContrastiveParameters(
        margin=check_number("margin", margin),
        positive_margin=check_number("positive_margin", positive_margin),
        mining_margin=check_optional_number("mining_margin", mining_margin),
        positive_mining_margin=check_optional_number("positive_mining_margin", positive_mining_margin),
    )
    options = contrastive.ContrastiveOptions(
        squared=check_flag("squared", squared),
        balanced=reduction.startswith("balanced"),
        count_nonzero=reduction == "balanced_nonzero",
    )
    return parameters, options


def _apply_batch_all(
    pairing: Pairing, parameters: batch_all.BatchAllParameters, options: batch_all.BatchAllOptions, reduction: str
) -> Tensor | tuple[Tensor, BatchAllStats]:
    """Run the kernels, and reduce their table to `BatchAllStats` if `options.compute_stats`."""
    loss, table = apply_anchor_loss(_BATCH_ALL, pairing, parameters, options, reduction)
    if not options.compute_stats:
        return loss
    sums = batch_all.BatchAllSums(*sum_over_anchors(table, pairing.group))
    denominator = sums.selected_count.clamp_min(1)
    return loss, BatchAllStats(
        valid=sums.selected_count.long(),
        active=sums.active_count.long(),
        positive_distance=(sums.positive_distance / denominator).float(),
        negative_distance=(sums.negative_distance / denominator).float(),
        easy=(sums.triplet_count - sums.semihard_count - sums.hard_count).long(),
        semihard=sums.semihard_count.long(),
        hard=sums.hard_count.long(),
    )
