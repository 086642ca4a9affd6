"""The package installs from a wheel and from git, and works outside the checkout."""

import email
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
# Top-level directories of the repository, which are installed as subpackages of `fusedloss`.
SUBPACKAGE_DIRECTORIES = "kernels", "autograd", "perf"

pytestmark = pytest.mark.xdist_group("packaging")


def run_python(*args, **kwargs):
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, check=False, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Return the path of a wheel built from the sdist. A build writes into its source tree, so it runs in a copy."""
    source = tmp_path_factory.mktemp("build") / "source"
    ignore_artifacts = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignore_artifacts)
    run_python("-m", "build", "--no-isolation", cwd=source)
    (path,) = source.glob("dist/*.whl")
    return path


def install_and_benchmark(requirement, directory, command, losses):
    """Install `requirement` under `directory`, and run the benchmark's CPU cases of `losses` with `command`."""
    site = directory / "site"
    pip_options = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    run_python("-m", "pip", "install", *pip_options, "--target", site, requirement)
    # Dependencies come from this environment. -S excludes its editable install, which would supply missing modules.
    path = [str(site), *(entry for entry in sys.path if entry and Path(entry).resolve() != ROOT)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    run_python("-S", *command, *(f"{loss}/*" for loss in losses), "--device", "cpu", cwd=directory, env=environment)

    (result_path,) = directory.glob("fusedloss-perf-*.json")
    cases = json.loads(result_path.read_text())["cases"]
    assert {case["loss"] for case in cases if case["rows"][0]["errors"]} == set(losses)


def test_wheel_runs_the_benchmark_script(wheel, tmp_path):
    install_and_benchmark(wheel, tmp_path, ["site/bin/fusedloss-perf"], ["cross_entropy", "linear_cross_entropy"])


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="not a git checkout")
def test_last_commit_installs_from_git_and_runs_the_benchmark_module(tmp_path):
    install_and_benchmark(f"git+{ROOT.as_uri()}", tmp_path, ["-m", "fusedloss.perf"], ["batch_hard_triplet_loss"])


def test_wheel_contains_exactly_the_package_files(wheel):
    expected = {"fusedloss/py.typed", "fusedloss/perf/stub_driver/libcuda.c"}
    prefixes = {"fusedloss": "fusedloss"} | {name: f"fusedloss/{name}" for name in SUBPACKAGE_DIRECTORIES}
    for directory, prefix in prefixes.items():
        expected |= {f"{prefix}/{path.relative_to(ROOT / directory)}" for path in (ROOT / directory).rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_wheel_is_pure_python_and_requires_triton_on_linux_only(wheel, platform):
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA"))
    requirements = map(Requirement, email.message_from_string(metadata).get_all("Requires-Dist"))
    environment = {"sys_platform": platform, "extra": ""}
    names = {item.name for item in requirements if item.marker is None or item.marker.evaluate(environment)}
    assert names == {"torch", "numpy"} | ({"triton"} if platform == "linux" else set())
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("directory", SUBPACKAGE_DIRECTORIES)
def test_top_level_directory_shadows_no_installed_package(directory):
    """With an `__init__.py`, `kernels/` would be found before the package that transformers imports by that name."""
    assert not (ROOT / directory / "__init__.py").exists()
    assert (ROOT / "fusedloss" / directory).resolve() == ROOT / directory
