"""Imports Triton for every file that defines kernels.

Where Triton is not installed, as on macOS, those files must still import, since the public functions share their
named tuples. They then get a placeholder, and fusedloss/dispatch.py sends every call to its reference implementation.
"""

from typing import Any

__all__ = ["HAS_TRITON", "JITFunction", "TensorDescriptor", "tl", "triton"]


class _TritonPlaceholder:
    """Accepts whatever defining a kernel does with Triton: attribute lookups, decorators, constants and annotations."""

    def __getattr__(self, name: str) -> "_TritonPlaceholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args and callable(args[0]) else self

    def __or__(self, other: Any) -> "_TritonPlaceholder":
        return self

    __ror__ = __or__


try:
    import triton
    import triton.language as tl
    from triton.runtime.jit import JITFunction
    from triton.tools.tensor_descriptor import TensorDescriptor

    HAS_TRITON = True
except ImportError:
    triton = tl = JITFunction = TensorDescriptor = _TritonPlaceholder()
    HAS_TRITON = False
