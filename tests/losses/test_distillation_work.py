"""The matmul count and memory of `linear_distillation_loss`, its float16 scaling, and its agreement with TRL."""

import pytest
import torch

from fusedloss import LinearHead, linear_distillation_loss
from fusedloss.kernels.distillation.linear_heads import _ChunkLogits
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.accuracy import assert_agree, evaluate_loss
from tests.support.distillation import (
    assert_accurate_linear_distillation,
    compute_fused_loss,
    make_distillation_inputs,
)
from tests.support.inputs import IGNORE_INDEX, parametrize_tiny_tiles
from tests.support.interpreter_stub import skip_interpreted_kernels
from tests.support.memory import MIB, AllocationCounter, measure_scratch_bytes
from tests.support.workspace import get_min_workspace_mib

TOKEN_COUNT, HIDDEN_SIZE, CLASS_COUNT = 8192, 4096, 128_256  # Llama 3 8B


def measure_llama_call(is_weight_frozen=False, **options):
    """Return the matmul count of forward plus backward on an H100, and the bytes allocated beyond the gradients."""
    chunk_sizes = []

    def record_matmul(kernel, grid, args, launch_options):
        arguments = dict(zip(kernel.arg_names, args, strict=True))
        if kernel.__name__ == "distillation_logits_kernel":
            chunk_sizes.append(arguments["logits"].chunk.size)
        # A chunk launches the weight gradient's kernel in several modes, of which only one does any work.
        elif kernel.__name__ == "chunked_linear_hidden_gradient_kernel" or arguments.get("mode") == "write":
            chunk_sizes.append(arguments["chunk"].size)

    with torch.device("cpu"), ShapeOnlyMode(), override_hardware(TARGETS["sm_90"]), intercept_launches(record_matmul):
        hidden, weight, *teacher = (
            torch.empty(row_count, HIDDEN_SIZE, dtype=torch.bfloat16) for row_count in 2 * (TOKEN_COUNT, CLASS_COUNT)
        )
        leaves = [x.requires_grad_() for x in ([hidden] if is_weight_frozen else [hidden, weight])]
        with AllocationCounter() as allocations:
            loss = linear_distillation_loss(hidden, weight, *teacher, **options)
            torch.autograd.grad(loss.sum(), leaves)
    return sum(chunk_sizes) / TOKEN_COUNT, allocations.total - sum(x.nbytes for x in leaves)


def test_matmul_count_and_memory_at_llama_3_size():
    matmul_count, allocated_bytes = measure_llama_call(beta=0.5)
    assert matmul_count == 4
    assert allocated_bytes <= 1.3 * 2**30
    assert measure_llama_call(is_weight_frozen=True, reduction="sum")[0] == 3
    assert measure_llama_call(reduction="none")[0] == 6


@parametrize_tiny_tiles
def test_no_logits_are_computed_for_ignored_tokens(tiles, monkeypatch):
    original_compute_logits, written_row_counts = _ChunkLogits.compute_logits, []

    def count_written_rows(self, chunk):
        self.logits.fill_(torch.nan)
        block = original_compute_logits(self, chunk)
        written_row_counts.append(self.logits[:, 0].isfinite().sum().item())
        return block

    monkeypatch.setattr(_ChunkLogits, "compute_logits", count_written_rows)
    *tensors, target = make_distillation_inputs((48,), 9, hidden_sizes=(4, 4))
    with torch.no_grad():
        compute_fused_loss(*tensors, target.where(torch.arange(48) % 8 == 0, IGNORE_INDEX))
    assert sum(written_row_counts) == 2 * 16  # one tile of rows for each model


def test_peak_memory_is_within_the_reported_minimum_workspace():
    inputs = make_distillation_inputs((260,), 700, torch.bfloat16)
    min_mib = get_min_workspace_mib(compute_fused_loss, *inputs)
    with skip_interpreted_kernels():
        assert measure_scratch_bytes(compute_fused_loss, *inputs, workspace_mib=min_mib) <= min_mib * MIB


@parametrize_tiny_tiles
def test_float16_does_not_flush_tokens_with_small_gradients(tiles):
    """The 36 tokens are two chunks, so this also covers the accumulation of the weight gradient."""
    token_weights = torch.tensor([1e3, 1e-2]).repeat(18)
    assert_accurate_linear_distillation(
        *make_distillation_inputs((36,), 9, torch.float16, (4, 4))[:4],
        reduction="none",
        objective=lambda losses: (losses * token_weights).sum(),
        gradient_subsets={"input": slice(1, None, 2)},
    )


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_loss_entropy_and_gradients_match_trl(beta):
    trl = pytest.importorskip("trl.kernels.chunked_divergence")
    hidden, weight, teacher_hidden, teacher_weight, _ = make_distillation_inputs((3,))
    bias, teacher_bias = torch.randn(2, len(weight))

    def compute_with_trl(hidden, weight):
        tensors = hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias
        return trl.ChunkedDivergenceFunction.apply(*tensors, beta, 2.0, 0.7, 4.0, 1.3, 6.0)

    def compute_with_fusedloss(hidden, weight):
        head, teacher_head = LinearHead(weight, bias, 0.7, 4.0), LinearHead(teacher_weight, teacher_bias, 1.3, 6.0)
        losses, stats = linear_distillation_loss(
            hidden, head, teacher_hidden, teacher_head, beta=beta, temperature=2.0, reduction="none", return_stats=True
        )
        return losses, stats.entropy

    actual, expected = (
        evaluate_loss(function, hidden, weight, objective=lambda outputs: outputs[0].sum())
        for function in (compute_with_fusedloss, compute_with_trl)
    )
    assert_agree(actual, expected)
