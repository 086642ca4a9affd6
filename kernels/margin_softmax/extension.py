"""The margin softmax as an extension of the linear cross-entropy, with embeddings as tokens and centers as classes.

margin.py has the margin's formula, and explains why the targets' angles are passed as versines, 1 - cosine.
"""

import math
from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.hooks import TargetTransform, make_hook_function
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock, narrow_wide_tile
from fusedloss.kernels.chunked_linear.shifts import MAX_EXPONENT, NO_SHIFTS, LogitShifts
from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.types import ExtensionOptions, HeadInputs, HeadOptions
from fusedloss.kernels.margin_softmax.margin import compute_margin_logit, make_margin_transform

_EXTENSION = ExtensionOptions(has_float32_gradients=True)


class MarginSoftmaxCall(NamedTuple):
    """The `HeadCall` of the margin softmax."""

    inputs: HeadInputs
    options: HeadOptions
    token_scale: Tensor  # from `TokenFactors`
    class_scale: Tensor | None  # the inverse norms of the centers
    target_versine: Tensor  # (tokens,), float32: 1 - cosine between each embedding and its target's center
    arc_margin: float
    cos_margin: float

    @property
    def extension(self) -> ExtensionOptions:
        return _EXTENSION

    def make_context(self, shard: VocabShard | None = None) -> HeadContext:
        return MarginSoftmaxContext(self, shard)


class MarginSoftmaxContext(HeadContext):
    """A context that applies the margin to each target's logit, through a `TargetTransform`."""

    def __init__(self, call: MarginSoftmaxCall, shard: VocabShard | None) -> None:
        options, scale = call.options, call.options.softmax.logit_scale
        self.margin = make_margin_transform(scale, call.arc_margin, call.cos_margin)
        self.target_versine = call.target_versine
        # cos(angle) - cos(angle + arc_margin) is at most 2 sin(arc_margin / 2).
        max_cosine_decrease = max(2 * math.sin(call.arc_margin / 2), self.margin.past_pi_margin) + call.cos_margin
        self.max_logit_decrease = scale * max_cosine_decrease
        # As a third factor in the logit tile, `scale` would spill registers, so it is part of `token_scale`.
        super().__init__(
            call.inputs,
            options._replace(softmax=options.softmax._replace(logit_scale=1.0)),
            call.extension,
            token_scale=call.token_scale,
            class_scale=call.class_scale,
            shard=shard,
            target_transform=self.margin,
        )

    def choose_tile(self) -> MatmulTile:
        tile = super().choose_tile()
        return tile if self.softmax.smoothing is None else narrow_wide_tile(tile)

    def gather_chunk(self, chunk: TokenChunk, gathered: Tensor, shifts: LogitShifts = NO_SHIFTS) -> LogitBlock:
        """Gather `chunk`, and return its logits without the transform if `max_logit_decrease < MAX_EXPONENT`.

        In the matmul's epilogue the transform spills registers. It is needed there only for a larger margin, to exclude
        the target's untransformed logit from the row's maximum, which would otherwise cause a retry of the matmul
        (chunked_linear/shifts.py) or make the other classes' exponentials underflow.
        """
        logits = super().gather_chunk(chunk, gathered, shifts)
        return logits._replace(target_transform=None) if self.max_logit_decrease < MAX_EXPONENT.value else logits

    def get_finalize_inputs(
        self, chunk: TokenChunk, partial_stats: PartialSoftmaxStats
    ) -> tuple[PartialSoftmaxStats, TargetTransform | None]:
        """Take the targets' logits from `target_versine`, with a transform from a versine to the logit."""
        class_start = None
        if self.options.needs_token_stats:
            class_start = 0 if self.shard is None else self.shard.start
        return (
            partial_stats._replace(transform_input=self.target_versine, class_start=class_start),
            self.margin._replace(apply=make_hook_function(compute_margin_logit)),
        )
