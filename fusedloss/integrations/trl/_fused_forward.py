"""The forward that TRL installs on a model for `fused_lm_head=True`, with fusedloss's head in place of TRL's.

The rest of that forward is still TRL's code: the backbone, the label shift, the token selection and the auxiliary loss.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager
from torch import Tensor

from fusedloss.dispatch import get_fallback_reason
from fusedloss.functional.head import linear_cross_entropy, linear_token_stats
from fusedloss.integrations._common.fallback import warn_or_raise_unfused, warn_unfused
from fusedloss.integrations._common.options import get_patch_options
from fusedloss.integrations.trl._heads import prepare_weight_and_bias
from fusedloss.integrations.trl._private_api import (
    check_parameter_names,
    copy_with_globals,
    get_global,
    raise_incompatible_trl,
)
from fusedloss.stats import TokenStats

# The modules whose wrappers may enclose TRL's forward: accelerate's for mixed precision, and `patch_causal_lm`'s.
_MIXED_PRECISION_MODULES = {"accelerate.utils.operations", "torch.amp.autocast_mode"}
_MODEL_PATCH_MODULE = "fusedloss.integrations.transformers._patched_model"
_SUPPORTED_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}


class TrlHeadArguments(NamedTuple):
    """The arguments of TRL's `_ChunkedLogProbFunction`. The field names must equal its parameter names."""

    hidden: Tensor  # (N, D): the non-ignored tokens only
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None


class TrlHeadOutputs(NamedTuple):
    """The outputs of TRL's `_ChunkedLogProbFunction`, each `(N,)` except `score_log_probs`, which is `(N, K)`."""

    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None


def make_fused_forward(
    model: Any, accelerator: Accelerator, on_head_call: Callable[[], None], *, is_sum_reduced: bool
) -> Callable[..., Any]:
    """Return a replacement for `model.forward`, which calls `on_head_call` in each call with `fused_lm_head=True`.

    `is_sum_reduced` means that the caller uses each per-token output only through its sum.
    """
    original_forward = model.forward
    unwrapped_forward, is_mixed_precision = _find_trl_forward(model)
    trl_head = get_global(unwrapped_forward, "_ChunkedLogProbFunction")
    check_parameter_names(trl_head.forward, ("ctx", *TrlHeadArguments._fields))
    head_config = inspect.getclosurevars(unwrapped_forward).nonlocals
    if missing_names := {"outputs", "final_logit_softcapping"} - head_config.keys():
        raise_incompatible_trl(f"the forward of add_fused_lm_head has no closure variable {min(missing_names)}")

    def apply_fused_head(*positional_args: Any) -> TrlHeadOutputs:
        args = TrlHeadArguments(*positional_args)
        weight, bias = prepare_weight_and_bias(args.hidden, args.weight, args.bias, args.vocab_size)
        compute_outputs = _compute_mean_outputs if is_sum_reduced else _compute_per_token_outputs
        return compute_outputs(model, args._replace(weight=weight, bias=bias))

    def apply_mixed_precision(function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` as `Accelerator.prepare` wrapped `model.forward`."""
        if not is_mixed_precision:
            return function
        autocast = get_mixed_precision_context_manager(accelerator.native_amp, accelerator.autocast_handler)
        return convert_outputs_to_fp32(autocast(function))

    fused_forward = apply_mixed_precision(
        copy_with_globals(
            unwrapped_forward,
            _ChunkedLogProbFunction=SimpleNamespace(apply=apply_fused_head),
            # This makes TRL drop the ignored tokens, to which it would otherwise assign the label 0.
            _use_triton=lambda device: True,
            # TRL gathers a `DTensor` head without averaging its gradient over the ranks. `isinstance(x, ())` is always
            # False, so `prepare_weight_and_bias` gathers it instead.
            DTensor=(),
        )
    )
    trl_forward = apply_mixed_precision(unwrapped_forward)

    @functools.wraps(original_forward.__func__)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return original_forward(*args, **kwargs)
        on_head_call()
        request_reason = _get_request_fallback_reason(head_config)
        reason = request_reason or get_fallback_reason(self.get_output_embeddings().weight)
        # Where only the kernels cannot run, the reference implementation can still apply the options. TRL cannot.
        if reason is None or (request_reason is None and get_patch_options(self).modifies_loss):
            return fused_forward(self, *args, **kwargs)
        report_fallback = warn_or_raise_unfused if is_sum_reduced else warn_unfused
        report_fallback(self, f"it falls back to TRL's head, because {reason}")
        return trl_forward(self, *args, **kwargs)

    return MethodType(forward, model)


def _find_trl_forward(model: Any) -> tuple[FunctionType, bool]:
    """Return TRL's function inside `model.forward`, and whether accelerate has wrapped it for mixed precision.

    Raise if it has an unknown wrapper, which the replacement would drop.
    """
    function, wrapper_modules = getattr(model.forward, "__func__", None), set()
    while function is not None:
        if isinstance(function, FunctionType) and function.__code__.co_name == "_fused_forward":
            break
        is_function = isinstance(function, FunctionType)
        wrapper_modules.add(function.__globals__.get("__name__") if is_function else type(function).__module__)
        function = getattr(function, "__wrapped__", None)
    model_name = type(model).__name__
    if function is None:
        raise_incompatible_trl(f"the forward of its {model_name} is not the one that add_fused_lm_head installs")
    if unknown_modules := wrapper_modules - _MIXED_PRECISION_MODULES - {_MODEL_PATCH_MODULE}:
        raise_incompatible_trl(f"{unknown_modules.pop()} has wrapped the forward of its {model_name}")
    return function, bool(wrapper_modules & _MIXED_PRECISION_MODULES)


def _get_request_fallback_reason(head_config: Any) -> str | None:
    """Return a reason if `head_config` requests something that only TRL's head computes."""
    unsupported = [name for name in head_config["outputs"] if name not in _SUPPORTED_OUTPUTS]
    if "mean_logits" in head_config["outputs"] and head_config["final_logit_softcapping"] is not None:
        unsupported.append("the mean of soft-capped logits")
    return f"the trainer needs {unsupported[0]}" if unsupported else None


def _compute_mean_outputs(model: Any, args: TrlHeadArguments) -> TrlHeadOutputs:
    """Return each output's mean, expanded to all tokens. The sums are unchanged, and a scalar loss needs 3 matmuls."""
    options, softcap = get_patch_options(model), args.final_logit_softcapping
    loss, stats = linear_cross_entropy(
        args.hidden,
        args.weight,
        args.targets,
        linear_bias=args.bias,
        logit_scale=args.logit_scale / args.temperature,
        softcap=None if softcap is None else softcap / args.temperature,
        label_smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        workspace_mib=options.workspace_mib,
        tail=options.tail,
        return_stats=True,
    )
    log_probs, entropy, is_top1 = (mean.expand(len(args.targets)) for mean in (-loss, stats.entropy, stats.accuracy))
    return TrlHeadOutputs(log_probs, entropy, is_top1=is_top1)


def _compute_per_token_outputs(model: Any, args: TrlHeadArguments) -> TrlHeadOutputs:
    result = linear_token_stats(
        args.hidden,
        args.weight,
        args.targets,
        linear_bias=args.bias,
        logit_scale=args.logit_scale,
        softcap=args.final_logit_softcapping,
        temperature=args.temperature,
        support_ids=args.support_ids,
        score_ids=args.score_ids,
        workspace_mib=get_patch_options(model).workspace_mib,
    )
    stats, score_log_probs = (result, None) if isinstance(result, TokenStats) else result
    return TrlHeadOutputs(
        stats.log_prob,
        stats.entropy if "entropy" in args.outputs else None,
        mean_logits=_compute_mean_logits(args) if "mean_logits" in args.outputs else None,
        is_top1=stats.prediction == args.targets if "is_top1" in args.outputs else None,
        score_log_probs=score_log_probs,
    )


@torch.no_grad()
def _compute_mean_logits(args: TrlHeadArguments) -> Tensor:
    """Return each token's mean logit, which without a softcap is its logit for the mean row of `args.weight`."""
    mean_logits = (args.hidden * args.weight.mean(0, dtype=torch.float32)).sum(1)
    if args.bias is not None:
        mean_logits += args.bias.mean(dtype=torch.float32)
    return mean_logits * (args.logit_scale / args.temperature)
