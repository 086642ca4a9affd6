"""The second direction of symmetric InfoNCE: a softmax over each of the first N columns of the logits.

The N queries are the tokens, and the keys the classes. Token i's target must be class i, so no token is ignored, and a
token's position is its index. Forward takes both directions' statistics from one tile of logits, and backward adds both
directions' gradients in one tile: four matmuls in all, instead of six for two calls.
"""

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import make_full_chunk
from fusedloss.kernels.chunked_linear.logit_tile import transpose_wide_tile
from fusedloss.kernels.chunked_linear.plan import ChunkPlan, LinearWorkload
from fusedloss.kernels.chunked_linear.token_table import GradCoefficients
from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.info_nce.column_stats import ColumnStats
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs, compute_coefficient_table
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.statistics import iterate_chunk_stats
from fusedloss.kernels.linear_cross_entropy.token_state import TokenState, allocate_token_states
from fusedloss.kernels.linear_cross_entropy.types import HeadOutput, HeadState, allocate_results


class ColumnSoftmaxContext(HeadContext):
    """The context of a call with `ExtensionOptions.has_column_softmax`."""

    def choose_tile(self) -> MatmulTile:
        return transpose_wide_tile(super().choose_tile())

    def make_workload(self) -> LinearWorkload:
        """Add the columns' statistics, which are no larger than the rows'. All tokens have the same float16 scale."""
        workload = super().make_workload()
        return workload._replace(copies_hidden=False, tile_stat_count=2 * workload.tile_stat_count)

    def run_column_softmax_pass(self, plan: ChunkPlan, output: HeadOutput) -> HeadOutput:
        """Store both directions' total in `output.results`, and return `output` with `state.column_states` set."""
        state, target = output.state, self.operands.target
        column_stats = ColumnStats(target, plan, self.tile, self.extension.needs_temperature_grad)
        for chunk, row_stats in iterate_chunk_stats(self, plan, state.order, column_stats.compute_block):
            self.finalize_chunk(chunk, row_stats, output)
            column_stats.merge_chunk(chunk)

        column_states = allocate_token_states(target)
        column_results = allocate_results(target, self.options, self.extension)
        target_logit = state.token_states[TokenState._fields.index("target_logit")]
        self.finalize_chunk(
            make_full_chunk(state.order),
            column_stats.get_totals(target_logit),
            HeadOutput(column_results, state._replace(token_states=column_states)),
        )
        for result, column_result in zip(output.results, column_results, strict=True):
            if result is not None and column_result is not None:
                result.add_(column_result)
        return output._replace(state=state._replace(column_states=column_states))

    def add_column_coefficients(self, state: HeadState, grad_outputs: GradOutputs, row_table: Tensor) -> Tensor:
        """Return the columns' `GradCoefficients`.

        Row i and column i have the same target entry, so `grad_target` and `grad_bound` are added to `row_table`.
        """
        assert state.column_states is not None
        column_table = compute_coefficient_table(self.softmax, state.order, state.column_states, grad_outputs)
        shared_fields = slice(GradCoefficients._fields.index("grad_target"), None)
        row_table[shared_fields] += column_table[shared_fields]
        return column_table
