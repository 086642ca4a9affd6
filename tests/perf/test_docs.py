"""The docs' tables match the committed runs, and their commands and code snippet work."""

import re
import shlex
from pathlib import Path

import pytest

from fusedloss.perf import cli, results
from fusedloss.perf.commands import publish
from fusedloss.perf.harness import accuracy
from fusedloss.perf.select.presets import PRESETS
from tests.support.perf import PUBLISHED_FILES, ROOT
from tests.support.snippets import run_snippets

BENCHMARKS_PAGE = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
RESULTS_PAGE = (ROOT / "docs/results.md").read_text(encoding="utf-8")
TABLE_PATTERN = re.compile(r"<!-- show (.*) -->\n\n((?:\|.*\n)+)")


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_tables_match_show_output_and_charts_exist(page, capsys):
    text = (ROOT / page).read_text(encoding="utf-8")
    tables, charts = TABLE_PATTERN.findall(text), re.findall(r"!\[.*\]\((.*)\)", text)
    assert len(tables) == text.count("--:|\n") > 0
    for arguments, table in tables:
        cli.main(["show", *PUBLISHED_FILES, *shlex.split(arguments)])
        assert table == capsys.readouterr().out
    assert charts and all(((ROOT / page).parent / chart).is_file() for chart in charts)


def test_results_page_has_current_runs_losses_and_stages():
    assert all(f"<!-- {marker} -->\n\n|" in RESULTS_PAGE for marker in ("runs", "losses", "stages"))
    assert publish.rewrite_tables(RESULTS_PAGE, ROOT / "perf/runs") == RESULTS_PAGE


def test_results_page_lists_every_measured_case_and_commit():
    runs = [results.read(Path(path)) for path in PUBLISHED_FILES]
    row_counts = [
        table.count("\n") - 2 for arguments, table in TABLE_PATTERN.findall(RESULTS_PAGE) if "errors" not in arguments
    ]
    assert sum(row_counts) == len({result["name"] for run in runs for result in run["cases"]})
    assert all(f"`{run['environment']['commit'][:7]}`" in RESULTS_PAGE for run in runs)


def test_benchmarks_page_lists_every_preset():
    assert all(f"`{name}`" in BENCHMARKS_PAGE for name in PRESETS)


def test_documented_commands_select_cases(capsys):
    commands = [
        shlex.split(line, comments=True)[1:]
        for line in BENCHMARKS_PAGE.splitlines()
        if line.startswith("fusedloss-perf")
    ]
    for arguments in commands[:5]:
        assert cli.main([*arguments, "--device", "cuda", "--list"]) == 0 and capsys.readouterr().out


def test_documented_snippet_adds_contender(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.torch.cuda, "is_available", lambda: False)  # a GPU would compile and time every peer
    run_snippets("docs/benchmarks.md", tmp_path)
    added_row = results.read(tmp_path / "mine.json")["cases"][0]["rows"][-1]
    assert added_row["contender"] == "mine" and list(added_row["errors"]) == ["loss", "logits"]
    assert accuracy.are_within_limits(added_row["errors"])
