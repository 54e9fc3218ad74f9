"""Decides where a call's results lie in memory, and binds its kernel. Done once for each layout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from softmaxx.core import iteration as rows
from softmaxx.cpu.runtime import threads
from softmaxx.cpu.tiling import rows as calls
from softmaxx.frameworks import Axis, Op, Result, Role, Shape, shapes
from softmaxx.frameworks.shapes import Geometry

MOST_REMEMBERED = 4096


class Array(NamedTuple):
    name: str
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype

    @property
    def steps(self) -> Shape:
        """The strides in elements."""
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @property
    def outline(self) -> shapes.Input:
        return shapes.Input(self.name, self.shape, type_name(self.dtype))


class Binding(NamedTuple):
    """`run` takes the inputs, then an array for each of the results. It is None if there is nothing to add up."""

    run: Callable[..., None] | None
    results: list[Array]


@functools.lru_cache(maxsize=64)  # NumPy takes a microsecond to say
def type_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.name in shapes.REALS else str(dtype)


def c_strides(shape: Shape, dtype: np.dtype) -> Shape:
    return tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))


def result_strides(geometry: Geometry, result: Result, x_strides: Shape, keepdims: bool) -> Shape:
    """In elements. Results are dense, with their axes in the same order in memory as x's."""
    shape = geometry.shape_of(result, keepdims=True)
    strides, step = [0] * len(shape), 1
    padded = (0,) * (len(shape) - len(x_strides)) + tuple(x_strides)
    padded = (0,) * len(shape) if result.extent == "lists" else padded
    for axis in sorted(reversed(range(len(shape))), key=lambda i: rows.nearness(padded[i])):
        strides[axis], step = step, step * shape[axis]
    dropped = geometry.axes if result.extent == "rows" and not keepdims else ()
    return tuple(each for i, each in enumerate(strides) if i not in dropped)


def _spread(array: Array, aligned: Shape) -> Shape:
    """The strides against x's shape, which are 0 where the array broadcasts."""
    spanning = iter(stride for size, stride in zip(array.shape, array.strides, strict=True) if size != 1)
    return tuple(0 if size == 1 else next(spanning) for size in aligned)


def _argument(op: Op, array: Array, aligned: Shape, geometry: Geometry) -> rows.Argument:
    strides = _spread(array, aligned)
    if array.shape == geometry.shape == aligned:  # keeps the strides of lone axes, which tell how it was sliced
        strides = array.strides
    if op.role(array.name) is Role.SEED:  # never followed: they tell a kernel each entry's place in C order
        strides = c_strides(geometry.shape, array.dtype)
    per_row = op.role(array.name) in (Role.PER_ROW, Role.LABELS, Role.LISTS)
    return rows.Argument(array.name, array.dtype, strides, per_row)


def _place(geometry: Geometry, result: Result, x_strides: Shape, keepdims: bool) -> tuple[Array, rows.Argument]:
    dtype = np.dtype(geometry.dtype_of(result))
    strides = tuple(each * dtype.itemsize for each in result_strides(geometry, result, x_strides, keepdims))
    array = Array(result.name, geometry.shape_of(result, keepdims), strides, dtype)
    return array, _result_argument(geometry, result, array)


def _result_argument(geometry: Geometry, result: Result, array: Array) -> rows.Argument:
    strides = array.strides
    if result.extent in ("rows", "total"):
        strides = _spread(array, geometry.row_shape if result.extent == "rows" else (1,) * len(geometry.shape))
    return rows.Argument(result.name, array.dtype, strides, result.extent != "entries", result.is_scratch)


def bind(
    op: Op,
    arrays: Sequence[Array],
    axis: Axis,
    dtype: str | None,
    keepdims: bool,
    default_float: str,
    bind_kernel: Callable[..., Callable[..., None]],
) -> Binding | None:
    """The last array may be "out", which is then the first result. Returns None if it must be filled by a copy."""
    inputs = [array for array in arrays if array.name != "out"]
    outlines = [array.outline for array in inputs]
    geometry = shapes.measure(op, outlines, axis, dtype, default_float)
    aligned = shapes.align(op, outlines, geometry)
    arguments = [_argument(op, array, shape, geometry) for array, shape in zip(inputs, aligned, strict=True)]
    placed = [_place(geometry, result, inputs[0].strides, keepdims) for result in op.results]
    results, arguments = [array for array, _ in placed], arguments + [argument for _, argument in placed]
    layout = _layout(op, geometry, arguments)
    if len(arrays) > len(inputs):
        results[0] = out = arrays[-1]
        check_out(out, geometry, op.results[0])
        arguments[len(inputs)] = _result_argument(geometry, op.results[0], out)
        natural, layout = layout, _layout(op, geometry, arguments)
        if geometry.axes and [size for size, _ in layout.reduced] != [size for size, _ in natural.reduced]:
            return None  # these fix the order of a row's sum, which `out` must not change

    run = None if 0 in geometry.shape else bind_kernel(op.kernel, np.dtype(geometry.work_dtype), layout, arguments)
    return Binding(run, results)


def bind_on_cpu(crew: threads.ThreadConfig, op: Op, *call: Any) -> Binding | None:
    """As `bind`, but `run` finds its own memory for a scratch result."""
    binding = bind(op, *call, bind_kernel=functools.partial(calls.bind, threads=crew))  # type: ignore[misc]
    if binding is None or not op.results[-1].is_scratch:
        return binding
    run, (*results, scratch) = binding
    return Binding(run and functools.partial(_run_with_scratch, run, math.prod(scratch.shape), scratch.dtype), results)


def _run_with_scratch(run: Callable[..., None], size: int, dtype: np.dtype, *operands: Any) -> None:
    run(*operands, np.empty(size, dtype))


def _layout(op: Op, geometry: Geometry, arguments: Sequence[rows.Argument]) -> rows.Layout:
    strides = [each.strides for each in arguments]
    if op.kernel.is_elementwise:
        return rows.flat(geometry.shape, strides)
    return rows.arrange(geometry.shape, geometry.axes, strides, op.kernel.longest_packed)


def check_out(out: Array, geometry: Geometry, result: Result) -> None:
    shapes.check_out(out.shape, type_name(out.dtype), geometry, result)
    if 0 not in out.shape and overlaps_itself(out.shape, out.strides, out.dtype.itemsize):
        raise ValueError(f"out has strides of {out.strides} bytes, so its entries share memory; pass a fresh array")


def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    dimensions = sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    extent, nested = itemsize, True
    for stride, size in dimensions:
        nested &= stride >= extent
        extent += stride * (size - 1)
    if nested or extent < itemsize * math.prod(shape):
        return not nested
    offsets = functools.reduce(np.add.outer, (stride * np.arange(size) for stride, size in dimensions))
    return bool((np.diff(np.sort(offsets, axis=None)) < itemsize).any())
