"""Assembles the usual problem: fusedloss against a short PyTorch implementation, eager and compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import fusedloss
from fusedloss import reference
from fusedloss.perf.harness import accuracy
from fusedloss.perf.harness.case import FUSEDLOSS, MODULE, BenchmarkProblem, Contender, LossAndGradients, LowerBound

METRIC_LEARNING_PEER = "pytorch-metric-learning"


def make_fusedloss_contenders(loss_name: str, make_module: Callable[..., Any], **options: Any) -> dict[str, Contender]:
    """Return contenders for the fusedloss function `loss_name` and for its module, both with `options`."""
    return {
        FUSEDLOSS: Contender(partial(getattr(fusedloss, loss_name), **options)),
        MODULE: Contender(make_module(**options)),
    }


def make_problem(
    loss_name: str,
    make_module: Callable[..., Any],
    inputs: dict[str, Tensor],
    eager_loss: Callable[..., Tensor],
    lower_bound: LowerBound,
    **options: Any,
) -> BenchmarkProblem:
    """Return a problem that compares fusedloss with `eager_loss`, both uncompiled and compiled.

    `loss_name` names a function in `fusedloss` and in `fusedloss.reference`. Both take `options`, as does
    `make_module`.
    """
    contenders = make_fusedloss_contenders(loss_name, make_module, **options) | {
        "eager": Contender(eager_loss),
        "torch.compile": Contender(eager_loss, is_compiled=True),
    }

    def compute_expected() -> LossAndGradients:
        float64_inputs = {name: accuracy.to_float64(tensor) for name, tensor in inputs.items()}
        loss = getattr(reference, loss_name)(*float64_inputs.values(), **options)
        loss.backward()
        return {"loss": loss.detach()} | accuracy.collect_gradients(float64_inputs)

    return BenchmarkProblem(inputs, contenders, lower_bound, compute_expected)


def use_chunked_reference(problem: BenchmarkProblem, loss_name: str, term_count: int) -> BenchmarkProblem:
    """Return `problem` with its expected result, a mean over `term_count` terms, computed in chunks of rows."""
    elements_per_row = next(iter(problem.inputs.values()))[0].numel()
    reference_fn = partial(getattr(reference, loss_name), reduction="none")
    return problem._replace(
        compute_expected=partial(
            accuracy.compute_expected_in_chunks, reference_fn, problem.inputs, elements_per_row, divisor=term_count
        ),
        term_count=term_count,
    )
