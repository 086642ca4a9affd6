"""Runs a call at any size without allocating its memory, to see what it would launch and allocate."""

import mmap
import tempfile
from typing import Any

import torch

from fusedloss.kernels.runtime.compat import TorchDispatchMode, get_schema, tree_map_only


class ShapeOnlyMode(TorchDispatchMode):
    """Makes PyTorch's CPU operators compute layouts only, so that tensors of any size cost no time or memory.

    Unlike meta tensors, the results have addresses and a device, on which launches depend. They read as zeros.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []  # the names of those that would have written memory

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.is_view or name == "_unsafe_view" or _PASSTHROUGH_TAGS.intersection(operator.tags):
            return operator(*args, **kwargs)
        if "empty" not in name:
            self.operators.append(name)
        if get_schema(operator).is_mutable:
            return kwargs.get("out", args[0])
        args, kwargs = tree_map_only(torch.Tensor, _make_meta_tensor, (args, kwargs))
        if any(argument.name == "device" for argument in get_schema(operator).arguments):
            kwargs["device"] = torch.device("meta")
        return tree_map_only(torch.Tensor, _allocate_sparse_mapping, operator(*args, **kwargs))


_PASSTHROUGH_TAGS = {torch.Tag.inplace_view, torch.Tag.data_dependent_output}


def _make_meta_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate_sparse_mapping(layout: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor with `layout`, mapped from a sparse file: the OS would not overcommit that much memory."""
    size = layout.untyped_storage().nbytes() + layout.element_size()
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        storage = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.stride())
