"""Vector-Jacobian products of softmax and log_softmax, from their outputs.

A dominant class's gradient is a small difference of large numbers, so sums keep a high and a low part.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from softmaxx.core.kernels import SoftmaxGrad
from softmaxx.core.polynomials import LOG2_E, high_and_low
from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.control import Exports, Variable, choose
from softmaxx.cpu.compiler.isa import fma, residual
from softmaxx.cpu.compiler.values import F64, Value, join, maximum, where
from softmaxx.cpu.math.functions import exp2, expm1_near_zero, rounder
from softmaxx.cpu.math.sums import Total
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import reduce_rows, write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position, Views

_DOMINANT = 0.34  # a log-probability nearer 0 than this needs expm1


def _read(impossible: float, views: Views, at: Position, dtype: np.dtype) -> tuple[Value, Value]:
    outputs, gradients = (views[name].load(at).to(dtype) for name in ("x", "grad_output"))
    return outputs if "mask" not in views else where(views["mask"].load(at), impossible, outputs), gradients


def _impossible(variant: Variant) -> float:
    """The output of an entry whose probability is 0."""
    return -math.inf if variant.kernel == SoftmaxGrad(is_log=True) else 0.0


def _is_log(ctx: Context) -> bool:
    return ctx.kernel(SoftmaxGrad).is_log


def _inputs(piece: Piece, at: Position) -> tuple[Value, Value]:
    """The outputs and their gradients. An entry of probability 0 takes no part."""
    impossible = _impossible(piece.ctx.variant)
    outputs, gradients = piece.read(at, impossible, 0.0)
    return outputs, where(outputs == impossible, 0.0, gradients)


@dataclasses.dataclass(frozen=True)
class Moments:
    """For softmax, the sums of p * gradient and of p. For log_softmax, just that of the gradient."""

    weighted: Total
    mass: Total | None

    @classmethod
    def empty(cls, ctx: Context) -> Moments:
        zero = Total.zero(ctx.dtype, ctx.lanes)
        return Moments(zero, None if _is_log(ctx) else zero)

    def merge(self, other: Moments) -> Moments:
        return Moments(self.weighted.merge(other.weighted), self.mass and other.mass and self.mass.merge(other.mass))


def _accumulate(piece: Piece, row: Value, moments: Variable[Moments]) -> None:
    for run in piece.for_runs(row):
        outputs, gradients = zip(*(_inputs(piece, at) for at in run), strict=True)
        weighted, mass = moments.value.weighted, moments.value.mass
        if mass is None:
            terms = [where(each != each, each, gradient) for each, gradient in zip(outputs, gradients, strict=True)]
            moments.value = Moments(weighted.plus_exactly(terms), None)
        else:
            moments.value = Moments(weighted.plus_products(outputs, gradients), mass.plus_exactly(outputs))


@dataclasses.dataclass(frozen=True)
class Centre:
    """What a row's gradients are measured from, and its temperature."""

    high: Value
    low: Value
    temperature: Value | None


def _centres(ctx: Context) -> Table[Centre]:
    blank = ctx.full(0)
    return ctx.table(0, Centre(blank, blank, blank.to(F64) if ctx.has("temperature") else None))


def _finish(ctx: Context, row: Value, moments: Moments) -> None:
    high, low = moments.weighted.parts()
    if moments.mass is not None:
        # Rounding left the probabilities' sum a little off 1. Dividing by it restores the largest one's lost bits.
        mass, mass_low = moments.mass.parts()
        stored = ctx.variant.operands[0].dtype
        is_rounding = abs(mass - 1.0) < {2: 2.0**-6, 4: 2.0**-18}.get(dtypes.storage(stored).itemsize, 2.0**-47)
        mass, mass_low = where(is_rounding, mass, 1.0), where(is_rounding, mass_low, 0.0)
        mean = high / mass
        high, low = mean, (low - residual(mean, mass, high) - mean * mass_low) / mass
    rounded = high.to(ctx.dtype)
    low = where(abs(rounded) < math.inf, ((high - rounded.to(F64)) + low).to(ctx.dtype), 0.0)
    _centres(ctx).store(row, Centre(rounded, low, ctx.temperature(row)))


def _of_probability(centre: Centre, p: Value, gradient: Value) -> Value:
    half = fma(gradient, 0.5, centre.high * -0.5) - centre.low * 0.5  # the whole difference could overflow
    # In float32 the product could underflow before a temperature lifts it.
    return (p + p) * half if centre.temperature is None else (p + p).to(F64) * half.to(F64)


def _of_logs(ctx: Context, centre: Centre, logs: Value, gradients: Value) -> Value:
    anchor, rate = logs.full(rounder(ctx.dtype)), high_and_low(LOG2_E, ctx.dtype)
    usual = fma(exp2(logs, rate, anchor, ctx.tolerance(), saturates=True), -centre.high, gradients)

    def with_dominant() -> Value:
        centred = (gradients - centre.high) - centre.low
        dominant = fma(expm1_near_zero(logs, ctx.tolerance()), -centre.high, centred)
        return where(abs(logs) < _DOMINANT, dominant, usual)

    if ctx.sweeps_across:  # among so many rows there usually is one
        return with_dominant()
    largest = functools.reduce(maximum, logs.split(logs.lanes // ctx.lanes))
    return choose((largest <= -_DOMINANT).all(), lambda: usual, with_dominant)


def _gradients(piece: Piece, centre: Centre, run: Run) -> list[Value]:
    ctx = piece.ctx
    outputs, gradients = zip(*(piece.read(at) for at in run), strict=True)
    if _is_log(ctx):
        results = _of_logs(ctx, centre, join(outputs), join(gradients)).split(len(run))
    else:
        results = [_of_probability(centre, *pair) for pair in zip(outputs, gradients, strict=True)]
    if centre.temperature is not None:
        results = [(each.to(F64) / centre.temperature).to(ctx.dtype) for each in results]
    absent, impossible = where(centre.high == centre.high, 0.0, centre.high), _impossible(ctx.variant)
    return [where(each == impossible, absent, result) for each, result in zip(outputs, results, strict=True)]


def _run(ctx: Context) -> None:
    pack(ctx)
    moments = reduce_rows(ctx, Moments, _accumulate)
    for row in ctx.for_rows():
        _finish(ctx, row, moments(row))
    write_rows(ctx, lambda piece, row: functools.partial(_gradients, piece, piece.per_row(_centres(piece.ctx), row)))


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, functools.partial(_read, _impossible(variant)), _run)}
