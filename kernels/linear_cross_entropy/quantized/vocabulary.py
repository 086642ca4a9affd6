"""Partitions the vocabulary, on the device, into exact classes, which stay in bfloat16, and quantized classes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenOrder
from fusedloss.kernels.chunked_linear.gather import gather_rows
from fusedloss.kernels.common.math import LOG2E, LOWEST
from fusedloss.kernels.common.matmul import PointerOperand, make_pointer_operand
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxParams
from fusedloss.kernels.linear_cross_entropy.finalize import MAX_LOGIT
from fusedloss.kernels.linear_cross_entropy.quantized.plan import get_min_exact_class_count
from fusedloss.kernels.linear_cross_entropy.quantized.quantization import compute_outlier_threshold
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer

# Float8 would flush the weight gradient's rows of the rarest classes to zero. So if a class's mean logit gives it a
# probability below 2**LOG2_MIN_PROBABILITY, its exponentials for that gradient are multiplied by a factor, the
# boost, that raises it to this probability. The boost is at most 2**LOG2_MAX_BOOST.
LOG2_MIN_PROBABILITY, LOG2_MAX_BOOST = -21, 16
# The float8 weight has one scale for all classes. A row this far above the outlier threshold would cost the other rows
# their precision.
MAX_OUTLIER_RATIO = 2**8


class ExactClasses(NamedTuple):
    """The classes that stay in bfloat16, as a separate linear head.

    In order of priority, they are the batch's targets, the outlier rows, and the classes with the highest mean logit.
    An outlier is a row of the weight with an unusually large int8 scale. The mean is over a sample of the tokens. The
    capacity is the plan's upper bound on `class_count`, which only the device knows.
    """

    class_indices: Tensor  # (capacity,): indices in the full vocabulary; those from `class_count` on are quantized
    class_count: Tensor  # scalar, int32: a multiple of `block_n`, or the capacity
    weight: Tensor  # (capacity, D), bfloat16: the full weight's rows at `class_indices`
    order: TokenOrder  # its targets are indices into `class_indices`

    def select_entries(self, per_class: Tensor | None) -> Tensor | None:
        """Return the exact classes' entries of `per_class`, a vector over the full vocabulary."""
        return None if per_class is None else per_class[self.class_indices]


class QuantizedClassParams(NamedTuple):
    """Converts an int8 dot product to its class's boosted logit in base 2. Without the per-token terms, that is

        log2(e) * softcap(scale * dot + pre_cap_offset) + post_cap_offset

    Each field is float32, with one value for each class, and is padded to a multiple of `block_n`.
    """

    scale: Pointer  # 0 for masked classes, exact classes and padding
    pre_cap_offset: Pointer | None  # None without a softcap, since `post_cap_offset` then includes it
    post_cap_offset: Pointer  # includes log2 of the boost; -inf for exact classes and padding
    inverse_boost: Pointer


def find_masked_classes(bias: Tensor | None, logit_scale: float) -> Tensor | None:
    """Return a mask of the classes whose `bias` gives them zero probability, regardless of their weight rows."""
    return None if bias is None else bias.float() * logit_scale < -MAX_LOGIT.value


def partition_vocabulary(
    weight: Tensor,
    softmax: SoftmaxParams,
    order: TokenOrder,
    scale: Tensor,
    mean_logit: Tensor,
    capacity: int,
    block_n: int,
) -> tuple[ExactClasses, QuantizedClassParams]:
    """Choose at most `capacity` exact classes, and compute the parameters of the quantized ones.

    `scale`, (V,), is the int8 weight's, or 0 for a masked class. `mean_logit`, (V,), is taken before any softcap.
    """
    class_count, softcap = len(weight), softmax.softcap
    target = order.target.long().clamp(-1, class_count - 1)  # uninitialized if kernels are compiled but not run
    capped_logit = mean_logit if softcap is None else (mean_logit / softcap).tanh() * softcap
    is_target = mean_logit.new_zeros(class_count + 1, dtype=torch.bool).index_fill_(0, target + 1, True)[1:]
    outlier_threshold = compute_outlier_threshold(scale)
    is_outlier = scale > outlier_threshold  # the int8 error of their logits would be too large
    priority = capped_logit.nan_to_num().masked_fill(is_outlier, -LOWEST.value).masked_fill(is_target, math.inf)
    sorted_classes = priority.argsort(descending=True, stable=True)
    sorted_index = sorted_classes.argsort()
    min_exact_count = (is_target | is_outlier).sum().clamp(min=get_min_exact_class_count(class_count))
    exact_count = ((min_exact_count + (block_n - 1)) // block_n * block_n).clamp(max=capacity).int()
    exact_indices = sorted_classes[:capacity]
    exact_target = sorted_index[target].int().masked_fill(target < 0, -1)
    exact_weight = gather_rows(weight, softmax, exact_indices, exact_indices, torch.bfloat16)

    log2_boost = (capped_logit.log_softmax(0) * -LOG2E.value + LOG2_MIN_PROBABILITY).clamp(0, LOG2_MAX_BOOST)
    is_exact = sorted_index < exact_count
    # If the targets fill the capacity, an outlier is quantized. The loss is NaN if float8 cannot represent that row.
    scale = scale.masked_fill(scale > outlier_threshold * MAX_OUTLIER_RATIO, math.nan).masked_fill(is_exact, 0)
    post_cap_offset = log2_boost if softcap else mean_logit * LOG2E.value + log2_boost
    post_cap_offset = post_cap_offset.masked_fill(is_exact, -math.inf)
    padding = 0, -class_count % block_n
    pre_cap_offset = F.pad(mean_logit, padding) if softcap else None
    class_params = QuantizedClassParams(
        scale=F.pad(scale, padding),
        pre_cap_offset=pre_cap_offset,
        post_cap_offset=F.pad(post_cap_offset, padding, value=-math.inf),
        inverse_boost=F.pad((-log2_boost).exp2(), padding),
    )
    return ExactClasses(exact_indices, exact_count, exact_weight, order._replace(target=exact_target)), class_params


@triton.jit
def linear_cross_entropy_scatter_exact_kernel(
    source: PointerOperand, class_indices: tl.tensor, class_count: tl.tensor, out: PointerOperand, tile: tl.constexpr
) -> None:
    """Copy the first `class_count` rows of `source` to `out[class_indices]`.

    Grid: one program for each `tile.block_m` rows of `source`.
    """
    row = get_program_rows(tile).to(tl.int64)
    row_mask = row < tl.load(class_count)
    out_row_ptr = out.data + tl.load(class_indices + row, row_mask, 0) * out.row_stride
    for start in range(0, out.columns, tile.block_n):
        column = (start + tl.arange(0, tile.block_n)[None, :]).to(tl.int64)
        mask = row_mask & (column < out.columns)
        values = tl.load(source.data + row * source.row_stride + column * source.column_stride, mask)
        tl.store(out_row_ptr + column * out.column_stride, values, mask)


def scatter_exact_rows(exact: ExactClasses, source: Tensor, out: Tensor) -> None:
    """Copy `source`, a gradient of the `exact` classes, to their rows of `out`, the full vocabulary's gradient."""
    tile = choose_rows_tile(out, out.shape[1], element_count=2048)
    arguments = make_pointer_operand(source), exact.class_indices, exact.class_count, make_pointer_operand(out)
    launch_rows(linear_cross_entropy_scatter_exact_kernel, len(source), tile, out, *arguments)
