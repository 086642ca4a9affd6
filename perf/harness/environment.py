"""Describes the conditions of a run (GPU, versions, commit), without anything that identifies the machine."""

import contextlib
import importlib.metadata
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from fusedloss.kernels.runtime.hardware import Hardware, get_hardware
from fusedloss.perf.results import Environment, Gpu, Run, get_method

DISTRIBUTIONS = (
    "fusedloss",
    "torch",
    "triton",
    "numpy",
    "apache-tvm-ffi",
    "cut-cross-entropy",
    "liger-kernel",
    "nvidia-cutlass-dsl",
    "pytorch-metric-learning",
    "quack-kernels",
    "sentence-transformers",
    "torchvision",
    "transformers",
    "trl",
)


def describe_environment(device: torch.device, commit: str | None = None) -> Environment:
    """Describe `device` and the installed packages. `commit` overrides the commit that git reports."""
    versions = {"python": platform.python_version()}
    for name in DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return Environment(
        gpu=_describe_gpu(device) if device.type == "cuda" else None,
        versions=versions,
        commit=commit or _get_commit(),
        float32_matmul_precision=torch.get_float32_matmul_precision(),
    )


def get_device_hardware(device: torch.device) -> Hardware:
    return get_hardware(torch.empty(0, device=device))


def get_gpu_name(run: Run) -> str:
    gpu = run["environment"]["gpu"]
    return gpu["name"] if gpu else "no GPU"


def list_differences(old: Run, new: Run) -> list[str]:
    """Return one phrase for each condition that differs between the runs `old` and `new`."""
    old_conditions, new_conditions = _get_conditions(old), _get_conditions(new)
    pairs = {
        key: (old_conditions.get(key, "none"), new_conditions.get(key, "none"))
        for key in old_conditions | new_conditions
    }
    return [
        f"{key}: {old_value} against {new_value}"
        for key, (old_value, new_value) in pairs.items()
        if old_value != new_value
    ]


def _get_conditions(run: Run) -> dict[str, object]:
    environment = run["environment"]
    return {
        "GPU": get_gpu_name(run),
        "method": get_method(run),
        "rounds": run["rounds"],
        "commit": environment["commit"],
        "float32 matmul precision": environment["float32_matmul_precision"],
        **environment["versions"],
    }


def _describe_gpu(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Gpu(
        name=properties.name,
        capability=f"{properties.major}.{properties.minor}",
        memory_bytes=properties.total_memory,
        runtime=runtime,
    )


def _get_commit() -> str | None:
    root = Path(__file__).resolve().parents[2]
    # An installed copy may be inside another project's checkout, which git would find in a parent directory.
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout.strip() or None
