"""Kernels compile, fit in shared memory, and do not spill registers.

Compiling everything takes many minutes, so this is a covering set. `fusedloss-perf inspect --target all` is exhaustive.

- sm_90: a binary of each kernel, the shared memory of each matmul variant, and the Triton IR of every other variant.
- One target for each other set of tiles, in `make test-targets`: a binary of each kernel with each of its matmul tiles.
- The remaining targets have the tiles of one of those, so a few kernels represent them.
"""

import dataclasses
import re

import pytest
import torch
import triton

import fusedloss
from fusedloss.kernels.common.matmul import choose_matmul_tile
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.tools.offline import lower_variant
from tests.support.compilation import (
    compile_binary,
    find_matmul_loop_spills,
    find_variants,
    get_kernel_name,
    get_matmul_tile,
    list_launches,
    list_variants,
    lower_to_gpu_ir,
    select_new_variants,
)
from tests.support.kernels import find_kernels
from tests.support.large_calls import (
    CALLS,
    allocate_leaf,
    make_bank_options,
    make_batch_call,
    make_head_call,
    make_similarity_call,
)

MIN_SHARED_BYTES = min(hardware.shared_bytes for hardware in TARGETS.values())
UNQUANTIZED_CALLS = [name for name in CALLS if not name.startswith("quantized")]
# Each key has the 16-bit tiles of its value, and at least as much shared memory.
EQUIVALENT_TARGETS = {"sm_80": "sm_86", "sm_89": "sm_86", "sm_120": "sm_86", "sm_121": "sm_86"}
EQUIVALENT_TARGETS |= {"sm_103": "sm_100", "gfx950": "gfx942"}
# The kernels whose first variant may spill on sm_90.
MAX_SPILLED_BYTES = {
    "batch_hard_mine_sorted_kernel": 24 if triton.__version__.startswith("3.8") else 0,
}


def get_kernel_and_tile(variant):
    return get_kernel_name(variant), get_matmul_tile(variant)


def assert_fits_in_shared_memory(variants, target):
    for variant in variants:
        assert lower_to_gpu_ir(variant).shared_bytes <= TARGETS[target].shared_bytes, get_kernel_name(variant)


def test_calls_launch_every_kernel():
    launched = {get_kernel_name(variant) for call_name in CALLS for variant in list_variants(call_name, "sm_90")}
    assert launched == {kernel.__name__ for kernel in find_kernels()}


@pytest.mark.fast  # so that it also runs on the older releases of Triton
@pytest.mark.parametrize("call_name", CALLS)
def test_variants_compile_and_fit_in_shared_memory_on_sm_90(call_name):
    first_variants = select_new_variants(call_name, "sm_90", get_kernel_name)
    for variant in select_new_variants(call_name, "sm_90", lambda variant: variant):
        if variant in first_variants:
            # Kernels without a `MatmulTile` have similar blocks on all targets, so they get the smallest limit.
            limit = TARGETS["sm_90"].shared_bytes if get_matmul_tile(variant) else MIN_SHARED_BYTES
            assert compile_binary(variant).shared_bytes <= limit, get_kernel_name(variant)
        elif get_matmul_tile(variant):
            assert_fits_in_shared_memory([variant], "sm_90")
        else:
            lower_variant(variant, "ttir")


@pytest.mark.parametrize("call_name", CALLS)
def test_first_variant_of_each_kernel_does_not_spill_on_sm_90(call_name):
    binaries = map(compile_binary, select_new_variants(call_name, "sm_90", get_kernel_name))
    spills = {
        each.name: each.spilled_bytes for each in binaries if each.spilled_bytes > MAX_SPILLED_BYTES.get(each.name, 0)
    }
    assert spills == {}


@pytest.mark.parametrize("call_name", ["50,257 classes", "head", "sigmoid focal", "SigLIP"])
def test_hot_variants_do_not_spill_on_sm_90(call_name):
    launches = [launch for launch in list_launches(CALLS[call_name](), "sm_90") if launch.grid != (1,)]
    assert [get_kernel_name(variant) for variant, _ in launches if compile_binary(variant).spilled_bytes] == []


@pytest.mark.parametrize(
    ("make_call", "kernel_name"),
    [
        (lambda: make_head_call(512, 256, 4096, softcap=30.0), "linear_cross_entropy_exponentials_kernel"),
        (lambda: make_head_call(8192, 256, 128_256, reduction="none"), "linear_cross_entropy_grad_logits_kernel"),
        (lambda: make_similarity_call(32_768), "chunked_linear_weight_gradient_kernel"),
    ],
    ids=["soft cap", "recomputed logits", "rescaled float32 gradient"],
)
def test_last_variant_of_matmul_does_not_spill_on_sm_90(make_call, kernel_name):
    variants = [
        variant for variant, _ in list_launches(make_call(), "sm_90") if get_kernel_name(variant) == kernel_name
    ]
    assert not compile_binary(variants[-1]).spilled_bytes


def test_sorted_miner_does_not_spill_in_its_main_loop():
    """Its second loop covers only the few tiles that contain positives. There Triton 3.8 spills six scalars."""
    (miner,) = find_variants("large triplet batch", "sm_90", "batch_hard_mine_sorted_kernel")
    main_loop = re.search(r"(?s)HGMMA.*?RED", compile_binary(miner).binary.asm["sass"])[0]
    assert not re.search("STL|LDL", main_loop)


@pytest.mark.parametrize(
    ("make_call", "kernel_name"),
    [
        (lambda: make_batch_call(2048, 512, torch.bfloat16), "batch_hard_mine_sorted_kernel"),
        (CALLS["symmetric miner"], "batch_hard_mine_symmetric_kernel"),
        (CALLS["four directions"], "linear_cross_entropy_exponentials_kernel"),
        (
            lambda: make_similarity_call(2304, symmetric=True, temperature=allocate_leaf(dtype=torch.float32)),
            "info_nce_partial_stats_kernel",
        ),
    ],
    ids=["sorted miner", "symmetric miner", "four directions", "learned temperature"],
)
def test_matmul_that_may_spill_does_not_in_its_inner_loop(make_call, kernel_name):
    variants = (variant for variant, _ in list_launches(make_call(), "sm_90"))
    binary = compile_binary(next(variant for variant in variants if get_kernel_name(variant) == kernel_name))
    assert not find_matmul_loop_spills(binary)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_single_pass_miner_fits_and_does_not_spill(target):
    call = make_batch_call(64, 512, loss=fusedloss.mine_batch_hard, **make_bank_options(55_000, 512))
    miner = compile_binary(list_launches(call, target)[0].variant)
    assert miner.name == "batch_hard_mine_single_pass_kernel"
    assert miner.shared_bytes <= TARGETS[target].shared_bytes
    assert not miner.spilled_bytes


@pytest.mark.targets
@pytest.mark.parametrize("call_name", UNQUANTIZED_CALLS)
@pytest.mark.parametrize("target", ["sm_86", "sm_100", "gfx942"])
def test_each_kernel_and_tile_compiles_and_fits_in_shared_memory(target, call_name):
    for variant in select_new_variants(call_name, target, get_kernel_and_tile):
        assert compile_binary(variant).shared_bytes <= TARGETS[target].shared_bytes, get_kernel_name(variant)


@pytest.mark.parametrize("target", ["sm_89", "sm_100", "sm_120", "gfx950"])  # the others equal one, or do not quantize
def test_8bit_matmuls_fit_in_shared_memory(target):
    variants = {
        get_kernel_and_tile(variant): variant
        for variant in list_variants("quantized head", target)
        if get_matmul_tile(variant) and re.search("i8|fp8", str(variant.source.signature))
    }
    assert len(variants) >= 3
    assert_fits_in_shared_memory(variants.values(), target)


def test_cross_entropy_compiles_to_amd_binaries():
    for variant in list_variants("50,257 classes", "gfx942"):
        assert compile_binary(variant).shared_bytes <= TARGETS["gfx942"].shared_bytes


@pytest.mark.parametrize(("target", "equivalent_target"), EQUIVALENT_TARGETS.items())
def test_equivalent_target_has_equal_tile_config_and_sufficient_shared_memory(target, equivalent_target):
    def choose_tile(name):
        with override_hardware(TARGETS[name]):
            return dataclasses.replace(choose_matmul_tile(torch.zeros(1), torch.bfloat16), max_programs=0)

    assert choose_tile(target) == choose_tile(equivalent_target)
    assert TARGETS[target].shared_bytes >= TARGETS[equivalent_target].shared_bytes
    for call_name in ("head", "float32 head"):  # float32 tiles may differ
        assert_fits_in_shared_memory(
            find_variants(call_name, target, "linear_cross_entropy_exponentials_kernel"), target
        )
