"""Decides where a call's results lie in memory, and how its kernel walks the operands."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from softmaxx.core import iteration, shapes
from softmaxx.core.dtypes import dtype_name, numpy_dtype
from softmaxx.core.iteration import Argument, ArrayLayout, Layout
from softmaxx.core.op import Call, Op, Result, Role
from softmaxx.core.shapes import Geometry, Spec
from softmaxx.core.types import Shape


class Placement(NamedTuple):
    results: list[ArrayLayout]
    is_empty: bool  # there is nothing to compute, and any results are constants
    rows: tuple[np.dtype, Layout, list[Argument]] | None  # what binds a kernel on rows


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))


def result_strides(geometry: Geometry, result: Result, x_strides: Shape, keepdims: bool) -> Shape:
    """In elements. Results are dense, and those of an op on rows have their axes in the same order in memory as x."""
    shape = geometry.shape_of(result, keepdims=True)
    if result.follows_x:
        x_strides = (*x_strides[:-1], 1)
    elif result.shape not in ("entries", "rows"):
        return c_strides(shape, 1)
    strides, step = [0] * len(shape), 1
    padded = (0,) * (len(shape) - len(x_strides)) + tuple(x_strides)
    for axis in sorted(reversed(range(len(shape))), key=lambda i: iteration.nearness(padded[i])):
        strides[axis], step = step, step * shape[axis]
    dropped = geometry.axes if result.shape == "rows" and not keepdims else ()
    return tuple(each for i, each in enumerate(strides) if i not in dropped)


def place(call: Call, arrays: Sequence[ArrayLayout], default_float: str) -> Placement | None:
    """The last array may be "out", which is then the first result. Returns None if it must be filled by a copy."""
    op, inputs = call.op, [array for array in arrays if array.name != "out"]
    specs = [Spec(each.name, each.shape, dtype_name(each.dtype)) for each in inputs]
    geometry = shapes.infer(call, specs, default_float)
    aligned = shapes.align(op, specs, geometry)
    results = fresh = [_fresh(geometry, result, inputs[0].strides, call.keepdims) for result in op.results]
    if len(arrays) > len(inputs):
        check_out(arrays[-1], geometry, op.results[0])
        results = [arrays[-1], *fresh[1:]]
    if op.is_on_matrices:
        return Placement(results, all(0 in each.shape for each in results), None)

    of_inputs = [_input_argument(op, array, shape, geometry) for array, shape in zip(inputs, aligned, strict=True)]

    def walk(outputs: list[ArrayLayout]) -> tuple[Layout, list[Argument]]:
        arguments = of_inputs + [_result_argument(geometry, *pair) for pair in zip(op.results, outputs, strict=True)]
        return _loops(op, geometry, arguments)

    layout, arguments = walk(results)
    if results is not fresh and geometry.axes:
        natural = walk(fresh)[0]
        if [size for size, _ in layout.reduced] != [size for size, _ in natural.reduced]:
            return None  # these fix the order of a row's sum, which `out` must not change
    return Placement(results, 0 in geometry.shape, (np.dtype(geometry.compute_dtype), layout, arguments))


def _fresh(geometry: Geometry, result: Result, x_strides: Shape, keepdims: bool) -> ArrayLayout:
    dtype = numpy_dtype(geometry.dtype_of(result))
    strides = tuple(each * dtype.itemsize for each in result_strides(geometry, result, x_strides, keepdims))
    return ArrayLayout(result.name, geometry.shape_of(result, keepdims), strides, dtype)


def _broadcast_strides(array: ArrayLayout, aligned: Shape) -> Shape:
    spanning = iter(stride for size, stride in zip(array.shape, array.strides, strict=True) if size != 1)
    return tuple(0 if size == 1 else next(spanning) for size in aligned)


def _input_argument(op: Op, array: ArrayLayout, aligned: Shape, geometry: Geometry) -> Argument:
    role, strides = op.role(array.name), _broadcast_strides(array, aligned)
    if array.shape == geometry.shape == aligned:  # keeps the strides of lone axes, which tell how it was sliced
        strides = array.strides
    if role is Role.SEED:  # never followed: they tell a kernel each entry's place in C order
        strides = c_strides(geometry.shape, array.dtype.itemsize)
    if role is Role.BOUNDS:
        strides = (array.strides[0], 0)
    is_per_row = role in (Role.PER_ROW, Role.LABELS, Role.LISTS, Role.ROW_DATA, Role.BOUNDS)
    return Argument(array.name, array.dtype, strides, is_per_row)


def _result_argument(geometry: Geometry, result: Result, array: ArrayLayout) -> Argument:
    strides = array.strides
    if result.shape in ("rows", "total"):
        strides = _broadcast_strides(
            array, geometry.row_shape if result.shape == "rows" else (1,) * len(geometry.shape)
        )
    return Argument(result.name, array.dtype, strides, result.shape != "entries", result.is_scratch)


def _loops(op: Op, geometry: Geometry, arguments: list[Argument]) -> tuple[Layout, list[Argument]]:
    assert op.kernel is not None
    if "groups" in geometry.sizes:  # axis 0 becomes two: one of groups, and one of the entries in them
        arguments = [
            each._replace(strides=(each.strides[1], *((each.strides[0], 0) if each.per_row else (0, each.strides[0]))))
            for each in arguments
        ]
        shape = geometry.shape[1], geometry.sizes["groups"], geometry.shape[0]
        return iteration.ragged(shape, [each.strides for each in arguments]), arguments
    strides = [each.strides for each in arguments]
    if op.kernel.is_elementwise:
        return iteration.flat(geometry.shape, strides), arguments
    return iteration.arrange(geometry.shape, geometry.axes, strides, op.kernel.longest_packed), arguments


def check_out(out: ArrayLayout, geometry: Geometry, result: Result) -> None:
    shapes.check_out(out.shape, dtype_name(out.dtype), geometry, result)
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
