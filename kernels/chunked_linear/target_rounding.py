"""Removes the rounding error of the targets' entries of G from the gradients.

Here G is the 16-bit gradient with respect to the dot products. If the tokens share one direction and the classes
another, each row and column of G sums to nearly zero, and those directions cancel in both gradients. Rounding errors do
not cancel. The target's entry is as large as all others in its row together, so its error dominates; the other
entries' errors average out as their number grows.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, apply_affine_scales, load_affine
from fusedloss.kernels.chunked_linear.compaction import TokenChunk, load_token
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock
from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.common.matmul import PointerOperand, load_size, make_pointer_operand
from fusedloss.kernels.common.rows import choose_rows_tile, get_program_rows, launch_rows
from fusedloss.kernels.runtime.language import tl, triton


class TargetGradientHook(Protocol):
    """Computes the targets' gradients for a loss that has not stored them. See hooks.py for the form of a hook."""

    @property
    def compute(self) -> tl.constexpr:
        """`compute(hook, token, target, affine_values, mask, tile)` returns (rows, 1) float32, valid where `mask` is.

        `affine_values` holds the `AffineValues` of the targets' entries.
        """


class WeightCorrection(NamedTuple):
    """The output and inputs of a `launch_weight_gradient_matmul` that has run. No two tokens may share a target."""

    grad_weight: Tensor  # (V, D), float32
    gathered_hidden: Tensor
    factor: Tensor | None  # scalar


@triton.jit(do_not_specialize=["class_start", "class_count"])
def chunked_linear_target_rounding_kernel(
    grad_logits: PointerOperand,
    affine: Affine,
    chunk: TokenChunk,
    class_start: int,
    class_count: tl.tensor,
    target_gradients_ptr: "tl.tensor | None",
    hook: "TargetGradientHook",
    rounding_error_ptr: "tl.tensor | None",
    grad_weight: "PointerOperand | None",
    gathered: "PointerOperand | None",
    factor_ptr: "tl.tensor | None",
    tile: tl.constexpr,
) -> None:
    """Compute the error of each target's entry in `grad_logits`, which holds `class_count` classes from `class_start`.

    The exact entry comes from `target_gradients_ptr`, or else from `hook`. Store the error to any
    `rounding_error_ptr`, and subtract `error * factor * gathered` from the target's row of any `grad_weight`.

    Grid: one program for each `tile.block_m` rows of the chunk.
    """
    row = get_program_rows(tile)
    token, target, _ = load_token(chunk, row)
    is_in_slice = (target >= class_start) & (target - class_start < load_size(class_count))
    affine_values = load_affine(affine, chunk, row, target, is_in_slice)
    if target_gradients_ptr is not None:
        unscaled = tl.load(target_gradients_ptr + row, is_in_slice, 0.0)
    else:
        unscaled = hook.compute(hook, token, target, affine_values, is_in_slice, tile)
    entry_ptr = grad_logits.data + row.to(tl.int64) * grad_logits.row_stride + (target - class_start)
    rounded = tl.load(entry_ptr, is_in_slice, 0.0).to(tl.float32)
    error = tl.where(is_in_slice, rounded - apply_affine_scales(affine, affine_values, unscaled), 0.0)
    if rounding_error_ptr is not None:  # the first slice also stores the zeros for targets on other ranks
        tl.store(rounding_error_ptr + row, error, is_in_slice | ((class_start == 0) & (row < chunk.size)))
    if grad_weight is not None:
        if factor_ptr is not None:
            error *= tl.load(factor_ptr)
        row_ptr = grad_weight.data + target.to(tl.int64) * grad_weight.row_stride
        for column_start in range(0, grad_weight.columns, tile.block_n):
            column = column_start + tl.arange(0, tile.block_n)[None, :]
            element_ptr = row_ptr + column.to(tl.int64) * grad_weight.column_stride
            mask = is_in_slice & (column < grad_weight.columns)
            hidden = load_rows(gathered, tl.where(is_in_slice, row, -1), column, grad_logits.data.dtype.element_ty)
            tl.atomic_add(element_ptr, -error * hidden, mask, sem="relaxed")  # each element has one writer


def correct_target_rounding(
    grad_logits: Tensor,
    logits: LogitBlock,
    target_gradients: Tensor | TargetGradientHook,
    *,
    rounding_error: Tensor | None = None,
    weight_correction: WeightCorrection | None = None,
) -> None:
    """Apply any `weight_correction` for the block `logits`, and fill in any `rounding_error` for the scatter.

    `target_gradients` gives each target's entry of `grad_logits` before the scales of `Affine` and the rounding; as a
    tensor, it is (chunk_size,), float32. `rounding_error` is (1, chunk_size), and is complete after the last slice.
    """
    if weight_correction is None and rounding_error is None:
        return
    block = make_pointer_operand(grad_logits), logits.affine, logits.chunk, logits.class_start, logits.class_count
    stored, hook = (target_gradients, None) if isinstance(target_gradients, Tensor) else (None, target_gradients)
    grad_weight = gathered = factor = None
    if weight_correction is not None:
        grad_weight = make_pointer_operand(weight_correction.grad_weight)
        gathered, factor = make_pointer_operand(weight_correction.gathered_hidden), weight_correction.factor
    reads_rows = weight_correction is not None or hook is not None
    tile = choose_rows_tile(grad_logits, logits.hidden_size if reads_rows else 16)
    arguments = *block, stored, hook, rounding_error, grad_weight, gathered, factor
    launch_rows(chunked_linear_target_rounding_kernel, logits.chunk.size, tile, grad_logits, *arguments)
