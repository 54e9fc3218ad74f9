"""What every framework that transforms a call does alike: run its formula, find derivatives, and add a batch axis."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from softmaxx.frameworks import Axis, Derivative, Op, Role, Shape, shapes
from softmaxx.frameworks.formulas import Rows


class Call(NamedTuple):
    """All but the inputs' values, which are arrays or floats. A framework's subclass says how to handle its arrays."""

    op: Op
    names: tuple[str, ...]
    axis: Axis
    dtype: str | None
    keepdims: bool

    def type_of(self, array: Any) -> str:
        raise NotImplementedError

    def default_float(self) -> str:
        raise NotImplementedError

    def cast(self, array: Any, dtype: str) -> Any:
        """To this type, or the widest like it that the array's device has."""
        raise NotImplementedError

    def rows(self, geometry: shapes.Geometry) -> Rows:
        raise NotImplementedError

    def measure(self, inputs: Sequence[shapes.Input]) -> shapes.Geometry:
        return shapes.measure(self.op, inputs, self.axis, self.dtype, self.default_float())

    def outlines(self, values: Sequence[Any]) -> list[shapes.Input]:
        return [
            shapes.Input(name, (), "float64")
            if type(value) is float
            else shapes.Input(name, tuple(value.shape), self.type_of(value))
            for name, value in zip(self.names, values, strict=True)
        ]

    def by_formula(self, *values: Any, **known: Any) -> tuple[Any, ...]:
        op, inputs = self.op, self.outlines(values)
        geometry = self.measure(inputs)
        if type(temperature := dict(zip(self.names, values, strict=True)).get("temperature")) is float:
            geometry = geometry._replace(work_dtype="float64") if shapes.is_extreme(temperature) else geometry
        rows = self.rows(geometry)
        arrays: dict[str, Any] = {}
        for name, value, shape in zip(self.names, values, shapes.align(op, inputs, geometry), strict=True):
            arrays[name] = (
                value if type(value) is float else self._for_formula(rows, name, value.reshape(shape), geometry)
            )
        x = arrays.pop("x")
        x = x if tuple(x.shape) == geometry.shape else rows.xp.broadcast_to(x, geometry.shape)
        if any(geometry.shape[i] == 0 for i in geometry.axes):
            results = [x if result.extent == "entries" else rows.sum(x) + (result.empty or 0) for result in op.returned]
        else:
            results = op.formula(rows, x, **arrays, **known)
        return tuple(
            self.cast(value.reshape(geometry.shape_of(result, self.keepdims)), geometry.dtype_of(result))
            for value, result in zip(results, op.returned, strict=True)
        )

    def _for_formula(self, rows: Rows, name: str, value: Any, geometry: shapes.Geometry) -> Any:
        role = self.op.role(name)
        if role is Role.LABELS:  # no unsigned label may wrap round to ignore_index
            labels = self.cast(value, "int64")
            return rows.xp.clip(labels, -1, None) if self.type_of(value).startswith("u") else labels
        return value if name == "where" or role in (Role.LISTS, Role.SEED) else self.cast(value, geometry.work_dtype)

    def read_by_derivatives(self, wanted: Iterable[str]) -> tuple[str, ...]:
        """The names of the inputs and results that the op's derivatives for these inputs read."""
        read = {each for name in wanted for each in self.op.saves.get(name, self.names)}
        return tuple(name for name in (*self.names, *(each.name for each in self.op.returned)) if name in read)

    def can_batch(self, varying: Sequence[str]) -> bool:
        """Whether a batch of calls, in which these inputs vary, is one call on more rows."""
        roles = [self.op.role(name) for name in varying]
        return not (self.op.mixes_rows or Role.PER_CLASS in roles or Role.SEED in map(self.op.role, self.names))

    def batched(self, batches: Sequence[Any]) -> tuple["Call", list[Any]]:
        """That call and its values, given arrays that each have the batch as a first axis."""
        inputs = [each._replace(shape=each.shape[1:]) for each in self.outlines(batches)]
        geometry = self.measure(inputs)

        def arranged(name: str, batch: Any, aligned: Shape) -> Any:
            if type(batch) is float or self.op.role(name) is Role.LABELS:
                return batch
            return batch[0].reshape(-1) if self.op.role(name) is Role.PER_CLASS else batch.reshape(len(batch), *aligned)

        values = map(arranged, self.names, batches, shapes.align(self.op, inputs, geometry))
        return self._replace(axis=tuple(axis + 1 for axis in geometry.axes)), list(values)


class Derivation:
    """What an op's derivatives get as `run`. `evaluate(call, *values)` runs a call."""

    def __init__(
        self, evaluate: Callable[..., Any], call: Call, saved: dict[str, Any], upstream: Sequence[Any]
    ) -> None:
        self.evaluate, self.call, self.saved, self.upstream = evaluate, call, saved, upstream
        self.found: dict[Derivative, Any] = {}

    def __call__(self, op: Op, x: Any, others: dict[str, Any]) -> Any:
        call, values = type(self.call)(op, ("x", *others), self.call.axis, None, True), (x, *others.values())
        return (call.by_formula(*values) if op.kernel is NotImplemented else self.evaluate(call, *values))[0]

    def gradient_of(self, name: str) -> Any:
        op = self.call.op
        derivative = op.derivatives[name]
        if derivative not in self.found:
            self.found[derivative] = derivative(self, self.saved, *self.upstream)
        gradient = self.found[derivative]
        lacks_axes = op.role(name) is Role.PER_ROW and 0 < self.saved[name].ndim < gradient.ndim
        return gradient.reshape(self.saved[name].shape) if lacks_axes else gradient
