"""Moves the non-ignored tokens to the front, on the device, and splits that order into chunks.

A token's "position" is its index in the compacted order, and its "row" is its index within a chunk. Matmuls stop at the
last non-ignored position, so ignored tokens cost no matmul time, and the host never synchronizes to count them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.matmul import round_up_to_16
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.common.softmax import SoftmaxParams, load_class_weight, load_targets
from fusedloss.kernels.common.strided import StridedView, make_strided_view
from fusedloss.kernels.runtime.hardware import choose_block_size, get_hardware
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer, launch


class TokenOrder(NamedTuple):
    token_index: Tensor  # (N,), int32: the caller's index of the token at each position
    target: Tensor  # (N,), int32: the target at each position; -1 for an ignored token
    valid_token_count: Tensor  # scalar, int32: the number of non-ignored tokens


class TokenChunk(NamedTuple):
    """`size` positions of a `TokenOrder` from `start`. `size` is rounded up, so it may extend past the last token."""

    token_index: Pointer  # the first three fields are the `TokenOrder` of all tokens
    target: Pointer
    valid_token_count: Pointer
    encoded_token_count: int  # `encode_count(N)`
    start: int
    size: int

    @property
    def token_count(self) -> int:
        """N, on the host. Kernels call `get_token_count`."""
        return self.encoded_token_count >> 1


@triton.jit(debug=True, do_not_specialize=["token_count"])
def chunked_linear_compaction_kernel(
    softmax: SoftmaxParams,
    targets: StridedView,
    token_count: int,
    order: TokenOrder,
    denominator_ptr: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Store the `order` of `targets`, and the non-ignored targets' total class weight to `denominator_ptr`.

    Grid: one program, which loops over all tokens.
    """
    valid_count, class_weight_sum = 0, tl.full([block_size], 0, tl.float32)
    for start in range(0, token_count, block_size):
        token = start + tl.arange(0, block_size)
        target = load_targets(softmax, targets, token, token < token_count)
        is_valid = (target >= 0).to(tl.int32)
        valid_prefix_count = valid_count + tl.cumsum(is_valid, 0) - is_valid
        position = tl.where(target >= 0, valid_prefix_count, token_count - 1 - (token - valid_prefix_count))
        tl.store(order.token_index + position, token, token < token_count)
        tl.store(order.target + position, target, token < token_count)
        valid_count += tl.sum(is_valid)
        class_weight_sum += load_class_weight(softmax, target, target >= 0)
    tl.store(order.valid_token_count, valid_count)
    tl.store(denominator_ptr, tl.sum(class_weight_sum))


def allocate_token_order(target: Tensor) -> TokenOrder:
    token_count = target.numel()
    return TokenOrder(*(target.new_empty(shape, dtype=torch.int32) for shape in (token_count, token_count, ())))


def compact_tokens(softmax: SoftmaxParams, target: Tensor) -> tuple[TokenOrder, Tensor]:
    """Return the compacted order of `target`, and the non-ignored targets' total class weight as a float32 scalar."""
    order, denominator = allocate_token_order(target), allocate_float32(target)
    block_size = choose_block_size(2048, get_hardware(target).max_block_size)
    arguments = softmax, make_strided_view(target), target.numel(), order, denominator, block_size
    launch(chunked_linear_compaction_kernel, (1,), target, *arguments, num_warps=16)
    return order, denominator


def encode_count(count: int) -> int:
    """Encode `count` as an odd number, so that one compiled kernel serves every positive value.

    Triton specializes on multiples of 16 and on 1, and `do_not_specialize` does not apply to a tuple's fields.
    `get_token_count` decodes the result.
    """
    return 2 * count + 1


def make_chunk(order: TokenOrder, start: int, size: int) -> TokenChunk:
    return TokenChunk(*order, encode_count(len(order.token_index)), start, size)


def make_full_chunk(order: TokenOrder) -> TokenChunk:
    """Return one chunk that covers all positions of `order`."""
    return make_chunk(order, 0, round_up_to_16(len(order.token_index)))


def split_into_chunks(order: TokenOrder, chunk_size: int, start_position: int = 0) -> list[TokenChunk]:
    """Return the chunks of `order` from `start_position` on, in descending order of position.

    The chunk at `start_position` then runs last. It has the most non-ignored tokens, and is empty only if all are.
    """
    starts = range(start_position, len(order.token_index), chunk_size)
    return [make_chunk(order, start, chunk_size) for start in reversed(starts)]


@triton.jit
def get_token_count(chunk: TokenChunk) -> tl.tensor:
    """Return N, the number of tokens in all chunks together, including the ignored ones."""
    return chunk.encoded_token_count >> 1


@triton.jit
def count_valid_rows(chunk: TokenChunk) -> tl.tensor:
    """Return the number of rows of `chunk` that hold non-ignored tokens. These rows come first."""
    return tl.minimum(tl.maximum(tl.load(chunk.valid_token_count) - chunk.start, 0), chunk.size)


@triton.jit
def load_token(chunk: TokenChunk, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the caller's token index, the target and the in-bounds mask for each `row` of `chunk`.

    The target is -1 for an ignored token and for a row that is out of bounds.
    """
    position = chunk.start + row
    mask = (row < chunk.size) & (position < get_token_count(chunk))
    return tl.load(chunk.token_index + position, mask, 0), tl.load(chunk.target + position, mask, -1), mask


@triton.jit
def sum_parts(
    parts_ptr: tl.tensor, part_count: tl.tensor, chunk: TokenChunk, row: tl.tensor, row_mask: tl.tensor
) -> tl.tensor:
    """Sum the (part_count, chunk.size) table at `parts_ptr` over its first axis. `row` and the result are (rows, 1)."""
    total = tl.full([row.shape[0], 128], 0, tl.float32)
    for start in range(0, part_count, 128):
        part = start + tl.arange(0, 128)[None, :]
        total += tl.load(parts_ptr + part * chunk.size + row, row_mask & (part < part_count), 0.0)
    return tl.sum(total, 1, keep_dims=True)
