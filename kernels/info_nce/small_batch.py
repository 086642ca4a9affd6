"""InfoNCE's terms for a small batch: a softmax over each row and, if symmetric, each of the first N columns."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.common.reduction import store_fields
from fusedloss.kernels.common.rows import get_program_rows
from fusedloss.kernels.common.softmax import SoftmaxOptions, SoftmaxParams, make_softmax_params
from fusedloss.kernels.common.strided import StridedView, load_strided, make_optional_strided_view
from fusedloss.kernels.embeddings.temperature import load_inverse_temperature
from fusedloss.kernels.info_nce.directions import (
    UNGROUPED,
    Directions,
    DirectionsTransform,
    make_directions_transform,
    select_negatives,
)
from fusedloss.kernels.info_nce.negatives import NegativeOptions
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.small_batch.terms import (
    ScalarArgument,
    SimilarityView,
    compute_softmax_terms,
    launch_terms,
    load_scalar,
    load_similarities,
    make_similarity_view,
)
from fusedloss.kernels.small_batch.types import SmallBatchInputs, SmallBatchState


class InfoNCEParams(NamedTuple):
    temperature: float  # ignored if `SmallBatchInputs.scale` is a tensor
    key_labels: Tensor | None  # (M,), of any real dtype
    negatives: NegativeOptions
    directions: Directions  # if the keys are grouped, there are no `key_labels` and no `negatives`


@triton.jit
def _load_scale(temperature: ScalarArgument) -> tl.tensor:
    return 1 / load_scalar(temperature) if temperature.tensor is None else load_inverse_temperature(temperature.tensor)


@triton.jit
def _store_terms(
    term_table: tl.tensor,
    row: tl.tensor,
    row_count: tl.tensor,
    loss: tl.tensor,
    grad_log_scale: tl.tensor,
    scale: tl.tensor,
) -> None:
    """`scale` is 1 / temperature, so the derivative with respect to the temperature is -grad_log_scale * scale."""
    store_fields(term_table, row, row_count, (loss, tl.full(row.shape, 1, tl.float32), -grad_log_scale * scale))


@triton.jit
def _load_labels(labels: StridedView, index: tl.tensor, label_count: tl.tensor) -> tl.tensor:
    label = load_strided(labels, index, index < label_count)
    return label.to(tl.float32) if label.dtype.is_floating() and not label.dtype.is_fp64() else label


@triton.jit
def _transform_negatives(
    arguments: tl.tuple, target: tl.tensor, column_start: tl.tensor, logits: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Exclude the duplicates and the false negatives from `logits`, and add the hardness."""
    negatives, labels, label_count, target_logit = arguments
    if labels is not None:
        column = column_start + tl.arange(0, logits.shape[1])[None, :]
        is_duplicate = _load_labels(labels, target, label_count) == _load_labels(labels, column, label_count)
        logits = tl.where(is_duplicate, -INF, logits)
    if negatives.false_negative_margin is not None:
        logits = tl.where(logits > target_logit - negatives.false_negative_margin * scale, -INF, logits)
    return logits if negatives.hardness is None else logits * (1 + negatives.hardness / scale)


@triton.jit
def info_nce_terms_kernel(
    softmax: SoftmaxParams,
    row_view: SimilarityView,
    column_view: "SimilarityView | None",
    temperature: ScalarArgument,
    labels: "StridedView | None",
    row_negatives: NegativeOptions,
    column_negatives: NegativeOptions,
    term_table: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Store `SmallBatchState.term_table`, and the gradients with respect to the similarities.

    `column_view` is the transpose of the first N columns. If it is given, each term is the mean of the two directions.

    Grid: one program for each `tile.block_m` terms.
    """
    row, scale = get_program_rows(tile), _load_scale(temperature)
    target = row, load_similarities(row_view, row, row) * scale, 1.0
    weight: tl.constexpr = 1.0 if column_view is None else 0.5
    row_arguments = row_negatives, labels, row_view.column_count, target[1]
    loss, grad_log_scale, _ = compute_softmax_terms(
        softmax, row_view, row, target, scale, weight, tile, _transform_negatives, row_arguments
    )
    if column_view is not None:
        column_arguments = column_negatives, labels, row_view.column_count, target[1]
        column_loss, column_grad_log_scale, _ = compute_softmax_terms(
            softmax, column_view, row, target, scale, weight, tile, _transform_negatives, column_arguments
        )
        loss, grad_log_scale = loss + column_loss, grad_log_scale + column_grad_log_scale
    _store_terms(term_table, row, row_view.row_count, loss, grad_log_scale, scale)


@triton.jit
def _transform_directions(
    directions: DirectionsTransform, target: tl.tensor, column_start: tl.tensor, logits: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return select_negatives(directions, tl.ravel(target), column_start, logits, 1 / scale)[0]


@triton.jit
def _compute_grouped_target(directions: DirectionsTransform, row: tl.tensor, is_paired: tl.constexpr) -> tl.tensor:
    """Return the element `row` of `make_grouped_targets`."""
    if is_paired:
        return row // 2 * directions.group_size + 1 - row % 2
    return row * directions.group_size + directions.positive_index


@triton.jit
def info_nce_directions_terms_kernel(
    softmax: SoftmaxParams,
    view: SimilarityView,
    temperature: ScalarArgument,
    directions: DirectionsTransform,
    is_paired: tl.constexpr,
    averages_pairs: tl.constexpr,
    term_table: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Do as `info_nce_terms_kernel`, for keys that are grouped.

    Grid: one program for each `tile.block_m` terms.
    """
    row, scale = get_program_rows(tile), _load_scale(temperature)
    target_column = _compute_grouped_target(directions, row, is_paired)
    target = target_column, load_similarities(view, row, target_column) * scale, 1.0
    partner_target = _compute_grouped_target(directions, row ^ 1, is_paired) if averages_pairs else None
    loss, grad_log_scale, _ = compute_softmax_terms(
        softmax, view, row, target, scale, 1.0, tile, _transform_directions, directions, partner_target
    )
    _store_terms(term_table, row, view.row_count, loss, grad_log_scale, scale)


def compute_info_nce_terms(
    batch: SmallBatchInputs, params: InfoNCEParams, similarities: Tensor, state: SmallBatchState
) -> None:
    """Store the terms of the (N, M) `similarities`, and their gradients, in `state`."""
    query_count, key_count = similarities.shape
    softmax = make_softmax_params(SoftmaxOptions(), key_count, None)
    temperature = ScalarArgument(batch.scale, params.temperature)
    row_view, column_view = make_similarity_view(similarities, state.grad_similarities), None
    if (directions := params.directions) != UNGROUPED:
        grouping = make_directions_transform(directions, None), directions.is_paired, directions.averages_pairs
        launch_terms(
            info_nce_directions_terms_kernel, similarities, softmax, row_view, temperature, *grouping, state.term_table
        )
        return
    if state.column_grad_similarities is not None:
        column_view = SimilarityView(
            similarities,
            state.column_grad_similarities,
            row_count=query_count,
            column_count=query_count,
            row_stride=1,
            column_stride=key_count,
        )
    labels = make_optional_strided_view(params.key_labels)
    negatives = params.negatives, params.negatives.get_reverse_options()
    arguments = softmax, row_view, column_view, temperature, labels, *negatives, state.term_table
    launch_terms(info_nce_terms_kernel, similarities, *arguments)
