"""Matrix products on packed operands, from one register tile.

An operand is a matrix of words. A word is one float, or two bfloat16 that are neighbours along the summed axis.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from softmaxx.cpu.compiler.control import Variable, for_range
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.isa import dot_bfloat16, fma, lanes_of, to_bfloat16
from softmaxx.cpu.compiler.memory import load, store
from softmaxx.cpu.compiler.values import F32, I32, Int, Value, constant, join

Epilogue: TypeAlias = Callable[[Int, Int, Value], None]  # takes the row and column of a vector of the product, and it


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A view of scratch memory. Vectors lie along its rows."""

    address: Value
    dtype: np.dtype
    row_stride: Int  # in bytes
    column_stride: Int

    def address_of(self, row: Int, column: Int) -> Value:
        return self.address + row * self.row_stride + column * self.column_stride

    def at(self, row: Int, column: Int = 0) -> Matrix:
        """The view that starts there."""
        return dataclasses.replace(self, address=self.address_of(row, column))

    def view(self, dtype: np.dtype) -> Matrix:
        return dataclasses.replace(self, dtype=dtype)

    @property
    def T(self) -> Matrix:
        return Matrix(self.address, self.dtype, self.column_stride, self.row_stride)

    def __getitem__(self, index: tuple[Int, Int]) -> Value:
        return load(self.address_of(*index), self.dtype)

    def load(self, row: Int, column: Int, lanes: int = 0) -> Value:
        return load(self.address_of(row, column), self.dtype, lanes or lanes_of(self.dtype))

    def store(self, row: Int, column: Int, value: Value) -> None:
        store(self.address_of(row, column), value)


@dataclasses.dataclass(frozen=True)
class Format:
    """How a product's operands are stored and multiplied. This one has a float in each word."""

    dtype: np.dtype  # of the sums
    per_word = 1

    @staticmethod
    def of(dtype: np.dtype, *stored: str) -> Format:
        """The fastest for operands that were stored in these types."""
        return Pairs(F32) if emit.isa.pairs_bfloat16 and set(stored) == {"bfloat16"} else Format(dtype)

    @property
    def word(self) -> np.dtype:
        return self.dtype

    def along(self, values: Value) -> Value:
        """Words of neighbouring lanes."""
        return values

    def across(self, rows: Sequence[Value]) -> Value:
        """Words of the same lane in `per_word` rows."""
        return rows[0]

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return fma(a, b, total)


class Pairs(Format):
    per_word, word = 2, I32

    def along(self, values: Value) -> Value:
        return to_bfloat16(values).view(I32)

    def across(self, rows: Sequence[Value]) -> Value:
        lanes = rows[0].lanes
        return to_bfloat16(join(rows)).shuffle([i // 2 + i % 2 * lanes for i in range(2 * lanes)]).view(I32)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return dot_bfloat16(a, b, total)


def tile_vectors() -> int:
    """The width of a register tile. Its sums take three quarters of the registers, at a height of 6."""
    return emit.isa.registers // 8


def tile(
    form: Format, operands: Callable[[Value], tuple[list[Value], list[Value]]], shape: tuple[int, int], depth: Int
) -> list[list[Value]]:
    """The sum of outer products, kept in registers. `operands(k)` gives a word for each row, and a row of vectors."""
    zero = constant(0, form.dtype, lanes_of(form.dtype))
    totals = [[Variable(zero) for _ in range(shape[1])] for _ in range(shape[0])]
    for k in for_range(0, depth):
        words, vectors = operands(k)
        for word, row in zip(words, totals, strict=True):
            for vector, total in zip(vectors, row, strict=True):
                total.value = form.multiply_add(word, vector, total.value)
    return [[total.value for total in row] for row in totals]


def product(
    form: Format,
    left: Matrix,
    right: Matrix,
    shape: tuple[Int, Int, Int],
    epilogue: Epilogue,
    before_tile: Callable[[], None] = lambda: None,
) -> None:
    """left @ right. The shape is the result's rows, which are even, its width in vectors, and the depth in words.

    Each sum runs through the depth in order, so its bits do not depend on which tile it falls in.
    """
    (rows, vectors, depth), lanes, widest = shape, lanes_of(form.dtype), tile_vectors()

    def run_tile(row: Value, column: Int, height: int, width: int) -> None:
        a, b = left.at(row), right.at(0, column)
        totals = tile(
            form,
            lambda k: ([a.at(0, k)[i, 0] for i in range(height)], [b.at(k).load(0, j * lanes) for j in range(width)]),
            (height, width),
            depth,
        )
        for i, j in np.ndindex(height, width):
            epilogue(row + i, column + j * lanes, totals[i][j])

    def run_columns(column: Int, width: int) -> None:
        height = 6 if width > 2 or width == widest else 8
        tall = rows - rows % height
        for row in for_range(0, tall, height):
            before_tile()
            run_tile(row, column, height, width)
        if isinstance(rows, Value) or tall != rows:
            rest = 2 if isinstance(rows, Value) else rows % height
            for row in for_range(tall, rows, rest):
                run_tile(row, column, rest, width)

    wide = vectors - vectors % widest
    if isinstance(vectors, Value) or wide:
        for column in for_range(0, wide * lanes, widest * lanes):
            run_columns(column, widest)
    if isinstance(vectors, Value):
        for column in for_range(wide * lanes, vectors * lanes, lanes):
            run_columns(column, 1)
    elif vectors % widest:
        run_columns(wide * lanes, vectors % widest)
