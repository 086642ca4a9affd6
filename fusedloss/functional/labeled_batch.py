"""The argument checks and the autograd call that all losses over a labeled batch share.

A labeled batch is `embeddings` with one label for each row. Each row is an anchor, and is compared with the candidates:
the rows of `ref_embeddings` if given, otherwise of `embeddings`. Its positives are the candidates with its label,
except itself, and its negatives are those with another label.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedloss.autograd.common.collectives import all_reduce_sum
from fusedloss.autograd.common.function_utils import deduplicate_inputs, get_fast_apply
from fusedloss.autograd.common.recomputation import check_unchanged_on_recomputation
from fusedloss.functional.checks import (
    check_count,
    check_distance_options,
    check_floating_tensor,
    check_integer,
    check_ndim,
    check_shape,
)
from fusedloss.functional.labels import check_labels, make_class_ids
from fusedloss.functional.ranks import gather_candidates
from fusedloss.kernels.embeddings.pairing import LabeledBatch
from fusedloss.kernels.runtime.compat import disable_compile
from fusedloss.kernels.runtime.dispatch_modes import hide_from_selective_checkpointing
from fusedloss.pairing import Pairing


def check_rows(name: str, rows: Tensor, device_tensor: Tensor | None = None) -> None:
    """Raise unless `rows` is a floating matrix with at least one column, on the device of any `device_tensor`."""
    check_floating_tensor(name, rows, device_tensor)
    check_ndim(name, rows, 2, 2, "(rows, dimensions)")
    check_count(name, "rows", rows.shape[0])
    check_count(name, "dimensions", rows.shape[1], 1)


def check_pairing(
    embeddings: Tensor,
    labels: Tensor,
    distance: str,
    normalize: bool,
    ref_embeddings: Tensor | None,
    ref_labels: Tensor | None,
    ref_offset: int | None,
    group: dist.ProcessGroup | None,
) -> Pairing:
    """Check the arguments of a loss over a labeled batch. In the result, `distance="cosine"` sets `normalize`."""
    check_rows("embeddings", embeddings)
    labels = check_labels("labels", labels, embeddings)
    normalize = check_distance_options(distance, normalize)
    if ref_embeddings is None:
        if ref_labels is not None or ref_offset is not None:
            raise ValueError("ref_embeddings is None, but must be given with ref_labels or ref_offset")
        return Pairing(embeddings, labels, distance, normalize, None, None, None, group)

    if ref_labels is None:
        raise ValueError("ref_labels is None, but must be given with ref_embeddings")
    check_rows("ref_embeddings", ref_embeddings, embeddings)
    (anchor_count, dim), ref_count = embeddings.shape, ref_embeddings.shape[0]
    check_shape("ref_embeddings", ref_embeddings, (ref_count, dim), "as many dimensions as the embeddings")
    ref_labels = check_labels("ref_labels", ref_labels, ref_embeddings)
    check_unchanged_on_recomputation("ref_embeddings", ref_embeddings)
    check_unchanged_on_recomputation("ref_labels", ref_labels)
    if ref_offset is not None:
        ref_offset = check_integer("ref_offset", ref_offset)
        if ref_offset < 0:
            raise ValueError(f"ref_offset is {ref_offset}, but must not be negative")
        if anchor_count > ref_count:
            raise ValueError(
                f"ref_offset is {ref_offset}, but must be None: ref_embeddings has {ref_count} rows, so it cannot "
                f"contain the {anchor_count} rows of embeddings"
            )
    return Pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)


def get_reference_kwargs(pairing: Pairing, *excluded_names: str) -> dict[str, Any]:
    """Return `pairing` as the keyword arguments of a reference implementation, without `excluded_names`.

    `ref_embeddings` and `ref_labels` are cloned: the reference implementation recomputes its blocks in backward without
    a version check, and a memory bank may have been updated by then.
    """
    if pairing.ref_embeddings is not None and pairing.ref_labels is not None:
        pairing = pairing._replace(ref_embeddings=pairing.ref_embeddings.clone(), ref_labels=pairing.ref_labels.clone())
    return {name: value for name, value in pairing._asdict().items() if name not in excluded_names}


def make_labeled_batch(pairing: Pairing) -> LabeledBatch:
    """Convert `pairing` to the kernels' record. With a `group`, the candidates are gathered from all its ranks."""
    embeddings, labels, distance, normalize, ref_embeddings, ref_labels, offset, group = pairing
    rank = group.rank() if group is not None and isinstance(group, dist.ProcessGroup) else 0
    if ref_embeddings is None or ref_labels is None:
        offset = 0
    else:
        embeddings, ref_embeddings = deduplicate_inputs(embeddings, ref_embeddings)
        ref_labels = make_class_ids(ref_labels, 2 * rank + 1)
    labels = make_class_ids(labels, 2 * rank)
    batch = LabeledBatch(embeddings, labels, ref_embeddings, ref_labels, offset, distance, normalize)
    if ref_embeddings is not None and offset is not None:
        batch = _make_anchor_offsets(batch, ref_embeddings, offset)
    return batch if group is None else gather_candidates(batch, group)


@hide_from_selective_checkpointing
def _make_anchor_offsets(batch: LabeledBatch, ref_embeddings: Tensor, offset: int) -> LabeledBatch:
    """Replace the fixed `offset` by per-anchor offsets if the anchors wrap around or `ref_embeddings` may be a bank.

    The kernels find anchor `i` at row `i + offset` of `ref_embeddings`, without a modulo, so the anchors that wrap past
    its last row need another offset. A memory bank requires no gradient, and its offset changes in every step. Passing
    that in a tensor keeps the launchers' scalar arguments unchanged, as kernels/runtime/launch_replay.py requires.
    """
    anchor_count, ref_count = batch.labels.shape[0], ref_embeddings.shape[0]
    if anchor_count == 0 or (ref_embeddings.requires_grad and offset + anchor_count <= ref_count):
        return batch
    offset %= ref_count
    offsets = batch.labels.new_full((anchor_count,), offset, dtype=torch.int32)
    if offset + anchor_count > ref_count:
        offsets[ref_count - offset :].fill_(offset - ref_count)
    return batch._replace(fixed_offset=None, anchor_offsets=offsets)


def apply_batch_function(function: Any, pairing: Pairing, options: Any) -> tuple[Tensor, Tensor]:
    """Apply the autograd `function` to `pairing`. Return its loss and its per-anchor values, `(fields, anchors)`."""
    batch, group = make_labeled_batch(pairing), pairing.group
    apply = get_fast_apply(function) if group is None else disable_compile(lambda *args: function.apply(*args))
    return apply(batch.embeddings, batch.ref_embeddings, batch, options, group)


def sum_over_anchors(table: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Sum each row of `table`, `(fields, anchors)`, in float64 over the anchors of all ranks of `group`."""
    local_sums = table.sum(1, dtype=torch.float64)
    return local_sums if group is None else disable_compile(all_reduce_sum)(local_sums, group)
