"""The fused LM head for Hugging Face language models: causal, encoder-decoder and masked.

No code here is specific to a model family. While a forward runs, the model's head returns a proxy that records the
operations between the head and the cross-entropy. One fused call then computes the head, those operations and the loss.

_patched_model.py   the subclass of a patched model, whose forward defers the head and reports any fallback
_head_deferral.py   makes the head return a proxy during one forward
_logits_proxy.py    the proxy, which records a bias, scale factors and a tanh
_head_call.py       a deferred call of the head: its input and autocast state
_heads.py           decides whether a head is one matmul, and extracts its operands (PEFT, FSDP, ZeRO-3, accelerate)
_tensor_parallel.py recognizes a head that transformers has sharded by class
_loss.py            the patched `loss_function`, which calls `linear_cross_entropy`
_lazy_tensor.py     `outputs.logits`, a tensor that is computed when it is first read
_token_stats.py     `model_token_stats`, which defers the head of a model that need not be patched
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusedloss.flags import check_flag
from fusedloss.functional.checks import check_choice, check_number, check_positive
from fusedloss.integrations._common.models import find_language_model
from fusedloss.integrations._common.options import PatchOptions
from fusedloss.integrations.transformers._patched_model import allocate_patched_model, patch_model, run_forward
from fusedloss.integrations.transformers._token_stats import model_token_stats
from fusedloss.types import TAILS, Tail

__all__ = ["model_token_stats", "patch_causal_lm", "patch_masked_lm", "patch_seq2seq_lm"]

# Stored pickles of version 0.2 refer to these three names.
_Options, _forward, _new_patched = PatchOptions, run_forward, allocate_patched_model


def patch_causal_lm[Model: nn.Module](
    model: Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    workspace_mib: float | None = None,
    tail: Tail = "exact",
    return_logits: bool = True,
) -> Model:
    """Make calls of `model` with `labels` compute the loss without the logits. Modify `model` in place and return it.

    Calls without labels are unchanged. A model that cannot be fused computes its loss from logits, and warns once with
    `fusedloss.integrations.NotFusedWarning`. A loss that would lack `label_smoothing` or `z_loss`, because other code
    computes it, raises `ValueError`. Patching again replaces the options.

    Args:
        model: a transformers causal language model, or a PEFT model that wraps one.
        label_smoothing: as in `linear_cross_entropy`.
        z_loss: as in `linear_cross_entropy`.
        workspace_mib: as in `linear_cross_entropy`.
        tail: as in `linear_cross_entropy`.
        return_logits: `outputs.logits` is a tensor that is computed when it is first read, for which the outputs hold a
            copy of a trainable head. With False it is None in calls with labels, and nothing is copied.
    """
    return _check_and_patch(model, label_smoothing, z_loss, workspace_mib, tail, return_logits)


def patch_seq2seq_lm[Model: nn.Module](
    model: Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    workspace_mib: float | None = None,
    tail: Tail = "exact",
    return_logits: bool = True,
) -> Model:
    """Apply the patch of `patch_causal_lm` to an encoder-decoder model, such as T5, BART or Whisper."""
    return _check_and_patch(model, label_smoothing, z_loss, workspace_mib, tail, return_logits)


def patch_masked_lm[Model: nn.Module](
    model: Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    workspace_mib: float | None = None,
    tail: Tail = "exact",
    return_logits: bool = True,
) -> Model:
    """Apply the patch of `patch_causal_lm` to a masked language model, such as BERT.

    The vocabulary matmuls cover only the labeled positions.
    """
    return _check_and_patch(model, label_smoothing, z_loss, workspace_mib, tail, return_logits)


def _check_and_patch[Model: nn.Module](
    model: Model, label_smoothing: float, z_loss: float, workspace_mib: float | None, tail: Tail, return_logits: bool
) -> Model:
    base_model: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if not isinstance(base_model, PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a transformers or PEFT model: patch it before wrapping it"
        )
    options = PatchOptions(
        check_number("label_smoothing", label_smoothing, 0, 1),
        check_number("z_loss", z_loss, 0),
        None if workspace_mib is None else check_positive("workspace_mib", workspace_mib),
        check_flag("return_logits", return_logits),
        check_choice("tail", tail, TAILS),
    )
    patch_model(find_language_model(base_model), options)
    return model
