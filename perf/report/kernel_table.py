"""Compiles the kernels of a traced case, and formats their resource usage and digests."""

import math
import re
from collections import Counter

from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.kernels.runtime.tools.digest import compute_digest
from fusedloss.kernels.runtime.tools.offline import CompiledLaunch, KernelVariant, Launch, compile_variant
from fusedloss.perf.harness.inspection import CaseTrace
from fusedloss.perf.report.formatting import align_columns

_HEADER = "kernel", "launches", "programs", "warps", "registers", "spilled", "shared KiB", "digest", "tensor cores"
# Removed from instruction names, which leaves the informative parts: the shape and the types.
_INSTRUCTION_QUALIFIERS = re.compile(r"\.(?:mma_async|sync|aligned|row|col)\b")


def format_heading(target: str) -> str:
    hardware = TARGETS[target]
    return (
        f"{target}, with {hardware.num_sms} SMs and {hardware.shared_bytes >> 10} KiB of shared memory per program. "
        "No kernel runs.\n"
        "Kernels are those of one forward and backward pass. Registers and spilled bytes are per thread.\n"
        "`programs` is the largest grid. Instruction counts are static counts in the assembly."
    )


def format_digest_line(trace: CaseTrace, *, from_ir: bool) -> str:
    return f"{compute_digest(trace.launches, from_ir=from_ir)}  {trace.target:<6}  {trace.case.name}"


def format_kernel_table(trace: CaseTrace, *, from_ir: bool) -> str:
    """Return a table with one row for each kernel variant in `trace`. With `from_ir`, digests cover Triton's IR."""
    launches_by_variant: dict[KernelVariant, list[Launch]] = {}
    for launch in trace.launches:
        launches_by_variant.setdefault(launch.variant, []).append(launch)
    kernels = [(compile_variant(*launches[0]), launches) for launches in launches_by_variant.values()]
    rows = [_format_cells(kernel, launches, from_ir) for kernel, launches in kernels]
    lines = [trace.case.name, *align_columns([_HEADER, *rows], "<>>>>>><<")]
    if trace.case.options.get("varying"):
        lines.append("  These are the launches of one step at each batch size from this one to 16 rows fewer.")
    if trace.operators:
        lines.append(f"  PyTorch operators: {_format_counts(Counter(trace.operators))}.")
    max_shared_bytes = TARGETS[trace.target].shared_bytes
    if oversized_names := sorted({kernel.name for kernel, _ in kernels if kernel.shared_bytes > max_shared_bytes}):
        lines.append(f"  Too much shared memory to launch: {', '.join(oversized_names)}.")
    return "\n".join(lines)


def _format_cells(kernel: CompiledLaunch, launches: list[Launch], from_ir: bool) -> list[str]:
    max_program_count = max(math.prod(launch.grid) for launch in launches)
    counts = len(launches), max_program_count, kernel.binary.metadata.num_warps, kernel.registers, kernel.spilled_bytes
    instructions = _INSTRUCTION_QUALIFIERS.sub("", _format_counts(kernel.tensor_core_instructions))
    shared_kib = f"{kernel.shared_bytes / 1024:.1f}"
    return [kernel.name, *map(str, counts), shared_kib, compute_digest(launches, from_ir=from_ir)[:8], instructions]


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
