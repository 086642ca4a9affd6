"""The accuracy check and the matmul counter that the tests of the linear head share."""

import contextlib

import torch

from fusedloss import linear_cross_entropy
from fusedloss.kernels.runtime.launch import intercept_launches
from tests.support.accuracy import assert_accurate


def assert_accurate_head(input, linear_weight, target, **options):
    """Call `assert_accurate`, and also check the weight gradient's non-target rows, which the target rows dominate."""
    is_non_target = ~torch.isin(torch.arange(len(linear_weight)), target.long())
    gradient_subsets = {"linear_weight": is_non_target} if linear_weight.requires_grad else None
    return assert_accurate(
        linear_cross_entropy, input, linear_weight, target, gradient_subsets=gradient_subsets, **options
    )


@contextlib.contextmanager
def count_matmuls(token_count, class_count):
    """Skip all kernels, and yield a list with each matmul launch's size as a fraction of the full matmul.

    The full matmul is `token_count` x `class_count`. The fractions assume that no token is ignored or retried.
    """
    fractions = []

    def record_launch(kernel, grid, args, launch_options):
        arguments, kernel_name = dict(zip(kernel.arg_names, args, strict=True)), kernel.__name__
        if (
            kernel_name == "linear_cross_entropy_exponentials_kernel"
            and arguments["shifts"].initial is arguments["shifts"].raised
        ):
            return  # the retry
        if kernel_name in (
            "info_nce_partial_stats_kernel",
            "linear_cross_entropy_partial_stats_kernel",
            "linear_cross_entropy_shifted_stats_kernel",
            "linear_cross_entropy_exponentials_kernel",
            "linear_cross_entropy_grad_logits_kernel",
        ):
            chunk, column_count = arguments["logits"].chunk, arguments["logits"].class_count
        elif kernel_name == "chunked_linear_hidden_gradient_kernel" or arguments.get("mode") in ("write", "add_always"):
            chunk, column_count = arguments["chunk"], arguments["class_count"]
        else:
            return
        fractions.append(min(chunk.size, chunk.token_count - chunk.start) * column_count / (token_count * class_count))

    with intercept_launches(record_launch):
        yield fractions
