"""Long sums of vectors whose error does not grow with their length."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from softmaxx.cpu.compiler.isa import fma, residual
from softmaxx.cpu.compiler.values import F64, Value, constant, where


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and exactly what rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def pairwise_sum(terms: Sequence[Value]) -> Value:
    middle = len(terms) // 2
    return pairwise_sum(terms[:middle]) + pairwise_sum(terms[middle:]) if middle else terms[0]


def sums_of_lanes(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of vector i's lanes. There are as many vectors as lanes; each step halves both counts."""
    lanes = block = len(vectors)
    while (block := block // 2) > 0:
        own = [j - block + lanes if j & block else j for j in range(lanes)]
        pairs = zip(vectors[:block], vectors[block:], strict=True)
        vectors = [a.shuffle(own, b) + a.shuffle([j + block for j in own], b) for a, b in pairs]
    return vectors[0]


@dataclasses.dataclass(frozen=True)
class Total:
    """A sum with more precision than its terms: float64 for float32 ones, and compensated for float64 ones."""

    high: Value
    low: Value | None  # only for float64 terms

    @staticmethod
    def zero(dtype: np.dtype, lanes: int) -> Total:
        nothing = constant(0, F64, lanes)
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

    def sum_of_lanes(self) -> Value:
        if self.high.lanes == 1:
            return self.value().lane(0)
        highs, lows = self.high.split(2), [None, None] if self.low is None else self.low.split(2)
        return Total(highs[0], lows[0]).merge(Total(highs[1], lows[1])).sum_of_lanes()
