"""The benchmark's cases, with one module for each family of losses.

To add a loss, write its builder in its family's module under `@FAMILY.add()`. The loss then gets the family's shared
cases, and a case name can request it at any shape. A new family must also be added to `FAMILIES` below.

family.py               `Family`: registers builders and their case names
inputs.py               synthetic inputs
labeled_batch.py        a labeled batch with an optional memory bank
lower_bounds.py         the minimum work that a loss needs
problems.py             assembles the usual contenders and reference result
recipes.py              contenders for a pytorch-metric-learning miner and loss
sweep.py                the shapes of the preset sweep
cross_entropy.py        cross-entropy, focal loss and token statistics on logits
elementwise.py          binary cross-entropy, sigmoid focal loss and MSE
batch_hard.py           batch-hard mining and its triplet loss
all_pairs.py            batch-all, semi-hard, batch contrastive and SupCon
similarity.py           multi-similarity, circle and NT-Xent
given_pairs.py          triplet margin and contrastive loss on given rows
info_nce.py             InfoNCE
margin_softmax.py       ArcFace
sigmoid_contrastive.py  SigLIP
head.py                 cross-entropy and token statistics fused with the LM head
distillation.py         distillation on logits, and fused with both LM heads
training_step.py        forward and backward of a complete model
"""

import importlib.util

from fusedloss.perf.cases import (
    all_pairs,
    batch_hard,
    cross_entropy,
    distillation,
    elementwise,
    given_pairs,
    head,
    info_nce,
    margin_softmax,
    sigmoid_contrastive,
    similarity,
    training_step,
)
from fusedloss.perf.cases.family import CaseGroup

FAMILIES = [
    cross_entropy.FAMILY,
    elementwise.FAMILY,
    batch_hard.FAMILY,
    all_pairs.FAMILY,
    similarity.FAMILY,
    given_pairs.FAMILY,
    info_nce.FAMILY,
    margin_softmax.FAMILY,
    sigmoid_contrastive.FAMILY,
    head.FAMILY,
    distillation.LOGITS_FAMILY,
    distillation.HEAD_FAMILY,
]
if importlib.util.find_spec("transformers"):
    FAMILIES.append(training_step.FAMILY)

BUILDERS = {loss: build for family in FAMILIES for loss, build in family.builders.items()}
AXES = {loss: family.axes for family in FAMILIES for loss in family.builders}


def list_case_names(group: CaseGroup) -> list[str]:
    return [name for family in FAMILIES for name in family.list_case_names(group)]
