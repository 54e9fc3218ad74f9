"""Reads one row into a list of the entries that may be among its best, for `selection` to work on."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from softmaxx.cpu.compiler.control import Variable, for_range, for_vectors, when
from softmaxx.cpu.compiler.memory import LINE_BYTES
from softmaxx.cpu.compiler.values import (
    F64,
    Int,
    Value,
    as_value,
    constant,
    first_lanes,
    maximum,
    minimum,
    vector,
    where,
)
from softmaxx.cpu.kernels.decoding.selection import Cutoff, DenseArray, Entries, Entry, find_cutoff
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.runtime.workspaces import allocated
from softmaxx.cpu.tiling.context import Context
from softmaxx.cpu.tiling.plans import COLUMNS, RUN
from softmaxx.cpu.tiling.views import Position

_GROUPS_PER_WANTED = 4


class Row:
    """One row of the current tile."""

    def __init__(self, ctx: Context, number: Value) -> None:
        self.ctx, self.number, self.views, self.length = ctx, number, ctx.views(), ctx.size(COLUMNS)

    def option(self, name: str, default: float) -> Value:
        if name not in self.views:
            return constant(default, F64)
        return self.views[name].load(Position(self.number, 0, constant(1), True)).lane(0).to(F64)

    def array(self, name: str) -> DenseArray:
        """The row's part of an operand that has several adjacent numbers for each row."""
        view = self.views[name]
        return DenseArray(view.address + self.number * view.row_stride, np.dtype(view.operand.dtype))

    def position(self, column: Value, count: Value | None) -> Position:
        return Position(self.number, column, count, False)

    def logits(self, column: Value, count: Value | None) -> Value:
        (logits,) = read_logits(self.views, self.position(column, count), self.ctx.dtype)
        return where(first_lanes(count, self.ctx.lanes), logits, -math.inf)

    def entry(self, column: Value, count: Value | None) -> Entry:
        """A NaN ranks as +inf."""
        logits = minimum(self.logits(column, count), math.inf)
        kind = logits.bits.dtype
        return Entry(logits, vector(range(logits.lanes), kind) + column.to(kind), None)

    def for_runs(self, start: Int, stop: Value) -> Iterator[tuple[list[Entry], Value]]:
        """Loops over a few vectors of entries at a time, with the lanes of them that exist."""
        lanes = self.ctx.lanes
        whole = stop - (stop - start) % (RUN * lanes)
        for column in for_range(start, whole, RUN * lanes):
            yield [self.entry(column + i * lanes, None) for i in range(RUN)], first_lanes(None, lanes)
        for column, count in for_vectors(whole, stop, lanes):
            yield [self.entry(column, count)], first_lanes(count, lanes)

    def has_nan(self) -> Value:
        found = Variable(as_value(False))
        for column, count in for_vectors(0, self.length, self.ctx.lanes):
            logits = self.logits(column, count)
            found.value |= ~(logits == logits).all()
        return found.value


def for_rows_with_lists(ctx: Context) -> Iterator[tuple[Row, Entries, Entries]]:
    """Loops over the current tile's rows, with two empty lists that can each hold a whole row."""
    size = (ctx.size(COLUMNS) * ctx.dtype.itemsize + 2 * LINE_BYTES) & -LINE_BYTES
    with allocated(ctx.arguments, 6 * size) as block:

        def entries(start: Value) -> Entries:
            logits, weights = DenseArray(start, ctx.dtype), DenseArray(start + 2 * size, ctx.dtype)
            return Entries(logits, DenseArray(start + size, ctx.full(0).bits.dtype), weights, constant(0))

        for number in for_range(0, ctx.current.rows):
            yield Row(ctx, number), entries(block), entries(block + 3 * size)


def _largest(run: list[Entry]) -> Value:
    return functools.reduce(maximum, (entry.logit for entry in run))


def _group_maxima(row: Row, spare: Entries, wanted: Value) -> tuple[Entries, Value]:
    """The largest logit in each lane of each stretch of the row, and the largest of all."""
    lanes, lowest = row.ctx.lanes, row.ctx.full(-math.inf)
    stretches = where(wanted < row.length, _GROUPS_PER_WANTED * wanted // lanes + 1, 1)
    stretch = (row.length // stretches + RUN * lanes) & -(RUN * lanes)
    maxima, top = Variable(Entries(spare.logits, None, None, constant(0))), Variable(lowest)
    for start in for_range(0, row.length, stretch):
        stop, largest = minimum(start + stretch, row.length), Variable(lowest)
        for run, _ in row.for_runs(start, stop):
            largest.value = maximum(_largest(run), largest.value)
        exists = first_lanes(minimum(stop - start, lanes), lanes)
        maxima.value = maxima.value.plus(Entry(largest.value, None, None), exists)
        top.value = maximum(largest.value, top.value)
    return maxima.value, top.value.reduce(maximum)


def top_entries(row: Row, room: Entries, spare: Entries, wanted: Value) -> tuple[Entries, Cutoff, Value]:
    """The row's `wanted` best entries, their cutoff, and the largest logit.

    At least k entries reach the k-th largest of the groups' maxima, and seldom many more, so only those are copied.
    """
    maxima, top = _group_maxima(row, spare, wanted)
    floor = Variable(top.full(-math.inf))
    with when((wanted < row.length) & (wanted <= maxima.count)):
        floor.value = find_cutoff(maxima, spare, wanted.to(F64)).logit

    kept = Variable(Entries(room.logits, room.indices, None, constant(0)))
    for run, exists in row.for_runs(0, row.length):
        with when(~(_largest(run) < floor.value).all()):
            for entry in run:
                kept.value = kept.value.plus(entry, exists & (entry.logit >= floor.value))

    cutoff = Variable(Cutoff(floor.value, row.length.to(top.bits.dtype)))
    with when(wanted < kept.value.count):
        cutoff.value = find_cutoff(kept.value, spare, wanted.to(F64))
        kept.value = kept.value.within(cutoff.value)
    return kept.value, cutoff.value, top
