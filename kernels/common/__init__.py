"""Device functions, tile schedules and small kernels that several loss families share.

math.py                   element-wise float32 functions
strided.py                addresses a tensor of any strides without a copy
rows.py                   the tile and grid of row-wise kernels
reduction.py              sums loss terms deterministically, and loads `grad_output` in backward
softmax.py                the online softmax, and a token's cross-entropy loss and gradient
matmul.py                 the tensor-core main loop, its operands and its tile schedule
speculative_gradients.py  lets forward write the gradient for a predicted `grad_output`
"""
