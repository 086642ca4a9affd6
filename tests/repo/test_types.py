"""mypy reports an error on each line of `USER_CODE` that is marked `# rejected`, and on no other line."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Analyzing all of PyTorch would take most of the time. A skipped module's names have the type `Any`.
MYPY_CONFIG = """
[mypy]
follow_imports = silent
follow_imports_for_stubs = True

[mypy-torch.*,triton.*,numpy.*,sympy.*]
follow_imports = skip

[mypy-torch,torch._C,torch._C._VariableFunctions,torch._tensor,torch.nn,torch.nn.modules,torch.nn.modules.module]
follow_imports = silent

[mypy-torch._C._distributed_c10d,torch.distributed,torch.distributed.distributed_c10d]
follow_imports = silent
"""

USER_CODE = """
import torch
import torch.distributed as dist
from typing_extensions import assert_type

import fusedloss
from fusedloss import BatchAllStats, TokenStats, TripletStats

x, y = torch.randn(4, 3), torch.arange(4)


def train(group: dist.ProcessGroup, verbose: bool) -> None:
    fusedloss.batch_hard_triplet_loss(x, y).backward()
    fusedloss.batch_all_triplet_loss(x, y, reduction="mean_nonzero", group=group).backward()
    assert_type(fusedloss.batch_hard_triplet_loss(x, y, return_stats=True)[1], TripletStats)
    assert_type(fusedloss.batch_all_triplet_loss(x, y, return_stats=True)[1], BatchAllStats)
    assert_type(fusedloss.linear_token_stats(x, x, y), TokenStats)
    assert_type(fusedloss.linear_cross_entropy(x, x, y, tail="8bit"), torch.Tensor)
    assert_type(fusedloss.info_nce_loss(x, x, temperature=x[0, 0]), torch.Tensor)
    fusedloss.batch_hard_triplet_loss(x, y, return_stats=verbose)

    fusedloss.batch_hard_triplet_loss(x, y, return_stats=verbose).backward()  # rejected
    fusedloss.cross_entropy(x, y).bakcward()  # rejected
    fusedloss.batch_hard_triplet_loss(x, y, lone_anchors="drop")  # rejected
    fusedloss.cross_entropy(x, y, reduction="maen")  # rejected
    fusedloss.mse_loss(x, x, reduction="mean_nonzero")  # rejected
    fusedloss.supcon_loss(x, y, group="world")  # rejected
    fusedloss.triplet_margin_loss(x, x, x, distance="manhattan")  # rejected
    fusedloss.nn.BatchContrastiveLoss(reduction="none")  # rejected
"""


def test_mypy_accepts_valid_calls_and_rejects_invalid_calls(tmp_path):
    script, config = tmp_path / "user.py", tmp_path / "mypy.ini"
    config.write_text(MYPY_CONFIG)
    script.write_text(USER_CODE)
    command = [sys.executable, "-m", "mypy", "--config-file", config, "--cache-dir", os.devnull, script]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    actual = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line and "user.py:" in line}
    expected = {number for number, line in enumerate(USER_CODE.splitlines(), 1) if "# rejected" in line}
    assert actual == expected, report
