"""`publish` rewrites the docs from a report, or changes nothing."""

import shutil
from pathlib import Path

import pytest

from fusedloss.perf import cli, results
from fusedloss.perf.commands import publish
from fusedloss.perf.validation import state
from tests.support.perf import PUBLISHED_FILES, ROOT

CASE_NAME = "cross_entropy/8192x128256/bfloat16"


@pytest.fixture(autouse=True)
def _checkout(monkeypatch, tmp_path):
    """Work in a copy of the published files, with only one chart."""
    shutil.copytree(ROOT / "perf/runs", tmp_path / "perf/runs")
    (tmp_path / "docs").mkdir()
    for page in publish.PAGES:
        shutil.copyfile(ROOT / page, tmp_path / page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(publish, "CHART_CASES", {"bars": [CASE_NAME]})


def write_report(gpu_name=None, *, is_complete=False, rounds=7):
    """Write a report in which fusedloss takes 777 ms on `CASE_NAME`. If `is_complete`, it has every published case."""
    runs = [results.read(Path(path)) for path in PUBLISHED_FILES]
    cases = {result["name"]: result for run in runs for result in run["cases"]}
    next(row for row in cases[CASE_NAME]["rows"] if row["contender"] == "fusedloss")["times_ms"] = [777.0]
    conditions = runs[0] | {"started": "2099-01-02T03:04:05+00:00", "rounds": rounds, "cases": []}
    conditions["environment"]["commit"] = "1234567890"
    conditions["environment"]["gpu"]["name"] = gpu_name or conditions["environment"]["gpu"]["name"]
    report = state.open_report(Path("out"), conditions, [])
    report["stages"]["kernels"] = state.make_result("passed", "tests: 9 passed")
    results.write_json(report, Path("out/report.json"))
    selected_cases = list(cases.values()) if is_complete else [cases[CASE_NAME]]
    results.write(conditions | {"cases": selected_cases}, Path("out/benchmark.json"))


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_report_updates_tables_charts_and_runs():
    write_report()
    assert cli.main(["publish", "out"]) == 0
    readme, results_page = (page.read_text(encoding="utf-8") for page in publish.PAGES)
    assert "| 777 (" in readme and "| 777 (" in results_page
    assert "| `cross_entropy` | `1234567` |" in results_page and "| `mse_loss` | `1234567` |" not in results_page
    assert "| passed; tests: 9 passed |" in results_page and "| not run; not started |" in results_page
    (copy,) = Path("perf/runs").glob("*-20990102030405-benchmark.json")
    assert copy.read_bytes() == Path("out/benchmark.json").read_bytes() and f"[{copy.name}]" in results_page
    assert Path("docs/charts/bars.png").read_bytes().startswith(b"\x89PNG")
    files = read_files()
    assert cli.main(["publish", "out"]) == 0 and read_files() == files


def test_report_from_another_gpu_archives_earlier_runs_and_escapes_its_name():
    write_report("X|1 <b>\n../\\1", is_complete=True)
    assert cli.main(["publish", "out"]) == 0
    assert [path.name for path in Path("perf/runs").glob("*.json")] == ["x-1-b-1-20990102030405-benchmark.json"]
    assert all(list(Path("perf/runs").glob(f"*/{Path(path).name}")) for path in PUBLISHED_FILES)
    assert r"| `mse_loss` | `1234567` | X\|1 \<b\> ../\\1 |" in Path("docs/results.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"), [({"gpu_name": "another"}, "no case in the files matches"), ({"rounds": 0}, "no times")]
)
def test_report_that_cannot_fill_tables_changes_nothing(options, message, capsys):
    write_report(**options)
    files = read_files()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["publish", "out"])
    assert message in capsys.readouterr().err and read_files() == files
