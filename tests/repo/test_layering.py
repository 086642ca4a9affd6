"""Imports respect the layers of docs/architecture.md. The sources are parsed, not imported."""

import ast
import functools
import importlib.util
from pathlib import Path

import pytest

pytestmark = pytest.mark.fast

ROOT = Path(__file__).resolve().parents[2]
LAYERS = "perf", "fusedloss", "autograd", "kernels"  # each may import only those after it
PACKAGE_PARENTS = "kernels", "autograd", "perf", "fusedloss.integrations"
# The packages under kernels/ that belong to no loss.
SHARED_KERNEL_PACKAGES = {"kernels.runtime", "kernels.common", "kernels.chunked_linear"}


def strip_install_prefix(module):
    """Return "kernels.x" for "fusedloss.kernels.x". Three layers are top-level directories, but subpackages too."""
    stripped = module.removeprefix("fusedloss.")
    return stripped if stripped.partition(".")[0] in LAYERS else module


@functools.cache
def read_imports(directory):
    """Return (importer, imported) as dotted paths, for each import under `directory`, also inside functions."""
    imports = []
    for path in (ROOT / directory).rglob("*.py"):  # does not follow the symlinks in fusedloss/
        parts = path.relative_to(ROOT).with_suffix("").parts
        importer = ".".join(parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imports += [(importer, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                imports += [(importer, f"{module}.{alias.name}") for alias in node.names]
    assert imports, f"{directory} contains no imports"
    return [(importer, strip_install_prefix(imported)) for importer, imported in imports]


def list_product_imports():
    return [pair for layer in LAYERS for pair in read_imports(layer) if pair[1].partition(".")[0] in LAYERS]


def get_package(module):
    """Return the directory or file directly under one of `PACKAGE_PARENTS` that contains `module`, or None."""
    for parent in PACKAGE_PARENTS:
        if module.startswith(f"{parent}."):
            return f"{parent}.{module.removeprefix(f'{parent}.').partition('.')[0]}"
    return None


def test_no_two_packages_import_each_other():
    examples = {
        (get_package(importer), get_package(imported)): importer for importer, imported in list_product_imports()
    }
    mutual = {
        f"{importer} imports {second}"
        for (first, second), importer in examples.items()
        if first and second and first != second and (second, first) in examples
    }
    assert mutual == set()


def test_no_layer_imports_a_higher_layer():
    def get_depth(module):
        return LAYERS.index(module.partition(".")[0])

    assert [pair for pair in list_product_imports() if get_depth(pair[0]) > get_depth(pair[1])] == []


def test_chunked_linear_imports_no_loss():
    imports = [pair for pair in list_product_imports() if get_package(pair[0]) == "kernels.chunked_linear"]
    assert imports
    assert [pair for pair in imports if get_package(pair[1]) not in SHARED_KERNEL_PACKAGES] == []


def test_no_test_module_is_imported():
    imports = [(importer, imported) for importer, imported in read_imports("tests") if imported.startswith("tests.")]
    assert [(importer, imported) for importer, imported in imports if ".test_" in imported] == []
