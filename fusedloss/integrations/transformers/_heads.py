"""Decides whether a model's output head is a single matmul, and extracts the operands of that matmul."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedloss.dispatch import get_fallback_reason
from fusedloss.functional.checks import FLOAT_DTYPES, is_dtensor
from fusedloss.integrations._common.forward import get_forward_attribute, replace_forward
from fusedloss.integrations._common.models import is_zero3_partitioned
from fusedloss.integrations.transformers._tensor_parallel import gather_shards, is_vocab_parallel
from fusedloss.kernels.runtime.compat import get_module_hooks, is_managed_by_fsdp

_FSDP_MODULE = "torch.distributed.fsdp"
_GATHERING_HOOK_MODULES = _FSDP_MODULE, "deepspeed."  # their hooks gather a module's parameters, and change no value


class LinearOperands(NamedTuple):
    """The arguments of `F.linear`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class _UnwrappedHead(NamedTuple):
    """The layer that PEFT would call for a head, and the adapters that it would apply."""

    linear: Any
    lora_names: tuple[str, ...] = ()
    token_adapter: Any = None  # a `TrainableTokensLayer`, which replaces some rows of the weight


def find_module_path(module: Any, head: Any) -> list[tuple[nn.Module, str]]:
    """Return the `(parent, child name)` pairs that lead from `module` to `head`, or [] if `head` is no submodule."""
    children = list(module.named_children())
    for name, child in children:
        if child is head:
            return [(module, name)]
    for name, child in reversed(children):  # the head is usually registered last
        if subpath := find_module_path(child, head):
            return [(module, name), *subpath]
    return []


def get_parent_fallback_reason(model: nn.Module, head: Any) -> str | None:
    """Return why the call of `head` cannot be deferred until its parent modules in `model` have returned, or None."""
    path = find_module_path(model, head)
    if not path:
        return "its head is not one of its modules"
    for parent, _ in path[1:]:
        is_offloaded = getattr(getattr(parent, "_hf_hook", None), "offload", False)
        if get_module_hooks(parent) or is_offloaded or _is_instance(parent, _FSDP_MODULE, "FullyShardedDataParallel"):
            return f"the {type(parent).__name__} that contains its head has hooks"
    return None


def get_head_fallback_reason(head: Any) -> str | None:
    """Return why `head` cannot be fused, or None."""
    linear, lora_names, token_adapter = _unwrap_peft_head(head)
    weight = _get_stored_weight(linear)
    if isinstance(weight, Tensor) and (reason := get_fallback_reason(weight)):
        return reason
    bypassed_layers = [] if linear is head else [linear, *(head.lora_B[name] for name in lora_names)]
    inner_layers = bypassed_layers if token_adapter is None or token_adapter is head else [linear, token_adapter]
    if any(get_module_hooks(layer) or "forward" in vars(layer) for layer in inner_layers):
        return "a layer inside its head has hooks"
    if not all(getattr(hook, "__module__", "").startswith(_GATHERING_HOOK_MODULES) for hook in get_module_hooks(head)):
        return "its head has hooks"
    instance_forward = vars(head).get(get_forward_attribute(head))
    is_replaced = instance_forward is not None and getattr(instance_forward, "__func__", None) is not type(head).forward
    if is_replaced and not (is_dtensor(weight) and is_vocab_parallel(head)):
        return "its head's forward has been replaced"
    for layer_class in map(type, [linear, *bypassed_layers]):
        if layer_class.forward is not nn.Linear.forward:  # type: ignore[attr-defined]
            return f"its head uses a {layer_class.__module__}.{layer_class.__name__}, not an nn.Linear"
    # FSDP's hooks gather the shards before the weight is used, and the losses accept a tensor-parallel weight.
    if (get_module_hooks(head) or is_replaced) and is_dtensor(weight):
        weight = weight.detach().to_local()
    if type(weight) not in (Tensor, nn.Parameter):
        return f"its head's weight is a {type(weight).__name__}, not a Tensor or Parameter"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its head's weight is {weight.dtype}"
    return None


def get_vocab_size(head: nn.Module) -> int:
    weight = _get_stored_weight(_unwrap_peft_head(head).linear)
    return (weight.ds_shape if is_zero3_partitioned(weight) else weight.shape)[0]


def call_with_operands[Result](head: nn.Module, hidden: Tensor, function: Callable[[LinearOperands], Result]) -> Result:
    """Call `function` in place of the matmul of `head(hidden)`, after the hooks have gathered or loaded the weights.

    FSDP and ZeRO-3 treat the result as the head's output, and so gather the weights again before its backward.
    """
    if not get_module_hooks(head) and not hasattr(head, "_hf_hook"):
        return function(_make_operands(head, hidden))
    results = []

    def forward(hidden: Tensor) -> "Result":
        results.append(function(_make_operands(head, hidden)))
        return results[0]

    with replace_forward(head, forward):
        output = head(hidden)
    # ZeRO-3's backward hook is only on the tensors that it returns. FSDP may have cast those to its `output_dtype`.
    return output if is_zero3_partitioned(head) else results.pop()


def snapshot_operands(
    model: nn.Module, head: nn.Module, operands: LinearOperands, dtype: torch.dtype
) -> LinearOperands:
    """Return `operands` in `dtype`, with full copies of those that may later be modified or freed."""
    modules = head, *(parent for parent, _ in find_module_path(model, head))
    # `replicate()` frees weights as `fully_shard` does, but marks only its units, not their submodules.
    is_sharded = is_managed_by_fsdp(head) or any(_is_instance(module, _FSDP_MODULE, "FSDPModule") for module in modules)
    hidden, weight, bias = operands
    _, lora_names, token_adapter = _unwrap_peft_head(head)
    is_copy = bool(lora_names) or token_adapter is not None  # `_make_operands` has built a new weight
    may_change = is_sharded or is_zero3_partitioned(head) or weight.requires_grad
    # Gathering tensor-parallel shards later would block a rank that reads the logits alone.
    return LinearOperands(
        hidden.to(dtype),
        gather_shards(weight.to(dtype, copy=may_change and not is_copy)),
        None if bias is None else gather_shards(bias.to(dtype, copy=True)),
    )


def _get_stored_weight(linear: Any) -> Any:
    """Return the weight of `linear`, or None. Under ZeRO-3, `linear.weight` would gather it for the whole step."""
    if is_zero3_partitioned(linear):
        return dict(linear.named_parameters(recurse=False)).get("weight")
    return getattr(linear, "weight", None)


def _make_operands(head: Any, hidden: Tensor) -> LinearOperands:
    """Return the operands of the one matmul that equals `head(hidden)`.

    With LoRA, `x W^T + s (x A^T) B^T` is the matmul of the concatenations `[x, s x A^T]` and `[W, B]`.
    """
    linear, lora_names, token_adapter = _unwrap_peft_head(head)
    hidden_blocks, weight_blocks, bias = [hidden], [linear.weight], linear.bias
    if token_adapter is not None:
        return LinearOperands(hidden, token_adapter.get_merged_weights(token_adapter.active_adapters), bias)
    if not lora_names:
        return LinearOperands(hidden, linear.weight, bias)
    for name in lora_names:
        lora_a, lora_b, scaling = head.lora_A[name], head.lora_B[name], head.scaling[name]
        low_rank_hidden = lora_a(head.lora_dropout[name](hidden.to(lora_a.weight.dtype))) * scaling
        padding = (0, -lora_b.in_features % 8)  # the fastest kernels need rows of a multiple of 16 bytes
        hidden_blocks.append(F.pad(low_rank_hidden.to(hidden.dtype), padding))
        weight_blocks.append(F.pad(lora_b.weight.to(linear.weight.dtype), padding))
        if lora_b.bias is not None:
            bias = lora_b.bias * scaling if bias is None else bias + lora_b.bias * scaling
    return LinearOperands(torch.cat(hidden_blocks, -1), torch.cat(weight_blocks, -1), bias)


def _unwrap_peft_head(head: Any) -> _UnwrappedHead:
    """Unwrap a head with LoRA, in `modules_to_save` or with trainable tokens.

    Any other head, including one with a LoRA variant such as DoRA, is returned as it is, with no adapters.
    """
    if _has_class_forward(head, "peft.utils.other", "ModulesToSaveWrapper"):
        active_names = head.active_adapters
        if head.disable_adapters or not active_names or any(name not in head.modules_to_save for name in active_names):
            return _UnwrappedHead(head.original_module)
        return _UnwrappedHead(head.modules_to_save[active_names[0]])
    if _has_class_forward(head, "peft.tuners.lora.layer", "Linear") and not (head.merged and head.disable_adapters):
        active_names = [] if head.merged or head.disable_adapters else head.active_adapters
        lora_names = tuple(name for name in active_names if name in head.lora_A)
        if not any(name in head.lora_variant for name in lora_names):
            return _UnwrappedHead(head.base_layer, lora_names)
    layer = head.token_adapter if _has_class_forward(head, "peft.utils.other", "TrainableTokensWrapper") else head
    if _has_class_forward(layer, "peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"):
        active_count = sum(name in layer.trainable_tokens_delta for name in layer.active_adapters)
        is_enabled = active_count > 0 and not layer.disable_adapters
        if is_enabled == layer.merged:  # the base layer's weight is the one to use
            return _UnwrappedHead(layer.base_layer)
        if is_enabled and active_count == 1:  # PEFT's own forward unmerges, and checks several adapters for overlap
            return _UnwrappedHead(layer.base_layer, token_adapter=layer)
    return _UnwrappedHead(head)


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Return `isinstance(value, module_name.class_name)`, without importing the module."""
    cls = getattr(sys.modules[module_name], class_name, None) if module_name in sys.modules else None
    return cls is not None and isinstance(value, cls)


def _has_class_forward(head: nn.Module, module_name: str, class_name: str) -> bool:
    """Return True if `head` is an instance of `module_name.class_name`, and its class does not override `forward`."""
    if not _is_instance(head, module_name, class_name):
        return False
    return type(head).forward is getattr(sys.modules[module_name], class_name).forward
