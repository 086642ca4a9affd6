"""The guarantees of every public function that only a GPU can test."""

import functools

import pytest
import torch
import torch.distributed as dist

from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_identical,
    evaluate_in_float64,
    evaluate_loss,
    use_deterministic_algorithms,
)
from tests.support.assertions import assert_device_assertion_fails
from tests.support.cases import (
    ROW_COUNT,
    accepts_group,
    has_class_targets,
    parametrize_all_functions,
    parametrize_cases,
)

pytestmark = pytest.mark.gpu


def copy_values(destinations, sources):
    for name, tensor in destinations.items():
        tensor.detach().copy_(sources[name].detach())


@parametrize_all_functions
def test_large_batch_is_bitwise_reproducible(case):
    tensors = case.make_tensors(3000)
    with use_deterministic_algorithms(case.uses_atomics):
        assert_identical(evaluate_loss(case.loss_fn, **tensors), evaluate_loss(case.loss_fn, **tensors))


@parametrize_cases(accepts_group)
def test_group_of_one_rank_does_not_change_the_result(case, tensors, tmp_path):
    """test_ranks.py runs several ranks in the interpreter. This runs the same kernels compiled, with NCCL."""
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_accurate(
            functools.partial(case.loss_fn, group=dist.group.WORLD), reference_fn=case.reference_fn, **tensors
        )
    finally:
        dist.destroy_process_group()


@parametrize_cases(has_class_targets)
def test_target_out_of_range_fails_a_device_assertion(case, request):
    statements = f"""
from tests.support.cases import CASES

case = CASES[{request.node.callspec.id!r}]
tensors = case.make_tensors({ROW_COUNT})
tensors["target"].view(-1)[-1] = 10**9
case.loss_fn(**tensors)
"""
    assert_device_assertion_fails(statements, "target")


@parametrize_all_functions
def test_call_does_not_synchronize_with_the_device(tiles, case, tensors):
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [evaluate_loss(case.loss_fn, **tensors) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_agree(results[-1], evaluate_in_float64(case.reference_fn, tensors))


@parametrize_all_functions
def test_cuda_graph_replays_with_new_inputs_and_grad_output(tiles, case, tensors):
    grad_output = torch.ones(())
    run_step = functools.partial(evaluate_loss, case.loss_fn, grad_output=grad_output, **tensors)
    for _ in range(3):
        run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured_result = run_step()
    for value in (1.0, 3.0, 3.0, 3.0, 1.0):
        copy_values(tensors, case.make_tensors(ROW_COUNT))
        grad_output.fill_(value)
        graph.replay()
        assert_agree(captured_result, evaluate_in_float64(case.reference_fn, tensors, grad_output=value))


@parametrize_all_functions
def test_kernels_run_on_the_current_stream(case, tensors):
    new_tensors = case.make_tensors(ROW_COUNT)
    expected = evaluate_loss(case.loss_fn, **new_tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(
            100_000_000
        )  # a kernel on any other stream would run before the copy, and read the old values
        copy_values(tensors, new_tensors)
        result = evaluate_loss(case.loss_fn, **tensors)
    torch.cuda.synchronize()
    assert_agree(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_all_functions
def test_kernels_run_on_the_device_of_the_inputs(case):
    with torch.device("cuda:1"):
        tensors = case.make_tensors(ROW_COUNT)
    result = assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **tensors)
    assert result.loss.device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0


@parametrize_all_functions
@pytest.mark.usefixtures("cpu_device")
def test_cpu_tensors_are_accepted_on_a_machine_with_a_gpu(case):
    assert assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **case.make_tensors(ROW_COUNT)).loss.is_cpu
