"""Sums a loss's terms in a deterministic order, and propagates `grad_output` back through that sum or mean."""

from typing import Any, NamedTuple

import torch

from fusedloss.kernels.common.math import reciprocal_or_zero
from fusedloss.kernels.common.strided import StridedView, load_strided, make_strided_view
from fusedloss.kernels.runtime.hardware import cdiv, choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX, Pointer, launch


class GradOutput(NamedTuple):
    """The gradient with respect to the loss, which autograd passes to backward."""

    gradient: StridedView | None  # one value for each row, or a scalar with stride 0; None for 1
    denominator: Pointer | None  # the scalar that divides `gradient`, for a mean; None if there is no division
    tuple_fix: int = TRITON_36_TUPLE_FIX


def make_grad_output(gradient: torch.Tensor, denominator: torch.Tensor | None) -> GradOutput:
    return GradOutput(make_strided_view(gradient), denominator)


@triton.jit
def load_grad_scale(grad_output: GradOutput, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the float32 gradient with respect to the loss term of each `row`. A denominator of 0 gives 0."""
    if grad_output.gradient is None:
        scale = mask.to(tl.float32)
    else:
        scale = load_strided(grad_output.gradient, row, mask).to(tl.float32)
    if grad_output.denominator is not None:
        scale *= reciprocal_or_zero(tl.load(grad_output.denominator).to(tl.float32))
    return scale


@triton.jit
def store_fields(table: tl.tensor, row: tl.tensor, row_count: tl.tensor, fields: tl.tuple) -> None:
    """Store `fields[i]` in `table[i, row]`. `table` is (len(fields), `row_count`); `row` and each field are (n, 1).

    It uses a single store, because Triton 3.6's layout pass can fail on many small stores of related values. That store
    covers at most 16 fields.
    """
    field = tl.arange(0, 2 if len(fields) <= 2 else 16)[None, :]
    merged = tl.full([row.shape[0], field.shape[1]], 0, table.dtype.element_ty)
    for index in tl.static_range(len(fields)):
        merged = tl.where(field == index, fields[index].to(merged.dtype), merged)
    tl.store(table + field.to(tl.int64) * row_count + row, merged, (field < len(fields)) & (row < row_count))


@triton.jit(do_not_specialize=["term_count"])
def reduce_loss_kernel(
    terms: tl.tensor,
    term_count: int,
    normalizer: tl.tensor,
    loss: tl.tensor,
    denominator: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Sum `terms[0]` in float64, and store the result in the scalar `loss`. `terms` has `term_count` columns.

    If `denominator` is not None, divide the sum by the scalar `normalizer`, or else by the sum of the weights in
    `terms[1]`, and store that divisor in `denominator`. A divisor of 0 gives a loss of 0.
    Grid: one program.
    """
    sums, weights = tl.full([block_size], 0, tl.float64), tl.full([block_size], 0, tl.float64)
    for start in range(0, term_count, block_size):
        index = start + tl.arange(0, block_size)
        sums += tl.load(terms + index, index < term_count, 0.0)
        if denominator is not None and normalizer is None:
            weights += tl.load(terms + term_count + index, index < term_count, 0.0)
    total = tl.sum(sums)
    if denominator is not None:
        divisor = tl.sum(weights) if normalizer is None else tl.load(normalizer).to(tl.float64)
        tl.store(denominator, divisor)
        total *= reciprocal_or_zero(divisor)
    tl.store(loss, total)


def reduce_terms(
    terms: torch.Tensor, reduction: str, normalizer: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the sum or mean of `terms[0]`, and the denominator of a mean: `normalizer`, or the sum of `terms[1]`."""
    loss, denominator = allocate_scalar_outputs(terms, reduction)
    if terms.shape[1] > 1 << 15:  # too many terms for one program
        terms = terms[:2].sum(1, keepdim=True)
    block_size = choose_block_size(4096, get_hardware(terms).max_block_size)
    launch(
        reduce_loss_kernel, (1,), terms, terms, terms.shape[1], normalizer, loss, denominator, block_size, num_warps=8
    )
    return loss, denominator


def reduce_table(table: torch.Tensor, reduction: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Apply `reduce_terms` to `table`, which has one column for each term, so that `reduction` may also be "none"."""
    return (table[0].to(torch.float32, copy=True), None) if reduction == "none" else reduce_terms(table, reduction)


def allocate_scalar_outputs(device_tensor: torch.Tensor, reduction: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Allocate the scalar loss, and its denominator unless `reduction` is "sum"."""
    return allocate_float32(device_tensor), None if reduction == "sum" else allocate_float32(device_tensor)


def allocate_loss_outputs(
    device_tensor: torch.Tensor, shape: Any, reduction: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Allocate the loss that `reduction` makes of terms of this `shape`, and the denominator of a mean."""
    if reduction == "none":
        return allocate_float32(device_tensor, *shape), None
    return allocate_scalar_outputs(device_tensor, reduction)


def allocate_float32(device_tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """Return an uninitialized float32 tensor on the device of `device_tensor`."""
    return device_tensor.new_empty(shape, dtype=torch.float32)


@triton.jit
def scale_in_place_kernel(
    data: tl.tensor, element_count: tl.tensor, factor: tl.tensor, block_size: tl.constexpr
) -> None:
    """Multiply `element_count` elements of `data` by the scalar `factor`, unless it is 1.

    Grid: any number of programs, in a grid-stride loop over blocks.
    """
    scale = tl.load(factor)
    if scale != 1:
        for start in range(tl.program_id(0).to(tl.int64) * block_size, element_count, tl.num_programs(0) * block_size):
            index = start + tl.arange(0, block_size)
            tl.store(
                data + index, tl.load(data + index, index < element_count).to(tl.float32) * scale, index < element_count
            )


def scale_in_place(tensor: torch.Tensor, factor: torch.Tensor) -> None:
    """Multiply the dense `tensor` by the float32 device scalar `factor`. If that is 1, `tensor` is not accessed."""
    hardware = get_hardware(tensor)
    block_size = choose_block_size(4096, hardware.max_block_size)
    program_count = min(cdiv(tensor.numel(), block_size), 8 * hardware.num_sms)
    launch(scale_in_place_kernel, (program_count,), tensor, tensor, tensor.numel(), factor, block_size)
