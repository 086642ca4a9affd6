"""Finds the smallest `workspace_mib` that a call accepts."""

import re

import pytest

from tests.support.accuracy import evaluate_loss


def get_min_workspace_mib(function, *args, **kwargs):
    """Return the minimum that `function(*args, **kwargs)` reports when its `workspace_mib` is too small."""
    with pytest.raises(ValueError, match="needs workspace_mib of at least") as error:
        evaluate_loss(function, *args, workspace_mib=0.001, **kwargs)
    return int(re.search(r"at least (\d+) ", str(error.value))[1])
