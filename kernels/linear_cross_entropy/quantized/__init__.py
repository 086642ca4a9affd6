"""`tail="8bit"`: the "exact" classes stay in bfloat16, and the "quantized" ones run on 8-bit tensor cores.

The exact classes are the batch's targets, the weight's outlier rows, and the classes with the highest mean logit.

plan.py          decides whether to quantize, and chooses the chunk size
launchers.py     adds the quantized classes to the three-matmul pass of the exact classes
quantization.py  makes the int8 and float8 operands
vocabulary.py    partitions the classes into exact and quantized
epilogue.py      the int8 logits matmul, which stores float8 exponentials, and the kernels that choose its shifts
"""
