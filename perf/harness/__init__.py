"""Builds a case, checks its contenders and measures them. The cases of each loss are in ../cases/.

A case is one loss with a shape, dtype and options. A contender is one implementation of it, and gets one result row.

case.py              the records: `Case`, `BenchmarkProblem`, `Contender` and `LowerBound`
variations.py        builds a case's problem, and applies the options that every case accepts
runner.py            checks and times all contenders of one case
forward_backward.py  one contender's forward and backward pass
accuracy.py          float64 reference results in chunks, and the errors against them
timer.py             warm-up and timed rounds of one contender
input_pool.py        input copies, so that no call gets L2-cached or overwritten inputs
tuning.py            chooses the fastest configuration of a contender
measure.py           time, memory and compilation counts on the current GPU
profiling.py         each kernel's GPU time and launch count
fallback_guard.py    makes an eager fallback of fusedloss an error
run_file.py          creates or resumes a result file
environment.py       the GPU, versions and commit of a run
shape_only.py        builds a case without allocating its tensors
inspection.py        records the launches of a case for a named GPU (imports Triton)
host_time.py         measures host time with the stub driver (imports Triton)
empty_function.py    an empty autograd Function, the lower bound on host time
globs.py             matches case and contender names against globs
progress.py          progress messages
"""
