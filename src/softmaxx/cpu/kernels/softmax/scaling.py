"""How a row's logits become exponentials that neither overflow nor lose bits.

The textbook subtracts the row's maximum, which rounds. Here a reference logit only picks a whole power of two
to divide by. It is subtracted just when it is so large that the logits which matter differ from it exactly.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from softmaxx.core.polynomials import LOG2_E, high_and_low
from softmaxx.cpu.compiler.isa import fma, residual
from softmaxx.cpu.compiler.values import F64, Value, clip, maximum, minimum, where
from softmaxx.cpu.math.functions import exp2, power_of_two, rounder

FAR = 4096.0  # in binary orders of magnitude: past this, the reference is subtracted


@dataclasses.dataclass(frozen=True)
class InverseTemperature:
    """1 / temperature = inner * outer**2 * inverse. The first two are powers of two, and 1 except at the extremes."""

    inner: Value
    outer: Value
    inverse: Value
    rate_high: Value  # inverse * log2(e), in two parts
    rate_low: Value

    @staticmethod
    def of(temperature: Value, reference: Value) -> InverseTemperature:
        dtype, info = reference.dtype, np.finfo(reference.dtype)
        exponent = (temperature.bits >> 52) - 1023
        excess = (exponent - clip(exponent, 64)) >> 1
        outer = power_of_two(-clip(excess, info.maxexp - 2))
        moderate = minimum(2.0**70 if dtype != F64 else math.inf, temperature * outer * outer)
        moderate = maximum(2.0**-70 if dtype != F64 else 0.0, moderate)
        outer, size = outer.to(dtype), abs(reference)

        # Keeps a difference of logits from overflowing, or from going subnormal, before it is scaled.
        inner = where((size < 2.0**-60) & (outer > 1.0), 2.0 ** (info.nmant + 3), size.full(1.0))
        inner = where(size > 2.0 ** (info.maxexp - 28), 0.5, inner)
        moderate = moderate * inner.to(F64)

        inverse, (log2_e, log2_e_low) = 1.0 / moderate, high_and_low(LOG2_E, F64)
        rate = (inverse * log2_e).to(dtype)
        rate_low = (log2_e_low - residual(rate.to(F64), moderate, log2_e)) * inverse
        return InverseTemperature(inner, outer, inverse.to(dtype), rate, rate_low.to(dtype))


def distance(logits: Value, origin: Value, inverse_temperature: InverseTemperature | None) -> Value:
    """logits - origin, times the inverse temperature's powers of two. It is 0 for equal infinities."""
    if inverse_temperature is None:
        return where(logits == origin, 0.0, logits - origin)
    difference = fma(logits, inverse_temperature.inner, -(origin * inverse_temperature.inner))
    return where(logits == origin, 0.0, difference * inverse_temperature.outer * inverse_temperature.outer)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Puts the reference logit's exponential within a factor 1.5 of 2**headroom."""

    offset: Value
    anchor: Value
    inverse_temperature: InverseTemperature | None

    @staticmethod
    def around(reference: Value, temperature: Value | None, headroom: int) -> Scaling:
        reference = where(reference == -math.inf, 0.0, reference)
        inverse_temperature = None if temperature is None else InverseTemperature.of(temperature, reference)
        position = Scaling(reference, reference, inverse_temperature).binary_orders(reference)
        is_far = abs(position) > FAR
        whole = 1.5 * 2.0 ** np.finfo(reference.dtype).nmant
        shift = where(is_far, 0.0, (position + whole) - whole)
        return Scaling(
            where(is_far, reference, 0.0), (rounder(reference.dtype) + headroom) - shift, inverse_temperature
        )

    @property
    def rate(self) -> tuple[Value | float, Value | float]:
        if self.inverse_temperature is None:
            return high_and_low(LOG2_E, self.offset.dtype)
        return self.inverse_temperature.rate_high, self.inverse_temperature.rate_low

    @property
    def shift(self) -> Value:
        return self.anchor - rounder(self.anchor.dtype)

    def binary_orders(self, logits: Value) -> Value:
        """log2 of the unshifted exponential, roughly."""
        if self.inverse_temperature is not None:
            logits = (
                logits
                * self.inverse_temperature.inner
                * self.inverse_temperature.outer
                * self.inverse_temperature.outer
            )
        return logits * self.rate[0]

    @property
    def is_ordinary(self) -> Value:
        """Whether `distance` from the offset changes nothing, and so may be skipped."""
        return (
            self.offset == 0.0
            if self.inverse_temperature is None
            else (self.offset == 0.0) & (self.inverse_temperature.outer == 1.0)
        )

    def exp(self, distance: Value, tolerance: float, saturates: bool = False) -> Value:
        return exp2(distance, self.rate, self.anchor, tolerance, saturates)
