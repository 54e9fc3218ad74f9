"""Scratch memory for products, and packing: copying blocks of strided arrays into the forms that products read."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from softmaxx.cpu.compiler.control import Variable, for_range, for_vectors, when
from softmaxx.cpu.compiler.isa import lanes_of
from softmaxx.cpu.compiler.memory import WORD, load, prefetch, store
from softmaxx.cpu.compiler.values import BOOL, Int, Value, constant, first_lanes, minimum, transpose, where
from softmaxx.cpu.runtime.structs import HEADER_BYTES, WORKSPACE_BYTES
from softmaxx.cpu.runtime.workspaces import allocated
from softmaxx.cpu.tiling.products import Format, Matrix
from softmaxx.cpu.tiling.tasks import Array, Task

CACHE_LINE = 64
_UNROLLED_VECTORS = 8

_PREFETCHED_LINES = 48  # before each register tile


def round_up(count: Int, step: int) -> Int:
    return (count + step - 1) // step * step


class Buffer(NamedTuple):
    """A matrix in scratch memory. Its rows are padded to whole cache lines."""

    rows: int
    columns: int
    dtype: np.dtype
    is_read_by_column: bool = False

    @property
    def row_stride(self) -> int:
        """With an odd number of lines, a column is spread over all the sets of the cache."""
        return (-(-self.columns * self.dtype.itemsize // CACHE_LINE) | self.is_read_by_column) * CACHE_LINE


@contextlib.contextmanager
def scratch(task: Task, buffers: Mapping[str, Buffer]) -> Iterator[dict[str, Matrix]]:
    """In the thread's workspace, or on the heap if they do not fit there."""
    starts = np.cumsum([0, *(each.rows * each.row_stride for each in buffers.values())]).tolist()
    fits = HEADER_BYTES + starts[-1] <= WORKSPACE_BYTES
    with (
        contextlib.nullcontext(task.workspace + HEADER_BYTES)
        if fits
        else allocated(task.arguments, constant(starts[-1]))
    ) as base:
        yield {
            name: Matrix(base + start, each.dtype, each.row_stride, each.dtype.itemsize)
            for (name, each), start in zip(buffers.items(), starts, strict=False)
        }


def for_columns(width: int, lanes: int, unrolled: int = _UNROLLED_VECTORS) -> Iterator[tuple[Int, Value | None]]:
    """The column and lane count of each vector in a row. A short row is unrolled."""
    whole = width - width % lanes
    for column in range(0, whole, lanes) if whole <= unrolled * lanes else for_range(0, whole, lanes):
        yield column, None
    if whole < width:
        yield whole, constant(width - whole)


def read(row: Array, column: Int, count: Value | None, dtype: np.dtype, lanes: int = 0) -> Value:
    """A vector of a row, with zeros from `count` on."""
    values = dataclasses.replace(row, lanes=lanes or row.lanes).load(column, count=count).to(dtype)
    is_padded = count is None or row.operand.access == "adjacent"
    return values if is_padded else where(first_lanes(count, values.lanes), values, 0.0)


def is_finite(values: Value) -> Value:
    return abs(values) < math.inf


def pack_along(form: Format, source: Array, rows: Value, width: int, packed: Matrix) -> None:
    """For a product that sums along the source's rows."""
    lanes = source.lanes * form.per_word
    for i in for_range(0, rows):
        row, words = source.row(i), packed.at(i)
        for column, count in for_columns(width, lanes):
            words.store(0, column // form.per_word, form.along(read(row, column, count, form.dtype, lanes)))


def pack_across(form: Format, source: Array, rows: Value, padded_rows: Int, width: int, packed: Matrix) -> Value:
    """For a product that sums down the source's columns. Rows from `rows` on are 0.

    So is any entry that is not finite, since it would spoil even a sum that gives it no weight. Returns whether all
    are finite.
    """
    all_finite = Variable(constant(True, BOOL, source.lanes))
    for i in for_range(0, padded_rows, form.per_word):
        sources = [(source.row(minimum(i + j, rows - 1)), i + j < rows) for j in range(form.per_word)]
        words = packed.at(i // form.per_word)
        for column, count in for_columns(width, source.lanes):
            vectors = []
            for row, exists in sources:
                values = read(row, column, count, form.dtype)
                all_finite.value &= is_finite(values)
                vectors.append(where(abs(values) < where(exists, constant(math.inf, form.dtype), 0.0), values, 0.0))
            words.store(0, column, form.across(vectors))
    return all_finite.value.all()


def pack_transposed(form: Format, source: Array, rows: Value, width: int, packed: Matrix) -> None:
    """As pack_along, but each row goes into a lane. The last vector is filled up with copies of the last row."""
    lanes = source.lanes
    for start in for_range(0, rows, lanes):
        for column, count in for_columns(width, lanes * form.per_word, unrolled=0):
            square = [
                form.along(
                    read(source.row(minimum(start + i, rows - 1)), column, count, form.dtype, lanes * form.per_word)
                )
                for i in range(lanes)
            ]
            words = packed.at(column // form.per_word, start)
            for i, each in enumerate(transpose(square)):
                words.store(i, 0, each)


def for_transposed(
    rows: Value, width: Int, dtype: np.dtype, vector_at: Callable[[Int, Value], Value]
) -> Iterator[tuple[Value, Int, Value | None, Value]]:
    """Undoes a transposition, given `vector_at(column, row)`. Gives each vector's row, column and count, and it."""
    lanes = lanes_of(dtype)
    for start in for_range(0, rows, lanes):
        columns = for_vectors(0, width, lanes) if isinstance(width, Value) else for_columns(width, lanes, unrolled=0)
        for column, count in columns:
            for i, each in enumerate(transpose([vector_at(column + i, start) for i in range(lanes)])):
                with when(start + i < rows):
                    yield start + i, column, count, each


class Prefetcher:
    """A queue of rows that will be packed next. Products fetch a few before each tile, which hides their latency."""

    def __init__(self, queue: Matrix, row_bytes: int) -> None:
        self._start, self._row_bytes = queue.address, min(row_bytes, _PREFETCHED_LINES * CACHE_LINE)
        self._next, self._end = Variable(queue.address), Variable(queue.address)

    def clear(self) -> None:
        self._next.value = self._end.value = self._start

    def add(self, array: Array, start: Value, stop: Value) -> None:
        for row in for_range(start, stop):
            store(self._end.value, array.address_of(row))
            self._end.value += WORD

    def step(self) -> None:
        rows = _PREFETCHED_LINES * CACHE_LINE // max(CACHE_LINE, self._row_bytes)
        stop = minimum(self._next.value + rows * WORD, self._end.value)
        for entry in for_range(self._next.value, stop, WORD):
            address = load(entry)
            for offset in *range(0, self._row_bytes, CACHE_LINE), self._row_bytes - 1:
                prefetch(address + offset)
        self._next.value = stop
