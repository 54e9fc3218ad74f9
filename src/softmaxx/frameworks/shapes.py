"""Checks the shapes and types of a call, and works out those of its results. Types go by NumPy's names."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.exceptions import AxisError

from softmaxx.frameworks import Axis, Op, Result, Role, Shape

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
REALS = (*FLOATS, *INTEGERS, "bool")


class Input(NamedTuple):
    name: str
    shape: Shape
    dtype: str


class Geometry(NamedTuple):
    shape: Shape  # of x, widened by any input that may do so
    axes: Shape
    dtype: str  # of results other than losses
    loss_dtype: str
    work_dtype: str
    list_length: int

    @property
    def row_shape(self) -> Shape:
        return tuple(1 if i in self.axes else size for i, size in enumerate(self.shape))

    @property
    def batch_shape(self) -> Shape:
        return tuple(size for i, size in enumerate(self.shape) if i not in self.axes)

    def shape_of(self, result: Result, keepdims: bool) -> Shape:
        if result.extent == "rows":
            return self.row_shape if keepdims else self.batch_shape
        if result.extent == "lists":
            return (*self.shape[:-1], self.list_length)
        return self.shape if result.extent == "entries" else ()

    def dtype_of(self, result: Result) -> str:
        if result.is_wide:
            return "float64"
        return "int64" if result.is_index else self.loss_dtype if result.is_loss else self.dtype


def check_real(name: str, dtype: str) -> None:
    if dtype not in REALS:
        raise TypeError(f"{name} has dtype {dtype}; pass integers, booleans or one of {', '.join(FLOATS)}")


def check_ids(name: str, ids: np.ndarray, classes: int, ignored: int | None = None) -> None:
    """That they are integers from 0 up to `classes`, or `ignored`."""
    if ids.dtype.kind not in "biu" and ids.size:
        raise TypeError(f"{name} has dtype {ids.dtype}; pass integers")
    if not ids.size or (ids.min() >= 0 and int(ids.max()) < classes):
        return
    values = ids.astype(np.float64)
    is_bad = ((values < 0) | (values >= classes)) & (values != ignored)
    if is_bad.any():
        index = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
        mend = f"labels for {classes} classes run from 0 to {classes - 1}"
        mend += "" if ignored is None else f", and {ignored} leaves a row out"
        raise ValueError(f"{name} is {ids[index]} at index {index}; {mend}")


def work_type(*dtypes: str) -> str:
    return "float32" if all(dtype in FLOATS[:3] for dtype in dtypes) else "float64"


def is_extreme(number: float) -> bool:
    """Whether a factor is too near the ends of float32's range, or beyond them, to compute with in that type."""
    return 0 < abs(number) < 1e-30 or 1e30 < abs(number) < math.inf


def measure(op: Op, inputs: Sequence[Input], axis: Axis, dtype: str | None, default_float: str) -> Geometry:
    """`default_float` is the result's type for integers."""
    shape, x_dtype = inputs[0].shape, inputs[0].dtype
    for name, own, _ in inputs:
        if op.role(name) is Role.WIDENING:
            shape = _widened(name, own, shape)
    dtype = dtype or (x_dtype if x_dtype in FLOATS else default_float)
    peers = [each.dtype for each in inputs if op.role(each.name) is Role.MATCHING]
    loss_dtype = work_type(dtype, *(peer if peer in FLOATS else default_float for peer in peers))
    work_dtype = "float64" if op.computes_in_float64 else work_type(dtype, x_dtype, *peers)
    lengths = [each.shape[-1] for each in inputs if op.role(each.name) is Role.LISTS]
    return Geometry(shape, resolve_axes(axis, shape), dtype, loss_dtype, work_dtype, lengths[0] if lengths else 0)


def _widened(name: str, own: Shape, common: Shape) -> Shape:
    rank = max(len(own), len(common))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (own, common)), strict=True))
    if any(size != 1 and other != 1 and size != other for size, other in pairs):
        raise ValueError(f"{name} has shape {own}, which does not broadcast with x's {common}")
    return tuple(other if size == 1 else size for size, other in pairs)


def resolve_axes(axis: Axis, shape: Shape) -> Shape:
    if axis is None or (not shape and axis in (0, -1, (0,), (-1,))):  # a scalar is a row of one
        return tuple(range(len(shape)))
    given = axis if isinstance(axis, tuple) else (axis,)
    for each in given:
        if not -len(shape) <= each < len(shape):
            raise AxisError(each, len(shape))
    axes = tuple(each % len(shape) for each in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis is {axis}, in which one is repeated")
    return axes


def align(op: Op, inputs: Sequence[Input], geometry: Geometry) -> list[Shape]:
    """Each input's shape with ones put in, so that it broadcasts to x's. Raises if the call makes no sense."""
    for name, _, dtype in inputs:
        check_real(op.x_name if name == "x" else name, dtype)
        if name == "where" and dtype != "bool":
            raise TypeError(f"where has dtype {dtype}; pass booleans, such as `where=mask != 0`")
    if any(geometry.shape[i] == 0 for i in geometry.axes) and any(each.empty is None for each in op.results):
        axes = ", ".join(map(str, geometry.axes))
        raise ValueError(f"{op.x_name} has shape {geometry.shape}, so its rows along axis {axes} are empty")
    return [_ALIGNERS[op.role(each.name)](op, each, geometry) for each in inputs]


def _fits(shape: Shape, full_shape: Shape) -> bool:
    return len(shape) == len(full_shape) and all(
        size in (full, 1) for size, full in zip(shape, full_shape, strict=True)
    )


def _broadcast(op: Op, given: Input, geometry: Geometry) -> Shape:
    aligned = (1,) * (len(geometry.shape) - len(given.shape)) + given.shape
    if not _fits(aligned, geometry.shape):
        raise ValueError(
            f"{given.name} has shape {given.shape}, which does not broadcast to that of {op.x_name}, {geometry.shape}"
        )
    return aligned


def _matching(op: Op, given: Input, geometry: Geometry) -> Shape:
    if given.shape != geometry.shape:
        raise ValueError(f"{given.name} has shape {given.shape}; it needs that of {op.x_name}, {geometry.shape}")
    return given.shape


def _probabilities(op: Op, given: Input, geometry: Geometry) -> Shape:
    if given.shape != geometry.shape or given.dtype not in FLOATS:
        mend = f"pass integer labels in shape {geometry.batch_shape}, or float probabilities in shape {geometry.shape}"
        raise ValueError(f"{given.name} has shape {given.shape} and dtype {given.dtype}; {mend}")
    return given.shape


def _labels(op: Op, given: Input, geometry: Geometry) -> Shape:
    mend = f"pass integer labels in shape {geometry.batch_shape}"
    if given.shape not in (geometry.batch_shape, geometry.row_shape):
        raise ValueError(f"{given.name} has shape {given.shape}; {mend}")
    if given.dtype in FLOATS and 0 not in given.shape:
        raise TypeError(f"{given.name} has dtype {given.dtype}; {mend}")
    return geometry.row_shape


def _per_row(op: Op, given: Input, geometry: Geometry) -> Shape:
    if not given.shape:
        return (1,) * len(geometry.shape)
    if given.shape == geometry.batch_shape:
        return geometry.row_shape
    if not _fits(given.shape, geometry.row_shape):
        choices = f"{geometry.batch_shape} or {geometry.row_shape}"
        raise ValueError(f"{given.name} has shape {given.shape}; pass a scalar, or one per row in shape {choices}")
    return given.shape


def _per_class(op: Op, given: Input, geometry: Geometry) -> Shape:
    wanted = tuple(geometry.shape[i] for i in geometry.axes)
    aligned = tuple(size if i in geometry.axes else 1 for i, size in enumerate(geometry.shape))
    if given.shape not in (wanted, aligned):
        raise ValueError(f"{given.name} has shape {given.shape}; pass one number for each class, in shape {wanted}")
    return aligned


def _lists(op: Op, given: Input, geometry: Geometry) -> Shape:
    return (1,) * (len(geometry.shape) - len(given.shape)) + given.shape


_ALIGNERS = {
    Role.LISTS: _lists,
    Role.BROADCAST: _broadcast,
    Role.SEED: _broadcast,
    Role.WIDENING: _broadcast,
    Role.MATCHING: _matching,
    Role.PROBABILITIES: _probabilities,
    Role.PER_ROW: _per_row,
    Role.LABELS: _labels,
    Role.PER_CLASS: _per_class,
}


def check_out(shape: Shape, dtype: str, geometry: Geometry, result: Result) -> None:
    if shape != geometry.shape_of(result, keepdims=False):
        raise ValueError(f"out has shape {shape}; it needs the result's, {geometry.shape_of(result, keepdims=False)}")
    if dtype != geometry.dtype:
        raise TypeError(f"out has dtype {dtype}; it needs the result's, {geometry.dtype}")
