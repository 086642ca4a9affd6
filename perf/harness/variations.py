"""Builds a case's problem, and adds what all cases share: strides, a varying batch, a loss scale, compiled variants."""

from typing import Literal

import torch
from torch import Tensor

from fusedloss.perf.harness.case import COMPILED, FUSEDLOSS, TUNED, BenchmarkProblem, Case, Contender

StridedLayout = Literal["rows", "columns"]
COMMON_OPTIONS = {"strided": StridedLayout, "varying": bool}


def build_problem(case: Case, device: torch.device) -> BenchmarkProblem:
    """Call the builder of `case` on `device` with a fixed seed, then apply `COMMON_OPTIONS`."""
    builder_options = {key: value for key, value in case.options.items() if key not in COMMON_OPTIONS}
    torch.manual_seed(0)
    with device:  # limited to the builder, because a default device slows every PyTorch call
        problem = case.build(case.shape, case.dtype, **builder_options)

    batched_inputs = [tensor for name, tensor in problem.inputs.items() if name not in problem.unbatched_inputs]
    if not batched_inputs and len(builder_options) < len(case.options):
        raise ValueError(
            f"{case.loss} has no batch among its inputs, so it takes neither {' nor '.join(COMMON_OPTIONS)}"
        )
    if layout := case.options.get("strided"):
        for tensor in batched_inputs:
            tensor.data = _make_strided(tensor.detach(), layout)
    if case.dtype == torch.float16 and "upstream" not in builder_options and batched_inputs:
        # The gradients of a mean would underflow. The scale is the term count, rounded down to a power of two.
        term_count = problem.term_count or len(batched_inputs[0])
        problem = problem._replace(loss_scale=2.0 ** (term_count.bit_length() - 1))
    return problem._replace(
        contenders=_add_compiled_contenders(problem.contenders), has_varying_batch=case.options.get("varying", False)
    )


def _make_strided(tensor: Tensor, layout: StridedLayout) -> Tensor:
    """Return a copy of `tensor` as a misaligned slice of wider rows ("rows") or with column stride 2 ("columns")."""
    *leading_sizes, column_count = tensor.shape
    if layout == "rows":
        return tensor.new_zeros(*leading_sizes, column_count + 3)[..., 1:-2].copy_(tensor)
    return tensor.new_zeros(*leading_sizes, 2 * column_count)[..., ::2].copy_(tensor)


def _add_compiled_contenders(contenders: dict[str, Contender]) -> dict[str, Contender]:
    """Return `contenders` plus `COMPILED` and `TUNED`, each placed after the other variants of its library.

    Both are added only if `contenders` has a torch.compile entry.
    """
    compiled_contenders = {}
    if fastest := contenders.get("torch.compile-best", contenders.get("torch.compile")):
        compiled_contenders[COMPILED] = contenders[FUSEDLOSS]._replace(is_compiled=True)
        compiled_contenders[TUNED] = fastest._replace(compile_mode="max-autotune-no-cudagraphs")
    name_prefixes = [name.partition("-")[0] for name in contenders]
    all_contenders = contenders | compiled_contenders
    return dict(sorted(all_contenders.items(), key=lambda item: name_prefixes.index(item[0].partition("-")[0])))
