"""The chunked linear layer: `hidden @ weight.T` and its gradients, one block of logits at a time.

This package implements no loss. A loss writes an epilogue on `compute_logit_tile`, and passes G, the gradient with
respect to the logits, to an accumulator. A chunk is a range of tokens, a slice is a range of classes, and a block is
the logits of one chunk and one slice. A tile column is the `tile.block_n` classes of one matmul tile. Shapes use N for
tokens, D for the hidden size and V for classes.

As stored, G includes the derivatives of the scales and the soft cap, so it is with respect to the dot products.

types.py             the operands, the configuration and the gradients of a call
context.py           `LinearContext`: sizes, scratch allocation, and the steps that all chunk loops share
plan.py              chunk and slice sizes within a memory budget
compaction.py        moves the non-ignored tokens to the front, and splits them into chunks
gather.py            copies a chunk's hidden states into an aligned operand
logit_tile.py        one tile of the logits matmul, on which a loss builds its epilogue
affine.py            the scales, bias and soft cap that convert dot products to logits
hooks.py             the logit mask and the target transform that a loss may supply
centering.py         keeps float32 logits accurate when the weight's rows share an offset
shifts.py            per-row shifts for an epilogue that stores exponentials; the gather kernel initializes them
accumulator.py       runs the gradient matmuls, the corrections and the scatter for each block
gradient_matmuls.py  the kernels for the gradients of the hidden states, the weight and the bias
target_rounding.py   removes the rounding error of the targets' entries of G from the gradients
scatter.py           writes the hidden states' gradient in the caller's order
float16_scales.py    keeps G within float16's range
token_table.py       per-token tables, and the gradient coefficients that the float16 scales divide
rows.py              loads rows of a matrix, rounded as the matmuls round them
"""
