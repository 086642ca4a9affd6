"""`HeadCall`: the extension point through which another loss runs on the linear cross-entropy's kernels.

The loss defines a named tuple that implements `HeadCall`, with its own tensors and options as further fields, and
passes that type to `make_head_function` in autograd/linear_cross_entropy.py. The record is what autograd saves and
torch.compile traces.

`make_context` turns the record into scales, hooks (see chunked_linear/hooks.py), or a subclass of `HeadContext`. They
apply in every pass except the quantized one. A column softmax uses the same mask as the rows.
"""

from typing import NamedTuple, Protocol

from fusedloss.kernels.common.softmax import VocabShard
from fusedloss.kernels.linear_cross_entropy.context import HeadContext
from fusedloss.kernels.linear_cross_entropy.types import NO_EXTENSION, ExtensionOptions, HeadInputs, HeadOptions


class HeadCall(Protocol):
    """All arguments of one call."""

    @property
    def inputs(self) -> HeadInputs: ...

    @property
    def options(self) -> HeadOptions: ...

    @property
    def extension(self) -> ExtensionOptions: ...

    def make_context(self, shard: VocabShard | None = None) -> HeadContext:
        """Return the context for the full vocabulary, or for this rank's `shard` of it."""


class LinearCrossEntropyCall(NamedTuple):
    """The `HeadCall` of `linear_cross_entropy` and `linear_token_stats`, which use no extension."""

    inputs: HeadInputs
    options: HeadOptions

    @property
    def extension(self) -> ExtensionOptions:
        return NO_EXTENSION

    def make_context(self, shard: VocabShard | None = None) -> HeadContext:
        return HeadContext(self.inputs, self.options, shard=shard)
