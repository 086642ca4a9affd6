"""The types of the losses' arguments: the values of string options, and `LinearHead`."""

from typing import Literal, NamedTuple, get_args

from torch import Tensor

Reduction = Literal["mean", "sum", "none"]
AnchorReduction = Literal["mean", "mean_nonzero", "sum", "none"]  # for a loss with one term for each anchor
PairReduction = Literal["mean", "mean_nonzero", "sum"]  # for a loss with one term for each pair or triplet
ContrastiveReduction = Literal["balanced", "balanced_nonzero", "mean", "sum"]
Distance = Literal["euclidean", "squared", "cosine"]
LoneAnchors = Literal["skip", "zero"]  # for an anchor with no positive: see `batch_hard_triplet_loss`
Triplets = Literal["all", "hard", "semihard", "easy"]  # the triplets that `batch_all_triplet_loss` selects
Tail = Literal["exact", "8bit"]  # the precision of the low-probability classes in `linear_cross_entropy`

REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
ANCHOR_REDUCTIONS: tuple[AnchorReduction, ...] = get_args(AnchorReduction)
PAIR_REDUCTIONS: tuple[PairReduction, ...] = get_args(PairReduction)
CONTRASTIVE_REDUCTIONS: tuple[ContrastiveReduction, ...] = get_args(ContrastiveReduction)
DISTANCES: tuple[Distance, ...] = get_args(Distance)
LONE_ANCHORS: tuple[LoneAnchors, ...] = get_args(LoneAnchors)
TRIPLETS: tuple[Triplets, ...] = get_args(Triplets)
TAILS: tuple[Tail, ...] = get_args(Tail)


class LinearHead(NamedTuple):
    """An LM head: its logits are `F.linear(input, weight, bias)`, scaled and then capped."""

    weight: Tensor  # (V, D)
    bias: Tensor | None = None  # (V,)
    logit_scale: float = 1.0
    softcap: float | None = None  # replaces each scaled logit `z` by `softcap * tanh(z / softcap)`
