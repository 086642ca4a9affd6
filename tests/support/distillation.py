"""The inputs and the accuracy check that the distillation test files share."""

import torch

from fusedloss import LinearHead, linear_distillation_loss, reference
from tests.support.accuracy import assert_accurate
from tests.support.inputs import IGNORE_INDEX


def _flatten_head_arguments(function):
    """Wrap `function` so that each head's fields are arguments, since the accuracy helpers find tensors by name."""

    def compute_loss(input, linear_weight, teacher_input, teacher_weight, target=None, linear_bias=None, **options):
        head = LinearHead(linear_weight, linear_bias, *options.pop("scale_and_cap", ()))
        teacher_bias = options.pop("teacher_bias", None)
        teacher_head = LinearHead(teacher_weight, teacher_bias, *options.pop("teacher_scale_and_cap", ()))
        return function(input, head, teacher_input, teacher_head, target, **options)

    return compute_loss


compute_fused_loss = _flatten_head_arguments(linear_distillation_loss)
compute_reference_loss = _flatten_head_arguments(reference.linear_distillation_loss)


def assert_accurate_linear_distillation(*args, **options):
    return assert_accurate(compute_fused_loss, *args, reference_fn=compute_reference_loss, **options)


def make_distillation_targets(shape, class_count):
    """Return random class indices, of which every third is ignored, starting with the second."""
    target = torch.randint(class_count, shape)
    target.view(-1)[1::3] = IGNORE_INDEX
    return target


def make_distillation_inputs(token_shape=(2, 5), class_count=75, dtype=torch.float32, hidden_sizes=(19, 24)):
    """Return the student's hidden states and weight, which require gradients, then the teacher's, and the target."""
    tensors = []
    for hidden_size in hidden_sizes:
        hidden = torch.randn(*token_shape, hidden_size)
        weight = torch.randn(class_count, hidden_size) * 2 / hidden_size**0.5
        tensors += [hidden.to(dtype), weight.to(dtype)]
    for student_tensor in tensors[:2]:
        student_tensor.requires_grad_()
    return *tensors, make_distillation_targets(token_shape, class_count)
