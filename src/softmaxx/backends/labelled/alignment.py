"""An array with named axes and labels, taken apart; and how other arguments are aligned with it."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np
from pandas import Index

from softmaxx.backends.dispatch import labels_of

Axes = Sequence[int | None]  # for each axis of a result, the axis of x that it is, or None for a new one


@dataclasses.dataclass(frozen=True)
class Labelled(abc.ABC):
    whole: Any
    values: Any  # of any kind of array
    names: tuple[Hashable, ...] | None  # of its axes; None if only their labels can tell them apart

    @property
    @abc.abstractmethod
    def indexes(self) -> tuple[Index | None, ...]: ...

    @abc.abstractmethod
    def relabelled(self, values: Any, axes: Axes, title: Hashable = None, index: Index | None = None) -> Any:
        """`title` and `index` are those of a new axis."""

    @abc.abstractmethod
    def assign(self, values: Any) -> None: ...

    @abc.abstractmethod
    def axis_names(self) -> dict[Hashable, int]: ...

    def align(self, name: str, value: object, axes: Axes, exact: Container[int] = ()) -> Any:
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
        return getattr(self.indexes[axis], "name", None) if self.names is None else self.names[axis]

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
        fitting = [place for place in covered if own.values.shape[0] == self.values.shape[axes[place]]] or covered
        if len(fitting) > 1:
            choices = " or ".join(f"{name}.rename_axis({each!r})" for each in self.names or ("index", "columns"))
            advice = f"choose with {choices}" if own.names is None else "give it and that axis one name"
            raise ValueError(f"{name} has labels that fit more than one axis of the first argument; {advice}")
        return fitting


def _covers(own: Index | None, wanted: Index | None) -> bool:
    if own is None or wanted is None or own.nlevels != wanted.nlevels:
        return False
    return own.equals(wanted) or bool(wanted.isin(_in_level_order(own, wanted)).all())


def _in_level_order(own: Index, wanted: Index) -> Index:
    is_shuffled = own.names != wanted.names and set(own.names) == set(wanted.names) and None not in own.names
    return own.reorder_levels(wanted.names) if is_shuffled else own


def _order(name: str, own: Index | None, wanted: Index | None, is_exact: bool) -> np.ndarray | None:
    if own is None or wanted is None or (own := _in_level_order(own, wanted)).equals(wanted):
        return None
    if not own.is_unique:
        raise ValueError(f"{name} has repeated labels that differ from the first argument's; make them the same")
    order = own.get_indexer(wanted)
    if (order < 0).any():
        advice = f"give it the first argument's labels, or pass {name}.to_numpy() to go by position"
        raise ValueError(f"{name} lacks the label {wanted[order.argmin()]!r}; {advice}")
    if is_exact and (is_extra := np.bincount(order, minlength=len(own)) == 0).any():
        cause = f"{name} has the extra label {own[is_extra][:1].tolist()[0]!r}, which would be left out"
        raise ValueError(f"{cause}; select the labels that count, or add it to the other arguments")
    return order
