"""Converts a module's attributes to arguments for the kernels. Users may change them, so every call reads them."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from pytorch_metric_learning import distances, reducers
from torch import Tensor

from fusedloss.dispatch import get_fallback_reason
from fusedloss.integrations.pytorch_metric_learning._migration import BatchMeanReducer
from fusedloss.types import Distance

_REDUCTIONS = {
    reducers.MeanReducer: "mean",
    reducers.AvgNonZeroReducer: "mean_nonzero",
    reducers.SumReducer: "sum",
    BatchMeanReducer: "batch_mean",  # not a kernel reduction: _pair_losses.py divides a sum by the batch size
}
_OVERRIDABLE_PREFIXES = ("__", "forward", "extra_repr", "default_")  # of methods that define no formula


class NotFused(Exception):
    """The library's implementation must run this call. The message completes "because ..."."""


def require(condition: object, reason: str) -> None:
    """Raise `NotFused(reason)` unless `condition` is true."""
    if not condition:
        raise NotFused(reason)


def require_fusable(module: Any, embeddings: Tensor, ref_emb: Tensor | None, kwargs: Mapping[str, Any]) -> None:
    """Raise `NotFused` unless the conditions common to all losses and miners hold. `kwargs` are `forward`'s."""
    if reason := get_fallback_reason(embeddings, ref_emb):
        raise NotFused(reason)
    for name, value in kwargs.items():
        require(value is None, f"it was given {name}")
    for name in "embedding_regularizer", "weight_regularizer":
        require(getattr(module, name, None) is None, f"its {name} is set")
    _require_no_overrides(type(module))


def _require_no_overrides(cls: type) -> None:
    """Raise `NotFused` if `cls` is a user's subclass that overrides a formula, which the kernels would ignore."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith(("fusedloss.", "pytorch_metric_learning."))]
    if cls is bases[0]:
        return
    for name in {name for base in bases for name, value in vars(base).items() if callable(value)}:
        is_inherited = getattr(cls, name) is getattr(bases[0], name)
        require(is_inherited or name.startswith(_OVERRIDABLE_PREFIXES), f"it overrides {name}")


def get_number(module: Any, name: str, minimum: float = -math.inf) -> float:
    """Return the attribute `name` of `module`. Raise `NotFused` unless it is a finite number of at least `minimum`."""
    value = getattr(module, name)
    require(isinstance(value, (float, int, numbers.Real)), f"its {name} is not a Python number")
    require(minimum <= value and -math.inf < value < math.inf, f"its {name} is out of the kernels' range")
    return float(value)


def get_positive_number(module: Any, name: str) -> float:
    value = get_number(module, name)
    require(value > 0, f"its {name} is not positive")
    return value


def get_temperature(module: Any, embeddings: Tensor) -> float | Tensor:
    """Return `module.temperature` as a float, or as a float32 scalar on the device of `embeddings`."""
    if not isinstance(module.temperature, Tensor):
        return get_positive_number(module, "temperature")
    require(module.temperature.numel() == 1, "its temperature has more than one element")
    return module.temperature.to(embeddings.device).float().reshape(())


def get_distance(module: Any) -> tuple[Distance, bool]:
    """Return the kernels' `distance` and `normalize` arguments for `module.distance`, or raise `NotFused`."""
    distance = module.distance
    if type(distance) is distances.LpDistance and distance.p == 2 and distance.power in (1, 2):
        return "euclidean" if distance.power == 1 else "squared", bool(distance.normalize_embeddings)
    require(_is_cosine(distance), "its distance is not Euclidean, squared Euclidean or cosine")
    return "cosine", True


def get_margin_distances(module: Any) -> tuple[float, float]:
    """Return `module.pos_margin` and `module.neg_margin` as distances. With a cosine, they are similarities."""
    pos_margin, neg_margin = get_number(module, "pos_margin"), get_number(module, "neg_margin")
    return (1 - pos_margin, 1 - neg_margin) if _is_cosine(module.distance) else (pos_margin, neg_margin)


def require_cosine(module: Any) -> None:
    require(_is_cosine(module.distance), "its distance is not CosineSimilarity")


def _is_cosine(distance: Any) -> bool:
    is_dot_product = type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity)
    return is_dot_product and distance.normalize_embeddings and distance.p == 2 and distance.power == 1


def get_reduction(module: Any, term_names: Sequence[str] = ("loss",)) -> Any:
    """Return the reduction that `module.reducer` applies to `term_names`, the keys of the loss's `LossDict`.

    Raise `NotFused` if a term's reducer has no equivalent in `_REDUCTIONS`, or if the terms' reductions differ.
    """
    reducer = module.reducer
    if type(reducer) is not reducers.MultipleReducers:
        return _convert_to_reduction(reducer)
    first, *others = [_convert_to_reduction(reducer.reducer_for(name)) for name in term_names]
    require(all(reduction == first for reduction in others), "the terms of its loss have different reducers")
    return first


def _convert_to_reduction(reducer: Any) -> str:
    require(type(reducer) in _REDUCTIONS, f"its reducer is {type(reducer).__name__}")
    require(getattr(reducer, "low", 0) == 0 and getattr(reducer, "high", None) is None, "its reducer has a threshold")
    return _REDUCTIONS[type(reducer)]
