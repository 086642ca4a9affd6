"""Copy a report's results to perf/runs, and rewrite the docs' tables and charts from the files there.

Run it from the root of a checkout. Nothing is changed unless every table and chart can be made.
"""

import re
import shlex
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from types import ModuleType

from fusedloss.perf import results
from fusedloss.perf.cases import BUILDERS
from fusedloss.perf.commands import plot, show
from fusedloss.perf.report import provenance
from fusedloss.perf.validation import publication

RUNS_DIRECTORY, CHARTS_DIRECTORY = Path("perf/runs"), Path("docs/charts")
PAGES = Path("README.md"), Path("docs/results.md")
# A marker, with the arguments of `show` or the name of a table, and the table that follows it.
TABLE_PATTERN = re.compile(r"(<!-- (show .*|runs|losses|stages) -->\n\n)(?:\|.*\n)+")
CHART_CASES = {
    "bars": [
        "cross_entropy/8192x128256/bfloat16",
        "linear_cross_entropy/16384x1024x151936/bfloat16",
        "batch_hard_triplet_loss/32768x512/float32",
        "batch_all_triplet_loss/4096x512/float32",
    ],
    "size": ["cross_entropy/8192x*/bfloat16", "batch_hard_triplet_loss/*x512/float32"],
    "tradeoff": ["linear_cross_entropy/8192x4096x128256/bfloat16", "linear_cross_entropy/16384x*/bfloat16"],
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", type=Path, metavar="DIRECTORY", help="a report (default: use only perf/runs)"
    )


def run_command(args: Namespace) -> int:
    if missing_paths := [str(path) for path in (RUNS_DIRECTORY, *PAGES) if not path.exists()]:
        raise ValueError(f"{', '.join(missing_paths)} not found; run from the root of a checkout")
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_root = Path(temporary_directory)
        staged_runs = shutil.copytree(RUNS_DIRECTORY, staging_root / RUNS_DIRECTORY)
        if args.directory:
            publication.add_report(args.directory, staged_runs)
        for kind, globs in CHART_CASES.items():
            argv = ["--output", str(staging_root / CHARTS_DIRECTORY), "--kind", kind, "--cases", *globs]
            list(plot.save_charts(_parse_arguments(plot, staged_runs, argv)))
        for page in PAGES:
            text = rewrite_tables(page.read_text(encoding="utf-8"), staged_runs)
            (staging_root / page).write_text(text, encoding="utf-8")
        for path in sorted(staging_root.rglob("*.*")):
            _copy_if_changed(path, path.relative_to(staging_root))
        for path in list(RUNS_DIRECTORY.glob("*.json")):
            if not (staging_root / path).exists():  # it has moved to the directory of its GPU
                path.unlink()
    print(f"The text around the tables is unchanged: review it in {' and '.join(map(str, PAGES))}.")
    return 0


def rewrite_tables(text: str, runs_directory: Path) -> str:
    """Return the Markdown page `text`, with the table after each marker made from the files in `runs_directory`."""
    return TABLE_PATTERN.sub(lambda match: f"{match[1]}{_format_table(match[2], runs_directory)}\n", text)


def _format_table(marker: str, runs_directory: Path) -> str:
    if marker == "runs":
        return provenance.format_run_table({path.name: results.read(path) for path in _list_files(runs_directory)})
    if marker == "losses":
        loss_names = [name for name in BUILDERS if name != "training_step"]
        return provenance.format_loss_table(publication.read_all_runs(runs_directory), loss_names)
    if marker == "stages":
        return publication.format_stage_table(runs_directory)
    return show.format_results(_parse_arguments(show, runs_directory, shlex.split(marker)[1:]))


def _list_files(runs_directory: Path) -> list[Path]:
    return sorted(runs_directory.glob("*.json"))


def _parse_arguments(command: ModuleType, runs_directory: Path, argv: list[str]) -> Namespace:
    """Return the arguments of `command` for the files in `runs_directory`, followed by `argv`."""
    parser = ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args([*map(str, _list_files(runs_directory)), *argv])


def _copy_if_changed(source: Path, destination: Path) -> None:
    if not destination.exists() or destination.read_bytes() != source.read_bytes():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
        print(f"Wrote {destination}.")
