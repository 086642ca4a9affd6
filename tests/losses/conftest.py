"""Fixtures for the tests of individual losses."""

import contextlib

import pytest

from tests.support.paths import force_head_path


@pytest.fixture(params=["small", "head"])
def path(request):
    """Run a test with the default dispatch by batch size, and with the chunked linear kernels forced."""
    with force_head_path() if request.param == "head" else contextlib.nullcontext():
        yield request.param
