"""The per-token state that forward saves for the gradient: a (fields, positions) table of float32."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.chunked_linear.compaction import TokenChunk
from fusedloss.kernels.chunked_linear.token_table import load_token_field
from fusedloss.kernels.common.reduction import allocate_float32
from fusedloss.kernels.runtime.language import tl, triton


class TokenState(NamedTuple):
    """The first four fields are the token's `SoftmaxGrad`: see common/softmax.py."""

    max: tl.tensor  # the sums are relative to it; without token statistics, it need not be the maximum logit
    softmax_factor: tl.tensor
    grad_target: tl.tensor
    log_shifted_sum: tl.tensor  # the logsumexp minus `max`
    target_logit: tl.tensor  # after any `TargetTransform`
    sum_exp: tl.tensor  # these two are from the `SoftmaxState` of the non-target classes
    label_mass: tl.tensor
    entropy: tl.tensor  # zero without token statistics


def allocate_token_states(target: Tensor) -> Tensor:
    return allocate_float32(target, len(TokenState._fields), target.numel())


@triton.jit
def load_token_state(token_states: tl.tensor, chunk: TokenChunk, row: tl.tensor, is_valid: tl.tensor) -> TokenState:
    return TokenState(
        load_token_field(token_states, 0, chunk, row, is_valid),
        load_token_field(token_states, 1, chunk, row, is_valid),
        load_token_field(token_states, 2, chunk, row, is_valid),
        load_token_field(token_states, 3, chunk, row, is_valid),
        load_token_field(token_states, 4, chunk, row, is_valid),
        load_token_field(token_states, 5, chunk, row, is_valid),
        load_token_field(token_states, 6, chunk, row, is_valid),
        load_token_field(token_states, 7, chunk, row, is_valid),
    )
