"""Splits a loss's arguments across ranks, and compares the ranks' results with those of a single process."""

import torch
import torch.distributed as dist

from tests.support.accuracy import assert_close


def get_local_shard(tensor, sizes, dim=0):
    """Split `tensor` into `sizes` along `dim`, and return this rank's shard as a new leaf."""
    return tensor.detach().split(sizes, dim)[dist.get_rank()].clone().requires_grad_(tensor.requires_grad)


def shard_arguments(arguments, sharding):
    """Return this rank's `arguments`. `sharding` maps each sharded argument's name to its sizes and dimension."""
    return {
        name: get_local_shard(value, *sharding[name]) if name in sharding else value
        for name, value in arguments.items()
    }


def concatenate_gradients(results, name, dim=0):
    return torch.cat([result.gradients[name] for result in results], dim)


def assert_equal_to_unsharded(results, expected, sharding, precision):
    """Assert that the `results` of ranks that shard the classes agree with the single-process result `expected`."""
    for result in results:
        for output, expected_output in zip(result.outputs, expected.outputs, strict=True):
            assert_close(output, expected_output)
    for name, expected_gradient in expected.gradients.items():
        if name in sharding:
            assert_close(
                concatenate_gradients(results, name, sharding[name][1]), expected_gradient, precision, name=name
            )
        else:
            for result in results:
                assert_close(result.gradients[name], expected_gradient, precision, name=name)
