"""Runs an op's formula on any backend, and holds what a formula may use."""

import math
from collections.abc import Sequence
from typing import Any, cast

from softmaxx.backends.base import Backend
from softmaxx.core import shapes
from softmaxx.core.dtypes import is_extreme
from softmaxx.core.op import Call, Op, Role
from softmaxx.core.shapes import Geometry, Spec
from softmaxx.core.types import Array, Operand, Operands, Shape

_KEEP_THEIR_TYPE = Role.LISTS, Role.ROW_DATA, Role.SEED, Role.BOUNDS


class Context:
    """The first argument of the formula of an op on matrices, whose operands come as they were given."""

    def __init__(self, backend: Backend[Any], options: Any = None) -> None:
        self.backend, self.xp, self.options = backend, backend.xp, options


class Rows(Context):
    """The same for an op on rows, with reductions along the call's axes.

    The operands are Python floats, or have x's rank and the type to compute in. Results for each row keep that rank.
    """

    def __init__(self, backend: Backend[Any], geometry: Geometry, options: Any = None) -> None:
        super().__init__(backend, options)
        self.axes, self.loss_dtype = geometry.axes, geometry.loss_dtype

    def apply(self, op: Op, x: Array, operands: Operands) -> Any:
        """Another op, on the same rows."""
        return self.backend.apply(op, x, operands, self.axes, keepdims=True)

    def sum(self, values: Array) -> Array:
        return self.xp.sum(values, axis=self.axes, keepdims=True) if self.axes else values

    def max(self, values: Array) -> Array:
        return self.backend.amax(values, self.axes) if self.axes else values

    def broadcast(self, per_row: Array) -> Array:
        """A number for each row, in a form that broadcasts against the entries."""
        return per_row

    def ones(self, values: Array) -> Array:
        """A 1 for each row."""
        return self.xp.ones_like(values[tuple(slice(1) if i in self.axes else slice(None) for i in range(values.ndim))])

    def columns(self, values: Array) -> Array:
        """Each entry's place along the one axis."""
        shape = [size if i in self.axes else 1 for i, size in enumerate(values.shape)]
        return self.backend.arange(values.shape[self.axes[0]], values).reshape(shape)


class Groups(Rows):
    """Ragged rows along axis 0."""

    def __init__(self, backend: Backend[Any], geometry: Geometry, bounds: Array, x: Array) -> None:
        super().__init__(backend, geometry)
        self.ids, self.count = backend.searchsorted(bounds[1:], backend.arange(x.shape[0], x)), bounds.shape[0] - 1

    def sum(self, values: Array) -> Array:
        return self.backend.segment_sum(values, self.ids, self.count)

    def max(self, values: Array) -> Array:
        return self.backend.segment_max(values, self.ids, self.count)

    def broadcast(self, per_row: Array) -> Array:
        return self.backend.take_rows(per_row, self.ids)


def specs_of(backend: Backend[Any], call: Call, values: Sequence[Operand]) -> list[Spec]:
    return [
        Spec(name, (), "float64")
        if type(value) is float
        else Spec(name, backend.shape_of(value), backend.dtype_of(value))
        for name, value in zip(call.names, values, strict=True)
    ]


def geometry_of(backend: Backend[Any], call: Call, values: Sequence[Operand]) -> Geometry:
    return shapes.infer(call, specs_of(backend, call, values), backend.default_float())


def run_eager(backend: Backend[Any], call: Call, values: Sequence[Operand]) -> tuple[Any, ...]:
    assert call.op.eager is not None
    return tuple(call.op.eager(Context(backend, call.options), **dict(zip(call.names, values, strict=True))))


def evaluate(backend: Backend[Any], call: Call, values: Sequence[Operand], **indices: Array) -> tuple[Any, ...]:
    """The results of the op's formula.

    A formula that is being differentiated gets its integer results as `indices`, so that it chooses as the kernel did.
    """
    op, specs, function = call.op, specs_of(backend, call, values), call.op.formula
    geometry = shapes.infer(call, specs, backend.default_float())
    aligned, operands = shapes.align(op, specs, geometry), dict(zip(call.names, values, strict=True))
    assert function is not None, f"{op.name} has no formula"
    if op.is_on_matrices:
        results = function(Context(backend, call.options), operands.pop("x"), **operands, **indices)
    elif (found := _by_native_operator(backend, call, operands, aligned, geometry)) is not None:
        results = [found]
    else:
        x, arrays = _prepared(backend, call, operands, aligned, geometry)
        bounds = arrays.pop("bounds", None)
        rows = Rows(backend, geometry, call.options) if bounds is None else Groups(backend, geometry, bounds, x)
        if geometry.has_empty_rows:
            results = [x if each.shape == "entries" else rows.sum(x) + (each.empty or 0) for each in op.returned]
        else:
            results = function(rows, x, **arrays, **indices)
    assert isinstance(results, list | tuple), "a formula returns a list, with an array for each result"
    return tuple(
        backend.cast(backend.reshape(value, geometry.shape_of(result, call.keepdims)), geometry.dtype_of(result))
        for value, result in zip(results, op.returned, strict=True)
    )


def _by_native_operator(
    backend: Backend[Any], call: Call, operands: dict[str, Operand], aligned: Sequence[Shape], geometry: Geometry
) -> Array | None:
    """None unless the call is plain: floats in the result's type, along at most one axis, and with usual settings."""
    function, (x, *others) = backend.native_formula(call.op), cast(list[Any], [*operands.values()])
    if function is None or len(geometry.axes) > 1 or not geometry.shape or geometry.shape != backend.shape_of(x):
        return None
    arrays = {
        name: value if type(value) is float else backend.reshape(value, shape)
        for name, value, shape in zip(call.names, (x, *others), aligned, strict=True)
    }
    is_usual = (
        "bounds" not in operands
        and not geometry.has_empty_rows
        and all(not is_extreme(each) for each in others if type(each) is float)
    )
    return function(*geometry.axes, **arrays) if is_usual and backend.dtype_of(x) == geometry.dtype else None


def _prepared(
    backend: Backend[Any], call: Call, operands: dict[str, Operand], aligned: Sequence[Shape], geometry: Geometry
) -> tuple[Array, dict[str, Any]]:
    """x and the other operands, as `Rows` promises them."""
    arrays: dict[str, Any] = {}
    temperature = operands.get("temperature", math.nan)
    dtype = "float64" if type(temperature) is float and is_extreme(temperature) else geometry.compute_dtype
    for (name, value), shape in zip(operands.items(), aligned, strict=True):
        role = call.op.role(name)
        array = value if type(value) is float else backend.reshape(value, shape)
        if role is Role.LABELS:  # no unsigned label may wrap round to ignore_index
            array = backend.cast(array, "int64")
            array = backend.xp.clip(array, -1, None) if backend.dtype_of(value).startswith("u") else array
        elif type(value) is not float and name != "where" and role not in _KEEP_THEIR_TYPE:
            array = backend.cast(array, dtype)
        arrays[name] = array
    x = arrays.pop("x")
    return backend.broadcast_to(x, geometry.shape), arrays
