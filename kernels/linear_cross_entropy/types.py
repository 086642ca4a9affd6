"""The inputs, options, saved state and outputs of one call, and the conditions for each pass.

__init__.py defines E and the token statistics, and chunked_linear/compaction.py a token's position.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenOrder
from fusedloss.kernels.chunked_linear.types import LinearGradients, NeedsGrad
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults


class HeadInputs(NamedTuple):
    hidden: Tensor  # (..., D)
    weight: Tensor  # (V, D)
    target: Tensor  # (...)
    bias: Tensor | None = None  # (V,)
    class_weight: Tensor | None = None  # (V,)
    token_weight: Tensor | None = None  # (...)
    score_ids: Tensor | None = None  # (..., K): see scores.py; requires `HeadOptions.needs_token_stats`
    temperature: Tensor | None = None  # (...), contiguous float32; requires `HeadOptions.needs_token_stats`


class HeadOptions(NamedTuple):
    softmax: SoftmaxOptions
    dtype: torch.dtype  # of the matmuls' operands
    needs_grad: NeedsGrad
    autocast: bool = False  # the bias is rounded to `dtype` too
    needs_token_stats: bool = False  # adds the entropy, logsumexp and prediction to the results
    needs_loss_stats: bool = False  # with `needs_token_stats`: returns `valid_token_count` and `stat_means` instead
    workspace_mib: float = 0.0  # 0 selects the default budget
    allows_quantization: bool = False  # requires `can_precompute_gradients`, bfloat16 and no label smoothing
    has_float32_weight_grad: bool = False  # as in `LinearConfig`
    has_support: bool = False  # `score_ids` is from fusedloss/functional/support.py, so a token's ids are distinct


class ExtensionOptions(NamedTuple):
    """What another loss requires of these kernels. The loss supplies it as `HeadCall.extension`."""

    has_float32_gradients: bool = False  # these two are as in `LinearConfig`
    has_distinct_targets: bool = False
    needs_temperature_grad: bool = False  # adds `HeadResults.grad_log_temperature`, which is reduced like the loss
    # The loss has a second softmax, over each column of the logits, as in info_nce/column_softmax.py. The context then
    # implements `run_column_softmax_pass` and `add_column_coefficients`.
    has_column_softmax: bool = False
    concurrent_calls: int = 1  # the number of calls whose workspaces coexist and share the default budget


NO_EXTENSION = ExtensionOptions()


class PrecomputedGradients(NamedTuple):
    """The gradients that forward computed for a grad_output of 1. `finalize_gradients` applies the actual one.

    The fields after `gradients` are buffers of the chunk at position 0, which forward runs last. If `exponentials` is
    set, the weight's gradient still lacks that chunk. After `save_exponentials`, `gradients` is empty, and
    `compute_saved_chunk_gradients` takes the buffers instead of `finalize_gradients`.
    """

    gradients: LinearGradients = LinearGradients()
    # The operands of the weight gradient's matmul, if it is deferred to backward.
    exponentials: Tensor | None = None
    gathered_hidden: Tensor | None = None
    # As in `GradLogitsBuffers`, if `convert_exponentials_to_grad_logits` is deferred to backward.
    shift: Tensor | None = None
    rounding_error: Tensor | None = None
    target_gradients: Tensor | None = None  # if `LinearContext.corrects_weight_gradient`
    # If the scatter is deferred to backward: the partial sums of `gradients.hidden`, and as in `GradLogitsBuffers`.
    hidden_parts: Tensor | None = None
    row_outputs: Tensor | None = None

    def has_buffers(self) -> bool:
        return self.shift is not None or any(gradient is not None for gradient in self.gradients)


class HeadState(NamedTuple):
    """Everything except the inputs that backward needs to recompute the gradients."""

    order: TokenOrder
    denominator: Tensor | None  # of a mean
    token_states: Tensor  # (fields, positions), float32: a table of `TokenState`
    column_states: Tensor | None = None  # the same for the column softmax, if `has_column_softmax`
    score_logits: Tensor | None = None  # (positions, K), float32: the logits of `HeadInputs.score_ids`


class HeadOutput(NamedTuple):
    results: HeadResults
    state: HeadState
    precomputed: PrecomputedGradients = PrecomputedGradients()


def can_precompute_gradients(options: HeadOptions, extension: ExtensionOptions) -> bool:
    """Return True if the three-matmul pass supports these options for a mean or a sum."""
    return (
        options.softmax.reduction != "none" and any(options.needs_grad) and can_store_exponentials(options, extension)
    )


def can_run_per_token_pass(options: HeadOptions, extension: ExtensionOptions) -> bool:
    """Return True if the reduction is "none", and a pass of per_token.py supports these options."""
    return (
        options.softmax.reduction == "none"
        and not extension.has_float32_gradients
        and any(options.needs_grad)
        and can_store_exponentials(options, extension)
    )


def can_store_exponentials(options: HeadOptions, extension: ExtensionOptions) -> bool:
    """Return True if the results and the gradient can be computed from a stored E."""
    softmax = options.softmax
    has_one_factor_per_row = not (softmax.label_smoothing and softmax.softcap) and not extension.has_column_softmax
    has_float32_range = options.dtype != torch.float16
    # The sums for the token statistics are taken from the stored E, and divided by `logit_scale`.
    can_derive_stats = not options.needs_token_stats or abs(softmax.logit_scale) >= 2**-20
    return has_one_factor_per_row and has_float32_range and can_derive_stats


def allocate_score_buffers(output: HeadOutput, score_ids: Tensor | None) -> HeadOutput:
    """Return `output` with `results.scores` and `state.score_logits` allocated, if `score_ids` is given."""
    if score_ids is None:
        return output
    state = output.state._replace(
        score_logits=allocate_float32(score_ids, output.state.order.token_index.shape[0], score_ids.shape[-1])
    )
    return HeadOutput(
        output.results._replace(scores=allocate_float32(score_ids, *score_ids.shape)), state, output.precomputed
    )


def drop_token_stats(results: HeadResults, options: HeadOptions) -> HeadResults:
    """Return `results` without the token statistics if they were computed only for `stat_means`."""
    return results._replace(entropy=None, logsumexp=None, prediction=None) if options.needs_loss_stats else results


def allocate_results(target: Tensor, options: HeadOptions, extension: ExtensionOptions) -> HeadResults:
    """Allocate the unreduced results that `options` and `extension` request, except `scores`."""

    def allocate_per_token(is_needed: bool, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return target.new_empty(target.shape, dtype=dtype) if is_needed else None

    return HeadResults(
        loss=allocate_float32(target, *target.shape),
        entropy=allocate_per_token(options.needs_token_stats),
        logsumexp=allocate_per_token(options.needs_token_stats),
        prediction=allocate_per_token(options.needs_token_stats, torch.int64),
        grad_log_temperature=allocate_per_token(extension.needs_temperature_grad),
        valid_token_count=target.new_empty((), dtype=torch.int64) if options.needs_loss_stats else None,
        stat_means=allocate_float32(target, 4) if options.needs_loss_stats else None,
    )
