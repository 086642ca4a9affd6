"""Synthetic inputs that resemble a model's during training, because both speed and error depend on the values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.perf.harness.accuracy import split_rows

IGNORE_INDEX = -100


def make_classification_inputs(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return peaked logits that follow Zipf's law along dimension 1, and targets sampled from their softmax."""
    logits = torch.randn(shape, dtype=dtype).mul_(3)
    logits.movedim(1, -1).add_(_compute_zipf_logits(shape[1]).to(dtype))
    target = torch.cat([_sample_targets(logits[rows]) for rows in split_rows(len(logits), logits[0].numel())])
    return {"logits": logits.requires_grad_(), "target": target}


def make_language_model_inputs(shape: tuple[int, ...], dtype: torch.dtype, ignored: float = 0.0) -> dict[str, Tensor]:
    """Return hidden states and a head whose logits are peaked and follow Zipf's law, and targets sampled from them.

    `shape` is (tokens, hidden size, vocabulary size). The fraction `ignored` of the targets is `IGNORE_INDEX`.
    """
    token_count, hidden_size, vocabulary_size = shape
    if round(ignored * token_count) >= token_count:
        raise ValueError(f"ignored is {ignored}, but must be a fraction that leaves at least one non-ignored token")
    hidden = torch.randn(token_count, hidden_size, dtype=dtype)
    head = torch.randn(vocabulary_size, hidden_size, dtype=dtype).mul_(3.5 / hidden_size**0.5)
    # One constant feature acts as a bias, and encodes the class frequencies.
    hidden[:, 0] = 16
    head[:, 0] = _compute_zipf_logits(vocabulary_size) / 16
    target = torch.cat([_sample_targets(hidden[rows] @ head.T) for rows in split_rows(token_count, vocabulary_size)])
    target[torch.randperm(token_count)[: round(ignored * token_count)]] = IGNORE_INDEX
    return {"hidden": hidden.requires_grad_(), "head": head.requires_grad_(), "target": target}


def make_clustered_embeddings(
    row_count: int, dimension: int, dtype: torch.dtype, class_count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return unit-norm embeddings and their labels, for overlapping classes in random order."""
    class_count = get_class_count(row_count, class_count)
    labels = torch.randperm(row_count) % class_count
    embeddings = torch.randn(class_count, dimension)[labels] / 2 + torch.randn(row_count, dimension)
    return F.normalize(embeddings).to(dtype), labels


def get_class_count(row_count: int, class_count: int | None) -> int:
    """Return `class_count` or, if it is None, the count that gives about eight rows per class."""
    return class_count or max(2, row_count // 8)


def make_correlated_views(view_count: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    """Return `view_count` unit-norm matrices. Matching rows are as similar as two clustered rows of one class."""
    centers = torch.randn(shape) / 2
    return [F.normalize(centers + torch.randn(shape)).to(dtype).requires_grad_() for _ in range(view_count)]


def _compute_zipf_logits(class_count: int) -> Tensor:
    return 10 - torch.arange(1, class_count + 1).log()


def _sample_targets(logits: Tensor) -> Tensor:
    """Sample from the softmax over dimension 1 of `logits`, with the Gumbel-max trick."""
    return (logits - torch.empty_like(logits, dtype=torch.float32).exponential_().log()).argmax(1)
