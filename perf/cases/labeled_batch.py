"""A labeled batch with an optional memory bank, as the inputs of a case."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedloss.perf.cases.inputs import make_clustered_embeddings

BANK_INPUTS = "ref_embeddings", "ref_labels"


def make_labeled_batch(
    shape: tuple[int, ...], dtype: torch.dtype, ref_count: int, class_count: int | None
) -> dict[str, Tensor]:
    """Return `embeddings` of `shape` and their `labels`, plus a memory bank if `ref_count` is not 0."""
    batch_size, dimension = shape
    embeddings, labels = make_clustered_embeddings(batch_size + ref_count, dimension, dtype, class_count)
    bank = dict(zip(BANK_INPUTS, (embeddings[batch_size:], labels[batch_size:]), strict=True)) if ref_count else {}
    return {"embeddings": embeddings[:batch_size], "labels": labels[:batch_size], **bank}


def accept_positional_bank(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return `function` with `options` bound, taking the memory bank positionally, as a contender receives it."""

    def call_with_keywords(
        embeddings: Tensor, labels: Tensor, ref_embeddings: Tensor | None = None, ref_labels: Tensor | None = None
    ) -> Any:
        return function(embeddings, labels, ref_embeddings=ref_embeddings, ref_labels=ref_labels, **options)

    return call_with_keywords


def detach_to_float64(inputs: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.detach().double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
