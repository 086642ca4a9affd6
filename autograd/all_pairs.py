"""Autograd for the all-pairs losses: one Function, and a forward and a backward operator for each `AnchorLossSpec`.

kernels/all_pairs/anchor_loss.py defines that class, and the sums that a loss function returns for each anchor.
"""

import functools
import typing
from collections import Counter
from collections.abc import Callable
from types import GenericAlias
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.common.collectives import reduce_mean_across_ranks
from fusedloss.autograd.common.flatten import OptionalTensor
from fusedloss.autograd.common.function_utils import (
    allocate_gradients,
    forbid_double_backward,
    register_custom_op,
    save_state,
)
from fusedloss.autograd.common.version_check import annotate_inplace_error, record_versions
from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossArguments, AnchorLossSpec
from fusedloss.kernels.all_pairs.balanced import reduce_balanced
from fusedloss.kernels.all_pairs.launchers import (
    AllPairsGradients,
    AllPairsLauncher,
    AllPairsNeedsGrad,
    allocate_sums_table,
)
from fusedloss.kernels.all_pairs.saved_distances import NO_SAVED_DISTANCES, SavedDistances, allocate_flat_distances
from fusedloss.kernels.all_pairs.small import allocate_coefficients, is_small_batch, run_small_forward
from fusedloss.kernels.all_pairs.small_gradients import run_small_backward
from fusedloss.kernels.all_pairs.temperature import TensorTemperature
from fusedloss.kernels.common.reduction import allocate_float32, allocate_loss_outputs, make_grad_output, reduce_table
from fusedloss.kernels.embeddings.pairing import InverseNorms, LabeledBatch, compute_batch_inverse_norms, get_labels
from fusedloss.kernels.embeddings.sorting import LabelSort, allocate_label_sort, sort_by_label
from fusedloss.kernels.runtime.compat import is_traced

# Makes operator names unique, because registering an operator replaces an earlier one with the same name.
_REGISTRATION_COUNTS: Counter[str] = Counter()


class AllPairsState(NamedTuple):
    """The intermediate results of forward that backward needs."""

    denominator: OptionalTensor  # a device scalar, if the reduction is a mean; of the positive pairs if "balanced"
    negative_denominator: OptionalTensor  # the denominator of the negative pairs, if the reduction is "balanced"
    norms: InverseNorms
    sorting: LabelSort
    saved_distances: SavedDistances
    # Of a small batch (kernels/all_pairs/small.py). For any other batch, uninitialized if traced and else None.
    coefficients: OptionalTensor


class AllPairsOutputs(NamedTuple):
    loss: Tensor
    table: Tensor  # (spec.sum_count, anchors), float64
    state: AllPairsState


def _has_pairs(batch: LabeledBatch) -> bool:
    return len(batch.embeddings) > 0 and (batch.ref_embeddings is None or len(batch.ref_embeddings) > 0)


def _reduce_across_ranks(
    table: Tensor, reduction: str, group: ProcessGroup
) -> tuple[Tensor, OptionalTensor, OptionalTensor]:
    """Return the mean loss over the ranks of `group`, its denominator, and the negatives' denominator if "balanced"."""
    loss, denominator = reduce_mean_across_ranks(table, group)  # reads only the first two rows
    if reduction != "balanced":
        return loss, denominator, None
    negative_loss, negative_denominator = reduce_mean_across_ranks(table[2:], group)
    return loss + negative_loss, denominator, negative_denominator


def _run_forward(
    spec: AnchorLossSpec, arguments: AnchorLossArguments, batch: LabeledBatch, reduction: str, is_tracing: bool
) -> AllPairsOutputs:
    table, coefficients = allocate_sums_table(spec, batch.embeddings), None
    # The set of outputs of a traced operator must not depend on the sizes.
    saved_distances = flat_distances = allocate_flat_distances(batch) if is_tracing else NO_SAVED_DISTANCES
    if is_small_batch(batch):
        norms, sorting, coefficients = run_small_forward(spec, arguments, batch, table)
    else:
        norms = compute_batch_inverse_norms(batch)
        sorting = sort_by_label(get_labels(batch), batch.ref_embeddings is None)
        if _has_pairs(batch):
            saved_distances = AllPairsLauncher(spec, arguments, batch, norms, sorting).forward(table, flat_distances)
        else:
            table.zero_()
        if is_tracing:
            saved_distances, coefficients = flat_distances, allocate_coefficients(batch)
    reduced = reduce_balanced(table) if reduction == "balanced" else (*reduce_table(table, reduction), None)
    loss, denominator, negative_denominator = reduced
    state = AllPairsState(denominator, negative_denominator, norms, sorting, saved_distances, coefficients)
    return AllPairsOutputs(loss, table, state)


def _make_fake_forward_outputs(
    spec: AnchorLossSpec, _: AnchorLossArguments, batch: LabeledBatch, reduction: str, *__: Any
) -> AllPairsOutputs:
    embeddings = batch.embeddings
    loss, denominator = allocate_loss_outputs(embeddings, embeddings.shape[:1], reduction)
    state = AllPairsState(
        denominator=denominator,
        negative_denominator=allocate_float32(embeddings) if reduction == "balanced" else None,
        norms=compute_batch_inverse_norms(batch, allocate_only=True),
        sorting=allocate_label_sort(get_labels(batch), batch.ref_embeddings is None),
        saved_distances=allocate_flat_distances(batch),
        coefficients=allocate_coefficients(batch),
    )
    return AllPairsOutputs(loss, allocate_sums_table(spec, embeddings), state)


def _run_backward(
    spec: AnchorLossSpec,
    arguments: AnchorLossArguments,
    batch: LabeledBatch,
    needs_grad: AllPairsNeedsGrad,
    grad_output: Tensor,
    state: AllPairsState,
) -> AllPairsGradients:
    if not _has_pairs(batch):
        return _make_zero_gradients(spec, arguments, batch, needs_grad)
    scale, negative_scale = make_grad_output(grad_output, state.denominator), None
    if state.negative_denominator is not None:
        negative_scale = make_grad_output(grad_output, state.negative_denominator)
    if not is_small_batch(batch):
        launcher = AllPairsLauncher(spec, arguments, batch, state.norms, state.sorting)
        return launcher.backward(state.saved_distances, scale, negative_scale or scale, needs_grad)
    assert state.coefficients is not None
    gradients = run_small_backward(batch, state.norms, state.coefficients, scale, negative_scale, needs_grad)
    return AllPairsGradients(*gradients)


def _make_zero_gradients(
    spec: AnchorLossSpec, _: AnchorLossArguments, batch: LabeledBatch, needs_grad: AllPairsNeedsGrad, *__: Any
) -> AllPairsGradients:
    """Return the gradients of a batch without pairs. This is also the fake implementation of `_run_backward`."""
    inputs = batch.embeddings, batch.ref_embeddings
    return AllPairsGradients(*allocate_gradients(inputs, needs_grad, lambda tensor: tensor.new_zeros(tensor.shape)))


def _register_operator(
    name: str, spec: AnchorLossSpec, implementation: Callable[..., Any], fake_impl: Callable[..., Any]
) -> Callable[..., Any]:
    """Register `implementation`, with `spec` bound, as an operator whose schema lists the arguments of `spec`."""

    def run_operator(*args: Any) -> Any:
        return implementation(spec, *args)

    arguments_type = GenericAlias(tuple, (spec.parameters_type, spec.options_type))
    annotations = typing.get_type_hints(implementation) | {"arguments": arguments_type}
    del annotations["spec"]
    run_operator.__name__, run_operator.__annotations__ = name, annotations
    return register_custom_op(functools.partial(fake_impl, spec))(run_operator)


class PairOperators:
    """The PyTorch operators of one `AnchorLossSpec`. Construct it once, outside any compiled function."""

    def __init__(self, spec: AnchorLossSpec) -> None:
        function_name = spec.function.__name__
        _REGISTRATION_COUNTS[function_name] += 1
        prefix = f"all_pairs_{function_name}_{_REGISTRATION_COUNTS[function_name]}"
        self.forward = _register_operator(f"{prefix}_forward", spec, _run_forward, _make_fake_forward_outputs)
        self.backward = _register_operator(f"{prefix}_backward", spec, _run_backward, _make_zero_gradients)


class AllPairsCall(NamedTuple):
    """The loss to compute, and its arguments."""

    operators: PairOperators
    arguments: AnchorLossArguments
    reduction: str  # "mean", "sum", "none" or "balanced". The loss function decides which terms a mean counts.


class AllPairsSaved(NamedTuple):
    batch: LabeledBatch
    call: AllPairsCall  # if `temperature` is not None, the parameters in `call.arguments` are replaced by None
    temperature: OptionalTensor  # separate, because compiled autograd finds only tensors in `save_for_backward`
    state: AllPairsState


class AllPairsLoss(torch.autograd.Function):
    """Computes the loss and the non-differentiable table of each anchor's sums.

    `embeddings` and `ref_embeddings` repeat those of `batch`, because autograd tracks only top-level tensor arguments.
    """

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        ref_embeddings: OptionalTensor,
        batch: LabeledBatch,
        call: AllPairsCall,
        group: ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        loss, table, state = call.operators.forward(call.arguments, batch, call.reduction, is_traced(embeddings))
        if group is not None and state.denominator is not None:
            loss, denominator, negative_denominator = _reduce_across_ranks(table, call.reduction, group)
            state = state._replace(denominator=denominator, negative_denominator=negative_denominator)
        (parameters, options), temperature = call.arguments, None
        if isinstance(parameters, TensorTemperature):
            call, temperature = call._replace(arguments=(None, options)), parameters.temperature
        save_state(ctx, AllPairsSaved(batch, call, temperature, state))
        if ref_embeddings is not None:
            record_versions(ctx, ref_embeddings=ref_embeddings, ref_labels=batch.ref_labels)
        ctx.mark_non_differentiable(table)
        ctx.set_materialize_grads(False)
        return loss, table

    @staticmethod
    @annotate_inplace_error
    @forbid_double_backward
    def backward(ctx: Any, saved: AllPairsSaved, grad_output: Tensor, _: None) -> tuple[OptionalTensor, ...]:
        needs_grad = AllPairsNeedsGrad(embeddings=ctx.needs_input_grad[0], ref_embeddings=ctx.needs_input_grad[1])
        arguments = saved.call.arguments
        if saved.temperature is not None:
            arguments = TensorTemperature(saved.temperature), arguments[1]
        gradients = saved.call.operators.backward(arguments, saved.batch, needs_grad, grad_output, saved.state)
        return gradients.embeddings, gradients.ref_embeddings, None, None, None
