"""The constants of exp, log and the normal distribution, which the CPU and the GPU kernels share."""

import functools
import itertools
import math
from decimal import Decimal, localcontext

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

LN2 = Decimal(2).ln()
LOG2_E = 1 / LN2
_PI = Decimal(math.pi) + Decimal(math.sin(math.pi))  # the sine is what rounding took from it
ROOT_TWO_OVER_PI = (2 / _PI).sqrt()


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


NORMAL_PIVOT = 3.0


def _scaled_normal_tail(x: Decimal) -> Decimal:
    """P(Z > x) * exp(x**2 / 2) for a standard normal Z and x >= 0, by its Taylor series or continued fraction."""
    density = 1 / (2 * _PI).sqrt()
    if x < 3:
        terms = itertools.accumulate(range(3, 200, 2), lambda term, k: term * x * x / k, initial=x)
        return (x * x / 2).exp() / 2 - density * sum(terms)
    return density / functools.reduce(lambda rest, k: x + k / rest, range(300, 0, -1), x)


@functools.cache
def normal_tail(largest: float, terms: int) -> list[Decimal]:
    """The q for which q(x / s - 1 / 2) / s is _scaled_normal_tail(x) up to `largest`, where s = x + NORMAL_PIVOT.

    It interpolates at Chebyshev's points, in decimals: Newton's divided differences, then Horner's rule on polynomials.
    """
    pivot, ratios = Decimal(NORMAL_PIVOT), (chebyshev.chebpts1(terms) + 1) / 2 * largest / (largest + NORMAL_PIVOT)
    with localcontext(prec=60):
        nodes = [Decimal(each) - Decimal("0.5") for each in ratios]
        sums = [pivot / (Decimal("0.5") - each) for each in nodes]
        values, leading = [each * _scaled_normal_tail(each - pivot) for each in sums], []
        for order in range(1, terms + 1):
            leading.append(values[0])
            values = [(b - a) / (nodes[i + order] - nodes[i]) for i, (a, b) in enumerate(itertools.pairwise(values))]
        found: list[Decimal] = []
        for node, constant in zip(reversed(nodes), reversed(leading), strict=True):
            found = [lower - node * own for lower, own in zip([constant, *found], [*found, Decimal(0)], strict=True)]
    return found
