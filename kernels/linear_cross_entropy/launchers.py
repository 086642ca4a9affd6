"""Selects and runs the forward pass of a call.

Training needs at least three matmuls: the logits, and the gradients of the hidden states and of the weight.

statistics.py      1 matmul   results only
three_matmuls.py   3 matmuls  a mean or a sum, with its gradients computed in forward
quantized/         3 matmuls  the same, with the low-probability classes in 8 bits
per_token.py       3 matmuls  a grad_output for each token, for the tokens that fit in the workspace
vocab_parallel.py  3 matmuls  the three-matmul and per-token passes, with the classes sharded across ranks
four_matmuls.py    1 + 3      all other calls: the statistics pass, then backward recomputes the logits
"""

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import compact_tokens
from fusedloss.kernels.chunked_linear.plan import plan_full_vocabulary, plan_slices
from fusedloss.kernels.common.reduction import allocate_scalar_outputs, reduce_terms
from fusedloss.kernels.linear_cross_entropy.chunk_completion import LossTotal
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.loss_stats import average_token_stats
from fusedloss.kernels.linear_cross_entropy.per_token import plan_saved_exponentials, save_exponentials
from fusedloss.kernels.linear_cross_entropy.quantized.launchers import run_quantized_pass
from fusedloss.kernels.linear_cross_entropy.quantized.plan import plan_quantized_pass
from fusedloss.kernels.linear_cross_entropy.scores import compute_score_log_probs
from fusedloss.kernels.linear_cross_entropy.statistics import run_sharded_statistics_pass, run_statistics_pass
from fusedloss.kernels.linear_cross_entropy.three_matmuls import NO_EXTRA_CLASSES, run_three_matmul_pass
from fusedloss.kernels.linear_cross_entropy.token_state import allocate_token_states
from fusedloss.kernels.linear_cross_entropy.types import (
    HeadOutput,
    HeadState,
    allocate_results,
    allocate_score_buffers,
    drop_token_stats,
)
from fusedloss.kernels.linear_cross_entropy.vocab_parallel import RemoteClasses, plan_common_chunks
from fusedloss.kernels.runtime.hardware import get_hardware


def run_head_forward(context: HeadContext, normalizer: Tensor | None, *, should_precompute: bool) -> HeadOutput:
    """Compute the results and the state for backward. `normalizer` replaces the denominator of a mean.

    With `should_precompute`, also fill `HeadOutput.precomputed` if the workspace allows. That requires
    `can_precompute_gradients` or `can_run_per_token_pass` and, on a shard, that all ranks have classes and the same
    `compute_plan_key`.
    """
    target, options, workload, budget = context.inputs.target, context.options, context.workload, context.budget
    quantized_plan = (
        plan_quantized_pass(workload, get_hardware(target), budget)
        if options.allows_quantization and should_precompute
        else None
    )
    # Always planned, so that forward raises if the workspace is too small for a second backward, which recomputes.
    if context.shard is not None:  # so that all ranks raise, and none waits in a collective
        plan_common_chunks(context, plan_slices)
    sliced_plan = plan_slices(workload, budget)
    full_vocabulary_plan = saved_exponentials_plan = None
    score_ids = context.inputs.score_ids
    if should_precompute and context.token_count and not quantized_plan:
        if options.softmax.reduction == "none" and _should_save_exponentials(context):
            saved_exponentials_plan = plan_common_chunks(context, plan_saved_exponentials)
        else:
            full_vocabulary_plan = plan_common_chunks(context, plan_full_vocabulary)

    order, total_weight = compact_tokens(context.softmax, target)
    denominator = None
    if options.softmax.reduction == "mean":
        denominator = total_weight if normalizer is None else normalizer
    output = HeadOutput(
        allocate_results(target, options, context.extension),
        HeadState(order, denominator, allocate_token_states(target)),
    )
    output = allocate_score_buffers(output, score_ids)
    total = LossTotal()
    if (quantized_plan or full_vocabulary_plan) and options.softmax.reduction != "none":
        total = LossTotal(*allocate_scalar_outputs(target, options.softmax.reduction))
    extra_classes = NO_EXTRA_CLASSES if context.shard is None else RemoteClasses(context, context.shard)
    if quantized_plan is not None:
        output = output._replace(precomputed=run_quantized_pass(context, quantized_plan, output, total))
    elif full_vocabulary_plan is not None:
        output = output._replace(
            precomputed=run_three_matmul_pass(context, full_vocabulary_plan, output, total, extra_classes)
        )
    elif saved_exponentials_plan is not None:
        output = output._replace(precomputed=save_exponentials(context, saved_exponentials_plan, output, extra_classes))
    elif context.shard is not None:
        run_sharded_statistics_pass(context, sliced_plan, output, context.shard)
    elif context.extension.has_column_softmax:
        output = context.run_column_softmax_pass(sliced_plan, output)
    else:
        run_statistics_pass(context, sliced_plan, output)
    if score_ids is not None:
        compute_score_log_probs(context, score_ids, output)
    if options.needs_loss_stats:
        class_start = 0 if context.shard is None else context.shard.start
        average_token_stats(context.softmax, order, output.state.token_states, class_start, output.results)
        output = output._replace(results=drop_token_stats(output.results, options))
    return _reduce_results(output, options.softmax.reduction, total)


def _should_save_exponentials(context: HeadContext) -> bool:
    """Return True if a forward with `reduction="none"` saves its exponentials for backward: see per_token.py.

    If False, forward computes the gradient of the hidden states, which is valid only if the loss is the only output
    with a grad_output.
    """
    needs_grad = context.options.needs_grad
    if needs_grad.weight or needs_grad.bias or context.inputs.score_ids is not None:
        return True
    # A grad_output of the entropy or the logsumexp would waste the matmul for the gradient of the hidden states. If all
    # tokens fit in the workspace, deferring it to backward costs nothing.
    plan = plan_common_chunks(context, plan_saved_exponentials) if context.options.needs_token_stats else None
    return plan is not None and plan.chunk_size >= context.token_count


def _reduce_results(output: HeadOutput, reduction: str, total: LossTotal) -> HeadOutput:
    """Return `output` with its results reduced. `total` has the loss if the pass has already reduced it."""
    if reduction == "none":
        return output
    denominator, grad_log_temperature = output.state.denominator, output.results.grad_log_temperature
    if grad_log_temperature is not None:
        grad_log_temperature, _ = reduce_terms(grad_log_temperature.view(1, -1), reduction, denominator)
    loss, denominator = (
        reduce_terms(output.results.loss.view(1, -1), reduction, denominator) if total.loss is None else total
    )
    results = output.results._replace(loss=loss, grad_log_temperature=grad_log_temperature)
    return HeadOutput(results, output.state._replace(denominator=denominator), output.precomputed)
