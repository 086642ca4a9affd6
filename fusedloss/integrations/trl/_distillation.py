"""The loss of TRL's `DistillationTrainer`, with `linear_distillation_loss` in place of TRL's divergence."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.dispatch import get_fallback_reason
from fusedloss.functional.distillation import linear_distillation_loss
from fusedloss.integrations._common.fallback import warn_unfused
from fusedloss.integrations._common.models import find_language_model
from fusedloss.integrations._common.options import get_patch_options
from fusedloss.integrations.trl._heads import prepare_weight_and_bias
from fusedloss.integrations.trl._private_api import check_parameter_names, copy_with_globals, get_global
from fusedloss.types import LinearHead


class DivergenceArguments(NamedTuple):
    """The arguments of TRL's `_chunked_divergence_loss`. The field names must equal its parameter names."""

    student_hidden_states: Tensor
    teacher_hidden_states: Tensor
    student_lm_head_weight: Tensor
    teacher_lm_head_weight: Tensor
    completion_mask: Tensor
    beta: float
    num_items_in_batch: Tensor | int | None
    student_lm_head_bias: Tensor | None
    teacher_lm_head_bias: Tensor | None
    student_logit_scale: float
    teacher_logit_scale: float
    student_final_logit_softcapping: float | None
    teacher_final_logit_softcapping: float | None
    temperature: float
    vocab_size: int | None


def make_fused_compute_loss(trainer: Any, on_head_call: Callable[[], None]) -> Callable[..., Any]:
    """Return a replacement for `trainer._compute_loss`, which calls `on_head_call` before each divergence."""
    trl_compute_loss: Any = getattr(getattr(trainer, "_compute_loss", None), "__func__", None)
    trl_divergence = get_global(trl_compute_loss, "_chunked_divergence_loss")
    check_parameter_names(trl_divergence, DivergenceArguments._fields)

    def compute_divergence(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        on_head_call()
        arguments, student = DivergenceArguments(*args, **kwargs), find_language_model(trainer.model)
        for weight in (arguments.student_lm_head_weight, arguments.teacher_lm_head_weight):
            if reason := get_fallback_reason(weight):
                warn_unfused(student, f"it falls back to TRL's divergence, because {reason}")
                return trl_divergence(*args, **kwargs)
        return _compute_fused_divergence(arguments, get_patch_options(student).workspace_mib)

    return MethodType(copy_with_globals(trl_compute_loss, _chunked_divergence_loss=compute_divergence), trainer)


def _compute_fused_divergence(args: DivergenceArguments, workspace_mib: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the sum of the student's entropies, and the number of completion tokens."""
    is_valid = args.completion_mask != 0
    student_parameters = prepare_weight_and_bias(
        args.student_hidden_states, args.student_lm_head_weight, args.student_lm_head_bias, args.vocab_size
    )
    teacher_parameters = prepare_weight_and_bias(
        args.teacher_hidden_states, args.teacher_lm_head_weight, args.teacher_lm_head_bias, args.vocab_size
    )
    loss, stats = linear_distillation_loss(
        args.student_hidden_states,
        LinearHead(*student_parameters, args.student_logit_scale, args.student_final_logit_softcapping),
        args.teacher_hidden_states,
        LinearHead(*teacher_parameters, args.teacher_logit_scale, args.teacher_final_logit_softcapping),
        torch.where(is_valid, 0, -100),
        beta=args.beta,
        temperature=args.temperature,
        normalizer=args.num_items_in_batch,
        workspace_mib=workspace_mib,
        return_stats=True,
    )
    return loss, stats.entropy.sum(), is_valid.sum()
