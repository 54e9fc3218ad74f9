"""The constants of exp and log, which the CPU and the GPU kernels share."""

import functools
import itertools
import math
from decimal import Decimal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

LN2 = Decimal(2).ln()
LOG2_E = 1 / LN2


def high_and_low(number: Decimal, dtype: np.dtype) -> tuple[float, float]:
    high = float(dtype.type(float(number)))
    return high, float(number - Decimal(high))


@functools.cache
def exp2_slope(radius: float, tolerance: float) -> list[float]:
    """The shortest q for which 1 + f * q(f) is within `tolerance` of 2**f where |f| <= radius."""
    taylor = np.array([float(LN2 ** (k + 1) / math.factorial(k + 1)) for k in range(20)])
    powers = radius ** np.arange(len(taylor))
    series = chebyshev.poly2cheb(taylor * powers)
    terms = next(count for count in itertools.count(1) if abs(series[count]) * radius < tolerance)
    series[:terms] = 0  # subtracting only the small high-order part keeps the leading coefficients exact
    return list((taylor - chebyshev.cheb2poly(series) / powers)[:terms])


@functools.cache
def atanh_tail(largest_square: float, tolerance: float) -> list[float]:
    """The shortest q for which 2 * s + s**3 * q(s**2) is within `tolerance`, relative, of 2 * atanh(s)."""
    taylor = Polynomial([2 / (2 * k + 3) for k in range(20)])
    series = taylor.convert([0, largest_square], Chebyshev)
    terms = next(count for count in itertools.count(1) if abs(series.coef[count]) * largest_square < tolerance)
    series.coef[:terms] = 0
    return list((taylor - series.convert(kind=Polynomial)).coef[:terms])
