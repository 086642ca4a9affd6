"""pytorch-metric-learning's losses, miners and memory, on fused kernels.

Each class inherits its constructor, defaults and state dict from the library's class of the same name, and falls back
to that class for any call that the kernels do not support. Pickles refer to these files by path, so do not move them.

_forward.py         the `forward` of every loss and miner, which chooses between the kernels and the fallback
_settings.py        converts a module's attributes to kernel arguments, or raises `NotFused`
_batch.py           a labeled batch as kernel arguments, and its conversion to and from pair indices
_tuples.py          the `indices_tuple` types that the fused miners and memory pass to a loss
_miners.py          `BatchHardMiner`, and the miners that defer to a loss's kernel
_pair_losses.py     the losses over pairs and triplets
_margin_softmax.py  `ArcFaceLoss`, `CosFaceLoss` and `NormalizedSoftmaxLoss`
_memory.py          `CrossBatchMemory`
_migration.py       loads the pickles and state dicts of fusedloss 0.3
_version_check.py   rejects an old version of the library on import
"""

from fusedloss.integrations.pytorch_metric_learning import _version_check  # noqa: F401
from fusedloss.integrations.pytorch_metric_learning._margin_softmax import (
    ArcFaceLoss,
    CosFaceLoss,
    NormalizedSoftmaxLoss,
)
from fusedloss.integrations.pytorch_metric_learning._memory import CrossBatchMemory
from fusedloss.integrations.pytorch_metric_learning._miners import (
    BatchHardMiner,
    MultiSimilarityMiner,
    PairMarginMiner,
    TripletMarginMiner,
)
from fusedloss.integrations.pytorch_metric_learning._pair_losses import (
    CircleLoss,
    ContrastiveLoss,
    MultiSimilarityLoss,
    NTXentLoss,
    SupConLoss,
    TripletMarginLoss,
)

__all__ = [
    "ArcFaceLoss",
    "BatchHardMiner",
    "CircleLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "CrossBatchMemory",
    "MultiSimilarityLoss",
    "MultiSimilarityMiner",
    "NTXentLoss",
    "NormalizedSoftmaxLoss",
    "PairMarginMiner",
    "SupConLoss",
    "TripletMarginLoss",
    "TripletMarginMiner",
]
