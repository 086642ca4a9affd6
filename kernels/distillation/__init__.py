"""Distillation: the divergence between a student's and a teacher's softmax, and the student's gradient.

given_logits.py  the launchers of `distillation_loss`, whose logits are inputs
linear_heads.py  the launchers of `linear_distillation_loss`, which compute one chunk of both heads' logits at a time
plan.py          chooses the number of tokens in such a chunk
kernels.py       the row kernels, of which both losses use the forward one, and the matmul that stores a chunk's logits
rows.py          the loops over a row's classes
divergence.py    the per-class formulas, in forms that avoid cancellation
"""
