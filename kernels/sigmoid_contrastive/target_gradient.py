"""Recomputes the gradient with respect to each positive pair's similarity, for chunked_linear/target_rounding.py.

The matmul's epilogue has that value too, but storing it there spills registers on sm_100.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine, AffineValues, apply_affine_scales
from fusedloss.kernels.chunked_linear.hooks import make_hook_function
from fusedloss.kernels.chunked_linear.rows import load_rows
from fusedloss.kernels.common.math import softplus_and_sigmoid
from fusedloss.kernels.common.matmul import PointerOperand, make_pointer_operand
from fusedloss.kernels.common.reduction import GradOutput, load_grad_scale
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import TRITON_36_TUPLE_FIX
from fusedloss.kernels.sigmoid_contrastive.epilogue import Calibration, SigmoidEpilogue


class PositivePairs(NamedTuple):
    """A `TargetGradientHook`."""

    queries: PointerOperand
    keys: PointerOperand
    inverse_norms: Affine  # these three are as in `SigmoidEpilogue`
    calibration: Calibration
    grad_factor: GradOutput
    compute: tl.constexpr
    tuple_fix: int = TRITON_36_TUPLE_FIX


@triton.jit
def _compute_grad_similarity(
    pairs: PositivePairs, query: tl.tensor, key: tl.tensor, scales: AffineValues, mask: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """Return the gradient with respect to the similarity of each `query` and its positive `key`, where `mask`."""
    dtype: tl.constexpr = pairs.queries.data.dtype.element_ty
    query_row, key_row = tl.where(mask, query, -1), tl.where(mask, key, -1)
    products = tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    for start in range(0, pairs.queries.columns, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        products += load_rows(pairs.queries, query_row, column, dtype) * load_rows(pairs.keys, key_row, column, dtype)
    similarity = apply_affine_scales(pairs.inverse_norms, scales, tl.sum(products, 1, keep_dims=True))
    _, sigmoid, _, _ = softplus_and_sigmoid(
        -tl.fma(similarity, tl.load(pairs.calibration.scale), tl.load(pairs.calibration.bias))
    )
    return -sigmoid * load_grad_scale(pairs.grad_factor, query, mask)


def make_target_gradient_hook(queries: Tensor, keys: Tensor, epilogue: SigmoidEpilogue) -> PositivePairs:
    """Return the hook for `queries` and `keys`, which hold all prepared rows in the matmul's dtype."""
    operands = make_pointer_operand(queries), make_pointer_operand(keys)
    compute = make_hook_function(_compute_grad_similarity)
    return PositivePairs(*operands, epilogue.inverse_norms, epilogue.calibration, epilogue.grad_factor, compute)
