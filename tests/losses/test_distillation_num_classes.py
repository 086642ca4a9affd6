"""`num_classes` of both distillation losses: a student and a teacher whose vocabularies are padded differently."""

import pytest
import torch

from fusedloss import distillation_loss, linear_distillation_loss, nn, reference
from tests.support.accuracy import assert_accurate, assert_agree, compile_fullgraph, evaluate_loss
from tests.support.distillation import (
    assert_accurate_linear_distillation,
    compute_fused_loss,
    make_distillation_inputs,
    make_distillation_targets,
)
from tests.support.inputs import make_leaf, parametrize_tiny_tiles
from tests.support.interpreter_stub import skip_interpreted_kernels
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.workspace import get_min_workspace_mib

NUM_CLASSES = 21
parametrize_sizes = pytest.mark.parametrize(("size", "teacher_size"), [(21, 40), (40, 21), (23, 23)])


def pad_classes(tensor, size, dim=0):
    """Return `tensor` with `size` entries along `dim`. The added ones are NaN, so a result that reads them is NaN."""
    padding_shape = list(tensor.shape)
    padding_shape[dim] = size - tensor.shape[dim]
    padded = torch.cat([tensor.detach(), tensor.new_full(padding_shape, torch.nan)], dim)
    return padded.requires_grad_(tensor.requires_grad)


def make_padded_logits(size, teacher_size, dtype=torch.float32):
    logits, teacher_logits = torch.randn(2, 2, 3, NUM_CLASSES).to(dtype)
    padded = pad_classes(make_leaf(logits, dtype), size, -1), pad_classes(teacher_logits, teacher_size, -1)
    return *padded, make_distillation_targets((2, 3), NUM_CLASSES)


def make_padded_heads(size, teacher_size, dtype=torch.float32, token_count=20):
    hidden, weight, teacher_hidden, teacher_weight, target = make_distillation_inputs(
        (token_count,), NUM_CLASSES, dtype, (16, 24)
    )
    return hidden, pad_classes(weight, size), teacher_hidden, pad_classes(teacher_weight, teacher_size), target


@parametrize_sizes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logits(size, teacher_size, dtype, tiles):
    options = {"num_classes": NUM_CLASSES, "beta": 0.3, "hard_weight": 0.5}
    result = assert_accurate(distillation_loss, *make_padded_logits(size, teacher_size, dtype), **options)
    assert not result.gradients["logits"][..., NUM_CLASSES:].any()


@parametrize_tiny_tiles
@parametrize_sizes
@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float32, "mean"), (torch.bfloat16, "none"), (torch.float16, "sum")], ids=str
)
def test_linear_heads(size, teacher_size, dtype, reduction, tiles):
    bias, teacher_bias = torch.randn(2, NUM_CLASSES).to(dtype)
    result = assert_accurate_linear_distillation(
        *make_padded_heads(size, teacher_size, dtype),
        linear_bias=pad_classes(make_leaf(bias, dtype), size),
        teacher_bias=pad_classes(teacher_bias, teacher_size),
        num_classes=NUM_CLASSES,
        hard_weight=0.5,
        reduction=reduction,
    )
    assert not result.gradients["linear_weight"][NUM_CLASSES:].any()
    assert not result.gradients["linear_bias"][NUM_CLASSES:].any()


@pytest.mark.parametrize(
    ("loss", "module_class", "make_inputs"),
    [
        (distillation_loss, nn.DistillationLoss, make_padded_logits),
        (linear_distillation_loss, nn.LinearDistillationLoss, make_padded_heads),
    ],
    ids=["logits", "linear heads"],
)
def test_module_compiled_and_replayed_calls_agree(loss, module_class, make_inputs):
    inputs = make_inputs(40, 30)
    expected = evaluate_loss(getattr(reference, loss.__name__), *inputs, num_classes=NUM_CLASSES)
    for function in (compile_fullgraph(loss), *[loss] * 4):
        assert_agree(evaluate_loss(function, *inputs, num_classes=NUM_CLASSES), expected)
    torch.testing.assert_close(module_class(num_classes=NUM_CLASSES)(*inputs), expected.loss)


def test_logits_and_their_gradient_are_not_copied():
    logits, teacher_logits = make_leaf(torch.zeros(64, 4000)), torch.zeros(64, 4100)
    with skip_interpreted_kernels():
        assert measure_scratch_bytes(distillation_loss, logits, teacher_logits, num_classes=3990) < logits.nbytes / 10


def test_weights_and_their_gradient_are_not_copied():
    hidden, weight, teacher_hidden, teacher_weight, _ = make_distillation_inputs((8,), 4000, hidden_sizes=(1024, 1024))
    inputs = hidden, weight, teacher_hidden, teacher_weight[:3995]
    min_mib = get_min_workspace_mib(compute_fused_loss, *inputs, num_classes=3990)
    with skip_interpreted_kernels():
        scratch_bytes = measure_scratch_bytes(compute_fused_loss, *inputs, num_classes=3990, workspace_mib=min_mib)
    assert scratch_bytes <= min(min_mib * MIB, weight.nbytes * 0.75)


def test_error_for_different_sizes_names_num_classes():
    with pytest.raises(ValueError, match=r"teacher_logits has 40 classes, but must have 21, .* pass num_classes="):
        distillation_loss(*make_padded_logits(21, 40))


def test_target_beyond_num_classes_is_out_of_range():
    torch.set_default_device(None)  # on a GPU, an out-of-range target would invalidate the CUDA context
    for loss, make_inputs in (distillation_loss, make_padded_logits), (linear_distillation_loss, make_padded_heads):
        *tensors, target = make_inputs(40, 40)
        with pytest.raises(IndexError, match="target is out of range"):
            loss(*tensors, torch.full_like(target, NUM_CLASSES), num_classes=NUM_CLASSES)
