"""Cases for distillation, on given logits and fused with both LM heads."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.head import GPT_2, LLAMA_3_8B, QWEN_3_0_6B
from fusedloss.perf.cases.inputs import IGNORE_INDEX, make_classification_inputs, make_language_model_inputs
from fusedloss.perf.cases.problems import make_fusedloss_contenders
from fusedloss.perf.harness.accuracy import compute_expected_in_chunks
from fusedloss.perf.harness.case import BenchmarkProblem, Contender, LowerBound, Step
from fusedloss.reference import distillation as reference_distillation

LOGITS_FAMILY = Family(
    axes=("tokens", "vocabulary"),
    small_calls=["256x1000/float32"],
    sweep=sweep.make_case_names(f"{sweep.ROW_COUNTS}x4096", f"1024x{sweep.CLASS_COUNTS}", base_shape=(4096, 32000)),
)
HEAD_FAMILY = Family(
    axes=("tokens", "hidden size", "vocabulary"),
    small_calls=["256x64x4096/bfloat16"],
    sweep=sweep.LM_HEAD,
)


@LOGITS_FAMILY.add(
    standard=["4096x128256/bfloat16", "4096x128256/bfloat16/beta=0.5", "8192x50257/bfloat16", "8192x32000/float32"],
    cpu=["16x257/bfloat16/beta=0.5"],
)
def distillation_loss(shape: tuple[int, ...], dtype: torch.dtype, *, beta: float = 0.0) -> BenchmarkProblem:
    logits = make_classification_inputs(shape, dtype)["logits"]
    inputs = {"logits": logits, "teacher_logits": logits.detach() + torch.randn_like(logits)}

    def compute_eager_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return _compute_eager_divergences(logits, teacher_logits, beta).mean()

    contenders = make_fusedloss_contenders("distillation_loss", nn.DistillationLoss, beta=beta) | {
        "eager": Contender(compute_eager_loss),
        "torch.compile": Contender(compute_eager_loss, is_compiled=True),
        "liger": Contender(partial(_compute_liger_loss, beta=beta)),
    }
    reference_fn = partial(reference_distillation.distillation_loss, beta=beta, reduction="none")
    compute_expected = partial(compute_expected_in_chunks, reference_fn, inputs, 4 * shape[1], divisor=shape[0])
    return BenchmarkProblem(inputs, contenders, lower_bounds.ADDITION, compute_expected)


@HEAD_FAMILY.add(
    standard=[
        LLAMA_3_8B,
        QWEN_3_0_6B,
        GPT_2,
        *(f"{LLAMA_3_8B}/{option}" for option in ("beta=0.5", "beta=1.0", "ignored=0.6", "frozen_head")),
    ],
    cpu=["16x32x257/bfloat16", "16x32x100/float32/beta=0.5/ignored=0.6"],
)
def linear_distillation_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, beta: float = 0.0, ignored: float = 0.0, frozen_head: bool = False
) -> BenchmarkProblem:
    token_count, _, vocabulary_size = shape
    hidden, head, target = make_language_model_inputs(shape, dtype, ignored).values()
    inputs = {
        "hidden": hidden,
        "head": head.requires_grad_(not frozen_head),
        "teacher_hidden": hidden.detach() + torch.randn_like(hidden) / 3,
        "teacher_head": head.detach().clone(),
        "target": target,
    }

    def compute_eager_loss(
        hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, target: Tensor
    ) -> Tensor:
        divergences = _compute_eager_divergences(F.linear(hidden, head), F.linear(teacher_hidden, teacher_head), beta)
        return divergences.where(target != IGNORE_INDEX, 0).sum() / (target != IGNORE_INDEX).sum()

    contenders = make_fusedloss_contenders("linear_distillation_loss", nn.LinearDistillationLoss, beta=beta) | {
        "eager": Contender(compute_eager_loss),
        "torch.compile": Contender(compute_eager_loss, is_compiled=True),
        "liger": Contender(partial(_compute_liger_linear_loss, beta=beta)),
        "trl": Contender(partial(_compute_trl_loss, beta=beta, has_ignored=ignored > 0)),
    }
    reference_fn: Any = partial(reference_distillation.linear_distillation_loss, beta=beta, reduction="none")
    valid_token_count, unbatched_inputs = token_count - round(ignored * token_count), ("head", "teacher_head")
    compute_expected = partial(
        compute_expected_in_chunks,
        reference_fn,
        inputs,
        4 * vocabulary_size,
        divisor=valid_token_count,
        unbatched_inputs=unbatched_inputs,
    )
    return BenchmarkProblem(
        inputs, contenders, _make_two_head_bound(**inputs), compute_expected, unbatched_inputs=unbatched_inputs
    )


def _make_two_head_bound(
    hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, target: Tensor
) -> LowerBound:
    """Return the student's head matmuls, plus one for the teacher's logits."""
    student_bound = lower_bounds.make_head_matmul_bound(hidden, head, target)

    def prepare_step(
        hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, target: Tensor
    ) -> Step:
        student_step = student_bound.prepare(hidden, head, target)
        valid_hidden = teacher_hidden[target != IGNORE_INDEX]
        teacher_weight = lower_bounds.align_class_count(teacher_head)

        def run_step() -> None:
            student_step()
            torch.mm(valid_hidden, teacher_weight.T)

        return run_step

    return LowerBound(f"{student_bound.description}, and one for the teacher", prepare_step)


def _compute_eager_divergences(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """Return each token's divergence: forward KL if `beta` is 0, reverse KL if 1, else the generalized JSD."""

    def compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)

    student, teacher = logits.float().log_softmax(1), teacher_logits.float().log_softmax(1)
    if beta in (0, 1):
        return compute_kl(student, teacher) if beta else compute_kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * compute_kl(teacher, mixture) + (1 - beta) * compute_kl(student, mixture)


def _compute_liger_loss(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """Call Liger's JSD, after the log-softmax that its kernel requires."""
    from liger_kernel.transformers.jsd import LigerJSD

    return LigerJSD(beta)(logits.log_softmax(1, torch.float32), teacher_logits.log_softmax(1, torch.float32))


def _compute_liger_linear_loss(*inputs: Tensor, beta: float) -> Tensor:
    from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD

    return LigerFusedLinearJSD(beta)(*inputs)


def _compute_trl_loss(
    hidden: Tensor,
    head: Tensor,
    teacher_hidden: Tensor,
    teacher_head: Tensor,
    target: Tensor,
    *,
    beta: float,
    has_ignored: bool,
) -> Tensor:
    """Call TRL's chunked divergence on the non-ignored tokens, because it takes no targets."""
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    if has_ignored:
        hidden, teacher_hidden = hidden[target != IGNORE_INDEX], teacher_hidden[target != IGNORE_INDEX]
    divergences, _ = ChunkedDivergenceFunction.apply(hidden, head, None, teacher_hidden, teacher_head, None, beta)
    return divergences.mean()
