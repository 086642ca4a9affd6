"""The loss of a patched model: its cross-entropy with the patch's options, fused with the head where possible."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from fusedloss import reference
from fusedloss.dispatch import get_fallback_reason
from fusedloss.functional.cross_entropy import cross_entropy
from fusedloss.functional.head import linear_cross_entropy
from fusedloss.integrations._common.fallback import warn_or_raise_unfused
from fusedloss.integrations._common.options import PatchOptions
from fusedloss.integrations.transformers._head_deferral import HeadDeferral
from fusedloss.integrations.transformers._logits_proxy import LogitsProxy, Projection, TensorProxy, materialize_logits

_CUSTOM_LOSS_REASON = "its loss_function is not one of transformers' language modeling losses"


class PatchedLoss(HeadDeferral):
    """The `loss_function` of `model` during one forward, or for one call outside any forward.

    It records how the forward used it, so that `run_forward` can report a fallback.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.options: PatchOptions = model._fusedloss_options
        self.original_loss = model._fusedloss_original_loss
        self.was_loss_called = self.was_fused = False
        self.has_nested_forward = False  # the forward is a wrapper, and the wrapped forward had its own `PatchedLoss`
        self.is_supported_loss = self.original_loss is ForCausalLMLoss or self.original_loss is ForMaskedLMLoss
        if not self.is_supported_loss:
            self.fallback_reason, self.uses_proxy = _CUSTOM_LOSS_REASON, False
        elif self.options.modifies_loss:  # even unfused, only a proxy can intercept a call of `F.cross_entropy`
            self.uses_proxy = self.can_use_proxy

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.was_loss_called = True
        if not self.is_supported_loss:
            warn_or_raise_unfused(self.model, _CUSTOM_LOSS_REASON)
        elif self.uses_proxy or self.options.modifies_loss:
            return self._compute_language_modeling_loss(*args, **kwargs)
        return self.original_loss(*args, **kwargs)

    def _compute_language_modeling_loss(
        self,
        logits: Tensor | TensorProxy,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused_kwargs: Any,
    ) -> Tensor:
        """Compute `ForCausalLMLoss` or `ForMaskedLMLoss`, whose parameters these are, with the patch's options."""
        target = labels
        if self.original_loss is ForCausalLMLoss:
            target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        if isinstance(logits, LogitsProxy) and logits.is_fusable:
            return self.compute_cross_entropy(logits, target, ignore_index=ignore_index, normalizer=num_items_in_batch)
        logits = materialize_logits(logits)
        if not self.options.modifies_loss:
            return self.original_loss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels=shift_labels
            )
        flat_logits = logits.reshape(-1, vocab_size)
        return self.compute_cross_entropy(flat_logits, target, ignore_index=ignore_index, normalizer=num_items_in_batch)

    def compute_cross_entropy(self, logits: Tensor | LogitsProxy, target: Tensor, **loss_kwargs: Any) -> Tensor:
        """Compute the cross-entropy with the patch's options, fused with the head if `logits` is a fusable proxy."""
        self.was_loss_called = True
        options, target = self.options, target.flatten()
        if options.modifies_loss:
            loss_kwargs |= {"label_smoothing": options.label_smoothing, "z_loss": options.z_loss}

        def compute_fused_loss(projection: Projection) -> Tensor:
            return linear_cross_entropy(
                projection.hidden.flatten(0, -2),
                projection.weight,
                target.to(projection.hidden.device),
                linear_bias=projection.bias,
                logit_scale=projection.logit_scale,
                softcap=projection.softcap,
                workspace_mib=options.workspace_mib,
                tail=options.tail,
                **loss_kwargs,
            )

        if isinstance(logits, LogitsProxy) and logits.is_fusable:
            self.was_fused = True
            return logits.run_fused(compute_fused_loss, save_operands=options.return_logits)
        flat_logits = materialize_logits(logits).flatten(0, -2)
        target = target.to(flat_logits.device)
        if not options.modifies_loss:
            return F.cross_entropy(flat_logits, target, **loss_kwargs)
        if get_fallback_reason(flat_logits):  # `cross_entropy` would add a second warning to that of `run_forward`
            return reference.cross_entropy(flat_logits, target, **loss_kwargs)
        return cross_entropy(flat_logits, target, **loss_kwargs)
