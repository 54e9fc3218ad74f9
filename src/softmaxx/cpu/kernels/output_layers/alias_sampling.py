"""Draws from Walker's alias table: first a bucket, then a coin between its own number and its alias."""

from softmaxx.core import splitmix
from softmaxx.cpu.compiler.control import Exports, Variable, for_vectors, when
from softmaxx.cpu.compiler.values import F64, I64, constant, minimum, vector, where
from softmaxx.cpu.tiling.tasks import Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant


def _draw(task: Task) -> None:
    seed, ids, buckets = task["x"][()].to(F64), task["ids"], task["chances"].shape[0]
    size = ids.shape[0] * ids.shape[1]
    for index, count in for_vectors(*task.span(size), task.lanes):
        places, drawn = index + vector(range(task.lanes), I64), Variable(constant(-1, I64, task.lanes))
        with when(buckets > 0):
            bucket = minimum((splitmix.uniforms(seed, places, I64, F64) * buckets.to(F64)).to(I64), buckets - 1)
            keeps = splitmix.uniforms(seed, size + places, I64, F64) < task["chances"].take(bucket).to(F64)
            drawn.value = where(keeps, bucket, task["aliases"].take(bucket).to(I64))
        ids.store(0, index, value=drawn.value, count=count)  # the rows are contiguous, so this runs on into the next


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _draw)}
