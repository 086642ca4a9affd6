"""Runs a function on a pool of processes, connected by gloo on the loopback interface.

pytestmark = USES_RANK_POOL

def sum_over_ranks(start):  # at module level, so that the processes can import it
    value = torch.tensor(start + dist.get_rank())
    dist.all_reduce(value)
    return value

def test_sum_over_ranks():
    assert run_on_ranks(2, sum_over_ranks, 10) == [21, 21]
"""

import io
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

USES_RANK_POOL = pytest.mark.xdist_group("ranks")  # one worker runs all such tests, and starts the processes once

_COLLECTIVE_KINDS = "allgather", "allreduce", "reducescatter", "alltoall", "broadcast"
_pool = []  # (process, connection) by rank. They are daemons, so they end with the session.


def run_on_ranks(world_size, function, *args, timeout=180, **kwargs):
    """Return each rank's result of `function(*args, **kwargs)`, called with a new default process group and seed 0.

    The ranks have no GPU, and tensor arguments are moved to the CPU. The test fails as soon as a rank raises or exits,
    or after `timeout` seconds.
    """
    while len(_pool) < world_size:
        _pool.append(_start_worker())
    connections = [connection for _, connection in _pool[:world_size]]
    with tempfile.TemporaryDirectory() as directory:
        try:
            for rank, connection in enumerate(connections):
                _send_message(connection, (f"file://{directory}/store", rank, world_size, function, args, kwargs))
            return _wait_for_results(connections, timeout)
        except BaseException:
            _stop_workers()  # other ranks may be blocked in a collective
            raise


class CollectiveRecorder(TorchDispatchMode):
    """Appends each collective's kind, such as "allgather", and the bytes of this rank's input to the list `calls`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # the mode then sees the operators on the local tensors
        name = operator.__name__.replace("_", "")
        kind = next((kind for kind in _COLLECTIVE_KINDS if kind in name), None)
        if "c10d" in operator.namespace and kind:
            has_output_argument = operator.namespace == "c10d" and kind not in ("allreduce", "broadcast")
            self.calls.append((kind, sum(tensor.nbytes for tensor in tree_leaves(args[has_output_argument]))))
        return operator(*args, **(kwargs or {}))


def _wait_for_results(connections, timeout):
    deadline, results = time.monotonic() + timeout, {}
    while pending_ranks := {connection: rank for rank, connection in enumerate(connections) if rank not in results}:
        ready = multiprocessing.connection.wait(pending_ranks, max(0, deadline - time.monotonic()))
        if not ready:
            pytest.fail(f"ranks {list(pending_ranks.values())} did not finish in {timeout} s", pytrace=False)
        for connection in ready:
            rank = pending_ranks[connection]
            try:
                failure, results[rank] = _receive_message(connection)
            except (EOFError, ConnectionError):
                failure = "the process exited"
            if failure:
                pytest.fail(f"rank {rank}: {failure}", pytrace=False)
    return [results[rank] for rank in range(len(connections))]


def _start_worker():
    context = multiprocessing.get_context("spawn")
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=_run_worker, args=(child_connection,), daemon=True)
    process.start()
    child_connection.close()
    return process, parent_connection


def _stop_workers():
    while _pool:
        process, connection = _pool.pop()
        process.kill()
        process.join()
        connection.close()


def _run_worker(connection):
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    while True:
        try:
            store, rank, world_size, function, args, kwargs = _receive_message(connection)
        except EOFError:
            return
        try:
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
            torch.manual_seed(0)
            result = function(*args, **kwargs)
            dist.barrier()  # no rank closes its sockets while another still reads
            dist.destroy_process_group()
            _send_message(connection, (None, result))
        except BaseException:  # pytest's failures do not derive from `Exception`
            _send_message(connection, (traceback.format_exc(), None))


def _send_message(connection, message):
    buffer = io.BytesIO()
    torch.save(message, buffer)
    connection.send_bytes(buffer.getbuffer())


def _receive_message(connection):
    return torch.load(io.BytesIO(connection.recv_bytes()), map_location="cpu", weights_only=False)
