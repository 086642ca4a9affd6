"""The compiler caches that a run owns. The user's own caches are neither read nor modified."""

from pathlib import Path

CACHE_DIRECTORY_NAME = "fusedloss-perf-cache"
_AUTOTUNE_RESULT_GLOBS = "*.best_config", "*.autotune.json"  # Inductor's; Triton's and Quack's


def get_cache_directory(output_directory: Path) -> Path:
    return output_directory.resolve() / CACHE_DIRECTORY_NAME


def make_environment(output_directory: Path) -> dict[str, str]:
    """Return the environment variables of a child process that uses the caches in `output_directory`."""
    cache_directory = get_cache_directory(output_directory)
    return {
        "TRITON_CACHE_DIR": str(cache_directory / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / "inductor"),
        "QUACK_CACHE_DIR": str(cache_directory / "quack"),
        # Each process would otherwise start one compiler process and one thread for each core.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        # `torch.cuda.is_available()` would otherwise initialize CUDA, after which a process cannot fork workers.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


def discard_autotune_results(output_directory: Path) -> None:
    """Delete the configurations that autotuners chose, and keep the compiled kernels."""
    for glob in _AUTOTUNE_RESULT_GLOBS:
        for path in list(get_cache_directory(output_directory).rglob(glob)):
            path.unlink()
