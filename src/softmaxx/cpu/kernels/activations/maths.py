"""The kernel's side of ops/elementwise.py's Maths, which says what each method gives."""

from __future__ import annotations

import dataclasses
import math
from decimal import Decimal

import numpy as np

from softmaxx.core.polynomials import LOG2_E, NORMAL_PIVOT, high_and_low, normal_tail
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.isa import fma, residual
from softmaxx.cpu.compiler.values import F32, F64, I32, Value, constant, maximum, minimum, where
from softmaxx.cpu.math.functions import (
    exp2,
    exp_neg,
    expm1_of_twice,
    gumbel,
    log1p_up_to_one,
    polynomial,
    rounder,
    tanh,
)


@dataclasses.dataclass(frozen=True)
class VectorMaths:
    """What an elementwise function may use besides operators. All of these pass NaN on."""

    dtype: np.dtype
    tolerance: float
    where = staticmethod(where)

    def indicator(self, condition: Value) -> Value:
        return where(condition, constant(1, self.dtype), 0.0)

    def ones_like(self, x: Value) -> Value:
        return x.full(1)

    def maximum(self, x: Value, floor: Value | float) -> Value:
        return maximum(floor, x)

    def minimum(self, x: Value, ceiling: Value | float) -> Value:
        return minimum(ceiling, x)

    def magnitude(self, x: Value) -> Value:
        return abs(x)

    @property
    def _is_rough(self) -> bool:
        """For a half type, whose result does not show the rounding of an exponent."""
        return self.tolerance > 2.0**-16

    def exp_neg_abs(self, x: Value, rate: Value | None = None, times: Value | None = None) -> Value:
        if rate is None:
            return exp_neg(abs(x), self.tolerance, times)
        exponent = abs(x) * rate
        lost = None if self._is_rough else where(exponent < math.inf, residual(abs(x), rate, exponent), 0.0)
        return exp_neg(exponent, self.tolerance, times, lost)

    def exp_neg_cubic(self, x: Value, linear: Decimal, cubic: Decimal, times: Value | None = None) -> Value:
        """The exponent has a high and a low part. That of `linear` is cut short, so that it subtracts exactly."""
        step = float(np.finfo(self.dtype).eps) * 2**8
        high, (cubic_high, cubic_low) = round(float(linear) / step) * step, high_and_low(cubic, self.dtype)
        square = x * x
        if self._is_rough:
            return exp_neg(x * fma(square, float(cubic), float(linear)), self.tolerance, times)
        rate = fma(square, cubic_high, high)
        lost = fma(residual(x, x, square), cubic_high, fma(square, cubic_low, float(linear - Decimal(high))))
        lost += residual(square, cubic_high, rate - high)
        return exp_neg(x * rate, self.tolerance / 4, times, fma(x, lost, residual(x, rate, x * rate)))

    def bell(self, x: Value, times: Value) -> Value:
        half = x * 0.5
        return exp_neg(x * half, self.tolerance, times, None if self._is_rough else residual(x, half, x * half))

    def scaled_normal_tail(self, x: Value, times_x: bool = False) -> Value:
        if self.dtype == F32 and not emit.isa.has_fma:  # it would round twice as often
            return dataclasses.replace(self, dtype=F64).scaled_normal_tail(x.to(F64), times_x).to(F32)
        largest, terms = (40.0, 26) if self.dtype == F64 else (15.0, 7 if self._is_rough else 12)
        if times_x:
            ratio = factor = x / (x + NORMAL_PIVOT)
        else:
            factor = 1.0 / (x + NORMAL_PIVOT)
            ratio = x * factor
        constant_term, *others = normal_tail(largest, terms)
        (high, low), centred = high_and_low(constant_term, self.dtype), ratio - 0.5
        return fma(factor, high, factor * polynomial(centred, [low, *map(float, others)]))  # saves a rounding

    def expm1_of_negative(self, x: Value) -> Value:
        return expm1_of_twice(maximum(-20.0, x * 0.5), self.tolerance)

    def log(self, x: Value) -> Value:
        info = np.finfo(self.dtype)
        exponent = (x.bits >> info.nmant) - (info.maxexp - 1)
        mantissa = (x.bits - (exponent << info.nmant)).view(self.dtype)
        return fma(exponent.to(I32).to(self.dtype), math.log(2), log1p_up_to_one(mantissa - 1.0, self.tolerance))

    def gumbel(self, uniforms: Value) -> Value:
        return gumbel(uniforms, self.tolerance).to(self.dtype)

    def exp(self, x: Value) -> Value:
        anchor = x.full(rounder(x.dtype))
        return exp2(minimum(1e3, x), high_and_low(LOG2_E, x.dtype), anchor, self.tolerance, saturates=True)

    def log1p_up_to_one(self, x: Value) -> Value:
        return log1p_up_to_one(x, self.tolerance)

    def tanh(self, x: Value) -> Value:
        return tanh(x, self.tolerance)

    def bernoulli(self, chance: Value, uniforms: Value) -> Value:
        """The kernel has already turned the seed into a number for each entry."""
        return where(uniforms < chance.to(F64), chance.full(1), chance * 0.0)
