"""The test suite. docs/contributing.md describes its parts."""

import os

# The interpreter's matmuls are tiny, and idle BLAS threads spin on the cores that other test workers need. This must
# precede NumPy's import, and child processes inherit it.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
