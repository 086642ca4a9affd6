"""Runs one contender's forward and backward pass on a problem, for timing, checking or measuring memory."""

import functools

import torch
from torch import Tensor

from fusedloss.perf.harness import accuracy, measure
from fusedloss.perf.harness.case import BenchmarkProblem, Contender, LossAndGradients, Step
from fusedloss.perf.harness.input_pool import InputPool, NamedInputs

MAX_FLOAT16_LOSS_SCALE = 2**15  # eager PyTorch returns a float16 loss, so `grad_output` must fit float16


class ForwardBackward:
    def __init__(self, contender: Contender, problem: BenchmarkProblem) -> None:
        self._loss = contender.loss
        if contender.is_compiled:
            self._loss = torch.compile(
                self._loss, dynamic=None if problem.has_varying_batch else False, mode=contender.compile_mode
            )
        self._problem = problem
        self._grad_input_names = [name for name, tensor in problem.inputs.items() if tensor.requires_grad]
        self._grad_outputs: dict[float, Tensor | None] = {1: problem.grad_output}  # keyed by loss scale
        self.pool = InputPool(problem, contender.overwrites_inputs)

    def _run_backward(self, output: Tensor) -> float:
        """Run backward from `output`, and return the loss scale that was applied."""
        scale = self._problem.loss_scale
        if output.dtype == torch.float16:
            scale = min(scale, MAX_FLOAT16_LOSS_SCALE)
        if scale not in self._grad_outputs:
            unscaled = self._problem.grad_output
            self._grad_outputs[scale] = (torch.ones_like(output) if unscaled is None else unscaled) * scale
        grad_output = self._grad_outputs[scale]
        if self._problem.has_varying_batch and grad_output is not None and grad_output.dim():
            grad_output = grad_output[: len(output)]
        output.backward(grad_output)
        return scale

    def _run_step(self, inputs: NamedInputs) -> None:
        output = self._loss(*inputs.values())
        if self._grad_input_names:
            self._run_backward(output)
        for name in self._grad_input_names:
            inputs[name].grad = None

    def prepare_step(self, inputs: NamedInputs) -> Step:
        return functools.partial(self._run_step, inputs)

    def prepare_step_per_batch_size(self) -> list[Step]:
        """Return one step or, if the batch size varies, one for each size that may compile different kernels."""
        return [
            self.prepare_step(self.pool.get_call_inputs(row_count))
            for row_count in (None, *self.pool.list_warm_up_row_counts())
        ]

    def compute_result(self) -> LossAndGradients:
        """Return the loss and the unscaled gradients of one call."""
        inputs = self.pool.get_call_inputs()
        output = self._loss(*inputs.values())
        if not self._grad_input_names:  # a miner, which returns indices
            return {"loss": torch.stack(output)}
        scale = self._run_backward(output)
        gradients = accuracy.collect_gradients(inputs)
        if scale != 1:
            gradients = {name: gradient.float().div_(scale) for name, gradient in gradients.items()}
        return {"loss": output.detach()} | gradients

    def measure_extra_bytes(self) -> int:
        """Return the peak memory beyond inputs and gradients, clamped at 0: a gradient may reuse its input's memory."""
        gradient_bytes = sum(self._problem.inputs[name].nbytes for name in self._grad_input_names)
        return max(0, measure.measure_peak_bytes(self.prepare_step(self.pool.get_call_inputs())) - gradient_bytes)
