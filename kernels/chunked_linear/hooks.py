"""Three hooks through which a loss can change the logits. All are off by default, and then compile to nothing.

A hook is a flat named tuple that the loss defines: its tensors and numbers, then a `@triton.jit` function wrapped by
`make_hook_function`. Kernels call that function with the tuple as its first argument.

A loss passes its hooks to `LinearContext`, or sets them in `make_logit_block`. It builds them in its launcher: autograd
and torch.compile see only the tensors and numbers that they are built from. With a sharded weight, class indices start
at this rank's first class.
"""

from typing import NamedTuple, Protocol

from fusedloss.kernels.runtime.language import JITFunction, tl


def make_hook_function(function: JITFunction) -> tl.constexpr:
    """Wrap `function` as a constant for a hook's field.

    Triton's disk cache identifies a constant by its `cache_key`. Without one, it would miss a change to `function`.
    """
    constant = tl.constexpr(function)
    constant.cache_key = function.cache_key
    return constant


class LogitMask(Protocol):
    """Excludes some classes for each token, by setting their logits to -inf. Incompatible with label smoothing."""

    @property
    def is_excluded(self) -> tl.constexpr:
        """`is_excluded(mask, token, target, column, column_mask)` returns (rows, columns) booleans, false at targets.

        `token` and `target` are (rows,); `target` is -1 in a row without a non-ignored token. `column` is (columns,),
        and holds class indices where `column_mask` is true. Load vectors as 1-D, and add the second axis afterwards:
        see `LogitTile` in logit_tile.py.
        """


class LogitTransform(Protocol):
    """Adds a constant to each non-target logit: the gradient is unchanged. Incompatible with a soft cap.

    Its fields may be None, so kernels detect it by `apply`: Triton 3.6 cannot compare such a tuple with None.
    """

    @property
    def apply(self) -> "tl.constexpr | None":
        """`apply(transform, token, target, column_start, logits)` returns two (rows, columns) tiles.

        These are the new logits, and the part of each that does not scale with a learned temperature. Both are ignored
        at the targets. `token` and `target` are as for `LogitMask`, and `column_start` is the tile's first class.
        """


class NoLogitTransform(NamedTuple):
    apply: None = None


NO_LOGIT_TRANSFORM = NoLogitTransform()


class TargetTransform(Protocol):
    """Replaces each target's logit, as a margin softmax does.

    Incompatible with a soft cap. The cross-entropy's prediction is of the untransformed logits. Its
    `grad_log_temperature` treats the new logit as proportional to the inverse temperature.
    """

    @property
    def apply(self) -> tl.constexpr:
        """`apply(transform, logit)` returns the new logit and its derivative with respect to `logit`, element-wise."""
