"""The proxy that a model's forward holds in place of its logits: a deferred head call and the operations after it.

Proxies are ordinary Python objects, not tensor subclasses, so that torch.compile traces through them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedloss.functional.checks import FLOAT_DTYPES
from fusedloss.integrations.transformers._head_call import HeadCall
from fusedloss.integrations.transformers._heads import LinearOperands
from fusedloss.integrations.transformers._lazy_tensor import make_lazy_tensor
from fusedloss.integrations.transformers._tensor_parallel import replicate_like
from fusedloss.kernels.runtime.compat import tree_map_only


class Projection(NamedTuple):
    """Defines a model's logits: `logit_scale * F.linear(hidden, weight, bias)`, then `softcap` if it is not None."""

    hidden: Tensor  # (..., D). LoRA on the head adds its rank to D
    weight: Tensor  # (V, D)
    bias: Tensor | None
    logit_scale: float
    softcap: float | None


class RecordedOp(NamedTuple):
    method: str  # the name of a tensor method: "mul", "div", "tanh" or "float"
    args: tuple[float, ...] = ()


class LossHandler(Protocol):
    """Receives the calls of `F.cross_entropy` that a model makes with a proxy."""

    def compute_cross_entropy(self, logits: "LogitsProxy", target: Tensor, **loss_kwargs: Any) -> Tensor: ...


class TensorProxy:
    """Substitutes for a tensor. Any use that a subclass does not record materializes the tensor."""

    def materialize(self) -> Tensor:
        raise NotImplementedError

    def make_output(self) -> Tensor:
        """Return the tensor that replaces this proxy in the model's outputs."""
        return self.materialize()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # a library is probing for a protocol, which must not materialize the tensor
            raise AttributeError(name)
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is F.cross_entropy and len(args) == 2 and _is_supported_cross_entropy(*args, **kwargs):
            logits = args[0].logits
            loss_kwargs = {name: kwargs[name] for name in ("ignore_index", "reduction") if name in kwargs}
            return logits.loss_handler.compute_cross_entropy(logits, args[1], **loss_kwargs)
        args, kwargs = tree_map_only(TensorProxy, lambda proxy: proxy.materialize(), (args, kwargs))
        return function(*args, **kwargs)


def _make_materializing_method(name: str) -> Callable[..., Any]:
    def call_on_materialized(self: TensorProxy, *args: Any) -> Any:
        return getattr(self.materialize(), name)(*args)

    return call_on_materialized


# Python looks up operators on the class, so `__getattr__` never receives them.
for _name in (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "rpow", "matmul", "rmatmul"),
    *("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "len", "iter"),
):
    setattr(TensorProxy, f"__{_name}__", _make_materializing_method(f"__{_name}__"))


class LogitsProxy(TensorProxy):
    """Records an added bias, and after it positive scale factors, at most one tanh and a cast to float32."""

    def __init__(
        self,
        head_call: HeadCall,
        loss_handler: LossHandler,
        added_bias: Tensor | None = None,
        recorded_ops: tuple[RecordedOp, ...] = (),
    ) -> None:
        self.head_call, self.loss_handler = head_call, loss_handler
        self.added_bias, self.recorded_ops = added_bias, recorded_ops
        self.materialized: Tensor | None = None

    @property
    def is_fusable(self) -> bool:
        return self.materialized is None and self.head_call.output is None

    def run_fused[Result](self, function: Callable[[Projection], Result], *, save_operands: bool = False) -> Result:
        """Call `function` in place of the head's matmul: between the head's hooks, and under its call's autocast state.

        With `save_operands`, the logits can still be materialized after the weights have changed.
        """

        # The nested annotation is quoted because torch.compile 2.11 cannot trace a closure over a type parameter.
        def call_with_projection(operands: LinearOperands) -> "Result":
            hidden, weight, bias = operands
            if self.added_bias is not None:
                added_bias = replicate_like(self.added_bias.flatten().to(weight.device), weight)
                bias = added_bias if bias is None else bias.float() + added_bias
            return function(Projection(hidden, weight, bias, *self._compute_scale_and_softcap()))

        return self.head_call.run_fused(call_with_projection, save_operands)

    def materialize(self) -> Tensor:
        if self.materialized is None:
            self.materialized = _apply_recorded_ops(self.head_call.compute_logits(), self.added_bias, self.recorded_ops)
        return self.materialized

    def make_output(self) -> Tensor:
        """Return a lazy tensor if a fused call saved its operands, and the materialized logits otherwise."""
        if self.materialized is not None or self.head_call.saved_operands is None:
            return self.materialize()
        recorded_ops = self.recorded_ops

        def compute_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, added_bias: Tensor | None) -> Tensor:
            return _apply_recorded_ops(F.linear(hidden, weight, bias), added_bias, recorded_ops)

        added_bias = None if self.added_bias is None else self.added_bias.clone()
        return make_lazy_tensor(compute_logits, (*self.head_call.saved_operands, added_bias), self.shape, self.dtype)

    def _compute_scale_and_softcap(self) -> tuple[float, float | None]:
        """Combine `recorded_ops`, using that `b * tanh(a * z)` is a softcap of `b` on logits scaled by `a * b`."""
        scale, softcap = 1.0, None
        for method, args in self.recorded_ops:
            if method == "tanh":
                softcap = 1.0
            elif args:
                factor = args[0] if method == "mul" else 1 / args[0]
                scale, softcap = scale * factor, None if softcap is None else softcap * factor
        return scale, softcap

    def _record_or_apply(self, method: str, *args: Any) -> Any:
        """Return a new proxy that records `method(*args)` if the kernels can apply it, and a tensor otherwise."""
        if method == "tanh":
            is_supported = all(op.method != "tanh" for op in self.recorded_ops)
        else:
            is_supported = all(isinstance(factor, (int, float)) and 0 < factor < math.inf for factor in args)
        if is_supported and self.materialized is None:
            recorded_ops = (*self.recorded_ops, RecordedOp(method, args))
            return LogitsProxy(self.head_call, self.loss_handler, self.added_bias, recorded_ops)
        return getattr(self.materialize(), method)(*args)

    def _is_flat_shape(self, shape: tuple[Any, ...]) -> bool:
        return shape == (-1, self.shape[-1])

    # The rest is the part of the `Tensor` interface that avoids materializing the logits.

    @property
    def shape(self) -> torch.Size:
        return self.head_call.get_logits_shape() if self.materialized is None else self.materialized.shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        if self.is_fusable:
            return self.head_call.hidden.device
        return (self.head_call.compute_logits() if self.materialized is None else self.materialized).device

    @property
    def dtype(self) -> torch.dtype:
        if not self.is_fusable:
            return self.materialize().dtype
        if RecordedOp("float") in self.recorded_ops:
            return torch.float32
        head_dtype = self.head_call.dtype
        return head_dtype if self.added_bias is None else torch.promote_types(head_dtype, self.added_bias.dtype)

    def __add__(self, other: Any) -> Any:
        is_first_op = self.materialized is None and self.added_bias is None and not self.recorded_ops
        if is_first_op and _is_bias(other, self.shape):
            return LogitsProxy(self.head_call, self.loss_handler, other)
        return self.materialize() + other

    def __mul__(self, factor: Any) -> Any:
        return self._record_or_apply("mul", factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._record_or_apply("div", divisor)

    def tanh(self) -> Any:
        return self._record_or_apply("tanh")

    def float(self) -> Any:
        return self._record_or_apply("float")

    def contiguous(self) -> Any:
        return self if self.materialized is None else self.materialized.contiguous()

    def view(self, *shape: Any, **kwargs: Any) -> Any:
        return FlatLogitsProxy(self) if self._is_flat_shape(shape) else self.materialize().view(*shape, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return FlatLogitsProxy(self) if self._is_flat_shape(shape) else self.materialize().reshape(*shape, **kwargs)


class FlatLogitsProxy(TensorProxy):
    """The proxy for `logits.view(-1, V)`, the form in which a model passes its logits to `F.cross_entropy`."""

    def __init__(self, logits: LogitsProxy) -> None:
        self.logits = logits

    @property
    def device(self) -> torch.device:
        return self.logits.device

    def materialize(self) -> Tensor:
        return self.logits.materialize().reshape(-1, self.logits.shape[-1])


def materialize_logits(logits: Tensor | TensorProxy) -> Tensor:
    return logits.materialize() if isinstance(logits, TensorProxy) else logits


def _is_bias(value: Any, logits_shape: torch.Size) -> bool:
    """Return True if `value` is a floating-point tensor of shape `(1, ..., 1, V)` that broadcasts to `logits_shape`."""
    if type(value) not in (Tensor, nn.Parameter) or value.dtype not in FLOAT_DTYPES:
        return False
    return 1 <= value.dim() <= len(logits_shape) and value.numel() == value.shape[-1] == logits_shape[-1]


def _is_supported_cross_entropy(input: Any, target: Any, label_smoothing: float = 0.0, **kwargs: Any) -> bool:
    """Return True if these arguments of `F.cross_entropy` have class indices, no class weights and no smoothing."""
    if not isinstance(input, FlatLogitsProxy) or not isinstance(target, Tensor) or target.is_floating_point():
        return False
    return label_smoothing == 0 and all(kwargs.get(name) is None for name in ("weight", "size_average", "reduce"))


def _apply_recorded_ops(logits: Tensor, added_bias: Tensor | None, recorded_ops: tuple[RecordedOp, ...]) -> Tensor:
    if added_bias is not None:
        logits = logits + added_bias.to(logits.device)
    for method, args in recorded_ops:
        logits = getattr(logits, method)(*args)
    return logits
