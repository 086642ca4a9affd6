"""Fixtures for the whole suite, which runs on a GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib
import gc

import hypothesis
import pytest
import torch

from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from tests.support.checked import checked_interpreter
from tests.support.paths import shrink_tiles

HAS_GPU = torch.cuda.is_available()

collect_ignore = ["engines"]  # `make test-engines` names each of its files, and installs that file's engine

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # shrinking a failure would take many minutes
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def pytest_collection_finish():
    gc.freeze()  # or every full collection traverses the millions of objects that the imports created


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's extension module reports leaks at exit


def _poison_allocations(allocate):
    """Wrap `allocate` so that it fills its result with NaN, or with a large integer."""

    def allocate_poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if not torch.compiler.is_compiling() and tensor.dtype != torch.bool:
            with torch.no_grad():
                tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2)
        return tensor

    return allocate_poisoned


@pytest.fixture(autouse=True)
def _checked_environment(monkeypatch):
    """Seed PyTorch, and expose kernels that access memory out of bounds or depend on uninitialized memory."""
    if HAS_GPU:
        torch.manual_seed(0)
        torch.set_default_device("cuda")
    else:
        torch.default_generator.manual_seed(0)  # `torch.manual_seed` formats a stack trace for each absent accelerator
    monkeypatch.setattr(torch, "empty_like", _poison_allocations(torch.empty_like))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, _poison_allocations(getattr(torch.Tensor, name)))
    with checked_interpreter():
        yield
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 30:  # other workers share the GPU
        torch.cuda.empty_cache()


@pytest.fixture(params=["default", "tiny", "h100"])
def tiles(request):
    """Run a test with the default tiles, with tiles small enough to cross every boundary, and with an H100's."""
    if request.param == "h100" and HAS_GPU:
        pytest.skip("on a GPU, the default tiles are those of the GPU")
    contexts = {
        "default": contextlib.nullcontext(),
        "tiny": shrink_tiles(16),
        "h100": override_hardware(TARGETS["sm_90"]),
    }
    with contexts[request.param]:
        yield request.param
