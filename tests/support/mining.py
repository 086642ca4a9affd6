"""Assertions that compare batch-hard mining with the reference implementation, allowing either result of a near-tie."""

import functools

import torch

from fusedloss import batch_hard_triplet_loss, mine_batch_hard, reference
from fusedloss.kernels.embeddings.keys import NO_KEY
from fusedloss.kernels.embeddings.pairing import LabeledBatch, compute_batch_inverse_norms, make_anchors_and_candidates
from fusedloss.perf.harness.accuracy import MINING_ERROR_LIMIT, compute_mining_error
from tests.support.accuracy import assert_accurate, assert_close, cast_arguments

_MINING_ARGUMENTS = ("distance", "normalize", "ref_embeddings", "ref_labels", "ref_offset")
_MINING_TOLERANCE = 2e-6  # in squared distance, relative to the largest squared norm of the centered rows


def assert_mines_hardest(embeddings, labels, **pairing):
    """Assert that `mine_batch_hard` returns valid candidates that are the hardest up to rounding, and return them."""
    mined_indices = mine_batch_hard(embeddings, labels, **pairing)
    float64_arguments = cast_arguments({"embeddings": embeddings, "labels": labels, **pairing}, torch.float64)
    anchors = float64_arguments["embeddings"]
    candidates = float64_arguments.get("ref_embeddings", anchors)
    is_cosine = pairing.get("distance") == "cosine"
    is_normalized = is_cosine or pairing.get("normalize", False)
    if is_normalized:
        anchors, candidates = reference.unit_rows(anchors), reference.unit_rows(candidates)
    rows = torch.cat([anchors, candidates])
    finite_rows = rows[rows.isfinite().all(1)]
    tolerance = _MINING_TOLERANCE * (finite_rows - finite_rows.mean(0)).square().sum(1).max()

    def compute_squared_distances(index):
        squared = reference.row_distances(anchors, candidates[index], "squared")
        return squared + ~anchors.any(1) + ~candidates[index].any(1) if is_cosine else squared

    expected_indices = reference.mine_batch_hard(**float64_arguments)
    for index, expected_index, is_positive in zip(mined_indices, expected_indices, (True, False), strict=True):
        has_candidate = expected_index >= 0
        assert_close(index.clamp(max=0), expected_index.clamp(max=0), name="anchors with no candidate")
        assert ((pairing.get("ref_labels", labels)[index] == labels) == is_positive)[has_candidate].all()
        actual, expected = compute_squared_distances(index), compute_squared_distances(expected_index)
        is_finite = expected.isfinite()
        assert not actual[has_candidate & ~is_finite].isfinite().any()
        assert ((actual - expected).abs() <= tolerance)[has_candidate & is_finite].all()
        assert (compute_mining_error(actual, expected, is_normalized) <= MINING_ERROR_LIMIT)[
            has_candidate & is_finite
        ].all()
    self_offset = pairing.get("ref_offset") if "ref_embeddings" in pairing else 0
    if self_offset is not None:
        assert (mined_indices[0] != self_offset + torch.arange(len(labels))).all()
    return mined_indices


def assert_accurate_as_mined(embeddings, labels, **options):
    """Check the mining, then compare the loss with the reference implementation's at the same mined indices."""
    pairing = {name: options[name] for name in _MINING_ARGUMENTS if name in options}
    mined_indices = assert_mines_hardest(embeddings, labels, **pairing)
    reference_fn = functools.partial(reference.batch_hard_triplet_loss, mined=mined_indices)
    return assert_accurate(batch_hard_triplet_loss, embeddings, labels, reference_fn=reference_fn, **options)


def run_miner(miner, embeddings, labels, ref_embeddings=None, ref_labels=None):
    """Call a tensor-core `miner` directly, with the Euclidean distance, and return its key buffer."""
    self_offset = 0 if ref_embeddings is None else None
    batch = LabeledBatch(embeddings, labels, ref_embeddings, ref_labels, self_offset, "euclidean", normalize=False)
    return miner(*make_anchors_and_candidates(batch, compute_batch_inverse_norms(batch)), "euclidean")


def count_refined_keys(keys):
    """Return the numbers of positives and of negatives that have an exact key in the key buffer `keys`."""
    return (keys[2:4] != NO_KEY.value).sum(1).tolist()
