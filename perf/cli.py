"""The entry point of `fusedloss-perf`, the benchmark.

`perf/` has no `__init__.py`, so its map is here. Each entry imports only the entries below it.

cli.py        dispatches a command line to a command
commands/     the arguments and the body of each command
validation/   the stages of `report`, which validates and benchmarks one GPU
report/       tables, comparisons and charts
workers/      compiles cases in parallel processes, and isolates crashes
select/       resolves case names, globs and presets to cases
cases/        the inputs, contenders and lower bound of each loss
harness/      builds a case, checks its contenders and measures them
stub_driver/  a stub of the CUDA driver, for measuring host time without a GPU
results.py    the result file format
schema.py     validates parsed JSON against type annotations
"""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import torch

from fusedloss.perf.commands import compare, host, inspect, plot, profile, publish, report, run, show
from fusedloss.perf.report.formatting import align_columns
from fusedloss.perf.select.presets import PRESETS

SUBCOMMANDS = {
    "show": show,
    "plot": plot,
    "compare": compare,
    "inspect": inspect,
    "host": host,
    "profile": profile,
    "report": report,
    "publish": publish,
}


def main(argv: Sequence[str] | None = None, *, add: Mapping[str, Callable[..., torch.Tensor]] = {}) -> int:
    """Run the command line `argv` (default: `sys.argv[1:]`) and return its exit status.

    `add` maps names to additional contenders for every selected case. Each is called with the case's inputs, which it
    may overwrite, and returns the loss.
    """
    argv = sys.argv[1:] if argv is None else argv
    command: ModuleType
    if argv and argv[0] in SUBCOMMANDS:
        name, *argv = argv
        command = SUBCOMMANDS[name]
        parser = argparse.ArgumentParser(prog=f"fusedloss-perf {name}", description=command.__doc__)
    else:
        command, parser = run, _make_top_level_parser()
        parser.set_defaults(add=add)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    try:
        return command.run_command(args)
    except (ValueError, OSError, MemoryError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def _make_top_level_parser() -> argparse.ArgumentParser:
    """Return a parser whose help lists the presets and the subcommands."""
    presets = align_columns(([name, preset.summary] for name, preset in PRESETS.items()), "<<")
    summaries = ([name, (command.__doc__ or "").partition("\n")[0]] for name, command in SUBCOMMANDS.items())
    subcommands = align_columns(summaries, "<<")
    return argparse.ArgumentParser(
        prog="fusedloss-perf",
        description=run.__doc__,
        epilog="\n".join(["presets:", *presets, "", "other commands, each with its own --help:", *subcommands]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
