"""Each integration can be imported with its library, also on the oldest supported releases, and only on request."""

import importlib
import importlib.metadata
import runpy
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.xdist_group("integration imports")

LIBRARIES = ["transformers", "trl", "sentence_transformers", "pytorch_metric_learning"]


@pytest.mark.fast
@pytest.mark.parametrize("library", LIBRARIES)
def test_integration_imports_and_defines_its_public_names(library):
    if library == "pytorch_metric_learning" and torch.__version__ < "2.14":
        pytest.skip("pytorch-metric-learning 3 requires torch 2.14")
    pytest.importorskip(library, exc_type=ModuleNotFoundError)
    module = importlib.import_module(f"fusedloss.integrations.{library}")
    assert module.__all__ and all(hasattr(module, name) for name in module.__all__)


def test_integrations_package_imports_no_integrated_library():
    script = f"import sys, fusedloss.integrations; print(sys.modules.keys() & {LIBRARIES})"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout == "set()\n"


def test_import_with_old_sentence_transformers_raises(monkeypatch):
    pytest.importorskip("sentence_transformers")
    module = importlib.import_module("fusedloss.integrations.sentence_transformers")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "6.0.1")
    with pytest.raises(ImportError, match=r"requires sentence-transformers 6\.4, but 6\.0\.1 is installed"):
        runpy.run_path(module.__file__)
