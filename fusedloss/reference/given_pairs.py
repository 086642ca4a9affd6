"""Reference implementations of the losses on pairs and triplets that the caller has chosen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.flags import check_flag
from fusedloss.reference.common import apply_reduction, row_distances, upcast


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    *,
    distance: str = "euclidean",
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Compute `fusedloss.triplet_margin_loss` in eager PyTorch."""
    check_flag("swap", swap)
    anchor, positive, negative = upcast(anchor, positive, negative)
    d_an = row_distances(anchor, negative, distance)
    if swap:
        d_an = torch.minimum(d_an, row_distances(positive, negative, distance))
    return apply_reduction(F.relu(row_distances(anchor, positive, distance) - d_an + margin), reduction)


def contrastive_loss(
    x1: Tensor,
    x2: Tensor,
    similar: Tensor,
    *,
    margin: float = 1.0,
    squared: bool = True,
    distance: str = "euclidean",
    reduction: str = "mean",
) -> Tensor:
    """Compute `fusedloss.contrastive_loss` in eager PyTorch."""
    check_flag("squared", squared)
    x1, x2 = upcast(x1, x2)
    distances = row_distances(x1, x2, distance)
    if similar.dim() > distances.dim():
        similar = similar.squeeze(-1)
    terms = distances.where(similar.bool(), F.relu(margin - distances))
    return apply_reduction(terms.square() if squared else terms, reduction)
