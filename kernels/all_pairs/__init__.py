"""Kernels for the losses over all pairs of a labeled batch.

Each anchor is compared with every candidate: a row of `ref_embeddings` if given, else a row of the batch.

anchor_loss.py       the interface of a per-anchor loss function
losses/              one per-anchor loss function for each loss
exp_sums.py          overflow-free sums of exponentials, for those functions
mining.py            the multi-similarity miner's selection of pairs
temperature.py       the records of the losses that have a temperature
sorted_positives.py  sorting and binary search of an anchor's positives, for triplet losses on large classes
launchers.py         the tensor-core path: forward and backward over chunks of anchors
saved_distances.py   the distances that forward saves for backward, also under torch.compile
chunk.py             the records that its kernels share
distances.py         a chunk's distances, from one matmul
near_pairs.py        distances and gradients of the pairs for which a matmul cancels
rows.py              the kernels that apply a per-anchor loss function to each row of distances
gradients.py         the gradient matmuls
finalize.py          conversion of the accumulated sums to the gradients of the inputs
small.py             the small-batch path, without tensor cores: forward
small_gradients.py   the small-batch path: backward
balanced.py          the "balanced" reduction
"""
