"""Batch-all and semi-hard on classes that are large enough for the binary-search variant.

Coordinates are small integers, so that many distances tie exactly. With `shrink_tiles(16)`, that variant runs for
a class of more than 4 rows among more than 32 candidates.
"""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import batch_all_triplet_loss, semi_hard_triplet_loss
from fusedloss.kernels.runtime.tools.offline import record_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support import checked
from tests.support.accuracy import assert_accurate, assert_all_zero, assert_identical, evaluate_loss
from tests.support.inputs import make_labeled_batch, make_leaf, parametrize_loss
from tests.support.paths import shrink_tiles

ANCHOR_LOSS_KERNELS = "all_pairs_sums_kernel", "all_pairs_coefficients_kernel"

parametrize_triplet_loss = parametrize_loss(batch_all_triplet_loss, semi_hard_triplet_loss)


def make_arguments(sizes, max_value=3):
    """Return the arguments for a bank whose classes have `sizes`, with one anchor for each class."""
    labels = torch.arange(len(sizes))
    ref_labels = labels.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    anchors, bank = (make_leaf(torch.randint(-max_value, max_value + 1, (len(y), 2))) for y in (labels, ref_labels))
    tensors = {"embeddings": anchors, "labels": labels, "ref_embeddings": bank, "ref_labels": ref_labels}
    return tensors | {"distance": "squared", "margin": 3.0}


@pytest.mark.parametrize(
    ("triplets", "options"),
    [
        *((triplets, {"return_stats": True, "reduction": "mean"}) for triplets in ["all", "hard", "semihard"]),
        ("hard", {"return_stats": True, "margin": 0.0}),
        ("semihard", {}),
    ],
    ids=str,
)
def test_batch_all_selection_and_counts(triplets, options):
    with shrink_tiles(16):
        assert_accurate(batch_all_triplet_loss, **make_arguments([29, 4]) | options, triplets=triplets)


@parametrize_triplet_loss
@settings(max_examples=2)
@given(
    sizes=st.tuples(st.integers(28, 40), st.integers(5, 17)),
    max_value=st.sampled_from([1, 4, 20]),
    reduction=st.sampled_from(["mean", "mean_nonzero"]),
    ref_offset=st.none() | st.integers(0, 30),
)
def test_random_class_sizes_with_and_without_ref_offset(loss, sizes, max_value, reduction, ref_offset):
    torch.manual_seed(0)
    with shrink_tiles(16):
        assert_accurate(loss, **make_arguments(sizes, max_value), reduction=reduction, ref_offset=ref_offset)


@parametrize_triplet_loss
def test_results_are_independent_of_program_order(loss):
    arguments = make_arguments([16, 9, 5, 4]) | {"ref_offset": 3}
    with shrink_tiles(16):
        with checked.checked_interpreter():
            expected = assert_accurate(loss, **arguments)
        with checked.checked_interpreter(reversed):
            assert_identical(evaluate_loss(loss, **arguments), expected)


@parametrize_triplet_loss
@pytest.mark.parametrize("tiles", ["h100"], indirect=True)
def test_class_sizes_on_both_sides_of_the_default_threshold(tiles, loss):
    """The last class has no anchor. It only raises the candidate count above 1024."""
    arguments = make_arguments([129, 128, 768], max_value=12)
    arguments |= {"embeddings": make_leaf(arguments["embeddings"][:2]), "labels": arguments["labels"][:2]}
    assert_accurate(loss, **arguments | {"ref_embeddings": arguments["ref_embeddings"].detach()})


@parametrize_triplet_loss
def test_single_class_gives_zero(loss):
    with shrink_tiles(16):
        assert_all_zero(evaluate_loss(loss, **make_arguments([33])))


@parametrize_triplet_loss
def test_nan_positive_gives_a_nan_loss_and_no_out_of_bounds_access(loss):
    arguments = make_arguments([30, 6])
    arguments["ref_embeddings"].detach()[::7] = math.nan
    with shrink_tiles(16), checked.checked_interpreter():
        assert evaluate_loss(loss, **arguments).loss.isnan()


@parametrize_triplet_loss
def test_load_count_is_logarithmic_in_the_class_size(loss):
    """One anchor has 1025 candidates, of which 256 are positives. Each step of a binary search is one load."""
    candidate_count, class_size, log_size = 1025, 256, 8
    load_counts, check = [], checked._CheckedMemory.check

    def record_access(memory, access, addresses, mask):
        if access == "a load" and memory.kernel in ANCHOR_LOSS_KERNELS:
            load_counts.append(int(mask.sum()))
        check(memory, access, addresses, mask)

    with (
        torch.device("cpu"),
        checked.checked_interpreter(),
        mock.patch.object(checked._CheckedMemory, "check", record_access),
    ):
        ref_labels = torch.arange(candidate_count) < class_size
        bank = {"ref_embeddings": torch.randn(candidate_count, 16), "ref_labels": ref_labels}
        evaluate_loss(loss, make_leaf(torch.randn(1, 16)), torch.tensor([True]), **bank)

    search_loads = (candidate_count + class_size) * (log_size + 1)
    sort_loads = class_size * log_size * (log_size + 1) // 2
    loads_per_pass = sum(load_counts) / 2  # forward and backward
    assert candidate_count * log_size < loads_per_pass < search_loads + sort_loads + 8 * candidate_count


@parametrize_triplet_loss
@pytest.mark.parametrize(("row_count", "launch_count"), [(1024, 2), (1025, 4)])
def test_search_variant_is_launched_only_above_1024_candidates(loss, row_count, launch_count):
    with (
        torch.device("cpu"),
        ShapeOnlyMode(),
        record_launches("sm_90", lambda variant, grid: variant.source.name) as names,
    ):
        loss(*make_labeled_batch(row_count, 512)).backward()
    assert sum(name in ANCHOR_LOSS_KERNELS for name in names) == launch_count
