"""Finds the kernels of fusedloss."""

import importlib
from pathlib import Path

import triton

ROOT = Path(__file__).resolve().parents[2]


def find_kernels():
    """Return the set of launchable jit functions: those whose names end in `_kernel`."""
    paths = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "kernels").rglob("*.py"))
    modules = (
        importlib.import_module(".".join(("fusedloss", *path.parts)).removesuffix(".__init__")) for path in paths
    )
    values = (value for module in modules for value in vars(module).values())
    return {value for value in values if isinstance(value, triton.JITFunction) and value.__name__.endswith("_kernel")}
