"""`LinearContext`: the sizes of one call, its scratch allocation, and the steps that every chunk loop shares.

__init__.py defines chunk, slice, block, tile column and G.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.affine import Affine
from fusedloss.kernels.chunked_linear.centering import NO_CENTERING, Centering, compute_center
from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.gather import gather_chunk
from fusedloss.kernels.chunked_linear.hooks import LogitMask, TargetTransform
from fusedloss.kernels.chunked_linear.logit_tile import LogitBlock
from fusedloss.kernels.chunked_linear.plan import DEFAULT_BUDGET, MIB, ChunkPlan, LinearWorkload
from fusedloss.kernels.chunked_linear.shifts import NO_SHIFTS, LogitShifts
from fusedloss.kernels.chunked_linear.types import LinearConfig, LinearOperands
from fusedloss.kernels.common.matmul import (
    MatmulTile,
    choose_matmul_tile,
    is_aligned,
    make_pointer_operand,
    round_up_to_16,
)
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.softmax import VocabShard, make_softmax_params
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.runtime.thresholds import get_thresholds


class LinearContext:
    """One call's operands and derived sizes. It holds no scratch memory, so forward and backward each make one."""

    def __init__(
        self,
        operands: LinearOperands,
        config: LinearConfig,
        *,
        shard: VocabShard | None = None,
        mask: LogitMask | None = None,
        target_transform: TargetTransform | None = None,
        active_class_count: Tensor | None = None,
    ) -> None:
        """Derive the sizes, the matmul tile and the workload. hooks.py describes `mask` and `target_transform`.

        `shard` is given if `operands.weight` holds only this rank's classes. `active_class_count` is a device scalar;
        if it is given, `make_logit_block` covers only that many classes. `iterate_slices` does not support it.
        """
        self.operands, self.config, self.shard = operands, config, shard
        self.mask, self.target_transform = mask, target_transform
        self.token_count = operands.target.numel()
        self.class_count, self.hidden_size = operands.weight.shape
        self.active_class_count = self.class_count if active_class_count is None else active_class_count
        total_class_count = self.class_count if shard is None else shard.total_class_count
        self.softmax = make_softmax_params(config.softmax, total_class_count, operands.class_weight)
        bias = operands.bias
        if bias is not None:
            bias = (bias.to(config.dtype) if config.autocast else bias).contiguous()
        self.affine = Affine(bias, operands.token_scale, operands.class_scale, operands.temperature)
        self.tile = self.choose_tile()
        self.budget = int(config.workspace_mib * MIB) if config.workspace_mib else None
        self.workload = self.make_workload()

    def choose_tile(self) -> MatmulTile:
        """Return the tile of all matmuls. A subclass may adapt it to its epilogues."""
        return choose_matmul_tile(self.operands.hidden, self.config.dtype)

    def make_workload(self) -> LinearWorkload:
        """Return the input of the planner. A subclass may add the memory that its loss holds."""
        weight, config, needs_grad = self.operands.weight, self.config, self.config.needs_grad
        has_float32_weight_grad = config.has_float32_gradients or config.has_float32_weight_grad
        return LinearWorkload(
            token_count=self.token_count,
            hidden_size=self.hidden_size,
            class_count=self.class_count,
            itemsize=config.dtype.itemsize,
            tile=self.tile,
            copies_weight=weight.dtype != config.dtype or not is_aligned(weight),
            copies_hidden=config.dtype == torch.float16 and needs_grad.weight,
            tile_stat_count=config.tile_stat_count,
            needs_hidden_grad=needs_grad.hidden,
            needs_weight_grad=needs_grad.weight,
            needs_bias_grad=needs_grad.bias,
            has_16bit_weight_grad=weight.dtype != torch.float32 and not has_float32_weight_grad,
            max_chunk_size=get_thresholds().linear_max_chunk_size,
            fixed_bytes=0,
            default_budget=DEFAULT_BUDGET,
        )

    @property
    def tracks_rounding_error(self) -> bool:
        """Whether the scatter needs the rounding error of each row sum of G: see scatter.py.

        float32 has no such error, and with a soft cap the rows of G do not sum to zero.
        """
        return self.config.dtype != torch.float32 and self.softmax.softcap is None and self.config.needs_grad.hidden

    @property
    def corrects_target_rounding(self) -> bool:
        """Whether target_rounding.py applies.

        Without `has_float32_gradients`, it is not needed: `tracks_rounding_error` covers the hidden states' gradient,
        and the columns of G do not sum to zero, so nothing cancels in the weight's.
        """
        return self.config.dtype != torch.float32 and self.config.has_float32_gradients

    @property
    def corrects_weight_gradient(self) -> bool:
        """Whether that correction includes the weight's gradient.

        With a repeated target, several programs would add to one row in a nondeterministic order.
        """
        return self.corrects_target_rounding and self.config.needs_grad.weight and self.config.has_distinct_targets

    @functools.cached_property
    def _center(self) -> Tensor | None:
        is_centered = self.tile.precision == "tf32x3" and self.operands.class_scale is None and self.class_count > 0
        return compute_center(self.operands.weight) if is_centered else None

    def allocate_scratch(self, row_count: int, column_count: int) -> Tensor:
        """Allocate an aligned matrix of the operands' dtype, with `column_count` rounded up to a multiple of 16."""
        return self.operands.hidden.new_empty((row_count, round_up_to_16(column_count)), dtype=self.config.dtype)

    def allocate_weight_copy(self, plan: ChunkPlan) -> Tensor | None:
        """Allocate a buffer for one slice of the weight, or return None if the weight needs no cast or alignment."""
        if not self.workload.copies_weight:
            return None
        weight_copy = self.allocate_scratch(plan.slice_size, self.hidden_size)
        weight_copy[:, self.hidden_size :] = 0
        return weight_copy

    def allocate_rounding_error(self, plan: ChunkPlan) -> Tensor | None:
        """Allocate (tile columns in a slice, chunk_size) float32, or return None unless `tracks_rounding_error`."""
        shape = cdiv(plan.slice_size, self.tile.block_n), plan.chunk_size
        return allocate_float32(self.operands.hidden, *shape) if self.tracks_rounding_error else None

    def gather_chunk(self, chunk: TokenChunk, gathered: Tensor, shifts: LogitShifts = NO_SHIFTS) -> LogitBlock:
        """Copy the hidden states of `chunk` to `gathered`, initialize any `shifts`, and return `make_logit_block`."""
        centering = NO_CENTERING
        if self._center is not None:
            centering = Centering(make_pointer_operand(self._center), allocate_float32(gathered, chunk.size))
        hidden, weight, transform = self.operands.hidden, self.operands.weight, self.target_transform
        gather_chunk(hidden, weight, self.softmax, self.affine, chunk, gathered, shifts, centering, transform)
        return self.make_logit_block(chunk, centering)

    def make_logit_block(self, chunk: TokenChunk, centering: Centering = NO_CENTERING) -> LogitBlock:
        """Return the block of logits of `chunk` and all active classes."""
        return LogitBlock(
            softmax=self.softmax,
            affine=self.affine,
            chunk=chunk,
            class_start=0,
            class_count=self.active_class_count,
            hidden_size=self.hidden_size,
            centering=centering,
            mask=self.mask,
            target_transform=self.target_transform,
        )

    def get_weight_slice(self, class_start: int, slice_size: int, weight_copy: Tensor | None) -> Tensor:
        """Return up to `slice_size` rows of the weight from `class_start`, as a matmul operand.

        `weight_copy` is from `allocate_weight_copy`. Unless it is None, the rows are copied into it.
        """
        rows = self.operands.weight[class_start : class_start + slice_size]
        if weight_copy is None:
            return rows
        weight_copy[: len(rows), : self.hidden_size] = rows
        return weight_copy[: len(rows)]

    def iterate_slices(
        self, logits: LogitBlock, slice_size: int, weight_copy: Tensor | None
    ) -> Iterator[tuple[LogitBlock, Tensor]]:
        """Split `logits` into blocks of `slice_size` classes, and yield each with its `get_weight_slice`."""
        for class_start in range(0, self.class_count, max(slice_size, 1)):
            weight_slice = self.get_weight_slice(class_start, slice_size, weight_copy)
            yield logits._replace(class_start=class_start, class_count=len(weight_slice)), weight_slice
