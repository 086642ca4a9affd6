"""A step with a fused miner allocates no tensor that is quadratic in the batch size."""

import pytest
import torch

import fusedloss
from fusedloss.kernels.runtime.compat import TorchDispatchMode
from fusedloss.kernels.runtime.tools.offline import record_launches

pytest.importorskip("pytorch_metric_learning")


from fusedloss.integrations import pytorch_metric_learning as fused
from tests.support.metric_learning import (
    HARD_MINER,
    OTHER_MINED_LOSSES,
    PAIR_LOSSES,
    SIMILARITY_MINER,
    make_module,
    originals,
)


class MaxNumelRecorder(TorchDispatchMode):
    """Records the element count of the largest tensor that an operator returns."""

    max_numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if torch.is_tensor(tensor):
                self.max_numel = max(self.max_numel, tensor.numel())
        return result


def measure_max_numel(library, name, miner, row_count, use_queue):
    """Return the largest element count in forward and backward, with an H100's launches recorded instead of run."""
    with torch.device("cpu"):
        embeddings, labels = torch.randn(row_count, 8, requires_grad=True), torch.arange(row_count) // 4
        loss, miner_module = make_module(library, name), make_module(library, miner)
        with record_launches("sm_90", lambda variant, grid: None), MaxNumelRecorder() as recorder:
            if use_queue:
                library.CrossBatchMemory(loss, 8, 2 * row_count, miner_module)(embeddings, labels).backward()
            else:
                loss(embeddings, labels, miner_module(embeddings, labels) if miner_module else None).backward()
    return recorder.max_numel


@pytest.mark.parametrize(("name", "use_queue"), [*((name, False) for name in PAIR_LOSSES), ("TripletMarginLoss", True)])
def test_batch_hard_allocates_no_distance_matrix(name, use_queue, monkeypatch):
    def mine_valid_indices(**arguments):
        """Replace the mined indices, which are uninitialized because no kernel runs."""
        fusedloss.mine_batch_hard(**arguments)
        anchors = torch.arange(len(arguments["labels"]))
        return anchors ^ 1, anchors ^ 4

    monkeypatch.setattr(fused._miners, "mine_batch_hard", mine_valid_indices)
    assert measure_max_numel(fused, name, HARD_MINER, 16384, use_queue) <= 128 * 16384


@pytest.mark.parametrize("use_queue", [False, True])
def test_original_allocates_distance_matrix(use_queue):
    assert measure_max_numel(originals, "TripletMarginLoss", HARD_MINER, 256, use_queue) >= 256**2


@pytest.mark.parametrize("use_queue", [False, True])
@pytest.mark.parametrize(("name", "miner"), [("MultiSimilarityLoss", SIMILARITY_MINER), *OTHER_MINED_LOSSES])
def test_deferred_miner_allocates_no_distance_matrix(name, miner, use_queue):
    assert measure_max_numel(fused, name, miner, 32768, use_queue) <= 32768**2 // 8
