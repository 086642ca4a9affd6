"""Wrote the files in this directory, with fusedloss 0.4.0 on the import path. Never run it with another version.

It covers the classes that are new since 0.3.0, or have new options or a new layout. The other versions were torch 2.16
and pytorch-metric-learning 3.1.
"""

import copy
import warnings
from pathlib import Path

import torch

import fusedloss
from fusedloss import nn
from fusedloss.integrations import pytorch_metric_learning as library

warnings.simplefilter("error", fusedloss.NotFusedWarning)
torch.manual_seed(0)
first, second, third = (batch.clone() for batch in torch.randn(3, 8, 4))
labels = torch.tensor([0, 1, 2, 0, 1, 2, 2, 1])

SIZES = {"in_features": 4, "num_classes": 4}
MODULES = {  # the arguments of the constructor, and of one call
    "LinearCrossEntropyLoss": (SIZES | {"out_features": (2,), "bias": True}, (first[:4], labels.view(4, 2).clone())),
    "BatchAllTripletLoss": ({"margin": 0.7, "triplets": "semihard", "mining_margin": 0.4}, (first, labels)),
    "BatchContrastiveLoss": ({"margin": 3.0, "mining_margin": 2.0, "positive_mining_margin": 2.5}, (first, labels)),
    "CircleLoss": ({"gamma": 30.0, "mining_margin": 0.05}, (first, labels)),
    "InfoNCELoss": ({"temperature": 0.5, "false_negative_margin": -0.3, "hardness": 2.0}, (first, second)),
    "MarginSoftmaxLoss": (SIZES | {"ignore_index": 1, "label_smoothing": 0.1, "return_stats": True}, (first, labels)),
    "DistillationLoss": ({"num_classes": 3}, (first, second)),
    "LinearDistillationLoss": ({"num_classes": 3, "shift": 2}, (first, third[:4], second, third[4:], labels)),
}


def save_cases(file_name, cases):
    torch.save(cases, Path(__file__).with_name(file_name))


def write_modules():
    cases = {}
    for name, (options, inputs) in MODULES.items():
        module = getattr(nn, name)(**options)
        result = module(*inputs)
        loss = result[0] if isinstance(result, tuple) else result
        cases[name] = {"module": module, "inputs": inputs, "loss": loss.detach()}
    save_cases("modules.pt", cases)
    for name, case in cases.items():
        case.update(options=MODULES[name][0], state=case.pop("module").state_dict())
    save_cases("state_dicts.pt", cases)


def write_metric_learning():
    """A case's `miner`, if any, is called first. `loss` is the result of the next call, with `inputs`."""
    memory = library.CrossBatchMemory(library.ContrastiveLoss(), 4, 11, library.PairMarginMiner(0.4, 0.9))
    for batch in first, second:
        memory(batch, labels)
    pairings = {
        "triplet": (library.TripletMarginLoss(0.3), library.TripletMarginMiner(0.5, "semihard")),
        "triplet, batch-hard": (library.TripletMarginLoss(0.3), library.BatchHardMiner()),
        "contrastive": (library.ContrastiveLoss(0.2, 1.4), library.PairMarginMiner(0.4, 0.9)),
        "circle": (library.CircleLoss(0.25, 30), library.MultiSimilarityMiner(0.2)),
        "multi-similarity": (library.MultiSimilarityLoss(3, 20, 0.2), None),
        "supcon": (library.SupConLoss(0.3), None),
        "nt-xent": (library.NTXentLoss(0.5), None),
        "arcface": (library.ArcFaceLoss(5, 4, margin=0.3, scale=8), None),
        "cosface": (library.CosFaceLoss(5, 4, margin=0.2, scale=8), None),
        "normalized softmax": (library.NormalizedSoftmaxLoss(5, 4, temperature=0.2), None),
        "memory": (memory, None),
    }
    cases = {}
    for name, (loss, miner) in pairings.items():
        value = copy.deepcopy(loss)(third, labels, miner(third, labels) if miner else None).detach()
        cases[name] = {"module": loss, "miner": miner, "inputs": (third, labels), "loss": value}
    assert {type(case[key]).__name__ for case in cases.values() for key in ("module", "miner")} >= set(library.__all__)
    save_cases("metric_learning.pt", cases)


write_modules()
write_metric_learning()
