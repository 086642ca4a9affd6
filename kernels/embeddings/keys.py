"""Sort keys that make an atomic minimum an argmin: an int64 with a float32 score above a 32-bit index.

Among equal scores, the lowest index has the minimum key.
"""

from fusedloss.kernels.common.math import INF
from fusedloss.kernels.runtime.language import tl, triton

NO_KEY = tl.constexpr(2**63 - 1)  # means "no candidate"; greater than every other key


@triton.jit
def _flip_negative_bits(bits: tl.tensor) -> tl.tensor:
    """Map the `bits` of a float32 to an int32 that sorts as the float does. The map is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def pack_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the key of each `score` and `index`, or `NO_KEY` where `score` is +inf."""
    sortable_bits = _flip_negative_bits(score.to(tl.int32, bitcast=True))
    return tl.where(score == INF, NO_KEY, sortable_bits.to(tl.int64) << 32 | index)


@triton.jit
def reduce_min_key(score: tl.tensor, index: tl.tensor, axis: tl.constexpr = 1) -> tl.tensor:
    """Return the minimum key along `axis` of a tile. Two `tl.min` reductions are cheaper than one argmin."""
    min_score = tl.min(score, axis)
    return pack_key(min_score, tl.min(tl.where(score == tl.expand_dims(min_score, axis), index, 2**31 - 1), axis))


@triton.jit
def unpack_score(key: tl.tensor) -> tl.tensor:
    """Return the score of `key`, or NaN for `NO_KEY`."""
    return _flip_negative_bits((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def unpack_index(key: tl.tensor) -> tl.tensor:
    """Return the index of `key`, or -1 for `NO_KEY`."""
    return key.to(tl.int32)
