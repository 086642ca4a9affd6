"""`--jobs` compiles within its budget, discards autotuned choices, and survives crashes."""

import functools

import pytest
import torch

from fusedloss.perf import cli, results
from fusedloss.perf.harness import runner
from fusedloss.perf.select import parsing, selection
from fusedloss.perf.workers import caches, compilation, isolation, process
from tests.support.perf import (
    CPU,
    get_matmul_precision,
    list_live_workers,
    make_toy_case,
    make_worker_case,
    mock_gpu,
    sum_squares,
)

SETTINGS = runner.RunSettings(CPU, 0)


@pytest.fixture
def run_with_jobs(monkeypatch, tmp_path):
    """A function that runs `cases` with two jobs, and returns the exit status and the case results."""

    def run_cases(*cases, **options):
        monkeypatch.setattr(selection, "CPU_CASES", list(cases))
        path = tmp_path / "run.json"
        status = cli.main(["--device", "cpu", "--jobs", "2", "--contenders", "*", "--output", str(path)], **options)
        assert results.read(path)["finished"] and not list_live_workers()
        return status, results.read(path)["cases"]

    return run_cases


def list_exceptions(result):
    return [(row["contender"], row["status"], row["exception"]) for row in result["rows"]]


def test_crashing_peer_fails_only_its_row(run_with_jobs):
    status, (killed, lost) = run_with_jobs(
        *(make_worker_case(peer=name) for name in ("kill_process", "lose_gpu_context"))
    )
    assert status == 0
    assert list_exceptions(killed) == [("peer", "failed", "WorkerDied"), ("fusedloss", "ok", None)]
    assert list_exceptions(lost) == [("peer", "failed", "GpuContextLost"), ("fusedloss", "ok", None)]


def test_crash_outside_of_contenders_fails_only_its_case(run_with_jobs):
    status, case_results = run_with_jobs(make_worker_case(), make_worker_case(broken=True), make_worker_case(5))
    assert status == 1
    assert [result["exception"] for result in case_results] == [None, "WorkerDied", None]


def test_hanging_peer_times_out(monkeypatch, tmp_path):
    with process.Worker(tmp_path) as worker:
        isolation.run_case_in_worker(worker, make_worker_case(), SETTINGS)  # the timeout excludes the imports
        monkeypatch.setattr(process, "TIMEOUT_SECONDS", 0.5)
        task_result = worker.run_task(functools.partial(runner.run_case, make_worker_case(peer="hang"), SETTINGS))
    assert (task_result.exception, task_result.contender) == ("Timeout", "peer")


def test_autotuned_choices_are_discarded_only_from_own_caches(run_with_jobs, monkeypatch, tmp_path):
    user_file = tmp_path / "user" / "kernel.autotune.json"
    user_file.parent.mkdir()
    user_file.touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(user_file.parent))
    _, (result,) = run_with_jobs(make_worker_case(peer="autotune"))
    assert result["rows"][0]["errors"]["loss"]["value"] == 0
    assert list(user_file.parent.iterdir()) == [user_file]
    assert len({path.name for path in caches.get_cache_directory(tmp_path).rglob("*.cubin")}) == 2  # two processes


def test_added_contender_must_be_picklable(run_with_jobs, capsys):
    _, (result,) = run_with_jobs(make_worker_case(), add={"mine": sum_squares})
    assert list_exceptions(result)[-1] == ("mine", "ok", None)
    with pytest.raises(SystemExit, match="2"):
        run_with_jobs(make_worker_case(), add={"mine": lambda x: x.sum()})
    assert "add['mine'] must be picklable" in capsys.readouterr().err


def test_worker_uses_matmul_precision_that_result_file_records(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "high")
    with process.Worker(tmp_path) as worker:
        assert worker.run_task(get_matmul_precision).value == "high"


def test_timed_rounds_announce_contenders_and_skip_crashed_ones(monkeypatch):
    mock_gpu(monkeypatch)
    names, settings = [], runner.RunSettings(CPU, 2, crashes={"floor": "Timeout", "peer": "WorkerDied"})
    result = runner.run_case(make_toy_case(peer=sum_squares, fusedloss=sum_squares), settings, names.append)
    assert names == ["fusedloss"] * 3
    assert [(row["exception"], len(row["times_ms"])) for row in result["rows"]] == [
        ("Timeout", 0),
        ("WorkerDied", 0),
        (None, 2),
    ]


def test_compilation_stays_within_memory_budget(monkeypatch, tmp_path):
    running_gib, snapshots = {}, []

    class RecordingWorker(process.Worker):
        def submit(self, task):
            running_gib[self] = task.args[0].shape[0]
            snapshots.append(sorted(running_gib.values()))
            super().submit(task)

        def poll_result(self):
            if task_result := super().poll_result():
                del running_gib[self]
            return task_result

    monkeypatch.setattr(compilation, "Worker", RecordingWorker)
    monkeypatch.setattr(compilation, "estimate_peak_bytes", lambda case: case.shape[0] * compilation.GIB)
    compilation.compile_cases([make_worker_case(gib) for gib in (1, 6, 20, 7, 2)], SETTINGS, tmp_path, 3, 13, "run")
    assert snapshots[:4] == [[20], [7], [2, 7], [1, 2, 7]]  # three workers leave 10 GiB
    assert len(snapshots) == 5 and sum(snapshots[4]) <= 10

    compilation.compile_cases([make_worker_case(gib) for gib in (1, 6, 3)], SETTINGS, tmp_path, 3, 13, "run")
    assert snapshots[5:] == [[3]]  # a resumed run compiles only the remaining cases


@pytest.mark.parametrize(
    ("name", "matrix_bytes"),
    [
        ("cross_entropy/8192x128256/bfloat16", 8192 * 128256 * 2),
        ("linear_cross_entropy/16384x1024x151936/bfloat16", 16384 * 151936 * 2),
        ("info_nce_loss/4096x768/bfloat16/keys=65536", 4096 * 65536 * 2),
    ],
)
def test_memory_estimate_covers_logits(name, matrix_bytes):
    assert matrix_bytes < compilation.estimate_peak_bytes(*parsing.parse_case_name(name)) < 8 * matrix_bytes
