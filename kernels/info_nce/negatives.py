"""InfoNCE's false negatives and hardness: their options, and a `LogitTransform` (chunked_linear/hooks.py).

A similarity is a logit times the temperature.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.rows import get_program_rows, launch_rows
from fusedloss.kernels.embeddings.embedding_matrix import (
    EmbeddingMatrix,
    choose_distance_tile,
    load_embeddings,
    make_embedding_matrix,
)
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer

# With a margin of 0, a copy of the positive key lies exactly on the threshold, and must remain a negative. The matmul
# rounds differently from the thresholds' kernel, so the threshold is raised by this fraction of the rows' norms.
TIE_TOLERANCE = 2.0**-20


class NegativeOptions(NamedTuple):
    """How one direction of InfoNCE treats its negatives, at any batch size. None disables a feature."""

    false_negative_margin: float | None = None
    hardness: float | None = None

    def get_reverse_options(self) -> "NegativeOptions":
        """Return the options from keys to queries, a direction that has no hardness."""
        return NegativeOptions(self.false_negative_margin)


PLAIN_NEGATIVES = NegativeOptions()


class NegativesTransform(NamedTuple):
    """A `LogitTransform`."""

    temperature: Pointer  # scalar, float32
    threshold: Pointer | None  # (N,), float32: the largest logit of a negative
    hardness: float | None
    apply: tl.constexpr


@triton.jit
def transform_negatives(
    negatives: NegativesTransform,
    token: tl.tensor,
    target: tl.tensor,
    column_start: tl.tensor,
    logits: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `logits` with the hardness added and the false negatives at -inf, and the hardness terms."""
    new_logits, constant = logits, tl.full(logits.shape, 0, tl.float32)
    if negatives.hardness is not None:
        factor = negatives.hardness * tl.load(negatives.temperature)
        constant = logits * factor
        new_logits = tl.fma(logits, factor, logits)
    if negatives.threshold is not None:
        threshold = tl.load(negatives.threshold + token, target >= 0, INF)
        new_logits = tl.where(logits > threshold[:, None], -INF, new_logits)
    return new_logits, constant


@triton.jit
def info_nce_thresholds_kernel(
    tokens: EmbeddingMatrix,
    targets: EmbeddingMatrix,
    temperature: tl.tensor,
    margin: tl.tensor,
    tolerance: tl.tensor,
    out: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store each token's target logit minus `margin / temperature`, plus `tolerance` times the rows' scaled norms.

    Grid: one program for each `tile.block_m` tokens.
    """
    row = get_program_rows(tile)
    row_mask, dots = row < tokens.length, tl.full([tile.block_m, tile.block_n], 0, tl.float32)
    token_squares, target_squares = dots, dots
    for start in range(0, tokens.dim, tile.block_n):
        column = start + tl.arange(0, tile.block_n)[None, :]
        token, target = load_embeddings(tokens, row, column, row_mask), load_embeddings(targets, row, column, row_mask)
        dots += token * target
        token_squares += token * token
        target_squares += target * target
    norms = tl.sqrt(tl.sum(token_squares, 1, keep_dims=True)) * tl.sqrt(tl.sum(target_squares, 1, keep_dims=True))
    threshold = tl.sum(dots, 1, keep_dims=True) + (tolerance * norms - margin / tl.load(temperature))
    tl.store(out + row, threshold, row_mask)


def compute_thresholds(
    tokens: Tensor,
    token_scale: Tensor | None,
    targets: Tensor,
    target_scale: Tensor | None,
    temperature: Tensor,
    margin: float,
) -> Tensor:
    """Return `NegativesTransform.threshold`. Row i of `targets` is token i's target, and the scales give its logit."""
    out, tile = allocate_float32(tokens, len(tokens)), choose_distance_tile(tokens, "", max_columns=1024)
    matrices = make_embedding_matrix(tokens, token_scale), make_embedding_matrix(targets, target_scale)
    tolerance = TIE_TOLERANCE if margin == 0 else 0.0
    launch_rows(info_nce_thresholds_kernel, len(tokens), tile, tokens, *matrices, temperature, margin, tolerance, out)
    return out
