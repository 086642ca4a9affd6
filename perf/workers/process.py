"""A worker process, which runs one task at a time. It is restarted after a crash."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest import mock

import torch

from fusedloss.perf.harness import measure
from fusedloss.perf.workers import caches

LOG_NAME = "fusedloss-perf-workers.log"
TIMEOUT_SECONDS = 300  # the longest time that a task may spend on one contender

Task = Callable[[Callable[[str], None]], Any]
"""A picklable function. Its argument is a callback, to which it passes each contender's name before running it."""


class TaskResult(NamedTuple):
    value: Any = None  # the task's return value
    exception: str | None = None  # "WorkerDied", "GpuContextLost", "Timeout", or the class that the task raised
    contender: str | None = None  # the last contender that the task started, if there is an `exception`


class Worker:
    """A context manager whose process starts with the first task, and has exited when the context ends."""

    def __init__(self, output_directory: Path) -> None:
        """The worker uses the caches in `output_directory`, and appends its output to `LOG_NAME` there."""
        self._output_directory = output_directory.resolve()
        self._process: BaseProcess | None = None
        self._contender: str | None = None
        self._last_message_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def submit(self, task: Task) -> None:
        if self._process is None or not self._process.is_alive():
            self.stop()
            self._start()
        self._contender, self._last_message_time = None, time.monotonic()
        with contextlib.suppress(ConnectionError):  # the process has just died, which `poll_result` reports
            self.connection.send(task)

    def poll_result(self, timeout_seconds: float = 0) -> TaskResult | None:
        """Wait for at most one message, and return the submitted task's result, or None if it is still running."""
        if self.connection.poll(timeout_seconds):
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                message = TaskResult(exception="WorkerDied")
        elif time.monotonic() - self._last_message_time > TIMEOUT_SECONDS:
            message = TaskResult(exception="Timeout")
        else:
            return None
        if isinstance(message, str):
            self._contender, self._last_message_time = message, time.monotonic()
            return None
        if message.exception:
            self.stop()
            return message._replace(contender=self._contender)
        return message

    def run_task(self, task: Task) -> TaskResult:
        self.submit(task)
        while (task_result := self.poll_result(1)) is None:
            pass
        return task_result

    def stop(self) -> None:
        """Kill the process and its children, and wait until it has released its GPU memory."""
        if self._process is not None and self._process.pid is not None:
            self._process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()
            self.connection.close()
        self._process = None

    def _start(self) -> None:
        # The fork server imports PyTorch once and never initializes CUDA, even if this process has.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "fusedloss.perf.cases"])
        self.connection, child_connection = context.Pipe()
        arguments = child_connection, self._output_directory, torch.get_float32_matmul_precision()
        self._process = context.Process(target=_serve_tasks, args=arguments)
        with child_connection, mock.patch.dict(os.environ, caches.make_environment(self._output_directory)):
            self._process.start()


def _serve_tasks(connection: Connection, output_directory: Path, float32_matmul_precision: str) -> None:
    """Run the tasks from `connection`, until the parent closes it or exits."""
    os.setpgid(0, 0)  # so that `Worker.stop` also kills compilers, and Ctrl-C reaches only the parent
    os.environ.update(caches.make_environment(output_directory))  # the fork server has those of the first worker
    torch.set_float32_matmul_precision(float32_matmul_precision)  # the result file records the parent's
    with (output_directory / LOG_NAME).open("ab") as log_file:
        for descriptor in 1, 2:
            os.dup2(log_file.fileno(), descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task = connection.recv()
            try:
                task_result = TaskResult(task(connection.send))
            except Exception as error:
                traceback.print_exc()
                task_result = TaskResult(exception=type(error).__name__)
            connection.send(TaskResult(exception="GpuContextLost") if measure.has_fatal_gpu_error() else task_result)
