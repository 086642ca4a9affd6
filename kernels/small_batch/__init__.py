"""InfoNCE, SigLIP's loss and the margin softmax on batches that are small enough for launch overhead to dominate.

The N x M similarities of N queries and M keys, each of dimension D, are stored in full. A term is one query's loss.
Forward and backward take four launches: the similarities, the loss's terms, their reduction, and the gradients. Each
loss has its terms kernel in small_batch.py of its own package.

types.py         which calls are small, and their arguments and saved state
similarities.py  multiplies the queries by the keys, and computes the rows' norms
terms.py         device functions for a loss's kernel, which stores each term and its gradient
gradients.py     multiplies the gradient with respect to the similarities by the rows
tiles.py         tile sizes, launch options and operand rounding
"""
