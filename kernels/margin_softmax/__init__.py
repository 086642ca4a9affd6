"""The margin softmax. Large batches run on linear_cross_entropy/, and small ones on small_batch/.

margin.py       applies the margin to a target's logit, and computes the targets' angles
extension.py    `MarginSoftmaxCall` and its context, which extend the linear cross-entropy
small_batch.py  the loss terms of a small batch
"""
