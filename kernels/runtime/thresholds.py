"""The sizes at which launchers switch between code paths.

The defaults are for production. Tests lower them with `override_thresholds`, so that a small input takes the path of a
large one. The record is part of the key of launch replay, so a recording is never replayed under other thresholds.

Paths are relative to kernels/. The named file reads the field, and may apply further conditions.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Thresholds(NamedTuple):
    """Limits are inclusive: a size that equals a `min` or a `max` is within it.

    A product count is the number of multiplications in a matmul, `rows x columns x dim`.
    """

    # common/speculative_gradients.py: forward also writes the gradient, for a predicted `grad_output`, only if the
    # inputs have at least this many bytes for each SM.
    speculation_min_bytes_per_sm: int = 1 << 20

    # cross_entropy/plan.py: from this class count, a row's unaligned ends are peeled, so that the rest is vectorized.
    cross_entropy_min_peeled_classes: int = 32
    # cross_entropy/tiles.py: a launch that reads its rows once, and has fewer than two programs for each SM, splits
    # them into spans if a program would have more logits than this. A span is the part of a row that one program reads.
    cross_entropy_max_unsplit_elements: int = 1 << 16
    # A launch that reads its rows twice splits rows longer than this into spans of about `cross_entropy_span_bytes`.
    # The spans are longer if a row would otherwise have more than one for each SM.
    cross_entropy_max_unsplit_row_bytes: int = 256 << 10
    cross_entropy_span_bytes: int = 32 << 10
    # cross_entropy/exchange.py: a program of a split row waits for the other spans for at most this many polls, of
    # about 1 us each. On timeout it scans every span of the row itself.
    cross_entropy_max_poll_count: int = 1024

    # chunked_linear/context.py: the most tokens in a chunk of a linear head, whatever the memory budget. The same
    # number limits the classes in a slice of the vocabulary (chunked_linear/plan.py).
    linear_max_chunk_size: int = 2 << 20

    # linear_cross_entropy/quantized/plan.py: on a GPU, `tail="8bit"` quantizes only within all these limits. Below a
    # minimum, quantizing the weight, the longer epilogue and the additional launches cost more than 8-bit matmuls save.
    # Above the maximum, too many classes are targets, which are not quantized.
    quantized_min_tokens: int = 1024
    quantized_min_hidden_size: int = 512
    quantized_min_classes: int = 16384
    quantized_min_products: int = 1 << 38
    quantized_max_tokens_per_class: int = 2

    # small_batch/types.py: InfoNCE, SigLIP and the margin softmax use the kernels of small_batch/ up to this many
    # elements in each operand, which counts as having at least 256 rows and 512 dimensions.
    small_batch_max_elements: int = 1 << 20

    # embeddings/sorting.py: up to this many rows, if the anchors are also the candidates, one kernel sorts the labels
    # by comparing all pairs, instead of the several launches of `torch.sort`.
    sort_max_compared_rows: int = 1 << 14

    # all_pairs/small.py: its kernels run only up to this many anchors, and this many candidates.
    all_pairs_small_max_rows: int = 1024
    # all_pairs/launchers.py reads the rest of this group.
    # Up to this pair count, tensor descriptors cost the host more time than they save the device.
    all_pairs_max_pairs_without_descriptors: int = 4 << 20
    # Backward holds up to 16 bytes for each pair of a chunk: 512 MiB. A chunk may always have one tile of anchors.
    all_pairs_max_chunk_pairs: int = 32 << 20
    # A triplet loss loops over each anchor's positives. With more candidates than the first limit, it adds a launch in
    # which the anchors of classes larger than the second sort their positives, and binary-search them instead.
    all_pairs_max_looped_candidates: int = 1024
    all_pairs_max_looped_class_size: int = 128
    # The tile over one anchor's distances is quadrupled from the first padded candidate count, if there are at most two
    # programs for each SM. Otherwise it is doubled from the second.
    all_pairs_quadruple_tile_min_columns: int = 8192
    all_pairs_double_tile_min_columns: int = 16384

    # batch_hard/miners/direct.py: batch-hard mines in one launch, without tensor cores, up to this product count,
    # computed with at least 512 anchors and 128 dimensions.
    batch_hard_direct_max_products: int = 1 << 27
    # batch_hard/miners/single_pass.py: otherwise a memory bank is mined in one pass, unsorted, if the call is within
    # either limit. The product count is computed with at least 128 dimensions.
    batch_hard_single_pass_max_anchors: int = 64
    batch_hard_single_pass_max_products: int = 1 << 31
    # batch_hard/miners/sorted.py: the scratch memory for a sorted memory bank. A larger bank is mined in parts, each of
    # which may exceed this limit to have as many rows as there are anchors.
    batch_hard_max_part_bytes: int = 128 << 20
    # batch_hard/miners/symmetric.py mines a batch against itself from half the distance matrix. Below either size, the
    # matmul work that this saves is less than the cost of its second reduction.
    batch_hard_symmetric_min_rows: int = 3072
    batch_hard_symmetric_min_dim: int = 256


_stack = [Thresholds()]


def get_thresholds() -> Thresholds:
    return _stack[-1]


@contextlib.contextmanager
def override_thresholds(**fields: int) -> Iterator[None]:
    """Replace the named `fields` of the current thresholds, for every device and thread. Also a decorator."""
    _stack.append(get_thresholds()._replace(**fields))
    try:
        yield
    finally:
        _stack.pop()
