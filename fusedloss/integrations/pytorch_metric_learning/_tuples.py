"""The index tuples that the fused miners and memory pass to a loss. Other code reads them as the library's tuples."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, Self

import torch
from pytorch_metric_learning.types import IndicesTuple, PairIndices, TripletIndices
from torch import Tensor

from fusedloss.dispatch import warn_not_fused
from fusedloss.integrations.pytorch_metric_learning import _settings as settings
from fusedloss.integrations.pytorch_metric_learning._batch import Batch, list_all_pairs, match_all_pairs
from fusedloss.kernels.runtime.compat import disable_compile, get_version, tree_map_only
from fusedloss.types import Distance


class HardestTriplets(TripletIndices):
    """`BatchHardMiner`'s triplets. Their anchors are distinct, so a loss can gather their rows in linear memory."""

    def __new__(cls, *indices: Any) -> Self:
        """Create the tuple from the three tensors in `indices`. Pickles of version 0.3 pass them as one tuple."""
        return super().__new__(cls, *(indices[0] if len(indices) == 1 else indices))


class Snapshot:
    """A copy of a tensor's current values. Pickles of version 0.3 name this class."""

    def __init__(self, tensor: Tensor) -> None:
        self.source, self.version = tensor.detach(), _get_version(tensor)
        self.values = self.source.clone()

    def matches(self, tensor: Tensor) -> bool:
        """Return whether `tensor` equals the copy.

        This synchronizes with the device, unless `tensor` aliases the source and the source is unmodified.
        """
        if tensor.device != self.values.device:
            return False
        is_unmodified = self.version is not None and self.version == _get_version(self.source)
        return (is_unmodified and tensor.is_set_to(self.source)) or torch.equal(tensor, self.values)


def _get_version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else get_version(tensor)


class Mining(NamedTuple):
    """The settings of a miner whose selection a loss's kernel makes."""

    miner_type: type  # the library's class
    arguments: tuple[Any, ...]  # the positional arguments of its constructor
    distance: tuple[Distance, bool]  # from `get_distance`
    options: dict[str, Any]  # the keyword arguments with which the fusedloss function makes that selection


class Selection:
    """All pairs of `batch`, without their indices. Pickles of version 0.3 name this class."""

    mining: Mining | None = None  # a subclass sets it to select a miner's pairs or triplets
    indices_type: Any = PairIndices

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.indices: IndicesTuple | None = None  # once set, these define the selection: a caller may modify them

    def list_indices(self) -> IndicesTuple:
        """Materialize the indices of the selected pairs, and warn, because they take quadratic memory."""
        warn_not_fused("CrossBatchMemory", "its pairs are read by a loss or miner that is not fused")
        return list_all_pairs(self.batch)

    @disable_compile
    def get_indices(self) -> IndicesTuple:
        if self.indices is None:
            self.indices = self.list_indices()
        return self.indices

    def bind_embeddings(self, embeddings: Tensor, ref_emb: Tensor | None) -> Batch | None:
        """Return `batch` with `embeddings` and `ref_emb`, or None if a kernel would select other pairs from them."""
        return self.batch._replace(embeddings=embeddings, ref_embeddings=ref_emb)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Call `function` with each `DeferredIndices` argument converted to a tuple of indices.

        `torch.cat` reads the underlying list of a `DeferredIndices`, finds `Selection`s in it, and dispatches here.
        """
        args, kwargs = tree_map_only(DeferredIndices, tuple, (args, kwargs or {}))
        return function(*args, **kwargs)


class DeferredIndices(list[Any]):
    """A proxy for the indices of `selection`, which are listed on first access. A fused loss never reads them.

    The library accepts only a tuple or a list, and `torch.compile` fails on a tuple that overrides `__getitem__`.
    """

    def __init__(self, selection: Selection) -> None:
        super().__init__([selection] * len(selection.indices_type._fields))
        self.selection = selection

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pass the `isinstance` checks by which the library tells pairs from triplets. Dynamo needs the real class."""
        return DeferredIndices if torch.compiler.is_compiling() else self.selection.indices_type

    def __getattr__(self, name: str) -> Any:
        if name == "selection" or not hasattr(self.selection.indices_type, name):  # `selection` may not be set yet
            raise AttributeError(f"a miner's result has no attribute {name!r}")
        return getattr(self.selection.get_indices(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.selection.get_indices()[index]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("a miner's result does not support item assignment: convert it with list() first")

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.selection.get_indices())

    def __reversed__(self) -> Iterator[Tensor]:
        return reversed(self.selection.get_indices())

    def __add__(self, other: Any) -> Any:
        return (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self)

    def __reduce__(self) -> Any:
        return self.selection.indices_type, tuple(self)


def resolve_pairs(
    embeddings: Tensor, labels: Tensor | None, indices_tuple: Any, ref_emb: Tensor | None, ref_labels: Tensor | None
) -> tuple[Batch, Mining | None]:
    """Return the batch and the `Mining` with which the kernels select the pairs or triplets in `indices_tuple`.

    The latter is None to select all pairs. Raise `NotFused` if the kernels cannot reproduce the selection.
    """
    if type(indices_tuple) is DeferredIndices:
        return _resolve_selection(indices_tuple.selection, embeddings, ref_emb)
    if labels is None and indices_tuple is None:
        raise ValueError("labels is None, but is required without indices_tuple")
    batch = None if labels is None else Batch(embeddings, labels, ref_emb, ref_labels)
    if batch is not None and indices_tuple is not None:
        batch = match_all_pairs(batch, indices_tuple)
    if batch is None:
        raise settings.NotFused("its indices_tuple is not a fused miner's")
    return batch, None


@disable_compile
def _resolve_selection(selection: Selection, embeddings: Tensor, ref_emb: Tensor | None) -> tuple[Batch, Mining | None]:
    batch = selection.bind_embeddings(embeddings, ref_emb) if selection.indices is None else None
    if batch is None:
        raise settings.NotFused("its indices have been read, or were mined from other embeddings")
    return batch, selection.mining
