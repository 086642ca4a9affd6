"""Converts dot products to logits: the token and class scales, bias, logit scale, soft cap and temperature."""

from typing import NamedTuple

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, load_token
from fusedloss.kernels.common.softmax import SoftmaxParams, scale_and_cap
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class Affine(NamedTuple):
    """The operands of `raw_logit = dot(hidden, weight) * token_scale * class_scale + bias`, and the temperature."""

    bias: Pointer | None = None  # (V,)
    token_scale: Pointer | None = None  # (N,), float32, in the caller's order
    class_scale: Pointer | None = None  # (V,), float32
    # (N,), float32, in the caller's order: divides each token's logits last. The kernels omit that constant factor from
    # the gradient, so the caller must divide the token's grad_outputs by it.
    temperature: Pointer | None = None


class AffineValues(NamedTuple):
    """`Affine` in registers, with zeros for the fields that are None."""

    bias: tl.tensor
    token_scale: tl.tensor
    class_scale: tl.tensor
    inverse_temperature: tl.tensor


@triton.jit
def load_affine(
    affine: Affine, chunk: TokenChunk, row: tl.tensor, column: tl.tensor, column_mask: tl.tensor
) -> AffineValues:
    """Load the per-token values for each `row` of `chunk`, and the per-class values for each class in `column`."""
    bias, token_scale = tl.full(column.shape, 0, tl.float32), tl.full(row.shape, 0, tl.float32)
    class_scale, inverse_temperature = bias, token_scale
    if affine.bias is not None:
        bias = tl.load(affine.bias + column, column_mask, 0.0).to(tl.float32)
    if affine.token_scale is not None:
        token, _, row_mask = load_token(chunk, row)
        token_scale = tl.load(affine.token_scale + token, row_mask, 0.0)
    if affine.class_scale is not None:
        class_scale = tl.load(affine.class_scale + column, column_mask, 0.0)
    if affine.temperature is not None:
        token, target, _ = load_token(chunk, row)
        inverse_temperature = 1.0 / tl.load(affine.temperature + token, target >= 0, 1.0)
    return AffineValues(bias, token_scale, class_scale, inverse_temperature)


@triton.jit
def apply_affine_scales(affine: Affine, values: AffineValues, x: tl.tensor) -> tl.tensor:
    """Return `x` times each scale in `values` that is not None in `affine`."""
    if affine.token_scale is not None:
        x *= values.token_scale
    if affine.class_scale is not None:
        x *= values.class_scale
    return x


@triton.jit
def compute_logits(softmax: SoftmaxParams, affine: Affine, values: AffineValues, dot: tl.tensor) -> tl.tensor:
    """Apply `affine` to the dot products `dot`, with the logit scale and the soft cap of `softmax`."""
    scaled_dot = apply_affine_scales(affine, values, dot)
    z = scale_and_cap(softmax, scaled_dot if affine.bias is None else scaled_dot + values.bias)
    if affine.temperature is not None:
        z *= values.inverse_temperature
    return z


@triton.jit
def undo_temperature(temperature: tl.tensor, token: tl.tensor, mask: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Return each `token`'s logits `z` before any `Affine.temperature`, as `scale_and_cap_backward` takes them."""
    if temperature is not None:
        z *= tl.load(temperature + token, mask, 1.0)
    return z
