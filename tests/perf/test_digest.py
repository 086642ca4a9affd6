"""A digest of compiled code ignores names and source locations, and nothing else."""

import importlib.util

import pytest
import torch

from fusedloss.kernels.runtime.launch import launch
from fusedloss.kernels.runtime.tools.digest import compute_digest
from fusedloss.kernels.runtime.tools.offline import Launch, record_launches

SOURCE = """
from typing import NamedTuple
import triton
import triton.language as tl

class Record(NamedTuple):
    data: object
    count: int

@triton.jit
def helper(value):
    tl.device_assert(value >= 0, "a value is negative")
    return value * 3

@triton.jit(debug=True)
def scale(record):
    lane = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(record.data + lane, helper(tl.load(record.data + lane, lane < record.count)), lane < record.count)
"""
RENAMES = {"scale": "a_much_longer_name", "helper": "tripled", "Record": "Row", "count": "n", "lane": "index"}


def launch_from_source(path, replacements=(), grid=(4,), **options):
    source, replacements = SOURCE, dict(replacements)
    for old, new in replacements.items():
        source = source.replace(old, new)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    kernel, record = (getattr(module, replacements.get(name, name)) for name in ("scale", "Record"))
    data = torch.zeros(1000, device="cpu")
    launch(kernel, grid, data, record(data, 1000), **options)


@pytest.fixture(params=["sm_90", "gfx942"])
def target(request):
    return request.param


@pytest.mark.parametrize("from_ir", [False, True], ids=["assembly", "ir"])
def test_renaming_and_moving_preserve_digest(target, from_ir, tmp_path, monkeypatch):
    digests = []
    for name, replacements in [("a", {}), ("moved_elsewhere", RENAMES | {"\n\n": "\n" * 99})]:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / name))  # so that each is compiled
        with record_launches(target, Launch) as launches:
            launch_from_source(tmp_path / f"{name}.py", replacements)
        digests.append(compute_digest(launches, from_ir=from_ir))
    assert digests[0] == digests[1]


@pytest.mark.parametrize("from_ir", [False, True], ids=["assembly", "ir"])
def test_code_grid_option_and_order_changes_alter_digest(target, from_ir, tmp_path):
    changes = [
        {},
        {"replacements": {"* 3": "* 5"}},
        {"replacements": {"debug=True": "debug=False"}},
        {"grid": (5,)},
        {"num_warps": 2},
        {"enable_fp_fusion": False},
    ]
    with record_launches(target, Launch) as launches:
        for number, change in enumerate(changes):
            launch_from_source(tmp_path / f"version{number}.py", **change)
    sequences = [*([recorded] for recorded in launches), launches[:2], launches[1::-1], launches[:1] * 2]
    assert len({compute_digest(sequence, from_ir=from_ir) for sequence in sequences}) == len(sequences)


def test_option_without_effect_on_assembly_alters_only_ir_digest(target, tmp_path):
    with record_launches(target, Launch) as launches:
        for num_stages in (1, 2):  # the kernel has no loop to pipeline
            launch_from_source(tmp_path / "a.py", num_stages=num_stages)
    assert compute_digest(launches[:1]) == compute_digest(launches[1:])
    assert compute_digest(launches[:1], from_ir=True) != compute_digest(launches[1:], from_ir=True)
