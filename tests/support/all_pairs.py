"""Inputs and code-path selection for the tests of the all-pairs losses.

Triplet selection is discontinuous. So a batch either has small integer coordinates, for which ties must be exact, or
is resampled with `sample_unambiguous` until no comparison is close enough for rounding to decide it.

The interpreter's time is proportional to the number of anchors, so the default batches are small. They take the
small-batch path, unless a test uses the `path` fixture or tiny tiles.
"""

import contextlib
import itertools

import pytest
import torch

from fusedloss import batch_all_triplet_loss, batch_contrastive_loss, reference, semi_hard_triplet_loss, supcon_loss
from fusedloss.kernels.runtime.thresholds import override_thresholds
from tests.support.inputs import get_typical_distance, make_labeled_batch, make_leaf

TRIPLET_LOSSES = [batch_all_triplet_loss, semi_hard_triplet_loss]
MARGIN_LOSSES = [*TRIPLET_LOSSES, batch_contrastive_loss]
LOSSES = [*MARGIN_LOSSES, supcon_loss]
PATHS = ["small batch", "tensor cores"]
MIN_RELATIVE_GAP = 2e-6  # between any two compared values, as a fraction of the largest distance


@contextlib.contextmanager
def force_tensor_core_path():
    """Disable the small-batch kernels of the all-pairs losses."""
    with override_thresholds(all_pairs_small_max_rows=0):
        yield


@pytest.fixture(name="path", params=PATHS)
def path_fixture(request):
    with force_tensor_core_path() if request.param == "tensor cores" else contextlib.nullcontext():
        yield request.param


parametrize_all_pairs_path = pytest.mark.usefixtures("path")


def parametrize_path_cases(names, cases):
    """Parametrize a test over `cases`, tuples of the values of `names`, one of which is the `path` fixture."""
    mark = pytest.mark.parametrize(
        names, cases, indirect=["path"], ids=lambda value: getattr(value, "__name__", str(value))
    )
    return lambda test: mark(parametrize_all_pairs_path(test))


def parametrize_covering_set(losses, **axes):
    """Parametrize over every combination of `path` and the values in `axes`, and assign `losses` in rotation.

    Each loss and each combination occurs at least once. Use it for code that the losses share.
    """
    combinations = list(itertools.product(PATHS, *axes.values()))
    cases = [
        (losses[index % len(losses)], *combinations[index % len(combinations)])
        for index in range(max(len(losses), len(combinations)))
    ]
    return parametrize_path_cases(("loss", "path", *axes), cases)


def make_batch(row_count=9, dim=19, class_count=3, *, dtype=torch.float32, transform=lambda rows: rows):
    """Return `embeddings` and `labels` as keyword arguments. `transform` maps the standard normal rows."""
    embeddings, labels = make_labeled_batch(row_count, dim, class_count)
    return {"embeddings": make_leaf(transform(embeddings), dtype), "labels": labels}


def make_integer_batch(*shape, max_value=2, **options):
    """Return a `make_batch` with integer coordinates in `[-max_value, max_value]`."""
    return make_batch(*shape, transform=lambda rows: torch.randint_like(rows, -max_value, max_value + 1), **options)


def make_small_unbalanced_batch():
    """Return overlapping clusters of 4, 3, 1 and 1 rows, with the labels 0 to 3."""
    labels = torch.tensor([1, 0, 3, 0, 1, 0, 2, 1, 0])
    return {"embeddings": make_leaf(torch.randn(9, 19) + 0.6 * torch.randn(4, 19)[labels]), "labels": labels}


def rename_to_bank(batch):
    """Return the tensors of `batch` as `ref_embeddings` and `ref_labels`."""
    return {f"ref_{name}": tensor for name, tensor in batch.items()}


def choose_test_margin(loss, distance="euclidean", normalize=False, dim=19):
    """Return the `margin` keyword, if `loss` has one, for which a standard normal batch has zero and nonzero terms."""
    typical = get_typical_distance(distance, 1 if normalize else dim)
    return {} if loss is supcon_loss else {"margin": typical if loss is batch_contrastive_loss else typical / 20}


@torch.no_grad()
def is_unambiguous(embeddings, margin=None, positive_margin=0.0, distance="euclidean", normalize=False, **kwargs):
    """Return whether each anchor's distances, those plus `margin`, and the margins are separated or exactly tied."""
    if margin is None:
        return True
    candidates = kwargs.get("ref_embeddings", embeddings)
    distances = reference.row_distances(embeddings.double()[:, None], candidates.double(), distance, normalize)
    margins = distances.new_tensor([margin, positive_margin]).expand(len(distances), 2)
    gaps = torch.cat([distances, distances + margin, margins], 1).sort().values.diff()
    return not ((gaps > 1e-14 * distances.max()) & (gaps < MIN_RELATIVE_GAP * distances.max())).any()


def sample_unambiguous(sample_tensors, **options):
    """Return `options` with the first result of `sample_tensors()` for which rounding decides no comparison."""
    samples = (sample_tensors() | options for _ in range(2000))
    return next(arguments for arguments in samples if is_unambiguous(**arguments))
