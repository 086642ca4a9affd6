"""Skips the interpreter's work in tests that measure only a call's allocations."""

from unittest import mock

from fusedloss.kernels.runtime import launch


def skip_interpreted_kernels():
    """Return a context in which launches on CPU tensors do nothing. Kernels on a GPU still run.

    Unlike `intercept_launches`, it leaves launch replay enabled, whose recording extends the lifetime of buffers.
    """
    return mock.patch.object(launch, "run_on_cpu", lambda *launch_arguments: None)
