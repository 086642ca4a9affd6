"""Loads the pickles and state dicts of fusedloss 0.3, whose classes had pytorch-metric-learning 2's layout."""

import sys
import types
from typing import Any

from pytorch_metric_learning.losses import CrossBatchMemory
from pytorch_metric_learning.reducers import BaseReducer, MeanReducer, MultipleReducers
from torch import Tensor

_LEGACY_UTILITIES = "pytorch_metric_learning.utils.common_functions"


def _get_legacy_utility(name: str) -> type:
    """Resolve `TorchInitWrapper`, the class of a pickled `weight_init_func`, which is no longer called."""
    if name != "TorchInitWrapper":
        raise AttributeError(f"{_LEGACY_UTILITIES}.{name} does not exist in pytorch-metric-learning 3")
    return types.SimpleNamespace


# A stub for `_LEGACY_UTILITIES`, which version 3 removed. `pickle` imports it by name before `__setstate__` runs, and a
# class has no hook to rename it.
_legacy_module = types.ModuleType(_LEGACY_UTILITIES)
vars(_legacy_module)["__getattr__"] = _get_legacy_utility
sys.modules.setdefault(_LEGACY_UTILITIES, _legacy_module)


class BatchMeanReducer(BaseReducer):
    """Divides the sum by the batch size, as version 2's `MeanReducer` did for a loss with one term per anchor."""

    def element_reduction(self, losses: Tensor, anchors: Tensor, embeddings: Tensor, labels: Tensor | None) -> Tensor:
        return losses.sum() / len(embeddings)


class Migration:
    """A mixin that converts an unpickled version 2 module. It precedes the library's class in the list of bases."""

    def _migrate_attributes(self) -> None:
        """Derive version 3's attributes from version 2's, which have just been unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "collect_stats" in state:  # every module of version 2 has it, and none of version 3
            del vars(self)["collect_stats"]
            self._migrate_attributes()


class PairLossMigration(Migration):
    # `loss_method` was one of these two bound methods, which `pickle` looks up before `__setstate__` runs.
    mat_based_loss = pair_based_loss = None


class AnchorLossMigration(PairLossMigration):
    """For a loss with one term per anchor. Version 3's `MeanReducer` omits the anchors that have no pairs."""

    reducer: Any

    def _migrate_attributes(self) -> None:
        reducer = self.reducer.reducer_for("loss") if type(self.reducer) is MultipleReducers else self.reducer
        if type(reducer) is MeanReducer:
            self.reducer = BatchMeanReducer()


class CircleLossMigration(AnchorLossMigration):
    def _migrate_attributes(self: Any) -> None:
        super()._migrate_attributes()
        self.margin = self.delta_n  # version 2 copied its margin `m` to `delta_n`, and then read only the copy


class MarginSoftmaxMigration(Migration):
    """`W`, of shape `(embedding_size, num_classes)`, is now its transpose, `weight`.

    `margin` needs no conversion: version 2's `ArcFaceLoss` took degrees, but stored radians.
    """

    def _migrate_attributes(self: Any) -> None:
        self.weight = self.W  # the same `Parameter`, which an optimizer in the same pickle may refer to
        self.weight.data = self.weight.data.T.contiguous()
        del self.W

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}W" in state_dict:
            state_dict[f"{prefix}weight"] = state_dict.pop(f"{prefix}W").T.contiguous()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)  # type: ignore[misc]


class MinerMigration(Migration):
    def _migrate_attributes(self) -> None:
        self.tuples_per_anchor = None
        vars(self).pop("_selection", None)  # a copy of the last mined batch


class MemoryMigration(Migration):
    def _migrate_attributes(self: Any) -> None:
        """Run the constructor to add `pair_function` and the state dict hooks, then restore the unpickled values."""
        unpickled = dict(vars(self))
        CrossBatchMemory.__init__(self, self.loss, self.embedding_size, self.memory_size, self.miner)
        for name, value in unpickled.items():
            default = vars(self).get(name)
            vars(self)[name] = default | value if isinstance(default, dict) else value

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Keep the current cursor if `state_dict` is from version 2, which did not save one."""
        if f"{prefix}embedding_memory" in state_dict:
            cursor = {"queue_idx": self.queue_idx, "has_been_filled": self.has_been_filled}
            state_dict.setdefault(f"{prefix}queue_state", cursor)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)  # type: ignore[misc]
