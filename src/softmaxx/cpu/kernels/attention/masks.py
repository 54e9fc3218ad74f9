"""Which scores of a tile are kept, as a bit for each key in a lane for each query."""

import dataclasses
import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from softmaxx.core.attention import KEY_BLOCK
from softmaxx.cpu.compiler.control import Variable, for_range, when
from softmaxx.cpu.compiler.memory import prefetch
from softmaxx.cpu.compiler.values import (
    F64,
    I32,
    I64,
    Value,
    as_value,
    clip,
    constant,
    first_lanes,
    intrinsic,
    maximum,
    minimum,
    vector,
    where,
)
from softmaxx.cpu.kernels.attention.heads import Head
from softmaxx.cpu.tiling.panels import CACHE_LINE, is_finite, read
from softmaxx.cpu.tiling.products import Matrix
from softmaxx.cpu.tiling.tasks import Array

WORD_BITS = 32
WORDS = KEY_BLOCK // WORD_BITS
KEY_RUN = 4  # keys that a loop takes at once. A tile is trimmed to whole runs, so trimming changes no sum's order.


def read_bias(row: Array, key: Value, count: Value | None, dtype: np.dtype, lanes: int = 0) -> Value:
    """A finite number stays finite in a narrower type, so that it drops no key."""
    if row.storage.itemsize <= dtype.itemsize:
        return read(row, key, count, dtype, lanes)
    wide = read(row, key, count, F64, lanes)
    return where(is_finite(wide), clip(wide, float(np.finfo(dtype).max) * (1 - 2**-20)), wide).to(dtype)


@dataclasses.dataclass(frozen=True)
class Masks:
    """A head's `where` and `bias`, or one query's row of them."""

    where: Array | None
    bias: Array | None

    @staticmethod
    def of(head: Head) -> "Masks":
        return Masks(*(head[name] if head.has(name) else None for name in ("where", "bias")))

    def row(self, query: Value) -> "Masks":
        return Masks(self.where and self.where.row(query), self.bias and self.bias.row(query))

    def keeps(self, key: Value, count: Value | None, dtype: np.dtype, lanes: int) -> Value:
        """For a vector of one row's keys. A bias of -inf drops its key too."""
        kept = first_lanes(count, lanes)
        if self.where:
            kept &= dataclasses.replace(self.where, lanes=lanes).load(key, count=count)
        if self.bias:
            kept &= read_bias(self.bias, key, count, dtype, lanes) != -math.inf
        return kept


class Extent(NamedTuple):
    """The keys of a block that any query of a panel keeps lie from `start` to `stop`."""

    start: Value
    stop: Value
    is_full: Value  # every query keeps all of them


def _bits_below(count: Value) -> Value:
    return where(count >= WORD_BITS, -1, (count.full(1) << maximum(count, 0)) - 1)


def _read_masks(head: Head, bits: Matrix, query: Value, queries: Value, key: Value) -> Value:
    """Stores the bits of `where` and `bias`. If all queries share them, it stores only the first's and returns True."""
    masks, settings = Masks.of(head), head.settings
    is_shared = functools.reduce(
        operator.and_, (as_value(each.strides[0]) == 0 for each in vars(masks).values() if each)
    )
    for i in for_range(0, where(is_shared, 1, queries)):
        row = masks.row(query + i)
        for array in filter(None, vars(row).values()):  # the processor cannot follow so many streams
            for offset in range(0, KEY_BLOCK * array.storage.itemsize, CACHE_LINE):
                prefetch(array.address_of(key + KEY_BLOCK) + offset)
        for start in for_range(0, minimum(KEY_BLOCK, settings.keys - key), WORD_BITS):
            count = minimum(WORD_BITS, settings.keys - key - start)
            kept = row.keeps(key + start, count, settings.dtype, WORD_BITS)
            bits.store(start // WORD_BITS, i, kept.mask().to(I32))
    return is_shared


def find_kept(head: Head, bits: Matrix, query: Value, queries: Value, key: Value) -> Extent:
    """Fills bits[word, query] for so many queries, and for the block of keys that starts at `key`."""
    settings, lanes = head.settings, head.settings.lanes
    is_shared = _read_masks(head, bits, query, queries, key) if head.has("where") or head.has("bias") else None
    shared = [bits[word, 0] for word in range(WORDS)] if is_shared is not None else []
    first, after = (clip(each + query - key, 2**20).to(I32) for each in head.diagonals())
    keys = minimum(KEY_BLOCK, settings.keys - key).to(I32)
    in_any, in_all = (Variable([constant(each, I32, lanes)] * WORDS) for each in (0, -1))
    for column in for_range(0, queries, lanes):
        own = vector(range(lanes), I32) + column.to(I32)
        low, high = own + first, where(own < queries.to(I32), minimum(own + after, keys), 0)
        words = [_bits_below(high - i * WORD_BITS) & ~_bits_below(low - i * WORD_BITS) for i in range(WORDS)]
        for i in range(WORDS):
            if is_shared is not None:
                words[i] &= where(is_shared, shared[i], bits.load(i, column, lanes))
            bits.store(i, column, words[i])
        in_any.value = list(map(operator.or_, in_any.value, words))
        in_all.value = list(map(operator.and_, in_all.value, words))

    start, stop, kept_by_all = constant(KEY_BLOCK), constant(0), constant(0)
    for i, (some, every) in enumerate(zip(in_any.value, in_all.value, strict=True)):
        word = some.reduce(operator.or_)
        start = where(word == 0, start, minimum(start, word.trailing_zeros().to(I64) + i * WORD_BITS))
        stop = where(word == 0, stop, (i + 1) * WORD_BITS - word.leading_zeros().to(I64))
        kept_by_all += intrinsic("ctpop", every.reduce(operator.and_)).to(I64)
    start, stop = start & -KEY_RUN, stop + KEY_RUN - 1 & -KEY_RUN
    return Extent(start, stop, kept_by_all == stop - start)


def is_kept(bits: Matrix, key: Value, column: Value, lanes: int) -> Value:
    return bits.load(key // WORD_BITS, column, lanes) & (constant(1, I32) << (key % WORD_BITS).to(I32)) != 0


def drop(bits: Matrix, scores: Matrix, extent: Extent, queries: Value, lanes: int) -> None:
    """Sets the scores that are not kept to -inf, whatever they held."""
    with when(~extent.is_full):
        for column in for_range(0, queries, lanes):
            for key in for_range(extent.start, extent.stop, KEY_RUN):
                run, words = scores.at(key, column), bits.load(key // WORD_BITS, column, lanes)
                words >>= (key % WORD_BITS).to(I32)
                for i in range(KEY_RUN):
                    run.store(i, 0, where(words & 1 << i != 0, run.load(i, 0), -math.inf))
