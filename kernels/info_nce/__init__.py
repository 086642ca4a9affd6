"""InfoNCE. Large batches run on linear_cross_entropy/, and small ones on small_batch/.

extension.py       `InfoNCECall`, which extends the linear cross-entropy
duplicates.py      the logit mask for `key_labels`
negatives.py       the logit transform for `false_negative_margin` and `hardness`
column_softmax.py  the second direction of the symmetric loss
column_stats.py    its statistics, from the same tiles as the first direction's
directions.py      the logit transform for sentence-transformers' `directions`
pair_stats.py      the statistics of their joint softmax
small_batch.py     the loss terms of a small batch
"""
