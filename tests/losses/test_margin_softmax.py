"""Tests of `margin_softmax_loss`. Each runs on the small-batch kernels and on the head's, unless it selects one.

The head may compute a mean's gradients in forward, but those of `reduction="none"` only in backward.
"""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
from torch import bfloat16, float16, float32

from fusedloss import margin_softmax_loss, reference
from fusedloss.kernels.runtime.tools.offline import compile_launches, record_launches
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_close,
    cast_arguments,
    compile_fullgraph,
    evaluate_loss,
)
from tests.support.contrastive import make_uninitialized_leaf, parametrize_by_path
from tests.support.inputs import (
    apply_layout,
    make_leaf,
    parametrize_invalid_arguments,
    parametrize_mean_and_none,
    parametrize_tiny_tiles,
    raises_argument_error,
)
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.paths import parametrize_head_path, parametrize_small_and_head_paths
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = parametrize_small_and_head_paths


def make_inputs(row_count=11, dim=19, class_count=37, *, dtype=float32, center_weight=0.5):
    """Return embeddings, centers of different norms, and labels.

    Each embedding is `center_weight` times its center's direction, plus noise.
    """
    directions, labels = torch.randn(class_count, dim), torch.randint(class_count, (row_count,))
    embeddings = center_weight * directions[labels] + torch.randn(row_count, dim)
    return make_leaf(embeddings, dtype), make_leaf(directions * (0.1 + torch.rand(class_count, 1)), dtype), labels


def assert_accurate_margin(embeddings, centers, labels, **options):
    """Also check the non-target centers' gradient separately, because the targets dominate the centers' gradient."""
    non_targets = {"centers": ~torch.isin(torch.arange(len(centers)), labels.long())}
    return assert_accurate(margin_softmax_loss, embeddings, centers, labels, gradient_subsets=non_targets, **options)


def assert_matches_float64(actual, arguments, precision=float32, **options):
    expected = evaluate_loss(reference.margin_softmax_loss, **cast_arguments(arguments, torch.float64), **options)
    assert_close(actual.loss, expected.loss)
    for name, gradient in expected.gradients.items():
        assert actual.gradients[name].dtype == arguments[name].dtype
        assert_close(actual.gradients[name], gradient, precision, name=name)


def make_keyword_arguments(batch):
    return dict(zip(("embeddings", "centers", "labels"), batch, strict=True))


@pytest.mark.parametrize(
    ("name", "margin", "options"),
    [("ArcFaceLoss", 0.5, {}), ("CosFaceLoss", 0.35, {"arc_margin": 0, "cos_margin": 0.35})],
)
def test_matches_pytorch_metric_learning(name, margin, options):
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    embeddings, centers, labels = make_inputs()
    embeddings.detach()[0] = 0.02 * embeddings[0] - centers[labels[0]]  # an angle above pi - margin
    module = getattr(losses, name)(*centers.shape, margin=margin, scale=64).double()

    def compute_peer_loss(embeddings, centers, labels, **_):
        return torch.func.functional_call(module, {"weight": centers}, (embeddings, labels))

    assert_accurate(margin_softmax_loss, embeddings, centers, labels, reference_fn=compute_peer_loss, **options)


@pytest.mark.parametrize(("dtype", "reduction"), [(float32, "none"), (bfloat16, "mean"), (float16, "none")], ids=str)
def test_accuracy_with_both_margins(dtype, reduction):
    assert_accurate_margin(*make_inputs(dtype=dtype), scale=30.0, cos_margin=0.2, reduction=reduction, grad_output=3.0)


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("path", "reduction"), [("small", "none"), ("head", "mean"), ("head", "none")], indirect=["path"]
)
def test_multiple_chunks_and_slices(tiles, reduction):
    assert_accurate_margin(*make_inputs(35, class_count=40), reduction=reduction)


@pytest.mark.parametrize(
    ("shape", "input_layouts", "scale", "arc_margin", "reduction"),
    [
        ((3, 3, 21), ("transposed", "cropped", "sliced"), 1, 0, "sum"),
        ((20, 40, 50), ("sliced", "odd offset", "cropped"), 16.0, 2.0, "none"),
        ((16, 32, 32), ("cropped", "transposed", "odd offset"), 16.0, 0.3, "mean"),
    ],
    ids=str,
)
def test_accuracy_with_strides_and_options(shape, input_layouts, scale, arc_margin, reduction):
    inputs = map(apply_layout, make_inputs(*shape), input_layouts)
    assert_accurate_margin(*inputs, scale=scale, arc_margin=arc_margin, reduction=reduction)


@pytest.mark.parametrize(("dtype", "reduction"), [(float32, "mean"), (bfloat16, "none")], ids=str)
def test_loss_near_zero_keeps_relative_accuracy(dtype, reduction):
    batch = make_inputs(dim=64, dtype=dtype, center_weight=8)
    assert 0 < assert_accurate_margin(*batch, reduction=reduction, allow_float32_error=True).loss.max() < 1e-6


@parametrize_by_path(
    "factor, dtype, reduction",
    both=[(1, float32, "mean"), (3, bfloat16, "none"), (-1, float16, "mean")],
    small_only=[(3, float16, "mean"), (-1, float32, "none")],
)
def test_cosines_of_exactly_1_and_minus_1(factor, dtype, reduction):
    _, centers, labels = make_inputs()
    centers = make_leaf((8 * centers).round(), dtype)  # so that multiples are exact
    assert_accurate_margin(make_leaf(factor * centers[labels], dtype), centers, labels, scale=8.0, reduction=reduction)


@parametrize_mean_and_none
def test_angle_below_float32_cosine_resolution(reduction):
    noise, centers, labels = make_inputs()
    angle, options = 1e-4, {"scale": 8.0, "reduction": reduction}
    arguments = make_keyword_arguments(
        (make_leaf(F.normalize(centers[labels]) + angle * F.normalize(noise)), centers, labels)
    )
    actual = evaluate_loss(margin_softmax_loss, **arguments, **options)
    expected = evaluate_loss(reference.margin_softmax_loss, **cast_arguments(arguments, torch.float64), **options)
    assert_close(actual.loss, expected.loss)
    for name, gradient in expected.gradients.items():  # its direction is a float32 difference of close rows
        assert_close(actual.gradients[name], gradient, name=name, allowance=2 * torch.finfo().eps / angle)


@parametrize_mean_and_none
def test_margin_beyond_the_exponent_range(reduction):
    assert_accurate_margin(
        *make_inputs(center_weight=8), scale=256.0, cos_margin=1.0, reduction=reduction, allow_float32_error=True
    )


def test_zero_rows_have_zero_cosine_and_zero_gradient():
    embeddings, centers, labels = make_inputs()
    embeddings.detach()[2] = centers.detach()[labels[5]] = 0
    gradients = assert_accurate_margin(embeddings, centers, labels).gradients
    assert not gradients["embeddings"][2].any() and not gradients["centers"][labels[5]].any()


def test_single_class_gives_zero():
    for value in evaluate_loss(margin_softmax_loss, *make_inputs(class_count=1)).get_named_tensors().values():
        assert not value.any()


@pytest.mark.parametrize("autocast", [bfloat16, float16], ids=str)
def test_autocast_casts_embeddings_and_centers(autocast):
    embeddings, centers, labels = make_inputs(dtype=autocast)
    arguments = make_keyword_arguments((embeddings, make_leaf(centers), labels))
    assert_matches_float64(evaluate_loss(margin_softmax_loss, **arguments, autocast=autocast), arguments, autocast)


@parametrize_by_path(
    "embedding_dtype, center_dtype", both=[(bfloat16, float32), (float16, bfloat16)], small_only=[(float32, float16)]
)
def test_mixed_dtypes_are_multiplied_in_float32(embedding_dtype, center_dtype):
    embeddings, centers, labels = make_inputs()
    batch = make_leaf(embeddings, embedding_dtype), make_leaf(centers, center_dtype), labels.to(torch.uint8)
    arguments = make_keyword_arguments(batch)
    assert_matches_float64(evaluate_loss(margin_softmax_loss, **arguments), arguments)


@parametrize_mean_and_none
@parametrize_head_path  # tests/contract compiles the small-batch path
def test_compiled_call_matches_eager(reduction):
    arguments = make_keyword_arguments(make_inputs()) | {"reduction": reduction}
    assert_agree(
        evaluate_loss(compile_fullgraph(margin_softmax_loss), **arguments),
        evaluate_loss(margin_softmax_loss, **arguments),
    )


def make_uninitialized_inputs(class_count, dtype):
    embeddings, centers = (make_uninitialized_leaf(row_count, 512, dtype=dtype) for row_count in (1024, class_count))
    return embeddings, centers, torch.zeros(1024, dtype=torch.int64)


@pytest.mark.parametrize(
    ("dtype", "workspace_mib", "matmul_count"),
    [(float32, None, 4), (bfloat16, None, 4), (bfloat16, 1100, 3)],
    ids=str,
)
@parametrize_head_path
def test_matmul_count_and_scratch_memory_for_a_million_centers(monkeypatch, dtype, workspace_mib, matmul_count):
    monkeypatch.undo()  # filling new buffers with NaN would write gigabytes
    with torch.device("cpu"), record_launches("sm_90", lambda variant, grid: variant.source.name) as launches:
        batch = make_uninitialized_inputs(1_000_000, dtype)
        scratch_bytes = measure_scratch_bytes(margin_softmax_loss, *batch, workspace_mib=workspace_mib)
    matmul_kernels = [
        f"linear_cross_entropy_{name}_kernel" for name in ("partial_stats", "exponentials", "grad_logits")
    ]
    matmul_kernels += ["chunked_linear_hidden_gradient_kernel", "chunked_linear_weight_gradient_kernel"]
    assert sum(kernel in launches for kernel in matmul_kernels) == matmul_count
    float32_gradient_bytes = 0 if dtype == float32 else 4 * batch[1].numel()
    assert scratch_bytes - float32_gradient_bytes <= (workspace_mib or 768) * MIB


@parametrize_mean_and_none
@parametrize_head_path
def test_multi_program_kernels_do_not_spill_on_sm_90(reduction):
    with torch.device("cpu"), compile_launches("sm_90") as launches:
        evaluate_loss(margin_softmax_loss, *make_uninitialized_inputs(16_000, bfloat16), reduction=reduction)
    # Triton 3.8 spills these bytes for InfoNCE too, so they are not caused by the margin.
    allowed_bytes = {"linear_cross_entropy_exponentials_kernel": 8} if triton.__version__.startswith("3.8") else {}
    spills = [
        (launch.name, launch.spilled_bytes)
        for launch in launches
        if launch.grid != (1,) and launch.spilled_bytes > allowed_bytes.get(launch.name, 0)
    ]
    assert spills == []


@pytest.mark.parametrize("label", [37, -1])
def test_label_out_of_range_raises(label):
    with torch.device("cpu"), pytest.raises(IndexError):
        embeddings, centers, labels = make_inputs()
        margin_softmax_loss(embeddings, centers, labels.index_fill(0, torch.tensor(3), label))


@parametrize_invalid_arguments(
    {
        "embeddings: 1-D": lambda: {"embeddings": torch.randn(19)},
        "centers: dim mismatch": lambda: {"centers": torch.randn(37, 18)},
        "centers: empty": lambda: {"centers": torch.randn(0, 19)},
        "labels: floating": lambda: {"labels": torch.zeros(11)},
        "labels: too few": lambda: {"labels": torch.arange(10)},
        "scale: zero": lambda: {"scale": 0},
        "arc_margin: in degrees": lambda: {"arc_margin": 28.6},
        "cos_margin: NaN": lambda: {"cos_margin": math.nan},
        "workspace_mib: too small": lambda: {"workspace_mib": 0.001},
    }
)
@parametrize_head_path
def test_error_names_invalid_argument(name, change):
    with raises_argument_error(name):
        margin_softmax_loss(**make_keyword_arguments(make_inputs()) | change())


ROW_COUNTS, CLASS_COUNTS = [4, 7, 0], [0, 24, 13]  # by rank


def evaluate_loss_on_rank(embeddings, centers, labels, weights, reduction):
    rank = dist.get_rank()
    local_inputs = (
        make_leaf(embeddings.split(ROW_COUNTS)[rank], centers.dtype),
        make_leaf(centers.split(CLASS_COUNTS)[rank], centers.dtype),
    )
    grad_output = weights.split(ROW_COUNTS)[rank] if reduction == "none" else 3.0
    options = {"reduction": reduction, "objective": lambda loss: (grad_output * loss).sum(), "group": dist.group.WORLD}
    return evaluate_loss(margin_softmax_loss, *local_inputs, labels.split(ROW_COUNTS)[rank], **options)


@USES_RANK_POOL
@pytest.mark.parametrize(("dtype", "reduction"), [(float32, "mean"), (float32, "none"), (float16, "sum")], ids=str)
@parametrize_head_path
def test_uneven_shards_match_unsharded_result(dtype, reduction):
    with torch.device("cpu"):
        batch, weights = make_inputs(dtype=dtype), torch.rand(sum(ROW_COUNTS))
        results = run_on_ranks(len(ROW_COUNTS), evaluate_loss_on_rank, *batch, weights, reduction)
        grad_output = weights if reduction == "none" else 3.0
        options = {"reduction": reduction, "objective": lambda loss: (grad_output * loss).sum()}
        expected = evaluate_loss(
            reference.margin_softmax_loss, **cast_arguments(make_keyword_arguments(batch), torch.float64), **options
        )
    losses = [result.loss for result in results]
    for loss in [torch.cat(losses)] if reduction == "none" else losses:
        assert_close(loss, expected.loss)
    for name, factor in {"embeddings": len(ROW_COUNTS), "centers": 1}.items():  # DDP divides by the number of ranks
        gradient = torch.cat([result.gradients[name] for result in results])
        assert_close(gradient, factor * expected.gradients[name], dtype, name=name)
