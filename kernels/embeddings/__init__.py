"""Building blocks that the losses on embeddings share.

embedding_matrix.py  a strided matrix of embeddings: loads, inverse norms and exact distances between given rows
pairing.py           a labeled batch as anchors and the candidates that they are compared with
sorting.py           the order that sorts both sides by label, and the column range of each anchor's class
gram.py              all dot products of anchors and candidates on tensor cores, with float32 accuracy
keys.py              a score and an index packed into one int64, so that an atomic minimum is an argmin
normalization.py     rescaling of rows for a float16 matmul, and the gradient through their normalization
temperature.py       the inverse of a temperature that is a tensor
"""
