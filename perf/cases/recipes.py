"""Contenders for a pytorch-metric-learning recipe, which is a miner followed by a loss."""

import importlib.util
from functools import cache, partial
from typing import Any

from torch import Tensor

from fusedloss.perf.cases.problems import METRIC_LEARNING_PEER
from fusedloss.perf.harness.case import FUSEDLOSS, Contender

DROP_IN = f"{FUSEDLOSS}-drop-in"  # the classes of fusedloss.integrations.pytorch_metric_learning

ModuleSpec = tuple[Any, ...]  # a class name, then its constructor's positional arguments


def make_recipe_contenders(miner: ModuleSpec, loss: ModuleSpec, *, is_euclidean: bool) -> dict[str, Contender]:
    """Return the library's contender and, if the library is installed, that of fusedloss's subclasses.

    `is_euclidean` replaces the classes' default distance by the Euclidean distance without normalization.
    """

    def compute_loss(is_fused: bool, embeddings: Tensor, labels: Tensor, *bank: Tensor) -> Tensor:
        indices = _make_module(miner, is_fused, is_euclidean)(embeddings, labels, None, *bank)
        return _make_module(loss, is_fused, is_euclidean)(embeddings, labels, indices, *bank)

    contenders = {METRIC_LEARNING_PEER: Contender(partial(compute_loss, False))}
    if importlib.util.find_spec("pytorch_metric_learning") is not None:
        contenders[DROP_IN] = Contender(partial(compute_loss, True))
    return contenders


@cache
def _make_module(spec: ModuleSpec, is_fused: bool, is_euclidean: bool) -> Any:
    from pytorch_metric_learning import distances, losses, miners

    from fusedloss.integrations import pytorch_metric_learning as fused

    name, *arguments = spec
    module_class = getattr(fused if is_fused else miners if name.endswith("Miner") else losses, name)
    return module_class(*arguments, distance=distances.LpDistance(normalize_embeddings=False) if is_euclidean else None)
