"""The "balanced" reduction: the mean over positive pairs plus the mean over negative pairs."""

from torch import Tensor

from fusedloss.kernels.common.math import reciprocal_or_zero
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.runtime.hardware import choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import launch


@triton.jit
def all_pairs_balanced_mean_kernel(
    table: tl.tensor, anchor_count: int, loss: tl.tensor, denominators: tl.tuple, block_size: tl.constexpr
) -> None:
    """Reduce `table` to the scalar `loss` and the two scalar `denominators`, of the positives and of the negatives.

    `table` is float64, with `anchor_count` columns. Its first four rows are the positives' losses and term counts, then
    the negatives'.

    Grid: one program.
    """
    total = tl.full([], 0, tl.float64)
    for pair_kind in tl.static_range(2):
        losses, term_counts = tl.full([block_size], 0, tl.float64), tl.full([block_size], 0, tl.float64)
        losses_ptr = table + 2 * pair_kind * tl.cast(anchor_count, tl.int64)
        for start in range(0, anchor_count, block_size):
            anchor = start + tl.arange(0, block_size)
            losses += tl.load(losses_ptr + anchor, anchor < anchor_count, 0.0)
            term_counts += tl.load(losses_ptr + anchor_count + anchor, anchor < anchor_count, 0.0)
        denominator = tl.sum(term_counts)
        tl.store(denominators[pair_kind], denominator)
        total += tl.sum(losses) * reciprocal_or_zero(denominator)
    tl.store(loss, total)


def reduce_balanced(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce `table`, and return the loss, the positives' denominator and the negatives' denominator."""
    loss, denominators = allocate_float32(table), (allocate_float32(table), allocate_float32(table))
    block_size = choose_block_size(2048, get_hardware(table).max_block_size)
    arguments = table, table.shape[1], loss, denominators, block_size
    launch(all_pairs_balanced_mean_kernel, (1,), table, *arguments, num_warps=8)
    return loss, *denominators
