"""`profile` prints launch counts, and GPU times only if there is a GPU."""

import contextlib
import types

import pytest
import torch

from fusedloss.perf import cli
from fusedloss.perf.harness import profiling
from fusedloss.perf.report.profile_table import format_profile_table
from tests.support.perf import mock_gpu


def mock_profiler(monkeypatch, *events):
    """Make torch.profiler report `events`, each (name, device type, microseconds), for every profiled step."""
    mock_gpu(monkeypatch)
    records = [types.SimpleNamespace(name=name, device_type=kind, device_time=time) for name, kind, time in events]
    profiler = types.SimpleNamespace(events=lambda: records * profiling.PROFILED_STEP_COUNT)
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: contextlib.nullcontext(profiler))


@pytest.mark.parametrize("option", ["", "/varying"])
def test_cpu_profile_counts_launches_of_one_step(option, capsys):
    assert cli.main(["profile", f"mse_loss/256x512/float32{option}", "--device", "cpu"]) == 0
    heading, table = capsys.readouterr().out.split("\n\n")
    rows = [line.split() for line in table.splitlines()[1:]]
    assert "nothing is timed" in heading and rows[0] == ["kernel", "launches"]
    assert sum(int(count) for name, count in rows if name.endswith("_kernel")) == 3


def test_gpu_events_are_summed_by_kernel_and_sorted_by_time(monkeypatch):
    cpu, cuda = torch.autograd.DeviceType.CPU, torch.autograd.DeviceType.CUDA
    mock_profiler(monkeypatch, ("a", cuda, 10), ("cudaLaunchKernel", cpu, 99), ("b", cuda, 12), ("b", cuda, 18))
    lines = format_profile_table("toy", profiling.profile_step(lambda: None)).splitlines()
    assert [line.split() for line in lines[2:]] == [
        ["b", "2", "30.0", "75%"],
        ["a", "1", "10.0", "25%"],
        ["total", "3", "40.0", "100%"],
    ]


def test_profile_without_gpu_events_raises(monkeypatch):
    mock_profiler(monkeypatch)
    with pytest.raises(ValueError, match="recorded no GPU kernel"):
        profiling.profile_step(lambda: None)


@pytest.mark.gpu
def test_gpu_profile_has_times(capsys):
    assert cli.main(["profile", "mse_loss/256x512/float32"]) == 0
    name, launch_count, microseconds, _ = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "total" and float(launch_count) >= 2 and float(microseconds) > 0
