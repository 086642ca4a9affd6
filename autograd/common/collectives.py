"""Collectives for the losses that take a `group`. Every rank must make the same calls, even with an empty shard."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.kernels.common.reduction import reduce_terms
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing


class ShardLayout(NamedTuple):
    """How one dimension is divided among a group, in rank order."""

    group: ProcessGroup
    sizes: tuple[int, ...]  # of each rank's shard
    rank: int  # this process's, within the group

    @property
    def start(self) -> int:
        """The index at which this rank's shard starts."""
        return sum(self.sizes[: self.rank])

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def mean_size(self) -> float:
        """The size per rank. If each rank's mean divides by it, DDP's average is the mean over all ranks' rows."""
        return self.total / len(self.sizes)

    @property
    def world_size(self) -> int:
        return len(self.sizes)

    @property
    def max_size(self) -> int:
        return max(self.sizes)


@hide_from_selective_checkpointing
def all_gather_stack(local: Tensor, group: ProcessGroup) -> Tensor:
    """Return every rank's `local`, stacked along a new first dimension."""
    result = local.new_empty((dist.get_world_size(group), *local.shape))
    dist.all_gather(list(result), local.contiguous(), group=group)
    return result


@hide_from_selective_checkpointing
def all_reduce_sum(local: Tensor, group: ProcessGroup) -> Tensor:
    """Return the sum of every rank's `local` in a new tensor, since selective checkpointing may have cached `local`."""
    total = local.clone()
    dist.all_reduce(total, group=group)
    return total


class AsyncAllReduce:
    """Sums one tensor across ranks, in place. Kernels that are launched between `start` and `wait` overlap with it."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._work: Any = None

    def start(self, tensor: Tensor) -> None:
        self._work = dist.all_reduce(tensor, group=self._group, async_op=True)

    def wait(self, tensor: Tensor) -> None:
        """Make the current stream wait for the sum of `tensor`, which starts now unless `start` was called."""
        if self._work is None:
            self.start(tensor)
        self._work.wait()


def all_gather_concat(local: Tensor, shards: ShardLayout) -> Tensor:
    """Return every rank's rows, in rank order. All-gather needs equal sizes, so smaller shards are padded for it."""
    padding = local.new_zeros((shards.max_size - len(local), *local.shape[1:]))
    parts = all_gather_stack(torch.cat([local, padding]), shards.group)
    return torch.cat([part[:size] for part, size in zip(parts, shards.sizes, strict=True)])


class AllGatherConcat(torch.autograd.Function):
    """Differentiable `all_gather_concat`. Each rank's rows receive the sum of all ranks' gradients for them."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shards: ShardLayout) -> Tensor:
        ctx.shards = shards
        return all_gather_concat(local, shards)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        shards = ctx.shards
        parts = grad_output.float().contiguous().split(shards.sizes)
        total = torch.empty_like(parts[shards.rank])
        dist.reduce_scatter(total, list(parts), group=shards.group)
        return total.to(grad_output.dtype), None


@hide_from_selective_checkpointing
def reduce_mean_across_ranks(term_table: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor | None]:
    """Return `reduce_terms`' mean of this rank's `term_table`, with the ranks' average count as the denominator.

    Row 0 of `term_table` holds the terms, and row 1 sums to this rank's count.
    When DDP then averages the gradients, they are those of the mean over all ranks' terms.
    """
    count = all_reduce_sum(term_table[1].sum(dtype=torch.float64), group) / dist.get_world_size(group)
    return reduce_terms(term_table, "mean", count)
