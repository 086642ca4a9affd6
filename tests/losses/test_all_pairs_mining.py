"""The mining margins of the batch-all, contrastive and circle losses, on each code path."""

import math

import pytest
import torch

from fusedloss import batch_all_triplet_loss, batch_contrastive_loss, circle_loss, reference
from fusedloss.kernels.runtime.thresholds import override_thresholds
from tests.support.accuracy import assert_accurate, assert_close
from tests.support.all_pairs import (
    force_tensor_core_path,
    make_batch,
    make_integer_batch,
    make_small_unbalanced_batch,
    parametrize_all_pairs_path,
    path_fixture,  # noqa: F401
)
from tests.support.inputs import raises_argument_error


@pytest.mark.parametrize("triplets", ["all", "hard", "semihard", "easy"])
@pytest.mark.parametrize(
    ("mining_margin", "use_search", "return_stats"), [(3.0, False, True), (3.0, True, False), (-1.0, True, True)]
)
def test_batch_all_with_exact_ties(triplets, mining_margin, use_search, return_stats):
    options = {"margin": 6.0, "distance": "squared", "reduction": "mean", "return_stats": return_stats}
    search = override_thresholds(all_pairs_max_looped_candidates=0, all_pairs_max_looped_class_size=1)
    with force_tensor_core_path(), search if use_search else override_thresholds():
        result = assert_accurate(
            batch_all_triplet_loss,
            **make_integer_batch(9, 2, 2),
            triplets=triplets,
            mining_margin=mining_margin,
            **options,
        )
    assert (result.loss == 0) == (triplets == "semihard" and mining_margin < 0)


@parametrize_all_pairs_path
@pytest.mark.parametrize("options", [{"mining_margin": 4.0}, {"positive_mining_margin": 4.0, "reduction": "mean"}])
def test_contrastive_with_exact_ties(options):
    arguments = make_integer_batch(9, 2) | {"margin": 9.0, "distance": "squared"}
    result = assert_accurate(batch_contrastive_loss, **arguments, **options)
    assert not torch.isclose(
        result.loss, batch_contrastive_loss(**arguments, reduction=options.get("reduction", "balanced"))
    )


@parametrize_all_pairs_path
def test_circle_omits_the_pairs_that_are_not_mined():
    arguments = make_small_unbalanced_batch() | {"gamma": 4.0, "reduction": "none"}
    terms = assert_accurate(circle_loss, **arguments, mining_margin=0.05).loss
    assert terms.sum() < 0.99 * circle_loss(**arguments).sum()
    assert_close(circle_loss(**arguments, mining_margin=3.0), circle_loss(**arguments))


def test_reference_contrastive_propagates_nan():
    batch = make_batch(transform=lambda rows: rows.index_fill(0, torch.tensor([0]), math.nan))
    assert reference.batch_contrastive_loss(**batch, mining_margin=1.0, positive_mining_margin=1.0).isnan()


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        *((loss, "mining_margin") for loss in (batch_all_triplet_loss, batch_contrastive_loss, circle_loss)),
        (batch_contrastive_loss, "positive_mining_margin"),
    ],
)
def test_error_names_a_non_finite_margin(loss, name):
    with raises_argument_error(name):
        loss(**make_batch(), **{name: math.nan})
