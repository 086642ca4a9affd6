"""The GPU properties that tile choices depend on. Tiles are computed from these, never autotuned."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch


class Hardware(NamedTuple):
    backend: Literal["cuda", "hip", "interpreter"]
    arch: int | str
    num_sms: int
    shared_bytes: int  # the most shared memory that one program can use
    max_block_size: int = 1 << 20  # tests lower it, so that small inputs cross every block boundary

    @property
    def major(self) -> int:
        """The major compute capability of an NVIDIA GPU, or 0 for another backend."""
        return int(self.arch) // 10 if self.backend == "cuda" else 0

    @property
    def has_tensor_memory(self) -> bool:
        """Whether matmuls accumulate in tensor memory instead of registers, as on data-center Blackwell."""
        return self.major in (10, 11)

    @property
    def has_descriptors(self) -> bool:
        """Whether tiles may be loaded through tensor descriptors, by the tensor memory accelerator (TMA).

        sm_12x has a TMA, but there Triton 3.6 emits a driver call for each tile.
        """
        return self.major == 9 or self.has_tensor_memory

    @property
    def has_float8(self) -> bool:
        """Whether matmuls support PyTorch's formats e4m3fn and e5m2. AMD's gfx942 has different float8 formats."""
        if self.backend == "cuda":
            return int(self.arch) >= 89
        return self.backend == "interpreter" or self.arch == "gfx950"

    @property
    def max_warps(self) -> int:
        return 16 if self.backend == "hip" else 32


TARGETS = {
    "sm_80": Hardware("cuda", 80, 108, 163 << 10),  # A100
    "sm_86": Hardware("cuda", 86, 82, 99 << 10),  # RTX 3090
    "sm_89": Hardware("cuda", 89, 128, 99 << 10),  # RTX 4090
    "sm_90": Hardware("cuda", 90, 132, 227 << 10),  # H100 SXM
    "sm_100": Hardware("cuda", 100, 148, 227 << 10),  # B200
    "sm_103": Hardware("cuda", 103, 148, 227 << 10),  # B300
    "sm_120": Hardware("cuda", 120, 170, 99 << 10),  # RTX 5090
    "sm_121": Hardware("cuda", 121, 48, 99 << 10),  # GB10
    "gfx942": Hardware("hip", "gfx942", 304, 64 << 10),  # MI300X
    "gfx950": Hardware("hip", "gfx950", 256, 160 << 10),  # MI355X
}
INTERPRETER = Hardware("interpreter", 0, 1, 1 << 30)

_overrides: list[Hardware] = []


@contextlib.contextmanager
def override_hardware(hardware: Hardware) -> Iterator[None]:
    """Choose tiles as for `hardware`, on every device and thread."""
    _overrides.append(hardware)
    try:
        yield
    finally:
        _overrides.pop()


def get_hardware(tensor: torch.Tensor) -> Hardware:
    """Return the properties of the device of `tensor`, unless `override_hardware` is active."""
    if _overrides:
        return _overrides[-1]
    return _query_gpu(tensor.get_device()) if tensor.is_cuda else INTERPRETER


@functools.cache
def _query_gpu(index: int) -> Hardware:
    gpu: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Hardware("hip", gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, gpu.shared_memory_per_block)
    return Hardware("cuda", gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


# Triton's `cdiv` and `next_power_of_2` take microseconds per call on the host.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def choose_block_size(count: int, maximum: int, minimum: int = 1) -> int:
    """Return the smallest power of two that is at least `count`, clamped to [`minimum`, `maximum`]."""
    return max(minimum, min(maximum, 1 << max(count - 1, 0).bit_length()))
