"""`HeadContext`: a `LinearContext` with the softmax statistics that all passes of the cross-entropy share."""

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.context import LinearContext
from fusedloss.kernels.chunked_linear.hooks import LogitMask, TargetTransform
from fusedloss.kernels.chunked_linear.plan import ChunkPlan, LinearWorkload
from fusedloss.kernels.chunked_linear.types import LinearConfig, LinearOperands
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.softmax import SoftmaxStates, VocabShard, allocate_states
from fusedloss.kernels.common.strided import make_optional_strided_view
from fusedloss.kernels.linear_cross_entropy.coefficients import GradOutputs
from fusedloss.kernels.linear_cross_entropy.epilogues import PartialSoftmaxStats
from fusedloss.kernels.linear_cross_entropy.finalize import finalize_chunk
from fusedloss.kernels.linear_cross_entropy.shard_stats import count_shard_bytes
from fusedloss.kernels.linear_cross_entropy.types import (
    NO_EXTENSION,
    ExtensionOptions,
    HeadInputs,
    HeadOptions,
    HeadOutput,
    HeadState,
    can_store_exponentials,
)
from fusedloss.kernels.runtime.hardware import cdiv

BYTES_PER_SCORE = 48  # for each score id: its shifted id, logit, result, grad_output and `ScoreEntries`
BYTES_PER_SUPPORT_ID = 48  # further, with `HeadOptions.has_support`: the sort and the normalization around the call


class HeadContext(LinearContext):
    """One call of the linear cross-entropy. Another loss may subclass it: see extension.py."""

    def __init__(
        self,
        inputs: HeadInputs,
        options: HeadOptions,
        extension: ExtensionOptions = NO_EXTENSION,
        *,
        token_scale: Tensor | None = None,
        class_scale: Tensor | None = None,
        shard: VocabShard | None = None,
        mask: LogitMask | None = None,
        target_transform: TargetTransform | None = None,
        active_class_count: Tensor | None = None,
    ) -> None:
        """The keyword arguments are as in `LinearOperands` and `LinearContext`."""
        self.inputs, self.options, self.extension = inputs, options, extension
        self.token_weight = make_optional_strided_view(inputs.token_weight)
        operands = LinearOperands(
            inputs.hidden,
            inputs.weight,
            inputs.target,
            inputs.bias,
            inputs.class_weight,
            token_scale,
            class_scale,
            inputs.temperature,
        )
        config = LinearConfig(
            softmax=options.softmax,
            dtype=options.dtype,
            needs_grad=options.needs_grad,
            autocast=options.autocast,
            workspace_mib=options.workspace_mib,
            has_float32_weight_grad=options.has_float32_weight_grad,
            has_float32_gradients=extension.has_float32_gradients,
            has_distinct_targets=extension.has_distinct_targets,
            tile_stat_count=2 + 2 * options.needs_token_stats + extension.needs_temperature_grad,
        )
        super().__init__(
            operands,
            config,
            shard=shard,
            mask=mask,
            target_transform=target_transform,
            active_class_count=active_class_count,
        )

    def make_workload(self) -> LinearWorkload:
        """Add the memory of label smoothing, of the scores and of the exchange between ranks."""
        workload = super().make_workload()
        score_count = 0 if self.inputs.score_ids is None else self.inputs.score_ids.numel()
        shard_bytes = 0
        if self.shard is not None:
            position_count = self.token_count + self.tile.block_m  # a chunk may extend past the last token
            shard_bytes = count_shard_bytes(position_count, self.hidden_size * workload.needs_hidden_grad, self.shard)
        return workload._replace(
            tile_stat_count=workload.tile_stat_count + 4 * (self.softmax.smoothing is not None),
            fixed_bytes=shard_bytes + (BYTES_PER_SCORE + BYTES_PER_SUPPORT_ID * self.options.has_support) * score_count,
            default_budget=workload.default_budget // self.extension.concurrent_calls + shard_bytes,
        )

    def allocate_partial_stats(self, plan: ChunkPlan) -> PartialSoftmaxStats:
        """Allocate the statistics of one chunk, with one part for each column of tiles."""
        device_tensor, options = self.inputs.hidden, self.options
        shape = cdiv(self.class_count, self.tile.block_n), plan.chunk_size
        return PartialSoftmaxStats(
            partials=allocate_states(device_tensor, *shape, with_label_mass=False),
            smoothing=SoftmaxStates()
            if self.softmax.smoothing is None
            else allocate_states(device_tensor, *shape, with_label_mass=True),
            target_logit=allocate_float32(device_tensor, plan.chunk_size),
            entropy_sum=allocate_float32(device_tensor, *shape)
            if options.needs_token_stats or self.extension.needs_temperature_grad
            else None,
            argmax=device_tensor.new_empty(shape, dtype=torch.int32) if options.needs_token_stats else None,
        )

    @property
    def shifts_statistics(self) -> bool:
        """Whether statistics without E use the shifts too, so that `log_prob` has the same bits with and without E."""
        options = self.options
        returns_log_prob = options.needs_token_stats and not options.needs_loss_stats
        return returns_log_prob and can_store_exponentials(options, self.extension)

    def get_finalize_inputs(
        self, chunk: TokenChunk, partial_stats: PartialSoftmaxStats
    ) -> tuple[PartialSoftmaxStats, TargetTransform | None]:
        """Extension point: return the statistics that finalize `chunk`, and the transform of their `target_logit`."""
        return partial_stats, self.target_transform

    def finalize_chunk(
        self, chunk: TokenChunk, partial_stats: PartialSoftmaxStats, output: HeadOutput, *, is_shifted: bool = False
    ) -> None:
        """Store the results and token states of `chunk` in `output`.

        `is_shifted` means that `partial_stats` is relative to the rows' `LogitShifts`, not to their maxima.
        """
        partial_stats, target_transform = self.get_finalize_inputs(chunk, partial_stats)
        finalize_chunk(
            self.softmax,
            chunk,
            partial_stats,
            self.token_weight,
            output.results,
            output.state.token_states,
            is_shifted=is_shifted,
            target_transform=target_transform,
        )

    def run_column_softmax_pass(self, plan: ChunkPlan, output: HeadOutput) -> HeadOutput:
        """Extension point: run the statistics pass, and add the terms of a softmax over each column to `output`."""
        raise NotImplementedError(f"{type(self).__name__} does not support `has_column_softmax`")

    def add_column_coefficients(self, state: HeadState, grad_outputs: GradOutputs, row_table: Tensor) -> Tensor | None:
        """Extension point: return that softmax's `GradCoefficients`, and add its target entries to `row_table`."""
        return None
