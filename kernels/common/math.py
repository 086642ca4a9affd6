"""Element-wise float32 device functions, built from operations that every backend and the interpreter support."""

import torch

from fusedloss.kernels.runtime.language import tl, triton

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # the most negative finite float32
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return e**`x` in two instructions. `tl.exp` takes five, because it preserves subnormal results."""
    return tl.exp2(x * LOG2E)


@triton.jit
def log1p_from_sum(one_plus_x: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Return log(1 + `x`), given the rounded sum `one_plus_x`. The ratio corrects for its rounding (Goldberg, 1991)."""
    return tl.where(one_plus_x == 1.0, x, tl.log(one_plus_x) * (x / (one_plus_x - 1.0)))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return log1p_from_sum(1.0 + x, x)


@triton.jit
def hinge(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return max(0, `x`), which propagates NaN, and its derivative."""
    return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)


@triton.jit
def _twice_atanh(s: tl.tensor, term_count: tl.constexpr) -> tl.tensor:
    """Return 2 atanh(`s`) = log((1 + s) / (1 - s)), from the first `term_count` terms of its Taylor series.

    float32 accuracy requires 4 terms for |s| <= 0.172, and 7 for |s| <= 1/3.
    """
    square = s * s
    series = 2 / (2 * term_count - 3) + square * (2 / (2 * term_count - 1))
    for index in tl.static_range(2, term_count):
        series = 2 / (2 * (term_count - index) - 1) + square * series
    return s * series


@triton.jit
def log_probability(p: tl.tensor) -> tl.tensor:
    """Return log(`p`) for `p` in [0, 1], at half the cost of `tl.log`, which handles any input. 0 gives about -110."""
    bits = (p * 2.0**32).to(tl.int32, bitcast=True) & 0x7FFFFFFF  # the factor makes a subnormal `p` normal
    exponent = bits - 0x3F3504F3 >> 23  # such that the mantissa is between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    root = tl.rsqrt(mantissa + 1.0)
    return (exponent - 32).to(tl.float32) * 0.6931471805599453 + _twice_atanh((mantissa - 1.0) * (root * root), 4)


@triton.jit
def softplus_and_sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return softplus(`x`), sigmoid(x), softplus(-x) and sigmoid(-x), where softplus(x) = log(1 + e**x)."""
    e = exp(-tl.abs(x))
    # log(1 + e) = 2 atanh(s), where s = e / (2 + e) <= 1/3, so a short series suffices. A logarithm and two divisions
    # would make the element-wise losses compute-bound.
    root = tl.rsqrt((1.0 + e) * (2.0 + e))
    s, reciprocal = e * (1.0 + e) * (root * root), (2.0 + e) * (root * root)  # the latter is 1 / (1 + e)
    series = _twice_atanh(s, 7)
    p, q = tl.where(x > 0, reciprocal, e * reciprocal), tl.where(x > 0, e * reciprocal, reciprocal)
    return tl.maximum(x, 0.0) + series, p, tl.maximum(-x, 0.0) + series, q


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(`x`). For |x| < 0.3 the closed form suffers cancellation, so the Taylor series is used."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (1.0 + tl.exp2(x * (2 * LOG2E))))


@triton.jit
def positive_sqrt(x: tl.tensor) -> tl.tensor:
    """Return the square root of a positive, normal `x`.

    Unlike `tl.sqrt`, it is exact for perfect squares. Unlike `tl.sqrt_rn`, it has no branch for zero and subnormals.
    """
    inverse_root = tl.rsqrt(x)
    root = x * inverse_root
    return tl.fma(tl.fma(-root, root, x), 0.5 * inverse_root, root)


@triton.jit
def floor_power_of_two(x: tl.tensor) -> tl.tensor:
    """Return the largest power of two that is at most |`x`|, or 0 if `x` is subnormal."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, 0.0, 1.0 / x)
