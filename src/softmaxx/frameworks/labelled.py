"""Runs an Op on an array with named axes and labels: unwraps it, lines the other inputs up with it, and relabels.

pandas.py and xarray.py say how to take their arrays apart and put them together.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis, Op, Role, Shape, class_labels, shapes
from softmaxx.frameworks.dispatch import framework_of, labels_of, unlabelled
from softmaxx.frameworks.numpy import dtype_name as dtype_name
from softmaxx.frameworks.numpy import positions as positions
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

    def relabelled(self, values: Any, axes: Axes, title: Hashable = None, index: Any = None) -> Any:
        """`title` and `index` are those of a new axis."""
        raise NotImplementedError

    def assign(self, values: Any) -> None:
        raise NotImplementedError

    def axis_names(self) -> dict[Hashable, int]:
        raise NotImplementedError

    def line_up(self, name: str, value: Any, axes: Axes, exact: Container[int] = ()) -> Any:
        """Another input's values, with these axes of x, in x's order. One without labels is left as it is.

        It may have more labels than x, except along the axes in `exact`, where each one would count in the result.
        """
        own = None if type(value) is float else labels_of(name, value)
        if own is None or not own.indexes:
            return value if own is None else own.values
        places, values = self._places(name, own, axes), own.values
        for own_axis, place in enumerate(places):
            if (axis := axes[place]) is not None:
                order = _order(name, own.indexes[own_axis], self.indexes[axis], axis in exact)
                values = values if order is None else values[(slice(None),) * own_axis + (order,)]
        if places != sorted(places):
            values = values.transpose(tuple(map(int, np.argsort(places))))
        return (
            values
            if len(places) == len(axes)
            else values[tuple(slice(None) if i in places else None for i in range(len(axes)))]
        )

    def title(self, axis: int) -> Hashable:
        return self.indexes[axis].name if self.names is None else self.names[axis]

    def _places(self, name: str, own: Labelled, axes: Axes) -> list[int]:
        """Where in `axes` each of the input's own goes."""
        rank, titles = len(own.indexes), [None if axis is None else self.title(axis) for axis in axes]
        if own.names is not None and self.names is not None:
            free = [place for place, axis in enumerate(axes) if axis is None]
            if sum(each not in titles for each in own.names) > len(free):
                raise ValueError(f"{name} has dimensions {own.names}; it may only have {tuple(filter(None, titles))}")
            return [titles.index(each) if each in titles else free.pop(0) for each in own.names]
        if rank > len(axes):
            raise ValueError(f"{name} has {rank} axes; it may only have {len(axes)}")
        own_titles = [own.title(axis) for axis in range(rank)]
        if all(each is not None and titles.count(each) == own_titles.count(each) == 1 for each in own_titles):
            return [titles.index(each) for each in own_titles]
        found = self._place_of_series(name, own, axes) if rank == 1 < len(axes) else []
        return found or list(range(len(axes) - rank, len(axes)))

    def _place_of_series(self, name: str, own: Labelled, axes: Axes) -> list[int]:
        """The axis that it names; else the one with just its labels; else the one whose labels it has all of."""
        (index,), title = own.indexes, own.title(0)
        if title in ("index", "columns") and (named := self.axis_names().get(title, -1)) in axes:
            return [axes.index(named)]
        theirs = {place: self.indexes[axis] for place, axis in enumerate(axes) if axis is not None}
        covered = [place for place, each in theirs.items() if _covers(index, each)]
        fitting = [place for place in covered if len(theirs[place]) == len(index)] or covered
        if len(fitting) > 1:
            choices = " or ".join(f"{name}.rename_axis({each!r})" for each in self.names or ("index", "columns"))
            mend = f"choose with {choices}" if own.names is None else "give it and that axis one name"
            raise ValueError(f"{name} has labels that fit more than one axis of the first argument; {mend}")
        return fitting


def _covers(own: Any, wanted: Any) -> bool:
    if own is None or wanted is None or own.nlevels != wanted.nlevels:
        return False
    return own.equals(wanted) or bool(wanted.isin(_in_level_order(own, wanted)).all())


def _in_level_order(own: Any, wanted: Any) -> Any:
    is_shuffled = own.names != wanted.names and set(own.names) == set(wanted.names) and None not in own.names
    return own.reorder_levels(wanted.names) if is_shuffled else own


def _order(name: str, own: Any, wanted: Any, is_exact: bool) -> np.ndarray | None:
    if own is None or wanted is None or (own := _in_level_order(own, wanted)).equals(wanted):
        return None
    if not own.is_unique:
        raise ValueError(f"{name} has repeated labels that differ from the first argument's; make them the same")
    order = own.get_indexer(wanted)
    if (order < 0).any():
        mend = f"give it the first argument's labels, or pass {name}.to_numpy() to go by position"
        raise ValueError(f"{name} lacks the label {wanted[order.argmin()]!r}; {mend}")
    if is_exact and (is_extra := np.bincount(order, minlength=len(own)) == 0).any():
        cause = f"{name} has the extra label {own[is_extra][:1].tolist()[0]!r}, which would be left out"
        raise ValueError(f"{cause}; select the labels that count, or add it to the other arguments")
    return order


def apply(op: Op, x: Any, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    own = labels_of(op.x_name, x)
    every, reduced = range(own.values.ndim), shapes.resolve_axes(axis, own.values.shape)
    kept, per_row = [i for i in every if i not in reduced], [None if i in reduced else i for i in every]
    spans: dict[Role, Axes] = {Role.PER_ROW: kept, Role.LABELS: kept, Role.PER_CLASS: reduced}

    def lined_up(name: str, value: Any) -> Any:
        role = op.role(name)
        if role is Role.PER_ROW and getattr(value, "ndim", 0) == len(every):
            return own.line_up(name, value, per_row)
        values = own.line_up(name, value, spans.get(role, every), exact=reduced)
        is_spread = role is Role.PER_ROW and values is not value and np.ndim(values)
        return values[tuple(None if i in reduced else slice(None) for i in every)] if is_spread else values

    others = {name: lined_up(name, value) for name, value in others.items()}
    target = labels_of("out", out)
    extents: dict[str, Axes] = {"entries": every, "rows": per_row if keepdims else kept, "lists": per_row, "total": ()}
    plain_out = out if target is None else None
    found = framework_of(type(own.values)).apply(op, own.values, others, axis, dtype, plain_out, keepdims)
    pairs = zip(found if isinstance(found, tuple) else (found,), op.returned, strict=True)
    results = [
        own.relabelled(class_labels.to_ids(each, own.indexes[-1]) if result.is_index else each, extents[result.extent])
        for each, result in pairs
    ]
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
    values = unlabelled("x", x)
    return framework_of(type(values)).uniforms(values, shape, rng)


def peek(array: Any) -> Any:
    return framework_of(type(values := unlabelled("an argument", array))).peek(values)


def is_deferred(array: Any) -> bool:
    values = framework_of(type(array)).entries(array)
    return framework_of(type(values)).is_deferred(values)


def to_numpy(array: Any) -> Any:
    return framework_of(type(values := unlabelled("an argument", array))).to_numpy(values)


def add_rows(matrix: Any, gradient: Any, factor: float) -> None:
    raise TypeError(f"matrix is a {type(matrix).__name__}; keep a matrix that changes in place as a NumPy array")


def apply_to_groups(op: Op, x: Any, segment_ids: Any) -> Any:
    """The ids are keys, integers too. Those that occur label the groups, in sorted order."""
    import pandas

    own, groups, title = labels_of("x", x), None, getattr(segment_ids, "name", None)
    ids = segment_ids if hasattr(segment_ids, "ndim") else np.array(segment_ids, object)
    if ids.ndim == 1 and len(ids) and not np.ma.is_masked(ids):
        codes, groups = pandas.factorize(_flat(ids), sort=True)
        with_values = getattr(framework_of(type(ids)), "with_values", None)
        codes = own.line_up("segment_ids", with_values(ids, codes), [0]) if with_values else codes
        if codes.min(initial=0) < 0:
            raise ValueError(f"segment_ids has no value at position {codes.argmin()}; give every entry a group")
        occurs = np.bincount(codes, minlength=len(groups)) > 0
        segment_ids, groups = (np.cumsum(occurs) - 1)[codes], groups[occurs]
    values = framework_of(type(own.values)).apply_to_groups(
        op, own.values, own.line_up("segment_ids", segment_ids, [0])
    )
    if op.results[0].extent == "entries":
        return own.relabelled(values, range(x.ndim))
    groups = pandas.Index(range(len(values)) if groups is None else groups, name=title).infer_objects()
    return own.relabelled(values, [None, *range(1, x.ndim)], title, groups)


def _flat(ids: Any) -> Any:
    """In a form that pandas takes. A categorical stays one."""
    if hasattr(ids, "iloc"):
        return ids
    values = np.asarray(ids)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
