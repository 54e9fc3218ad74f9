"""Finds the most likely entries of a row without sorting it.

Entries rank by logit, and among equals the lowest index comes first. So any number of the best can be named by a
cutoff: the logit and the index of the last one in.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from softmaxx.cpu.compiler import trees
from softmaxx.cpu.compiler.control import Variable, for_range, for_vectors, loop
from softmaxx.cpu.compiler.isa import compress_store, lanes_of
from softmaxx.cpu.compiler.memory import load, store
from softmaxx.cpu.compiler.values import (
    F64,
    I64,
    Int,
    Value,
    as_value,
    constant,
    first_lanes,
    intrinsic,
    maximum,
    minimum,
    where,
)
from softmaxx.cpu.math.sums import Total


@dataclasses.dataclass(frozen=True)
class DenseArray:
    """Adjacent numbers. Those of a list of entries have room for a whole vector past their end."""

    address: Value
    dtype: np.dtype

    def at(self, index: Int) -> Value:
        return self.address + index * self.dtype.itemsize

    def __getitem__(self, index: Int) -> Value:
        return load(self.at(index), self.dtype)

    def __setitem__(self, index: Int, value: Value) -> None:
        store(self.at(index), value)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A vector's worth of entries, or one."""

    logit: Value
    index: Value | None
    weight: Value | None


@dataclasses.dataclass(frozen=True)
class Cutoff:
    logit: Value
    index: Value | None  # None lets in every equal

    def admits(self, entry: Entry) -> Value:
        if self.index is None or entry.index is None:
            return entry.logit >= self.logit
        return (entry.logit > self.logit) | ((entry.logit == self.logit) & (entry.index <= self.index))

    def or_looser(self, other: Cutoff) -> Cutoff:
        """Whichever of the two admits more."""
        is_looser = self.admits(Entry(other.logit, other.index, None))
        return trees.select(is_looser, self, other)


@dataclasses.dataclass(frozen=True)
class Entries:
    """Some of a row's entries, in their order in the row. Without weights, each weighs 1."""

    logits: DenseArray
    indices: DenseArray | None
    weights: DenseArray | None
    count: Value

    @property
    def lanes(self) -> int:
        return lanes_of(self.logits.dtype)

    @property
    def arrays(self) -> tuple[DenseArray | None, ...]:
        return self.logits, self.indices, self.weights

    def like(self, other: Entries) -> Entries:
        """Empty, and with only the arrays that the other has."""
        return Entries(self.logits, other.indices and self.indices, other.weights and self.weights, constant(0))

    def load(self, position: Int, lanes: int = 0) -> Entry:
        indices, weights = (load(each.at(position), each.dtype, lanes) if each else None for each in self.arrays[1:])
        return Entry(load(self.logits.at(position), self.logits.dtype, lanes), indices, weights)

    def store(self, position: Int, entry: Entry) -> None:
        for array, values in zip(self.arrays, vars(entry).values(), strict=True):
            if array is not None:
                array[position] = values

    def plus(self, entry: Entry, is_wanted: Value) -> Entries:
        for array, values in zip(self.arrays, vars(entry).values(), strict=True):
            if array is not None:
                compress_store(array.at(self.count), values, is_wanted)
        return dataclasses.replace(self, count=self.count + is_wanted.count())

    def for_vectors(self, start: Int = 0, stop: Value | None = None) -> Iterator[tuple[Entry, Value]]:
        """Loops over vectors of entries, each with the lanes of it that exist."""
        for position, count in for_vectors(start, self.count if stop is None else stop, self.lanes):
            yield self.load(position, self.lanes), first_lanes(count, self.lanes)

    def within(self, cutoff: Cutoff) -> Entries:
        """Drops the others in place."""
        kept = Variable(self.like(self))
        for entry, exists in self.for_vectors():
            kept.value = kept.value.plus(entry, exists & cutoff.admits(entry))
        return kept.value

    def weight(self, start: Int = 0, stop: Value | None = None, above: Value | None = None) -> Value:
        """Of the entries in a range; with `above`, only of those whose logit is greater."""
        count, total = Variable(constant(0)), Variable(Total.zero(self.logits.dtype, self.lanes))
        for entry, exists in self.for_vectors(start, stop):
            is_in = exists if above is None else exists & (entry.logit > above)
            if entry.weight is None:
                count.value += is_in.count()
            else:
                total.value = total.value.plus(where(is_in, entry.weight, 0.0))
        return count.value.to(F64) if self.weights is None else total.value.sum_of_lanes()


@dataclasses.dataclass(frozen=True)
class _Span:
    """The lowest and the highest logit in each lane."""

    low: Value
    high: Value

    @staticmethod
    def empty(entries: Entries) -> _Span:
        infinity = constant(math.inf, entries.logits.dtype, entries.lanes)
        return _Span(infinity, -infinity)

    def plus(self, entry: Entry, is_in: Value) -> _Span:
        low, high = minimum(entry.logit, self.low), maximum(entry.logit, self.high)
        return _Span(where(is_in, low, self.low), where(is_in, high, self.high))

    def ends(self) -> tuple[Value, Value]:
        return self.low.reduce(minimum), self.high.reduce(maximum)


@dataclasses.dataclass(frozen=True)
class _Search:
    """The cutoff lies among `entries`, whose logits run from `low` to `high`."""

    entries: Entries
    low: Value
    high: Value
    needed: Value  # the weight still to be made up
    has_stalled: Value

    def pivot(self) -> Value:
        """Halving the range of values suits usual logits. Halving that of their bits bounds the number of steps."""
        low, high = ordered(self.low.bits), ordered(self.high.bits)
        by_bits = ordered((low >> 1) + (high >> 1) + (low & high & 1)).view(self.low.dtype)
        middle = where(self.has_stalled, by_bits, self.low * 0.5 + self.high * 0.5)
        return where((middle >= self.low) & (middle < self.high), middle, self.low)

    def narrowed(self, spare: Entries) -> _Search:
        pivot = self.pivot()
        above = self.entries.weight(above=pivot)
        goes_up = above >= self.needed
        kept, span = Variable(spare.like(self.entries)), Variable(_Span.empty(self.entries))
        for entry, exists in self.entries.for_vectors():
            is_in = exists & ((entry.logit > pivot) == goes_up)
            kept.value, span.value = kept.value.plus(entry, is_in), span.value.plus(entry, is_in)
        entries, (low, high) = kept.value, span.value.ends()
        has_stalled = (4 * entries.count > 3 * self.entries.count) & ~self.has_stalled
        return _Search(entries, low, high, where(goes_up, self.needed, self.needed - above), has_stalled)


def ordered(bits: Value) -> Value:
    """Maps a float's bits to an integer in the same order, and back."""
    return where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def find_cutoff(entries: Entries, spare: Entries, goal: Value) -> Cutoff:
    """The fewest best entries that weigh `goal`, which is above 0. `spare` may be the entries' own memory.

    Each step keeps one side of a pivot, and there are at most twice as many steps as a logit has bits.
    """
    span = Variable(_Span.empty(entries))
    for entry, exists in entries.for_vectors():
        span.value = span.value.plus(entry, exists)
    search = Variable(_Search(entries, *span.value.ends(), goal, as_value(False)))
    with loop() as break_if:
        break_if(~(search.value.low < search.value.high))
        search.value = search.value.narrowed(spare)
    found = search.value
    ties = found.entries
    if ties.indices is None:
        return Cutoff(found.low, None)
    wanted_ties = found.needed if ties.weights is None else found.needed / ties.weights[0].to(F64)
    needed = intrinsic("ceil", minimum(wanted_ties, ties.count.to(F64))).to(I64)
    return Cutoff(found.low, ties.indices[maximum(needed, 1) - 1])


def _merge_runs(source: Entries, target: Entries, start: Value, width: Value) -> None:
    middle, stop = minimum(start + width, source.count), minimum(start + 2 * width, source.count)
    heads = Variable((start, middle))
    for position in for_range(start, stop):
        left, right = heads.value
        takes_right = (left == middle) | ((right < stop) & (source.logits[right] > source.logits[left]))
        target.store(position, source.load(where(takes_right, right, left)))
        heads.value = left + (~takes_right).to(I64), right + takes_right.to(I64)


def best_first(entries: Entries, spare: Entries) -> Entries:
    """A merge sort, for the few that a cutoff has left."""
    source, target = Variable(entries), Variable(dataclasses.replace(spare.like(entries), count=entries.count))
    width = Variable(constant(1))
    with loop() as break_if:
        break_if(width.value >= entries.count)
        for start in for_range(0, entries.count, 2 * width.value):
            _merge_runs(source.value, target.value, start, width.value)
        source.value, target.value, width.value = target.value, source.value, 2 * width.value
    return source.value
