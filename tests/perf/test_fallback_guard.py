"""The benchmark never measures the eager fallback as fusedloss."""

import subprocess
import sys

import pytest

import fusedloss
from fusedloss.perf.cli import main
from tests.support.perf import H100_FILES, ROOT, make_toy_case, run_contenders


@pytest.mark.parametrize("command", [[], ["inspect"], ["host"]], ids=["run", "inspect", "host"])
def test_commands_exit_in_eager_mode(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fusedloss.eager(), pytest.raises(SystemExit, match="2"):
        main([*command, "mse_loss/4x3/float32"])
    assert "measures fusedloss's kernels" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::fusedloss.NotFusedWarning")
def test_eager_fallback_marks_row_as_failed():
    row = run_contenders(make_toy_case(fusedloss=lambda x: fusedloss.mse_loss(x.double(), 0 * x, reduction="sum")))[
        "fusedloss"
    ]
    assert (row["status"], row["exception"]) == ("failed", "NotFusedWarning")


def test_without_triton_show_works_and_run_exits():
    script = "import sys; sys.modules['triton'] = None; from fusedloss.perf.cli import main; main(); main([])"
    command = [sys.executable, "-c", script, "show", H100_FILES[0]]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "cross_entropy/8192x32000/bfloat16" in process.stdout
    assert process.returncode == 2 and "Triton is not installed" in process.stderr
