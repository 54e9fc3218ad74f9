"""Reads logits from the operands, and finds each row's largest."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from softmaxx.cpu.compiler.control import Variable, when
from softmaxx.cpu.compiler.values import F32, F64, Value, as_value, maximum, minimum, where
from softmaxx.cpu.tiling.context import Context, Table
from softmaxx.cpu.tiling.pieces import Piece
from softmaxx.cpu.tiling.sweeps import reduce_rows
from softmaxx.cpu.tiling.views import Position, Views


def read_logits(views: Views, at: Position, dtype: np.dtype, name: str = "x") -> tuple[Value]:
    """x + bias, rounded once, and -inf where an entry is dropped."""
    logits = views[name].load(at).to(dtype)
    if "bias" in views:
        bias = views["bias"].load(at)
        wide = dtype if np.can_cast(bias.dtype, F32) else F64
        logits = (logits.to(wide) + bias.to(wide)).to(dtype)
    if "where" in views:
        logits = where(views["where"].load(at), logits, -math.inf)
    if "mask" in views:
        logits = where(views["mask"].load(at), -math.inf, logits)
    return (logits,)


@dataclasses.dataclass(frozen=True)
class _Top:
    """The largest logit that is not NaN."""

    logit: Value

    @classmethod
    def empty(cls, ctx: Context) -> _Top:
        return _Top(ctx.full(-math.inf))

    def merge(self, other: _Top) -> _Top:
        return _Top(maximum(other.logit, self.logit))


def _accumulate_top(piece: Piece, row: Value, top: Variable[_Top]) -> None:
    for run in piece.for_runs(row):
        # A NaN may hide its neighbours in the run, which is harmless: it makes the whole row NaN anyway.
        top.value = top.value.merge(_Top(functools.reduce(maximum, piece.logits(run))))


def find_tops(ctx: Context) -> Callable[[Value], Value]:
    """Returns a function that gives the largest logits of a vector's worth of rows."""
    tops = reduce_rows(ctx, _Top, _accumulate_top)
    return lambda row: tops(row).logit


def larger(first: Value, second: Value) -> Value:
    return where(second != second, second, maximum(second, first))


@dataclasses.dataclass(frozen=True)
class Peak:
    """The largest entry, or NaN; and how many reach it."""

    top: Value
    ties: Value

    @classmethod
    def empty(cls, ctx: Context) -> Peak:
        return Peak(ctx.full(-math.inf), ctx.full(0))

    def merge(self, other: Peak) -> Peak:
        top = larger(self.top, other.top)
        return Peak(top, where(self.top == top, self.ties, 0.0) + where(other.top == top, other.ties, 0.0))


def _accumulate_peak(piece: Piece, row: Value, peak: Variable[Peak]) -> None:
    for run in piece.for_runs(row):
        for entry in piece.logits(run):
            peak.value = peak.value.merge(Peak(entry, entry.full(1)))


def find_peaks(ctx: Context) -> Callable[[Value], Peak]:
    return reduce_rows(ctx, Peak, _accumulate_peak)


def _accumulate_top_or_inf(piece: Piece, row: Value, top: Variable[_Top]) -> None:
    for run in piece.for_runs(row):
        top.value = top.value.merge(
            _Top(functools.reduce(maximum, (minimum(each, math.inf) for each in piece.logits(run))))
        )


def find_valid_tops(ctx: Context, table: Table[Value]) -> None:
    """Each row's largest logit, or NaN if it has no softmax. Only NaN and +inf cost a second sweep."""
    tops, all_finite = reduce_rows(ctx, _Top, _accumulate_top_or_inf), Variable(as_value(True))
    for row in ctx.for_rows():
        table.store(row, top := tops(row).logit)
        all_finite.value &= ctx.holds_for_rows(top < math.inf, row)
    with when(~all_finite.value):
        peaks = find_peaks(ctx)
        for row in ctx.for_rows():
            peak = peaks(row)
            table.store(row, where((peak.top == math.inf) & (peak.ties > 1.0), math.nan, peak.top))
