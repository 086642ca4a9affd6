"""Records the launches that a call would make on a named GPU, and compiles them, on a machine without that GPU."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches

_TENSOR_CORE_INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)[\w.:]*")


@dataclasses.dataclass(frozen=True)
class KernelVariant:
    """A kernel as Triton specializes it on a launch's arguments. Equal variants compile to one binary."""

    gpu: GPUTarget
    options: Any
    source_hash: str
    source: ASTSource = dataclasses.field(compare=False)


class Launch(NamedTuple):
    variant: KernelVariant
    grid: tuple[int, ...]


class LoweredKernel(NamedTuple):
    module: Any  # an MLIR module up to ttgir, and text from llir on
    metadata: dict[str, Any]  # from llir on, "shared" is the shared memory in bytes


class CompiledLaunch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    shared_bytes: int
    registers: int
    spilled_bytes: int
    assembly: str  # PTX or AMDGCN
    binary: CompiledKernel

    @property
    def tensor_core_instructions(self) -> Counter[str]:
        """The number of occurrences of each tensor-core instruction in the assembly."""
        return Counter(_TENSOR_CORE_INSTRUCTION.findall(self.assembly))


@contextlib.contextmanager
def record_launches[Entry](
    target: str, make_entry: Callable[[KernelVariant, tuple[int, ...]], Entry]
) -> Iterator[list[Entry]]:
    """Yield a list that receives `make_entry(variant, grid)` for each launch on `target`, a key of `TARGETS`.

    No kernel runs, so outputs are uninitialized.
    """
    hardware = TARGETS[target]
    gpu = GPUTarget(hardware.backend, hardware.arch, 64 if hardware.backend == "hip" else 32)
    entries: list[Entry] = []

    def record_launch(
        kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        entries.append(make_entry(_specialize(gpu, kernel, args, {"debug": kernel.debug, **options}), grid))

    # On a GPU, backward would run on another thread, whose launches are not intercepted and would really run.
    with (
        override_hardware(hardware),
        intercept_launches(record_launch),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield entries


def compile_launches(target: str) -> contextlib.AbstractContextManager[list[CompiledLaunch]]:
    """Yield a list of the launches, compiled for `target`. No kernel runs, so outputs are uninitialized."""
    return record_launches(target, compile_variant)


def compile_variant(variant: KernelVariant, grid: tuple[int, ...]) -> CompiledLaunch:
    """Compile `variant` to a binary, through Triton's cache, and read its resource usage."""
    binary = triton.compile(variant.source, target=variant.gpu, options=vars(variant.options))
    is_amd = variant.gpu.backend == "hip"
    assembly = binary.asm["amdgcn" if is_amd else "ptx"]
    registers, spilled = _read_amd_usage(assembly) if is_amd else _read_nvidia_usage(binary.asm["cubin"])
    return CompiledLaunch(variant.source.name, grid, binary.metadata.shared, registers, spilled, assembly, binary)


def get_compiler_stages(variant: KernelVariant) -> dict[str, Any]:
    """Return the compiler's stages in order, by the name of their output: ttir, ttgir, llir, assembly and binary."""
    stages: dict[str, Any] = {}
    make_backend(variant.gpu).add_stages(stages, variant.options, variant.source.language)
    return stages


def lower_variant(variant: KernelVariant, last_stage: str) -> LoweredKernel:
    """Run the compiler's stages up to and including `last_stage`, without Triton's cache."""
    backend, context = make_backend(variant.gpu), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(variant.options), backend.get_module_map()
    module = variant.source.make_ir(variant.gpu, variant.options, *hooks, context)
    metadata = {"target": variant.gpu, **vars(variant.options)}
    for name, run_stage in get_compiler_stages(variant).items():
        module = run_stage(module, metadata)
        if name == last_stage:
            return LoweredKernel(module, metadata)
    raise ValueError(f"last_stage is {last_stage!r}, which is not a compiler stage for {variant.gpu.backend}")


@functools.cache
def make_argument_binder(gpu: GPUTarget, kernel: JITFunction) -> Callable[..., Any]:
    """Return Triton's function from a launch's arguments to (bound arguments, specialization, options)."""
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(gpu))


def _specialize(gpu: GPUTarget, kernel: JITFunction, args: tuple[Any, ...], options: dict[str, Any]) -> KernelVariant:
    """Specialize `kernel` on `args` and `options`, as a real launch does."""
    bound = make_argument_binder(gpu, kernel)(*args, **options)
    parsed_options, *specialization = kernel._pack_args(make_backend(gpu), options, *bound)
    source = ASTSource(kernel, *specialization)
    return KernelVariant(gpu, parsed_options, source.hash(), source)


def _read_amd_usage(assembly: str) -> list[int]:
    """Return the register count and the spilled bytes."""
    return _parse_labeled_integers(assembly, r"\.vgpr_count", r"\.private_segment_fixed_size")


@functools.lru_cache(64)  # a loop launches one binary many times
def _read_nvidia_usage(cubin: bytes) -> list[int]:
    """Return the register count and the spilled bytes."""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return _parse_labeled_integers(report, "REG", "STACK")


def _parse_labeled_integers(report: str, *labels: str) -> list[int]:
    return [int(re.findall(label + r":\s*(\d+)", report)[0]) for label in labels]
