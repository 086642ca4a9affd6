"""`report` runs its stages in order, survives killed workers, and resumes after it is stopped."""

import json
import os
import signal
import sys
import time

import pytest
import torch

from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.perf import cli, results
from fusedloss.perf.commands import run
from fusedloss.perf.harness import run_file
from fusedloss.perf.harness.case import Contender
from fusedloss.perf.select import parsing
from fusedloss.perf.validation import external, stages, state, summary
from tests.support.perf import CPU, ROOT, kill_process, list_live_workers, make_case_result, make_row

CASE_NAMES = ["mse_loss/4x8/float32", "cross_entropy/4x10/float32"]
TOY_TESTS = """
import pytest

@pytest.mark.fast
def test_kernel():
    assert 1 + 1 == 2

def test_loses_gpu_context():
    import torch
    torch.cuda.is_initialized = lambda: True
    def synchronize():
        raise RuntimeError("illegal memory access")
    torch.cuda.synchronize = synchronize

def test_after_restart():
    import torch
    assert not torch.cuda.is_initialized()
"""


@pytest.fixture
def run_report(monkeypatch, tmp_path):
    """A function that runs `report` from an empty directory, and returns the exit status and each stage's result."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def run_with_arguments(*args):
        status = cli.main(["report", "out", "--device", "cpu", "--jobs", "1", "--cases", *CASE_NAMES, *args])
        return status, state.read_report(tmp_path / "out" / state.STATE_FILE_NAME)["stages"]

    return run_with_arguments


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def get_statuses(stage_results):
    return {name: result["status"] for name, result in stage_results.items()}


def test_report_survives_killed_workers_and_resumes(run_report, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p xdist.plugin")
    write_file(tmp_path / external.KERNEL_TEST_FILE, TOY_TESTS)
    write_file(tmp_path / "tests/losses/test_optional.py", "import an_absent_library")
    started_names, run_case_in_worker = [], run.run_case_in_worker

    def stop_or_kill_then_run(worker, case, settings):
        started_names.append(case.name)
        if len(started_names) == 1:
            settings = settings._replace(added_contenders={"peer": Contender(kill_process)})
        if len(started_names) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return run_case_in_worker(worker, case, settings)

    monkeypatch.setattr(run, "run_case_in_worker", stop_or_kill_then_run)
    status, stage_results = run_report()
    assert status == 3 and get_statuses(stage_results) == {"kernels": "passed", "benchmark": "stopped"}
    assert stage_results["kernels"]["detail"] == "tests: 1 passed, 0 failed, 1 skipped"
    assert "cases: 1 passed" in (tmp_path / "out/summary.txt").read_text()

    status, stage_results = run_report()
    assert started_names == [*CASE_NAMES, CASE_NAMES[1]]
    assert [result["name"] for result in results.read(tmp_path / "out/benchmark.json")["cases"]] == CASE_NAMES
    assert status == 1 and list(get_statuses(stage_results).items()) == [
        ("kernels", "passed"),
        ("benchmark", "passed"),
        *((name, "not run") for name in ("sizes", "profile", "tail", "sanitizer")),
        ("suite", "failed"),
    ]
    assert stage_results["suite"]["detail"] == "tests: 1 passed, 1 failed, 1 skipped"  # without test_kernel
    assert all(name in (tmp_path / "out/profile.txt").read_text() for name in CASE_NAMES)
    page = (tmp_path / "out/summary.txt").read_text()
    assert f"suite: {external.KERNEL_TEST_FILE}::test_loses_gpu_context" in page and page in capsys.readouterr().out
    assert f"{CASE_NAMES[0]}: peer failed: WorkerDied" in page
    assert not list_live_workers()


def test_time_limit_kills_running_program(run_report, monkeypatch, tmp_path):
    def run_slow_program(context, name):
        external._run_program(context, name, ["sh", "-c", "echo $$; exec sleep 60"])

    monkeypatch.setitem(stages.STAGES, "kernels", stages.Stage("slow", run_slow_program))
    start_time = time.monotonic()
    status, stage_results = run_report("--minutes", "0.02")
    assert status == 3 and get_statuses(stage_results) == {"kernels": "stopped"} and time.monotonic() - start_time < 30
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "out/kernels.log").read_text()), 0)


def test_stages_without_checkout_or_data_are_not_run(run_report):
    status, stage_results = run_report("--stages", "kernels", "profile", "suite")
    assert status == 3 and set(get_statuses(stage_results).values()) == {"not run"}
    assert "root of a checkout" in stage_results["kernels"]["detail"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--commit", "another"], "against another"),
        (["--cases", "mse_loss"], "--cases: "),
        (["--cases", "nonesuch"], "matches 'nonesuch'"),
        (["--minutes", "0"], "--minutes must be positive"),
    ],
)
def test_invalid_arguments_leave_report_unchanged(run_report, tmp_path, capsys, args, message):
    run_report("--stages", "tail")
    saved_text = (tmp_path / "out/report.json").read_text()
    with pytest.raises(SystemExit, match="2"):
        run_report(*args)
    assert message in capsys.readouterr().err and (tmp_path / "out/report.json").read_text() == saved_text


def test_directory_with_other_files_is_refused(run_report, tmp_path, capsys):
    path = write_file(tmp_path / "out/summary.txt", "notes")
    with pytest.raises(SystemExit, match="2"):
        run_report()
    assert "is not empty" in capsys.readouterr().err and path.read_text() == "notes"


@pytest.fixture
def gpu_context(tmp_path):
    return state.StageContext(tmp_path, tmp_path, torch.device("cuda"), 1, [], run_benchmark=None)


@pytest.mark.parametrize(("exit_status", "expected_status"), [(None, "not run"), (0, "passed"), (1, "failed")])
def test_sanitizer_status_follows_tool(gpu_context, monkeypatch, tmp_path, exit_status, expected_status):
    monkeypatch.setenv("PATH", str(tmp_path))
    if exit_status is not None:
        script = f'#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"\nexit {exit_status}'
        write_file(tmp_path / "compute-sanitizer", script).chmod(0o755)
    assert external.run_sanitizer(gpu_context, "sanitizer")["status"] == expected_status
    if exit_status is not None:
        output = (tmp_path / "sanitizer.log").read_text()
        assert output.startswith(f"1 --tool memcheck --error-exitcode 1 {sys.executable} -m fusedloss.perf ")
        assert len(parsing.parse_case_names(external.RAGGED_CASES)) == 6


@pytest.mark.parametrize(
    ("target", "script", "expected_status"),
    [
        ("sm_90", "print('done')", "passed"),
        ("sm_90", "raise SystemExit('changed the mean loss')", "failed"),
        ("sm_103", "raise SystemExit(\"tail='8bit' is ignored at\")", "not run"),
        ("sm_80", "print('done')", "not run"),
    ],
)
def test_tail_status_follows_script(gpu_context, monkeypatch, tmp_path, target, script, expected_status):
    pytest.importorskip("tokenizers")
    write_file(tmp_path / external.TAIL_SCRIPT, script)
    monkeypatch.setattr(external, "get_device_hardware", lambda device: TARGETS[target])
    assert external.run_tail_training(gpu_context, "tail")["status"] == expected_status


def test_cases_that_ran_out_of_memory_do_not_pass(gpu_context, tmp_path):
    benchmark_run = run_file.make_run(CPU, 0, None)
    benchmark_run["cases"].append(make_case_result(make_row("fusedloss", status="out_of_memory")))
    (tmp_path / "benchmark.json").write_text(json.dumps(benchmark_run))
    result = stages.STAGES["benchmark"].summarize(gpu_context, "benchmark")
    assert result["status"] == "not run" and "1 out of memory" in result["detail"]


def test_summary_lists_worst_gaps_and_peer_failures_on_one_page():
    peer_rows = make_row("eager", 2), make_row("quack", 1), make_row("liger", status="failed")
    case_results = [
        make_case_result(make_row("fusedloss", size), *peer_rows, make_row("trl", status="missing"), size=size)
        for size in range(1, 101)
    ]
    report = state.Report(conditions=run_file.make_run(CPU, 7, None), cases=[], stages={})
    lines = [" ".join(line.split()) for line in summary.format_summary(report, case_results).splitlines()]
    assert len(lines) <= 60 and "Peers that failed (100):" in lines and "Peers that are not installed: trl." in lines
    assert lines[lines.index("Slower than the fastest peer, worst first (99):") + 1] == "100.00 toy/100x3/float32 quack"
    assert "50.00 toy/100x3/float32 fusedloss 100 eager 2.00" in lines
