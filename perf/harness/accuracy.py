"""Computes float64 reference results within bounded memory, and the errors against them."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from fusedloss import reference
from fusedloss.perf.harness.case import LossAndGradients
from fusedloss.perf.results import ErrorMetric

MAX_CHUNK_ELEMENT_COUNT = 1 << 26
MINING_ERROR_LIMIT = 1e-4  # the limit on `compute_mining_error`
NORMALIZATION_TOLERANCE = 2e-7  # the error that float32 normalization may add to the distance between two rows


def split_rows(row_count: int, elements_per_row: int) -> Iterator[slice]:
    """Return slices that cover `row_count` rows, each with one row or at most `MAX_CHUNK_ELEMENT_COUNT` elements."""
    chunk_size = max(1, MAX_CHUNK_ELEMENT_COUNT // elements_per_row)
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


def compute_expected_in_chunks(
    loss: Callable[..., Tensor],
    inputs: dict[str, Tensor],
    elements_per_row: int,
    grad_output: Tensor | None = None,
    *,
    divisor: int | None = None,
    unbatched_inputs: tuple[str, ...] = (),
) -> LossAndGradients:
    """Return the output and the gradients of `loss` on `inputs`, computed in float64 one chunk of rows at a time.

    `loss` returns unreduced terms. The output is their sum divided by `divisor`, or the terms themselves if it is
    None. All inputs except `unbatched_inputs` are split along dimension 0. `elements_per_row` is the size of the
    largest tensor that one row needs. Gradients are returned in float32.
    """
    unbatched = {name: to_float64(inputs[name]) for name in unbatched_inputs}
    batched = {name: tensor for name, tensor in inputs.items() if name not in unbatched_inputs}
    expected = {
        name: torch.empty_like(tensor, dtype=torch.float32) for name, tensor in batched.items() if tensor.requires_grad
    }
    outputs = []
    for rows in split_rows(len(next(iter(batched.values()))), elements_per_row):
        chunk_inputs = unbatched | {name: to_float64(tensor[rows]) for name, tensor in batched.items()}
        terms = loss(*(chunk_inputs[name] for name in inputs))
        output = terms if divisor is None else terms.sum() / divisor
        output.backward(grad_output[rows] if grad_output is not None and grad_output.dim() else grad_output)
        outputs.append(output.detach())
        for name, gradient in collect_gradients(chunk_inputs).items():
            if name in batched:
                expected[name][rows] = gradient
    expected["loss"] = torch.cat(outputs) if divisor is None else torch.stack(outputs).sum()
    return expected | {name: gradient.float() for name, gradient in collect_gradients(unbatched).items()}


def to_float64(tensor: Tensor) -> Tensor:
    """Return a floating-point `tensor` as a float64 leaf with the same `requires_grad`, and any other as it is."""
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def collect_gradients(inputs: dict[str, Tensor]) -> LossAndGradients:
    return {name: tensor.grad for name, tensor in inputs.items() if tensor.grad is not None}


def make_error_metric(value: float, limit: float) -> ErrorMetric:
    return ErrorMetric(value=value if math.isfinite(value) else None, limit=limit)


def compute_errors(
    actual: LossAndGradients, expected: LossAndGradients, dtype: torch.dtype, error_limits: Mapping[str, float] = {}
) -> dict[str, ErrorMetric]:
    """Return the relative error of `actual` for each key of `expected`.

    The "value" is None, which exceeds every limit, if `actual` lacks the key or the error is not finite.
    Each limit comes from `error_limits`, and defaults to the limit for inputs of `dtype`.
    """
    default_limit = reference.error_limit(dtype)
    return {
        name: make_error_metric(
            _compute_relative_error(actual[name], expected[name]) if name in actual else math.nan,
            error_limits.get(name, default_limit),
        )
        for name in sorted(expected, key=lambda name: name != "loss")
    }


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error, in chunks if full float64 copies would be large."""
    actual = actual.reshape(expected.shape)  # a wrong shape must raise, not broadcast
    if expected.numel() <= MAX_CHUNK_ELEMENT_COUNT:
        return reference.relative_error(actual, expected)
    chunks = [(actual[rows], expected[rows]) for rows in split_rows(len(expected), expected[0].numel())]
    norms = [expected_chunk.norm().item() for _, expected_chunk in chunks]
    error_norms = [reference.relative_error(*chunk) * norm for chunk, norm in zip(chunks, norms, strict=True)]
    return math.hypot(*error_norms) / math.hypot(*norms)


def compute_mining_error(actual: Tensor, expected: Tensor, normalized: bool = False) -> Tensor:
    """Return the relative error of the mined squared distances `actual` against the hardest, `expected`.

    If `normalized`, distances that differ by at most `NORMALIZATION_TOLERANCE` have error 0.
    """
    is_close = (actual.sqrt() - expected.sqrt()).abs() <= (NORMALIZATION_TOLERANCE if normalized else 0)
    return ((actual - expected).abs() / expected).where(~is_close, 0)


def are_within_limits(errors: dict[str, ErrorMetric]) -> bool:
    return all(map(is_within_limit, errors.values()))


def is_within_limit(error: ErrorMetric) -> bool:
    return error["value"] is not None and error["value"] <= error["limit"]
