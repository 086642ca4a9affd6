"""Makes a model's head return a `LogitsProxy` during one forward, on one thread.

The head's parent module gets a subclass with a property of the head's name. The property returns the real head,
unless a `HeadDeferral` of that head is active on the current thread.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedloss.integrations.transformers._head_call import HeadCall
from fusedloss.integrations.transformers._heads import (
    find_module_path,
    get_head_fallback_reason,
    get_parent_fallback_reason,
)
from fusedloss.integrations.transformers._logits_proxy import LogitsProxy

UNSUPPORTED_OP_REASON = "it applies an operation to its logits other than a bias, a positive scale or a softcap"


class HeadDeferral:
    """The state of one forward of `model` with a deferred head."""

    def __init__(self, model: Any) -> None:
        self.model = model
        head = model.get_output_embeddings()  # a `_HeadProxy` if another deferral is active
        self.head: nn.Module = head._head if isinstance(head, _HeadProxy) else head
        parent_reason = get_parent_fallback_reason(model, self.head)
        self.fallback_reason = parent_reason or get_head_fallback_reason(self.head)
        self.can_use_proxy = parent_reason is None  # hooks on the head's parents expect a tensor
        # If a subclass sets this despite a `fallback_reason`, the head runs and the proxy holds its output.
        self.uses_proxy = self.fallback_reason is None
        self.was_head_called = False

    def call_forward(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward(*args, **kwargs)` with this deferral active."""
        outer_deferral, _thread_state.deferral = _thread_state.deferral, self
        try:
            return forward(*args, **kwargs)
        finally:
            _thread_state.deferral = outer_deferral

    def compute_cross_entropy(self, logits: Tensor | LogitsProxy, target: Tensor, **loss_kwargs: Any) -> Tensor:
        """Replace the model's `F.cross_entropy(logits.view(-1, V), target)`. This class skips it and returns 0."""
        return torch.zeros((), device=target.device)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # Not a class attribute: torch.compile guards on the instance's `__dict__`, which `call_forward` would extend.
        self.deferral: HeadDeferral | None = None


_thread_state = _ThreadState()


def get_active_deferral(model: Any) -> HeadDeferral | None:
    """Return the innermost active deferral of this thread if it belongs to `model`, and None otherwise."""
    deferral = _thread_state.deferral
    return deferral if deferral is not None and deferral.model is model else None


class _HeadProxy:
    """Forwards attribute reads to the head, and returns a `LogitsProxy` when it is called."""

    def __init__(self, deferral: HeadDeferral) -> None:
        self._deferral = deferral
        self._head: nn.Module = deferral.head

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        deferral = self._deferral
        deferral.was_head_called = True
        if len(args) != 1 or kwargs:
            return self._head(*args, **kwargs)
        output = None if deferral.fallback_reason is None else self._head(*args)
        return LogitsProxy(HeadCall(deferral.model, self._head, args[0], output), deferral)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def make_head_property(head_name: str) -> property:
    """Return a property that gives the submodule `head_name`, or its proxy while a deferral of it is active."""

    def get_head(self: Any) -> Any:
        head, deferral = nn.Module.__getattr__(self, head_name), _thread_state.deferral
        return _HeadProxy(deferral) if deferral is not None and deferral.head is head and deferral.uses_proxy else head

    return property(get_head)


def make_subclass(base: Any, members: dict[str, Any], *mixins: type) -> Any:
    """Return a subclass of `mixins` and `base` that has the name and module of `base`.

    transformers saves a model's class name, and looks up classes by name and module.
    """
    inherited_members = {name: getattr(base, name) for name in ("__module__", "__qualname__")}
    if hasattr(base, "config_class"):
        inherited_members["config_class"] = base.config_class
    return type(base.__name__, (*mixins, base), inherited_members | members)


def install_head_property(model: Any) -> tuple[nn.Module, type] | None:
    """Give the parent of the head of `model` a subclass with the head property, unless it has that property.

    Return the parent and its original class, or None if nothing changed.
    """
    for parent, head_name in find_module_path(model, model.get_output_embeddings())[-1:]:
        base: Any = type(parent)
        if not isinstance(getattr(base, head_name, None), property):
            parent.__class__ = _make_head_parent_class(base, head_name)
            return parent, base
    return None


@contextlib.contextmanager
def enable_head_deferral(model: Any) -> Iterator[None]:
    """Apply `install_head_property` to `model`, and undo it on exit."""
    parent_and_class = install_head_property(model)
    try:
        yield
    finally:
        if parent_and_class is not None:
            parent, original_class = parent_and_class
            parent.__class__ = original_class


@functools.cache
def _make_head_parent_class(base: Any, head_name: str) -> Any:
    def reduce_for_pickle(self: Any, protocol: Any) -> tuple[Any, ...]:
        return allocate_head_parent, (base, head_name), *base.__reduce_ex__(self, 2)[2:]

    return make_subclass(base, {head_name: make_head_property(head_name), "__reduce_ex__": reduce_for_pickle})


def allocate_head_parent(base: Any, head_name: str) -> Any:
    """Return an uninitialized instance of the subclass of `base`. Pickles refer to this function by its path."""
    return object.__new__(_make_head_parent_class(base, head_name))
