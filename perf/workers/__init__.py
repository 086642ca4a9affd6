"""Runs cases in worker processes, for `--jobs`: compilation in parallel, then measurement that survives a crash.

process.py      a worker process, which runs one task at a time and reports crashes
caches.py       the compiler caches that a run owns, and the environment of its workers
compilation.py  compiles cases in parallel, within a GPU memory budget
isolation.py    runs cases one at a time in a worker, and records a crash as a failed row or case
"""
