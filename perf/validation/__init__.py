"""The stages of `fusedloss-perf report`, which validates and benchmarks one GPU into one directory.

state.py           `report.json`: a report's conditions, and the result of each stage
stages.py          the stages in order, and those that run the benchmark
external.py        the stages that run another program: pytest, the training test and compute-sanitizer
pytest_plugin.py   records each test's outcome, skips recorded tests, and restarts a worker without a GPU context
interrupts.py      turns the time limit and SIGTERM into `KeyboardInterrupt`
summary.py         the final page
publication.py     adds a report's files to perf/runs
"""
