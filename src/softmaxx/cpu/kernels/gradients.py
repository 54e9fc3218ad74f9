"""Vector-Jacobian products of softmax and log_softmax, from their outputs.

A dominant class's gradient is a small difference of large numbers, so sums keep a high and a low part.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from softmaxx.core.kernels import SoftmaxGrad
from softmaxx.core.polynomials import LOG2_E, high_and_low
from softmaxx.cpu.codegen import elements
from softmaxx.cpu.codegen.simd import F64, Int, Value, choose, fma, join, maximum, residual, where
from softmaxx.cpu.kernels import vmath
from softmaxx.cpu.kernels.packing import tile_runner, write
from softmaxx.cpu.kernels.sweeps import Piece, Reduction, Writing, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Views, Work, for_rows
from softmaxx.cpu.kernels.vmath import Total
from softmaxx.cpu.tiling.variants import Variant

_DOMINANT = 0.34  # a log-probability nearer 0 than this needs expm1


def _read(impossible: float, views: Views, spot: Spot, dtype: np.dtype) -> tuple[Value, Value]:
    outputs, gradients = (views[name].load(spot).to(dtype) for name in ("x", "grad_output"))
    return outputs if "mask" not in views else where(views["mask"].load(spot), impossible, outputs), gradients


def _impossible(variant: Variant) -> float:
    return -math.inf if variant.kernel == SoftmaxGrad(is_log=True) else 0.0


def _is_log(work: Work) -> bool:
    return work.kernel(SoftmaxGrad).is_log


def _inputs(piece: Piece, spot: Spot) -> tuple[Value, Value]:
    """The outputs and their gradients. An entry of probability 0 takes no part."""
    impossible = _impossible(piece.work.variant)
    outputs, gradients = piece.read(spot, impossible, 0.0)
    return outputs, where(outputs == impossible, 0.0, gradients)


@dataclasses.dataclass(frozen=True)
class Moments:
    """For softmax, the sums of p * gradient and of p. For log_softmax, just that of the gradient."""

    weighted: Total
    mass: Total | None

    @staticmethod
    def empty(work: Work) -> Moments:
        zero = Total.zero(work.dtype, work.lanes)
        return Moments(zero, None if _is_log(work) else zero)

    def merge(self, other: Moments) -> Moments:
        return Moments(self.weighted.merge(other.weighted), self.mass and other.mass and self.mass.merge(other.mass))


class Sum(Reduction):
    summary = Moments

    def absorb(self, moments: Moments, settings: None, spots: tuple[Spot, ...]) -> Moments:
        outputs, gradients = zip(*(_inputs(self.piece, spot) for spot in spots), strict=True)
        if moments.mass is None:
            terms = [where(each != each, each, gradient) for each, gradient in zip(outputs, gradients, strict=True)]
            return Moments(moments.weighted.plus_exactly(terms), None)
        return Moments(moments.weighted.plus_products(outputs, gradients), moments.mass.plus_exactly(outputs))


@dataclasses.dataclass(frozen=True)
class Centre:
    """What a row's gradients are measured from, and its temperature."""

    high: Value
    low: Value
    temperature: Value | None


def _centres(work: Work) -> Table:
    blank = work.full(0)
    return work.table(0, Centre(blank, blank, blank.to(F64) if work.has("temperature") else None))


def _finish(work: Work, row: Int) -> None:
    moments, temperature = summarise(work, Moments, row), work.temperature(row)
    high, low = moments.weighted.parts()
    if moments.mass is not None:
        # Rounding left the probabilities' sum a little off 1. Dividing by it restores the largest one's lost bits.
        mass, mass_low = moments.mass.parts()
        stored = work.variant.operands[0].dtype
        is_rounding = abs(mass - 1.0) < {2: 2.0**-6, 4: 2.0**-18}.get(elements.storage(stored).itemsize, 2.0**-47)
        mass, mass_low = where(is_rounding, mass, 1.0), where(is_rounding, mass_low, 0.0)
        mean = high / mass
        high, low = mean, (low - residual(mean, mass, high) - mean * mass_low) / mass
    rounded = high.to(work.dtype)
    low = where(abs(rounded) < math.inf, ((high - rounded.to(F64)) + low).to(work.dtype), 0.0)
    _centres(work).store(row, Centre(rounded, low, temperature))


def _of_probability(centre: Centre, p: Value, gradient: Value) -> Value:
    half = fma(gradient, 0.5, centre.high * -0.5) - centre.low * 0.5  # the whole difference could overflow
    # In float32 the product could underflow before a temperature lifts it.
    return (p + p) * half if centre.temperature is None else (p + p).to(F64) * half.to(F64)


def _of_logs(work: Work, centre: Centre, logs: Value, gradients: Value) -> Value:
    anchor, rate = logs.full(vmath.rounder(work.dtype)), high_and_low(LOG2_E, work.dtype)
    usual = fma(vmath.exp2(logs, rate, anchor, work.tolerance(), saturates=True), -centre.high, gradients)

    def with_dominant() -> Value:
        centred = (gradients - centre.high) - centre.low
        dominant = fma(vmath.expm1_near_zero(logs, work.tolerance()), -centre.high, centred)
        return where(abs(logs) < _DOMINANT, dominant, usual)

    if work.sweeps_across:  # among so many rows there usually is one
        return with_dominant()
    largest = functools.reduce(maximum, logs.split(logs.lanes // work.lanes))
    return choose((largest <= -_DOMINANT).all(), lambda: usual, with_dominant)


class Write(Writing):
    def begin(self, row: Int) -> Centre:
        return _centres(self.piece.work).load(row, self.piece.work.sweeps_across)

    def results(self, centre: Centre, spots: tuple[Spot, ...]) -> list[Value]:
        work = self.piece.work
        outputs, gradients = zip(*(self.piece.read(spot) for spot in spots), strict=True)
        if _is_log(work):
            results = _of_logs(work, centre, join(outputs), join(gradients)).split(len(spots))
        else:
            results = [_of_probability(centre, *pair) for pair in zip(outputs, gradients, strict=True)]
        if centre.temperature is not None:
            results = [(each.to(F64) / centre.temperature).to(work.dtype) for each in results]
        absent = where(centre.high == centre.high, 0.0, centre.high)
        return [
            where(each == _impossible(work.variant), absent, result)
            for each, result in zip(outputs, results, strict=True)
        ]


def _run(work: Work) -> None:
    sweep(work, Sum)
    for_rows(_finish, work)
    write(work, Write)


def exports(variant: Variant) -> dict[str, Any]:
    return {"run_tile": tile_runner(variant, functools.partial(_read, _impossible(variant)), _run)}
