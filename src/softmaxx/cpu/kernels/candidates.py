"""Reads one row into a list of the entries that may be among its best, for `selection` to work on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from softmaxx.cpu.codegen import loops, memory, simd
from softmaxx.cpu.codegen.memory import call_c
from softmaxx.cpu.codegen.simd import F64, Int, Value, maximum, minimum, where
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.selection import Array, Cut, Entries, Entry, across_lanes, cut_at
from softmaxx.cpu.kernels.tiles import Spot, Views, Work
from softmaxx.cpu.records import LINE_BYTES, RUN

GROUPS_PER_WANTED = 4


@dataclasses.dataclass(frozen=True)
class Row:
    work: Work
    views: Views
    number: Int  # in the tile
    length: Int

    @staticmethod
    def of(work: Work, number: Int) -> Row:
        return Row(work, work.views(work.current), number, work.dimension(1).size)

    def option(self, name: str, default: float) -> Value:
        if name not in self.views:
            return simd.constant(default, F64)
        return self.views[name].load(Spot(self.number, 0, simd.constant(1), True)).lane(0).to(F64)

    def list(self, name: str, dtype: Any) -> Array:
        """The row's own in an operand that has several numbers for each row."""
        return Array(self.views[name].address + self.number * self.views[name].row_stride, dtype)

    def spot(self, column: Int, count: Int) -> Spot:
        return Spot(self.number, column, count, False)

    def exists(self, count: Int) -> Value:
        return memory.first_lanes(self.work.lanes if count is None else count, self.work.lanes)

    def logits(self, column: Int, count: Int = None) -> Value:
        (logits,) = read_logits(self.views, self.spot(column, count), self.work.dtype)
        return where(self.exists(count), logits, -math.inf)

    def entry(self, column: Int, count: Int = None) -> Entry:
        """A NaN ranks as +inf."""
        logits = minimum(self.logits(column, count), math.inf)
        kind = logits.bits.dtype
        return Entry(logits, simd.vector(range(logits.lanes), kind) + column.to(kind), None)

    def fold(self, state: Any, advance: Callable[[Any, Int, Int], Any], start: Int = 0, stop: Int = None) -> Any:
        return loops.fold_vectors(start, self.length if stop is None else stop, self.work.lanes, state, advance)

    def fold_runs(self, state: Any, advance: Callable[[Any, Any], Any], start: Int, stop: Int) -> Any:
        """state = advance(state, a few vectors of entries, each with its lanes that exist)"""
        lanes = self.work.lanes
        whole = stop - (stop - start) % (RUN * lanes)

        def run(now: Any, column: Int) -> Any:
            return advance(now, [(self.entry(column + i * lanes), self.exists(None)) for i in range(RUN)])

        def single(now: Any, column: Int, count: Int) -> Any:
            return advance(now, [(self.entry(column, count), self.exists(count))])

        return self.fold(loops.fold(start, whole, RUN * lanes, state, run), single, whole, stop)

    def has_nan(self) -> Value:
        def look(found: Value, column: Int, count: Int) -> Value:
            logits = self.logits(column, count)
            return found | ~(logits == logits).all()

        return self.fold(simd.as_value(False), look)


@contextlib.contextmanager
def room_for_a_row(work: Work) -> Iterator[tuple[Entries, Entries]]:
    """Two empty lists. Pages that are never touched cost nothing. If memory runs out, the call raises instead."""
    size = (work.dimension(1).size * work.dtype.itemsize + 2 * LINE_BYTES) & -LINE_BYTES
    block = call_c(work.pool.allocate, 6 * size + LINE_BYTES)
    kinds = work.dtype, work.full(0).bits.dtype, work.dtype
    arrays = [Array(((block + LINE_BYTES) & -LINE_BYTES) + i * size, kind) for i, kind in enumerate(kinds * 2)]
    with simd.when(block == 0):
        work.call.set(lacks_memory=1)
    with simd.when(block != 0):
        yield (
            Entries(arrays[0], arrays[1], arrays[2], simd.constant(0)),
            Entries(arrays[3], arrays[4], arrays[5], simd.constant(0)),
        )
        call_c(work.pool.free, block)


def _largest(run: Any) -> Value:
    return functools.reduce(maximum, (entry.logit for entry, _ in run))


def _group_maxima(row: Row, spare: Entries, wanted: Value) -> tuple[Entries, Value]:
    """The largest logit in each lane of each stretch of the row, and the largest of all."""
    work = row.work
    stretches = where(wanted < row.length, GROUPS_PER_WANTED * wanted // work.lanes + 1, 1)
    stretch = (row.length // stretches + RUN * work.lanes) & -(RUN * work.lanes)

    def add(state: Any, start: Int) -> Any:
        maxima, top = state
        stop = minimum(start + stretch, row.length)
        largest = row.fold_runs(work.full(-math.inf), lambda now, run: maximum(_largest(run), now), start, stop)
        exists = row.exists(minimum(stop - start, work.lanes))
        return maxima.plus(Entry(largest, None, None), exists), maximum(largest, top)

    nothing = Entries(spare.logits, None, None, simd.constant(0)), work.full(-math.inf)
    maxima, top = loops.fold(0, row.length, stretch, nothing, add)
    return maxima, across_lanes(maximum, top)


def best(row: Row, room: Entries, spare: Entries, wanted: Value) -> tuple[Entries, Cut, Value]:
    """The row's `wanted` best entries, their cut, and the largest logit.

    At least k entries reach the k-th largest of the groups' maxima, and seldom many more, so only those are copied.
    """
    maxima, top = _group_maxima(row, spare, wanted)
    everything = Cut(top.full(-math.inf), None)
    is_narrow = (wanted < row.length) & (wanted <= maxima.count)
    floor = loops.only_if(is_narrow, everything, lambda _: cut_at(maxima, spare, wanted.to(F64)))

    def collect(kept: Entries, run: Any) -> Entries:
        def add(kept: Entries) -> Entries:
            return functools.reduce(lambda now, each: now.plus(each[0], each[1] & floor.admits(each[0])), run, kept)

        return loops.only_if(~(_largest(run) < floor.logit).all(), kept, add)

    def narrow(state: Any) -> Any:
        cut = cut_at(state[0], spare, wanted.to(F64))
        return state[0].within(cut), cut

    nothing = Entries(room.logits, room.indices, None, simd.constant(0))
    entries = row.fold_runs(nothing, collect, simd.constant(0), row.length)
    cut = Cut(floor.logit, row.length.to(top.bits.dtype))
    return *loops.only_if(wanted < entries.count, (entries, cut), narrow), top
