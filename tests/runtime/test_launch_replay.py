"""A repeated call is recorded once and then replayed. tests/contract checks each loss under replay."""

import os
import random
import subprocess
import sys
import threading
import weakref
from typing import NamedTuple

import pytest
import torch

from fusedloss import cross_entropy
from fusedloss.kernels.runtime.launch import interception
from fusedloss.kernels.runtime.launch_replay import MAX_CACHE_ENTRIES, record_and_replay
from tests.support.accuracy import assert_accurate
from tests.support.inputs import make_logits_and_target

pytestmark = pytest.mark.fast


def make_counted_launcher(function):
    """Return `function` under `record_and_replay`, and a list that grows whenever its Python code runs."""
    runs = []

    def launcher(*args):
        runs.append(None)
        return function(*args)

    return record_and_replay(launcher), runs


def test_launcher_runs_twice_per_layout_and_replay_uses_new_values():
    add, runs = make_counted_launcher(lambda pair, factor: (pair[0] + factor * pair[1], None))
    for step in range(5):
        left, right = torch.randn(2, 4).unbind()
        total, none_output = add((left, right), 3.0)
        assert torch.equal(total, left + 3.0 * right) and none_output is None, step
    assert len(runs) == 2


@pytest.mark.parametrize(
    "change_layout",
    [
        lambda x: x[:, :2],
        lambda x: x.T,
        lambda x: x.half(),
        lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(4, 4),
    ],
    ids=["shape", "strides", "dtype", "alignment"],
)
def test_different_layout_is_not_replayed(change_layout):
    double, runs = make_counted_launcher(lambda x: 2 * x)
    for _ in range(3):
        double(torch.ones(4, 4))
    double(change_layout(torch.ones(4, 4)))
    assert len(runs) == 3


def test_record_of_another_type_with_equal_fields_is_not_replayed():
    class Doubling(NamedTuple):
        x: torch.Tensor
        factor = 2

    class Tripling(NamedTuple):
        x: torch.Tensor
        factor = 3

    scale = record_and_replay(lambda record: record.factor * record.x)
    for _ in range(3):
        scale(Doubling(torch.ones(1)))
    assert scale(Tripling(torch.ones(1))).item() == 3


def test_frequent_size_is_recorded_and_random_sizes_rarely_are():
    recorded_sizes = []

    def launcher(x):
        if interception.interceptor:
            recorded_sizes.append(len(x))
        return 2 * x

    double, generator = record_and_replay(launcher), random.Random(0)
    for step in range(3000):
        double(torch.ones(1 if step % 50 == 0 else 2 + generator.randrange(2 * MAX_CACHE_ENTRIES)))
    assert recorded_sizes.count(1) == 1
    assert len(recorded_sizes) < 60


def test_cache_evicts_beyond_max_entries():
    double, runs = make_counted_launcher(lambda x: 2 * x)
    for size in [1, 1, *range(2, 2 + MAX_CACHE_ENTRIES), 1]:
        double(torch.ones(size))
    assert len(runs) == MAX_CACHE_ENTRIES + 3


def test_arguments_aliased_during_recording_may_differ_in_replay():
    subtract, _ = make_counted_launcher(lambda left, right: left - right)
    ones = torch.ones(3)
    for _ in range(2):
        subtract(ones, ones)
    assert subtract(3 * ones, ones).tolist() == [2, 2, 2]


def test_recording_keeps_no_tensor_alive():
    double, _ = make_counted_launcher(lambda x: 2 * x)
    for _ in range(3):
        x = torch.ones(3)
        references = [weakref.ref(x), weakref.ref(double(x))]
        del x
        assert [reference() for reference in references] == [None, None]


def test_replay_is_thread_safe():
    double, _ = make_counted_launcher(lambda x: x + x)
    results = {}

    def run_calls(value):
        results[value] = {double(torch.full((3,), value, device="cpu"))[0].item() for _ in range(200)}

    threads = [threading.Thread(target=run_calls, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {value: {2 * value} for value in range(4)}


def test_error_during_recording_or_replay_does_not_affect_later_calls():
    with torch.device("cpu"):
        for _ in range(3):
            logits, target = make_logits_and_target(5, 11)
            with pytest.raises(IndexError):
                cross_entropy(logits, target + 11)
            assert_accurate(cross_entropy, logits, target)


@pytest.mark.parametrize(
    ("environment", "prelude"),
    [({"FUSEDLOSS_REPLAY": "0", "TRITON_INTERPRET": "1"}, ""), ({}, "del torch._C._dynamo.guards._empty_strided_cuda")],
    ids=["disabled, under TRITON_INTERPRET", "missing private name"],
)
def test_without_replay_every_call_runs_its_launcher(environment, prelude):
    """A process takes seconds to start, so the first also checks that losses run if TRITON_INTERPRET is set."""
    script = f"""
import torch
{prelude}
import fusedloss
from fusedloss.kernels.runtime.launch_replay import record_and_replay

runs = []
double = record_and_replay(lambda x: runs.append(None) or 2 * x)
for _ in range(4):
    double(torch.ones(1))
    loss = fusedloss.mse_loss(torch.ones(2), torch.full((2,), 4.0))
print(len(runs), loss.item(), round(fusedloss.cross_entropy(torch.zeros(3, 2), torch.ones(3).int()).item(), 4))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True)
    assert output.split() == ["4", "9.0", "0.6931"]
