"""Checks that the ranks of a `group` agree, and gathers what each rank needs from the others.

Each call with `group` starts with one of the two `exchange_` functions. They are its only point of synchronization with
the device, and `exchange_class_shards` does not synchronize if it has a `vocab_range`.
"""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.collectives import (
    AllGatherConcat,
    ShardLayout,
    all_gather_concat,
    all_gather_stack,
    all_reduce_sum,
)
from fusedloss.autograd.common.function_utils import register_custom_op
from fusedloss.autograd.common.vocab_parallel import VocabLayout
from fusedloss.functional.checks import FLOAT_DTYPES, check_count, check_tensor, check_weights
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.embeddings.pairing import LabeledBatch
from fusedloss.kernels.runtime.compat import assert_on_device, disable_compile
from fusedloss.kernels.runtime.hardware import cdiv

# The number of float64 values that each rank sends. It is fixed, so that the all-gather completes even if the ranks
# make different calls.
_EXCHANGE_SIZE = 24
_HEADER_SIZE = 5  # the number of those values that precede the invariants in `exchange_class_shards`
_MAX_ASSERTION_LENGTH = 254  # PyTorch's CUDA assertion rejects a longer message
# The difference between the ranks' `compute_fingerprint` that 16-bit rounding may cause. Integers must match exactly.
_FINGERPRINT_TOLERANCE = 0.02
_SAME_BATCH_HINT = (  # short enough for `_MAX_ASSERTION_LENGTH`
    ": ranks that shard the classes must share one batch. Under FSDP, pass "
    "linear_weight.full_tensor(grad_placements=[Partial('avg')] * linear_weight.device_mesh.ndim)"
)


def exchange_shard_sizes(
    group: ProcessGroup, device_tensor: Tensor, sizes: list[int], invariants: dict[str, int | Tensor], hint: str = ""
) -> list[ShardLayout]:
    """All-gather this rank's `sizes`, on the device of `device_tensor`, and return a `ShardLayout` for each size.

    `invariants` are gathered in the same collective. If one differs between ranks, every rank raises a `ValueError`
    whose message contains its key and ends with `hint`.
    """
    table = _all_gather_values(group, device_tensor, [*sizes, *invariants.values()]).cpu()
    _raise_unless(_compare_invariants(invariants, table[len(sizes) :], hint))
    return [ShardLayout(group, tuple(values), dist.get_rank(group)) for values in table[: len(sizes)].long().tolist()]


def _all_gather_values(group: ProcessGroup, device_tensor: Tensor, values: list[int | Tensor]) -> Tensor:
    """Return every rank's scalar `values` as a float64 table, (values, ranks), on the device of `device_tensor`."""
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group is {group!r}, but must be a torch.distributed process group that holds this rank")
    assert len(values) <= _EXCHANGE_SIZE
    scalars = [  # filled on the device, because a copy from the host would synchronize
        value.double() if isinstance(value, Tensor) else device_tensor.new_full((), value, dtype=torch.float64)
        for value in values
    ]
    return all_gather_stack(F.pad(torch.stack(scalars), (0, _EXCHANGE_SIZE - len(values))), group).T[: len(values)]


def _compare_invariants(names: Iterable[str], table: Tensor, hint: str) -> dict[str, Tensor]:
    """Return whether the ranks agree on each row of `table`, keyed by the error message for that row's name."""
    is_equal = table.amax(1) - table.amin(1) <= _FINGERPRINT_TOLERANCE
    messages = [f"{name} must be the same on every rank of the group, but is not{hint}" for name in names]
    return dict(zip(messages, is_equal, strict=True))


def _raise_unless(conditions: dict[str, Tensor]) -> None:
    for message, condition in conditions.items():
        if not condition:
            raise ValueError(message)


def compute_checksum(values: Tensor) -> Tensor:
    """Return an integer scalar that depends on the exact `values` and their order, and that float64 can represent."""
    integers = (values.float().view(torch.int32) if values.is_floating_point() else values).flatten().long()
    return (integers * torch.arange(1, len(integers) + 1, device=values.device)).sum() % 2**53


@register_custom_op(lambda device_tensor, _: device_tensor.new_empty((), dtype=torch.int64))
def compute_options_checksum(device_tensor: Tensor, options: SoftmaxOptions) -> Tensor:
    """Return a checksum of `options` on the device. It is a custom op because torch.compile cannot trace the hash."""
    return device_tensor.new_full((), zlib.crc32(repr(options).encode()), dtype=torch.int64)


def compute_fingerprint(rows: Tensor, is_valid: Tensor) -> Tensor:
    """Return a scalar of order 1 that summarizes the `rows` where `is_valid`, and is insensitive to their rounding.

    As an invariant, it detects ranks that hold different rows. It reads only the first 8 columns.
    """
    sample = rows.detach()[..., :8].float().where(is_valid.unsqueeze(-1), 0).flatten()
    weights = torch.arange(len(sample), dtype=torch.float32, device=rows.device).cos()
    return ((sample * weights).sum() / sample.norm()).nan_to_num()


def exchange_class_shards(
    group: ProcessGroup,
    class_count: int,
    token_count: int,
    target: Tensor,
    weight: Tensor | None,
    plan_key: int | Tensor = 0,
    vocab_range: tuple[int, int] | None = None,
    /,
    **invariants: int | Tensor,
) -> tuple[VocabLayout, Tensor | None, bool]:
    """Exchange this rank's `class_count`, and check that `token_count`, `target` and `invariants` match on all ranks.

    Class indices in `target` are compared by checksum. Probabilities are sharded, so they cannot be compared. `weight`
    may cover all classes or only this rank's. sharded_head.py passes `compute_plan_key` as `plan_key`, to find out
    whether all ranks plan the same chunks.

    Without `vocab_range`, the host reads the gathered values and raises a `ValueError`, and `plan_key` may differ
    between ranks. With it, which must come from `check_vocab_range`, the checks are device-side assertions that
    torch.compile can trace, and `plan_key` is an invariant too.

    Return the layout of the classes, the weights of all classes, and whether all ranks passed the same `plan_key`.
    """
    if weight is not None:
        check_tensor("weight", weight)
        weight = check_weights("weight", weight, target, (weight.numel(),), "one value for each class")
    start, total = vocab_range or (0, 0)
    weight_count, weight_checksum = (-1, 0) if weight is None else (len(weight), compute_checksum(weight))
    invariants = {
        "the total of vocab_range": total,
        "the number of targets": token_count,
        # Ranks that hold different batches, as under FSDP, would otherwise get a wrong loss and no error.
        "target": -1 if target.is_floating_point() else compute_checksum(target),
        **invariants,
    }
    header = class_count, start, weight_count, weight_checksum, plan_key
    table = _all_gather_values(group, target, [*header, *invariants.values()])
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    if vocab_range is None:
        sizes, _, weight_counts, _, plan_keys = _read_class_table(table, list(invariants))
        start, total, min_size, max_size = sum(sizes[:rank]), sum(sizes), min(sizes), max(sizes)
        checked_start = target.new_full((), start, dtype=torch.int64)
        is_weight_sharded = weight_counts != [total] * world_size
        has_equal_plan_keys = len(set(plan_keys)) == 1
    else:
        max_size = cdiv(total, world_size)
        min_size, has_equal_plan_keys = max(total - (world_size - 1) * max_size, 0), True
        is_weight_sharded = weight_count <= max_size  # the same on every rank, even if one has all classes
        checked_start = _assert_class_table(table, "\n".join(invariants), rank, class_count, total)
    if weight is not None and is_weight_sharded:
        local_weight = weight[:class_count].float()
        local_classes = checked_start + torch.arange(len(local_weight), device=weight.device)
        weight = all_reduce_sum(local_weight.new_zeros(total).index_copy(0, local_classes, local_weight), group)
    layout = VocabLayout(start, total, min_size, max_size, world_size, group.group_name, checked_start)
    return layout, weight, has_equal_plan_keys


def _compare_class_table(table: Tensor, invariant_names: list[str]) -> dict[str, Tensor]:
    """Return the conditions that every `table` of `exchange_class_shards` must meet, keyed by error message."""
    sizes, _, weight_counts, weight_checksums, _ = table[:_HEADER_SIZE]
    is_full_weight = ((weight_counts == sizes.sum()) & (weight_checksums == weight_checksums[0])).all()
    is_weight_valid = (weight_counts == -1).all() | (weight_counts == sizes).all() | is_full_weight
    message = "weight must be None on all ranks, the same weights of all classes, or each rank's local classes' weights"
    return _compare_invariants(invariant_names, table[_HEADER_SIZE:], _SAME_BATCH_HINT) | {message: is_weight_valid}


@disable_compile
def _read_class_table(table: Tensor, invariant_names: list[str]) -> list[list[int]]:
    """Copy `table` to the host and check it. Return the rows that precede the invariants."""
    table = table.cpu()
    _raise_unless(_compare_class_table(table, invariant_names))
    check_count("the group", "classes", int(table[0].sum()), 1)
    return table[:_HEADER_SIZE].long().tolist()


@torch.library.custom_op("fusedloss::assert_class_table", mutates_args=())
def _assert_class_table(table: Tensor, invariant_names: str, rank: int, class_count: int, total: int) -> Tensor:
    """Check `table` and every rank's `vocab_range` with device-side assertions, and return `checked_start`.

    `invariant_names` has one name on each line. A shard that is too large raises only here, after the all-gather, so
    that the other ranks do not wait for this one.
    """
    sizes, starts, _, _, plan_keys = table[:_HEADER_SIZE]
    max_size, expected_starts = cdiv(total, len(sizes)), sizes.cumsum(0) - sizes
    size_message = f"with vocab_range, a rank must have at most ceil(total / world_size) = {max_size} classes"
    if class_count > max_size:
        raise ValueError(f"this rank has {class_count} classes, but {size_message}")
    is_partition = (starts == expected_starts).all() & (sizes.sum() == total)
    is_same_plan = (plan_keys == plan_keys[0]).all()
    plan_message = (
        "with vocab_range or a DTensor, all ranks must have the same plan: the same dtypes, GPU, requires_grad and "
        "workspace_mib, and with workspace_mib the same alignment of linear_weight"
    )
    conditions = _compare_class_table(table, invariant_names.split("\n")) | {
        size_message: (sizes <= max_size).all(),
        f"the ranks' vocab_range and class counts must cover all {total} classes once, in rank order": is_partition,
        plan_message: is_same_plan,
    }
    for message, condition in conditions.items():
        assert_on_device(condition, message[:_MAX_ASSERTION_LENGTH])
    return expected_starts[rank].long()


_assert_class_table.register_fake(lambda table, *_: table.new_empty((), dtype=torch.int64))


@disable_compile
def gather_candidates(batch: LabeledBatch, group: ProcessGroup) -> LabeledBatch:
    """Return `batch` with the candidates of all ranks as `ref_embeddings`, and its offsets adjusted to them."""
    rows, labels = batch.embeddings, batch.labels
    if batch.ref_embeddings is not None and batch.ref_labels is not None:
        rows, labels = batch.ref_embeddings, batch.ref_labels
    (shards,) = exchange_shard_sizes(group, rows, [len(rows)], get_row_invariants("embeddings", rows))
    if batch.anchor_offsets is not None:
        batch = batch._replace(anchor_offsets=shards.start + batch.anchor_offsets)
    elif batch.fixed_offset is not None:
        batch = batch._replace(fixed_offset=shards.start + batch.fixed_offset)
    ref_embeddings = AllGatherConcat.apply(rows, shards)
    return batch._replace(ref_embeddings=ref_embeddings, ref_labels=all_gather_concat(labels, shards))


def get_row_invariants(name: str, rows: Tensor) -> dict[str, int | Tensor]:
    """Return the properties of `rows` that must match on all ranks, as `invariants` for `exchange_shard_sizes`."""
    return {
        f"the column count of {name}": rows.shape[1],
        f"the dtype of {name}": FLOAT_DTYPES.index(rows.dtype),
        f"whether {name} require a gradient": rows.requires_grad and torch.is_grad_enabled(),
    }
