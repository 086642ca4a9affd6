"""Batch-hard triplet loss: max(0, d_ap - d_an + margin) for each anchor's farthest positive and nearest negative.

forward.py     chooses a miner by problem size, and computes each anchor's term from its mined rows
miners/        the four miners
key_buffer.py  the buffer in which the tensor-core miners and the refinement store each anchor's minimum keys
refinement.py  mines again, exactly, where a tensor-core miner's rounding may have changed the result
table.py       the per-anchor table that forward writes for the reduction and for backward
backward.py    accumulates each term's gradient into the anchor and its two mined rows
"""
