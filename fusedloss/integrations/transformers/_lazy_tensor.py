"""A tensor that is computed when its values are first read, and allocates no memory until then."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedloss.kernels.runtime.compat import disabled_torch_function, get_version, make_wrapper_subclass, tree_map_only

aten = torch.ops.aten


def make_lazy_tensor(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Return a differentiable `LazyTensor` for `function(*inputs)`, which runs with autocast disabled.

    `shape` and `dtype` must be those of the result. The first read raises if one of `inputs` was modified or freed.
    """
    return _LazyFunction.apply(function, shape, dtype, *inputs)


class _LazyStorage:
    """The values that a `LazyTensor` shares with its aliases."""

    def __init__(self, compute_values: Callable[[], Tensor]) -> None:
        self._compute_values: Callable[[], Tensor] | None = compute_values
        self._is_inference = torch.is_inference_mode_enabled()
        self.values: Tensor | None = None

    def materialize(self) -> Tensor:
        if self._compute_values is not None:
            with torch.inference_mode(self._is_inference), torch.no_grad():
                self.values, self._compute_values = self._compute_values(), None
        assert self.values is not None
        return self.values

    def make_copy(self, device: torch.device, dtype: torch.dtype) -> "_LazyStorage":
        """Return a storage that computes the values separately, so that later writes to this one do not affect it."""
        compute_values = self._compute_values
        assert compute_values is not None
        return _LazyStorage(lambda: compute_values().to(device, dtype))


class LazyTensor(Tensor):
    """Stays lazy through the casts, clones and aliases that accelerate, DDP and FSDP apply to a model's outputs."""

    _lazy_storage: _LazyStorage
    __torch_function__ = disabled_torch_function

    @staticmethod
    def __new__(cls, storage: _LazyStorage, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:  # noqa: ANN001
        tensor = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._lazy_storage = storage
        return tensor

    @property
    def is_materialized(self) -> bool:
        return self._lazy_storage.values is not None

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, input = kwargs or {}, args[0]
        if isinstance(input, cls):
            if torch.Tag.inplace_view in operator.tags and operator is not aten.detach_.default:
                raise RuntimeError(f"{operator} cannot reshape deferred logits in place: use its out-of-place form")
            if not input.is_materialized and (result := input._apply_lazily(operator, args, kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._lazy_storage.materialize(), (args, kwargs))
        return operator(*args, **kwargs)

    def _apply_lazily(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> "LazyTensor | None":
        """Return the lazy result of `operator`, or None if `operator` needs the values."""
        if operator in (aten.detach.default, aten.alias.default) or (
            operator is aten.view.default and tuple(args[1]) == self.shape
        ):
            return LazyTensor(self._lazy_storage, self.shape, self.dtype, self.device)
        if operator.overloadpacket is aten.to:  # only inference mode dispatches it without decomposing it first
            return operator.decompose(*args, **kwargs)
        device, dtype = kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype
        keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format) and not kwargs.get("pin_memory")
        # A copy to the host materializes the values, since its purpose is to free device memory.
        if operator in (aten.clone.default, aten._to_copy.default) and keeps_layout and device.type == self.device.type:
            return LazyTensor(self._lazy_storage.make_copy(device, dtype), self.shape, dtype, device)
        return None


def _make_materializing_method(name: str) -> Callable[..., Any]:
    def call_on_materialized(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._lazy_storage.materialize(), name)(*args, **kwargs)

    return call_on_materialized


# These methods access the storage directly, and so bypass `__torch_dispatch__`.
for _name in (
    *("data_ptr", "untyped_storage", "numpy", "tolist"),
    *("__array__", "__dlpack__", "__repr__", "__deepcopy__", "__reduce_ex__"),
):
    setattr(LazyTensor, _name, _make_materializing_method(_name))


def _is_freed(tensor: Tensor) -> bool:
    """Detect a gathered weight that FSDP2 has freed. It resizes the storage, which leaves the version unchanged."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def _bind_with_version_check(function: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Callable[[], Tensor]:
    """Return a closure that calls `function(*inputs)`, or raises if one of `inputs` is modified or freed before."""
    versions = [(tensor, get_version(tensor)) for tensor in inputs if tensor is not None and not tensor.is_inference()]

    def compute_values() -> Tensor:
        if any(get_version(tensor) != version or _is_freed(tensor) for tensor, version in versions):
            raise RuntimeError(
                "outputs.logits is computed when first read, but the frozen head or the last hidden state has been "
                "changed in place or freed since the forward: read the logits before that change"
            )
        return function(*inputs)

    return compute_values


class _LazyFunction(torch.autograd.Function):
    """Forward returns a `LazyTensor`. Backward recomputes `function` to differentiate it."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], shape: Sequence[int], dtype: torch.dtype, *inputs: Any
    ) -> Tensor:
        device = inputs[0].device
        ctx.function = torch.autocast(device.type, enabled=False)(function)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        compute_values = _bind_with_version_check(ctx.function, tree_map_only(Tensor, Tensor.detach, inputs))
        return LazyTensor(_LazyStorage(compute_values), shape, dtype, device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:  # DDP passes None for every output that the loss did not use
            return (None,) * len(ctx.needs_input_grad)
        leaves = tree_map_only(
            Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), ctx.saved_tensors
        )
        with torch.enable_grad():
            ctx.function(*leaves).backward(grad_output)
        return None, None, None, *(None if leaf is None else leaf.grad for leaf in leaves)
