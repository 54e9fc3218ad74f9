"""Runs an Op on an array with named axes and labels: unwraps it, lines the other inputs up with it, and relabels.

pandas.py and xarray.py say how to take their arrays apart and put them together.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis, Op, Role, Shape, shapes
from softmaxx.frameworks.dispatch import framework_of, labels_of
from softmaxx.frameworks.numpy import dtype_name as dtype_name
from softmaxx.frameworks.numpy_inputs import as_array

Axes = Sequence[int | None]  # for each axis of a result, the axis of x that it is, or None for a new one


@dataclasses.dataclass(frozen=True)
class Labelled:
    whole: Any
    values: Any
    names: tuple[Hashable, ...] | None  # of its axes; None if only their labels can tell them apart

    @property
    def indexes(self) -> tuple[Any, ...]:
        """A pandas.Index for each axis, or None."""
        raise NotImplementedError

    def relabelled(self, values: Any, axes: Axes, new: Any = None) -> Any:
        """`new` is the index of the new axis."""
        raise NotImplementedError

    def assign(self, values: Any) -> None:
        raise NotImplementedError

    def axis_names(self) -> dict[Hashable, int]:
        raise NotImplementedError

    def line_up(self, name: str, value: Any, axes: Axes) -> Any:
        """Another input's values, with these axes of x, in x's order. One without labels is left as it is."""
        own = None if type(value) is float else labels_of(name, value)
        if own is None or not own.indexes:
            return value if own is None else own.values
        places, values = self._places(name, own, axes), own.values
        for own_axis, place in enumerate(places):
            if (axis := axes[place]) is not None:
                order = _order(name, own.indexes[own_axis], self.indexes[axis])
                values = values if order is None else values[(slice(None),) * own_axis + (order,)]
        if places != sorted(places):
            values = values.transpose(tuple(map(int, np.argsort(places))))
        return (
            values
            if len(places) == len(axes)
            else values[tuple(slice(None) if i in places else None for i in range(len(axes)))]
        )

    def _places(self, name: str, own: Labelled, axes: Axes) -> list[int]:
        """Where in `axes` each of the input's own goes: by name, else by its labels, else as in NumPy."""
        rank = len(own.indexes)
        if rank <= len(axes) and (own.names is None or self.names is None):
            known = [i for i, axis in enumerate(axes) if axis is not None] if rank == 1 < len(axes) else []
            theirs = {i: self.indexes[axes[i] or 0] for i in known}
            fitting = [i for i in known if theirs[i] is not None and theirs[i].equals(own.indexes[0])]
            fitting = fitting or [
                i
                for i in known
                if theirs[i] is not None and own.indexes[0] is not None and theirs[i].isin(own.indexes[0]).all()
            ]
            return fitting[-1:] or list(range(len(axes) - rank, len(axes)))
        wanted = [None if axis is None or self.names is None else self.names[axis] for axis in axes]
        free = [i for i, axis in enumerate(axes) if axis is None]
        if rank > len(axes) or own.names is None or sum(each not in wanted for each in own.names) > len(free):
            raise ValueError(
                f"{name} has axes {own.names or rank}; it may only have {tuple(wanted) if self.names else len(axes)}"
            )
        return [wanted.index(each) if each in wanted else free.pop(0) for each in own.names]


def _order(name: str, own: Any, wanted: Any) -> np.ndarray | None:
    if own is None or wanted is None or own.equals(wanted):
        return None
    if not own.is_unique:
        raise ValueError(f"{name} has repeated labels that differ from the first argument's; make them the same")
    order = own.get_indexer(wanted)
    if (order < 0).any():
        mend = f"give it the first argument's labels, or pass {name}.to_numpy() to go by position"
        raise ValueError(f"{name} lacks the label {wanted[order.argmin()]!r}; {mend}")
    return order


def apply(op: Op, x: Any, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    own = labels_of(op.x_name, x)
    every, reduced = range(own.values.ndim), shapes.resolve_axes(axis, own.values.shape)
    kept, per_row = [i for i in every if i not in reduced], [None if i in reduced else i for i in every]
    spans: dict[Role, Axes] = {Role.PER_ROW: kept, Role.LABELS: kept, Role.PER_CLASS: reduced}

    def lined_up(name: str, value: Any) -> Any:
        role = op.role(name)
        values = own.line_up(name, value, spans.get(role, every))
        is_spread = role is Role.PER_ROW and values is not value and np.ndim(values)
        return values[tuple(None if i in reduced else slice(None) for i in every)] if is_spread else values

    others = {name: lined_up(name, value) for name, value in others.items()}
    target = labels_of("out", out)
    extents: dict[str, Axes] = {"entries": every, "rows": per_row if keepdims else kept, "lists": per_row, "total": ()}
    plain_out = out if target is None else None
    found = framework_of(type(own.values)).apply(op, own.values, others, axis, dtype, plain_out, keepdims)
    pairs = zip(found if isinstance(found, tuple) else (found,), op.returned, strict=True)
    results = [own.relabelled(each, extents[result.extent]) for each, result in pairs]
    if out is not None:
        results[0] = out if target is None else written_to(out, results[0])
    return tuple(results) if len(results) > 1 else results[0]


def written_to(out: Any, result: Any) -> Any:
    target = labels_of("out", out)
    values = target.line_up("the result", result, range(len(target.indexes)))
    if result.size != out.size or values.shape != out.shape:
        raise ValueError(f"out has shape {out.shape}; it needs the result's, {result.shape}")
    if values.dtype != target.values.dtype:
        raise TypeError(f"out has dtype {target.values.dtype}; it needs the result's, {values.dtype}")
    target.assign(values)
    return out


def to_array(name: str, value: Any) -> Any:
    return value if hasattr(value, "ndim") else as_array(name, value)


def beside(x: Any, name: str, value: Any) -> Any:
    """With x's labels, if it has x's shape."""
    own = labels_of("x", x)
    values = to_array(name, own.line_up(name, value, range(x.ndim)))
    return own.relabelled(values, range(x.ndim)) if values.shape == x.shape else values


def uniforms(x: Any, shape: Shape, rng: Any) -> Any:
    values = labels_of("x", x).values
    return framework_of(type(values)).uniforms(values, shape, rng)


def peek(array: Any) -> Any:
    own = labels_of("an argument", array)
    values = array if own is None else own.values  # pandas has no labelled scalar
    return framework_of(type(values)).peek(values)


def to_numpy(array: Any) -> Any:
    own = labels_of("an argument", array)
    values = array if own is None else own.values
    return framework_of(type(values)).to_numpy(values)


def apply_to_groups(op: Op, x: Any, segment_ids: Any) -> Any:
    """Ids may be any labels. Those that are not integers then label the groups, in sorted order."""
    import pandas

    own, groups, title = labels_of("x", x), None, getattr(segment_ids, "name", None)
    ids = segment_ids if hasattr(segment_ids, "ndim") else np.asarray(segment_ids)
    if ids.ndim == 1 and len(ids) and not pandas.api.types.is_integer_dtype(ids.dtype):
        codes, groups = pandas.factorize(ids if isinstance(ids, pandas.Series) else np.asarray(ids), sort=True)
        if codes.min() < 0:
            raise ValueError(f"segment_ids has no value at position {codes.argmin()}; give every entry a group")
        ids = getattr(framework_of(type(ids)), "with_values", lambda _, codes: codes)(ids, codes)
    values = framework_of(type(own.values)).apply_to_groups(op, own.values, own.line_up("segment_ids", ids, [0]))
    if op.results[0].extent == "entries":
        return own.relabelled(values, range(x.ndim))
    groups = pandas.Index(range(len(values)) if groups is None else groups, name=title)
    return own.relabelled(values, [None, *range(1, x.ndim)], groups)
