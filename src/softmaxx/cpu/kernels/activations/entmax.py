"""sparsemax and 1.5-entmax, with no sort.

The threshold is where the norm of the logits' excess over it is 1. That norm is convex and falling, so Newton's method
rises to the threshold from below and never passes it. Each step is one sweep of the cached tile.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from softmaxx.core.kernels import Entmax
from softmaxx.cpu.compiler.control import Exports, Variable, loop, when
from softmaxx.cpu.compiler.values import F64, Value, as_value, intrinsic, maximum, where
from softmaxx.cpu.kernels.softmax.logits import find_valid_tops, read_logits
from softmaxx.cpu.kernels.softmax.scaling import InverseTemperature, distance
from softmaxx.cpu.kernels.softmax.writers import saturated
from softmaxx.cpu.math.functions import multiply_no_nan
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows, write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position, Views


@dataclasses.dataclass(frozen=True)
class _TwoSums:
    first: PlainSum
    second: PlainSum

    @classmethod
    def empty(cls, ctx: Context) -> _TwoSums:
        return _TwoSums(PlainSum.empty(ctx), PlainSum.empty(ctx))

    def plus(self, firsts: list[Value], seconds: list[Value]) -> _TwoSums:
        return _TwoSums(self.first.plus(firsts), self.second.plus(seconds))

    def merge(self, other: _TwoSums) -> _TwoSums:
        return _TwoSums(self.first.merge(other.first), self.second.merge(other.second))


@dataclasses.dataclass(frozen=True)
class _Threshold:
    """It is relative to the row's top, in temperatures; an excess of `power` has all the mass."""

    top: Value
    level: Value
    remainder: Value  # the last step, too small to change the level; it would add up over a wide support
    inverse: InverseTemperature | None

    @staticmethod
    def table(ctx: Context) -> Table[_Threshold]:
        blank = ctx.full(0)
        return ctx.table(
            0, _Threshold(blank, blank, blank, InverseTemperature(*[blank] * 5) if ctx.has("temperature") else None)
        )

    def excess(self, logits: Value, is_final: bool = False) -> Value:
        gap = distance(logits, self.top, self.inverse)
        excess = (gap * self.inverse.inverse if self.inverse else gap) - self.level
        return maximum(0.0, excess - self.remainder if is_final else excess)


def _accumulate(piece: Piece, row: Value, sums: Variable[_TwoSums]) -> None:
    """The excess to the power, and to one less."""
    threshold, is_linear = piece.per_row(_Threshold.table(piece.ctx), row), piece.ctx.kernel(Entmax).power == 1
    for run in piece.for_runs(row):
        logits = piece.logits(run)
        is_empty = (threshold.excess(functools.reduce(maximum, logits)) == 0.0).all()  # as most runs of a long row are
        with when(~is_empty | piece.ctx.sweeps_across):
            terms = list(map(threshold.excess, logits))
            if is_linear:
                sums.value = sums.value.plus(terms, [where(each > 0.0, each.full(1), 0.0) for each in terms])
            else:
                sums.value = sums.value.plus([each * each for each in terms], terms)


def _probabilities(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    threshold, is_linear = piece.per_row(_Threshold.table(piece.ctx), row), piece.ctx.kernel(Entmax).power == 1

    def results(run: Run) -> list[Value]:
        terms = [threshold.excess(each, is_final=True) for each in piece.logits(run)]
        return [each if is_linear else each * each * 0.25 for each in terms]

    return results


def _normalise(ctx: Context) -> None:
    pack(ctx)
    table, power = _Threshold.table(ctx), float(ctx.kernel(Entmax).power)
    find_valid_tops(ctx, tops := ctx.table(1, ctx.full(0)))
    for row in ctx.for_rows():
        top, temperature = tops.load(row), ctx.temperature(row)
        level = where(top != top, top, where(top == -math.inf, math.inf, ctx.full(-power)))
        table.store(
            row,
            _Threshold(
                top, level, ctx.full(0), None if temperature is None else InverseTemperature.of(temperature, top)
            ),
        )
    with loop() as break_if:
        sums, is_settled = reduce_rows(ctx, _TwoSums, _accumulate), Variable(as_value(True))
        for row in ctx.for_rows():
            old, found = table.load(row), sums(row)
            mass, slope = found.first.total.value(), found.second.total.value()
            step = (mass - 1.0 if power == 1 else mass - 2.0 * intrinsic("sqrt", mass)) / slope
            step *= 1 - 8 * float(np.finfo(ctx.dtype).eps)  # or the rounding of a long step could pass the threshold
            level = maximum((old.level.to(F64) + step).to(ctx.dtype), old.level)
            table.store(
                row, dataclasses.replace(old, level=level, remainder=where(slope > 0.0, step, 0.0).to(ctx.dtype))
            )
            is_settled.value &= ctx.holds_for_rows(~(level > old.level), row)
        break_if(is_settled.value)
    write_rows(ctx, _probabilities)


def _read_for_gradient(views: Views, at: Position, dtype: np.dtype) -> tuple[Value, Value]:
    probabilities = views["x"].load(at).to(dtype)
    probabilities = where(views["mask"].load(at), 0.0, probabilities) if "mask" in views else probabilities
    return probabilities, where(probabilities == 0.0, 0.0, views["grad_output"].load(at).to(dtype))


def _slopes_and_upstream(piece: Piece, run: Run) -> list[tuple[Value, Value]]:
    is_linear, pairs = piece.ctx.kernel(Entmax).power == 1, [piece.read(at, 0.0, 0.0) for at in run]
    return [(where(p > 0.0, 1.0, p) if is_linear else intrinsic("sqrt", p), upstream) for p, upstream in pairs]


def _differentiate(ctx: Context) -> None:
    def accumulate(piece: Piece, row: Value, sums: Variable[_TwoSums]) -> None:
        for run in piece.for_runs(row):
            pairs = _slopes_and_upstream(piece, run)
            sums.value = sums.value.plus([slope * upstream for slope, upstream in pairs], [slope for slope, _ in pairs])

    def factors(ctx: Context) -> Table[tuple[Value, Value]]:
        return ctx.table(0, (ctx.full(0), ctx.full(0)))

    def gradients(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
        mean, scale = piece.per_row(factors(piece.ctx), row)
        return lambda run: [
            multiply_no_nan(slope, (each - mean) * scale) for slope, each in _slopes_and_upstream(piece, run)
        ]

    pack(ctx)
    sums = reduce_rows(ctx, _TwoSums, accumulate)
    for row in ctx.for_rows():
        found = sums(row)
        mean = (found.first.total.value() / found.second.total.value()).to(ctx.dtype)
        factors(ctx).store(row, (mean, saturated(ctx, 1.0 / ctx.per_row("temperature", row, 1.0))))
    write_rows(ctx, gradients)


def exports(variant: Variant) -> Exports:
    if variant.has("grad_output"):
        return {"run_task": tile_function(variant, _read_for_gradient, _differentiate)}
    return {"run_task": tile_function(variant, read_logits, _normalise)}
