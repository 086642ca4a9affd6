"""Forward and backward of SigLIP's loss, one block of pairs at a time.

Each pair's gradient is independent of the others, so forward precomputes the gradients of a mean or a sum, with three
matmuls for any number of keys. Backward recomputes the logits, a fourth matmul, in two cases: `reduction="none"`, where
each query has its own `grad_output`, and float16, whose scales depend on the magnitude of the gradients.

Queries are the tokens of chunked_linear/, and keys its classes. Prepared rows are the queries or keys as matmul
operands: see `PreparedRows`, in embeddings/normalization.py.
"""

import torch
from torch import Tensor

from fusedloss.kernels.chunked_linear.accumulator import SlicedAccumulator
from fusedloss.kernels.chunked_linear.compaction import TokenOrder, compact_tokens, split_into_chunks
from fusedloss.kernels.chunked_linear.context import LinearContext
from fusedloss.kernels.chunked_linear.float16_scales import Float16Scales, compute_float16_scales
from fusedloss.kernels.chunked_linear.plan import plan_full_vocabulary, plan_slices
from fusedloss.kernels.chunked_linear.token_table import allocate_zero_coefficients
from fusedloss.kernels.chunked_linear.types import LinearConfig, LinearOperands, NeedsGrad
from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.common.reduction import GradOutput, allocate_float32, make_grad_output, reduce_terms
from fusedloss.kernels.common.softmax import SoftmaxOptions
from fusedloss.kernels.embeddings.normalization import PreparedRows, project_gradient
from fusedloss.kernels.runtime.hardware import cdiv
from fusedloss.kernels.sigmoid_contrastive.epilogue import Calibration, RowSums, SigmoidEpilogue, classify_pairs
from fusedloss.kernels.sigmoid_contrastive.target_gradient import make_target_gradient_hook
from fusedloss.kernels.sigmoid_contrastive.types import (
    RowGradients,
    SigmoidGradients,
    SigmoidInputs,
    SigmoidOptions,
    SigmoidState,
    allocate_row_totals,
)

_MIN_SIGMOID_BOUND = 1e-20  # clamps the upper bound on a query's sigmoids, so that dividing by it cannot overflow


def run_sigmoid_forward(
    inputs: SigmoidInputs, options: SigmoidOptions, normalizer: Tensor | None
) -> tuple[Tensor, SigmoidState]:
    """Return the loss and the state for backward. A mean divides by `normalizer`, or if None by the query count."""
    context = _make_context(inputs, options, computes_gradients=options.has_precomputed_gradients())
    order, query_count = compact_tokens(context.softmax, inputs.target)
    denominator = None if options.reduction != "mean" else query_count if normalizer is None else normalizer
    totals = allocate_row_totals(inputs.target, options)
    grad_factor = make_grad_output(inputs.calibration.scale, denominator)
    precomputed = _run_chunk_loop(context, order, inputs.calibration, grad_factor, totals=totals)
    if options.reduction == "none":
        return totals[0].clone(), SigmoidState(totals, None, precomputed)
    loss, denominator = reduce_terms(totals[:1], options.reduction, denominator)
    return loss, SigmoidState(totals, denominator, precomputed)


def run_sigmoid_backward(
    inputs: SigmoidInputs, options: SigmoidOptions, state: SigmoidState, grad_output: Tensor
) -> SigmoidGradients:
    """Return the gradients for `grad_output`. `state` is not modified, so backward may run again."""
    grad_terms = grad_output if state.denominator is None else grad_output / state.denominator
    if options.has_precomputed_gradients():
        grad_prepared, factor = state.precomputed, grad_output
    else:
        grad_prepared, factor = _recompute_row_gradients(inputs, options, state.totals[0], grad_terms), None
    grad_rows = RowGradients(
        _project_row_gradient(inputs.queries, grad_prepared.queries, factor, options.query_dtype),
        _project_row_gradient(inputs.keys, grad_prepared.keys, factor, options.key_dtype),
    )
    grad_calibration = (state.totals[1:] * grad_terms).sum(1) if options.needs_calibration_grad else None
    return SigmoidGradients(grad_rows, grad_calibration)


def _make_context(inputs: SigmoidInputs, options: SigmoidOptions, *, computes_gradients: bool) -> LinearContext:
    """Return the context of a linear layer whose logits are the similarities."""
    queries, keys = inputs.queries, inputs.keys
    operands = LinearOperands(
        queries.rows, keys.rows, inputs.target, token_scale=queries.inverse_norm, class_scale=keys.inverse_norm
    )
    needs_grad = NeedsGrad(
        hidden=computes_gradients and options.needs_query_grad,
        weight=computes_gradients and options.needs_key_grad,
        bias=False,
    )
    config = LinearConfig(
        softmax=SoftmaxOptions(),
        dtype=options.dtype,
        needs_grad=needs_grad,
        has_float32_gradients=True,
        has_distinct_targets=True,
        tile_stat_count=3 if options.needs_calibration_grad else 2,  # the plan reserves memory for the `RowSums`
    )
    return LinearContext(operands, config)


def _run_chunk_loop(
    context: LinearContext,
    order: TokenOrder,
    calibration: Calibration,
    grad_factor: GradOutput,
    *,
    totals: Tensor | None = None,
    float16_scales: Float16Scales | None = None,
) -> RowGradients:
    """Classify every pair once, and return the gradients in `context.config.needs_grad`.

    If `totals` is given, also store each query's `RowSums` over all keys in it.
    """
    plan = plan_full_vocabulary(context.workload, None) or plan_slices(context.workload, None)
    gathered, tile = context.allocate_scratch(plan.chunk_size, context.hidden_size), context.tile
    accumulator = SlicedAccumulator(context, plan, gathered, float16_scales=float16_scales)
    if context.token_count == 0:
        return RowGradients(*accumulator.zero_gradients()[:2])

    key_copy = context.allocate_weight_copy(plan)
    scratch = context.allocate_scratch(plan.chunk_size, plan.slice_size) if any(context.config.needs_grad) else None
    partial_sums = None
    if totals is not None:
        partial_sums = allocate_float32(totals, len(totals), cdiv(context.class_count, tile.block_n), plan.chunk_size)
    row_sums = RowSums() if partial_sums is None else RowSums(*partial_sums.unbind())
    epilogue = SigmoidEpilogue(context.affine, calibration, grad_factor, row_sums)
    target_gradient_hook = make_target_gradient_hook(context.operands.hidden, context.operands.weight, epilogue)
    for chunk in split_into_chunks(order, plan.chunk_size):
        chunk_logits = context.gather_chunk(chunk, gathered)
        accumulator.start_chunk(chunk)
        for logits, keys in context.iterate_slices(chunk_logits, plan.slice_size, key_copy):
            grad_dots = None if scratch is None else scratch[:, : round_up_to_16(len(keys))]
            classify_pairs(gathered, keys, grad_dots, logits, epilogue, tile)
            if grad_dots is not None:
                accumulator.add_slice(grad_dots, logits, keys, target_gradient_hook)
        accumulator.finalize_chunk(chunk)
        if totals is not None and partial_sums is not None:
            chunk_totals = totals[:, chunk.start : chunk.start + chunk.size]
            torch.sum(partial_sums[:, :, : chunk_totals.shape[1]], 1, out=chunk_totals)
    return RowGradients(*accumulator.gradients[:2])


def _recompute_row_gradients(
    inputs: SigmoidInputs, options: SigmoidOptions, terms: Tensor, grad_terms: Tensor
) -> RowGradients:
    """Return the gradients with respect to the prepared rows, from each query's loss in `terms` and `grad_terms`."""
    context = _make_context(inputs, options, computes_gradients=True)
    if not any(context.config.needs_grad):
        return RowGradients()
    order, _ = compact_tokens(context.softmax, inputs.target)
    grad_factor, float16_scales = grad_terms * inputs.calibration.scale, None
    if options.dtype == torch.float16 and context.token_count:
        grad_factor, float16_scales = _scale_for_float16(inputs, order, terms, grad_factor)
    grad_output = make_grad_output(grad_factor, None)
    return _run_chunk_loop(context, order, inputs.calibration, grad_output, float16_scales=float16_scales)


def _scale_for_float16(
    inputs: SigmoidInputs, order: TokenOrder, terms: Tensor, grad_factor: Tensor
) -> tuple[Tensor, Float16Scales]:
    """Return `grad_factor` divided by each query's scale, and the scales: see chunked_linear/float16_scales.py."""
    table, coefficients = allocate_zero_coefficients(terms, len(terms))
    coefficients.grad_loss.copy_(grad_factor)
    # A sigmoid is at most 1, and at most its softplus, which the query's term includes.
    torch.mul(grad_factor.abs(), terms.clamp(_MIN_SIGMOID_BOUND, 1), out=coefficients.grad_bound)
    query_scale, key_scale = inputs.queries.inverse_norm, inputs.keys.inverse_norm
    gain = 1.0 if query_scale is None or key_scale is None else query_scale.amax() * key_scale.amax()
    return coefficients.grad_loss, compute_float16_scales(order, table, None, gain)


def _project_row_gradient(
    prepared: PreparedRows, grad_prepared: Tensor | None, factor: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """Return the gradient with respect to the caller's rows, in `dtype`, from `grad_prepared` times any `factor`.

    The scalar `factor` replaces `prepared.factor`. Only float16 rows have that, and their gradients are not
    precomputed.
    """
    if grad_prepared is None:
        return None
    if factor is not None:
        prepared = prepared._replace(factor=factor.expand(len(grad_prepared)).contiguous())
    return project_gradient(prepared, grad_prepared, dtype)
