"""Wrote the files in this directory, with fusedloss 0.3.0 on the import path. Never run it with another version.

The other versions were torch 2.13, transformers 5.17, sentence-transformers 6.0.1 and pytorch-metric-learning 2.9.
"""

import copy
import functools
import warnings
from pathlib import Path

import torch
from models_0_3_0 import CausalLM, MaskedLM, SentenceEncoder, Seq2SeqLM
from pytorch_metric_learning import distances, reducers, regularizers

import fusedloss
from fusedloss import nn
from fusedloss.integrations import pytorch_metric_learning as metric_learning
from fusedloss.integrations import sentence_transformers as sentence_losses
from fusedloss.integrations.transformers import patch_causal_lm, patch_masked_lm, patch_seq2seq_lm
from fusedloss.types import LinearHead

warnings.simplefilter("error", fusedloss.NotFusedWarning)
torch.manual_seed(0)
first, second, third = (batch.clone() for batch in torch.randn(3, 8, 4))
probabilities, weight = torch.rand(8, 4), torch.rand(4) + 0.5
labels = torch.tensor([0, 1, 2, 0, 1, 2, 3, 3])
lone_labels = torch.tensor([0, 1, 2, 0, 1, 0, 3, 1])  # classes 2 and 3 have one row each
head = LinearHead(torch.randn(4, 4), torch.randn(4), logit_scale=0.5, softcap=2.0)


def save_cases(file_name, cases):
    torch.save(cases, Path(__file__).with_name(file_name))


def record_call(module, *inputs):
    result = module(*inputs)
    loss = result["loss"] if isinstance(result, dict) else result[0] if isinstance(result, tuple) else result
    return {"module": module, "inputs": inputs, "loss": loss.detach()}


def make_parameter(value):
    return torch.nn.Parameter(torch.tensor(value))


SOFTMAX = {"ignore_index": 1, "reduction": "sum", "label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 2.0}
PAIRING = {"margin": 0.7, "reduction": "sum", "distance": "squared", "normalize": True}
DISTILLATION = {"beta": 0.3, "temperature": 2.0, "hard_weight": 0.2, "ignore_index": 1, "reduction": "sum"}
SIZES = {"in_features": 4, "num_classes": 4}
MODULES = {  # the arguments of the constructor, and of one call
    "CrossEntropyLoss": (SOFTMAX | {"weight": weight, "z_loss": 0.1, "inplace_backward": True}, (first, labels)),
    "FocalLoss": ({"weight": weight, "gamma": 1.5, "ignore_index": 1, "reduction": "none"}, (first, labels)),
    "LinearCrossEntropyLoss": (
        SOFTMAX
        | SIZES
        | {"bias": True, "weight": weight, "z_loss": 0.1, "shift": True, "workspace_mib": 64, "return_stats": True},
        (first, labels),
    ),
    "BCEWithLogitsLoss": ({"weight": weight, "pos_weight": 2 * weight, "reduction": "sum"}, (first, probabilities)),
    "BCELoss": ({"weight": weight, "reduction": "sum"}, (first.sigmoid(), probabilities)),
    "SigmoidFocalLoss": ({"alpha": 0.4, "gamma": 1.5, "reduction": "mean"}, (first, probabilities)),
    "MSELoss": ({"reduction": "sum"}, (first, second)),
    "BatchHardTripletLoss": (PAIRING | {"soft": True, "lone_anchors": "zero", "return_stats": True}, (first, labels)),
    "BatchAllTripletLoss": (PAIRING | {"triplets": "semihard", "return_stats": True}, (first, labels)),
    "SemiHardTripletLoss": (PAIRING, (first, labels)),
    "BatchContrastiveLoss": (PAIRING | {"positive_margin": 0.1, "squared": False}, (first, labels)),
    "SupConLoss": ({"temperature": make_parameter(0.3), "reduction": "sum"}, (first, labels)),
    "NTXentLoss": ({"temperature": torch.tensor(0.4), "reduction": "sum"}, (first, labels)),
    "MultiSimilarityLoss": (
        {"alpha": 3.0, "beta": 20.0, "base": 0.2, "mining_margin": 0.2, "reduction": "mean"},
        (first, lone_labels),
    ),
    "CircleLoss": ({"margin": 0.25, "gamma": 30.0, "reduction": "mean"}, (first, lone_labels)),
    "TripletMarginLoss": (
        {"margin": 0.7, "distance": "cosine", "swap": True, "reduction": "sum"},
        (first, second, third),
    ),
    "ContrastiveLoss": (
        {"margin": 1.5, "squared": False, "distance": "cosine", "reduction": "sum"},
        (first, second, labels < 2),
    ),
    "InfoNCELoss": (
        {"temperature": make_parameter(0.7), "normalize": False, "symmetric": True, "reduction": "sum"},
        (first, second),
    ),
    "MarginSoftmaxLoss": (
        SIZES | {"scale": 8.0, "arc_margin": 0.3, "cos_margin": 0.1, "reduction": "sum", "workspace_mib": 64},
        (first, labels),
    ),
    "SigmoidContrastiveLoss": (
        {"logit_scale": make_parameter(3.0), "logit_bias": torch.tensor(-2.0), "normalize": False, "reduction": "sum"},
        (first, second),
    ),
    "DistillationLoss": (DISTILLATION, (first, second, labels)),
    "LinearDistillationLoss": (
        DISTILLATION | {"shift": True, "workspace_mib": 64, "return_stats": True},
        (first, head.weight, second, torch.randn(4, 4), labels),
    ),
}


def write_modules():
    assert set(MODULES) == {name for name in vars(nn) if name.endswith("Loss") and not name.startswith("_")}
    cases = {name: record_call(getattr(nn, name)(**options), *inputs) for name, (options, inputs) in MODULES.items()}
    save_cases("modules.pt", cases)
    for name, case in cases.items():
        case.update(options=MODULES[name][0], state=case.pop("module").state_dict())
    save_cases("state_dicts.pt", cases)


def write_memory_banks():
    """`references` is the result of the next call, with `inputs`."""
    cases = {}
    for name, size, bank_labels in ("partly filled", 20, labels), ("wrapped", 11, labels), ("float", 11, labels / 2):
        bank = nn.MemoryBank(size, 4)
        bank(first, bank_labels)
        if size == 11:
            bank(second, bank_labels)
        inputs = third, bank_labels.flip(0)
        references = copy.deepcopy(bank)(*inputs)
        cases[name] = {"module": bank, "state": bank.state_dict(), "inputs": inputs, "references": references}
    save_cases("memory_banks.pt", cases)


def write_named_tuples():
    """`fields` has each tuple's values by name."""
    values = [
        head,
        fusedloss.linear_token_stats(first, head.weight, labels),
        fusedloss.linear_cross_entropy(first, head.weight, labels, return_stats=True)[1],
        fusedloss.linear_distillation_loss(first, head, second, head.weight, return_stats=True)[1],
        fusedloss.batch_hard_triplet_loss(first, labels, return_stats=True)[1],
        fusedloss.batch_all_triplet_loss(first, labels, return_stats=True)[1],
    ]
    save_cases("named_tuples.pt", {type(each).__name__: {"value": each, "fields": each._asdict()} for each in values})


def write_patched_models():
    cases = {}
    for model_class, patch in (CausalLM, patch_causal_lm), (Seq2SeqLM, patch_seq2seq_lm), (MaskedLM, patch_masked_lm):
        for variant in "plain", "wrapped":
            model = model_class()
            if variant == "wrapped":
                model.forward = functools.partial(model_class.forward, model)  # the patch wraps this too
            patch(model, label_smoothing=0.2, z_loss=0.1, workspace_mib=64, return_logits=False)
            cases[f"{model_class.__name__}, {variant}"] = record_call(model, labels[None], lone_labels[None])
    save_cases("patched.pt", cases)


def write_sentence_transformers():
    cosine = sentence_losses.BatchHardTripletLossDistanceFunction.cosine_distance
    ranking = {"scale": 5.0, "directions": ("query_to_doc", "doc_to_query")}
    options = {
        "BatchAllTripletLoss": {"distance_metric": cosine, "margin": 0.7},
        "BatchHardSoftMarginTripletLoss": {"distance_metric": cosine},
        "BatchHardTripletLoss": {"distance_metric": cosine, "margin": 0.7},
        "BatchSemiHardTripletLoss": {"distance_metric": cosine, "margin": 0.7},
        "CachedMultipleNegativesRankingLoss": ranking | {"mini_batch_size": 3},
        "MultipleNegativesRankingLoss": ranking,
    }
    assert set(options) == {name for name in sentence_losses.__all__ if name.endswith("Loss")}
    columns = [{"input_ids": ids} for ids in torch.arange(16).view(2, 8, 1)]
    cases = {}
    for name in options:
        loss = getattr(sentence_losses, name)(SentenceEncoder(), **options[name])
        cases[name] = record_call(loss, columns, lone_labels) | {"options": options[name], "state": loss.state_dict()}
    save_cases("sentence_transformers.pt", cases)


def write_metric_learning():
    """A case's `miner`, if any, is called first. `loss` is the result of the next call, with `inputs`."""
    library, mean = metric_learning, reducers.MeanReducer
    hard_miner, similarity_miner = library.BatchHardMiner(), library.MultiSimilarityMiner(0.2)
    cosine_miner = library.BatchHardMiner(distance=distances.CosineSimilarity())
    pairings = {
        "triplet": (library.TripletMarginLoss(), None),
        "triplet, mined": (library.TripletMarginLoss(0.3, swap=True, smooth_loss=True), hard_miner),
        "triplet, cosine": (library.TripletMarginLoss(distance=distances.CosineSimilarity()), cosine_miner),
        "contrastive": (library.ContrastiveLoss(0.2, 1.4), None),
        "contrastive, squared": (library.ContrastiveLoss(distance=distances.LpDistance(power=2), reducer=mean()), None),
        "supcon": (library.SupConLoss(make_parameter(0.3)), None),
        "supcon, mean": (library.SupConLoss(reducer=mean()), None),
        "supcon, mean, mined": (library.SupConLoss(reducer=mean()), hard_miner),
        "nt-xent": (library.NTXentLoss(0.5, reducer=reducers.SumReducer()), None),
        "multi-similarity": (library.MultiSimilarityLoss(3, 20, 0.2), None),
        "multi-similarity, mined": (library.MultiSimilarityLoss(), similarity_miner),
        "circle": (library.CircleLoss(0.25, 30), None),
        "circle, mean": (library.CircleLoss(reducer=mean()), None),
        "arcface": (library.ArcFaceLoss(5, 4, margin=20, scale=8), None),
        "arcface, square": (library.ArcFaceLoss(4, 4), hard_miner),
        "cosface": (library.CosFaceLoss(5, 4, margin=0.2, scale=8), None),
        "regularized": (library.MultiSimilarityLoss(embedding_regularizer=regularizers.LpRegularizer()), hard_miner),
    }
    memories = {  # with the number of batches already stored
        "memory, partly filled": (library.CrossBatchMemory(library.NTXentLoss(), 4, 20), 1),
        "memory, wrapped": (library.CrossBatchMemory(library.TripletMarginLoss(), 4, 11, library.BatchHardMiner()), 2),
        "memory, multi-similarity": (
            library.CrossBatchMemory(library.MultiSimilarityLoss(), 4, 11, library.MultiSimilarityMiner()),
            2,
        ),
    }
    cases = {}
    for name, (loss, miner) in pairings.items():
        with warnings.catch_warnings(action="ignore" if name == "regularized" else "error"):
            warnings.filterwarnings("ignore", "This call runs fusedloss's kernels")
            value = loss(first, lone_labels, miner(first, lone_labels) if miner else None).detach()
        cases[name] = {"module": loss, "miner": miner, "inputs": (first, lone_labels), "loss": value}
    for name, (memory, batch_count) in memories.items():
        for batch in (first, second)[:batch_count]:
            memory(batch, labels)
        value = copy.deepcopy(memory)(third, lone_labels).detach()
        cases[name] = {"module": memory, "miner": None, "inputs": (third, lone_labels), "loss": value}
    stored_classes = {type(case[key]).__name__ for case in cases.values() for key in ("module", "miner")}
    assert stored_classes >= set(library.__all__)
    save_cases("metric_learning.pt", cases)
    save_cases(
        "metric_learning_indices.pt", {"triplets": hard_miner(first, lone_labels), "inputs": (first, lone_labels)}
    )

    # Each state dict is loaded into a new module. CrossBatchMemory's has no queue_idx, so its loss is another one.
    new_modules = {
        "supcon": library.SupConLoss(make_parameter(1.0)),
        "arcface": library.ArcFaceLoss(5, 4, margin=20, scale=8),
        "cosface": library.CosFaceLoss(5, 4, margin=0.2, scale=8),
        "arcface, square": library.ArcFaceLoss(4, 4),
        "memory, partly filled": library.CrossBatchMemory(library.NTXentLoss(), 4, 20),
        "memory, wrapped": library.CrossBatchMemory(library.TripletMarginLoss(), 4, 11, library.BatchHardMiner()),
    }
    state_cases = {}
    for name, module in new_modules.items():
        state, inputs = cases[name]["module"].state_dict(), cases[name]["inputs"]
        module.load_state_dict(state)
        state_cases[name] = {"state": state, "inputs": inputs, "loss": module(*inputs).detach()}
    save_cases("metric_learning_state_dicts.pt", state_cases)


write_modules()
write_memory_banks()
write_named_tuples()
write_patched_models()
write_sentence_transformers()
write_metric_learning()
