"""The online softmax: a query's largest score so far, and the sum of its exponentials relative to that."""

import math
from typing import NamedTuple

import numpy as np

from softmaxx.core.polynomials import LOG2_E, high_and_low
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.values import F32, F64, Value, clip, maximum, minimum, where
from softmaxx.cpu.kernels.attention.heads import Settings
from softmaxx.cpu.math.functions import exp2, exp2_by_scalef, log, rounder


def largest(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).max)


def weight(settings: Settings, gap: Value) -> Value:
    """exp(gap) for a score minus its row's top. A gap above 0 counts as 0, which gives a score of +inf all the mass."""
    gap, rate = minimum(0.0, gap), high_and_low(LOG2_E, gap.dtype)[0]  # a score's own rounding outweighs the low part
    if emit.isa.has_scalef and gap.dtype == F32:
        return exp2_by_scalef(gap * rate, max(settings.tolerance, 2.0**-22))
    return exp2(gap, (rate, 0.0), gap.full(rounder(gap.dtype)), settings.tolerance)


def raised(top: Value, score: Value) -> Value:
    """The new top. It is always finite, so that no gap is inf - inf."""
    return minimum(largest(top.dtype), maximum(score, top))


def start(settings: Settings, sink: Value) -> tuple[Value, Value]:
    """The top and the sum before any key."""
    top = raised(settings.full(-largest(settings.dtype)), sink)
    return top, weight(settings, sink - top)


class Normaliser(NamedTuple):
    factor: Value  # of the weighted sum of values
    logsumexp: Value
    remainder: Value  # without it, a large logsumexp would not give back the probabilities


def finish(settings: Settings, top: Value, total: Value) -> Normaliser:
    is_empty, is_infinite = total == 0.0, top == largest(top.dtype)
    log_total = log(total.to(F64), total.to(F64).full(0), settings.tolerance)
    rounded = where(total != total, total, (top.to(F64) + log_total).to(top.dtype))
    total = where(is_infinite & (total > 1.5), math.nan, total)  # several scores of +inf have no limit
    return Normaliser(
        where(is_empty, 0.0, settings.survivor_gain / total),
        where(is_empty, -math.inf, where(is_infinite & (rounded == rounded), math.inf, rounded)),
        where(is_empty, 0.0, where(total != total, total, ((top - rounded).to(F64) + log_total).to(top.dtype))),
    )


def probability(settings: Settings, score: Value, logsumexp: Value, remainder: Value) -> Value:
    return weight(settings, (score - clip(logsumexp, largest(score.dtype))) - remainder)
