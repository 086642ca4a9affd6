"""The record of the arguments that all losses over a labeled batch share."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup


class Pairing(NamedTuple):
    """The checked arguments. Field names equal the public parameter names, so they can be passed as keywords.

    `fusedloss.batch_hard_triplet_loss` documents them. `check_pairing` also sets `normalize` for the cosine distance.
    """

    embeddings: Tensor
    labels: Tensor
    distance: str
    normalize: bool
    ref_embeddings: Tensor | None
    ref_labels: Tensor | None
    ref_offset: int | None
    group: ProcessGroup | None
