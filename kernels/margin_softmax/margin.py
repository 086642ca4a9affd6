"""The margin as a `TargetTransform` for logits that are `scale` times a cosine, and the targets' angles.

An angular margin needs the sine of the angle between an embedding and its center. Near a cosine of 1, the matmul's
float32 cosine no longer determines that sine. So a separate kernel computes the targets' angles, and stores them as
versines, 1 - cosine, which float32 resolves at any magnitude. The matmul's target cosine is used only to keep the
exponentials in range.
"""

import math
from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.hooks import make_hook_function
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import get_program_rows, launch_rows
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    choose_distance_tile,
    load_unnormalized,
    make_embedding_matrix,
)
from fusedloss.kernels.embeddings.normalization import PreparedRows
from fusedloss.kernels.runtime.language import tl, triton

# The angle is not differentiable at 0, where its gradient is defined as 0. Below this sine, float32 cannot distinguish
# an angle from 0.
MIN_SINE = tl.constexpr(1e-6)


class MarginTransform(NamedTuple):
    """A `TargetTransform` (chunked_linear/hooks.py): logit = scale * (cos(angle + arc_margin) - cos_margin)."""

    scale: float
    cos_of_arc_margin: float  # the cosine and the sine of `arc_margin`
    sin_of_arc_margin: float
    past_pi_margin: float  # subtracted from the cosine, instead of the angular margin, if angle + arc_margin > pi
    cos_margin: float
    apply: tl.constexpr


@triton.jit
def compute_margin_logit(margin: MarginTransform, versine: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the target's logit for `versine`, and its derivative with respect to the logit without a margin."""
    cosine, sine = 1 - versine, tl.sqrt_rn(tl.maximum(versine * (2 - versine), 0.0))
    is_past_pi = cosine < -margin.cos_of_arc_margin
    rotated_cosine = cosine * margin.cos_of_arc_margin - sine * margin.sin_of_arc_margin
    cotangent = tl.where(sine < MIN_SINE, 0.0, cosine / tl.maximum(sine, MIN_SINE))
    logit = margin.scale * (tl.where(is_past_pi, cosine - margin.past_pi_margin, rotated_cosine) - margin.cos_margin)
    return logit, tl.where(is_past_pi, 1.0, margin.cos_of_arc_margin + margin.sin_of_arc_margin * cotangent)


@triton.jit
def _apply_margin_to_logit(margin: MarginTransform, logit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return compute_margin_logit(margin, 1 - logit / margin.scale)


def make_margin_transform(scale: float, arc_margin: float, cos_margin: float) -> MarginTransform:
    return MarginTransform(
        scale=scale,
        cos_of_arc_margin=math.cos(arc_margin),
        sin_of_arc_margin=math.sin(arc_margin),
        past_pi_margin=arc_margin * math.sin(arc_margin),
        cos_margin=cos_margin,
        apply=make_hook_function(_apply_margin_to_logit),
    )


@triton.jit
def compute_versines(
    embeddings: EmbeddingMatrix,
    row: tl.tensor,
    centers: EmbeddingMatrix,
    target: tl.tensor,
    has_target: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """Return 1 - cosine between each embedding in `row` and its center in `target`, or 0 where not `has_target`.

    The sums are float64, and the result is float32. A zero vector has a cosine of 0 with every other.
    """
    dots = tl.full([tile.block_m, tile.block_n], 0, tl.float64)
    embedding_squares, center_squares = dots, dots
    for start in range(0, embeddings.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        embedding = load_unnormalized(embeddings, row, column, has_target).to(tl.float64)
        center = load_unnormalized(centers, target, column, has_target).to(tl.float64)
        dots += embedding * center
        embedding_squares += embedding * embedding
        center_squares += center * center
    norms = tl.sqrt(tl.sum(embedding_squares, 1, keep_dims=True) * tl.sum(center_squares, 1, keep_dims=True))
    cosine = tl.sum(dots, 1, keep_dims=True) / tl.where(norms == 0, 1.0, norms)
    return tl.where(has_target, 1 - cosine, 0.0).to(tl.float32)


class TokenFactors(NamedTuple):
    """Each is (N,), float32, and 0 for an ignored embedding, whose norm may be NaN."""

    versine: Tensor  # 1 - cosine with the target's center; also 0 if another rank holds that center
    inverse_norm: Tensor
    token_scale: Tensor  # `inverse_norm` times the logits' scale


@triton.jit
def margin_softmax_factors_kernel(
    embeddings: EmbeddingMatrix,
    centers: EmbeddingMatrix,
    targets: tl.tensor,
    ignore_index: int,
    scale: tl.tensor,
    out: TokenFactors,
    tile: tl.constexpr,
) -> None:
    """Store `out`.

    Grid: one program for each `tile.block_m` embeddings.
    """
    row = get_program_rows(tile)
    row_mask = row < embeddings.length
    target = tl.load(targets + row, row_mask, -1)
    is_valid = row_mask & (target != ignore_index)
    has_target = is_valid & (target >= 0) & (target < centers.length)
    inverse_norm = tl.load(embeddings.inverse_norm + row, is_valid, 0.0)
    tl.store(out.versine + row, compute_versines(embeddings, row, centers, target, has_target, tile), row_mask)
    tl.store(out.inverse_norm + row, inverse_norm, row_mask)
    tl.store(out.token_scale + row, inverse_norm * scale, row_mask)


def allocate_token_factors(embeddings: Tensor) -> TokenFactors:
    return TokenFactors(*(allocate_float32(embeddings, embeddings.shape[0]) for _ in TokenFactors._fields))


def compute_token_factors(
    embeddings: PreparedRows, centers: Tensor, targets: Tensor, softmax: SoftmaxOptions
) -> TokenFactors:
    """Return the factors of the normalized `embeddings`, whose `targets` must be contiguous."""
    rows = embeddings.rows
    matrices = make_embedding_matrix(rows, embeddings.inverse_norm), make_embedding_matrix(centers, None)
    out, tile = allocate_token_factors(rows), choose_distance_tile(rows, "", max_columns=1024)
    arguments = *matrices, targets, softmax.ignore_index, softmax.logit_scale, out
    launch_rows(margin_softmax_factors_kernel, len(rows), tile, rows, *arguments)
    return out
