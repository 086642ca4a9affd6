"""Every loss under autograd's modes, repeated backward calls and unusual kinds of grad_output."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusedloss import batch_hard_triplet_loss, cross_entropy, linear_cross_entropy, supcon_loss
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    evaluate_in_float64,
    get_first_output,
    run_backward,
)
from tests.support.cases import (
    get_differentiable_names,
    get_first_name,
    parametrize_all_functions,
    parametrize_all_losses,
    parametrize_cases,
)
from tests.support.inputs import make_head_inputs, make_labeled_batch, make_logits_and_target


class SumWithGradient(torch.autograd.Function):
    """Sums `loss`. Backward returns `gradient` unchanged, which may be None."""

    @staticmethod
    def forward(ctx, loss, gradient):
        ctx.gradient = gradient
        return loss.sum()

    @staticmethod
    def backward(ctx, grad_output):
        return ctx.gradient, None


@parametrize_all_functions
def test_no_grad_evaluation_then_training_with_the_loss_scaled_in_place(case):
    def halve_in_place(result):
        return get_first_output(result).div_(2).sum()

    tensors = case.make_tensors(4)
    with torch.no_grad():
        assert not assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **tensors).gradients
    assert_accurate(case.loss_fn, reference_fn=case.reference_fn, objective=halve_in_place, **tensors)


@parametrize_cases(lambda case: len(get_differentiable_names(case.make_tensors(1))) > 1)
def test_each_input_alone_may_require_a_gradient(case):
    tensors = case.make_tensors(4)
    detached = {name: tensor.detach() for name, tensor in tensors.items()}
    for name in get_differentiable_names(tensors):
        assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **detached | {name: tensors[name]})


@parametrize_all_losses
def test_repeated_backward_accepts_lazy_grad_outputs_and_double_backward_raises(case):
    """The backward calls share one forward, which takes most of the time in the interpreter."""
    tensors = case.make_tensors(4)
    outputs = case.loss_fn(**tensors)
    loss = get_first_output(outputs)

    first = run_backward(outputs, tensors, grad_output=3.0, retain_graph=True)
    assert_agree(first, evaluate_in_float64(case.reference_fn, tensors, grad_output=3.0))
    for gradient in first.gradients.values():
        gradient.fill_(math.nan)  # the caller owns the gradient, and may clip it in place

    negated_sum = SumWithGradient.apply(loss, torch._neg_view(torch.ones_like(loss)))
    second = run_backward(outputs, tensors, objective=lambda _: negated_sum, retain_graph=True)
    expected = evaluate_in_float64(case.reference_fn, tensors, objective=lambda result: -get_first_output(result).sum())
    assert_agree(second, expected)

    # The derivative of `sgn` is a zero tensor without storage.
    third = run_backward(outputs, tensors, objective=lambda _: loss.sgn().sum(), create_graph=True)
    assert_all_zero(third._replace(outputs=[]))
    with pytest.raises(RuntimeError, match="double backward"):
        third.gradients[get_first_name(tensors)].square().sum().backward()


def test_sparse_grad_output_is_accepted():
    def sum_two_rows(losses):
        return losses.gather(0, torch.tensor([0, 2]), sparse_grad=losses.dtype == torch.float32).sum()

    assert_accurate(cross_entropy, *make_logits_and_target(5, 9), reduction="none", objective=sum_two_rows)


@pytest.mark.parametrize("loss", [linear_cross_entropy, batch_hard_triplet_loss, supcon_loss])
def test_undefined_grad_output_gives_no_gradient(loss):
    inputs = make_head_inputs((4,)) if loss is linear_cross_entropy else make_labeled_batch(4, class_count=2)
    SumWithGradient.apply(loss(*inputs), None).backward()
    assert inputs[0].grad is None


def test_inplace_backward_is_correct_under_checkpointing():
    input, target = make_logits_and_target(6, 8)
    loss = checkpoint(lambda x: cross_entropy(x.tanh(), target, inplace_backward=True), input, use_reentrant=False)
    (expected,) = torch.autograd.grad(F.cross_entropy(input.double().tanh(), target), input)
    assert_close(torch.autograd.grad(loss, input)[0], expected)
