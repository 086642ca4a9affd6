"""Compares the pytorch-metric-learning integration with the library's classes in float64.

A step is a function `step(library, *tensors)`, where `library` is `fused` or `originals`. It returns the loss, or the
loss and a module whose parameters' gradients are compared too. A `NotFusedWarning` fails a test, so every comparison
that expects none has run the kernels. Call `pytest.importorskip("pytorch_metric_learning")` before importing this.
"""

import copy
import types

import pytest
import torch
from pytorch_metric_learning import losses, miners, reducers

from fusedloss.integrations import NotFusedWarning
from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.accuracy import assert_close

originals = types.SimpleNamespace(**vars(losses) | vars(miners))

EMBEDDING_SIZE = 5
MEMORY_SIZE = 9
LABELS = [0, 1, 2, 0, 1, 0, 3, 1]  # with two lone anchors
PAIR_LOSSES = ["TripletMarginLoss", "ContrastiveLoss", "SupConLoss", "NTXentLoss", "MultiSimilarityLoss", "CircleLoss"]
HARD_MINER, SIMILARITY_MINER = "BatchHardMiner", "MultiSimilarityMiner"
TRIPLET_MINER, PAIR_MINER = "TripletMarginMiner", "PairMarginMiner"
# Each entry is the name of a loss and that of its miner.
MINED_LOSSES = [("TripletMarginLoss", HARD_MINER), ("MultiSimilarityLoss", SIMILARITY_MINER)]
OTHER_MINED_LOSSES = [
    ("TripletMarginLoss", TRIPLET_MINER),
    ("ContrastiveLoss", PAIR_MINER),
    ("CircleLoss", SIMILARITY_MINER),
]
FUSED_LOSSES = [*((name, None) for name in PAIR_LOSSES), *MINED_LOSSES, *OTHER_MINED_LOSSES]
MEAN, SUM, NONZERO = reducers.MeanReducer(), reducers.SumReducer(), reducers.AvgNonZeroReducer()

parametrize_fused_losses = pytest.mark.parametrize(("name", "miner"), FUSED_LOSSES)


def make_module(library, name, **settings):
    """Return the seeded loss or miner `name` of `library`, or None if `name` is None."""
    if name is None:
        return None
    torch.manual_seed(1)
    sizes = (4, EMBEDDING_SIZE) if "Face" in name or "Softmax" in name else ()
    return getattr(library, name)(*sizes, **copy.deepcopy(settings))


def compute_loss_and_gradients(library, step, tensors, dtype):
    """Return the loss of `step`, and the gradients of `tensors` and of the module that `step` may also return."""
    leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
    result = step(library, *leaves)
    loss, module = result if isinstance(result, tuple) else (result, torch.nn.Module())
    return loss, *torch.autograd.grad(loss, [*leaves, *module.parameters()], materialize_grads=True)


def assert_matches_original(step, *tensors, dtype=torch.float32):
    """Compare `step(fused, *tensors)` in `dtype` with `step(originals, *tensors)` in float64. Return the fused loss."""
    tensors = [tensor.to(dtype) for tensor in tensors]
    actual, expected = (
        compute_loss_and_gradients(fused, step, tensors, dtype),
        compute_loss_and_gradients(originals, step, tensors, torch.float64),
    )
    for index, (value, expected_value) in enumerate(zip(actual, expected, strict=True)):
        assert_close(value.detach(), expected_value.detach(), dtype, name=f"gradient {index}" if index else "loss")
    return actual[0]


def make_step(name, miner=None, labels=LABELS, ref_labels=None, miner_settings=None, **settings):
    """Return a step that runs the loss `name` with `settings`, after any `miner` with `miner_settings`."""

    def run_step(library, embeddings, ref_emb=None):
        loss = make_module(library, name, **settings).to(embeddings.dtype)
        miner_module = make_module(library, miner, **miner_settings or {})
        label_tensor = torch.tensor(labels)
        ref_label_tensor = label_tensor if ref_labels is None else torch.tensor(ref_labels)
        ref_args = () if ref_emb is None else (ref_emb, ref_label_tensor)
        indices_tuple = miner_module(embeddings, label_tensor, None, *ref_args) if miner_module else None
        return loss(embeddings, label_tensor, indices_tuple, *ref_args), loss

    return run_step


def make_embeddings(row_count=8):
    return torch.randn(row_count, EMBEDDING_SIZE)


def make_memory(library, loss, dtype, miner=None, **settings):
    return library.CrossBatchMemory(loss, EMBEDDING_SIZE, MEMORY_SIZE, miner, **settings).to(dtype)


def assert_falls_back(reason, step, *tensors, **options):
    """Assert that `step` matches the original, and that two runs warn once with `reason`."""
    with pytest.warns(NotFusedWarning) as caught:
        for _ in range(2):
            assert_matches_original(step, *tensors, **options)
    assert sum(reason in str(warning.message) for warning in caught) == 1


def make_memory_step(name, miner=None, enqueue_mask=None, labels=([0, 1, 0, 2], [1], [3, 1, 0, 3]), **settings):
    """Return a step that sums a `CrossBatchMemory`'s losses over several batches, of which the last wraps around."""

    def run_step(library, *batches):
        memory = library.CrossBatchMemory(
            make_module(library, name, **settings), EMBEDDING_SIZE, 7, make_module(library, miner)
        )
        memory.to(batches[0].dtype)
        pairs = zip(batches, labels, strict=True)
        return sum(memory(x, torch.tensor(y), enqueue_mask=enqueue_mask) for x, y in pairs)

    return run_step
