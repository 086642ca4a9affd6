"""The commands of `fusedloss-perf`. Only `run`, `profile` and `report` need a GPU to take measurements.

Each command's module defines `add_arguments(parser)` and `run_command(args)`, and its docstring is its `--help` text.

arguments.py  the arguments that several commands share
run.py        the default command: checks and times cases, and writes a result file
show.py       prints result files as tables
plot.py       draws result files as charts
compare.py    compares two result files
inspect.py    compiles a case's kernels for a named GPU
host.py       measures host time with the stub driver
profile.py    prints each kernel's GPU time and launch count
report.py     validates and benchmarks a GPU into one directory
publish.py    rewrites the docs' tables and charts from a report
"""
