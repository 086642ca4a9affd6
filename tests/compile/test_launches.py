"""Which kernels a call launches on a GPU, with which grids, and in how many variants. Nothing is compiled."""

import functools
import math

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import fusedloss
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.offline import make_argument_binder
from tests.support.accuracy import compile_fullgraph
from tests.support.compilation import get_kernel_name, get_matmul_tile, list_launches, list_variants
from tests.support.large_calls import (
    LossCall,
    allocate_leaf,
    make_bank_options,
    make_batch_call,
    make_elementwise_call,
    make_head_call,
    make_indices,
    make_logits_call,
    make_rows_call,
)
from tests.support.memory import MIB, measure_scratch_bytes

H100 = TARGETS["sm_90"]
HALF = torch.float16

# A call for each row count, and the maximum number of variants over all row counts. Each way of launching a kernel has
# up to three variants: for one row, for a multiple of 16, and for any other count.
CALLS_BY_ROW_COUNT = {
    "10 classes": (lambda rows: make_logits_call(rows, 10, dtype=HALF, loss=fusedloss.focal_loss), 9),
    "50,257 classes": (lambda rows: make_logits_call(rows, 50_257, dtype=HALF), 18),
    "128,256 classes": (lambda rows: make_logits_call(rows, 128_256, dtype=HALF), 27),
    "elementwise": (
        lambda rows: make_elementwise_call(fusedloss.binary_cross_entropy_with_logits, (rows, 100), HALF),
        9,
    ),
    "given triplets": (lambda rows: make_rows_call(fusedloss.triplet_margin_loss, 3, (rows, 100), dtype=HALF), 9),
    "batch-hard": (lambda rows: make_batch_call(rows, 100, HALF), 19),
    "batch-hard with a bank": (lambda rows: make_batch_call(rows, 100, HALF, **make_bank_options(9000, 100, HALF)), 24),
    "all pairs": (lambda rows: make_batch_call(rows, 100, HALF, fusedloss.supcon_loss), 39),
    "head": (lambda rows: make_head_call(rows, 64, 5000), 40),
    "per-token head": (lambda rows: make_head_call(rows, 64, 5000, loss=fusedloss.linear_token_stats), 40),
    "InfoNCE": (lambda rows: make_rows_call(fusedloss.info_nce_loss, 2, (rows, 100), dtype=HALF), 46),
}


@pytest.mark.parametrize(("make_call", "max_variant_count"), CALLS_BY_ROW_COUNT.values(), ids=CALLS_BY_ROW_COUNT)
def test_varying_row_count_needs_few_variants(make_call, max_variant_count):
    get_binder, variants = functools.partial(make_argument_binder, GPUTarget("cuda", 90, 32)), set()

    def add_variant(kernel, grid, args, options):
        """Triton specializes on types, constants, and which integers and addresses are multiples of 16."""
        variants.add((kernel.__name__, repr(get_binder(kernel)(*args, **options)[1:])))

    with override_hardware(H100), intercept_launches(add_variant):
        for row_count in (*range(1, 50), *range(50, 5001, 111), *range(64, 5001, 208)):
            make_call(row_count).run()
    assert 0 < len(variants) <= max_variant_count


@pytest.mark.parametrize("name", ["50,257 classes", "elementwise", "given triplets", "batch-hard", "all pairs"])
def test_torch_compile_does_not_recompile_when_kernel_choice_changes(name):
    """The first input is position 0 of sequences whose length also varies, so its row stride is dynamic too."""
    make_call, _ = CALLS_BY_ROW_COUNT[name]
    loss = make_call(1).loss
    compiled = compile_fullgraph(lambda tensors: loss(*tensors))
    for step, row_count in enumerate([5, 6, 16, 300, 1500, 2500]):
        first, *others = make_call(row_count).tensors
        first = allocate_leaf(row_count, 2 + step, first.shape[1], dtype=HALF)[:, 0].detach().requires_grad_()
        call = LossCall(lambda first, others=others: compiled([first, *others]), (first,), {})
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            assert list_launches(call, "sm_90")


@pytest.mark.parametrize("call_name", ["symmetric miner", "memory bank"])
@pytest.mark.parametrize(("target", "other_target"), [("sm_103", "sm_100"), ("sm_121", "sm_120")])
def test_targets_of_one_major_capability_launch_the_same_kernels(target, other_target, call_name):
    def list_kernels(target):
        return [(get_kernel_name(variant), variant.options.num_warps) for variant in list_variants(call_name, target)]

    assert list_kernels(target) == list_kernels(other_target)


@pytest.mark.parametrize(
    ("target", "triton_version", "is_quantized"),
    [("sm_100", "3.9.0", True), ("sm_103", "3.9.0", False), ("sm_121", "3.8.0", True), ("sm_121", "3.7.1", False)],
)
def test_head_is_quantized_only_with_fast_8bit_instructions(target, triton_version, is_quantized, monkeypatch):
    monkeypatch.setattr(triton, "__version__", triton_version)
    launches = list_launches(make_head_call(4096, 2048, 50_257, tail="8bit"), target)
    assert (
        any(get_kernel_name(variant) == "linear_cross_entropy_quantized_exponentials_kernel" for variant, _ in launches)
        == is_quantized
    )


@pytest.mark.parametrize(("frozen", "matmul_count"), [((), 3), (("weight",), 2), (("hidden", "weight"), 1)])
def test_head_skips_matmuls_of_frozen_operands(frozen, matmul_count):
    launches = list_launches(make_head_call(2048, 768, 50_257, frozen=frozen), "sm_90")
    assert len({get_kernel_name(variant) for variant, _ in launches if get_matmul_tile(variant)}) == matmul_count


def test_head_with_few_classes_splits_gradients_across_programs():
    launches = list_launches(make_head_call(65_536, 512, 256, ["linear_bias"]), "sm_90")
    for kernel_name in ("chunked_linear_weight_gradient_kernel", "chunked_linear_bias_gradient_kernel"):
        assert min(grid for variant, grid in launches if get_kernel_name(variant) == kernel_name) >= (16,)


@pytest.mark.parametrize(
    ("shape", "is_transposed"),
    [((7, 1_000_000), False), ((50_257, 4096), True), ((8, 19, 512, 1024), False)],
    ids=["few rows", "transposed", "segmentation"],
)
def test_cross_entropy_launches_two_programs_per_sm(shape, is_transposed):
    logits = allocate_leaf(*shape, dtype=HALF).T if is_transposed else allocate_leaf(*shape, dtype=HALF)
    call = LossCall(fusedloss.cross_entropy, (logits, make_indices(len(logits), *logits.shape[2:])), {})
    launches = list_launches(call, "sm_90")
    first_pass = next(launch for launch in launches if get_kernel_name(launch.variant).startswith("cross_entropy_"))
    assert min(math.prod(launch.grid) for launch in (first_pass, launches[-1])) >= 2 * H100.num_sms


def test_few_anchors_with_long_rows_use_16_warps():
    call = make_batch_call(64, 16, HALF, fusedloss.supcon_loss, **make_bank_options(55_000, 16, HALF))
    num_warps = {get_kernel_name(variant): variant.options.num_warps for variant, _ in list_launches(call, "sm_90")}
    assert num_warps["all_pairs_sums_kernel"] == num_warps["all_pairs_coefficients_kernel"] == 16


def test_few_anchors_mine_a_bank_without_copying_it():
    call = make_batch_call(64, 512, HALF, **make_bank_options(55_000, 512, HALF))
    assert len(list_launches(call, "sm_90")) == 5
    with override_hardware(H100), intercept_launches(lambda *launch: None):
        assert measure_scratch_bytes(functools.partial(call.loss, **call.options), *call.tensors) < MIB


def test_small_triplet_batch_takes_three_launches():
    assert len(list_launches(make_batch_call(256, 512), "sm_90")) == 3


def test_all_pairs_tensor_core_path_takes_twelve_launches():
    assert len(list_launches(make_batch_call(1024, 512, HALF, fusedloss.batch_all_triplet_loss), "sm_90")) == 12


@pytest.mark.parametrize("frozen", [[], ["weight"], ["hidden"]], ids=str)
def test_head_of_one_chunk_takes_at_most_eight_launches(frozen):
    assert len(list_launches(make_head_call(256, 64, 4096, frozen=frozen), "sm_90")) <= 8
