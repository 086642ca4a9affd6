"""A tensor temperature cannot be checked without synchronizing with the device, so an invalid one must give NaN."""

import contextlib
import math

import pytest
import torch

import fusedloss
from tests.support.accuracy import evaluate_loss
from tests.support.all_pairs import force_tensor_core_path
from tests.support.inputs import make_leaf
from tests.support.paths import force_head_path


@pytest.fixture(autouse=True, params=["small batch", "large batch", "reference"])
def _implementation(request):
    context_factories = {
        "small batch": [],
        "large batch": [force_head_path, force_tensor_core_path],
        "reference": [fusedloss.eager],
    }
    with contextlib.ExitStack() as stack:
        for make_context in context_factories[request.param]:
            stack.enter_context(make_context())
        yield


@pytest.mark.parametrize(
    ("loss", "reduction", "temperature"),
    [
        (fusedloss.nt_xent_loss, "mean", 0.0),
        (fusedloss.supcon_loss, "mean_nonzero", -0.5),
        (fusedloss.supcon_loss, "none", math.nan),
    ],
)
def test_labeled_batch_losses_are_nan(loss, reduction, temperature):
    embeddings, options = make_leaf(torch.randn(3, 8)), {"temperature": make_leaf(temperature), "reduction": reduction}
    result = evaluate_loss(loss, embeddings, torch.tensor([0, 1, 0]), **options)
    assert result.loss.isnan().all() and result.gradients["embeddings"].isnan().any()
    assert loss(embeddings, torch.arange(3), **options).isnan().all()  # no anchor has a positive


@pytest.mark.parametrize(
    ("dtype", "symmetric", "temperature"),
    [(torch.float32, False, math.nan), (torch.float32, False, 0.0), (torch.bfloat16, True, -0.5)],
    ids=str,
)
def test_info_nce_is_nan(dtype, symmetric, temperature):
    queries, keys = (make_leaf(torch.randn(row_count, 8), dtype) for row_count in (3, 5))
    options = {"temperature": make_leaf([temperature]), "symmetric": symmetric}
    result = evaluate_loss(fusedloss.info_nce_loss, queries, keys, **options)
    assert result.loss.isnan() and result.gradients["queries"].isnan().all()


@pytest.mark.parametrize("name", ["logit_scale", "logit_bias"])
def test_siglip_is_nan_for_a_nan_scale_or_bias(name):
    queries, keys = torch.randn(3, 8), torch.randn(5, 8)
    assert fusedloss.sigmoid_contrastive_loss(queries, keys, **{name: make_leaf(math.nan)}).isnan()


@pytest.mark.parametrize("loss", [fusedloss.nt_xent_loss, fusedloss.supcon_loss])
def test_temperature_whose_inverse_overflows_gives_a_non_finite_loss(loss):
    assert not loss(torch.randn(4, 8), torch.tensor([0, 1, 0, 1]), temperature=make_leaf(1e-42)).isfinite()
