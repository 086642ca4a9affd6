"""Reference implementations of the losses in eager PyTorch, and the tolerance that the kernels must meet.

Each has the signature and results of its loss, and is the fallback where the kernels cannot run. They compute in
float32, or in float64 for float64 inputs, which gives the expected values in tests. They are written for readability:
they check only boolean options, `shift` and class indices, ignore options about memory and approximation, and may
synchronize with the device. They raise `ValueError` for a `group`.

accuracy.py             the error measure and its limit
common.py               precision, reductions, row blocks, label masks and row distances
cross_entropy.py        cross-entropy and focal loss
token_stats.py          per-token statistics of logits
head.py                 cross-entropy and token statistics with the LM head
divergence.py           the divergence between two softmaxes, without cancellation
distillation.py         the distillation losses
elementwise.py          binary cross-entropy, sigmoid focal loss and mean squared error
given_pairs.py          triplet and contrastive losses on matched rows
batch_hard.py           batch-hard triplet loss and its miner
distances.py            each anchor's distances to all candidates, for the next two files
all_pairs.py            batch-all and semi-hard triplet, batch contrastive and supervised contrastive losses
similarity.py           NT-Xent, multi-similarity and circle losses
info_nce.py             InfoNCE
sigmoid_contrastive.py  SigLIP
margin_softmax.py       ArcFace and CosFace
"""

from fusedloss.reference.accuracy import error_limit, relative_error
from fusedloss.reference.all_pairs import (
    batch_all_triplet_loss,
    batch_contrastive_loss,
    semi_hard_triplet_loss,
    supcon_loss,
)
from fusedloss.reference.batch_hard import batch_hard_triplet_loss, mine_batch_hard
from fusedloss.reference.common import row_distances, unit_rows
from fusedloss.reference.cross_entropy import cross_entropy, focal_loss
from fusedloss.reference.distillation import distillation_loss, linear_distillation_loss
from fusedloss.reference.elementwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    mse_loss,
    sigmoid_focal_loss,
)
from fusedloss.reference.given_pairs import contrastive_loss, triplet_margin_loss
from fusedloss.reference.head import linear_cross_entropy, linear_token_stats
from fusedloss.reference.info_nce import info_nce_loss
from fusedloss.reference.margin_softmax import margin_softmax_loss
from fusedloss.reference.sigmoid_contrastive import sigmoid_contrastive_loss
from fusedloss.reference.similarity import circle_loss, multi_similarity_loss, nt_xent_loss
from fusedloss.reference.token_stats import token_stats

__all__ = [
    "batch_all_triplet_loss",
    "batch_contrastive_loss",
    "batch_hard_triplet_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "circle_loss",
    "contrastive_loss",
    "cross_entropy",
    "distillation_loss",
    "error_limit",
    "focal_loss",
    "info_nce_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "margin_softmax_loss",
    "mine_batch_hard",
    "mse_loss",
    "multi_similarity_loss",
    "nt_xent_loss",
    "relative_error",
    "row_distances",
    "semi_hard_triplet_loss",
    "sigmoid_contrastive_loss",
    "sigmoid_focal_loss",
    "supcon_loss",
    "token_stats",
    "triplet_margin_loss",
    "unit_rows",
]
