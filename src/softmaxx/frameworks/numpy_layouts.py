"""Checks the shapes and types of a call, and decides where its results go. Done once for each layout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from softmaxx.cpu import calls, rows
from softmaxx.frameworks import Axis, Op
from softmaxx.frameworks.numpy_buffers import allocator
from softmaxx.frameworks.numpy_inputs import check_real, float_type, work_type

Shape = tuple[int, ...]
Description = tuple[str, Shape, Shape, np.dtype]  # an array's name, shape, strides and type


Key = tuple[Any, ...]  # op, axis, dtype, keepdims, thread count; then the description of each input and any "out"


UNCONVERTED = ("", (), (), np.dtype(object))  # describes an input that is no plain array of numbers yet


# (run, allocate). `run` takes the arrays that were described and returns the results. It is None if they will not
# do as they are: an input needs converting, or `out` must be filled by a copy. If there is an `allocate`, `run`
# instead takes one more array, from it, and fills that.
Prepared = tuple[Any, Callable[[], np.ndarray] | None]

PREPARED: dict[Key, Prepared] = {}


def prepare(key: Key) -> Prepared:
    """Remembers its answers in PREPARED, where a caller in a hurry can look first."""
    prepared = PREPARED.get(key)
    if prepared is None:
        if len(PREPARED) >= 4096:
            PREPARED.clear()
        op, axis, dtype, keepdims = key[:4]
        arrays = [key[start : start + 4] for start in range(5, len(key), 4)]
        prepared = PREPARED[key] = _prepare(op, axis, dtype, keepdims, arrays)
    return prepared


def _prepare(op: Op, axis: Axis, dtype: np.dtype | None, keepdims: bool, arrays: Sequence[Description]) -> Prepared:
    inputs = [array for array in arrays if array[0] != "out"]
    if any(array[3].hasobject for array in inputs):
        return None, None
    shape = _common_shape(op, inputs)
    axes = _axes(axis, shape)
    arguments = [_argument(op, array, shape, axes) for array in inputs]
    dtype = float_type(arguments[0].dtype) if dtype is None else dtype

    order = sorted(reversed(range(len(shape))), key=lambda i: rows.nearness(arguments[0].strides[i]))
    allocators = []
    if op.writes_elements:
        if any(shape[i] == 0 for i in axes):
            raise ValueError(f"x has shape {shape}, so its rows along axis={axis} are empty; a row needs an entry")
        strides = _dense_strides(shape, order, dtype)
        arguments.append(calls.Argument("out", dtype, strides, False))
        allocators.append(allocator(shape, dtype, strides))
    for name, _ in op.row_results:
        row_shape = tuple(1 if i in axes else size for i, size in enumerate(shape))
        strides = tuple(0 if i in axes else stride for i, stride in enumerate(_dense_strides(row_shape, order, dtype)))
        arguments.append(calls.Argument(name, dtype, strides, True))
        shown = [i for i in range(len(shape)) if keepdims or i not in axes]
        allocators.append(allocator(tuple(row_shape[i] for i in shown), dtype, tuple(strides[i] for i in shown)))

    has_out = len(arrays) > len(inputs)
    if has_out:
        _, out_shape, out_strides, out_dtype = arrays[-1]
        _check_out(out_shape, out_strides, out_dtype, shape, dtype)
        segment_sizes = _segment_sizes(shape, axes, arguments)
        arguments[len(inputs)] = calls.Argument("out", out_dtype, out_strides, False)
        if _segment_sizes(shape, axes, arguments) != segment_sizes:
            return None, None
    sources = [each.dtype for each in arguments if each.name in ("x", *op.matching_inputs)]
    compute = np.dtype(np.float64) if op.computes_in_float64 else work_type(dtype, *sources)
    run = (
        functools.partial(_fill_empty_rows, op)
        if 0 in shape
        else calls.bind(op.kernel, compute, _layout(shape, axes, arguments), arguments)
    )
    gives_scalar = not shape or (bool(op.row_results) and not keepdims and len(axes) == len(shape))
    if len(allocators) == 1 and not has_out and not gives_scalar:
        return run, allocators[0]
    return functools.partial(_run_for_results, run, allocators[has_out:], has_out), None


def _run_for_results(run: Callable[..., None], allocators: Sequence[Any], has_out: bool, *arrays: np.ndarray) -> Any:
    fresh = [allocate() for allocate in allocators]
    run(*arrays, *fresh)
    results = [arrays[-1]] * has_out + [result if result.ndim else result[()] for result in fresh]
    return tuple(results) if len(results) > 1 else results[0]


def _fill_empty_rows(op: Op, *arrays: np.ndarray) -> None:
    for (_, value), result in zip(reversed(op.row_results), reversed(arrays), strict=False):
        result.fill(value)


def _layout(shape: Shape, axes: Shape, arguments: Sequence[calls.Argument]) -> rows.Layout:
    return rows.arrange(shape, axes, [each.strides for each in arguments])


def _segment_sizes(shape: Shape, axes: Shape, arguments: Sequence[calls.Argument]) -> list[int]:
    """These fix the order of a row's sum, which `out` must not change."""
    return [size for size, _ in _layout(shape, axes, arguments).reduced]


def _common_shape(op: Op, inputs: Sequence[Description]) -> Shape:
    common = inputs[0][1]
    for name, shape, _, _ in inputs:
        if name in op.widening_inputs:
            try:
                common = np.broadcast_shapes(common, shape)
            except ValueError:
                raise ValueError(f"{name} has shape {shape}, which does not broadcast with x's {common}") from None
    return common


def _axes(axis: Axis, shape: Shape) -> Shape:
    if axis is None or (not shape and axis in (0, -1)):  # a scalar is a row of one
        return tuple(range(len(shape)))
    for each in axis if isinstance(axis, tuple) else (axis,):
        if not -len(shape) <= each < len(shape):  # NumPy's own check overflows on a huge one
            raise np.exceptions.AxisError(each, len(shape))
    return normalize_axis_tuple(axis, len(shape), "axis")


def _argument(op: Op, array: Description, common: Shape, axes: Shape) -> calls.Argument:
    name, shape, strides, dtype = array
    check_real(name, dtype)
    if name == "where" and dtype != np.bool_:
        raise TypeError(f"where has dtype {dtype}; pass booleans, such as `where=mask != 0`, or add it as `bias`")
    if name in op.row_inputs and shape:
        without = tuple(size for i, size in enumerate(common) if i not in axes)
        with_ones = tuple(1 if i in axes else size for i, size in enumerate(common))
        if shape == without:
            remaining = iter(strides)
            shape, strides = with_ones, tuple(0 if i in axes else next(remaining) for i in range(len(common)))
        elif len(shape) != len(common) or any(
            size not in (1, full) for size, full in zip(shape, with_ones, strict=True)
        ):
            raise ValueError(
                f"{name} has shape {shape}; pass a scalar, or one per row in shape {without} or {with_ones}"
            )
    if name in op.matching_inputs and shape != common:
        raise ValueError(f"{name} has shape {shape}; it needs that of the first argument, {common}")
    missing = len(common) - len(shape)
    if missing < 0 or any(size not in (1, full) for size, full in zip(shape, common[missing:], strict=True)):
        raise ValueError(f"{name} has shape {shape}, which does not broadcast to x's {common}")
    sizes = zip(shape, common[missing:], strides, strict=True)
    broadcast = (0,) * missing + tuple(stride if size == full else 0 for size, full, stride in sizes)
    return calls.Argument(name, dtype, broadcast, name in op.row_inputs)


def _dense_strides(shape: Shape, innermost_first: Sequence[int], dtype: np.dtype) -> Shape:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in innermost_first:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _check_out(shape: Shape, strides: Shape, dtype: np.dtype, wanted_shape: Shape, wanted_dtype: np.dtype) -> None:
    if shape != wanted_shape:
        raise ValueError(f"out has shape {shape}; it needs the result's, {wanted_shape}")
    if dtype.name != wanted_dtype.name:
        raise TypeError(f"out has dtype {dtype}; it needs the result's, {wanted_dtype}, which `dtype=` can change")
    if 0 not in shape and _overlaps_itself(shape, strides, dtype.itemsize):
        raise ValueError(f"out has strides {strides}, so its entries share memory; pass a fresh array")


def _overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    dimensions = sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    extent, nested = itemsize, True
    for stride, size in dimensions:
        nested &= stride >= extent
        extent += stride * (size - 1)
    if nested or extent < itemsize * math.prod(shape):
        return not nested
    offsets = functools.reduce(np.add.outer, (stride * np.arange(size) for stride, size in dimensions))
    return bool((np.diff(np.sort(offsets, axis=None)) < itemsize).any())
