"""How kernels are launched: compiled, replayed or interpreted. This package contains no loss math.

A launcher is a Python function that allocates tensors and launches kernels. A record is a named tuple.

language.py                imports Triton, or a placeholder where it is not installed
hardware.py                the GPU properties that tile choices depend on, and the supported targets
thresholds.py              the sizes at which launchers switch between code paths
launch.py                  `launch`, through which every kernel starts
launch_replay.py           records a launcher's calls, and replays them to save host time
dispatch_modes.py          hides launchers from selective activation checkpointing
interpreter.py             runs a launch on CPU tensors
interpreter_fast_paths.py  speeds up the interpreter without changing its results
compat.py                  the private PyTorch names that fusedloss uses
warnings.py                warnings that are issued once
tools/                     compiles and inspects kernels without a GPU
"""
