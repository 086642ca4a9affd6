"""A head that is its own data-parallel unit, whose parameters the parent module passes to a loss.

The unit's hooks do not run, so the loss receives `DTensor`s, on ranks that hold different batches.
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial

import fusedloss
from fusedloss import reference
from tests.support.accuracy import assert_close
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytestmark = USES_RANK_POOL

WORLD_SIZE, ROW_COUNT, HIDDEN_SIZE, CLASS_COUNT = 2, 5, 8, 11


def gather_parameter(parameter):
    """Gather `parameter` as the error for a `DTensor` argument suggests."""
    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)


def compute_cross_entropy(namespace, hidden, weight, bias, target):
    return namespace.linear_cross_entropy(hidden, weight, target, linear_bias=bias)


def compute_token_stats(namespace, hidden, weight, bias, target):
    return namespace.linear_token_stats(hidden, weight, target, linear_bias=bias).log_prob.mean()


def compute_margin_softmax(namespace, hidden, weight, bias, target):
    return namespace.margin_softmax_loss(hidden, weight, target, scale=4.0) + bias.square().sum()


def compute_distillation(namespace, hidden, weight, bias, target):
    return namespace.linear_distillation_loss(hidden, fusedloss.LinearHead(weight, bias), hidden, -weight, target)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), torch.nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

    def forward(self, compute_loss, namespace, inputs, target, convert=lambda parameter: parameter):
        return compute_loss(namespace, self.body(inputs), convert(self.head.weight), convert(self.head.bias), target)


def make_batch(step, rank):
    torch.manual_seed(1 + WORLD_SIZE * step + rank)
    return torch.randn(ROW_COUNT, HIDDEN_SIZE), torch.randint(CLASS_COUNT, (ROW_COUNT,))


def train_replicas(layout, compute_loss, accepts_dtensors):
    """Return this rank's local gradients after two accumulated steps."""
    model = Model()
    for module in (model.head, model):
        if layout == "replicate":
            replicate(module, mesh=init_device_mesh("cpu", (WORLD_SIZE,), mesh_dim_names=("replicate",)))
        else:
            fully_shard(module, mesh=init_device_mesh("cpu", (WORLD_SIZE, 1), mesh_dim_names=("replicate", "shard")))
    for step in range(2):
        arguments = compute_loss, fusedloss, *make_batch(step, dist.get_rank())
        model(*arguments, *(() if accepts_dtensors else (gather_parameter,))).backward()
    gradients = {name: parameter.grad.to_local() for name, parameter in model.named_parameters()}
    if not accepts_dtensors:
        with pytest.raises(TypeError, match=r"full_tensor\(grad_placements=\[Partial\('avg'\)\] \* .*ndim\)"):
            model(*arguments)
    return gradients


@pytest.mark.parametrize(
    ("layout", "compute_loss", "accepts_dtensors"),
    [
        ("replicate", compute_cross_entropy, True),
        ("fully_shard on a 2 x 1 mesh", compute_token_stats, True),
        ("fully_shard on a 2 x 1 mesh", compute_margin_softmax, False),
        ("replicate", compute_distillation, False),
    ],
)
def test_gradients_are_averaged_directly_or_by_the_call_that_the_error_suggests(layout, compute_loss, accepts_dtensors):
    with torch.device("cpu"):
        model = Model().double()
        for step in range(2):
            for rank in range(WORLD_SIZE):
                inputs, target = make_batch(step, rank)
                (model(compute_loss, reference, inputs.double(), target) / WORLD_SIZE).backward()
    for gradients in run_on_ranks(WORLD_SIZE, train_replicas, layout, compute_loss, accepts_dtensors):
        for name, parameter in model.named_parameters():
            assert_close(gradients[name], parameter.grad, name=name)
