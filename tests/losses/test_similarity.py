"""Multi-similarity, circle and NT-Xent losses, and the learned temperature of NT-Xent and SupCon."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss import circle_loss, multi_similarity_loss, nt_xent_loss, reference, supcon_loss
from fusedloss.kernels.runtime.tools.offline import record_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.accuracy import (
    assert_accurate,
    assert_all_zero,
    assert_close,
    assert_identical,
    evaluate_loss,
    run_backward,
)
from tests.support.all_pairs import (
    make_small_unbalanced_batch,
    parametrize_all_pairs_path,
    parametrize_covering_set,
    parametrize_path_cases,
    path_fixture,  # noqa: F401
)
from tests.support.inputs import (
    LAYOUT_STRATEGY,
    apply_layout,
    make_bank,
    make_labeled_batch,
    make_leaf,
    parametrize_loss,
    parametrize_tiny_tiles,
    raises_argument_error,
)

LOSSES = [multi_similarity_loss, circle_loss, nt_xent_loss]
TEMPERATURE_LOSSES = [supcon_loss, nt_xent_loss]


class AllocationRecorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the size in bytes of each operator result that is not a view."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result) and not operator.is_view:
            self.sizes.append(result.nbytes)
        return result


def make_batch_with_labels(labels):
    return {"embeddings": make_leaf(torch.randn(len(labels), 19)), "labels": torch.tensor(labels)}


def make_seven_row_batch():
    return make_batch_with_labels([0, 1, 0, 2, 1, 0, 3])


@parametrize_loss(*LOSSES)
@parametrize_tiny_tiles
def test_unbalanced_classes_across_tiles(tiles, loss):
    """The anchors have 18, 3, 1 and 0 positives, in a bank that spans two tiles."""
    bank = make_bank(22) | {"ref_labels": torch.tensor([0] * 18 + [1] * 3 + [2])[torch.randperm(22)]}
    assert_accurate(loss, **make_batch_with_labels([1, 3, 0, 2]), **bank)


@parametrize_loss(*LOSSES)
@settings(max_examples=3)
@given(
    labels=st.lists(st.integers(0, 3), min_size=3, max_size=9),
    bank_row_count=st.none() | st.integers(6, 30),
    layout=LAYOUT_STRATEGY,
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_random_labels_strides_and_reduction(loss, labels, bank_row_count, layout, reduction):
    torch.manual_seed(0)
    tensors = make_batch_with_labels(labels) | (make_bank(bank_row_count) if bank_row_count else {})
    assert_accurate(loss, **{name: apply_layout(value, layout) for name, value in tensors.items()}, reduction=reduction)


@parametrize_path_cases(
    ("loss", "options", "path"),
    [
        (multi_similarity_loss, {"alpha": 200.0, "beta": 400.0, "base": 0.0}, "small batch"),
        (circle_loss, {"margin": 0.25, "gamma": 256.0}, "tensor cores"),
        (nt_xent_loss, {"temperature": 0.01}, "small batch"),
        (nt_xent_loss, {"temperature": 1e-30}, "tensor cores"),
    ],
)
def test_exponentials_that_overflow_float32(loss, options):
    tensors = make_seven_row_batch()
    tensors["embeddings"].detach()[1:3] = tensors["embeddings"].detach()[0] * torch.tensor([[1], [-1]]) + 0.3
    assert_accurate(loss, **tensors, **options)


@parametrize_covering_set(LOSSES[1:] + LOSSES[:1])
def test_near_zero_loss_keeps_relative_accuracy(loss):
    labels = torch.arange(6) % 3
    rows = make_leaf(torch.eye(19)[labels] + 0.01 * torch.randn(6, 19))
    options = {"alpha": 40.0} if loss is multi_similarity_loss else {}
    assert 0 < assert_accurate(loss, embeddings=rows, labels=labels, **options).loss < 1e-4


@parametrize_all_pairs_path
def test_circle_term_that_underflows_counts_in_mean_nonzero():
    rows, labels = torch.eye(3)[[0, 0, 1, 2]], torch.tensor([0, 0, 1, 1])
    terms = circle_loss(rows, labels, margin=0.5, gamma=256.0, reduction="none")
    assert not terms[:2].any()
    assert_close(circle_loss(rows, labels, margin=0.5, gamma=256.0), terms.sum() / 4)


@parametrize_path_cases(("reduction", "path"), [("mean", "small batch"), ("mean_nonzero", "tensor cores")])
def test_mining_excludes_easy_pairs_and_anchors_without_positives(reduction):
    tensors = make_small_unbalanced_batch()
    assert_accurate(multi_similarity_loss, **tensors, mining_margin=0.05, beta=5.0, reduction=reduction)
    compute_sum = functools.partial(reference.multi_similarity_loss, **tensors, beta=5.0, reduction="sum")
    assert compute_sum(mining_margin=0.05) < compute_sum()  # mining has an effect on this batch


@pytest.mark.parametrize("labels", [[0, 1, 2], [7, 7, 7], [0]], ids=["no positives", "no negatives", "one row"])
@pytest.mark.parametrize(
    ("loss", "make_options"),
    [
        (multi_similarity_loss, dict),
        (multi_similarity_loss, lambda: {"mining_margin": 0.1, "reduction": "mean_nonzero"}),
        (circle_loss, dict),
        (nt_xent_loss, lambda: {"temperature": make_leaf(0.1)}),
    ],
)
def test_batch_without_positives_or_negatives(loss, make_options, labels):
    result = assert_accurate(loss, **make_batch_with_labels(labels), **make_options())
    if make_options() or loss is circle_loss:
        assert_all_zero(result)


@parametrize_loss(*LOSSES)
def test_empty_bank_gives_zero(loss):
    assert_all_zero(assert_accurate(loss, **make_seven_row_batch(), **make_bank(0)))


@parametrize_covering_set(LOSSES)
def test_nan_in_a_row_without_positives_gives_a_nan_loss(loss):
    options = {"mining_margin": 0.0} if loss is multi_similarity_loss else {}
    tensors = make_seven_row_batch()
    tensors["embeddings"].detach()[6, 18] = math.nan
    assert loss(**tensors, **options).isnan()
    assert getattr(reference, loss.__name__)(**tensors, **options).isnan()


@parametrize_loss(*LOSSES)
@pytest.mark.parametrize(("row_count", "bank_row_count"), [(4096, 0), (16_384, 0), (64, 55_000)])
def test_launches_and_allocations_equal_those_of_supcon(loss, row_count, bank_row_count):
    def record_work(loss):
        with torch.device("cpu"), ShapeOnlyMode():
            tensors = dict(zip(("embeddings", "labels"), make_labeled_batch(row_count, 512), strict=True))
            tensors |= make_bank(bank_row_count, 512) if bank_row_count else {}
            with (
                record_launches("sm_90", lambda variant, grid: (variant.source.name, grid)) as launches,
                AllocationRecorder() as allocations,
            ):
                loss(**tensors).backward()
        return launches, allocations.sizes

    launches, sizes = record_work(loss)
    assert launches and sizes
    assert (launches, sizes) == record_work(supcon_loss)


@parametrize_loss(*TEMPERATURE_LOSSES)
class TestLearnedTemperature:
    @parametrize_path_cases(
        ("reduction", "value", "path"),
        [("mean", 0.01, "tensor cores"), ("sum", [[0.2]], "small batch"), ("none", 5.0, "small batch")],
    )
    def test_gradient(self, loss, reduction, value):
        assert_accurate(
            loss, **make_seven_row_batch(), temperature=make_leaf(value), reduction=reduction, grad_output=3.0
        )

    def test_gradient_with_frozen_embeddings(self, loss):
        rows, labels = make_seven_row_batch().values()
        assert_accurate(loss, embeddings=rows.detach(), labels=labels, temperature=make_leaf(0.25, torch.bfloat16))

    @pytest.mark.parametrize("requires_grad", [True, False], ids=["learned", "scheduled"])
    def test_in_place_update_before_backward_does_not_change_gradients(self, loss, requires_grad):
        arguments = make_batch_with_labels([0, 1, 0]) | {"temperature": torch.tensor(0.2, requires_grad=requires_grad)}
        expected, result = evaluate_loss(loss, **arguments), loss(**arguments)
        arguments["temperature"].detach().mul_(3)
        assert_identical(run_backward(result, arguments), expected)


@pytest.mark.parametrize(
    ("loss", "name", "value"),
    [
        (multi_similarity_loss, "alpha", 0.0),
        (multi_similarity_loss, "beta", -1.0),
        (multi_similarity_loss, "base", math.nan),
        (multi_similarity_loss, "mining_margin", math.inf),
        (circle_loss, "gamma", 0.0),
        (circle_loss, "reduction", "balanced"),
        (nt_xent_loss, "temperature", 0.0),
        (nt_xent_loss, "temperature", torch.ones(2)),
        (supcon_loss, "temperature", torch.tensor(1)),
    ],
)
def test_error_names_the_invalid_option(loss, name, value):
    with raises_argument_error(name):
        loss(**make_seven_row_batch(), **{name: value})
