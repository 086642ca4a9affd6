"""One per-anchor loss function for each all-pairs loss. anchor_loss.py in the parent package defines the interface.

circle.py            circle loss; the simplest example
contrastive.py       contrastive loss, with separate sums for positives and negatives
multi_similarity.py  multi-similarity loss, with optional mining
supcon.py            supervised contrastive loss
nt_xent.py           NT-Xent
semi_hard.py         semi-hard triplet loss, with a binary-search variant
batch_all.py         batch-all triplet loss and its statistics, with a binary-search variant
"""
