"""PyTorch's private names: each exists and behaves as expected, and only compat.py uses them."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fusedloss
from fusedloss.kernels.runtime import compat

pytestmark = pytest.mark.fast

PRIVATE_NAME = re.compile(
    r"\b(torch|Tensor|compiler|forward_ad|dist|nn)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _"
    r"|\.(_version|_schema|_modules|_local_tensor|_\w+_hooks)\b"
)


def test_only_compat_uses_private_names():
    root = Path(fusedloss.__file__).parent
    sources = [path for name in (".", "autograd", "kernels") for path in (root / name).rglob("*.py")]
    lines = [(path.name, line) for path in sources if path.name != "compat.py" for line in path.read_text().split("\n")]
    assert len(sources) > 100
    assert [(name, line) for name, line in lines if PRIVATE_NAME.search(line)] == []


def test_import_error_lists_every_missing_name():
    script = "import torch; del torch._assert_async, torch._C._current_graph_task_id; import fusedloss"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.search("ImportError: .* lacks torch._assert_async, torch._C._current_graph_task_id", error)


def test_replay_api_is_available():
    assert compat.REPLAY_API is not None


def test_unbound_private_names_behave_as_expected():
    marked, expected = compat.run_while_tracing(lambda: None), torch.compiler.assume_constant_result(lambda: None)
    assert vars(marked) and vars(marked).items() <= vars(expected).items()
    assert "_is_fsdp_managed_module = True" in inspect.getsource(fully_shard)
    assert isinstance(compat.count_compiled_graphs(), int)


def test_transforms_are_detected():
    assert compat.describe_active_transform() is None and not compat.is_under_vmap()
    with forward_ad.dual_level():
        assert "forward-mode" in compat.describe_active_transform()
    observed = []

    def record_state(x):
        observed.append((compat.is_under_vmap(), compat.describe_active_transform()))
        return x

    torch.vmap(record_state)(torch.ones(2))
    assert observed == [(True, "it is called under a torch.func transform")]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_is_detected_in_forward_and_in_recomputation(use_reentrant):
    observed = []

    def record_state(x):
        observed.append((compat.has_checkpoint_hooks(), compat.get_backward_position()))
        return x.exp()

    sequence_number = compat.get_next_sequence_number()
    checkpoint(record_state, torch.ones((), requires_grad=True), use_reentrant=use_reentrant).backward()
    (hooks_in_forward, forward_position), (hooks_in_backward, backward_position) = observed
    assert hooks_in_forward == hooks_in_backward == (not use_reentrant)
    assert forward_position is None and backward_position.sequence_number >= sequence_number


def test_module_hooks_include_global_hooks():
    module, hook = torch.nn.Identity(), lambda *args: None
    with module.register_forward_hook(hook), torch.nn.modules.module.register_module_forward_pre_hook(hook):
        assert compat.get_module_hooks(module) == [hook, hook]
    assert compat.get_module_hooks(module) == []
