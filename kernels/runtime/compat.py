"""The private PyTorch names that fusedloss uses. None has a public equivalent in all supported releases.

Most are bound once, at import, by `_bind`. If a release lacks required ones, the import fails with an error that lists
them. Those with `required=False` have a fallback, or only disable launch replay. The few names that only appear inside
functions are not checked at import; tests/runtime/test_compat.py checks that they still behave as expected.

Triton's private names stay in the files that are built on them: the interpreter, launch_replay.py and tools/.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import compiler
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_missing_names: list[str] = []


def _bind(path: str, *, required: bool = True) -> Any:
    """Return `torch.<path>`, or None if it does not exist. A missing `required` name fails the import, further down."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        if required:
            _missing_names.append(f"torch.{path}")
        return None


def _bind_getter(path: str, *names: str) -> Callable[[Any], Any]:
    """Return a getter of the attributes `names`, for objects of the same type as `torch.<path>`."""
    for name in names:
        _bind(f"{path}.{name}")
    return operator.attrgetter(*names)


# Compiler
_disable_dynamo = _bind("_disable_dynamo")
_assert_async = _bind("_assert_async")

# Dispatch modes and tensor subclasses
_FakeTensor = _bind("_subclasses.FakeTensor")
_is_cpp_fake_tensor = _bind("_C._is_fake_tensor", required=False) or (lambda tensor: False)  # absent in PyTorch 2.11
_TRACING_MODE_KEYS = _bind("_C._TorchDispatchModeKey.FAKE"), _bind("_C._TorchDispatchModeKey.PROXY")
_get_dispatch_mode = _bind("_C._get_dispatch_mode")
_is_in_dispatch_mode = _bind("utils._python_dispatch.is_in_torch_dispatch_mode")
count_dispatch_modes: Callable[[], int] = _bind("_C._len_torch_dispatch_stack")
disable_dispatch_modes: Callable[[], Any] = _bind("utils._python_dispatch._disable_current_modes")
get_schema = _bind_getter("ops.aten.add.Tensor", "_schema")
make_wrapper_subclass: Callable[..., Any] = _bind("Tensor._make_wrapper_subclass")
disabled_torch_function = _bind("_C._disabled_torch_function_impl")

# torch.func and forward-mode gradients
_are_transforms_active = _bind("_C._are_functorch_transforms_active")
_get_transform_stack = _bind("_C._functorch.get_interpreter_stack")
_VMAP = _bind("_C._functorch.TransformType.Vmap")
_bind("autograd.forward_ad._current_level")
_forward_ad_globals = vars(torch.autograd.forward_ad)  # PyTorch rebinds `_current_level`, so its namespace is bound

# Autograd
get_version: Callable[[torch.Tensor], int] = _bind_getter("Tensor", "_version")
_get_top_saved_tensor_hooks = _bind("_C._autograd._top_saved_tensors_default_hooks")
_get_graph_task_id = _bind("_C._current_graph_task_id")
_get_current_node = _bind("_C._current_autograd_node")
_get_node_sequence_number = _bind("_C._FunctionBase._sequence_nr") and operator.methodcaller("_sequence_nr")
get_next_sequence_number: Callable[[], int] = _bind("autograd._get_sequence_nr")  # of this thread's next autograd node

# Process groups. A PyTorch build without `torch.distributed` lacks this name, and cannot create a group either.
resolve_process_group: Callable[[str], Any] = _bind("_C._distributed_c10d._resolve_process_group", required=False)

# Modules
load_module_state: Callable[..., None] = _bind("nn.Module._load_from_state_dict")
_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_GLOBAL_HOOK_TABLES = tuple(_bind(f"nn.modules.module._global{name}") for name in _HOOK_TABLES)
_missing_names += [f"torch.nn.Module().{name}" for name in _HOOK_TABLES if not hasattr(torch.nn.Module(), name)]

if _missing_names:
    raise ImportError(
        f"fusedloss does not support PyTorch {torch.__version__}, which lacks {', '.join(_missing_names)}"
    )


class ReplayApi(NamedTuple):
    """The names that only launch replay needs. If one is missing, replay is disabled."""

    empty_on_cpu: Callable[..., torch.Tensor]  # `torch.empty_strided(shape, strides, dtype)`, in half its host time
    empty_on_gpu: Callable[..., torch.Tensor]  # the same, on the current device
    with_torch_function: Callable[[], Any]  # context managers
    without_torch_function: Callable[[], Any]


_replay_api = ReplayApi(
    _bind("_C._dynamo.guards._empty_strided_cpu", required=False),
    _bind("_C._dynamo.guards._empty_strided_cuda", required=False),
    _bind("_C._EnableTorchFunction", required=False),
    _bind("_C.DisableTorchFunction", required=False),
)
REPLAY_API = _replay_api if all(_replay_api) else None


def disable_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply `torch.compiler.disable` to `function`, without importing the compiler before it is needed."""
    return cast("Function", _disable_dynamo(function))


def run_while_tracing[Function: Callable[..., Any]](function: Function) -> Function:
    """Make torch.compile call `function` at trace time, and omit it from the graph.

    This is `torch.compiler.assume_constant_result`, without importing the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def count_compiled_graphs() -> int:
    """Return how many graphs torch.compile has built in this process. This imports the compiler."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Assert `condition` without synchronizing: a device-side assertion on a GPU, a `RuntimeError` on the CPU."""
    _assert_async(condition, message)


def get_autocast_dtype(device_tensor: torch.Tensor) -> torch.dtype | None:
    """Return the autocast dtype for the device of `device_tensor`, or None if autocast is disabled or unsupported."""
    device_type = device_tensor.device.type
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


def has_no_storage(tensor: torch.Tensor) -> bool:
    """Return True if `tensor` has no data pointer that a kernel could read, as for a fake or a meta tensor."""
    try:
        return type(tensor) is _FakeTensor or _is_cpp_fake_tensor(tensor) or tensor.data_ptr() == 0
    except RuntimeError:  # `tensor` is a `torch.func` wrapper
        return True


def is_traced(tensor: torch.Tensor) -> bool:
    """Return True if calls on `tensor` are traced or only infer shapes, so that kernels must run as custom ops."""
    if compiler.is_compiling() or tensor.is_meta or type(tensor) is _FakeTensor or _is_cpp_fake_tensor(tensor):
        return True
    # `count_dispatch_modes` omits the C++ fake mode, and `_is_in_dispatch_mode` is not reliable across threads.
    return (count_dispatch_modes() > 0 or _is_in_dispatch_mode()) and has_tracing_mode()


def has_tracing_mode() -> bool:
    """Return True under a fake tensor mode or `make_fx`."""
    return any(_get_dispatch_mode(key) is not None for key in _TRACING_MODE_KEYS)


@run_while_tracing
def _is_exporting() -> bool:
    """Evaluate outside the trace, since torch 2.11 traces `is_exporting()` as True under torch.compile too."""
    return compiler.is_exporting()


def describe_active_transform() -> str | None:
    """Describe the active PyTorch transform, if it is one that cannot trace an autograd Function's kernels."""
    if _are_transforms_active():
        return "it is called under a torch.func transform"
    if _forward_ad_globals["_current_level"] >= 0:
        return "it is called for forward-mode gradients"
    return "it is called under torch.export" if _is_exporting() else None


def is_under_vmap() -> bool:
    return any(level.key() == _VMAP for level in _get_transform_stack() or ())


def is_traced_context(ctx: Any) -> bool:
    """Return True if torch.compile is tracing the forward and backward of `ctx` together."""
    return isinstance(ctx, FunctionCtx) and not isinstance(ctx, BackwardCFunction)


def unwrap_context(ctx: Any) -> Any:
    """Return the real context. Compiled autograd passes a wrapper, which would drop attributes that backward sets."""
    return ctx if isinstance(ctx, BackwardCFunction) else ctx.real


def has_saved_tensor_hooks() -> bool:
    return _get_top_saved_tensor_hooks(True) is not None


def has_checkpoint_hooks() -> bool:
    """Return True inside a non-reentrant activation checkpoint, in forward or during recomputation.

    Only the innermost saved-tensor hooks are examined, so other hooks inside the checkpoint make the result False.
    """
    hooks = _get_top_saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


class BackwardPosition(NamedTuple):
    graph_task_id: int  # unique for each call of backward
    sequence_number: int  # of the running autograd node, or -1 if there is none


def get_backward_position() -> BackwardPosition | None:
    """Return None outside a backward pass."""
    if (graph_task_id := _get_graph_task_id()) == -1:
        return None
    node = _get_current_node()
    return BackwardPosition(graph_task_id, -1 if node is None else _get_node_sequence_number(node))


def get_module_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the forward and backward hooks that a call of `module` runs, including the global ones."""
    tables = *(getattr(module, name) for name in _HOOK_TABLES), *_GLOBAL_HOOK_TABLES
    return [hook for table in tables for hook in table.values()]


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Return True if an FSDP2 unit, the module's own or an ancestor's, shards its parameters."""
    return getattr(module, "_is_fsdp_managed_module", False)
