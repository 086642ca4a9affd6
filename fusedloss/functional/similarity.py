"""Losses that weight all pairs of a labeled batch by exponentials of their cosine similarity, `s`."""

from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.all_pairs import PairOperators
from fusedloss.dispatch import should_use_reference
from fusedloss.functional.anchor_losses import apply_anchor_loss, apply_temperature_loss, check_optional_number
from fusedloss.functional.checks import check_choice, check_number, check_positive, check_temperature
from fusedloss.functional.labeled_batch import check_pairing, get_reference_kwargs
from fusedloss.kernels.all_pairs.losses import circle, multi_similarity, nt_xent
from fusedloss.reference import similarity as reference
from fusedloss.types import ANCHOR_REDUCTIONS, REDUCTIONS, AnchorReduction, Reduction

_CIRCLE = PairOperators(circle.SPEC)
_MULTI_SIMILARITY = PairOperators(multi_similarity.SPEC)
_NT_XENT = [PairOperators(spec) for spec in nt_xent.SPECS]


def multi_similarity_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    alpha: float = 2.0,
    beta: float = 50.0,
    base: float = 0.5,
    mining_margin: float | None = None,
    reduction: AnchorReduction = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute the multi-similarity loss of an anchor's cosine similarities `s` to positives `P` and negatives `N`.

    An anchor's term is `log1p(sum_P exp(-alpha * (s - base))) / alpha + log1p(sum_N exp(beta * (s - base))) / beta`.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        alpha: the scale of the positives' logits, above 0.
        beta: the scale of the negatives' logits, above 0.
        base: the similarity that positives should exceed and negatives stay below.
        mining_margin: select only the positives with `s - mining_margin < max_N s`, and the negatives with
            `s + mining_margin > min_P s`. None selects all pairs.
        reduction: "mean" (over all anchors), "mean_nonzero" (over those with a selected pair), "sum" or "none".
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar, or `(B,)` for "none". A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.multi_similarity_loss(embeddings, labels)
        tensor(0.1044)
    """
    pairing = check_pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    parameters, options = make_multi_similarity_arguments(alpha, beta, base, mining_margin, reduction)

    if should_use_reference("multi_similarity_loss", embeddings, ref_embeddings):
        return reference.multi_similarity_loss(
            alpha=alpha,
            beta=beta,
            base=base,
            mining_margin=mining_margin,
            reduction=reduction,
            **get_reference_kwargs(pairing, "distance", "normalize"),
        )
    loss, _ = apply_anchor_loss(_MULTI_SIMILARITY, pairing, parameters, options, reduction)
    return loss


def circle_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.4,
    gamma: float = 80.0,
    mining_margin: float | None = None,
    reduction: AnchorReduction = "mean_nonzero",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute the circle loss: for each anchor, the softplus of its positives' logsumexp plus its negatives' logsumexp.

    At cosine similarity `s`, a positive's logit is `-gamma * relu(1 + margin - s) * (s - 1 + margin)`, and a negative's
    is `gamma * relu(s + margin) * (s - margin)`. The `relu` factors have no gradient. An anchor without a positive or
    without a negative has zero loss.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        margin: positives should be more similar than `1 - margin`, and negatives less than `margin`.
        gamma: the logits' scale, above 0.
        mining_margin: select positives and negatives as in `multi_similarity_loss`. None selects all pairs.
        reduction: "mean_nonzero" (over the anchors with a positive and a negative), "mean" (over all), "sum" or "none".
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar, or `(B,)` for "none". A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.circle_loss(embeddings, labels, margin=0.5, gamma=2.0)
        tensor(0.3133)
    """
    pairing = check_pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    parameters, options = make_circle_arguments(margin, gamma, mining_margin, reduction)

    if should_use_reference("circle_loss", embeddings, ref_embeddings):
        return reference.circle_loss(
            margin=margin,
            gamma=gamma,
            mining_margin=mining_margin,
            reduction=reduction,
            **get_reference_kwargs(pairing, "distance", "normalize"),
        )
    loss, _ = apply_anchor_loss(_CIRCLE, pairing, parameters, options, reduction)
    return loss


def nt_xent_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.07,
    reduction: Reduction = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    ref_offset: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute NT-Xent: `-log softmax(similarity / temperature)` for each ordered positive pair.

    The softmax is over the cosine similarities of that pair and of the anchor's negatives. Unlike in `supcon_loss`,
    the anchor's other positives are excluded from it.

    Args:
        embeddings: `(B, D)`. Each row is an anchor.
        labels: `(B,)` or `(B, 1)`, of any real dtype.
        temperature: above 0. A number, or a tensor of one element, which may be learned.
        reduction: "mean" (over positive pairs), "sum" or "none".
        ref_embeddings: `(M, D)`. Positives and negatives come from these rows instead of the batch.
        ref_labels: `(M,)`, the labels of `ref_embeddings`.
        ref_offset: anchor `i` is row `(ref_offset + i) % M` of `ref_embeddings`, and is not paired with it.
        group: a process group. Positives and negatives come from all its ranks, as in `batch_hard_triplet_loss`.

    Returns:
        A float32 scalar, or for "none" the sum of each anchor's terms, as `(B,)`. A mean over no terms is 0.

    Example:
        >>> embeddings, labels = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 0, 1])
        >>> fusedloss.nt_xent_loss(embeddings, labels, temperature=1.0)
        tensor(0.3133)
    """
    pairing = check_pairing(embeddings, labels, "cosine", True, ref_embeddings, ref_labels, ref_offset, group)
    check_choice("reduction", reduction, REDUCTIONS)
    temperature = check_temperature(temperature, embeddings)

    if should_use_reference("nt_xent_loss", embeddings, ref_embeddings):
        return reference.nt_xent_loss(
            temperature=temperature, reduction=reduction, **get_reference_kwargs(pairing, "distance", "normalize")
        )
    return apply_temperature_loss(_NT_XENT, pairing, temperature, reduction)


def make_multi_similarity_arguments(
    alpha: float, beta: float, base: float, mining_margin: float | None, reduction: str
) -> tuple[multi_similarity.MultiSimilarityParameters, multi_similarity.MultiSimilarityOptions]:
    """Check the arguments of `multi_similarity_loss`, and return them as the kernels' parameters and options."""
    check_choice("reduction", reduction, ANCHOR_REDUCTIONS)
    parameters = multi_similarity.MultiSimilarityParameters(
        alpha=check_positive("alpha", alpha),
        beta=check_positive("beta", beta),
        base_distance=1 - check_number("base", base),
        mining_margin=0.0 if mining_margin is None else check_number("mining_margin", mining_margin),
    )
    options = multi_similarity.MultiSimilarityOptions(
        use_mining=mining_margin is not None, count_nonzero=reduction == "mean_nonzero"
    )
    return parameters, options


def make_circle_arguments(
    margin: float, gamma: float, mining_margin: float | None, reduction: str
) -> tuple[circle.CircleParameters, circle.CircleOptions]:
    """Check the arguments of `circle_loss`, and return them as the kernels' parameters and options."""
    check_choice("reduction", reduction, ANCHOR_REDUCTIONS)
    parameters = circle.CircleParameters(
        margin=check_number("margin", margin),
        gamma=check_positive("gamma", gamma),
        mining_margin=check_optional_number("mining_margin", mining_margin),
    )
    options = circle.CircleOptions(count_nonzero=reduction == "mean_nonzero")
    return parameters, options
