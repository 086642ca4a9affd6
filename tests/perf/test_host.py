"""The `host` command, which times the launch path with the stub driver."""

import math

import pytest
import torch

import fusedloss
from fusedloss.perf import cli
from fusedloss.perf.harness import inspection
from fusedloss.perf.harness.host_time import MAX_ELEMENT_COUNT
from fusedloss.perf.select import selection
from tests.support.perf import CPU, PUBLIC_LOSSES


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub cannot replace a loaded driver")
def test_host_counts_launches_without_stubbing_parent_process(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ["mse_loss/3x16/float32", "mse_loss/3x16/float32/varying"]
    assert cli.main(["host", *names]) == 0
    heading, _, _, _, *lines = capsys.readouterr().out.splitlines()
    empty_row, *rows = (line.strip().rsplit(maxsplit=4) for line in lines)
    assert heading.startswith("Host time only") and not list(tmp_path.iterdir())
    assert empty_row[0] == "an empty autograd Function" and empty_row[2:4] == ["1.0", "0"]
    for (name, _, ratio, launches, _), case, batch_size_count in zip(
        rows, selection.select_cases(names, []), (1, 3), strict=True
    ):
        assert name == case.name and float(ratio) > 1
        assert float(launches) == pytest.approx(
            len(inspection.trace_case(case, "sm_90").launches) / batch_size_count, abs=0.01
        )
    assert fusedloss.mse_loss(torch.full((4,), 3.0, device=CPU), torch.zeros(4, device=CPU)) == 9


def test_small_calls_preset_covers_every_loss_within_size_limit():
    cases = selection.select_cases([], ["small-calls"])
    assert {case.loss for case in cases} == PUBLIC_LOSSES
    assert max(math.prod(case.shape) for case in cases) <= MAX_ELEMENT_COUNT


@pytest.mark.parametrize(
    ("args", "message"), [(["--preset", "gpt-2"], "is too large"), (["--target", "gfx942"], "invalid choice")]
)
def test_host_rejects_large_cases_and_amd_targets(args, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["host", *args])
    assert message in capsys.readouterr().err
