"""Launch and matmul counts of the all-pairs losses, and the paths that reduce them: small batches and 16-bit rows."""

import functools
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import fusedloss
from fusedloss import batch_all_triplet_loss, batch_contrastive_loss, supcon_loss
from fusedloss.kernels.runtime import interpreter
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.thresholds import override_thresholds
from fusedloss.kernels.runtime.tools import offline
from fusedloss.kernels.runtime.tools.offline import compile_launches, record_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.accuracy import assert_accurate, assert_agree, assert_identical, compile_fullgraph, evaluate_loss
from tests.support.all_pairs import force_tensor_core_path, parametrize_all_pairs_path, path_fixture  # noqa: F401
from tests.support.checked import checked_interpreter
from tests.support.inputs import make_bank, make_labeled_batch, make_leaf, parametrize_loss, parametrize_tiny_tiles
from tests.support.operators import OperatorRecorder
from tests.support.paths import shrink_tiles

LOSSES = [batch_all_triplet_loss, fusedloss.semi_hard_triplet_loss, batch_contrastive_loss, supcon_loss]
LOSSES += [fusedloss.multi_similarity_loss, fusedloss.circle_loss, fusedloss.nt_xent_loss]


def allocate_inputs(row_count, dim, bank_row_count=0, dtype=torch.float32):
    """Return uninitialized tensor arguments, for tests that only record or compile the launches."""

    def allocate_batch(count):
        return torch.empty(count, dim, dtype=dtype, requires_grad=True), torch.zeros(count, dtype=torch.int64)

    names = "embeddings", "labels", "ref_embeddings", "ref_labels"
    return dict(
        zip(names, allocate_batch(row_count) + (allocate_batch(bank_row_count) if bank_row_count else ()), strict=False)
    )


@parametrize_loss(*LOSSES)
@pytest.mark.parametrize("bank_row_count", [0, 1024])
def test_small_batch_launches_four_kernels_and_no_pytorch_operator(monkeypatch, loss, bank_row_count):
    monkeypatch.undo()  # conftest.py fills new tensors, which would count as operators
    with torch.device("cpu"):
        tensors, grad_output, launches = allocate_inputs(256, 512, bank_row_count), torch.ones(()), []
    with (
        override_hardware(TARGETS["sm_90"]),
        intercept_launches(lambda *launch: launches.append(launch)),
        OperatorRecorder() as operators,
    ):
        torch.autograd.grad(loss(**tensors), [x for x in tensors.values() if x.requires_grad], grad_output)
    assert len(launches) == 4
    assert operators.names == []


@pytest.mark.parametrize(
    ("shape", "is_small"),
    [
        *((shape, True) for shape in [(724, 512), (1024, 256), (128, 4096)]),
        *((shape, False) for shape in [(725, 512), (1025, 2), (129, 4096), (8, 512, 1025), (1024, 1024, 8)]),
    ],
    ids=str,
)
def test_small_batch_path_is_selected_within_its_size_limits(shape, is_small):
    with (
        torch.device("cpu"),
        ShapeOnlyMode(),
        record_launches("sm_90", lambda variant, grid: variant.source.name) as names,
    ):
        supcon_loss(**allocate_inputs(*shape))
    assert ("all_pairs_distances_kernel" not in names) == is_small


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_small_batch_kernels_compile_without_spills(target):
    with torch.device("cpu"), compile_launches(target) as compiled:
        evaluate_loss(batch_contrastive_loss, **allocate_inputs(100, 100, 333), normalize=True)
    assert len(compiled) == 4 and not any(kernel.spilled_bytes for kernel in compiled)


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("loss", "options", "bank_row_count"),
    [(batch_contrastive_loss, {"margin": 7.0}, 0), (supcon_loss, {"reduction": "none"}, 7)],
)
def test_small_batch_results_are_independent_of_program_order(tiles, loss, options, bank_row_count):
    embeddings, labels = make_labeled_batch(5, 19, 3)
    call = functools.partial(loss, **options)
    tensors = {"embeddings": make_leaf(embeddings), "labels": labels}
    tensors |= make_bank(bank_row_count, 19, 3) if bank_row_count else {}
    expected = assert_accurate(loss, **tensors, **options)
    with checked_interpreter(reversed):
        assert_identical(evaluate_loss(call, **tensors), expected)


def test_compiled_small_batch_launches_four_kernels():
    launches = []
    with (
        torch.device("cpu"),
        override_hardware(TARGETS["sm_90"]),
        intercept_launches(lambda *launch: launches.append(launch)),
    ):
        evaluate_loss(compile_fullgraph(supcon_loss), *allocate_inputs(256, 512).values())
    assert len(launches) == 4


@parametrize_all_pairs_path
def test_compiled_call_agrees_with_eager_call():
    embeddings, labels = make_labeled_batch(5, 19, 3)
    loss, tensors = functools.partial(batch_contrastive_loss, normalize=True, margin=1.5), (embeddings, labels)
    assert_agree(evaluate_loss(compile_fullgraph(loss), *tensors), evaluate_loss(loss, *tensors))


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
def test_compiled_call_launches_the_same_kernels_as_eager_call_without_recompiling(target):
    """Both compute the distances once if one chunk holds all anchors, and otherwise twice for each chunk."""

    def list_kernel_names(loss, shape):
        with record_launches(target, lambda variant, grid: variant.source.name) as names:
            tensors = allocate_inputs(*shape)
            torch.autograd.grad(loss(**tensors), tensors["embeddings"])
        return names

    compiled = torch.compile(supcon_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.compiler.reset()
    distance_launch_counts = {
        (1100, 8, 1300): 1,
        (5, 8, 70): 0,
        (128, 8, 9000): 1,
        (256, 8, 8192): 1,
        (257, 8, 8192): 4,
    }
    with torch.device("cpu"), override_thresholds(all_pairs_max_chunk_pairs=256 * 8192):
        for step, (shape, expected_count) in enumerate(distance_launch_counts.items()):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                names = list_kernel_names(compiled, shape)
            assert names == list_kernel_names(supcon_loss, shape)
            assert names.count("all_pairs_distances_kernel") == expected_count


@pytest.mark.parametrize("row_count", [16, 40], ids=["one chunk", "several chunks"])
def test_compiled_call_with_near_pairs_is_bitwise_equal_to_eager_call(row_count):
    embeddings, labels = make_labeled_batch(row_count, 5, 3)
    embeddings.detach()[1] = embeddings.detach()[0] + 1e-4
    loss = functools.partial(batch_contrastive_loss, margin=3.0)
    with shrink_tiles(16):
        assert_identical(
            evaluate_loss(compile_fullgraph(loss), embeddings, labels), evaluate_loss(loss, embeddings, labels)
        )


def count_matmuls(call, row_count, dim):
    """Return the work of the `tl.dot` calls in `call()`, in units of one `row_count x row_count x dim` matmul."""
    products = []

    def record_dot(builder, left, right, *rest):
        products.append(left.data.size * right.data.shape[1])
        return interpreter._create_dot(builder, left, right, *rest)

    patches = [patch for patch in interpreter._get_patches() if patch[1] != "create_dot"]
    with mock.patch.object(
        interpreter, "_get_patches", lambda: [*patches, (InterpreterBuilder, "create_dot", record_dot)]
    ):
        call()
    return sum(products) / (row_count * row_count * dim)


@pytest.mark.parametrize(
    ("dtype", "offset", "row_count", "expected_count"),
    [
        (torch.float16, 0, 16, 3),
        (torch.bfloat16, 0, 32, 6),
        (torch.float16, 30, 16, 6),
        (torch.bfloat16, 30, 32, 12),
        (torch.float32, 0, 16, 6),
    ],
    ids=str,
)
def test_16_bit_rows_halve_the_matmul_count_unless_centered(dtype, offset, row_count, expected_count):
    """With these tiles, one chunk holds 16 anchors."""
    with torch.device("cpu"), shrink_tiles(16, num_sms=1), force_tensor_core_path():
        embeddings, labels = make_labeled_batch(row_count, 16, 4)
        tensors = make_leaf(embeddings + offset, dtype), labels
        call = functools.partial(assert_accurate, batch_contrastive_loss, *tensors, margin=6.0)
        assert count_matmuls(call, row_count, 16) == expected_count


def test_gradient_matmul_of_16_bit_rows_compiles_without_spills():
    with torch.device("cpu"), ShapeOnlyMode(), record_launches("sm_90", lambda *launch: launch) as launches:
        supcon_loss(**allocate_inputs(1024, 512, dtype=torch.bfloat16)).backward()
    (matmul,) = (
        offline.compile_variant(*launch) for launch in launches if launch[0].source.name == "all_pairs_matmul_kernel"
    )
    assert matmul.tensor_core_instructions and not matmul.spilled_bytes
