"""Tools that compile and inspect kernels without a GPU. No loss imports them.

offline.py          records a call's launches, and compiles them for a named GPU
digest.py           hashes compiled code, to show that a refactoring left it unchanged
shape_only_mode.py  runs a call at any size without allocating its memory
"""
