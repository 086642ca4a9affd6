"""Converts `DTensor` arguments to local tensors, and local results back. Rows are computed on the rank that has them.

`torch.distributed.tensor` is slow to import, so each function imports it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.functional.checks import check_integer_tensor, check_shape, check_tensor, is_dtensor
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.reference.cross_entropy import compute_mean_denominator


class Sharding(NamedTuple):
    """The distribution of a `DTensor`."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]  # over all ranks

    @property
    def sharded_dims(self) -> list[int]:
        return [placement.dim for placement in self.placements if not placement.is_replicate()]


class LocalLogits(NamedTuple):
    logits: Tensor
    sharding: Sharding  # of the logits
    rows: Sharding  # of a tensor with one value for each row, such as the targets
    group: ProcessGroup | None  # None unless several ranks shard the classes
    vocab_range: tuple[int, int] | None


def unwrap_logits(name: str, logits: Any, class_dim: int, group: ProcessGroup | None, vocab_range: Any) -> LocalLogits:
    """Return this rank's part of the `DTensor` `logits`, whose `Partial` placements are reduced first.

    `class_dim` must not be negative. `group` and `vocab_range` are the caller's arguments, which must be None.
    """
    from torch.distributed.tensor import Replicate, Shard

    if group is not None or vocab_range is not None:
        raise ValueError(f"{name} is a DTensor, whose placements imply group and vocab_range, so both must be None")
    if logits.dim() == 0:
        raise ValueError(f"{name} has shape (), but must have a class dimension")
    mesh, shape = logits.device_mesh, tuple(logits.shape)
    placements: list[Any] = [Replicate() if placement.is_partial() else placement for placement in logits.placements]
    row_placements = []
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate() or placement.dim < class_dim:
            row_placements.append(placement)
        elif type(placement) is not Shard or (placement.dim == class_dim and group is not None):
            raise ValueError(
                f"{name} has placements {logits.placements}, but at most one may shard the classes, and only a plain "
                f"Shard may apply to dimension {class_dim} or later"
            )
        elif placement.dim > class_dim:
            row_placements.append(Shard(placement.dim - 1))
        else:
            row_placements.append(Replicate())
            group, vocab_range = get_class_shard(mesh, mesh_dim, shape[class_dim])
    rows = Sharding(mesh, tuple(row_placements), shape[:class_dim] + shape[class_dim + 1 :])
    sharding = Sharding(mesh, tuple(placements), shape)
    return LocalLogits(get_local_part(name, logits, sharding), sharding, rows, group, vocab_range)


def get_class_shard(mesh: Any, mesh_dim: int, total: int) -> tuple[ProcessGroup | None, tuple[int, int] | None]:
    """Return the `group` and `vocab_range` of `total` classes sharded over `mesh_dim`. Both are None on one rank."""
    if mesh.size(mesh_dim) == 1:
        return None, None
    return mesh.get_group(mesh_dim), get_even_vocab_range(total, mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim))


def get_even_vocab_range(total: int, rank: int, world_size: int) -> tuple[int, int]:
    """Return the `vocab_range` of `rank` if `total` classes are split as by `torch.chunk`."""
    return min(rank * cdiv(total, world_size), total), total


def get_local_part(name: str, value: Any, sharding: Sharding) -> Tensor:
    """Return this rank's part of the argument `name` under `sharding`. A plain tensor is taken to be replicated."""
    from torch.distributed.tensor import DTensor

    if not is_dtensor(value):
        check_tensor(name, value)
        value = DTensor.from_local(value, sharding.mesh)
    if value.device_mesh != sharding.mesh:
        raise ValueError(f"{name} is on {value.device_mesh}, but must be on {sharding.mesh} with the other inputs")
    check_shape(name, value, sharding.shape, "with DTensor inputs, that is its shape over all ranks")
    return value.redistribute(sharding.mesh, sharding.placements).to_local()


def get_full_tensor(value: Any) -> Any:
    """Gather `value` if it is a `DTensor`, and otherwise return it unchanged."""
    return value.full_tensor() if is_dtensor(value) else value


def wrap_local(local: Tensor, rows: Sharding) -> Tensor:
    """Return the `DTensor` of which `local` has the values for this rank's `rows`."""
    from torch.distributed.tensor import DTensor

    template = torch.empty(rows.shape, device="meta")  # shards may be uneven, so the global shape cannot be inferred
    return DTensor.from_local(local, rows.mesh, rows.placements, shape=template.shape, stride=template.stride())


def wrap_sum(local: Tensor, rows: Sharding) -> Any:
    """Return the `DTensor` of which `local` is the sum over this rank's `rows`. It is not reduced yet."""
    from torch.distributed.tensor import DTensor, Partial

    placements = [placement if placement.is_replicate() else Partial() for placement in rows.placements]
    return DTensor.from_local(local, rows.mesh, placements)


def wrap_loss(local: Tensor, rows: Sharding, reduction: str) -> Tensor:
    """Return the loss of this rank's `rows` with PyTorch's placements. A mean must have all ranks' denominator."""
    if reduction == "none":
        return wrap_local(local, rows)
    return wrap_sum(local, rows) if reduction == "sum" else replicate(wrap_sum(local, rows))


def sum_target_weights(target: Tensor, weight: Tensor | None, ignore_index: int, rows: Sharding) -> Tensor:
    """Return the denominator of a mean over all ranks' `rows`. `target` has this rank's class indices."""
    check_integer_tensor("target", target, target)
    indices, weight = target.long(), None if weight is None else weight.double()
    local_sum = compute_mean_denominator(indices, indices != ignore_index, weight, None, torch.float64)
    return wrap_sum(local_sum, rows).full_tensor()


def replicate(value: Any) -> Any:
    """Return the `DTensor` `value`, reduced or gathered so that every rank has all of it."""
    from torch.distributed.tensor import Replicate

    return value.redistribute(value.device_mesh, [Replicate()] * value.device_mesh.ndim)
