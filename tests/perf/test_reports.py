"""Reading result files, and the tables, gaps and comparisons made from them."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedloss.perf import cli, results
from fusedloss.perf.report import compare, gaps, markdown, table
from tests.support.perf import H100_FILES, make_case_result, make_row, write_result_file

# A file as the first release wrote it. Do not edit it: such files must stay readable.
VERSION_1 = """{
 "format": "fusedloss-perf", "version": 1, "started": "2027-01-02T08:00:00+00:00", "finished": null, "rounds": 3,
 "environment": {"gpu": {"name": "Some GPU", "capability": "9.0", "memory_bytes": 1024, "runtime": "CUDA 13.0"},
                 "versions": {"torch": "2.11.0"}, "commit": null, "float32_matmul_precision": "highest"},
 "cases": [{"name": "toy/4x3/float32", "loss": "toy", "shape": [4, 3], "dtype": "float32", "options": {},
            "status": "ok", "exception": null, "floor": "one copy", "note": null, "rows": [
  {"contender": "floor", "status": "ok", "exception": null, "times_ms": [1.0, 1.0, 1.0], "calls_per_round": 20,
   "extra_bytes": null, "errors": {}},
  {"contender": "fusedloss", "status": "ok", "exception": null, "times_ms": [2.0, 1.8, 2.2], "calls_per_round": 10,
   "extra_bytes": 3145728, "errors": {"loss": {"value": 1e-07, "limit": 1e-05}, "x": {"value": null, "limit": 1e-05}}},
  {"contender": "eager", "status": "out_of_memory", "exception": "OutOfMemoryError", "times_ms": [],
   "calls_per_round": null, "extra_bytes": null, "errors": {}}]}]
}"""
H100_RUN = results.read(Path(H100_FILES[0]))


def test_version_1_file_reads_and_prints(tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1)
    old = results.read(tmp_path / "old.json")
    assert "Some GPU" in table.format_heading(old)
    assert [line.split() for line in table.format_case_table(old["cases"][0]).splitlines()[1:5]] == [
        ["contender", "ms", "spread", "of", "floor", "/fusedloss", "MiB", "loss", "x"],
        ["floor", "1.00", "0.0%", "100%", "0.50"],
        ["fusedloss", "2.00", "5.0%", "50%", "1.00", "3.0", "1.0e-07", "nan*"],
        ["eager", "out", "of", "memory"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(json.loads(VERSION_1) | {"version": 999}), "version 999"),
        (json.dumps(json.loads(VERSION_1) | {"format": "x"}), "not a fusedloss-perf result file"),
        (VERSION_1[:100], "not a fusedloss-perf result file"),
    ],
    ids=["newer", "other format", "truncated"],
)
def test_unsupported_file_raises(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        results.read(tmp_path / "run.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_read_accepts_any_unicode_encoding(tmp_path, encoding):
    text = VERSION_1.replace("Some GPU", "Some GPU™")
    (tmp_path / "run.json").write_text(text, encoding=encoding, newline="\r\n")
    assert results.read(tmp_path / "run.json") == json.loads(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1,', "", "version is missing"),
        ('"version": 1', '"version": "1"', "version is '1', but must be an integer"),
        ('"rows"', '"lines"', "cases[0].rows is missing"),
        ("[2.0, 1.8, 2.2]", "[2.0, 0, 0]", "cases[0].rows[1].times_ms[1] is 0, but must be positive"),
        ("[2.0, 1.8, 2.2]", "[NaN]", "cases[0].rows[1].times_ms[0] is nan, but must be finite and non-negative"),
        ("3145728", "-1", "cases[0].rows[1].extra_bytes is -1, but must be finite and non-negative"),
        ("1e-07", "true", "cases[0].rows[1].errors['loss'].value is True, but must be a number"),
        ('"Some GPU"', "null", "environment.gpu.name is None, but must be a string"),
    ],
)
def test_schema_error_names_json_path_in_one_line(tmp_path, capsys, old, new, message):
    (path := tmp_path / "run.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["show", str(path)])
    assert capsys.readouterr().err == f"fusedloss-perf show: error: {path} is invalid: {message}\n"


def test_unknown_keys_and_statuses_are_read(tmp_path):
    text = VERSION_1.replace('"out_of_memory"', '"timed_out", "seconds": -1')
    (tmp_path / "run.json").write_text(text)
    assert "timed out" in table.format_case_table(results.read(tmp_path / "run.json")["cases"][0])


@pytest.mark.parametrize("output_format", ["text", "markdown", "markdown-errors"])
def test_show_prints_every_committed_case(output_format, capsys):
    assert cli.main(["show", *H100_FILES, "--format", output_format]) == 0
    printed = capsys.readouterr().out
    assert all(case["name"] in printed for path in H100_FILES for case in results.read(Path(path))["cases"])


def test_markdown_shows_fastest_variants_and_failure_statuses():
    rows = (
        make_row("floor"),
        make_row("fusedloss", 2, 12),
        make_row("eager", status="out_of_memory"),
        make_row("quack", status="missing"),
    )
    peers = make_row("a|b", 9), make_row("a|b-best", 3, 1)
    assert markdown.format_speed_table([make_case_result(*rows, *peers)]).splitlines()[::2] == [
        r"| case | floor | fusedloss | eager | a\|b | speed-up |",
        "| `4x3/float32` | 1.00 (0.0) | 2.00 (12) | out of memory | 3.00 (1.0) | 1.50 |",
    ]


def test_show_rejects_mixed_gpus_unmatched_globs_and_missing_files(tmp_path, capsys):
    other = write_result_file(tmp_path / "other.json", gpu="Another")
    for args, message in [
        ([H100_FILES[0], other], "different GPUs"),
        ([H100_FILES[0], "--cases", "nonesuch"], "matches 'nonesuch'"),
        ([str(tmp_path / "absent.json")], "No such file"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["show", *args])
        assert message in capsys.readouterr().err


def test_method_mismatch_and_duplicate_cases_are_reported(tmp_path, capsys):
    newer = tmp_path / "newer.json"
    results.write(H100_RUN | {"method": results.METHOD}, newer)
    assert cli.main(["show", H100_FILES[0], str(newer)]) == cli.main(["compare", H100_FILES[0], str(newer)]) == 0
    printed = capsys.readouterr()
    assert "different methods" in printed.err and "come from the last" in printed.err
    assert "differ in method: 1 against 2" in printed.out


def test_gaps_are_sorted_by_descending_excess():
    report = gaps.format_gaps(
        [
            make_case_result(
                make_row("fusedloss", 1.09, compiles=2), make_row("eager", 2), make_row("torch.compile"), size=1
            ),
            make_case_result(make_row("fusedloss", 1.05), make_row("eager"), make_row("liger", 0.1), size=2),
            make_case_result(
                make_row("fusedloss"),
                make_row("fusedloss-module", 3),
                make_row("torch.compile", 9),
                make_row("torch.compile-best"),
                size=3,
            ),
            make_case_result(make_row("fusedloss", status="failed"), make_row("eager"), size=4),
            make_case_result(make_row("fusedloss", 50), make_row("eager", status="out_of_memory"), size=5),
        ]
    ).splitlines()
    assert report[0] == "toy/1x3/float32: fusedloss compiled 2 times after its warm-up."
    assert [line.split() for line in report[3:]] == [
        ["toy/4x3/float32", "fusedloss", "failed:", "RuntimeError", "eager", "1.00"],
        ["3.00", "toy/3x3/float32", "fusedloss-module", "3.00", "torch.compile-best", "1.00"],
        ["1.05", "toy/2x3/float32", "fusedloss", "1.05", "eager", "1.00"],
    ]
    assert gaps.format_gaps([make_case_result(make_row("fusedloss"), make_row("eager"))]).startswith("No gaps")
    assert gaps.format_gaps([make_case_result(make_row("fusedloss"))]) == ""


def compare_results(old, new):
    return compare.compare_runs(H100_RUN | {"cases": [old]}, H100_RUN | {"cases": [new]}, [], 0.05)


NOISY_TIMES = [0.8, 0.9, 0.95, 1.0, 1.05, 1.1, 1.2]


@pytest.mark.parametrize(
    ("old", "new", "section"),
    [
        ({}, {"ms": 1.04}, None),
        ({}, {"ms": 1.06}, "Regressions"),
        ({}, {"ms": 0.9}, "Improvements"),
        ({"ms": NOISY_TIMES}, {"ms": [1.2 * ms for ms in NOISY_TIMES]}, None),
        ({"ms": NOISY_TIMES}, {"ms": [2 * ms for ms in NOISY_TIMES]}, "Regressions"),
        ({"ms": [1.0] * 6 + [9.0]}, {"ms": 1.2}, "Regressions"),
        ({}, {"mib": 1}, None),
        ({"mib": 500}, {"mib": 510}, None),
        ({"mib": 500}, {"mib": 600}, "Regressions"),
        ({"mib": 500}, {}, "Improvements"),
        ({"error": 1e-9}, {"error": 1e-7}, None),
        ({}, {"error": 5e-6}, "Regressions"),
        ({}, {"error": None}, "Regressions"),
        ({"error": None}, {"error": None}, None),
        ({}, {"status": "out_of_memory"}, "Regressions"),
        ({}, {"status": "inaccurate"}, "Regressions"),
        ({"status": "failed"}, {}, "Improvements"),
    ],
)
def test_compare_reports_changes_beyond_the_noise(old, new, section):
    report, has_regressed = compare_results(
        make_case_result(make_row("fusedloss", **old)), make_case_result(make_row("fusedloss", **new))
    )
    assert has_regressed == (section == "Regressions")
    assert [line[:-1] for line in report.splitlines() if line.endswith(":")] == ([section] if section else [])


def test_case_build_failure_is_a_regression():
    assert compare_results(make_case_result(make_row("fusedloss")), make_case_result(status="out_of_memory"))[1]


@pytest.mark.parametrize(
    ("remaining", "args", "status"),
    [
        (["eager"], [], 1),
        ([], [], 1),
        (["fusedloss-module", "eager"], [], 1),
        (["fusedloss"], [], 0),
        (["fusedloss"], ["--contenders", "fusedloss-module"], 1),
        (["fusedloss"], ["--contenders", "eager"], 1),
    ],
)
def test_missing_gated_contender_is_a_regression(tmp_path, capsys, remaining, args, status):
    all_rows = [make_row(name) for name in ("fusedloss", "fusedloss-module", "eager")]
    old = write_result_file(tmp_path / "old.json", make_case_result(*all_rows), make_case_result(*all_rows, size=1))
    new = write_result_file(
        tmp_path / "new.json", make_case_result(*map(make_row, remaining)), make_case_result(*all_rows, size=1)
    )
    assert cli.main(["compare", old, new, *args]) == status
    assert ("not run" in capsys.readouterr().out) == bool(status)


def test_only_incomplete_new_run_fails_comparison():
    incomplete_run = H100_RUN | {"finished": None, "cases": H100_RUN["cases"][:1]}
    report, has_failed = compare.compare_runs(H100_RUN, incomplete_run, [], 0.05)
    assert has_failed and "The new run is incomplete." in report
    report, has_failed = compare.compare_runs(incomplete_run, H100_RUN, [], 0.05)
    assert not has_failed and "The old run is incomplete." in report


@pytest.mark.parametrize(("args", "glob"), [([], "fusedloss*"), (["--contenders", "eager", "egaer"], "egaer")])
def test_compare_rejects_unmatched_contender_glob(tmp_path, capsys, args, glob):
    path = write_result_file(tmp_path / "run.json", make_case_result(make_row("eager")))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", path, path, *args])
    assert f"no contender matches {glob!r}; the old file's cases have eager" in capsys.readouterr().err


def test_times_with_too_few_rounds_are_skipped_and_reported():
    report, has_regressed = compare_results(
        make_case_result(make_row("fusedloss", [1.0])), make_case_result(make_row("fusedloss", [2.0]))
    )
    assert not has_regressed and "Times were not compared in 1 " in report


@pytest.mark.parametrize(
    ("noise", "slowdown", "min_count", "max_count"), [(0.02, 1, 0, 0), (0.1, 1, 0, 4), (0.02, 1.2, 396, 400)]
)
def test_false_positive_and_false_negative_rates_are_low(noise, slowdown, min_count, max_count):
    generator = random.Random(0)

    def sample_result(ms):
        return make_case_result(make_row("fusedloss", [ms * generator.lognormvariate(0, noise) for _ in range(7)]))

    assert (
        min_count <= sum(compare_results(sample_result(1), sample_result(slowdown))[1] for _ in range(400)) <= max_count
    )


@settings(max_examples=25)
@given(*[st.lists(st.floats(1e-3, 1e3), min_size=3, max_size=9)] * 2)
def test_swapping_runs_turns_regression_into_improvement(first, second):
    old, new = make_case_result(make_row("fusedloss", first)), make_case_result(make_row("fusedloss", second))
    assert compare_results(old, new)[1] == ("Improvements:" in compare_results(new, old)[0])


def test_compare_lists_differences_and_gates_only_fusedloss_by_default(tmp_path, capsys):
    old = write_result_file(
        tmp_path / "old.json",
        make_case_result(make_row("fusedloss"), make_row("mine"), make_row("liger")),
        make_case_result(size=1),
    )
    new = write_result_file(
        tmp_path / "new.json",
        make_case_result(make_row("fusedloss"), make_row("mine", 2)),
        make_case_result(size=2),
        gpu="Another",
    )
    assert cli.main(["compare", old, new]) == 0
    printed = capsys.readouterr().out
    assert "differ in GPU: NVIDIA H100 80GB HBM3 against Another" in printed and "Other contenders:" in printed
    assert "old file:\n  toy/4x3/float32: liger\n  toy/1x3/float32\n" in printed
    assert "new file:\n  toy/2x3/float32\n" in printed
    assert cli.main(["compare", old, new, "--contenders", "mine"]) == 1
    assert cli.main(["compare", old, new, "--contenders", "mine", "--threshold", "150"]) == 0


def test_compare_passes_identical_files_and_rejects_disjoint_files(capsys):
    assert cli.main(["compare", H100_FILES[0], H100_FILES[0]]) == 0
    assert capsys.readouterr().out == f"Cases compared: {len(H100_RUN['cases'])}. Regressions: 0.\n"
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", *H100_FILES[:2]])
    assert "no case in common" in capsys.readouterr().err
