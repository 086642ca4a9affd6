"""The runner measures all contenders under equal conditions, and records their failures."""

import collections
import time

import pytest
import torch
import triton

import fusedloss
from fusedloss.kernels.runtime.tools.offline import compile_launches
from fusedloss.perf.harness import accuracy, measure, runner, timer
from fusedloss.perf.harness.case import Contender
from tests.support.perf import CPU, make_raising_function, make_toy_case, mock_gpu, run_contenders, sum_squares


def make_recording_loss(get_observation):
    """Return a loss function, and the list to which each of its calls appends `get_observation(x)`."""
    observations = []

    def compute_loss(x):
        observations.append(get_observation(x))
        return sum_squares(x)

    return compute_loss, observations


def test_in_place_contender_gets_fresh_copies_made_before_timing(monkeypatch):
    mock_gpu(monkeypatch, calls_per_burst=5)
    intact, events = [], []

    def mutating_loss(x):
        intact.append(bool(x.all()))
        events.append("call")
        loss = sum_squares(x.clone())
        x.detach().zero_()
        return loss

    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: events.append("copy") or copy(*args))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("sync"))
    rows = run_contenders(
        make_toy_case(mutating_loss=Contender(mutating_loss, overwrites_inputs=True), fusedloss=sum_squares), rounds=2
    )
    assert len(intact) > 10 and all(intact)
    assert all(accuracy.are_within_limits(row["errors"]) for row in rows.values())
    assert " ".join(events).count("copy " * 5 + "sync " + "call " * 5 + "sync") == 2


def test_burst_copies_use_at_most_a_quarter_of_gpu_memory(monkeypatch):
    mock_gpu(monkeypatch, calls_per_burst=5).total_memory = 4 * 2 * 48
    rows = run_contenders(
        make_toy_case(mutating_loss=Contender(sum_squares, overwrites_inputs=True), fusedloss=sum_squares), rounds=1
    )
    assert (rows["mutating_loss"]["calls_per_round"], rows["fusedloss"]["calls_per_round"]) == (2, 5)


@pytest.mark.parametrize(("cache_bytes", "copies"), [(24, 1), (48, 2), (72, 3), (4096, 6)])
def test_input_copies_total_twice_the_l2_cache_size(monkeypatch, cache_bytes, copies):
    mock_gpu(monkeypatch, calls_per_burst=6).L2_cache_size = cache_bytes
    loss, addresses = make_recording_loss(torch.Tensor.data_ptr)
    monkeypatch.setattr(measure, "evict_cache", lambda device: addresses.append("evicted"))
    run_contenders(make_toy_case(fusedloss=loss), rounds=1)
    burst = [address for address in addresses[addresses.index("evicted") :] if address != "evicted"]
    assert len(set(burst)) == copies and burst == burst[:copies] * (6 // copies)


@pytest.mark.parametrize(("strided", "layout"), [("rows", ((6, 1), 1)), ("columns", ((6, 2), 0))])
def test_copies_preserve_strides_and_storage_offset(monkeypatch, strided, layout):
    mock_gpu(monkeypatch, calls_per_burst=3).L2_cache_size = 4096
    loss, layouts = make_recording_loss(lambda x: (x.stride(), x.storage_offset()))
    assert (
        run_contenders(make_toy_case(options={"strided": strided}, fusedloss=loss), rounds=1)["fusedloss"]["status"]
        == "ok"
    )
    assert set(layouts) == {layout}


def test_no_gradient_outlives_its_call(monkeypatch):
    mock_gpu(monkeypatch, calls_per_burst=3).L2_cache_size = 4096
    loss, leaves = make_recording_loss(lambda x: x)
    run_contenders(make_toy_case(fusedloss=loss), rounds=1)
    assert [leaf.grad for leaf in leaves[-3:]] == [None] * 3


def test_varying_batch_changes_size_and_counts_recompilations(monkeypatch):
    mock_gpu(monkeypatch, calls_per_burst=20)
    seen_sizes = set()

    def recompiling_loss(x):
        if len(x) not in seen_sizes and triton.knobs.compilation.listener:
            triton.knobs.compilation.listener(cache_hit=False)
        seen_sizes.add(len(x))
        return sum_squares(x)

    loss, sizes = make_recording_loss(len)
    rows = run_contenders(
        make_toy_case((8000, 1), {"varying": True}, fusedloss=loss, recompiling_loss=recompiling_loss), rounds=1
    )
    assert len(set(sizes[-20:])) > 10 and all(7000 <= size <= 8000 for size in sizes)
    assert rows["fusedloss"]["compiles"] == 0 and rows["recompiling_loss"]["compiles"] > 10


def test_kernel_compilations_are_counted():
    with compile_launches("sm_90") as launches, measure.count_compilations() as compiles:
        fusedloss.mse_loss(*torch.zeros(2, 5, device=CPU))
    assert sum(compiles) == len(launches) > 0


def test_graph_compilations_are_counted():
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with measure.count_compilations() as compiles:
        for size in 2, 3, 2:
            compiled(torch.zeros(size))
    assert sum(compiles) == 2


def test_rounds_are_shuffled(monkeypatch):
    mock_gpu(monkeypatch)
    order = []
    contenders = {name: lambda x, name=name: order.append(name) or sum_squares(x) for name in "abcd"}
    run_contenders(make_toy_case(**contenders), rounds=12)
    rounds = {tuple(order[-48:][start : start + 4]) for start in range(0, 48, 4)}
    assert len(rounds) > 1 and all(sorted(names) == list("abcd") for names in rounds)


def test_warm_up_precedes_rounds_and_slow_contenders_stop_at_time_budget(monkeypatch):
    mock_gpu(monkeypatch)
    monkeypatch.setattr(timer, "TIME_BUDGET_MS", 60)
    calls = collections.Counter()

    def make_counting_loss(name, seconds):
        def compute_loss(x):
            calls[name] += 1
            time.sleep(seconds)
            return sum_squares(x)

        return compute_loss

    case = make_toy_case(fusedloss=make_counting_loss("fusedloss", 0), slow=make_counting_loss("slow", 0.02))
    assert run_contenders(case)["slow"]["times_ms"] == []
    assert calls == {"fusedloss": 1, "slow": 1}

    calls.clear()
    rows = run_contenders(case, rounds=4)
    assert len(rows["slow"]["times_ms"]) == 3 and min(rows["slow"]["times_ms"]) >= 20
    fusedloss_row = rows["fusedloss"]
    assert calls["fusedloss"] - len(fusedloss_row["times_ms"]) * fusedloss_row["calls_per_round"] >= 3
    assert fusedloss_row["extra_bytes"] == 1000 - 4 * 3 * 4


def test_the_fastest_config_that_fits_in_memory_is_timed_and_recorded(monkeypatch):
    mock_gpu(monkeypatch)

    def delayed_loss(x, delay):
        if delay == 0:
            raise torch.OutOfMemoryError
        time.sleep(delay)
        return sum_squares(x)

    peer = Contender(delayed_loss, configs=[{"delay": 0.05}, {"delay": 0}, {"delay": 0.001}, {"delay": 0.04}])
    assert run_contenders(make_toy_case(peer=peer), rounds=1)["peer"]["variant"] == "delay=0.001"
    assert (
        run_contenders(make_toy_case(peer=peer._replace(get_variant=lambda: "kernel")))["peer"]["variant"]
        == "kernel, delay=0.05"
    )


def test_failure_in_timed_round_is_recorded_in_its_row(monkeypatch):
    mock_gpu(monkeypatch)
    steps = iter(range(timer.WARM_UP_STEPS + 2))
    rows = run_contenders(
        make_toy_case(flaky_peer=lambda x: sum_squares(x) + 0 * next(steps), fusedloss=sum_squares), rounds=2
    )
    assert rows["flaky_peer"]["status"] == "failed"
    assert len(rows["fusedloss"]["times_ms"]) == 2


def test_wrapped_out_of_memory_error_is_recognized():
    wrapped = RuntimeError("backend failed")
    wrapped.__context__ = torch.OutOfMemoryError()
    assert run_contenders(make_toy_case(peer=make_raising_function(wrapped)))["peer"]["status"] == "out_of_memory"


def test_problem_error_limits_override_defaults():
    def loss_with_gradient_error(x):
        return sum_squares(x) + 1e-3 * (x - x.detach()).sum()

    assert run_contenders(make_toy_case(fusedloss=loss_with_gradient_error))["fusedloss"]["status"] == "inaccurate"
    row = run_contenders(make_toy_case(error_limits={"x": 0.01}, fusedloss=loss_with_gradient_error))["fusedloss"]
    assert row["status"] == "ok" and [error["limit"] for error in row["errors"].values()] == [1e-5, 0.01]


def test_module_contender_is_opt_in_and_checked_against_limits():
    case = make_toy_case(fusedloss=sum_squares, **{"fusedloss-module": lambda x: 2 * sum_squares(x)})
    assert runner.has_passed(runner.run_case(case, runner.RunSettings(CPU, 0)))
    assert not runner.has_passed(runner.run_case(case, runner.RunSettings(CPU, 0, ["*"])))


@pytest.mark.gpu
def test_time_and_memory_are_measured_on_the_gpu():
    def allocating_loss(x):
        return sum_squares(x) + torch.zeros(2**28, device=x.device).sum()  # writes and reads 1 GiB

    floor_row, row = run_contenders(
        make_toy_case(fusedloss=allocating_loss), rounds=2, device=torch.device("cuda")
    ).values()
    assert row["extra_bytes"] == pytest.approx(2**30, rel=0.01)
    assert min(row["times_ms"]) > max(0.1, min(floor_row["times_ms"]))
