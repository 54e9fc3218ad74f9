"""A call's settings, and the operands of one head."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from softmaxx.core import attention
from softmaxx.cpu.compiler.values import F64, I32, I64, Int, Value, clip, constant, maximum, minimum
from softmaxx.cpu.math.functions import tanh
from softmaxx.cpu.tiling.tasks import Array, Task

_OF_KEYS = "key", "value", "grad_key", "grad_value"
_NO_LIMIT = 2**61  # beyond any key, yet sums of two do not overflow


def unravel(number: Value, sizes: Sequence[Value]) -> list[Value]:
    index = []
    for size in reversed(sizes[1:]):
        index.append(number % size)
        number = number // size
    return [number, *reversed(index)]


def count_of(sizes: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, sizes)


class Settings:
    """What all the heads share. Numbers are loaded here, once, so that no loop has to."""

    def __init__(self, task: Task) -> None:
        kernel = task.variant.kernel
        assert isinstance(kernel, attention.AttentionKernel)
        self.task, self.dtype, self.lanes = task, task.dtype, task.lanes
        self.key_width, self.value_width = kernel.key_width, kernel.value_width
        *self.leading, self.heads, self.queries = task["logsumexp"].shape
        self.key_heads, self.keys = task["key"].shape[-3:-1]
        self.group = self.heads // self.key_heads

        is_half = task["x"].storage.itemsize == 2
        self.tolerance = 2.0**-16 if is_half else float(np.finfo(self.dtype).eps) / 3  # of polynomials
        self.scale = self._number("scale", max(1, self.key_width) ** -0.5).to(self.dtype)
        cap, rate = self._number("softcap", 1.0), self._number("dropout", 0.0)
        self.softcap, self.inverse_softcap = cap.to(self.dtype), (1.0 / cap).to(self.dtype)
        self.last_removed_draw = ((rate * 2.0**attention.DRAW_BITS).to(I64) - 1).to(I32)
        self.survivor_gain = (1.0 / maximum(1.0 - rate, 2.0**-attention.DRAW_BITS)).to(self.dtype)

    def _number(self, name: str, default: float) -> Value:
        return self.task[name][()].to(F64) if self.task.has(name) else constant(default, F64)

    def full(self, number: float) -> Value:
        return constant(number, self.dtype, self.lanes)

    def capped(self, scores: Value) -> Value:
        return tanh(scores * self.inverse_softcap, self.tolerance) * self.softcap

    def survives(self, query_hash: Value, key_hash: Value) -> Value:
        return attention.draw(query_hash, key_hash) > self.last_removed_draw


@dataclasses.dataclass(frozen=True)
class Head:
    """Indexing by name gives an operand without its leading and head axes."""

    settings: Settings
    leading: Sequence[Value]  # the index on those axes
    number: Value

    @staticmethod
    def of_key_head(settings: Settings, key_head: Value, member: Int = 0) -> Head:
        """`key_head` counts through the leading axes too."""
        *leading, own = unravel(key_head, [*settings.leading, settings.key_heads])
        return Head(settings, leading, own * settings.group + member)

    def sibling(self, step: Int) -> Head:
        return Head(self.settings, self.leading, self.number + step)

    def _of_batch(self, name: str) -> Array:
        return functools.reduce(Array.row, self.leading, self.settings.task[name])

    def __getitem__(self, name: str) -> Array:
        return self._of_batch(name).row(self.number // self.settings.group if name in _OF_KEYS else self.number)

    def has(self, name: str) -> bool:
        return self.settings.task.has(name)

    def diagonals(self) -> tuple[Value, Value]:
        """The first key that query 0 may keep, and the one after its last."""
        first, last = (
            clip(self._of_batch(name)[0].to(F64), _NO_LIMIT).to(I64) if self.has(name) else constant(default)
            for name, default in (("first", -_NO_LIMIT), ("last", _NO_LIMIT))
        )
        return first, last + 1

    def key_range(self, start: Int, stop: Value) -> tuple[Value, Value]:
        """Of the keys that any of these queries may keep."""
        first, after = self.diagonals()
        return maximum(first + start, 0), minimum(after + stop - 1, self.settings.keys)

    def sink(self) -> Value:
        return (
            self["sinks"][0].to(self.settings.dtype) if self.has("sinks") else constant(-math.inf, self.settings.dtype)
        )

    def place_hash(self, index: Value, is_key: bool) -> Value:
        return attention.place_hash(self["seeds"][0].to(I32), index.to(I32), is_key)
