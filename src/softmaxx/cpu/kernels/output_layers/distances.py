"""Squared distances, summed from differences. |x|**2 + |c|**2 - 2 * x @ c would cancel for near points.

As in a matrix product, the centres are first packed into panels that have a lane for each centre.
"""

from softmaxx.cpu.compiler.control import Exports, Variable, for_range, when
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.memory import Struct, load, store
from softmaxx.cpu.compiler.values import I64, Value, constant, minimum, vector
from softmaxx.cpu.runtime.structs import Arguments
from softmaxx.cpu.runtime.workspaces import allocate, free
from softmaxx.cpu.tiling.tasks import Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant

_PANEL_VECTORS = 2
_BLOCK_POINTS = 64  # these stay cached while the panels pass


def _panel_column(task: Task, panels: Value, first_center: Value, column: Value) -> Value:
    """The address of one coordinate of the centres in a panel."""
    return panels + (first_center * task["x"].shape[1] + column * (_PANEL_VECTORS * task.lanes)) * task.dtype.itemsize


def _pack_centers(task: Task) -> None:
    centers, width = task["centers"], _PANEL_VECTORS * task.lanes
    count, depth = centers.shape
    panels = allocate(task.arguments, (count + width) * depth * task.dtype.itemsize)
    task.arguments.set(from_prologue=panels)
    with when(panels != 0):
        for first in for_range(0, count, width):
            rows = minimum(first + vector(range(width), I64), count - 1)
            for column in for_range(0, depth):
                store(_panel_column(task, panels, first, column), centers.take(rows, column).to(task.dtype))


def _tile(task: Task, panels: Value, points: list[Value], first_center: Value) -> None:
    """A few points against one panel, with the sums in registers."""
    x, out, width = task["x"], task["out"], _PANEL_VECTORS * task.lanes
    totals = [Variable(constant(0, task.dtype, width)) for _ in points]
    rows = [x.row(point) for point in points]
    for column in for_range(0, x.shape[1]):
        centers = load(_panel_column(task, panels, first_center, column), task.dtype, width)
        for row, total in zip(rows, totals, strict=True):
            difference = centers - row[column].to(task.dtype)
            total.value = fma(difference, difference, total.value)
    for i in range(_PANEL_VECTORS):
        center = first_center + i * task.lanes
        count = minimum(task.lanes, out.shape[1] - center)
        with when(count > 0):
            for point, total in zip(points, totals, strict=True):
                out.store(point, center, value=total.value.split(_PANEL_VECTORS)[i], count=count)


def _distances(task: Task) -> None:
    panels, (start, stop) = task.arguments.from_prologue, task.span(task["x"].shape[0])
    height = emit.isa.registers // (2 * _PANEL_VECTORS)  # the sums take half of the registers
    with when(panels != 0):
        for block in for_range(start, stop, _BLOCK_POINTS):
            for center in for_range(0, task["centers"].shape[0], _PANEL_VECTORS * task.lanes):
                for point in for_range(block, minimum(stop, block + _BLOCK_POINTS), height):
                    _tile(task, panels, [minimum(point + i, stop - 1) for i in range(height)], center)


def exports(variant: MatrixVariant) -> Exports:
    def prologue(arguments: Value, workspace: Value) -> None:
        _pack_centers(Task(variant, arguments, 0, workspace))

    def epilogue(arguments: Value, workspace: Value) -> None:
        panels = Struct(Arguments, arguments).from_prologue
        with when(panels != 0):
            free(Struct(Arguments, arguments), panels)

    return {"prologue": prologue, "run_task": task_function(variant, _distances), "epilogue": epilogue}
