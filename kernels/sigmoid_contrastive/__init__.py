"""SigLIP's loss. Large batches run on chunked_linear/, with queries as tokens and keys as classes.

types.py            the arguments, the saved state and the gradients
launchers.py        forward and backward: the chunk loop
epilogue.py         the logits matmul's epilogue, which computes the loss and its derivative
target_gradient.py  recomputes the positive pairs' gradients for the rounding correction
small_batch.py      the loss terms of a small batch, on small_batch/
"""
