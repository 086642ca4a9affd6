"""Triton's real JIT and launcher, and the GPU branch of launch replay, on the stub driver.

The stub stays installed for the life of a process, so these tests run in one child process.
"""

import concurrent.futures
import functools
import gc
import multiprocessing
import struct
import threading
from unittest import mock

import pytest
import torch
import triton

import fusedloss
from fusedloss.kernels.common.reduction import reduce_loss_kernel
from fusedloss.kernels.runtime import launch, launch_replay
from fusedloss.perf import stub_driver
from tests.support import large_calls
from tests.support.kernels import find_kernels
from tests.support.large_calls import make_batch_call, make_elementwise_call, make_logits_call

pytestmark = [
    pytest.mark.fast,
    pytest.mark.xdist_group("stub driver"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the whole suite takes the real launch path"),
]

_NAMES = ["50,257 classes", "small triplet batch", "large triplet batch", "memory bank", "batch-all", "semi-hard"]
_NAMES += ["contrastive", "SupCon", "symmetric InfoNCE", "many given triplets", "given pairs", "sigmoid focal"]
_NAMES += ["binary", "head", "per-token head", "SigLIP", "distillation", "linear distillation", "quantized head"]
_NAMES += ["small InfoNCE", "small margin softmax"]
CALLS = {name: large_calls.CALLS[name] for name in _NAMES} | {
    "focal": lambda: make_logits_call(256, 1000, loss=fusedloss.focal_loss),
    "binary with logits": lambda: make_elementwise_call(fusedloss.binary_cross_entropy_with_logits),
    "squared error": lambda: make_elementwise_call(fusedloss.mse_loss),
    "mining": lambda: make_batch_call(256, 512, loss=fusedloss.mine_batch_hard),
}
STRUCT_FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "u1": "?", "i1": "?"}


@pytest.fixture(scope="module")
def child_process():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), get_driver) as executor:
        yield executor


@functools.cache
def get_driver():
    """Install the stub driver, and remove the body of every kernel.

    The stub runs no code, and a launch depends only on the kernel's signature. Compiling the bodies takes minutes, and
    tests/compile covers it. Triton's cache is keyed by the source, so it does not confuse the two forms.
    """
    torch.set_num_threads(1)
    for kernel in find_kernels():
        signature = kernel.src.split("\n")[: kernel.parse().body[0].body[0].lineno - 1]
        kernel._unsafe_update_src("\n".join([*signature, "    pass\n"]))
    return stub_driver.install("sm_90")


def count_launches(step):
    initial_count = get_driver().launch_count
    step()
    return get_driver().launch_count - initial_count


def run_in_two_threads(function):
    barrier = threading.Barrier(2)
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        for future in [executor.submit(lambda: (barrier.wait(), function())) for _ in range(2)]:
            future.result()


def pack_expected_parameters(signature_type, value):
    """Return the kernel parameters for the argument `value`, as bytes, without using Triton's launcher."""
    if isinstance(signature_type, tuple):
        return [each for pair in zip(signature_type, value, strict=True) for each in pack_expected_parameters(*pair)]
    if signature_type == "constexpr":
        return []
    if signature_type.startswith("tensordesc"):  # the stub's descriptor starts with the address
        shape = [struct.pack("i", size) for size in value.shape]
        return [struct.pack("Q", value.base.data_ptr()), *shape, *(struct.pack("q", each) for each in value.strides)]
    if signature_type.startswith("*"):
        return [struct.pack("Q", value.data_ptr())]
    return [struct.pack(STRUCT_FORMATS[signature_type], value)]


def compare_replayed_launches(call_name):
    """Follow each replayed launch with a direct launch on the same tensors, and assert that they are equal.

    Return the number of comparisons in three steps on each of two threads, and the number of launches in one step.
    """
    compared_kernels, record_launch = [], launch_replay._Recording._record_launch

    def compare_with_direct_launch(kernel, grid, args, options):
        replayed = get_driver().pop_last_launch()
        binary = launch.run_on_cpu(kernel, grid, args, options)
        assert replayed == get_driver().pop_last_launch(), kernel.__name__
        *actual, _, _ = replayed.parameters  # Triton adds two scratch pointers
        expected = pack_expected_parameters(tuple(binary.src.signature.values()), args)
        assert [each[:8] for each in actual] == expected, kernel.__name__
        compared_kernels.append(kernel)

    def record_launch_and_comparison(recording, *launch):
        record_launch(recording, *launch)
        recording.lines.append(recording.make_source(compare_with_direct_launch) + recording.make_source(launch))

    step = CALLS[call_name]().run
    with mock.patch.object(launch_replay, "ENABLED", False):
        launch_count = count_launches(step)
    with mock.patch.object(launch_replay._Recording, "_record_launch", record_launch_and_comparison):
        for _ in range(3):
            step()
        compared_kernels.clear()
        run_in_two_threads(lambda: [step() for _ in range(3)])
    return len(compared_kernels), launch_count


@pytest.mark.parametrize("call_name", CALLS)
def test_replayed_launches_equal_direct_launches_on_two_threads(child_process, call_name):
    comparison_count, launch_count = child_process.submit(compare_replayed_launches, call_name).result()
    assert comparison_count == 2 * 3 * launch_count > 0


def make_small_step(row_count):
    logits, target = torch.zeros(row_count, 1000, dtype=torch.bfloat16), torch.zeros(row_count, dtype=torch.int64)
    return lambda: fusedloss.cross_entropy(logits, target)


def count_launches_after_cache_eviction():
    """If two threads compile one kernel concurrently, Triton's cache keeps only the later binary."""
    step = make_small_step(32)
    reduce_loss_kernel.device_caches.clear()
    run_in_two_threads(step)
    step()
    reduce_loss_kernel.device_caches.clear()
    gc.collect()
    return count_launches(step)


def test_recording_keeps_its_kernels_loaded(child_process):
    assert child_process.submit(count_launches_after_cache_eviction).result() == 2


def count_hook_calls_and_launches(hook_name):
    step, hook_calls, hook_chain = make_small_step(48), [], getattr(triton.knobs.runtime, hook_name)
    for _ in range(3):
        step()
    hook_chain.add(hook_calls.append)
    try:
        launch_count = count_launches(step)
    finally:
        hook_chain.remove(hook_calls.append)
    return len(hook_calls), launch_count


@pytest.mark.parametrize("hook_name", ["launch_enter_hook", "launch_exit_hook"])
def test_launch_hook_is_called_for_every_kernel_of_a_recorded_call(child_process, hook_name):
    assert child_process.submit(count_hook_calls_and_launches, hook_name).result() == (2, 2)
