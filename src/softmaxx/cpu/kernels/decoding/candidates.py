"""Reads one row into a list of the entries that may be among its best, for `selection` to work on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from softmaxx.cpu.compiler.control import Variable, for_range, for_vectors, when
from softmaxx.cpu.compiler.memory import LINE_BYTES, load_bits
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
from softmaxx.cpu.kernels.decoding.penalties import Penalties
from softmaxx.cpu.kernels.decoding.selection import Cutoff, DenseArray, Entries, Entry, find_cutoff
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.runtime.workspaces import allocated
from softmaxx.cpu.tiling.context import Context
from softmaxx.cpu.tiling.plans import COLUMNS, RUN
from softmaxx.cpu.tiling.views import Position

_GROUPS_PER_WANTED = 4

Run: TypeAlias = list[tuple[Value, Value | None]]  # the column and lane count of a few vectors


class Row:
    """One row of the current tile."""

    def __init__(self, ctx: Context, number: Value) -> None:
        self.ctx, self.number, self.views, self.length = ctx, number, ctx.views(), ctx.size(COLUMNS)
        self.penalties: Penalties | None = None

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

    def _unpenalised(self, column: Value, count: Value | None) -> Value:
        (logits,), lanes = read_logits(self.views, self.position(column, count), self.ctx.dtype), self.ctx.lanes
        if "bitmask" in self.views:
            logits = where(load_bits(self.array("bitmask").address, column, lanes), logits, -math.inf)
        return where(first_lanes(count, lanes), logits, -math.inf)

    def logits(self, column: Value, count: Value | None) -> Value:
        logits = self._unpenalised(column, count)
        return self.penalties.apply(logits, column) if self.penalties else logits

    def entry(self, column: Value, count: Value | None) -> Entry:
        """A NaN ranks as +inf."""
        logits = minimum(self.logits(column, count), math.inf)
        kind = logits.bits.dtype
        return Entry(logits, vector(range(logits.lanes), kind) + column.to(kind), None)

    def for_runs(self, start: Int, stop: Value) -> Iterator[Run]:
        lanes = self.ctx.lanes
        whole = stop - (stop - start) % (RUN * lanes)
        for column in for_range(start, whole, RUN * lanes):
            yield [(column + i * lanes, None) for i in range(RUN)]
        for column, count in for_vectors(whole, stop, lanes):
            yield [(column, count)]

    def largest_unpenalised(self, run: Run, drops_seen: bool = False) -> Value:
        """In each lane, with NaN as +inf. Without the seen tokens it is a lower bound on the largest logit."""
        vectors = [minimum(self._unpenalised(*at), math.inf) for at in run]
        if self.penalties and drops_seen:
            seen = (self.penalties.is_seen(column, self.ctx.lanes) for column, _ in run)
            vectors = [where(is_seen, -math.inf, each) for is_seen, each in zip(seen, vectors, strict=True)]
        return functools.reduce(maximum, vectors)

    def has_nan(self) -> Value:
        found = Variable(as_value(False))
        for column, count in for_vectors(0, self.length, self.ctx.lanes):
            logits = self.logits(column, count)
            found.value |= ~(logits == logits).all()
        return found.value


def for_rows_with_lists(ctx: Context) -> Iterator[tuple[Row, Entries, Entries]]:
    """Loops over the current tile's rows, with two empty lists that can each hold a whole row."""
    size = (ctx.size(COLUMNS) * ctx.dtype.itemsize + 2 * LINE_BYTES) & -LINE_BYTES
    with allocated(ctx.arguments, (8 if ctx.has("history") else 6) * size) as block:

        def entries(start: Value) -> Entries:
            logits, weights = DenseArray(start, ctx.dtype), DenseArray(start + 2 * size, ctx.dtype)
            return Entries(logits, DenseArray(start + size, ctx.full(0).bits.dtype), weights, constant(0))

        for number in for_range(0, ctx.current.rows):
            row = Row(ctx, number)
            if ctx.has("history"):
                row.penalties = Penalties(row, block + 6 * size, block + 7 * size)
            yield row, entries(block), entries(block + 3 * size)


def _group_maxima(row: Row, spare: Entries, wanted: Value) -> tuple[Entries, Value]:
    """The largest logit in each lane of each stretch of the row, and the largest of all. Seen tokens are left out."""
    lanes, lowest = row.ctx.lanes, row.ctx.full(-math.inf)
    stretches = where(wanted < row.length, _GROUPS_PER_WANTED * wanted // lanes + 1, 1)
    stretch = (row.length // stretches + RUN * lanes) & -(RUN * lanes)
    maxima, top = Variable(Entries(spare.logits, None, None, constant(0))), Variable(lowest)
    for start in for_range(0, row.length, stretch):
        stop, largest = minimum(start + stretch, row.length), Variable(lowest)
        for run in row.for_runs(start, stop):
            largest.value = maximum(row.largest_unpenalised(run, drops_seen=True), largest.value)
        exists = first_lanes(minimum(stop - start, lanes), lanes)
        maxima.value = maxima.value.plus(Entry(largest.value, None, None), exists)
        top.value = maximum(largest.value, top.value)
    return maxima.value, top.value.reduce(maximum)


def top_entries(
    row: Row, room: Entries, spare: Entries, wanted: Value, floor_below: Callable[[Value], Value] | None = None
) -> tuple[Entries, Cutoff, Value]:
    """The row's `wanted` best entries, their cutoff, and the largest logit. None is below `floor_below(largest)`.

    At least k entries reach the k-th largest of the groups' maxima, and seldom many more, so only those are copied.
    """
    floor = Variable(constant(-math.inf, row.ctx.dtype))
    with when((wanted < row.length) | (floor_below is not None)):
        maxima, top = _group_maxima(row, spare, wanted)
        with when((wanted < row.length) & (wanted <= maxima.count)):
            floor.value = find_cutoff(maxima, spare, wanted.to(F64)).logit
        if floor_below:
            floor.value = maximum(floor_below(top), floor.value)

    kept, tops = Variable(Entries(room.logits, room.indices, None, constant(0))), Variable(row.ctx.full(-math.inf))
    may_rise = row.penalties.may_increase if row.penalties else as_value(False)
    for run in row.for_runs(0, row.length):
        with when(may_rise | ~(row.largest_unpenalised(run) < floor.value).all()):
            for column, count in run:
                entry = row.entry(column, count)
                kept.value = kept.value.plus(entry, first_lanes(count, row.ctx.lanes) & (entry.logit >= floor.value))
                tops.value = maximum(entry.logit, tops.value)

    top = tops.value.reduce(maximum)
    cutoff = Variable(Cutoff(floor.value, row.length.to(top.bits.dtype)))
    with when(wanted < kept.value.count):
        cutoff.value = find_cutoff(kept.value, spare, wanted.to(F64))
        kept.value = kept.value.within(cutoff.value)
    return kept.value, cutoff.value, top
