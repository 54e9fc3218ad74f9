"""Reads single rows of a large matrix. Their length is fixed when compiling, so short ones need no loop."""

import operator
from collections.abc import Iterator

from softmaxx.cpu.compiler.control import Variable, for_range
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.memory import prefetch
from softmaxx.cpu.compiler.values import I64, Int, Value, constant, first_lanes, where
from softmaxx.cpu.tiling.tasks import Array, Task

PREFETCH_DISTANCE = 12  # in rows
_CHUNK_VECTORS = 8
_CACHE_LINE, _PREFETCHED_BYTES = 64, 2048


def as_id(number: Value) -> Value:
    """An int64 from any real type. A float that has none, such as NaN, gives -1."""
    return where(abs(number) < 2.0**62, number.to(I64), -1) if number.dtype.kind == "f" else number.to(I64)


def has_row(matrix: Array, row: Value) -> Value:
    return (row >= 0) & (row < matrix.shape[0])


def for_chunks(task: Task) -> Iterator[list[tuple[Int, Value | None]]]:
    """Loops over a row in chunks that fit in registers. Each is a list of the column and count of its vectors."""
    lanes, width = task.lanes, task.variant.width
    whole = width - width % (_CHUNK_VECTORS * lanes)
    if whole:
        for start in for_range(0, whole, _CHUNK_VECTORS * lanes):
            yield [(start + i * lanes, None) for i in range(_CHUNK_VECTORS)]
    if whole < width:
        yield [(at, None if at + lanes <= width else constant(width - at)) for at in range(whole, width, lanes)]


def dot(task: Task, row: Value, n: Value) -> Value:
    """matrix[row] @ x[n]"""

    def read(name: str, index: Value, column: Int, count: Value | None) -> Value:
        entries = task[name].load(index, column, count=count).to(task.dtype)
        is_padded = count is None or task[name].operand.access == "adjacent"  # with zeros
        return entries if is_padded else where(first_lanes(count, task.lanes), entries, 0.0)

    total = Variable(constant(0, task.dtype, task.lanes))
    for chunk in for_chunks(task):
        for column, count in chunk:
            total.value = fma(read("matrix", row, column, count), read("x", n, column, count), total.value)
    return total.value.reduce(operator.add)


def prefetch_row(task: Task, matrix: Array, row: Value, to_write: bool = False) -> None:
    """Only the start of a long row: the hardware prefetcher takes over from there."""
    size = min(_PREFETCHED_BYTES, task.variant.width * matrix.storage.itemsize)
    if size and matrix.operand.access == "adjacent":
        start = matrix.address_of(row)
        for offset in *range(0, size - 1, _CACHE_LINE), size - 1:
            prefetch(start + offset, to_write)
