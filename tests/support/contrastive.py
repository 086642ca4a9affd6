"""Inputs and parametrization for the tests of InfoNCE, SigLIP's loss and the margin softmax."""

import pytest
import torch

from tests.support.inputs import make_leaf


def make_queries_and_keys(query_count=13, dim=19, extra_key_count=8, *, dtype=torch.float32, key_weight=0.3):
    """Return queries and keys. Query i is `key_weight` times key i plus noise, and the extra keys match no query."""
    keys = torch.randn(query_count + extra_key_count, dim)
    return make_leaf(key_weight * keys[:query_count] + torch.randn(query_count, dim), dtype), make_leaf(keys, dtype)


def make_uninitialized_leaf(*shape, dtype=torch.float32):
    """Return an input for a call whose kernels do not run. Its memory is never accessed, so it may be large."""
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def parametrize_by_path(names, *, both, small_only):
    """Parametrize `names` and the `path` fixture. `both` and `small_only` are lists of tuples.

    The interpreter takes several times as long on the head's path, so that path runs only the covering set `both`.
    """
    cases = [("small", *case) for case in both + small_only] + [("head", *case) for case in both]
    return pytest.mark.parametrize(f"path, {names}", cases, indirect=["path"], ids=_make_id)


def _make_id(value):
    return getattr(value, "__name__", str(value))
