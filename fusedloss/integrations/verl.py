"""The fused LM head for verl: `linear_token_stats` in place of the back ends of its `use_fused_kernels` option."""

# ruff: noqa: E402

from typing import Any

import torch
import verl
from torch import Tensor, nn

from fusedloss.integrations._common.engine_hooks import check_hooks

TESTED_VERSION = "0.10.0"

check_hooks(
    verl,
    TESTED_VERSION,
    {
        "models.transformers.fused_lm_head:_fused_forward": (
            "self, hidden_states, labels, temperature, backend, use_linear_cross_entropy"
        ),
        "models.transformers.monkey_patch:patch_forward_with_backends": (
            "model, use_fused_kernels, fused_kernels_backend"
        ),
    },
)

from verl.models.transformers import fused_lm_head, monkey_patch
from verl.models.transformers.monkey_patch import patch_forward_with_backends

from fusedloss.functional.head import linear_token_stats
from fusedloss.kernels.runtime.compat import get_autocast_dtype

__all__ = ["patch_verl"]

# The fields with which transformers' configs transform the logits, and for each, the values that change nothing.
_LOGIT_TRANSFORMS = {"final_logit_softcapping": (None,)} | dict.fromkeys(
    ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier", "logits_mup_width_multiplier"),
    (None, 1),
)


def patch_verl() -> None:
    """Make models with `use_fused_kernels=True` compute log-probabilities and entropy with fusedloss, in this process.

    Call it in each worker before the model is built. `impl_backend` then has no effect. Building a model that scales or
    caps its logits raises `ValueError`, because verl's fused forward omits those operations.
    """
    fused_lm_head._fused_forward = _compute_log_probs_and_entropy
    monkey_patch.patch_forward_with_backends = _check_and_patch_forward


def _check_and_patch_forward(
    model: Any, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None
) -> None:
    config = model.config.get_text_config()
    for name, identity_values in _LOGIT_TRANSFORMS.items():
        if use_fused_kernels and (value := getattr(config, name, None)) not in identity_values:
            raise ValueError(
                f"use_fused_kernels must be False for this {type(model).__name__}: its {name} is {value}, which verl's "
                "fused forward does not apply"
            )
    patch_forward_with_backends(model, use_fused_kernels, fused_kernels_backend)


def _compute_log_probs_and_entropy(
    self: Any,
    hidden_states: Tensor,
    labels: Tensor,
    temperature: float,
    backend: str,
    use_linear_cross_entropy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run as a method of the head, after FSDP has gathered its weight. `labels` may hold several ids for each token."""
    if type(self).forward is not nn.Linear.forward:
        raise TypeError(
            f"lm_head is a {type(self).__module__}.{type(self).__name__}, but must be an nn.Linear: "
            "exclude it from PEFT, or set use_fused_kernels=False"
        )
    hidden = hidden_states.to(get_autocast_dtype(hidden_states) or self.weight.dtype)
    kwargs: dict[str, Any] = {"linear_bias": self.bias, "temperature": temperature}
    if labels.dim() < hidden.dim():
        stats = linear_token_stats(hidden, self.weight, labels, **kwargs)
        return stats.log_prob, stats.entropy
    stats, scores = linear_token_stats(hidden, self.weight, labels[..., 0], score_ids=labels[..., 1:], **kwargs)
    return torch.cat([stats.log_prob.unsqueeze(-1), scores], -1), stats.entropy
