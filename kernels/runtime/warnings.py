"""Warnings that a training loop would trigger in every step, and that are therefore issued once."""

import sys
import warnings

from fusedloss.kernels.runtime.compat import run_while_tracing

EAGER_MODE_HINT = "`with fusedloss.eager():` or FUSEDLOSS_EAGER=1"

_filters_when_warned: dict[str, object] = {}  # by message


@run_while_tracing
def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue `message`, unless it was last issued under the current `warnings.filters` list.

    Each `warnings.catch_warnings` block, such as a test's, has its own list, and so gets the warning again.
    Python's warning registry is not sufficient: it is cleared whenever any library enters such a block.
    """
    if _filters_when_warned.get(message) is not warnings.filters:
        warnings.warn(message, category, stacklevel=_get_caller_stacklevel())
        _filters_when_warned[message] = warnings.filters


def warn_if_slow_to_interpret(tile_count: int) -> None:
    """Warn if `tile_count` is large. The interpreter takes milliseconds per tile, in each of a call's launches."""
    if tile_count >= 256:
        warn_once(
            "This call runs fusedloss's kernels in Triton's interpreter, and is large enough to take many seconds. "
            f"On the CPU, run the losses in eager PyTorch instead: {EAGER_MODE_HINT}"
        )


def _get_caller_stacklevel() -> int:
    """Return the `stacklevel`, relative to `warn_once`, of the nearest frame outside fusedloss."""
    stacklevel, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "fusedloss":
        stacklevel, frame = stacklevel + 1, frame.f_back
    return stacklevel
