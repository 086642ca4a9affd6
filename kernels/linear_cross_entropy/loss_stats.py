"""Averages the token statistics over the non-ignored tokens, for `LossStats`."""

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk, TokenOrder, load_token, make_full_chunk
from fusedloss.kernels.common.math import reciprocal_or_zero
from fusedloss.kernels.common.softmax import SoftmaxParams
from fusedloss.kernels.linear_cross_entropy.finalize import HeadResults
from fusedloss.kernels.linear_cross_entropy.token_state import load_token_state
from fusedloss.kernels.runtime.hardware import choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import launch


@triton.jit
def linear_cross_entropy_loss_stats_kernel(
    softmax: SoftmaxParams,
    chunk: TokenChunk,
    token_states: tl.tensor,
    class_start: int,
    results: HeadResults,
    block_size: tl.constexpr,
) -> None:
    """Store `results.valid_token_count` and `results.stat_means`, from `token_states` and `results.prediction`.

    The targets are numbered from `class_start`, and the predictions from class 0.

    Grid: one program, which loops over all non-ignored tokens.
    """
    valid_token_count = tl.load(chunk.valid_token_count)
    zeros = tl.full([block_size], 0, tl.float32)
    cross_entropy, z_loss, correct_count, entropy = zeros, zeros, zeros, zeros
    for start in range(0, valid_token_count, block_size):
        row = start + tl.arange(0, block_size)
        token, target, _ = load_token(chunk, row)
        is_valid = target >= 0
        state = load_token_state(token_states, chunk, row, is_valid)
        cross_entropy += (state.max - state.target_logit) + state.log_shifted_sum
        if softmax.z_loss is not None:
            logsumexp = state.max + state.log_shifted_sum
            z_loss += softmax.z_loss * logsumexp * logsumexp
        prediction = tl.load(results.prediction + token, is_valid, -1)
        correct_count += (is_valid & (prediction == (target.to(tl.int64) + class_start) % softmax.class_count)).to(
            tl.float32
        )
        entropy += state.entropy
    tl.store(results.valid_token_count, valid_token_count)
    sums = cross_entropy, z_loss, correct_count, entropy
    for index in tl.static_range(len(sums)):
        tl.store(
            results.stat_means + index,
            tl.sum(sums[index].to(tl.float64)) * reciprocal_or_zero(valid_token_count.to(tl.float64)),
        )


def average_token_stats(
    softmax: SoftmaxParams, order: TokenOrder, token_states: Tensor, class_start: int, results: HeadResults
) -> None:
    """Store `results.valid_token_count` and `results.stat_means`. `class_start` is this rank's first class."""
    block_size = choose_block_size(1024, get_hardware(token_states).max_block_size)
    arguments = softmax, make_full_chunk(order), token_states, class_start, results, block_size
    launch(linear_cross_entropy_loss_stats_kernel, (1,), token_states, *arguments, num_warps=8)
