"""Finds the most likely entries of a row without sorting it.

Entries rank by logit, and among equals the lowest index comes first. So any number of the best can be named by a
cut: the logit and the index of the last one in.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.cpu.codegen import loops, memory, simd, trees
from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, as_value, maximum, minimum, where
from softmaxx.cpu.kernels.sweeps import sum_of
from softmaxx.cpu.kernels.vmath import Total


def across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    while vector.lanes > 1:
        vector = combine(*vector.split(2))
    return vector.lane(0)


@dataclasses.dataclass(frozen=True)
class Array:
    """Scratch memory with room for a whole vector past its end."""

    address: Int
    dtype: np.dtype

    def at(self, index: Int) -> Int:
        return self.address + index * self.dtype.itemsize

    def __getitem__(self, index: Int) -> Value:
        return memory.load(self.at(index), self.dtype)

    def __setitem__(self, index: Int, value: Value) -> None:
        memory.store(self.at(index), value)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A vector's worth of entries, or one."""

    logit: Value
    index: Value | None
    weight: Value | None


@dataclasses.dataclass(frozen=True)
class Cut:
    logit: Value
    index: Value | None  # None lets in every equal

    def admits(self, entry: Entry) -> Value:
        if self.index is None or entry.index is None:
            return entry.logit >= self.logit
        return (entry.logit > self.logit) | ((entry.logit == self.logit) & (entry.index <= self.index))

    def or_looser(self, other: Cut) -> Cut:
        """Whichever of the two admits more."""
        is_looser = self.admits(Entry(other.logit, other.index, None))
        return trees.each(lambda own, others: where(is_looser, own, others), self, other)


@dataclasses.dataclass(frozen=True)
class Entries:
    """Some of a row's entries, in their order in the row. Without weights, each weighs 1."""

    logits: Array
    indices: Array | None
    weights: Array | None
    count: Int

    @property
    def lanes(self) -> int:
        return simd.emit.isa.vector_bytes // self.logits.dtype.itemsize

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return self.logits, self.indices, self.weights

    def emptied(self) -> Entries:
        return dataclasses.replace(self, count=simd.constant(0))

    def like(self, other: Entries) -> Entries:
        """Empty, and with only the arrays that the other has."""
        return Entries(self.logits, other.indices and self.indices, other.weights and self.weights, simd.constant(0))

    def load(self, position: Int, lanes: int = 0) -> Entry:
        loaded: list[Any] = [each and memory.load(each.at(position), each.dtype, lanes) for each in self.arrays]
        return Entry(*loaded)

    def store(self, position: Int, entry: Entry) -> None:
        for array, values in zip(self.arrays, vars(entry).values(), strict=True):
            if array is not None:
                array[position] = values

    def plus(self, entry: Entry, is_wanted: Value) -> Entries:
        for array, values in zip(self.arrays, vars(entry).values(), strict=True):
            if array is not None:
                memory.store_chosen(array.at(self.count), values, is_wanted)
        return dataclasses.replace(self, count=self.count + is_wanted.count())

    def fold(self, state: Any, advance: Callable[[Any, Entry, Value], Any], start: Int = 0, stop: Int = None) -> Any:
        """state = advance(state, a vector of entries, which of them exist)"""

        def step(now: Any, position: Int, count: Int) -> Any:
            exists = memory.first_lanes(self.lanes if count is None else count, self.lanes)
            return advance(now, self.load(position, self.lanes), exists)

        return loops.fold_vectors(start, self.count if stop is None else stop, self.lanes, state, step)

    def within(self, cut: Cut) -> Entries:
        """Drops the others in place."""
        return self.fold(self.emptied(), lambda kept, entry, exists: kept.plus(entry, exists & cut.admits(entry)))

    def weight(self, counts: Callable[[Entry], Value] | None = None, start: Int = 0, stop: Int = None) -> Value:
        def add(total: Any, entry: Entry, exists: Value) -> Any:
            is_in = exists if counts is None else exists & counts(entry)
            return total + is_in.count() if entry.weight is None else total.plus(where(is_in, entry.weight, 0.0))

        if self.weights is None:
            return self.fold(simd.constant(0), add, start, stop).to(F64)
        return sum_of(self.fold(Total.zero(self.weights.dtype, self.lanes), add, start, stop))


@dataclasses.dataclass(frozen=True)
class _Span:
    """The lowest and the highest logit in each lane."""

    low: Value
    high: Value

    @staticmethod
    def empty(entries: Entries) -> _Span:
        infinity = simd.constant(math.inf, entries.logits.dtype, entries.lanes)
        return _Span(infinity, -infinity)

    def plus(self, entry: Entry, is_in: Value) -> _Span:
        low, high = minimum(entry.logit, self.low), maximum(entry.logit, self.high)
        return _Span(where(is_in, low, self.low), where(is_in, high, self.high))

    def ends(self) -> tuple[Value, Value]:
        return across_lanes(minimum, self.low), across_lanes(maximum, self.high)


@dataclasses.dataclass(frozen=True)
class _Search:
    """The cut lies among `entries`, whose logits run from `low` to `high`."""

    entries: Entries
    low: Value
    high: Value
    needed: Value  # the weight still to be made up
    has_stalled: Value

    def pivot(self) -> Value:
        """Halving the range of values suits usual logits. Halving that of their bits bounds the number of steps."""
        low, high = _ordered(self.low.bits), _ordered(self.high.bits)
        by_bits = _ordered((low >> 1) + (high >> 1) + (low & high & 1)).view(self.low.dtype)
        middle = where(self.has_stalled, by_bits, self.low * 0.5 + self.high * 0.5)
        return where((middle >= self.low) & (middle < self.high), middle, self.low)

    def narrowed(self, spare: Entries) -> _Search:
        pivot = self.pivot()
        above = self.entries.weight(lambda entry: entry.logit > pivot)
        goes_up = above >= self.needed
        entries, low, high = _copy(self.entries, spare, lambda entry: (entry.logit > pivot) == goes_up)
        has_stalled = (4 * entries.count > 3 * self.entries.count) & ~self.has_stalled
        return _Search(entries, low, high, where(goes_up, self.needed, self.needed - above), has_stalled)


def _ordered(bits: Value) -> Value:
    """Maps a float's bits to an integer in the same order, and back."""
    return where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def _copy(source: Entries, spare: Entries, is_wanted: Callable[[Entry], Value]) -> tuple[Entries, Value, Value]:
    """The wanted entries, and their lowest and highest logit."""

    def add(state: Any, entry: Entry, exists: Value) -> Any:
        is_in = exists & is_wanted(entry)
        return state[0].plus(entry, is_in), state[1].plus(entry, is_in)

    kept, span = source.fold((spare.like(source), _Span.empty(source)), add)
    return kept, *span.ends()


def cut_at(entries: Entries, spare: Entries, goal: Value) -> Cut:
    """The fewest best entries that weigh `goal`, which is above 0. `spare` may be the entries' own memory.

    Each step keeps one side of a pivot, and there are at most twice as many steps as a logit has bits.
    """
    low, high = entries.fold(_Span.empty(entries), _Span.plus).ends()
    start = _Search(entries, low, high, goal, as_value(False))
    found = loops.repeat(start, lambda search: search.low < search.high, lambda search: search.narrowed(spare))
    ties = found.entries
    if ties.indices is None:
        return Cut(found.low, None)
    share = found.needed if ties.weights is None else found.needed / ties.weights[0].to(F64)
    needed = simd.intrinsic("ceil", minimum(share, ties.count.to(F64))).to(I64)
    return Cut(found.low, ties.indices[maximum(needed, 1) - 1])


def best_first(entries: Entries, spare: Entries) -> Entries:
    """A merge sort, for the few that a cut has left."""

    def merge_runs(source: Entries, target: Entries, start: Value, width: Value) -> None:
        middle, stop = minimum(start + width, entries.count), minimum(start + 2 * width, entries.count)

        def take(heads: Any, position: Value) -> Any:
            left, right = heads
            takes_right = (left == middle) | ((right < stop) & (source.logits[right] > source.logits[left]))
            target.store(position, source.load(where(takes_right, right, left)))
            return left + (~takes_right).to(I64), right + takes_right.to(I64)

        loops.fold(start, stop, 1, (start, middle), take)

    def double(state: Any) -> Any:
        source, target, width = state
        loops.fold(0, entries.count, 2 * width, None, lambda _, start: merge_runs(source, target, start, width))
        return target, source, 2 * width

    state = entries, dataclasses.replace(spare.like(entries), count=entries.count), simd.constant(1)
    return loops.repeat(state, lambda now: now[2] < entries.count, double)[0]
