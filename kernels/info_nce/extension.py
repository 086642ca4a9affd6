"""InfoNCE as an extension of the linear cross-entropy: queries are its tokens, and keys its classes."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.centering import NO_CENTERING, Centering
from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.hooks import TargetTransform, make_hook_function
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock, narrow_wide_tile, transpose_wide_tile
from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.info_nce.column_softmax import ColumnSoftmaxContext
from fusedloss.kernels.info_nce.directions import UNGROUPED, Directions, DirectionsTransform, make_directions_transform
from fusedloss.kernels.info_nce.duplicates import make_duplicate_mask
from fusedloss.kernels.info_nce.negatives import (
    PLAIN_NEGATIVES,
    NegativeOptions,
    NegativesTransform,
    transform_negatives,
)
from fusedloss.kernels.info_nce.pair_stats import average_pair_stats
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.types import (
    ExtensionOptions,
    HeadInputs,
    HeadOptions,
    can_precompute_gradients,
)


class InfoNCECall(NamedTuple):
    """The `HeadCall` (linear_cross_entropy/extension.py) of InfoNCE.

    A symmetric loss without a column softmax makes a second call, in which keys are the tokens and queries the classes.
    """

    inputs: HeadInputs
    options: HeadOptions
    extension: ExtensionOptions
    # As in `LinearOperands`: the inverse norms, if any, with 1 / temperature in the scale of the queries.
    token_scale: Tensor | None
    class_scale: Tensor | None
    label_runs: Tensor | None  # from `compute_label_runs`, if the classes have labels
    negatives: NegativeOptions
    directions: Directions  # if the keys are grouped, there are no `label_runs` and no `negatives`
    temperature: Tensor | None  # these two are as in `NegativesTransform`, and None if the logits are not transformed
    threshold: Tensor | None

    def make_context(self, shard: VocabShard | None = None) -> HeadContext:
        if self.directions != UNGROUPED:
            return DirectionsContext(self, shard, make_directions_transform(self.directions, self.temperature))
        if self.negatives != PLAIN_NEGATIVES:
            apply = make_hook_function(transform_negatives)
            transform = NegativesTransform(self.temperature, self.threshold, self.negatives.hardness, apply)
            return TransformContext(self, shard, transform)
        context_type = ColumnSoftmaxContext if self.extension.has_column_softmax else HeadContext
        return context_type(self.inputs, self.options, self.extension, shard=shard, **self.get_context_options())

    def get_context_options(self) -> dict[str, Any]:
        mask = make_duplicate_mask(self.label_runs)
        return {"token_scale": self.token_scale, "class_scale": self.class_scale, "mask": mask}


class TransformContext(HeadContext):
    """A context that applies `transform` to the logits."""

    def __init__(
        self, call: InfoNCECall, shard: VocabShard | None, transform: NegativesTransform | DirectionsTransform
    ) -> None:
        self.call, self.transform = call, transform
        super().__init__(call.inputs, call.options, call.extension, shard=shard, **call.get_context_options())

    def choose_tile(self) -> MatmulTile:
        """Narrow the tile if the epilogues hold a second tile, the transform's `constant`."""
        if self.transform.hardness is not None and self.extension.needs_temperature_grad:
            return narrow_wide_tile(super().choose_tile())
        return transpose_wide_tile(super().choose_tile())

    def make_logit_block(self, chunk: TokenChunk, centering: Centering = NO_CENTERING) -> LogitBlock:
        return super().make_logit_block(chunk, centering)._replace(transform=self.transform)


class DirectionsContext(TransformContext):
    """The context of a call whose keys are grouped."""

    def choose_tile(self) -> MatmulTile:
        """Narrow the tile for the statistics pass, whose epilogue would otherwise spill registers."""
        if can_precompute_gradients(self.options, self.extension):
            return super().choose_tile()
        return narrow_wide_tile(HeadContext.choose_tile(self))

    def get_finalize_inputs(
        self, chunk: TokenChunk, partial_stats: PartialSoftmaxStats
    ) -> tuple[PartialSoftmaxStats, TargetTransform | None]:
        return average_pair_stats(chunk, partial_stats) if self.call.directions.averages_pairs else partial_stats, None
