"""The records that describe a benchmark case: its inputs, contenders, lower bound and reference result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedloss.perf.results import ErrorMetric

# Contender names, as they appear in result files. The suffix "-best" marks a library's faster, non-default usage.
FLOOR = "floor"  # the lower bound
# fusedloss's function, its `nn.Module`, and the function under torch.compile.
FUSEDLOSS, MODULE, COMPILED = "fusedloss", "fusedloss-module", "fusedloss-compiled"
TUNED = "torch.compile-tuned"  # with max-autotune
OPT_IN_CONTENDERS = MODULE, COMPILED, TUNED  # run only if a glob selects them

Step = Callable[[], object]
LossAndGradients = dict[str, Tensor]
"""Maps "loss" to the output, and the name of each input to the gradient with respect to that input."""
AccuracyCheck = Callable[[LossAndGradients], dict[str, ErrorMetric]]


def is_fusedloss(contender: str) -> bool:
    return contender.partition("-")[0] == FUSEDLOSS


def get_base_name(contender: str) -> str:
    """Return the name `contender` without its variant suffix: "liger" for "liger-best"."""
    return contender.removesuffix("-best").removesuffix("-tuned")


class Contender(NamedTuple):
    """One implementation of a loss.

    A peer is an implementation that fusedloss is compared with: PyTorch's or a third party's. It imports its library
    inside `loss`, so that a missing library only gives its row the status "missing".
    """

    loss: Callable[..., Any]  # called with the problem's inputs, in order
    is_compiled: bool = False  # wrap `loss` in torch.compile
    compile_mode: str | None = None  # the `mode` argument of torch.compile
    overwrites_inputs: bool = False
    check: AccuracyCheck | None = None  # overrides the problem's accuracy check
    configs: Sequence[Mapping[str, Any]] = ()  # alternative keyword arguments for `loss`; the fastest is timed
    get_variant: Callable[[], str] | None = None  # names the implementation or configuration that runs


class LowerBound(NamedTuple):
    """The minimum work that a loss needs, as library calls. It is timed as the row `FLOOR`."""

    description: str
    prepare: Callable[..., Step]  # takes the problem's inputs in order, and returns the step to time


class BenchmarkProblem(NamedTuple):
    """A built case: its tensors, and the functions to run on them."""

    inputs: dict[str, Tensor]  # backward computes the gradients of those with `requires_grad`
    contenders: dict[str, Contender]
    lower_bound: LowerBound
    compute_expected: Callable[[], LossAndGradients]
    grad_output: Tensor | None = None  # None means 1
    note: str | None = None  # printed below the case's table
    unbatched_inputs: tuple[str, ...] = ()  # the inputs whose dimension 0 is not the batch
    error_limits: Mapping[str, float] = {}  # by key of the expected result; the default depends on the dtype
    check: AccuracyCheck | None = None  # overrides the comparison with `compute_expected()`
    term_count: int | None = None  # the divisor of the loss, such as 1 for a sum; None means the number of rows
    loss_scale: float = 1.0  # multiplies `grad_output`; gradients are unscaled before they are checked
    has_varying_batch: bool = False  # each timed step uses a random number of rows


@dataclass(frozen=True)
class Case:
    """The specification of a problem.

    `build(shape, dtype, **options)` allocates on the default device. It reads no tensor values, so that it also runs in
    `ShapeOnlyMode`.
    """

    build: Callable[..., BenchmarkProblem]
    shape: tuple[int, ...]
    dtype: torch.dtype
    options: Mapping[str, Any]  # the options of `build`, and `variations.COMMON_OPTIONS`
    contenders: tuple[str, ...] = ()  # default globs for `--contenders`; empty selects all but `OPT_IN_CONTENDERS`

    @property
    def loss(self) -> str:
        return self.build.__name__

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        return format_case_name(self.loss, self.shape, self.dtype_name, self.options)


def format_case_name(loss: str, shape: tuple[Any, ...], dtype: str, options: Mapping[str, Any]) -> str:
    """Return a name such as `cross_entropy/8192x32000/bfloat16/reduction=none`.

    Results of different runs are matched by this name, so its format must not change.
    """
    option_texts = [key if value is True else f"{key}={value}" for key, value in sorted(options.items())]
    return "/".join([loss, "x".join(map(str, shape)), dtype, *option_texts])
