"""Records what fusedloss would launch for a case on a named GPU, without running it."""

from typing import NamedTuple

import torch

from fusedloss.kernels.runtime.tools.offline import Launch, record_launches
from fusedloss.perf.harness import variations
from fusedloss.perf.harness.case import FUSEDLOSS, Case
from fusedloss.perf.harness.fallback_guard import forbid_eager_fallback
from fusedloss.perf.harness.forward_backward import ForwardBackward
from fusedloss.perf.harness.shape_only import enter_shape_only_mode


class CaseTrace(NamedTuple):
    case: Case
    target: str  # a key of `TARGETS`
    launches: list[Launch]
    operators: list[str]  # PyTorch operators, except views and allocations


def trace_case(case: Case, target: str) -> CaseTrace:
    """Record one forward and backward pass of `case` on `target`, or one per warm-up size if its batch size varies."""
    with forbid_eager_fallback(), enter_shape_only_mode(case) as mode, record_launches(target, Launch) as launches:
        problem = variations.build_problem(case, torch.device("cpu"))
        steps = ForwardBackward(problem.contenders[FUSEDLOSS], problem).prepare_step_per_batch_size()
        mode.operators.clear()
        for step in steps:
            step()
    return CaseTrace(case, target, launches, mode.operators)
