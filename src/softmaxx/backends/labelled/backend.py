"""Runs an Op on a labelled array: unwraps it, aligns the other operands with it, and puts the labels back."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of, labels_of, peek
from softmaxx.backends.inputs import as_array
from softmaxx.backends.labelled import class_labels
from softmaxx.backends.labelled.alignment import Axes, Labelled
from softmaxx.core.op import Op, Role
from softmaxx.core.shapes import resolve_axes
from softmaxx.core.types import Axis, Operands, Rng, Shape


class LabelledBackend(Backend[Any]):
    """pandas.py and xarray.py say how to take their arrays apart and put them together."""

    has_labels = True

    @abc.abstractmethod
    def labels_of(self, name: str, array: Any) -> Labelled: ...

    @abc.abstractmethod
    def entries(self, array: Any) -> Any:
        """The values, of any type, text included."""

    @abc.abstractmethod
    def with_values(self, array: Any, values: Any) -> Any: ...

    def apply(
        self,
        op: Op,
        x: Any,
        operands: Operands,
        axis: Axis = (),
        dtype: str | None = None,
        out: object = None,
        keepdims: bool = False,
        options: tuple[object, ...] | None = None,
    ) -> Any:
        own = self.labels_of(op.x_name, x)
        every, reduced = range(own.values.ndim), resolve_axes(axis, own.values.shape)
        kept, per_row = [i for i in every if i not in reduced], [None if i in reduced else i for i in every]
        spans: dict[Role | str, Axes] = {Role.PER_ROW: kept, Role.LABELS: kept, Role.PER_CLASS: reduced}

        def aligned(name: str, value: object) -> object:
            role = op.role(name)
            if role is Role.PER_ROW and getattr(value, "ndim", 0) == len(every):
                return own.align(name, value, per_row)
            values = own.align(name, value, spans.get(role, every), exact=reduced)
            lacks_axes = role is Role.PER_ROW and values is not value and np.ndim(values)
            return values[tuple(None if i in reduced else slice(None) for i in every)] if lacks_axes else values

        operands, target = {name: aligned(name, value) for name, value in operands.items()}, labels_of("out", out)
        plain_out = out if target is None else None
        found = backend_of(own.values).apply(op, own.values, operands, axis, dtype, plain_out, keepdims, options)
        axes: dict[str, Axes] = {"entries": every, "rows": per_row if keepdims else kept, "lists": per_row, "total": ()}
        results = [
            own.relabelled(class_labels.to_ids(each, own.indexes[-1]) if kind == "index" else each, axes[shape])
            for each, (_, shape, kind, *_) in zip(
                found if isinstance(found, tuple) else (found,), op.returned, strict=True
            )
        ]
        if out is not None:
            results[0] = out if target is None else _written_to(target, results[0])
        return tuple(results) if len(results) > 1 else results[0]

    def apply_to_groups(self, op: Op, x: Any, segment_ids: Any) -> Any:
        """The ids are keys, integers too. Those that occur label the groups, in sorted order."""
        own, keys, title = self.labels_of("x", x), None, getattr(segment_ids, "name", None)
        ids = segment_ids if hasattr(segment_ids, "ndim") else np.array(segment_ids, object)
        if ids.ndim == 1 and len(ids) and not np.ma.is_masked(ids):
            codes, keys = pandas.factorize(_factorizable(ids), sort=True)
            if isinstance(backend := backend_of(ids), LabelledBackend):
                codes = own.align("segment_ids", backend.with_values(ids, codes), [0])
            if codes.min(initial=0) < 0:
                raise ValueError(f"segment_ids has no value at position {codes.argmin()}; give every entry a group")
            occurs = np.bincount(codes, minlength=len(keys)) > 0
            segment_ids, keys = (np.cumsum(occurs) - 1)[codes], keys[occurs]
        values = backend_of(own.values).apply_to_groups(op, own.values, own.align("segment_ids", segment_ids, [0]))
        if op.results[0].shape == "entries":
            return own.relabelled(values, range(x.ndim))
        index = pandas.Index(range(len(values)) if keys is None else keys, name=title).infer_objects()
        return own.relabelled(values, [None, *range(1, x.ndim)], title, index)

    def dtype_of(self, array: Any) -> str:
        return backend_of(values := self.labels_of("an argument", array).values).dtype_of(values)

    def asarray(self, name: str, value: object) -> Any:
        return value if hasattr(value, "ndim") else as_array(name, value)

    def asarray_like(self, name: str, value: object, like: Any) -> Any:
        """With the labels of `like`, if it has its shape."""
        own = self.labels_of("x", like)
        values = self.asarray(name, own.align(name, value, range(like.ndim)))
        return own.relabelled(values, range(like.ndim)) if values.shape == like.shape else values

    def map_values(self, function: Callable[[Any], Any], array: Any) -> Any:
        return self.with_values(array, function(self.entries(array)))

    def peek(self, array: Any) -> Any:
        return peek(self.labels_of("an argument", array).values)

    def to_numpy(self, array: Any) -> np.ndarray | None:
        return backend_of(values := self.labels_of("an argument", array).values).to_numpy(values)

    def is_deferred(self, array: Any) -> bool:
        return backend_of(values := self.entries(array)).is_deferred(values)

    def uniforms(self, shape: Shape, rng: Rng, like: Any) -> Any:
        return backend_of(values := self.labels_of("x", like).values).uniforms(shape, rng, values)

    def add_rows(self, matrix: Any, gradient: object, factor: float) -> None:
        raise TypeError(f"matrix is a {type(matrix).__name__}; keep a matrix that changes in place as a NumPy array")


def _written_to(out: Labelled, result: Any) -> Any:
    values = out.align("the result", result, range(len(out.indexes)))
    if result.size != out.whole.size or values.shape != out.whole.shape:
        raise ValueError(f"out has shape {out.whole.shape}; it needs the result's, {result.shape}")
    if values.dtype != out.values.dtype:
        raise TypeError(f"out has dtype {out.values.dtype}; it needs the result's, {values.dtype}")
    out.assign(values)
    return out.whole


def _factorizable(ids: Any) -> Any:
    """A categorical stays one."""
    if hasattr(ids, "iloc"):
        return ids
    values = np.asarray(ids)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
