"""Adds scaled vectors to chosen rows of a matrix.

Each row belongs to one task, so there are no locks and the order of its additions is fixed. A task first queues the
updates of its own rows, which takes no branch and shows which rows to prefetch.
"""

from typing import NamedTuple

from softmaxx.core.kernels import ScatterAdd
from softmaxx.cpu.compiler.control import Exports, Variable, for_range, loop, when
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.memory import WORD, Struct
from softmaxx.cpu.compiler.values import F64, I64, Value, constant, minimum, where
from softmaxx.cpu.kernels.output_layers.matrix_rows import PREFETCH_DISTANCE, as_id, for_chunks, has_row, prefetch_row
from softmaxx.cpu.runtime.structs import HEADER_BYTES
from softmaxx.cpu.tiling.tasks import Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant


class _Update(NamedTuple):
    row: int
    k: int
    n: int


_UPDATE_BYTES = WORD * len(_Update._fields)
_QUEUE_LENGTH = 2048
_GROUP = 8  # neighbouring rows can lie in one cache line, so they have the same owner


def _owns(task: Task, row: Value) -> Value:
    return (row // _GROUP * 0x9E3779B1 & 0xFFFFFFFF) * task.tasks >> 32 == task.number


def _zero_own_rows(task: Task) -> None:
    out = task["out"]
    for first in for_range(0, out.shape[0], _GROUP):
        with when(_owns(task, first)):
            for row in for_range(first, minimum(first + _GROUP, out.shape[0])):
                for chunk in for_chunks(task):
                    for column, count in chunk:
                        out.store(row, column, value=constant(0, task.dtype, task.lanes), count=count)


def _fill_queue(task: Task, queue: Value, k: Variable[Value], n: Variable[Value]) -> Value:
    """Advances k and n, and returns the address at which the queue ends."""
    ids, end = task["ids"], Variable(queue)
    with loop() as break_if:
        break_if((end.value >= queue + _QUEUE_LENGTH * _UPDATE_BYTES) | (n.value >= ids.shape[1]))
        row, is_last = as_id(ids[k.value, n.value]), k.value + 1 == ids.shape[0]
        Struct(_Update, end.value).set(row=row, k=k.value, n=n.value)
        end.value += (has_row(task["out"], row) & _owns(task, row)).to(I64) * _UPDATE_BYTES
        k.value, n.value = where(is_last, 0, k.value + 1), n.value + is_last.to(I64)
    return end.value


def _apply(task: Task, update: Struct, factor: Value) -> None:
    x, out, row, n, dtype = task["x"], task["out"], update.row, update.n, factor.dtype
    scale = task["scales"][update.k, n].to(dtype) * factor
    for chunk in for_chunks(task):
        sums = [
            fma(x.load(n, column, count=count).to(dtype), scale, out.load(row, column, count=count).to(dtype))
            for column, count in chunk
        ]
        for (column, count), total in zip(chunk, sums, strict=True):
            out.store(row, column, value=total, count=count)


def _scatter_add(task: Task) -> None:
    assert isinstance(task.variant.kernel, ScatterAdd)
    if not task.variant.kernel.accumulates:
        _zero_own_rows(task)
    dtype = F64 if task["out"].storage.itemsize == 8 else task.dtype  # never round what `out` already holds
    factor = task["factor"][()].to(dtype) if task.has("factor") else constant(1, dtype)
    ids, queue = task["ids"], task.workspace + HEADER_BYTES
    k, n = Variable(constant(0)), Variable(constant(0))
    with loop() as break_if:
        break_if((n.value >= ids.shape[1]) | (ids.shape[0] == 0))
        end = _fill_queue(task, queue, k, n)
        for address in for_range(queue, end, _UPDATE_BYTES):
            upcoming = Struct(_Update, minimum(address + PREFETCH_DISTANCE * _UPDATE_BYTES, end - _UPDATE_BYTES))
            prefetch_row(task, task["out"], upcoming.row, to_write=True)
            _apply(task, Struct(_Update, address), factor)


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _scatter_add)}
