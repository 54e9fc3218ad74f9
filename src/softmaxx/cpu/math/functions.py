"""exp and log on vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from softmaxx.core import splitmix
from softmaxx.core.polynomials import LN2, LOG2_E, atanh_tail, exp2_slope, high_and_low
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.isa import fma, lookup, residual, scalef, table_size
from softmaxx.cpu.compiler.values import F32, F64, I32, Value, intrinsic, maximum, minimum, where


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, coefficient: fma(total, x, coefficient), reversed(lower), x.full(highest))


def rounder(dtype: np.dtype) -> float:
    """Adding this rounds to the spacing of exp2's table, and leaves the result in the low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant / table_size(dtype)


@functools.cache
def _exp2_table(size: int, dtype: np.dtype, index_shift: int) -> list[int]:
    """The bits of 2**(i / size). exp2 adds i just below the exponent field, so that is taken out beforehand."""
    entries = np.array([float(2 ** (Decimal(i) / size)) for i in range(size)], dtype).view(f"i{dtype.itemsize}")
    return [int(entry) - (i << index_shift) for i, entry in enumerate(entries)]


def exp2_by_scalef(exponent: Value, tolerance: float, shift: Value | None = None) -> Value:
    """2 ** (exponent + shift) for a whole shift, in the fewest instructions. It needs `isa.has_scalef`."""
    whole = intrinsic("roundeven", exponent)
    power = polynomial(exponent - whole, [1.0, *exp2_slope(0.5, tolerance)])
    return scalef(power, whole if shift is None else whole + shift)


def exp2(
    x: Value,
    rate: tuple[Value | float, Value | float],
    anchor: Value,
    tolerance: float,
    saturates: bool = False,
    x_low: Value | None = None,
) -> Value:
    """2 ** (x * rate + shift), where rate is a high and a low part and anchor = rounder + a whole shift.

    The shift goes straight to the exponent, so it costs no accuracy and changes no other bit. For
    |x * rate| < 5200 the error is `tolerance`, relative, plus 1 ULP. Results below the normal range are 0
    and NaN stays NaN. Results above the range are garbage, or if it `saturates`, at least 2 ** (maxexp - 2).
    `x_low` is what rounding took from x.
    """
    info, size, base = np.finfo(x.dtype), table_size(x.dtype), rounder(x.dtype)
    high, low = rate
    if tolerance > 2.0**-12 and emit.isa.has_scalef:  # so rough that the product may round, and no table is needed
        return exp2_by_scalef(x * high, tolerance, anchor - base)

    rounded = fma(x, high, anchor)
    vanishes = rounded < base + info.minexp + 1
    if saturates:
        rounded = minimum(rounded, base + info.maxexp - 1)
    fraction = residual(x, high, rounded - anchor)
    if tolerance < 128 * info.eps:
        fraction = fma(x, low, fraction)
    if x_low is not None:
        fraction = fma(x_low, high, fraction)

    index_shift = info.nmant - (size.bit_length() - 1)
    power = (lookup(_exp2_table(size, x.dtype, index_shift), rounded.bits) + (rounded.bits << index_shift)).view(
        x.dtype
    )
    slope = polynomial(fraction, exp2_slope(0.51 / size, tolerance))
    return where(vanishes, 0.0, fma(power * fraction, slope, power))


def expm1_near_zero(x: Value, tolerance: float) -> Value:
    """exp(x) - 1 for |x| <= log(2) / 2. The error is 3 * `tolerance`, relative, plus 2 ULP."""
    slope = [coefficient / float(LN2) ** (k + 1) for k, coefficient in enumerate(exp2_slope(0.5, tolerance))]
    return x * polynomial(x, slope)


def exp_neg(x: Value, tolerance: float, factor: Value | None = None, low: Value | None = None) -> Value:
    """factor * exp(-(x + low)) for x >= 0 and a tiny `low`, with exp2's error.

    It is scaled up until the end, so that it reaches the subnormal range, and rounds there only once.
    """
    if tolerance > 2.0**-16 and emit.isa.has_scalef and x.dtype == F32:  # a half type has 13 bits or more to spare
        rough = exp2_by_scalef((x if low is None else x + low) * -float(LOG2_E), tolerance)
        return rough if factor is None else rough * factor
    lift = np.finfo(x.dtype).nmant + 16
    lifted = exp2(x, high_and_low(-LOG2_E, x.dtype), x.full(rounder(x.dtype) + lift), tolerance, x_low=low)
    return (lifted if factor is None else lifted * factor) * 2.0**-lift


def expm1_of_twice(x: Value, tolerance: float) -> Value:
    """exp(2 * x) - 1 for x from -40 to 40. The error is `tolerance`, relative, plus 2 ULP."""
    info = np.finfo(x.dtype)
    anchor = 1.5 * 2.0**info.nmant + (info.maxexp - 1)  # leaves a power of two's exponent field in the low bits
    rounded = fma(x, float(2 * LOG2_E), anchor)
    high = round(float(LN2) * 2**16) / 2**17  # so short that its multiples are exact
    rest = fma(rounded - anchor, -float(LN2 / 2 - Decimal(high)), fma(rounded - anchor, -high, x))
    slope = [each * (2 / float(LN2)) ** (k + 1) for k, each in enumerate(exp2_slope(0.5, tolerance / 4))]
    power = (rounded.bits << info.nmant).view(x.dtype)
    return fma(power, fma(rest * rest, polynomial(rest, slope[1:]), rest + rest), power - 1.0)


def tanh(x: Value, tolerance: float) -> Value:
    growth = expm1_of_twice(minimum(20.0, abs(x)), tolerance)
    return intrinsic("copysign", growth / (growth + 2.0), x)


def log1p_up_to_one(x: Value, tolerance: float) -> Value:
    """log(1 + x) for x from 0 to 1. The error is `tolerance`, relative, plus 1.5 ULP."""
    return _log1p_by_atanh(x, atanh_tail(1 / 9, tolerance))


def _log1p_by_atanh(x: Value, tail: Sequence[float]) -> Value:
    ratio = x / (x + 2.0)  # log(1 + x) = 2 atanh(ratio)
    square = ratio * ratio
    return fma(ratio, fma(square, polynomial(square, tail), -x), x)


def log(high: Value, low: Value, tolerance: float) -> Value:
    """log(high + low) in float64, for a positive normal `high`. The error is `tolerance`, relative, plus 1 ULP."""
    exponent = (high.bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) >> 52
    mantissa = (high.bits - (exponent << 52)).view(F64)
    excess = fma(low, power_of_two(minimum(1023, maximum(-1022, -exponent))), mantissa - 1.0)
    log_mantissa = _log1p_by_atanh(excess, atanh_tail(0.03, tolerance))
    whole, (ln2_high, ln2_low) = exponent.to(I32).to(F64), high_and_low(LN2, F64)
    return fma(whole, ln2_high, fma(whole, ln2_low, log_mantissa))


def gumbel(uniforms: Value, tolerance: float) -> Value:
    """Standard Gumbel noise from float64 numbers from 0 up to 1."""
    zero = uniforms.full(0)
    return -log(-log(maximum(uniforms, splitmix.SMALLEST), zero, tolerance), zero, tolerance)


def power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023) << 52).view(F64)


def multiply_no_nan(weight: Value, amount: Value) -> Value:
    """A product in which a weight of 0 wins over an infinity or NaN."""
    return where(weight == 0.0, 0.0, weight * amount)
