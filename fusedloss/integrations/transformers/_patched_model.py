"""The subclass that replaces the class of a patched model.

During a forward with labels, the model's head returns a `LogitsProxy`. The model's `loss_function`, or its call of
`F.cross_entropy`, turns that proxy into one call of `linear_cross_entropy`. Any use of the proxy that cannot be fused
materializes the logits.

Other libraries wrap or replace `forward`. Every `forward` that is assigned to the model therefore runs through
`run_forward`, which warns or raises if the loss was computed in any other way.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fusedloss.integrations._common.fallback import warn_or_raise_unfused, warn_unfused
from fusedloss.integrations._common.forward import get_forward_attribute
from fusedloss.integrations._common.options import PatchOptions
from fusedloss.integrations._common.trainer import find_trainer_loss_override
from fusedloss.integrations.transformers._head_deferral import (
    UNSUPPORTED_OP_REASON,
    get_active_deferral,
    install_head_property,
    make_head_property,
    make_subclass,
)
from fusedloss.integrations.transformers._logits_proxy import TensorProxy
from fusedloss.integrations.transformers._loss import PatchedLoss
from fusedloss.kernels.runtime.compat import tree_leaves, tree_map_only

_BYPASSED_LOSS_REASON = (
    "its forward, which TRL and Liger replace, does not compute the loss through loss_function. "
    "Under TRL, call fusedloss.integrations.trl.patch_trainer(trainer)"
)


def patch_model(model: Any, options: PatchOptions) -> None:
    """Patch the transformers model `model` in place. If it is already patched, replace its `options`."""
    if not isinstance(model, _PatchedModelMixin):
        head = model.get_output_embeddings()
        head_name = next((name for name, child in model.named_children() if child is head), None)
        base: Any = type(model)
        model.__class__ = _make_patched_class(base, head_name)
        # A `forward` that was assigned to the instance before patching shadows that of the subclass.
        for attribute in {"forward", get_forward_attribute(model)} & vars(model).keys():
            vars(model)[attribute] = _wrap_forward(model, vars(model)[attribute])
    install_head_property(model)
    vars(model).update(_fusedloss_options=options)


class _PatchedModelMixin:
    """The patch is a subclass, so that copies, pickles and replicas of a model each use their own weights."""

    _fusedloss_base: type
    _fusedloss_forward: Callable[..., Any]
    _fusedloss_original_loss: Callable[..., Tensor]  # the unpatched `loss_function`
    _fusedloss_head_name: str | None  # None if the head is not a direct child of the model
    _fusedloss_labels_index: int | None  # of `labels` among the positional arguments of `forward`
    _fusedloss_options = PatchOptions()  # pickles store the instance attribute under this name

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _wrap_forward(self, value) if name == "forward" else value)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        call_module = super().__call__  # type: ignore[misc]
        if type(self).forward is type(self)._fusedloss_forward:
            return call_module(*args, **kwargs)
        return run_forward(self, call_module, *args, **kwargs)  # other code has assigned `type(model).forward`

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return allocate_patched_model, (self._fusedloss_base, self._fusedloss_head_name), *super().__reduce_ex__(2)[2:]


@functools.cache
def _make_patched_class(base: Any, head_name: str | None) -> Any:
    @_mark_wrapper(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run_forward(self, super(patched_class, self).forward, *args, **kwargs)

    def get_loss_function(self: Any) -> Callable[..., Tensor]:
        deferral = get_active_deferral(self)
        if deferral is None and self._fusedloss_options.modifies_loss:
            return PatchedLoss(self)
        return deferral if isinstance(deferral, PatchedLoss) else self._fusedloss_original_loss

    def set_loss_function(self: Any, loss: Callable[..., Tensor]) -> None:
        base.loss_function.fset(self, loss.original_loss if isinstance(loss, PatchedLoss) else loss)

    parameter_names = list(inspect.signature(base.forward).parameters)[1:]
    members = {
        "forward": forward,
        "loss_function": property(get_loss_function, set_loss_function),
        "_fusedloss_base": base,
        "_fusedloss_forward": forward,
        "_fusedloss_original_loss": base.loss_function,
        "_fusedloss_head_name": head_name,
        "_fusedloss_labels_index": parameter_names.index("labels") if "labels" in parameter_names else None,
    }
    if head_name is not None:
        members[head_name] = make_head_property(head_name)
    patched_class = make_subclass(base, members, _PatchedModelMixin)
    return patched_class


def allocate_patched_model(base: Any, head_name: str | None) -> Any:
    """Return an uninitialized instance of the subclass of `base`. Pickles refer to this function by its path."""
    return object.__new__(_make_patched_class(base, head_name))


def _wrap_forward(model: Any, forward: Any) -> Any:
    """Return a callable that runs `forward` through `run_forward`."""
    if hasattr(forward, "_fusedloss_watches") and forward._fusedloss_watches is forward.__wrapped__:
        return forward  # already wrapped: the caller is restoring a saved `model.forward`
    if not (inspect.ismethod(forward) and forward.__self__ is model):
        return _mark_wrapper(forward)(functools.partial(run_forward, model, forward))
    function = forward.__func__

    @_mark_wrapper(function)
    def forward_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run_forward(self, functools.partial(function, self), *args, **kwargs)

    return MethodType(forward_method, model)  # it must remain a method, which accelerate and `copy.deepcopy` rebind


def _mark_wrapper(wrapped: Any) -> Callable[[Any], Any]:
    """Return a decorator that applies `functools.wraps(wrapped)`, since `Trainer` reads the signature, and a marker.

    The marker is `_fusedloss_watches`, a name that pickles store. Another library's `functools.wraps` copies it but
    sets a different `__wrapped__`, so the two attributes are identical only on a wrapper from this module.
    """

    def decorate_wrapper(wrapper: Any) -> Any:
        functools.update_wrapper(wrapper, wrapped)
        wrapper._fusedloss_watches = wrapped
        return wrapper

    return decorate_wrapper


def run_forward(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with the head of `model` deferred if the call has labels, and report a loss that was not fused.

    Pickles of a model with a replaced `forward` refer to this function by its path.
    """
    outer_deferral = get_active_deferral(model)
    if outer_deferral is not None and not isinstance(outer_deferral, PatchedLoss):
        return forward(*args, **kwargs)  # `model_token_stats` needs the head's operands, not the model's loss
    labels_index = model._fusedloss_labels_index
    labels = args[labels_index] if labels_index is not None and labels_index < len(args) else kwargs.get("labels")
    if labels is None and model.training and torch.is_grad_enabled() and (setting := find_trainer_loss_override()):
        warn_or_raise_unfused(model, f"Trainer computes the loss itself when it has a {setting}")
    if labels is None and kwargs.get("shift_labels") is None:
        return forward(*args, **kwargs)

    loss = PatchedLoss(model)
    if labels is None:  # transformers' forwards then return logits, but some replacements compute a loss
        loss.fallback_reason, loss.uses_proxy = "it was given shift_labels without labels", False
    if outer_deferral is not None:
        outer_deferral.has_nested_forward, outer_deferral.uses_proxy = True, False
    outputs = loss.call_forward(forward, *args, **kwargs)

    if loss.was_fused:
        return _insert_lazy_logits(outputs) if loss.options.return_logits else _replace_proxies(outputs, lambda _: None)
    if loss.was_loss_called:
        warn_unfused(model, loss.fallback_reason or UNSUPPORTED_OP_REASON)
    elif not loss.has_nested_forward and (labels is not None or _has_loss(outputs)):
        # Other code computed the loss. Without a proxy, even a direct call of `F.cross_entropy` goes undetected.
        no_proxy_reason = loss.fallback_reason if labels is not None and not loss.uses_proxy else None
        reason = no_proxy_reason or (UNSUPPORTED_OP_REASON if loss.was_head_called else _BYPASSED_LOSS_REASON)
        warn_or_raise_unfused(model, reason)
    return _replace_proxies(outputs, lambda proxy: proxy.materialize()) if loss.was_head_called else outputs


def _has_loss(outputs: Any) -> bool:
    return isinstance(outputs, Mapping) and outputs.get("loss") is not None


def _replace_proxies(outputs: Any, convert_proxy: Callable[[TensorProxy], Tensor | None]) -> Any:
    """Return `outputs` with `convert_proxy` applied to each proxy."""
    if not any(isinstance(leaf, TensorProxy) for leaf in tree_leaves(outputs)):
        return outputs  # rebuilding them would drop any attribute that a wrapper has set
    return tree_map_only(TensorProxy, convert_proxy, outputs)


@torch.compiler.disable(
    reason="outputs.logits is computed on demand; patch with return_logits=False for a single graph"
)
def _insert_lazy_logits(outputs: Any) -> Any:
    return _replace_proxies(outputs, lambda proxy: proxy.make_output())
