"""Digests of compiled code, which show that a change to the source left it unchanged.

Names and source locations are removed from Triton's IR, before the rest of the compiler sees them. Removing them from
the assembly is not sufficient: on AMD, the length of an assertion's file name affects the instructions.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler import make_backend
from triton.compiler.compiler import IRSource
from triton.runtime.cache import get_cache_manager, triton_key

from fusedloss.kernels.runtime.tools.offline import KernelVariant, Launch, get_compiler_stages, lower_variant

# Hashed with the assembly: the driver reads the first three, and ptxas the others.
_SETTINGS = "num_warps", "num_ctas", "shared", "enable_fp_fusion", "ptx_options"


def compute_digest(launches: Iterable[Launch], *, from_ir: bool = False) -> str:
    """Return a digest of the grid, assembly, warp count and shared memory of each of `launches`, in order.

    `from_ir` hashes the IR and the compiler's options instead, which is far faster. With one version of Triton, equal
    IR gives equal assembly; different IR may too.
    """
    hash_code = _hash_ir if from_ir else _hash_assembly
    return _hash_values([((*grid, 1, 1)[:3], hash_code(variant)) for variant, grid in launches])[:16]


def _hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@functools.cache
def _make_anonymous_ir(variant: KernelVariant) -> str:
    """Return the Triton IR of `variant`, without its kernel name and source locations."""
    module = lower_variant(variant, "ttir").module
    text = module.str_nodebug().replace(f"@{module.get_entry_func_name()}(", "@kernel(")
    return re.sub(r"(?m)^ *tt\.assert .*", r"\g<0> loc(unknown)", text)  # else it would report its line in `text`


@functools.cache
def _hash_ir(variant: KernelVariant) -> str:
    options = vars(variant.options) | {"extern_libs": None}  # paths inside Triton
    return _hash_values(_make_anonymous_ir(variant), options)


@functools.cache
def _hash_assembly(variant: KernelVariant) -> str:
    """Hash the assembly. Triton's cache stores it under the IR, so a renamed or moved kernel is not recompiled."""
    cache = get_cache_manager(_hash_values(triton_key(), get_cache_invalidating_env_vars(), _hash_ir(variant)))
    if not cache.get_file("assembly"):
        cache.put(_compile_to_assembly(variant, cache.put(_make_anonymous_ir(variant), "kernel.ttir")), "assembly")
    with open(cache.get_file("assembly")) as file:
        return _hash_values(file.read())


def _compile_to_assembly(variant: KernelVariant, ir_path: str) -> str:
    """Return a line with the values of `_SETTINGS`, followed by the assembly of the IR at `ir_path`."""
    context, metadata = ir.context(), {"target": variant.gpu, **vars(variant.options)}
    code = IRSource(ir_path, context, make_backend(variant.gpu)).module
    code.context = context
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        for stage in list(get_compiler_stages(variant).values())[1:-1]:
            code = stage(code, metadata)
    return f"{ {name: metadata.get(name) for name in _SETTINGS} }\n{code}"
