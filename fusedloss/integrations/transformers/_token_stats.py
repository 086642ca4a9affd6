"""`model_token_stats`: per-token statistics of a transformers model, computed without its logits."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedloss.dispatch import get_fallback_reason
from fusedloss.functional.checks import check_integer_tensor, check_positive, check_shape, check_tensor
from fusedloss.functional.head import linear_token_stats
from fusedloss.functional.token_stats import token_stats
from fusedloss.integrations._common.fallback import warn_unfused
from fusedloss.integrations._common.forward import get_forward_attribute, replace_forward
from fusedloss.integrations._common.models import find_language_model
from fusedloss.integrations.transformers._head_deferral import UNSUPPORTED_OP_REASON, HeadDeferral, enable_head_deferral
from fusedloss.integrations.transformers._logits_proxy import LogitsProxy, Projection, materialize_logits
from fusedloss.reference.token_stats import token_stats as reference_token_stats
from fusedloss.stats import TokenStats


def model_token_stats(model: nn.Module, *, labels: Tensor, temperature: float = 1.0, **inputs: Any) -> TokenStats:
    """Compute `linear_token_stats` with the scale, softcap, bias and adapters of `model`, without its logits.

    The model need not be patched, and is not modified. A model that cannot be fused gives the same values from its
    logits, and warns once with `NotFusedWarning`.

    Args:
        model: a transformers language model, or a PEFT or DDP model that wraps one.
        labels: `(B, T)`, with -100 for ignored tokens. Position `t` scores `labels[..., t + 1]`, and the last position
            is ignored. In encoder-decoder and masked models it scores `labels[..., t]`, as their own loss does.
        temperature: divides the logits last, as samplers do.
        **inputs: the other arguments of the model's `forward`.

    Returns:
        `TokenStats`, whose fields have the shape of `labels`.
    """
    language_model = find_language_model(model)
    check_tensor("labels", labels)
    check_integer_tensor("labels", labels, labels)
    is_seq2seq = getattr(language_model.config, "is_encoder_decoder", False)
    stats_kwargs: dict[str, Any] = {
        "temperature": check_positive("temperature", temperature),
        "shift": not is_seq2seq and language_model.loss_type != "ForMaskedLM",
    }

    def compute_stats(forward: Callable[..., Any], *args: Any, labels: Tensor, **kwargs: Any) -> TokenStats:
        if is_seq2seq:  # the model derives its decoder's inputs from the labels
            kwargs["labels"] = labels
        logits = _run_backbone(language_model, forward, *args, **kwargs)
        check_shape("labels", labels, logits.shape[:-1], "one label for each position of the logits")
        if isinstance(logits, Tensor):
            # Where the kernels cannot run, `token_stats` would add a second warning to that of `_run_backbone`.
            stats_fn = reference_token_stats if get_fallback_reason(logits) else token_stats
            return stats_fn(logits, labels.to(logits.device), **stats_kwargs)
        return logits.run_fused(lambda projection: _compute_fused_stats(projection, labels, **stats_kwargs))

    stats = _call_with_replaced_forward(model, compute_stats, labels=labels, **inputs)
    virtual_token_count = stats.log_prob.shape[-1] - labels.shape[-1]  # PEFT's prompt tuning prepends these
    return TokenStats(*(field[..., virtual_token_count:] for field in stats)) if virtual_token_count else stats


def _compute_fused_stats(projection: Projection, labels: Tensor, temperature: float, shift: bool) -> TokenStats:
    return linear_token_stats(
        projection.hidden,
        projection.weight,
        labels.to(projection.hidden.device),
        linear_bias=projection.bias,
        logit_scale=projection.logit_scale,
        softcap=projection.softcap,
        temperature=temperature,
        shift=shift,
    )


def _run_backbone(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LogitsProxy | Tensor:
    """Call `forward` of the transformers model `model` with its head deferred, and return a fusable proxy.

    If the model cannot be fused, warn and return the logits. Call this function and the proxy's `run_fused` through
    `_call_with_replaced_forward`, since FSDP gathers the weights only during the model's `__call__`.
    """
    deferral = HeadDeferral(model)
    with enable_head_deferral(model):
        logits = deferral.call_forward(forward, *args, **kwargs | {"return_dict": True}).logits
    if isinstance(logits, LogitsProxy) and logits.is_fusable:
        return logits
    warn_unfused(model, deferral.fallback_reason or UNSUPPORTED_OP_REASON)
    return materialize_logits(logits)


def _call_with_replaced_forward[Result](model: nn.Module, function: Callable[..., Result], /, **inputs: Any) -> Result:
    """Call `model(**inputs)` with `function(forward, **inputs)` in place of its transformers model's `forward`.

    Every wrapper and hook therefore runs, and treats the result of `function` as the model's outputs. Calls on other
    threads still get the original `forward`.
    """
    language_model, thread_id = find_language_model(model), threading.get_ident()
    original_forward = getattr(language_model, get_forward_attribute(language_model))

    @functools.wraps(original_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original_forward(*args, **kwargs)
        return function(original_forward, *args, **kwargs)

    with replace_forward(language_model, forward):
        return model(**inputs)
