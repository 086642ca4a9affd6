"""Formats measurements as tables, comparisons and charts.

stats.py         medians, spreads and fastest variants of timed rows
formatting.py    number formats and column alignment
table.py         the plain-text table of a case
gaps.py          the cases where fusedloss is slower than PyTorch
markdown.py      the Markdown tables of the docs
provenance.py    the docs' tables of what has run on which GPU
compare.py       the changes between two runs
series.py        groups results that differ in one size only
charts/          figures (imports matplotlib)
profile_table.py the output of `profile`
kernel_table.py  the output of `inspect` (imports Triton)
host_table.py    the output of `host` (imports Triton)
"""
