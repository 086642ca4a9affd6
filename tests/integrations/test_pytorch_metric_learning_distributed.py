"""The losses and miners work inside pytorch-metric-learning's distributed wrappers."""

import warnings

import pytest
import torch
import torch.distributed as dist

from fusedloss.integrations import NotFusedWarning
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import losses
from pytorch_metric_learning.distributed import DistributedLossWrapper, DistributedMinerWrapper

from tests.support.metric_learning import (
    HARD_MINER,
    SIMILARITY_MINER,
    assert_falls_back,
    assert_matches_original,
    make_embeddings,
    make_memory,
    make_module,
)

OBJECTIVES = "global", "local_anchor"


def compare_wrappers_on_rank():
    """Compare the wrapped losses with the originals on this rank, and return the fused values."""
    torch.manual_seed(dist.get_rank())
    embeddings, labels = make_embeddings(4), torch.tensor([0, 1, 0, 2 - dist.get_rank()])

    def make_distributed_step(name, miner=None, objective="global"):
        def run_step(library, x):
            indices = DistributedMinerWrapper(make_module(library, miner), objective)(x, labels) if miner else None
            return DistributedLossWrapper(make_module(library, name).to(x.dtype), objective)(x, labels, indices)

        return run_step

    def make_nested_step(objective, use_memory):
        def run_step(library, x):
            loss, miner = library.MultiSimilarityLoss(), library.MultiSimilarityMiner()
            if use_memory:
                nested = make_memory(library, loss, x.dtype, miner)
                nested(x.detach().flip(0), labels)  # so that the gathered batch wraps around
            else:
                nested = losses.MultipleLosses({"loss": loss}, {"loss": miner})
            return DistributedLossWrapper(nested, objective)(x, labels)

        return run_step

    fused_steps = [
        make_distributed_step("ContrastiveLoss"),
        make_distributed_step("ArcFaceLoss"),
        make_distributed_step("NTXentLoss", objective="local_anchor"),
        *(make_distributed_step("TripletMarginLoss", HARD_MINER, objective) for objective in OBJECTIVES),
        *(make_nested_step(objective, use_memory) for objective in OBJECTIVES for use_memory in (False, True)),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotFusedWarning)
        values = [assert_matches_original(step, embeddings).item() for step in fused_steps]
    # The wrapper validates its indices_tuple, which lists the pairs.
    assert_falls_back("its pairs are read", make_distributed_step("MultiSimilarityLoss", SIMILARITY_MINER), embeddings)
    return values


@USES_RANK_POOL
def test_distributed_wrappers_match_original():
    assert all(value > 0 for values in run_on_ranks(2, compare_wrappers_on_rank) for value in values)
