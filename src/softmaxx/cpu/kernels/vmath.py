"""exp, log and long sums on vectors."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from softmaxx.core.polynomials import LN2, LOG2_E, atanh_tail, exp2_slope, high_and_low
from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.simd import F64, I32, Value, fma, minimum, residual, where


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, coefficient: fma(total, x, coefficient), reversed(lower), x.full(highest))


def rounder(dtype: np.dtype) -> float:
    """Adding this rounds to the spacing of exp2's table, and leaves the result in the low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant / simd.table_size(dtype)


def exp2(
    x: Value, rate: tuple[Value | float, Value | float], anchor: Value, tolerance: float, saturates: bool = False
) -> Value:
    """2 ** (x * rate + shift), where rate is a high and a low part and anchor = rounder + a whole shift.

    The shift goes straight to the exponent, so it costs no accuracy and changes no other bit. For
    |x * rate| < 5200 the error is `tolerance`, relative, plus 1 ULP. Results below the normal range are 0
    and NaN stays NaN. Results above the range are garbage, or if it `saturates`, at least 2 ** (maxexp - 2).
    """
    info, size, base = np.finfo(x.dtype), simd.table_size(x.dtype), rounder(x.dtype)
    high, low = rate
    if tolerance > 2.0**-12 and simd.has_scalef():  # so rough that the product may round, and no table is needed
        exponent = x * high
        whole = simd.intrinsic("roundeven", exponent)
        return simd.scalef(polynomial(exponent - whole, [1.0, *exp2_slope(0.5, tolerance)]), whole + (anchor - base))

    rounded = fma(x, high, anchor)
    vanishes = rounded < base + info.minexp + 1
    if saturates:
        rounded = minimum(rounded, base + info.maxexp - 1)
    fraction = residual(x, high, rounded - anchor)
    if tolerance < 128 * info.eps:
        fraction = fma(x, low, fraction)

    # The shift puts the table index just below the exponent field, so each entry has it taken out beforehand.
    index_shift = info.nmant - (size.bit_length() - 1)
    entries = np.array([float(2 ** (Decimal(i) / size)) for i in range(size)], x.dtype).view(rounded.bits.dtype)
    table = [int(entry) - (i << index_shift) for i, entry in enumerate(entries)]
    power = (simd.lookup(table, rounded.bits) + (rounded.bits << index_shift)).view(x.dtype)
    slope = polynomial(fraction, exp2_slope(0.51 / size, tolerance))
    return where(vanishes, 0.0, fma(power * fraction, slope, power))


def expm1_near_zero(x: Value, tolerance: float) -> Value:
    """exp(x) - 1 for |x| <= log(2) / 2. The error is 3 * `tolerance`, relative, plus 2 ULP."""
    slope = [coefficient / float(LN2) ** (k + 1) for k, coefficient in enumerate(exp2_slope(0.5, tolerance))]
    return x * polynomial(x, slope)


def decay(x: Value, tolerance: float) -> Value:
    """exp(-x) for x >= 0, with exp2's error. It is lifted on the way, so that it reaches the subnormal range."""
    lift = np.finfo(x.dtype).nmant + 3
    return exp2(x, high_and_low(-LOG2_E, x.dtype), x.full(rounder(x.dtype) + lift), tolerance) * 2.0**-lift


def expm1_of_twice(x: Value, tolerance: float) -> Value:
    """exp(2 * x) - 1 for x from 0 to 40. The error is `tolerance`, relative, plus 2 ULP."""
    info = np.finfo(x.dtype)
    anchor = 1.5 * 2.0**info.nmant + (info.maxexp - 1)  # leaves a power of two's exponent field in the low bits
    rounded = fma(x, float(2 * LOG2_E), anchor)
    high = round(float(LN2) * 2**16) / 2**17  # so short that its multiples are exact
    rest = fma(rounded - anchor, -float(LN2 / 2 - Decimal(high)), fma(rounded - anchor, -high, x))
    slope = [each * (2 / float(LN2)) ** (k + 1) for k, each in enumerate(exp2_slope(0.5, tolerance / 4))]
    power = (rounded.bits << info.nmant).view(x.dtype)
    return fma(power, fma(rest * rest, polynomial(rest, slope[1:]), rest + rest), power - 1.0)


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
    excess = fma(low, power_of_two(minimum(1023, simd.maximum(-1022, -exponent))), mantissa - 1.0)
    log_mantissa = _log1p_by_atanh(excess, atanh_tail(0.03, tolerance))
    whole, (ln2_high, ln2_low) = exponent.to(I32).to(F64), high_and_low(LN2, F64)
    return fma(whole, ln2_high, fma(whole, ln2_low, log_mantissa))


def power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023) << 52).view(F64)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and exactly what rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def pairwise_sum(terms: Sequence[Value]) -> Value:
    middle = len(terms) // 2
    return pairwise_sum(terms[:middle]) + pairwise_sum(terms[middle:]) if middle else terms[0]


@dataclasses.dataclass(frozen=True)
class Total:
    """A sum with more precision than its terms, so that its error does not grow with their number."""

    high: Value
    low: Value | None  # only for float64 terms

    @staticmethod
    def zero(dtype: np.dtype, lanes: int) -> Total:
        nothing = simd.constant(0, F64, lanes)
        return Total(nothing, nothing if dtype == F64 else None)

    def plus(self, term: Value) -> Total:
        if self.low is None:
            return Total(self.high + term.to(F64), None)
        high, lost = two_sum(self.high, term)
        return Total(high, self.low + lost)

    def plus_exactly(self, terms: Sequence[Value]) -> Total:
        """With no rounding in the terms' own type."""
        if self.low is None:
            return self.plus(pairwise_sum([term.to(F64) for term in terms]))
        return functools.reduce(Total.plus, terms, self)

    def plus_products(self, firsts: Sequence[Value], seconds: Sequence[Value]) -> Total:
        pairs = [(a.to(F64), b.to(F64)) for a, b in zip(firsts, seconds, strict=True)]
        if self.low is None:  # products of float32 are exact
            total = pairs[0][0] * pairs[0][1]
            for a, b in pairs[1:]:
                total = fma(a, b, total)
            return self.plus(total)
        return functools.reduce(Total.merge, (Total(a * b, residual(a, b, a * b)) for a, b in pairs), self)

    def parts(self) -> tuple[Value, Value]:
        """The rounded sum, and the remainder."""
        high = self.value()
        return high, high.full(0) if self.low is None else two_sum(self.high, self.low)[1]

    def merge(self, other: Total) -> Total:
        both = self.plus(other.high)
        return both if both.low is None or other.low is None else Total(both.high, both.low + other.low)

    def value(self) -> Value:
        return self.high if self.low is None else where(abs(self.high) < math.inf, self.high + self.low, self.high)
