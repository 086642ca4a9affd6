"""A family of losses: the axes of its shapes, and the cases that each of its losses runs."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from fusedloss.perf.harness.case import BenchmarkProblem

Builder = Callable[..., BenchmarkProblem]
"""A function that has the name of its loss, and is called as `build(shape, dtype, **options)`.

Its keyword-only parameters are the options that a case name may set. Their annotations determine how values are parsed.
"""
CaseGroup = Literal["standard", "cpu", "small_calls", "sweep"]


class CaseNames(NamedTuple):
    """Case names without the loss, such as "256,4096x512/float32/classes=2". Commas denote a series."""

    standard: Sequence[str] = ()  # a default run on a GPU
    cpu: Sequence[str] = ()  # a default run in the interpreter
    small_calls: Sequence[str] = ()  # the preset small-calls
    sweep: Sequence[str] = ()  # the preset sweep


class Family:
    def __init__(self, axes: tuple[str, ...], **cases: Sequence[str]) -> None:
        """`axes` names the sizes of a shape, and a final "..." allows more sizes.

        `cases` has the fields of `CaseNames`, and applies to every loss of the family.
        """
        self.axes, self._shared_cases = axes, CaseNames(**cases)
        self.builders: dict[str, Builder] = {}
        self._cases_by_loss: dict[str, CaseNames] = {}

    def add(self, **cases: Sequence[str]) -> Callable[[Builder], Builder]:
        """Return a decorator that registers a builder. Its loss runs `cases` in addition to the family's."""

        def register_builder(build: Builder) -> Builder:
            self.builders[build.__name__], self._cases_by_loss[build.__name__] = build, CaseNames(**cases)
            return build

        return register_builder

    def list_case_names(self, group: CaseGroup) -> list[str]:
        shared_names = [f"{loss}/{name}" for loss in self.builders for name in getattr(self._shared_cases, group)]
        per_loss_names = [
            f"{loss}/{name}" for loss, cases in self._cases_by_loss.items() for name in getattr(cases, group)
        ]
        return shared_names + per_loss_names
