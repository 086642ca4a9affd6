"""The interpreter restores Triton after each launch, and the checked interpreter detects bugs that a GPU hides."""

import gc
import signal
import time

import pytest
import torch
import triton
import triton.language as tl

from fusedloss.kernels.runtime import interpreter
from fusedloss.kernels.runtime.launch import launch
from tests.support.checked import OutOfBoundsError, checked_interpreter

pytestmark = pytest.mark.fast

HALF = tl.constexpr(0.5)


@pytest.fixture(autouse=True)
def _cpu_device():
    with torch.device("cpu"):
        yield


@triton.jit
def access_memory(data, start, count, access: tl.constexpr):
    index = tl.arange(0, 8)
    if access == "load":
        tl.load(data + start + index, index < count)
    elif access == "store":
        tl.store(data + start + index, 1.0, index < count)
    else:
        tl.atomic_add(data + start + index, 1.0, index < count)


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
@pytest.mark.parametrize(("start", "count"), [(-1, 2), (10, 4), (2, 2)], ids=["before", "after", "in a gap"])
def test_out_of_bounds_access_raises_before_it_executes(access, start, count):
    storage = torch.zeros(5, 5)
    data = storage[1:4, 1:4]
    with pytest.raises(OutOfBoundsError, match=f"{access} in access_memory"):
        launch(access_memory, (1,), data, data, start, count, access)
    assert not storage.any()
    launch(access_memory, (1,), data, data, 10, 3, access)
    assert storage.sum() == (0 if access == "load" else 3)


@triton.jit
def compute_prefix_sum(data):
    """Contains a race: each program assumes that the previous one has finished."""
    ptr = data + tl.program_id(0)
    tl.store(ptr + 1, tl.load(ptr) + tl.load(ptr + 1))


def test_reversed_program_order_exposes_a_race():
    def run_kernel(order):
        data = torch.ones(4)
        with checked_interpreter(order):
            launch(compute_prefix_sum, (3,), data, data)
        return data.tolist()

    assert run_kernel(iter) == [1, 2, 3, 4]
    assert run_kernel(reversed) == [1, 2, 2, 2]


@triton.jit
def apply_constexpr_left_operands(data):
    x = tl.load(data)
    tl.store(data, tl.where(x > HALF * x, HALF + x, HALF - x) * tl.where(HALF < x, 2, 3))  # noqa: SIM300


def test_constexpr_is_valid_as_left_operand():
    data = torch.tensor([4.0])
    launch(apply_constexpr_left_operands, (1,), data, data)
    assert data.item() == 9


@triton.jit
def double_in_place(data):
    tl.store(data, tl.load(data) * 2)


@pytest.mark.parametrize("value", [2**30, -(2**30) - 1])
def test_int32_overflow_raises(value):
    data = torch.tensor([value], dtype=torch.int32)
    launch(
        double_in_place, (1,), data, torch.ones_like(data)
    )  # the fast path applies from the second call with these types
    with pytest.raises(OverflowError, match="int32"):
        launch(double_in_place, (1,), data, data)


@triton.jit
def apply_operators(left_ptr, right_ptr, output_ptr, constant: tl.constexpr):
    """Store the results of each operator that has a fast path, for a column and a row, and for `constant`."""
    index = tl.arange(0, 4)
    left, right = tl.load(left_ptr + index)[:, None], tl.load(right_ptr + index)[None, :]
    output_ptr += 4 * index[:, None] + index[None, :]
    tl.store(output_ptr, (left + right) * (left - right) + (constant - left) * constant)
    tl.store(output_ptr + 16, tl.where((left < right) & ~(left == constant) | (right >= constant), left, constant))
    if left.dtype.is_int():
        tl.store(output_ptr + 32, left // right + 10 * (left % right) + 100 * ((left | right) & constant))
    else:
        tl.store(output_ptr + 32, left / right / constant)


@pytest.mark.parametrize(
    ("left_dtype", "right_dtype", "constant"),
    [
        (torch.int32, torch.int32, -3),
        (torch.int32, torch.int64, 5),
        *((torch.float32, torch.float32, constant) for constant in (0.1, 3, -0.0, 1e-42, float("inf"))),
        (torch.float32, torch.int32, 0.1),
        (torch.float16, torch.bfloat16, 0.1),
    ],
    ids=str,
)
def test_fast_paths_equal_the_stock_interpreter(left_dtype, right_dtype, constant, monkeypatch):
    left, right = (torch.tensor([-7.3, 0.0, 5.0, 11.7]).to(left_dtype), torch.tensor([-2.1, 3, 5, 9]).to(right_dtype))

    def compute_bits():
        output = torch.zeros(48, dtype=torch.float64)
        launch(apply_operators, (1,), left, left, right, output, constant)
        return output.view(torch.int64)

    actual = compute_bits()
    monkeypatch.setattr(interpreter, "make_fast_path_patches", lambda patches: [])
    monkeypatch.setattr(interpreter, "_get_patches", interpreter._get_patches.__wrapped__)
    assert torch.equal(actual, compute_bits())


def test_keyboard_interrupt_at_any_time_restores_triton():
    owners = tl, tl.core, tl.tensor, tl.constexpr, tl.dtype, tl.block_type, triton.JITFunction

    def copy_namespaces():
        return [dict(vars(owner)) for owner in owners]

    data = torch.ones(4)
    launch(compute_prefix_sum, (1,), data, data)
    start = time.perf_counter()
    launch(compute_prefix_sum, (1,), data, data)
    duration, expected = time.perf_counter() - start, copy_namespaces()
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in one of the collector's callbacks
    try:
        for step in range(1, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, duration * step / 200)
                for _ in range(10_000):
                    launch(compute_prefix_sum, (1,), data, data)
            assert copy_namespaces() == expected
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous_handler)
