"""Resolves the case names, globs and presets of a command line to cases.

parsing.py    parses a case name
presets.py    the named groups of cases
selection.py  selects cases, and checks their options and contenders before a run
"""
