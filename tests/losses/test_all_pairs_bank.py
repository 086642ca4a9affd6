"""The all-pairs losses with a memory bank: `ref_embeddings`, `ref_labels` and `ref_offset`."""

import itertools
import math

import pytest
import torch

from fusedloss import batch_all_triplet_loss, batch_contrastive_loss, reference, semi_hard_triplet_loss, supcon_loss
from tests.support.accuracy import assert_accurate, assert_agree, assert_all_zero, cast_arguments, evaluate_loss
from tests.support.all_pairs import (
    LOSSES,
    PATHS,
    choose_test_margin,
    make_batch,
    make_integer_batch,
    make_small_unbalanced_batch,
    parametrize_covering_set,
    parametrize_path_cases,
    path_fixture,  # noqa: F401
    rename_to_bank,
    sample_unambiguous,
)
from tests.support.inputs import make_bank, make_gpu_param, parametrize_loss, parametrize_tiny_tiles


def sample_batch_and_bank(loss, **options):
    return sample_unambiguous(lambda: make_batch(4) | make_bank(21), **options, **choose_test_margin(loss))


@parametrize_loss(*LOSSES)
@parametrize_tiny_tiles
def test_bank_that_lacks_an_anchor_class(tiles, loss):
    def sample_tensors():
        return make_batch(4, 19, 4) | make_bank(21, 19, 3)

    assert_accurate(loss, **sample_unambiguous(sample_tensors, **choose_test_margin(loss)))


@parametrize_covering_set(LOSSES)
def test_ref_offset_excludes_the_anchor_itself(loss):
    def sample_tensors():
        bank = make_bank(21, 19, 8)
        anchors = {name.removeprefix("ref_"): tensor[17:] for name, tensor in bank.items()}
        return cast_arguments(anchors, torch.float32) | bank

    assert_accurate(loss, **sample_unambiguous(sample_tensors, ref_offset=17, **choose_test_margin(loss)))


@parametrize_covering_set(LOSSES[::-1])
def test_ref_offset_excludes_a_row_with_a_different_label(loss):
    arguments = sample_batch_and_bank(loss, ref_offset=5)
    assert (arguments["labels"] != arguments["ref_labels"][5:9]).any()
    assert_accurate(loss, **arguments)


@parametrize_loss(batch_all_triplet_loss, supcon_loss)
def test_shared_label_tensor_excludes_no_row_without_ref_offset(loss):
    tensors = sample_unambiguous(lambda: make_batch(4, 19, 4) | make_bank(4), **choose_test_margin(loss))
    result = assert_accurate(loss, **tensors | {"ref_labels": tensors["labels"]})
    assert_agree(result, evaluate_loss(loss, **tensors | {"ref_labels": tensors["labels"].clone()}))


@parametrize_loss(semi_hard_triplet_loss, batch_contrastive_loss)
def test_batch_as_its_own_bank_equals_no_bank(loss):
    def compute_with_bank(embeddings, labels, **options):
        return loss(embeddings, labels, ref_embeddings=embeddings, ref_labels=labels, ref_offset=0, **options)

    arguments = sample_unambiguous(make_small_unbalanced_batch, **choose_test_margin(loss))
    assert_accurate(compute_with_bank, reference_fn=getattr(reference, loss.__name__), **arguments)


@parametrize_covering_set(LOSSES, frozen_name=["embeddings", "ref_embeddings"])
def test_one_input_without_requires_grad(loss, frozen_name):
    tensors = sample_batch_and_bank(loss)
    assert_accurate(loss, **tensors | {frozen_name: tensors[frozen_name].detach()})


@pytest.mark.parametrize(("loss", "name"), list(zip(LOSSES, itertools.cycle(["ref_embeddings", "ref_labels"]))))
def test_error_names_a_bank_tensor_modified_before_backward(loss, name):
    bank = {key: tensor.detach() for key, tensor in make_bank(12).items()}
    result = loss(**make_batch(3), **{key: tensor[:9] for key, tensor in bank.items()})
    bank[name][:2] = 0
    with pytest.raises(RuntimeError, match=f"^{name} changed .* backward first and then update the bank"):
        result.backward()


@parametrize_loss(*LOSSES)
def test_empty_bank_gives_zero(loss):
    assert_all_zero(evaluate_loss(loss, **make_batch(), **make_bank(0)))


@parametrize_covering_set(LOSSES[::-1])
def test_nan_in_the_bank_gives_a_nan_loss(loss):
    bank = make_bank(21)
    bank["ref_embeddings"].detach()[20, 2] = math.nan
    assert loss(**make_batch(4), **bank).isnan()


@parametrize_path_cases(
    ("loss", "path", "anchor_count", "bank_shape"),
    [
        # Classes of 65 rows exceed the interpreter's block of positives.
        (batch_all_triplet_loss, "small batch", 2, (130, 8, 2)),
        (semi_hard_triplet_loss, "tensor cores", 2, (130, 8, 2)),
        (batch_contrastive_loss, "small batch", 3, (300, 8, 6)),
        (supcon_loss, "tensor cores", 3, (700, 8, 14)),
        *(make_gpu_param(loss, path, 64, (55_000, 128, 1100)) for loss in LOSSES for path in PATHS),
    ],
)
def test_few_anchors_and_a_large_bank(loss, anchor_count, bank_shape):
    dim, bank = bank_shape[1], rename_to_bank(make_integer_batch(*bank_shape))
    options = {} if loss is supcon_loss else {"distance": "squared", "margin": 4.0 * dim}
    assert_accurate(loss, **make_integer_batch(anchor_count, dim, anchor_count), **bank, **options)
