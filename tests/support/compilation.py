"""Selects kernel variants for a GPU target, and compiles each only as far as a test's question requires.

Relative to a full compilation, Triton IR costs about 5%, and the size of shared memory about 25%.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import amd, nvidia

from fusedloss.kernels.common.matmul import MatmulTile
from fusedloss.kernels.runtime.tools.offline import (
    Launch,
    compile_variant,
    get_compiler_stages,
    lower_variant,
    record_launches,
)
from tests.support.large_calls import CALLS


def list_launches(call, target):
    """Return the launches of the `LossCall` `call` on `target`, without compiling them."""
    with record_launches(target, Launch) as launches:
        call.run()
    return launches


@functools.cache
def list_variants(call_name, target):
    """Return the distinct variants that `CALLS[call_name]` launches on `target`, in order."""
    return list(dict.fromkeys(launch.variant for launch in list_launches(CALLS[call_name](), target)))


def find_variants(call_name, target, *kernel_names):
    """Return the variants of `kernel_names` that a call launches. Each name must occur."""
    variants = [variant for variant in list_variants(call_name, target) if variant.source.name in kernel_names]
    assert {variant.source.name for variant in variants} == set(kernel_names)
    return variants


def select_new_variants(call_name, target, get_key):
    """Return the variants of a call whose `get_key(variant)` occurs neither earlier in it nor in an earlier call."""
    call_names, first_by_key = list(CALLS), {}
    for name in call_names[: call_names.index(call_name) + 1]:
        for variant in list_variants(name, target):
            first_by_key.setdefault(get_key(variant), (name, variant))
    return [variant for name, variant in first_by_key.values() if name == call_name]


def get_kernel_name(variant):
    return variant.source.name


def get_matmul_tile(variant):
    """Return the `MatmulTile` among the compile-time constants of `variant`, or None."""
    return next((value for value in variant.source.constants.values() if isinstance(value, MatmulTile)), None)


@functools.cache
def compile_binary(variant):
    """Return the `CompiledLaunch` of `variant`. Keep Triton's line information on: it affects register allocation."""
    return compile_variant(variant, grid=())


class GpuIr(NamedTuple):
    text: str
    shared_bytes: int


class _StopLowering(Exception):
    pass


@functools.cache
def lower_to_gpu_ir(variant):
    """Return the TritonGPU IR of `variant` and its shared memory, without the slow conversion to LLVM.

    The llir stage allocates shared memory before that conversion, so it is stopped where it would add the conversion.
    """
    module, metadata = lower_variant(variant, "ttgir")
    text = module.str_nodebug()

    def run_earlier_passes(pass_manager, *args):
        pass_manager.run(module, "allocate_shared_memory")
        raise _StopLowering

    passes = (amd if variant.gpu.backend == "hip" else nvidia).passes.ttgpuir
    with mock.patch.object(passes, "add_to_llvmir", run_earlier_passes), contextlib.suppress(_StopLowering):
        get_compiler_stages(variant)["llir"](module, metadata)
    return GpuIr(text, module.get_int_attr("ttg.shared"))


def find_matmul_loop_spills(binary):
    """Return the spill instructions that run in every K step of a matmul of `binary`, compiled for sm_90.

    These are in the innermost loop around a tensor-core instruction, and no forward branch in that loop skips them.
    In a flattened loop, such a branch skips the epilogue.
    """
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # Triton 3.6's own listing stops at 4096 instructions
        file.write(binary.binary.asm["cubin"])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    instructions = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    matches = {address: re.search(r"BRA.* (0x\w+)", text) for address, text in instructions.items()}
    branches = [(address, int(match[1], 16)) for address, match in matches.items() if match]
    spills = set()
    for matmul in (address for address, text in instructions.items() if "GMMA" in text):
        # An unconditional backward branch only returns from a wait that was moved out of line.
        loops = [(end, start) for end, start in branches if start <= matmul < end and instructions[end].startswith("@")]
        end, start = min(loops, default=(0, 0))
        skipped = [range(source, target) for source, target in branches if start <= source < target <= end]
        skipped = [addresses for addresses in skipped if matmul not in addresses]
        spills |= {
            instructions[address]
            for address in range(start, end, 16)
            if re.search("STL|LDL", instructions[address]) and not any(address in each for each in skipped)
        }
    return spills
