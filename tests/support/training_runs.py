"""Records a training run on one rank, to compare a fused run with the same engine's unfused run."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedloss.integrations import NotFusedWarning
from fusedloss.kernels.runtime.launch import intercept_launches, start_kernel
from fusedloss.reference import relative_error
from tests.support.accuracy import assert_close
from tests.support.ranks import run_on_ranks

WORLD_SIZE, STEP_COUNT, MICROBATCH_COUNT = 2, 3, 2


@contextlib.contextmanager
def record_and_run_launches():
    """Yield a list that receives each launch's kernel name and its arguments by name. The kernels still run."""
    launches = []

    def record_launch(kernel, grid, args, launch_options):
        launches.append((kernel.__name__, dict(zip(kernel.arg_names, args, strict=True))))
        start_kernel(
            kernel, grid, args, launch_options, torch.cuda.current_device() if torch.cuda.is_available() else -1
        )

    with intercept_launches(record_launch), torch.autograd.set_multithreading_enabled(False):
        yield launches


class _LogitsDetector(TorchDispatchMode):
    """Collects the shapes of new floating-point tensors that have a column for each class, or each of a shard's."""

    def __init__(self, vocab_size, hidden_size):
        super().__init__()
        self.column_counts, self.hidden_size, self.shapes = {vocab_size, vocab_size // WORLD_SIZE}, hidden_size, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_new_matrix = torch.is_tensor(result) and result.dim() > 1 and not operator.is_view
        if is_new_matrix and result.is_floating_point() and result.shape[-1] in self.column_counts:
            is_lazy = not getattr(result, "is_materialized", True)
            if result.shape[-2] not in (1, self.hidden_size) and not is_lazy:  # else a bias, or a transposed weight
                self.shapes.add(tuple(result.shape))
        return result


class TrainingRun:
    """The named tensors that a run recorded, its kernel launch count, and the shapes of its logits."""

    def __init__(self):
        self.tensors, self.launch_count, self.logits_shapes = {}, 0, set()

    @contextlib.contextmanager
    def monitor(self, vocab_size, hidden_size):
        """Count launches and detect logits in this context, and raise on any fallback."""
        detector = _LogitsDetector(vocab_size, hidden_size)
        with record_and_run_launches() as launches, detector, warnings.catch_warnings():
            warnings.simplefilter("error", NotFusedWarning)
            yield
        self.launch_count += len(launches)
        self.logits_shapes |= detector.shapes

    def record(self, name, tensor):
        full_tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        self.tensors[f"{len(self.tensors)}: {name}"] = full_tensor.detach().clone()

    def record_parameters(self, model, kind, get_tensor):
        """Record `get_tensor(parameter)` for each trainable parameter of `model`."""
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.record(f"{kind} of {name}", get_tensor(parameter))

    def apply_sgd_step(self, model):
        """Record the gradients of `model`, update its weights, and record those."""
        self.record_parameters(model, "gradient", lambda parameter: parameter.grad)
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
        self.record_parameters(model, "value", lambda parameter: parameter)
        model.zero_grad()


def run_fused_and_unfused(function, *args, world_size=WORLD_SIZE, **kwargs):
    """Return a pair for each rank: the results of `function(*args, is_fused, **kwargs)` with True and with False."""
    results = (run_on_ranks(world_size, function, *args, is_fused, **kwargs) for is_fused in (True, False))
    return zip(*results, strict=True)


def assert_runs_close(actual, expected):
    assert expected.tensors and list(actual.tensors) == list(expected.tensors)
    for name, tensor in actual.tensors.items():
        assert_close(tensor, expected.tensors[name], name=name)


def assert_only_first_is_fused(fused, unfused):
    assert fused.launch_count > 0 and unfused.launch_count == 0
    assert unfused.logits_shapes and not fused.logits_shapes, fused.logits_shapes


def assert_fused_run_matches(fused, unfused):
    """Assert that the runs recorded the same values, that only `fused` ran kernels, and only `unfused` had logits."""
    assert_runs_close(fused, unfused)
    assert_only_first_is_fused(fused, unfused)


def assert_bfloat16_run_accurate(fused, unfused, float32_run):
    """Assert that each error of `fused` against `float32_run` is within the tolerance, or twice that of `unfused`."""
    for name, expected in float32_run.tensors.items():
        allowance = 2 * relative_error(unfused.tensors[name], expected)
        assert_close(fused.tensors[name], expected, torch.bfloat16, name=name, allowance=allowance)
    assert_only_first_is_fused(fused, unfused)


@contextlib.contextmanager
def set_launcher_environment(**variables):
    """Set the variables that torchrun gives a rank, and `variables`. Yield the `MonkeyPatch` that undoes it."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        yield monkeypatch
