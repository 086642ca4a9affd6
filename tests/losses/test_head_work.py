"""The kernel variants, matmuls and allocations of `linear_cross_entropy` at a language model's size. No kernel runs."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from fusedloss import info_nce_loss, linear_cross_entropy
from fusedloss.autograd.common.vocab_parallel import VocabLayout
from fusedloss.functional import sharded_head
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.tools.offline import record_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.accuracy import evaluate_loss
from tests.support.head import count_matmuls
from tests.support.memory import MIB, AllocationCounter

HIDDEN_SIZE, CLASS_COUNT = 4096, 128_256
WORLD_SIZE = 8


def allocate_inputs(token_count, class_count=CLASS_COUNT, dtype=torch.bfloat16):
    """Return uninitialized hidden states, weight and targets."""
    hidden = torch.empty(token_count, HIDDEN_SIZE, dtype=dtype, requires_grad=True)
    weight = torch.empty(class_count, HIDDEN_SIZE, dtype=dtype, requires_grad=True)
    return hidden, weight, torch.empty(token_count, dtype=torch.int64)


def record_variants(token_count, gpu_target, dtype=torch.bfloat16, **options):
    """Return the set of kernel variants that forward and backward launch on `gpu_target`."""
    with torch.device("cpu"), ShapeOnlyMode(), record_launches(gpu_target, lambda variant, grid: variant) as variants:
        evaluate_loss(linear_cross_entropy, *allocate_inputs(token_count, dtype=dtype), **options)
    return set(variants)


@contextlib.contextmanager
def simulate_sm_90():
    """Plan for sm_90, on tensors without storage."""
    with torch.device("cpu"), ShapeOnlyMode(), override_hardware(TARGETS["sm_90"]):
        yield


@pytest.mark.parametrize(
    ("first_token_count", "second_token_count", "gpu_target", "options"),
    [
        (4096, 4093, "sm_90", {}),
        (8192, 7001, "sm_90", {}),
        (3000, 300, "sm_90", {}),
        (4096, 4093, "sm_80", {}),
        (4096, 4093, "sm_90", {"reduction": "none"}),
        (4096, 4093, "sm_90", {"return_stats": True}),
        (4096, 4093, "sm_90", {"dtype": torch.float16}),
    ],
    ids=str,
)
def test_new_token_count_compiles_no_new_variant(first_token_count, second_token_count, gpu_target, options):
    compiled_variants = record_variants(first_token_count, gpu_target, **options)
    assert not record_variants(second_token_count, gpu_target, **options) - compiled_variants


@pytest.mark.parametrize("token_count", [3000, 7001])
def test_multiple_chunks_compile_only_weight_gradient_modes_and_scaling(token_count):
    new_variants = record_variants(token_count, "sm_90") - record_variants(2048, "sm_90")
    expected_names = ["chunked_linear_weight_gradient_kernel"] * 3 + ["scale_in_place_kernel"]
    assert sorted(variant.source.name for variant in new_variants) == expected_names


@pytest.fixture
def fake_group(monkeypatch):
    """A process group whose collectives do nothing, and whose ranks have equal shards."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD_SIZE)
    size, start = CLASS_COUNT // WORLD_SIZE, torch.zeros((), dtype=torch.int64)
    layout = VocabLayout(0, CLASS_COUNT, size, size, WORLD_SIZE, dist.group.WORLD.group_name, start)
    monkeypatch.setattr(sharded_head, "exchange_class_shards", lambda *_, **__: (layout, None, True))
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("token_count", "reduction", "expected"), [(8192, "mean", 3), (65_536, "sum", 3), (8192, "none", 3)]
)
def test_matmul_count_with_sharded_weight(fake_group, token_count, reduction, expected):
    local_class_count = CLASS_COUNT // WORLD_SIZE
    with simulate_sm_90(), count_matmuls(token_count, local_class_count) as matmul_fractions:
        inputs = allocate_inputs(token_count, local_class_count)
        evaluate_loss(linear_cross_entropy, *inputs, reduction=reduction, group=fake_group)
    assert sum(matmul_fractions) == pytest.approx(expected)


def test_sharded_per_token_losses_stay_within_the_workspace(fake_group):
    """These tokens' logits would take 1 GiB on each rank."""
    with simulate_sm_90(), count_matmuls(32_768, CLASS_COUNT // WORLD_SIZE) as matmul_fractions:
        hidden, weight, target = allocate_inputs(32_768, CLASS_COUNT // WORLD_SIZE)
        with AllocationCounter() as allocations:
            losses = linear_cross_entropy(hidden, weight, target, reduction="none", group=fake_group)
        assert allocations.total <= 700 * MIB  # also counts the statistics of each chunk, which are freed
        losses.sum().backward()
    assert 3 < sum(matmul_fractions) < 4


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, {}), (torch.float32, {"normalize": False, "reduction": "none"})], ids=str
)
def test_symmetric_info_nce_takes_four_matmuls(dtype, options):
    with simulate_sm_90(), count_matmuls(8192, 20_000) as matmul_fractions:
        queries, keys, _ = allocate_inputs(8192, 20_000, dtype)
        evaluate_loss(info_nce_loss, queries, keys, symmetric=True, **options)
    assert sum(matmul_fractions) == pytest.approx(4)


def test_default_workspace_for_65536_tokens():
    """The plan has 12 chunks. With more, the weight's gradient would be summed in 2 GiB of float32."""
    with simulate_sm_90(), count_matmuls(65_536, CLASS_COUNT) as matmul_fractions:
        hidden, weight, target = allocate_inputs(65_536)
        with AllocationCounter() as allocations:
            torch.autograd.grad(linear_cross_entropy(hidden, weight, target), (hidden, weight))
    assert allocations.total - hidden.nbytes - weight.nbytes <= 1770 * MIB
    assert sum(matmul_fractions) == pytest.approx(3)
