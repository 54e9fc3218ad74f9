"""Dot products with chosen rows of a large matrix, and weighted sums of such rows."""

import math

from softmaxx.core.kernels import GatherDot
from softmaxx.cpu.compiler.control import Exports, Variable, for_range, when
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.memory import prefetch
from softmaxx.cpu.compiler.values import constant, maximum, minimum, where
from softmaxx.cpu.kernels.output_layers.matrix_rows import (
    PREFETCH_DISTANCE,
    as_id,
    dot,
    for_chunks,
    has_row,
    prefetch_row,
)
from softmaxx.cpu.tiling.tasks import Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant


def _gather_dot(task: Task) -> None:
    """The rows are rarely cached, so each is prefetched well before its use."""
    matrix, ids = task["matrix"], task["ids"]
    start, stop = task.span(ids.shape[1])
    ahead = 1 + constant(PREFETCH_DISTANCE) // maximum(1, ids.shape[0])
    for n in for_range(start, stop):
        for k in for_range(0, ids.shape[0]):
            row, upcoming = as_id(ids[k, n]), as_id(ids[k, minimum(n + ahead, stop - 1)])
            with when(has_row(matrix, upcoming)):
                prefetch_row(task, matrix, upcoming)
                if task.has("bias"):
                    prefetch(task["bias"].address_of(upcoming))
            score = Variable(where(row < 0, constant(-math.inf, task.dtype), math.nan))
            with when(has_row(matrix, row)):
                score.value = dot(task, row, n)
                if task.has("bias"):
                    score.value += task["bias"][row].to(task.dtype)
            task["scores"][k, n] = score.value


def _gather_sum(task: Task) -> None:
    """It follows a GatherDot of the same rows, so they need no prefetching."""
    matrix, ids = task["matrix"], task["ids"]
    for n in for_range(*task.span(ids.shape[1])):
        for chunk in for_chunks(task):
            totals = [Variable(constant(0, task.dtype, task.lanes)) for _ in chunk]
            for k in for_range(0, ids.shape[0]):
                row, scale = as_id(ids[k, n]), task["x"][k, n].to(task.dtype)
                with when(has_row(matrix, row)):
                    for (column, count), total in zip(chunk, totals, strict=True):
                        total.value = fma(matrix.load(row, column, count=count).to(task.dtype), scale, total.value)
            for (column, count), total in zip(chunk, totals, strict=True):
                task["out"].store(n, column, value=total.value, count=count)


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _gather_dot if isinstance(variant.kernel, GatherDot) else _gather_sum)}
