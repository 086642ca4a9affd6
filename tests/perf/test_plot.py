"""The benchmark's figures."""

import itertools
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from fusedloss.perf import cli, results
from fusedloss.perf.report import series, stats
from fusedloss.perf.report.charts import bars, pages, size, style, tradeoff
from tests.support.perf import H100_FILES, make_case_result, make_row, write_result_file

SERIES_RESULTS = [
    make_case_result(
        make_row("floor"), make_row("fusedloss", 4, 30), make_row("eager", status="out_of_memory"), size=1000
    ),
    make_case_result(make_row("floor"), make_row("fusedloss", 2, 0), make_row("eager", 3, 50), size=10),
]


def test_size_figure_plots_results_and_nan_for_failures():
    (size_series,) = series.find_series(SERIES_RESULTS)
    figure = size.draw_figure(size_series, "a GPU")
    time_points, memory_points = ([line.get_xydata() for line in axes.lines] for axes in figure.axes)
    np.testing.assert_equal(time_points, [[[10, 2], [1000, 4]], [[10, 3], [1000, np.nan]], [[10, 1], [1000, 1]]])
    np.testing.assert_equal(memory_points, [[[10, 0], [1000, 30]], [[10, 50], [1000, np.nan]]])
    assert "At 1,000, eager: out of memory." in [text.get_text() for text in figure.texts]


def test_tradeoff_and_bar_figures_plot_results():
    _, *points = tradeoff.draw_figure(SERIES_RESULTS[1:], "a GPU").axes[0].lines
    assert [point.get_xydata().tolist() for point in points] == [[[0, 2]], [[50, 3]]]
    panels = bars.draw_figure(SERIES_RESULTS, "a GPU").axes
    assert [[bar.get_width() for bar in axes.patches] for axes in panels] == [[4, 0], [30, 0], [2, 3], [0, 50]]
    assert [text.get_text() for text in panels[0].texts] == ["4.00 ms", "out of memory"]


def test_contender_names_are_not_parsed_as_mathtext(tmp_path, capsys):
    name = r"_my $\kernel$"
    path = write_result_file(
        tmp_path / "run.json", *(make_case_result(make_row("fusedloss"), make_row(name), size=rows) for rows in (1, 2))
    )
    assert cli.main(["plot", path, "--output", str(tmp_path / "plots"), "--format", "svg"]) == 0
    written = [Path(line) for line in capsys.readouterr().out.splitlines()]
    assert [path.name for path in written] == ["size-toy-Nx3-float32.svg", "tradeoff-toy.svg", "bars.svg"]
    assert all(f">{name}</text>" in path.read_text() for path in written)


@pytest.mark.filterwarnings("error")
def test_case_with_only_lower_bound_is_drawn(tmp_path):
    floor_only_results = [
        make_case_result(make_row("floor"), make_row("fusedloss", status="failed"), size=1),
        make_case_result(make_row("floor"), size=2),
    ]
    assert (
        len(list(pages.save_figures(floor_only_results, "a GPU", ["size", "tradeoff", "bars"], tmp_path, "svg"))) == 3
    )


def test_every_committed_case_is_drawn():
    cases = [case for path in H100_FILES for case in results.read(Path(path))["cases"]]
    figures = dict(pages.draw_figures(cases, "a GPU", ["tradeoff"]))
    points = sum(len(axes.lines) for figure in figures.values() for axes in figure.axes)
    assert points == sum(len(stats.get_timed_rows(case)) for case in cases)


def test_tick_labels_do_not_overlap():
    measured = [case for path in H100_FILES for case in results.read(Path(path))["cases"]]
    batch_hard = [case for case in measured if case["loss"] == "batch_hard_triplet_loss"]
    (close_sizes,) = series.find_series(
        [make_case_result(make_row("fusedloss"), size=rows) for rows in (1000, 128_256, 131_072, 262_144)]
    )
    with matplotlib.rc_context(style.RC_PARAMS):
        for figure in tradeoff.draw_figure(batch_hard, "a GPU"), size.draw_figure(close_sizes, "a GPU"):
            figure.draw_without_rendering()
            for axes in figure.axes:
                boxes = [label.get_window_extent() for label in axes.get_xticklabels() if label.get_text()]
                assert len(boxes) >= 2 and all(left.x1 + 2 < right.x0 for left, right in itertools.pairwise(boxes))


def test_plot_reports_missing_times_series_or_matplotlib(tmp_path, monkeypatch, capsys):
    def get_error_message(*args):
        with pytest.raises(SystemExit, match="2"):
            cli.main(["plot", *args, "--output", str(tmp_path / "plots")])
        return capsys.readouterr().err

    assert "no times to plot" in get_error_message(
        write_result_file(tmp_path / "run.json", make_case_result(make_row("fusedloss", [])))
    )
    assert "one size only" in get_error_message(
        write_result_file(tmp_path / "run.json", make_case_result(make_row("fusedloss"))), "--kind", "size"
    )
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in get_error_message(*H100_FILES)
    assert not (tmp_path / "plots").exists()
