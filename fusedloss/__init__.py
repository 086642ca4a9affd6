"""Fast, memory-efficient PyTorch loss functions as Triton kernels.

functional/      the public functions, which this module exports: argument checks, then one call into autograd
nn.py            each loss as a `torch.nn.Module`
memory_bank.py   `MemoryBank`, a queue of embeddings from earlier steps
pair_loss.py     `PairLoss`, which builds an all-pairs loss from a user's per-anchor loss function
types.py         the values of string options, and `LinearHead`
stats.py         the statistics that some losses return
dispatch.py      the choice between the kernels and the eager fallback; `eager` and `NotFusedWarning`
reference/       the reference implementations in eager PyTorch, and the accuracy tolerance
flags.py         the check of boolean options
shift.py         the `shift` option
pairing.py       the checked arguments of a loss over a labeled batch
integrations/    adapters for training and embedding libraries
autograd/        a `torch.autograd.Function` for each loss family
kernels/         the Triton kernels and their launchers
perf/            the benchmark, `fusedloss-perf`
"""

from fusedloss import nn
from fusedloss.dispatch import NotFusedWarning, eager
from fusedloss.functional.all_pairs import (
    batch_all_triplet_loss,
    batch_contrastive_loss,
    semi_hard_triplet_loss,
    supcon_loss,
)
from fusedloss.functional.batch_hard import batch_hard_triplet_loss, mine_batch_hard
from fusedloss.functional.cross_entropy import cross_entropy, focal_loss
from fusedloss.functional.distillation import distillation_loss, linear_distillation_loss
from fusedloss.functional.elementwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    mse_loss,
    sigmoid_focal_loss,
)
from fusedloss.functional.given_pairs import contrastive_loss, triplet_margin_loss
from fusedloss.functional.head import linear_cross_entropy, linear_token_stats
from fusedloss.functional.info_nce import info_nce_loss
from fusedloss.functional.margin_softmax import margin_softmax_loss
from fusedloss.functional.sigmoid_contrastive import sigmoid_contrastive_loss
from fusedloss.functional.similarity import circle_loss, multi_similarity_loss, nt_xent_loss
from fusedloss.functional.token_stats import token_stats
from fusedloss.stats import BatchAllStats, DistillationStats, LossStats, TokenStats, TripletStats
from fusedloss.types import LinearHead

__all__ = [
    "BatchAllStats",
    "DistillationStats",
    "LinearHead",
    "LossStats",
    "NotFusedWarning",
    "TokenStats",
    "TripletStats",
    "batch_all_triplet_loss",
    "batch_contrastive_loss",
    "batch_hard_triplet_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "circle_loss",
    "contrastive_loss",
    "cross_entropy",
    "distillation_loss",
    "eager",
    "focal_loss",
    "info_nce_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "margin_softmax_loss",
    "mine_batch_hard",
    "mse_loss",
    "multi_similarity_loss",
    "nn",
    "nt_xent_loss",
    "semi_hard_triplet_loss",
    "sigmoid_contrastive_loss",
    "sigmoid_focal_loss",
    "supcon_loss",
    "token_stats",
    "triplet_margin_loss",
]
