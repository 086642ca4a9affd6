"""The miners, which find the hardest positive and negative of each anchor.

direct.py       small problems: from coordinate differences, inside the forward kernel
single_pass.py  few anchors against many `ref_embeddings`: on tensor cores, without sorting
sorted.py       the general case: on tensor cores, with both sides sorted by label
symmetric.py    a large float32 batch against itself: as sorted.py, but from half the distance matrix
"""
