"""Runs the GPU launch path on a machine without a GPU.

After `install`, kernels on CPU tensors go through Triton's JIT and launcher into a stub of the CUDA driver, libcuda.c,
which runs nothing. Outputs are uninitialized, but the host does the same work as for a GPU. Requires gcc, as Triton
does.
"""

import ctypes
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia import driver as nvidia

from fusedloss.kernels.runtime import launch
from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware

# Captures a parameter's bit width and, for an array, its length.
_PTX_PARAMETER = re.compile(r"\.param .*?\.[busf](\d+) [^,\[)]*(?:\[(\d+)\])?")
_process_resources: list[Any] = []  # kept alive, because collecting them would undo `install`


_LAUNCH_HEADER_BYTES = 56  # `header` in cuLaunchKernelEx


class DriverLaunch(NamedTuple):
    """The arguments of a launch, as the driver received them."""

    kernel_hash: str
    configuration: bytes  # the grid, the threads, the shared memory, the stream and the number of launch attributes
    parameters: list[bytes]


class StubDriver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._kernels: dict[int, tuple[str, list[int]]] = {}  # handle -> (hash, bytes per parameter)

    @property
    def launch_count(self) -> int:
        """The number of launches so far, in all threads."""
        return self._library.stub_get_launch_count()

    def pop_last_launch(self) -> DriverLaunch:
        """Return the last launch of the calling thread. Each launch can be returned only once."""
        buffer = ctypes.create_string_buffer(8192)
        kernel_hash, sizes = self._kernels[self._library.stub_pop_last_launch(buffer)]
        recorded_bytes = iter(buffer.raw)
        configuration, *parameters = (
            bytes(next(recorded_bytes) for _ in range(size)) for size in (_LAUNCH_HEADER_BYTES, *sizes)
        )
        return DriverLaunch(kernel_hash, configuration, parameters)

    def register_kernel(self, module: int, function: int, name: str, files: dict[str, str], kernel_hash: str) -> None:
        """Pass the parameter sizes of a loaded kernel to the stub. The real driver reads them from the binary."""
        assembly = next(Path(path) for file, path in files.items() if file.endswith(".ptx")).read_text()
        signature = assembly.partition(".entry")[2].partition(")")[0]
        sizes = [max(1, int(bits) // 8) * int(length or 1) for bits, length in _PTX_PARAMETER.findall(signature)]
        self._kernels[function] = kernel_hash, sizes
        self._library.stub_set_parameters(ctypes.c_long(function), len(sizes), (ctypes.c_int * len(sizes))(*sizes))


def install(target: str) -> StubDriver:
    """Install the stub driver for `target`, an NVIDIA entry of `TARGETS`. Call it once: it cannot be undone."""
    hardware = TARGETS[target]
    if hardware.backend != "cuda":
        raise ValueError(f"target is {target}, but the stub driver supports only NVIDIA targets")
    directory = tempfile.TemporaryDirectory()
    library = _load_stub(Path(directory.name))
    library.stub_set_gpu(hardware.arch, hardware.num_sms, hardware.shared_bytes)
    stub, hardware_override = StubDriver(library), override_hardware(hardware)
    hardware_override.__enter__()
    _process_resources.extend((directory, hardware_override))

    warnings.filterwarnings("ignore", "CUDA initialization")  # autograd asks the stub for its GPUs
    triton.knobs.nvidia.libcuda_path = directory.name
    triton.knobs.runtime.kernel_load_end_hook.add(stub.register_kernel)
    driver = nvidia.CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: divmod(int(hardware.arch), 10)
    triton.runtime.driver.set_active(driver)
    launch.run_on_cpu = lambda kernel, grid, args, options: kernel[grid](*args, **options)
    return stub


def _load_stub(directory: Path) -> ctypes.CDLL:
    """Compile libcuda.c into `directory` and load it."""
    source, library_path = Path(__file__).with_name("libcuda.c"), directory / "libcuda.so.1"
    headers = Path(nvidia.__file__).with_name("include")
    flags = "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library_path.name}"
    subprocess.run(["gcc", *flags, "-I", headers, "-o", library_path, source], check=True)
    library = ctypes.CDLL(str(library_path), ctypes.RTLD_GLOBAL)
    if ctypes.CDLL(library_path.name)._handle != library._handle:  # Triton finds the driver by this name
        raise RuntimeError("this process has already loaded a CUDA driver, so the stub cannot replace it")
    library.stub_get_launch_count.restype = ctypes.c_long
    return library
