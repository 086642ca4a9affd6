"""Wrote the files beside it, with fusedloss 0.2.0 on the import path. Never run it with another version."""

import functools
from pathlib import Path

import torch
from stored_model import TinyLM

from fusedloss import nn
from fusedloss.integrations import sentence_transformers as wrappers
from fusedloss.integrations.transformers import patch_causal_lm

torch.manual_seed(0)
rows, others, thirds = torch.randn(3, 8, 4)
chances, weight = torch.rand(8, 4), torch.rand(4) + 0.5
labels = torch.tensor([0, 1, 2, 0, 1, 2, 3, 3])

SOFTMAX = {"ignore_index": 1, "reduction": "sum", "label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 2.0}
PAIRING = {"margin": 0.7, "reduction": "sum", "distance": "squared", "normalize": True}
MODULES = {  # the constructor's arguments, and those of a call
    "CrossEntropyLoss": (SOFTMAX | {"weight": weight, "z_loss": 0.1, "inplace_backward": True}, (rows, labels)),
    "FocalLoss": ({"weight": weight, "gamma": 1.5, "ignore_index": 1, "reduction": "none"}, (rows, labels)),
    "LinearCrossEntropyLoss": (
        SOFTMAX
        | {"in_features": 4, "num_classes": 4, "bias": True, "weight": weight}
        | {"z_loss": 0.1, "shift": True, "workspace_mib": 64},
        (rows, labels),
    ),
    "BCEWithLogitsLoss": ({"weight": weight, "pos_weight": 2 * weight, "reduction": "sum"}, (rows, chances)),
    "BCELoss": ({"weight": weight, "reduction": "sum"}, (rows.sigmoid(), chances)),
    "SigmoidFocalLoss": ({"alpha": 0.4, "gamma": 1.5, "reduction": "mean"}, (rows, chances)),
    "MSELoss": ({"reduction": "sum"}, (rows, others)),
    "BatchHardTripletLoss": (PAIRING | {"soft": True, "lone_anchors": "zero", "return_stats": True}, (rows, labels)),
    "BatchAllTripletLoss": (PAIRING | {"triplets": "semihard", "return_stats": True}, (rows, labels)),
    "SemiHardTripletLoss": (PAIRING, (rows, labels)),
    "BatchContrastiveLoss": (PAIRING | {"positive_margin": 0.1, "squared": False}, (rows, labels)),
    "SupConLoss": ({"temperature": 0.3, "reduction": "sum"}, (rows, labels)),
    "TripletMarginLoss": (
        {"margin": 0.7, "distance": "cosine", "swap": True, "reduction": "sum"},
        (rows, others, thirds),
    ),
    "ContrastiveLoss": (
        {"margin": 1.5, "squared": False, "distance": "cosine", "reduction": "sum"},
        (rows, others, labels < 2),
    ),
    "InfoNCELoss": (
        {
            "temperature": torch.nn.Parameter(torch.tensor(0.7)),
            "normalize": False,
            "symmetric": True,
            "reduction": "sum",
        },
        (rows, others),
    ),
}
assert set(MODULES) == {name for name in vars(nn) if name.endswith("Loss") and not name.startswith("_")}


def save(name, contents):
    torch.save(contents, Path(__file__).with_name(name))


def with_result(module, *inputs):
    result = module(*inputs)
    result = result["loss"] if isinstance(result, dict) else result[0] if isinstance(result, tuple) else result
    return {"module": module, "inputs": inputs, "loss": result.detach()}


modules = {name: with_result(getattr(nn, name)(**options), *inputs) for name, (options, inputs) in MODULES.items()}
save("modules.pt", modules)
save(
    "state_dicts.pt",
    {
        name: {"options": MODULES[name][0], "state": case.pop("module").state_dict(), **case}
        for name, case in modules.items()
    },
)


models = {"plain": TinyLM(), "wrapped": TinyLM()}
models["wrapped"].forward = functools.partial(TinyLM.forward, models["wrapped"])  # the patch then wraps this too
for model in models.values():
    patch_causal_lm(model, label_smoothing=0.2, z_loss=0.1, workspace_mib=64, return_logits=False)
save("patched.pt", {name: with_result(model, labels[None], labels[None]) for name, model in models.items()})

cosine = wrappers.BatchHardTripletLossDistanceFunction.cosine_distance
losses = {
    name: getattr(wrappers, name)(torch.nn.Identity(), cosine, *([] if "Soft" in name else [0.7]))
    for name in wrappers.__all__
    if name.endswith("Loss")
}
features = [{"sentence_embedding": rows}]
save("sentence_transformers.pt", {name: with_result(loss, features, labels) for name, loss in losses.items()})
