"""Define a custom loss over all pairs of a labeled batch as one Triton function. See docs/pair-loss.md."""

import inspect
import typing
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.autograd.all_pairs import AllPairsCall, AllPairsLoss, PairOperators
from fusedloss.dispatch import get_fallback_reason
from fusedloss.flags import check_flag
from fusedloss.functional.checks import check_choice, check_number
from fusedloss.functional.labeled_batch import apply_batch_function, check_pairing
from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossSpec, AnchorSums, Pairs, Row, add_gradient, load_pairs
from fusedloss.kernels.common.math import INF, exp, hinge, log1p
from fusedloss.kernels.runtime.language import triton
from fusedloss.types import REDUCTIONS, Distance, Reduction

__all__ = ["INF", "AnchorSums", "PairLoss", "Pairs", "Row", "add_gradient", "exp", "hinge", "load_pairs", "log1p"]


class _NoOptions(NamedTuple):
    unused: bool = False  # a `NamedTuple` in a custom operator's schema needs at least one field


_NO_OPTIONS = _NoOptions()


def _check_record_type(name: str, record_type: Any, field_types: tuple[type, ...]) -> None:
    """Raise unless `record_type` is a nonempty `NamedTuple` class whose annotations are all in `field_types`."""
    fields = getattr(record_type, "_fields", ())
    if not (isinstance(record_type, type) and fields):
        raise TypeError(f"{name} is {record_type!r}, but must be a NamedTuple class with at least one field")
    for field in fields:
        if typing.get_type_hints(record_type).get(field) not in field_types:
            expected = " or ".join(field_type.__name__ for field_type in field_types)
            raise TypeError(f"{name}.{field} must be declared as {expected}")


def _check_record(name: str, value: Any, record_type: type) -> None:
    if not isinstance(value, record_type):
        raise TypeError(f"{name} is {value!r}, but must be a {record_type.__name__}, the class passed to PairLoss")


class PairLoss:
    """A differentiable loss built from a per-anchor loss function.

    Construct it once, outside any function that `torch.compile` traces. It has no eager fallback, so a call raises
    `RuntimeError` where the kernels cannot run. kernels/all_pairs/anchor_loss.py defines the interface of `rule`.

    Args:
        rule: the per-anchor loss function, a `triton.jit` function `(row, parameters, options, tile) -> AnchorSums`.
        parameters: a `NamedTuple` class of floats, which `rule` reads at run time.
        options: a `NamedTuple` class of bools, ints and strings, if `rule` has any. They are compile-time constants,
            so each combination of values compiles separate kernels.
    """

    def __init__(self, rule: triton.JITFunction, parameters: type, options: type = _NoOptions) -> None:
        if not isinstance(rule, triton.KernelInterface):
            raise TypeError(f"rule is {rule!r}, but must be a function decorated with triton.jit")
        if len(inspect.signature(rule.fn).parameters) != 4:
            raise TypeError(f"rule {rule.fn.__name__} must take four arguments: (row, parameters, options, tile)")
        _check_record_type("parameters", parameters, (float,))
        _check_record_type("options", options, (bool, int, str))
        self._name, self._parameters, self._options = rule.fn.__name__, parameters, options
        self._flag_names = [name for name, hint in typing.get_type_hints(options).items() if hint is bool]
        self._operators = PairOperators(AnchorLossSpec(rule, parameters, options, AnchorSums))

    def __call__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        parameters: Any,
        options: Any = _NO_OPTIONS,
        *,
        reduction: Reduction = "mean",
        distance: Distance = "euclidean",
        normalize: bool = False,
        ref_embeddings: Tensor | None = None,
        ref_labels: Tensor | None = None,
        ref_offset: int | None = None,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """Apply `rule` to each anchor, and reduce the results.

        `parameters` and `options` are instances of the classes passed to the constructor. The other arguments are as in
        `fusedloss.batch_all_triplet_loss`.

        Returns:
            In float32: for "sum", the sum of the anchors' `loss`; for "mean", that divided by the sum of their `terms`,
            or 0 if there are none; for "none", each anchor's `loss`, as `(B,)`.
        """
        pairing = check_pairing(embeddings, labels, distance, normalize, ref_embeddings, ref_labels, ref_offset, group)
        check_choice("reduction", reduction, REDUCTIONS)
        _check_record("parameters", parameters, self._parameters)
        _check_record("options", options, self._options)
        for name in self._flag_names:
            check_flag(name, getattr(options, name))
        numbers = [check_number(name, value) for name, value in zip(parameters._fields, parameters, strict=True)]
        if reason := get_fallback_reason(embeddings, ref_embeddings):
            raise RuntimeError(
                f"PairLoss(rule={self._name}) has no eager implementation, and its Triton kernel cannot run: {reason}"
            )

        call = AllPairsCall(self._operators, (self._parameters(*numbers), options), reduction)
        loss, _ = apply_batch_function(AllPairsLoss, pairing, call)
        return loss
