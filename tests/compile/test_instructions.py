"""Compiled kernels contain the instructions that their speed depends on."""

import re

import pytest
import torch

import fusedloss
from tests.support.compilation import (
    compile_binary,
    find_variants,
    get_kernel_name,
    get_matmul_tile,
    list_launches,
    list_variants,
)
from tests.support.large_calls import (
    LossCall,
    allocate_leaf,
    make_elementwise_call,
    make_indices,
    make_rows_call,
)

VECTOR_LOAD, VECTOR_STORE = r"ld\.global\S*\.v4\.b32", r"st\.global\S*\.v4\.b32"
GRADIENT_MATMULS = "chunked_linear_hidden_gradient_kernel", "chunked_linear_weight_gradient_kernel"
QUANTIZED_LOGITS_MATMUL = "linear_cross_entropy_quantized_exponentials_kernel"


def compile_kernels(call_name, target, *kernel_names):
    return [compile_binary(variant) for variant in find_variants(call_name, target, *kernel_names)]


def compile_8bit_matmul(kernel_name, target):
    """Compile the first variant of `kernel_name` that has 8-bit operands."""
    variants = find_variants("quantized head", target, kernel_name)
    return compile_binary(next(variant for variant in variants if re.search("i8|fp8", str(variant.source.signature))))


def test_odd_class_count_uses_16_byte_loads_and_stores():
    kernel_names = "cross_entropy_forward_kernel", "cross_entropy_backward_kernel"
    for kernel in compile_kernels("50,257 classes", "sm_90", *kernel_names):
        assert re.search(VECTOR_LOAD, kernel.assembly) and re.search(VECTOR_STORE, kernel.assembly)


def allocate_float16(*shape):
    return allocate_leaf(*shape, dtype=torch.float16)


IRREGULAR_CALLS = {
    "slice of padded logits": lambda: LossCall(
        fusedloss.cross_entropy, (allocate_float16(2048, 50_304)[:, :50_257], make_indices(2048)), {}
    ),
    "probabilities of 1,000 classes": lambda: make_rows_call(
        fusedloss.cross_entropy, 2, (64, 1000), dtype=torch.float16
    ),
    "odd element count": lambda: make_elementwise_call(fusedloss.binary_cross_entropy, (9999,), torch.float16),
    "1,000 dimensions": lambda: make_rows_call(fusedloss.triplet_margin_loss, 3, (50_000, 1000), dtype=torch.float16),
    "transposed rows": lambda: LossCall(
        fusedloss.triplet_margin_loss, tuple(allocate_float16(512, 8192).T for _ in range(3)), {}
    ),
}


@pytest.mark.parametrize("call_name", IRREGULAR_CALLS)
def test_irregular_layouts_use_16_byte_loads_and_do_not_spill(call_name):
    call = IRREGULAR_CALLS[call_name]()
    variants = [launch.variant for launch in list_launches(call, "sm_90")]
    variants = [each for each in variants if get_kernel_name(each).endswith(("_forward_kernel", "_backward_kernel"))]
    assert variants
    for kernel in map(compile_binary, variants):
        load_count = len(re.findall(VECTOR_LOAD, kernel.assembly))
        assert load_count >= (4 if call.loss is fusedloss.cross_entropy else 2), kernel.name
        assert not kernel.spilled_bytes


@pytest.mark.parametrize(
    ("call_name", "kernel_names"),
    [
        ("large triplet batch", ["batch_hard_mine_sorted_kernel"]),
        ("head", ["linear_cross_entropy_exponentials_kernel", *GRADIENT_MATMULS]),
    ],
)
def test_matmuls_use_tensor_cores_and_asynchronous_loads(call_name, kernel_names):
    for kernel in compile_kernels(call_name, "sm_90", *kernel_names):
        assert "wgmma.mma_async" in kernel.assembly and "cp.async.bulk.tensor" in kernel.assembly
    for kernel in compile_kernels(call_name, "sm_80", *kernel_names):
        assert "mma.sync" in kernel.assembly and "cp.async.cg.shared.global" in kernel.assembly


def test_tile_loads_on_sm_120_do_not_call_the_driver():
    """Triton 3.6 emits that call for tensor descriptors."""
    assert not any("tensordesc" in str(variant.source.signature) for variant in list_variants("head", "sm_120"))
    for kernel in compile_kernels("head", "sm_120", GRADIENT_MATMULS[0]):
        assert b"__cuda_syscall_cp" not in kernel.binary.asm["cubin"]


@pytest.mark.parametrize("kernel_name", [QUANTIZED_LOGITS_MATMUL, *GRADIENT_MATMULS])
def test_quantized_matmuls_use_8bit_tensor_cores_on_sm_90(kernel_name):
    kernel = compile_8bit_matmul(kernel_name, "sm_90")
    operand_types = "s8.s8" if kernel_name == QUANTIZED_LOGITS_MATMUL else "e5m2.e4m3"
    assert re.search(rf"wgmma\S+{operand_types}", kernel.assembly) and "cp.async.bulk.tensor" in kernel.assembly


def test_quantized_logits_matmul_does_not_spill_on_sm_90():
    assert not any(
        kernel.spilled_bytes for kernel in compile_kernels("quantized head", "sm_90", QUANTIZED_LOGITS_MATMUL)
    )


@pytest.mark.parametrize("kernel_name", [QUANTIZED_LOGITS_MATMUL, *GRADIENT_MATMULS])
def test_quantized_matmuls_use_8bit_tensor_cores_on_gfx950(kernel_name):
    operand_type = "i8" if kernel_name == QUANTIZED_LOGITS_MATMUL else "f8"
    assert re.search(rf"v_mfma\w+_{operand_type}", compile_8bit_matmul(kernel_name, "gfx950").assembly)


@pytest.mark.parametrize("call_name", ["large triplet batch", "head", "per-token head", "symmetric InfoNCE", "SigLIP"])
def test_tensor_core_instructions_overlap_on_sm_90(call_name):
    """If ptxas cannot prove the accumulators safe, it waits for each instruction, which costs a third of the speed."""
    for kernel in map(compile_binary, filter(get_matmul_tile, list_variants(call_name, "sm_90"))):
        instructions = re.findall("HGMMA.*", kernel.binary.asm["sass"])
        assert any("gsb0" not in instruction for instruction in instructions), kernel.name


@pytest.mark.parametrize(
    ("call_name", "kernel_name"),
    [("32,000 classes", "cross_entropy_forward_kernel"), ("head", "chunked_linear_compaction_kernel")],
)
def test_target_range_assertion_is_compiled_in(call_name, kernel_name):
    assert all("__assertfail" in kernel.assembly for kernel in compile_kernels(call_name, "sm_90", kernel_name))
