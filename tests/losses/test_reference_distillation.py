"""The reference implementation of distillation, compared with the textbook formula in float64."""

import math

import pytest
import torch

from fusedloss import reference
from tests.support.accuracy import assert_accurate
from tests.support.inputs import make_leaf

parametrize_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def compute_textbook_divergence(logits, teacher_logits, beta, temperature=1.0, reduction="none"):
    student, teacher = ((x / temperature).log_softmax(-1) for x in (logits, teacher_logits))

    def compute_kl(p, m):
        return (p.exp() * (p - m)).sum(-1)

    if beta in (0, 1):
        return compute_kl(student, teacher) if beta else compute_kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * compute_kl(teacher, mixture) + (1 - beta) * compute_kl(student, mixture)


@parametrize_beta
@pytest.mark.parametrize(
    ("noise", "offset", "temperature"), [(1e-3, 0, 1.0), (1e-3, 100, 0.7), (0.3, 0, 1.0), (10.0, 0, 2.0)]
)
def test_losses_and_gradient_are_accurate_at_any_distance_from_the_teacher(beta, noise, offset, temperature):
    teacher_logits = 3 * torch.randn(8, 32_000)
    logits = make_leaf(teacher_logits + offset + noise * torch.randn_like(teacher_logits))
    options = {
        "beta": beta,
        "temperature": temperature,
        "reduction": "none",
        "reference_fn": compute_textbook_divergence,
    }
    assert assert_accurate(reference.distillation_loss, logits, teacher_logits, **options).loss.min() > 0


@parametrize_beta
def test_float64_agrees_with_the_textbook_formula_across_blocks(beta, monkeypatch):
    monkeypatch.setattr(reference.common, "_BLOCK_ELEMENTS", 100)
    logits = torch.randn(3, 2, 50, dtype=torch.float64)
    teacher_logits = logits + 0.05 * torch.randn_like(logits)
    actual = reference.distillation_loss(logits, teacher_logits, beta=beta, reduction="none")
    assert reference.relative_error(actual, compute_textbook_divergence(logits, teacher_logits, beta)) < 1e-10


@parametrize_beta
def test_second_derivatives_are_correct_with_a_masked_class(beta):
    bias = torch.tensor([0, 0, 0, -math.inf], dtype=torch.float64)
    logits, teacher_logits = make_leaf(torch.randn(2, 4), torch.float64), torch.randn(2, 4) + bias
    assert torch.autograd.gradgradcheck(
        lambda x: reference.distillation_loss(x + bias, teacher_logits, beta=beta), logits
    )


@parametrize_beta
def test_equal_logits_give_exactly_zero(beta):
    logits = 3 * torch.randn(4, 100)
    assert not reference.distillation_loss(logits, logits, beta=beta, reduction="none").any()
