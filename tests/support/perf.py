"""Toy cases, result files and a mock GPU, for the benchmark's tests."""

import multiprocessing
import os
import signal
import time
import types
from pathlib import Path

import torch

import fusedloss
from fusedloss.perf import results
from fusedloss.perf.harness import runner, timer
from fusedloss.perf.harness.case import BenchmarkProblem, Case, Contender, LowerBound

CPU = torch.device("cpu")
ROOT = Path(__file__).resolve().parents[2]
H100_FILES = sorted(map(str, (ROOT / "tests/stored/0.1.0").glob("h100-*.json")))  # written by release 0.1.0
PUBLISHED_FILES = sorted(map(str, (ROOT / "perf/runs").glob("*.json")))
PUBLIC_LOSSES = {name for name in fusedloss.__all__ if name.islower() and name not in ("nn", "eager")}


def sum_squares(x):
    return x.square().sum()


def make_raising_function(error):
    def raise_error(*args, **kwargs):
        raise error

    return raise_error


def make_toy_case(shape=(4, 3), options=(), error_limits=(), **contenders):
    """Return a case whose expected loss is `sum_squares`. `contenders` are `Contender`s or loss functions."""

    def toy(shape, dtype):
        x = torch.randn(shape, dtype=dtype)
        expected = {"loss": sum_squares(x), "x": 2 * x}
        wrapped = {name: loss if isinstance(loss, Contender) else Contender(loss) for name, loss in contenders.items()}
        lower_bound = LowerBound("one copy", lambda x: x.detach().clone)
        return BenchmarkProblem(
            {"x": x.requires_grad_()}, wrapped, lower_bound, lambda: expected, error_limits=dict(error_limits)
        )

    return Case(toy, shape, torch.float32, dict(options))


def kill_process(*inputs):
    os.kill(os.getpid(), signal.SIGKILL)


def lose_gpu_context(x):
    """Return a correct loss, but make later synchronizations fail, as after an asynchronous illegal memory access."""
    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = make_raising_function(RuntimeError("illegal memory access"))
    return sum_squares(x)


def hang(x):
    time.sleep(600)


def autotune(x):
    """Write an autotuner's result and a binary to each cache. Return a wrong loss if a result was already there."""
    paths = [
        Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "ab", "kernel.best_config"),
        Path(os.environ["TRITON_CACHE_DIR"], "ab", "kernel.autotune.json"),
        Path(os.environ["QUACK_CACHE_DIR"], "ab", "kernel.autotune.json"),
    ]
    is_reused = any(path.exists() for path in paths)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.with_name(f"{os.getpid()}.cubin").touch()
    return sum_squares(x) * (1 + is_reused)


def get_matmul_precision(announce):
    return torch.get_float32_matmul_precision()


def worker_toy(shape, dtype, *, peer="sum_squares", broken=False):
    """A picklable builder. `peer` names a function of this module, and `broken` kills the process that builds."""
    if broken:
        kill_process()
    return make_toy_case(peer=globals()[peer], fusedloss=sum_squares).build(shape, dtype)


def make_worker_case(row_count=4, **options):
    return Case(worker_toy, (row_count, 3), torch.float32, options)


def run_contenders(case, rounds=0, contenders=(), device=CPU):
    """Run `case`, and return its rows by contender name."""
    result = runner.run_case(case, runner.RunSettings(device, rounds, contenders))
    assert result["status"] == "ok"
    return {row["contender"]: row for row in result["rows"]}


def mock_gpu(monkeypatch, calls_per_burst=None):
    """Let the timed path run on CPU tensors, and return the mock device's properties. Steps peak at 1,000 bytes."""
    properties = types.SimpleNamespace(total_memory=2**30, L2_cache_size=16)
    monkeypatch.setattr(timer, "BURST_SECONDS", 1e-9)
    monkeypatch.setattr(timer, "SUSTAINED_CALLS", calls_per_burst or 1)
    monkeypatch.setattr(timer, "SUSTAINED_SECONDS", 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 5000)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 6000)
    return properties


def make_row(contender, ms=1.0, mib=0, error=1e-7, status="ok", **extra_keys):
    """Return a result row. `ms` is the time of all seven rounds, or a list with the time of each round."""
    has_run = status in ("ok", "inaccurate")
    return results.Row(
        contender=contender,
        status=status,
        exception=None if has_run else "RuntimeError",
        times_ms=(ms if isinstance(ms, list) else [ms] * 7) if has_run else [],
        calls_per_round=1,
        extra_bytes=mib << 20 if has_run else None,
        errors={"loss": {"value": error, "limit": 1e-5}} if has_run else {},
        **extra_keys,
    )


def make_case_result(*rows, size=4, status="ok"):
    common = {"loss": "toy", "dtype": "float32", "options": {}, "exception": None, "floor": "one copy", "note": None}
    return results.CaseResult(name=f"toy/{size}x3/float32", shape=[size, 3], status=status, rows=list(rows), **common)


def write_result_file(path, *cases, gpu="NVIDIA H100 80GB HBM3"):
    run = results.read(Path(H100_FILES[0])) | {"cases": list(cases)}
    run["environment"]["gpu"]["name"] = gpu
    results.write(run, path)
    return str(path)


def list_live_workers():
    """Return the benchmark's running worker processes. Other tests' rank pool is a set of daemon processes."""
    return [process for process in multiprocessing.active_children() if not process.daemon]
