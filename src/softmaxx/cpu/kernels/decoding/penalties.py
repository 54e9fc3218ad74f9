"""The penalties on tokens that a row has already seen, applied as its logits are read.

The history becomes a bitmap, and a count for each bit that is set. Those are stored in the tokens' order, so a token's
count is found by counting the bits before its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from softmaxx.cpu.compiler.control import Variable, for_range
from softmaxx.cpu.compiler.isa import lanes_of
from softmaxx.cpu.compiler.memory import WORD, load_bits, load_expanded
from softmaxx.cpu.compiler.values import I32, I64, Value, constant, intrinsic, maximum, minimum, where
from softmaxx.cpu.kernels.decoding.selection import DenseArray

if TYPE_CHECKING:
    from softmaxx.cpu.kernels.decoding.candidates import Row


U64 = np.dtype(np.uint64)


def _clear(array: DenseArray, count: Value) -> None:
    for i in for_range(0, count, lanes := lanes_of(array.dtype)):
        array[i] = constant(0, array.dtype, lanes)


class Penalties:
    """`bits_space` and `counts_space` each hold a row of float32, and two cache lines besides."""

    def __init__(self, row: Row, bits_space: Value, counts_space: Value) -> None:
        self._has, dtype = row.ctx.has, row.ctx.dtype
        defaults = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
        self._repetition, self._frequency, self._presence = (row.option(*each).to(dtype) for each in defaults.items())
        self.may_increase = (self._repetition < 1.0) | (self._frequency < 0.0) | (self._presence < 0.0)

        # Padding is counted as one more token, past the end of the row, which takes no branch.
        ids, length, words = row.array("history"), row.option("history_length", 0).to(I64), (row.length >> 6) + 1
        self._bits, self._before = DenseArray(bits_space, I64), DenseArray(bits_space + WORD * words, I64)
        self._counts, largest = DenseArray(counts_space, I32), Variable(constant(-1))

        def token_at(position: Value) -> Value:
            return minimum(ids[position].to(I64).view(U64), row.length.view(U64)).view(I64)

        _clear(self._bits, words)
        for position in for_range(0, length):
            token, largest.value = token_at(position), maximum(ids[position].to(I64), largest.value)
            self._bits[token >> 6] |= constant(1) << (token & 63)
        settings = self._repetition * 0.0 + self._frequency * 0.0 + self._presence * 0.0  # a bad one comes as NaN
        self.is_faulty = (largest.value >= row.length) | (settings != settings)
        if self._has("frequency_penalty"):
            distinct = Variable(constant(0))
            for word in for_range(0, words):
                self._before[word] = distinct.value
                distinct.value += intrinsic("ctpop", self._bits[word])
            _clear(self._counts, distinct.value)
            for position in for_range(0, length):
                self._counts[self._rank(token_at(position))] += 1

    def _rank(self, token: Value) -> Value:
        """How many lower tokens have been seen."""
        return self._before[token >> 6] + intrinsic("ctpop", self._bits[token >> 6] & (constant(1) << (token & 63)) - 1)

    def is_seen(self, column: Value, lanes: int) -> Value:
        return load_bits(self._bits.address, column, lanes)

    def apply(self, logits: Value, column: Value) -> Value:
        is_seen, changed = self.is_seen(column, logits.lanes), logits
        if self._has("repetition_penalty"):
            changed = where(logits < 0.0, logits * self._repetition, logits / self._repetition)
        if self._has("frequency_penalty"):
            changed -= (
                load_expanded(self._counts.at(self._rank(column)), I32, is_seen).to(logits.dtype) * self._frequency
            )
        return where(is_seen, changed - self._presence, logits)
