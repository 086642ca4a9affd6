"""Evaluates both calls in each table row of docs/migration.md: fusedloss must agree with the other library."""

import functools
import importlib.util
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fusedloss
from tests.support.accuracy import assert_accurate, assert_agree, assert_close, evaluate_in_float64, evaluate_loss
from tests.support.inputs import make_bank, make_leaf, make_weights
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"
CONSTANTS = {"m": 0.2, "t": 0.1, "model": [None], "torch": torch, "F": F}  # a model is a list of modules


def make_variables(code):
    """Return the page's variables that `code` uses.

    They are drawn on the CPU, so that every machine gets the same values, which have no near-ties.
    """
    with torch.device("cpu"):
        y = torch.tensor([0] * 5 + [1] * 3 + [2] * 2 + [3, 4])[torch.randperm(12)]
        x = torch.randn(12, 19) + 0.6 * torch.randn(5, 19)[y]  # overlapping clusters
        ref_embeddings, ref_labels = make_bank(12).values()
        a = torch.randn(9, 19)
        tensors = {
            "x": x,
            "logits": torch.randn(12, 5) * 2,
            "probs": torch.randn(12, 5),
            "a": a,
            "p": a / 3 + torch.randn(9, 19),
            "n": torch.randn(9, 19),
            "bank": ref_embeddings,
            "head": torch.randn(5, 19) / 2,
            "bias": torch.randn(5),
            "images": F.normalize(a),
            "texts": F.normalize(a / 3 + torch.randn(9, 19)),
            "scale": torch.tensor(8.0),
            "shift": torch.tensor(-6.0),
        }
        if "similar" in code:
            tensors["p"] += a  # so that some dissimilar pairs are within the margin
        constants = {
            "y": y,
            "item": torch.arange(12) % 6,
            "similar": torch.arange(9) % 2,
            "bank_y": ref_labels,
            "hot": (torch.rand(12, 5) < 0.3).float(),
            "weight": make_weights(5),
        }
    device, names = torch.get_default_device(), compile(code, PAGE, "eval").co_names
    tensors = {name: make_leaf(tensor.to(device)) for name, tensor in tensors.items()}
    return {name: tensor.to(device) for name, tensor in (tensors | constants).items() if name in names}


def evaluate_expression(code, tensors, *modules):
    """Evaluate the expression `code`, with `tensors` and the attributes of `modules` in scope."""
    names = {name: value for module in modules for name, value in vars(module).items()} | CONSTANTS | tensors
    if "probs" in tensors:
        names["probs"] = tensors["probs"].softmax(1)
    return eval(code, names)


def evaluate_pytorch(peer_codes, tensors):
    library = {"torchvision": pytest.importorskip("torchvision")} if "torchvision" in peer_codes[0] else {}
    return evaluate_expression(peer_codes[0], tensors | library)


def evaluate_metric_learning(peer_codes, tensors):
    parts = ("distances", "losses", "miners", "reducers")
    modules = [pytest.importorskip(f"pytorch_metric_learning.{part}") for part in parts]
    loss, *miners = (evaluate_expression(code, {}, *modules) for code in peer_codes if code != "ref_emb")
    batch = tensors["x"], tensors.get("y", tensors.get("item"))
    mined = [miner(*batch) for miner in miners]
    return loss(*batch, *mined, ref_emb=tensors.get("bank"), ref_labels=tensors.get("bank_y"))


def evaluate_sentence_transformers(peer_codes, tensors):
    modules = [pytest.importorskip(f"sentence_transformers.{part}") for part in ("util", "sentence_transformer.losses")]
    loss, columns = (
        evaluate_expression(peer_codes[0], {}, *modules),
        [tensors[name] for name in "xapn" if name in tensors],
    )
    if hasattr(loss, "calculate_loss"):  # a cached loss, which takes each column in mini-batches
        return loss.calculate_loss([column.split(4) for column in columns])
    return loss.compute_loss_from_embeddings(columns, tensors.get("y", tensors.get("similar")))


@functools.cache
def import_open_clip_losses():
    """Import only `open_clip.loss`. The package's `__init__` imports every model, and `utils` needs torchvision."""
    package = importlib.util.find_spec("open_clip") or pytest.skip("open_clip is not installed")
    with mock.patch.dict(sys.modules, {"open_clip": importlib.util.module_from_spec(package)}):
        sys.modules["torchvision.ops.misc"] = sys.modules["open_clip.layers"] = mock.Mock()
        return importlib.import_module("open_clip.loss")


def evaluate_open_clip(peer_codes, tensors):
    return evaluate_expression(peer_codes[0], tensors, import_open_clip_losses())


def evaluate_liger(peer_codes, tensors):
    """Liger does not support float64, and overwrites its inputs, so it gets float32 copies."""
    float32_tensors = {
        name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }
    return evaluate_expression(
        peer_codes[0], float32_tensors, pytest.importorskip("liger_kernel.transformers.functional")
    )


EVALUATORS_BY_HEADING = {
    "PyTorch and torchvision": evaluate_pytorch,
    "pytorch-metric-learning": evaluate_metric_learning,
    "sentence-transformers": evaluate_sentence_transformers,
    "open_clip": evaluate_open_clip,
    "Liger": evaluate_liger,
}


def parse_table_rows():
    """Yield the peer's evaluator, the peer's expressions and the fusedloss expression of each table row."""
    for section in PAGE.read_text().split("\n## ")[1:]:
        heading, *lines = section.splitlines()
        marks = [pytest.mark.gpu] if heading == "Liger" else [pytest.mark.xdist_group(heading)]  # imports are slow
        for line in [line for line in lines if line.startswith("|")][2:]:
            *peer_codes, fused_code = re.findall("`(.+?)`", line)
            yield pytest.param(
                EVALUATORS_BY_HEADING[heading], peer_codes, fused_code, id=f"{heading}: {fused_code}", marks=marks
            )


@pytest.mark.parametrize(("evaluate_peer", "peer_codes", "fused_code"), list(parse_table_rows()))
def test_fused_call_agrees_with_the_peer_call(evaluate_peer, peer_codes, fused_code):
    result = assert_accurate(
        lambda **tensors: evaluate_expression(fused_code, tensors, fusedloss),
        reference_fn=lambda **tensors: evaluate_peer(peer_codes, tensors),
        **make_variables(fused_code),
    )
    assert all(value.any() for value in result.get_named_tensors().values())


@pytest.mark.parametrize(
    ("evaluate_peer", "peer_codes", "fused_code"),
    [row for row in parse_table_rows() if re.search(r"\(x, y\b", row.values[2])],
)
def test_degenerate_batches_differ_only_as_documented(evaluate_peer, peer_codes, fused_code):
    def compute_losses(labels):
        rows, labels = torch.randn(len(labels), 19) / 5, torch.tensor(labels)
        tensors = {"x": rows, "y": labels} | (
            {"bank": rows + 1, "bank_y": labels.clone()} if "bank" in fused_code else {}
        )
        float64_tensors = {
            name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
        }
        return evaluate_expression(fused_code, tensors, fusedloss), evaluate_peer(peer_codes, float64_tensors).double()

    assert_close(*compute_losses([0, 1, 2, 3]))
    actual, expected = compute_losses([0, 0, 0, 0])
    if evaluate_peer is evaluate_sentence_transformers and fused_code.startswith("semi_hard"):
        assert expected > 0
        assert actual == 0
    else:
        assert_close(actual, expected)


def compare_with_open_clip(peer_code, fused_code):
    torch.manual_seed(dist.get_rank())
    tensors = make_variables(fused_code)
    rank_variables = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "group": dist.group.WORLD}
    actual = evaluate_loss(
        lambda **tensors: evaluate_expression(fused_code, tensors | rank_variables, fusedloss), **tensors
    )
    expected = evaluate_in_float64(lambda **tensors: evaluate_open_clip([peer_code], tensors | rank_variables), tensors)
    assert_agree(actual, expected)


@USES_RANK_POOL
@pytest.mark.parametrize(
    ("peer_code", "fused_code"),
    [
        (
            "ClipLoss(local_loss=True, gather_with_grad=True, rank=rank, world_size=world_size)(images, texts, scale)",
            "info_nce_loss(images, texts, temperature=1 / scale, normalize=False, symmetric=True, group=group)",
        ),
        (
            "SigLipLoss(rank=rank, world_size=world_size)(images, texts, scale, shift)",
            "sigmoid_contrastive_loss(images, texts, logit_scale=scale, logit_bias=shift, "
            "normalize=False, group=group)",
        ),
    ],
    ids=["CLIP", "SigLIP"],
)
def test_each_rank_matches_the_local_loss_and_gradients_of_open_clip(peer_code, fused_code):
    import_open_clip_losses()  # skips the test if open_clip is not installed
    run_on_ranks(2, compare_with_open_clip, peer_code, fused_code)
