"""exp and log to about 1 ULP. The hardware's exp is too rough for float32, so this one is a polynomial."""

import math
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from softmaxx.core.polynomials import LOG2_E, exp2_slope, high_and_low
from softmaxx.gpu.tiles import Block

INF = tl.constexpr(math.inf)  # NaN cannot be one: Triton checks that each global still equals itself
HEADROOM = tl.constexpr(58)  # exponentials are 2**HEADROOM too large, so that many tiny ones still count
UNIT = tl.constexpr(2.0**58)
_LOG2_E, _LOG2_E_LOW = map(tl.constexpr, high_and_low(LOG2_E, np.dtype(np.float64)))
_SLOPES = tl.constexpr(tuple(tuple(map(float, exp2_slope(0.501, each)[::-1])) for each in (2.0**-26, 2.0**-55)))
_TERMS = tl.constexpr(tuple(map(len, _SLOPES.value)))  # these two are for float32, then float64


class InverseTemperature(NamedTuple):
    """1 / temperature = inner * outer**2 * inverse. The first two are powers of two that keep the rest in range."""

    inner: Block
    outer: Block
    inverse: Block
    rate_high: Block  # inverse * log2(e), in two parts
    rate_low: Block


@triton.jit
def _power_of_two(exponent: Block) -> Block:
    return ((exponent + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def invert_temperature(temperature: Block, dtype: tl.constexpr) -> InverseTemperature:
    """A constant temperature of 1 makes all of this constant, and the compiler drops it."""
    exponent = (temperature.to(tl.int64, bitcast=True) >> 52) - 1023
    excess = (exponent - tl.minimum(tl.maximum(exponent, -64), 64)) >> 1
    if dtype == tl.float32:
        excess = tl.minimum(tl.maximum(excess, -126), 126)
    outer, inner = _power_of_two(-excess), tl.where(temperature > 1, 0.5, 1.0)  # halved logits subtract safely
    moderate = temperature * outer * outer * inner
    moderate = tl.where(moderate < 2.0**-120, 2.0**-120, tl.where(moderate > 2.0**120, 2.0**120, moderate))
    inverse = 1.0 / moderate
    rate = (inverse * _LOG2_E).to(dtype)
    shortfall = tl.fma(-rate.to(tl.float64), moderate, tl.full(rate.shape, _LOG2_E, tl.float64))
    rate_low = (shortfall + _LOG2_E_LOW) * inverse
    return InverseTemperature(inner.to(dtype), outer.to(dtype), inverse.to(dtype), rate, rate_low.to(dtype))


@triton.jit
def distance(logits: Block, origin: Block, inverse_t: InverseTemperature) -> tuple[Block, Block]:
    """logits - origin as a high and a low part, times the inverse temperature's powers of two."""
    first, second = logits * inverse_t.inner, -origin * inverse_t.inner
    high = first + second
    from_second = high - first
    low = (first - (high - from_second)) + (second - from_second)
    return high * inverse_t.outer * inverse_t.outer, low * inverse_t.outer * inverse_t.outer


@triton.jit
def exp2_minus_one(fraction: Block) -> Block:
    """For |fraction| <= 1 / 2."""
    coefficients: tl.constexpr = _SLOPES[fraction.dtype == tl.float64]
    terms: tl.constexpr = _TERMS[fraction.dtype == tl.float64]
    total = tl.full(fraction.shape, coefficients[0], fraction.dtype)
    for i in tl.static_range(1, terms):
        total = tl.fma(total, fraction, tl.full(fraction.shape, coefficients[i], fraction.dtype))
    return fraction * total


@triton.jit
def exp(high: Block, low: Block, inverse_t: InverseTemperature, is_rough: tl.constexpr) -> Block:
    """UNIT * exp((high + low) * inverse_t.inverse), for a sum that is at most about 0. NaN stays NaN."""
    if is_rough:
        result = tl.exp2(high * inverse_t.rate_high + HEADROOM)
    else:
        bits: tl.constexpr = high.dtype.fp_mantissa_width
        bias: tl.constexpr = high.dtype.exponent_bias
        anchor = tl.full(high.shape, 1.5 * 2.0**bits + bias + HEADROOM, high.dtype)
        rounded = tl.fma(high, inverse_t.rate_high, anchor)  # its low bits are the result's exponent field
        fraction = tl.fma(high, inverse_t.rate_high, anchor - rounded)
        fraction = tl.fma(low, inverse_t.rate_high, tl.fma(high, inverse_t.rate_low, fraction))
        power = (rounded.to(tl.int64 if bits > 23 else tl.int32, bitcast=True) << bits).to(high.dtype, bitcast=True)
        result = tl.where(rounded < 1.5 * 2.0**bits + 2, 0.0, tl.fma(exp2_minus_one(fraction), power, power))
    return result


@triton.jit
def reciprocal(x: Block) -> Block:
    """Triton's own float32 division is off by up to 2 ULP."""
    return 1.0 / x if x.dtype == tl.float64 else tl.div_rn(tl.full(x.shape, 1, x.dtype), x)


@triton.jit
def log1p(x: Block) -> Block:
    whole = 1.0 + x
    return tl.log(whole) + (x - (whole - 1.0)) / whole


@triton.jit
def multiply_no_nan(weight: Block, amount: Block) -> Block:
    """A product in which a weight of 0 wins over an infinity or NaN."""
    return tl.where(weight == 0, 0.0, weight * amount)


@triton.jit
def saturated(scale: Block, dtype: tl.constexpr) -> Block:
    """Finite in the type to compute in, so that 0 times it is 0."""
    most: tl.constexpr = 1.7976931348623157e308 if dtype == tl.float64 else 3.4028234663852886e38
    return tl.where(scale > most, most, tl.where(scale < -most, -most, scale)).to(dtype)
