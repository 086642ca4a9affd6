"""Prepares cross-entropy, on logits or with a linear head, for classes that are sharded across ranks.

Each rank computes the softmax statistics of its local classes. The ranks all-gather those few values per token, and
each computes the same loss. The kernels see the classes rotated so that this rank's come first.
"""

import functools
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.collectives import AsyncAllReduce, ShardLayout, all_gather_stack
from fusedloss.autograd.common.function_utils import OptionalTensor
from fusedloss.kernels.common.softmax import SoftmaxOptions, VocabShard
from fusedloss.kernels.runtime.compat import resolve_process_group

ROTATED_IGNORE_INDEX = -100  # the `ignore_index` after rotating, since the caller's may be a class index


class VocabLayout(NamedTuple):
    """This rank's shard of the classes. Unlike a `ShardLayout`, it lacks the other ranks' sizes on the host.

    It can be an argument of a custom op. That op then depends on `checked_start`, so torch.compile schedules it, and
    every collective on its results, after the assertion that the ranks agree.
    """

    start: int  # the index of this rank's first class
    total: int  # the class count over all ranks
    min_size: int  # a lower and an upper bound on every rank's class count, equal on all ranks
    max_size: int
    world_size: int
    group_name: str
    checked_start: Tensor  # `start` as an int64 device scalar, computed from the gathered class counts

    @property
    def group(self) -> ProcessGroup:
        """The group, for eager code and the body of a custom op. torch.compile cannot trace this lookup."""
        return resolve_process_group(self.group_name)


def rotate_class_indices(
    target: Tensor, weight: OptionalTensor, options: SoftmaxOptions, shards: ShardLayout | VocabLayout
) -> tuple[Tensor, OptionalTensor, SoftmaxOptions]:
    """Return `target`, `weight` and `options` with the classes renumbered so that this rank's first class is 0.

    `weight` covers all classes. A target index that is out of range stays out of range, and a floating-point `target`
    (probabilities) is returned unchanged.
    """
    if not target.is_floating_point():
        index = target.long()
        target = _rotate_indices(index, shards).where(index != options.ignore_index, ROTATED_IGNORE_INDEX)
    return (
        target,
        None if weight is None else weight.roll(-shards.start),
        options._replace(ignore_index=ROTATED_IGNORE_INDEX),
    )


def rotate_score_ids(score_ids: Tensor, layout: VocabLayout) -> Tensor:
    """Renumber `score_ids` as `rotate_class_indices` does. Padding stays negative."""
    return _rotate_indices(score_ids.long(), layout).where(score_ids >= 0, -1)


def _rotate_indices(index: Tensor, shards: ShardLayout | VocabLayout) -> Tensor:
    is_in_range = (index >= 0) & (index < shards.total)
    return ((index - shards.start) % shards.total).where(is_in_range, shards.total)


def make_vocab_shard(shards: ShardLayout | VocabLayout, all_reduce: AsyncAllReduce | None = None) -> VocabShard:
    """Return this rank's part of `shards`, in the form that the launchers take. They may start `all_reduce`."""
    all_gather = functools.partial(all_gather_stack, group=shards.group)
    start_all_reduce = None if all_reduce is None else all_reduce.start
    return VocabShard(shards.start, shards.total, shards.world_size, shards.max_size, all_gather, start_all_reduce)
