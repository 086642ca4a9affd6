"""Launches the forward and backward passes of cross-entropy.

rows.py defines a span. common/speculative_gradients.py explains the `prediction` of `grad_output`.
"""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.reduction import allocate_float32, make_grad_output, reduce_terms
from fusedloss.kernels.common.softmax import (
    SoftmaxOptions,
    SoftmaxStates,
    compute_mean_denominator,
    make_softmax_params,
)
from fusedloss.kernels.common.speculative_gradients import Prediction, choose_verification_program_count
from fusedloss.kernels.common.strided import make_optional_strided_view
from fusedloss.kernels.cross_entropy.exchange import MAX_REGISTER_COUNT, allocate_exchange
from fusedloss.kernels.cross_entropy.gradients import CrossEntropyGradientViews
from fusedloss.kernels.cross_entropy.kernels import (
    CrossEntropyOutputs,
    cross_entropy_backward_kernel,
    cross_entropy_forward_kernel,
    cross_entropy_scan_kernel,
)
from fusedloss.kernels.cross_entropy.plan import (
    SHORT_ROW_LIMIT,
    CrossEntropyPlan,
    count_padded_rows,
    count_rows,
    plan_rows,
)
from fusedloss.kernels.runtime.hardware import get_hardware
from fusedloss.kernels.runtime.launch import launch


class CrossEntropyInputs(NamedTuple):
    logits: Tensor  # (N, C, ...)
    target: Tensor  # class indices, (N, ...), or probabilities, (N, C, ...)
    weight: Tensor | None  # one value for each class, including the classes of other ranks


class CrossEntropyGradients(NamedTuple):
    """The gradients with respect to the inputs. A gradient that is not needed is None."""

    logits: Tensor | None = None  # may alias the logits
    target: Tensor | None = None  # for probability targets only


class CrossEntropyState(NamedTuple):
    """The results of forward that backward needs."""

    denominator: Tensor | None  # None unless the reduction is a mean
    softmax_grads: Tensor | None  # (rows, 4), float32: each row's `SoftmaxGrad`; None for short unsharded rows


_NO_GRADIENTS = CrossEntropyGradients()


def allocate_softmax_grads(logits: Tensor, is_sharded: bool = False) -> Tensor | None:
    """Allocate `CrossEntropyState.softmax_grads`, or return None if backward recomputes them from `logits`.

    A shard always saves them, because they cannot be recomputed from the local classes.
    """
    return allocate_float32(logits, count_rows(logits), 4) if is_sharded or logits.shape[1] >= SHORT_ROW_LIMIT else None


def allocate_state_table(logits: Tensor, part_count: int = 1) -> Tensor:
    """Allocate (5, parts, padded rows): the `SoftmaxState` of each part of each row, and then the target logits.

    A part is one program's span of classes, or the classes of one rank. With one tensor, a single all-gather suffices.
    """
    return allocate_float32(logits, 5, part_count, count_padded_rows(logits))


def _unpack_state_table(table: Tensor) -> tuple[SoftmaxStates, Tensor]:
    *state_buffers, target_logits = table.unbind()
    return SoftmaxStates._make([*state_buffers, *table.shape[1:]]), target_logits


def _scan_spans(plan: CrossEntropyPlan) -> Tensor:
    """Return the state table with a part for each span of `plan`. Only part 0 of the target logits is written."""
    problem, tile, row_block_count, span_count = plan
    logits = problem.logits.data
    table = allocate_state_table(logits, span_count)
    arguments = problem, *_unpack_state_table(table), tile
    launch(cross_entropy_scan_kernel, (row_block_count, span_count), logits, *arguments, num_warps=tile.num_warps)
    return table


def scan_shard(inputs: CrossEntropyInputs, options: SoftmaxOptions, total_class_count: int) -> Tensor:
    """Return the state table of this rank's classes, as one part."""
    logits, target, weight = inputs
    plan = plan_rows(logits, target, make_softmax_params(options, total_class_count, weight), None, "scan")
    return _scan_spans(plan._replace(problem=plan.problem._replace(span_size=max(logits.shape[1], 1)), span_count=1))


def cross_entropy_forward(
    inputs: CrossEntropyInputs,
    options: SoftmaxOptions,
    normalizer: Tensor | None,
    gradients: CrossEntropyGradients = _NO_GRADIENTS,
    prediction: Prediction | None = None,
    rank_states: Tensor | None = None,
    total_class_count: int | None = None,
) -> tuple[Tensor, CrossEntropyState]:
    """Return the loss and the state for backward. With a `prediction`, also write `gradients.logits` speculatively.

    If the logits are a shard of `total_class_count` classes, `rank_states` stacks every rank's result of `scan_shard`.
    """
    logits, target, weight = inputs
    params = make_softmax_params(options, total_class_count or logits.shape[1], weight)
    gradient_views = CrossEntropyGradientViews()
    if prediction is not None:
        if options.reduction == "mean" and normalizer is None:
            normalizer = compute_mean_denominator(params, target)
        gradient_views = CrossEntropyGradientViews(
            make_grad_output(prediction.value, normalizer), logits=make_optional_strided_view(gradients.logits, 1)
        )
    plan = plan_rows(logits, target, params, gradient_views.logits, "scan" if prediction is None else "both")

    partials, target_logits, exchange, program_count = SoftmaxStates(), None, None, plan.row_block_count
    if plan.span_count > 1 and prediction is not None:
        partials, exchange = allocate_exchange(plan)
        program_count *= plan.span_count
    elif rank_states is not None:
        partials, rank_target_logits = _unpack_state_table(rank_states.squeeze(2).transpose(0, 1).contiguous())
        target_logits = rank_target_logits.amax(0)  # it is -inf on every rank that does not have the target class
    elif plan.span_count > 1:
        partials, target_logits = _unpack_state_table(_scan_spans(plan))
    softmax_grads = allocate_softmax_grads(logits, is_sharded=rank_states is not None)
    loss = sums = denominator = None
    if options.reduction == "none":
        loss = allocate_float32(logits, len(logits), *logits.shape[2:])
    else:
        sums = allocate_float32(logits, 2, plan.row_block_count)
    outputs = CrossEntropyOutputs(loss, sums, softmax_grads)
    arguments = plan.problem, partials, target_logits, exchange, outputs, gradient_views, plan.tile
    launch_options = {"num_warps": plan.tile.num_warps}
    if exchange is not None and get_hardware(logits).backend == "cuda":
        launch_options["maxnreg"] = MAX_REGISTER_COUNT
    launch(cross_entropy_forward_kernel, (program_count,), logits, *arguments, **launch_options)

    if sums is not None:
        loss, denominator = reduce_terms(sums, options.reduction, normalizer)
    assert loss is not None
    return loss, CrossEntropyState(denominator, softmax_grads)


def cross_entropy_backward(
    inputs: CrossEntropyInputs,
    options: SoftmaxOptions,
    state: CrossEntropyState,
    grad_output: Tensor,
    gradients: CrossEntropyGradients,
    prediction: Prediction | None = None,
    total_class_count: int | None = None,
) -> None:
    """Write `gradients`, unless forward already did so with a correct `prediction`.

    `total_class_count` is the class count over all ranks, if the logits are a shard.
    """
    logits, target, weight = inputs
    gradient_views = CrossEntropyGradientViews(
        make_grad_output(grad_output, state.denominator),
        logits=make_optional_strided_view(gradients.logits, 1),
        probabilities=make_optional_strided_view(gradients.target, 1),
    )
    params = make_softmax_params(options, total_class_count or logits.shape[1], weight)
    problem, tile, program_count, span_count = plan_rows(logits, target, params, gradient_views.logits, "write")
    if prediction is not None:
        program_count = choose_verification_program_count(program_count, logits)
    arguments = problem, state.softmax_grads, gradient_views, prediction, tile
    launch(cross_entropy_backward_kernel, (program_count, span_count), logits, *arguments, num_warps=tile.num_warps)
