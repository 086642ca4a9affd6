"""Saves PyTorch's own test samples for `linear_cross_entropy` and its module to the file `sys.argv[1]`.

This is a script, because importing `torch.testing._internal` changes PyTorch's global settings.
"""

import random
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

DTYPES = torch.float32, torch.bfloat16, torch.float16


def list_function_samples(dtype):
    """Return `(args, kwargs)` for each sample of each variant of the OpInfo."""
    operators = [operator for operator in op_db if operator.name == "nn.functional.linear_cross_entropy"]
    samples = [sample for operator in operators for sample in operator.sample_inputs("cpu", dtype, requires_grad=True)]
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def list_module_samples(dtype):
    """Return the constructor's `(args, kwargs)` and the arguments of `forward`, for each sample of the ModuleInfo."""
    (info,) = (info for info in module_db if info.module_cls is torch.nn.LinearCrossEntropyLoss)
    samples = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=True)
    return [(x.constructor_input.args, x.constructor_input.kwargs, x.forward_input.args) for x in samples]


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    functions = {dtype: list_function_samples(dtype) for dtype in DTYPES}
    torch.save({"function": functions, "module": {dtype: list_module_samples(dtype) for dtype in DTYPES}}, sys.argv[1])
