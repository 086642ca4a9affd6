"""Draws figures from result files. Only this package imports matplotlib.

pages.py     distributes results over figures, and saves them
size.py      time and memory against size
tradeoff.py  time against memory
bars.py      time and memory as bars
style.py     the colors, markers and axis formats that all figures share
"""
