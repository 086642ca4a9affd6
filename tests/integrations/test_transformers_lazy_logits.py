"""`outputs.logits` of a patched model is computed on first read, and behaves like the unpatched model's tensor."""

import copy
import weakref

import pytest
import torch

import fusedloss
from tests.support.transformers_models import (
    VOCAB_SIZE,
    assert_same_step,
    copy_by_pickling,
    make_batch,
    make_model,
    make_model_pair,
    patch_causal_lm,
)

READERS = {
    "argmax": lambda logits: logits.float().argmax(-1).float(),
    "slice": lambda logits: logits[:, -1].half(),
    "numpy": lambda logits: torch.tensor(logits.cpu().numpy()),
    "tolist": lambda logits: torch.tensor(logits.tolist()),
    "pickle": copy_by_pickling,
    "deepcopy": copy.deepcopy,
    "cat": lambda logits: torch.cat([logits, logits.clone()]),
    "clone and alias": lambda logits: (logits.clone(), logits.detach().zero_())[0] + logits,
    "repr": lambda logits: torch.tensor(list(repr(logits).encode())),
}


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READERS)
def test_first_read_matches_unpatched_logits(name, grad_mode):
    with grad_mode():
        expected, actual = (READERS[name](model(**make_batch()).logits) for model in make_model_pair())
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "objective",
    [
        lambda outputs: outputs.loss + outputs.logits.float()[:, 1:].square().mean(),
        lambda outputs: outputs.logits.mul_(2).logsumexp(-1).mean(),
        lambda outputs: fusedloss.cross_entropy(outputs.logits, torch.ones(2, VOCAB_SIZE, dtype=torch.int64)),
    ],
    ids=["added to the loss", "in place", "kernel input"],
)
def test_logits_are_differentiable(objective):
    assert_same_step(*make_model_pair("gemma2"), objective=objective, expect_lazy=False)


def test_read_after_optimizer_step_uses_weights_of_the_forward():
    unpatched, patched = make_model_pair("phi")
    outputs = patched(**make_batch())
    outputs.loss.backward()
    torch.optim.SGD(patched.parameters(), lr=1.0).step()
    assert torch.equal(outputs.logits, unpatched(**make_batch()).logits)


@pytest.mark.parametrize(
    "invalidate_weight",
    [lambda weight: weight.mul_(0.5), lambda weight: weight.untyped_storage().resize_(0)],
    ids=["modified in place", "freed"],  # as by a teacher's moving average, and as by FSDP2
)
def test_read_after_frozen_head_is_invalidated_raises(invalidate_weight):
    model = patch_causal_lm(make_model())
    model.lm_head.requires_grad_(False)
    logits = model(**make_batch()).logits
    invalidate_weight(model.lm_head.weight)
    with pytest.raises(RuntimeError, match="changed in place or freed since the forward"):
        logits.sum()


def test_weight_snapshot_is_freed_with_the_outputs(monkeypatch):
    from fusedloss.integrations.transformers import _head_call

    storage_refs, snapshot_operands = [], _head_call.snapshot_operands

    def record_snapshot(*args):
        operands = snapshot_operands(*args)
        storage_refs.append(weakref.ref(operands.weight.untyped_storage()))
        return operands

    monkeypatch.setattr(_head_call, "snapshot_operands", record_snapshot)
    outputs = patch_causal_lm(make_model())(**make_batch())
    loss = outputs.loss
    assert storage_refs[0]() is not None
    del outputs
    assert storage_refs[0]() is None and loss.requires_grad
