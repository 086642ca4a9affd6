"""Tests a device-side assertion in a subprocess, because a failed one destroys the CUDA context."""

import re
import subprocess
import sys
from pathlib import Path


def assert_device_assertion_fails(statements, argument):
    """Run `statements`, with `torch` and `fusedloss` imported. Expect a failed assertion that names `argument`."""
    script = f"import torch, fusedloss\ntorch.set_default_device('cuda')\n{statements}\ntorch.cuda.synchronize()"
    process = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert process.returncode != 0
    assert re.search(rf"Assertion.*{argument}".encode(), process.stdout + process.stderr), process.stderr.decode()
