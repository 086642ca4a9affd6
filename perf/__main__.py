"""The entry point of `python -m fusedloss.perf`."""

from fusedloss.perf.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
