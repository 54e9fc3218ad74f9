"""Between the labels of an axis of classes and positions along it, which are all that kernels know."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas
from pandas import Index

from softmaxx.backends.dispatch import backend_of
from softmaxx.core.validation import IGNORED, NOTHING_TO_DRAW

_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean")  # as pandas infers them
_MIXED = "mixed-integer"


def to_positions(name: str, target: Any, classes: Index, ignored: object = IGNORED) -> tuple[Any, Any]:
    """The target with a position for each class that it names, and the value in it that now leaves a row out."""
    if _are_positions(classes):
        return target, ignored
    backend: Any = backend_of(target)
    kind, is_labelled = _kind(classes), backend.has_labels
    values = backend.entries(target) if is_labelled else _plain(target)
    if np.ma.is_masked(values) or (values.dtype.kind in "biuf" and kind not in (*_NUMBERS, _MIXED)):
        return target, ignored
    find = functools.partial(_find, name, _comparable(classes), ignored, is_labelled and kind in _NUMBERS)
    found = _mapped(find, values, np.dtype(np.int64))
    return backend.with_values(target, found) if is_labelled else found, None if ignored is None else IGNORED


def to_ids(positions: Any, classes: Index) -> Any:
    """What `to_positions` reads back as these classes: their labels if those are numbers, and else the positions."""
    if (backend := backend_of(positions)).is_deferred(positions):  # later, -1 could be a class's label
        positions = backend.xp.where(backend.assert_all(positions >= 0, positions, NOTHING_TO_DRAW), positions, -1)
    if _are_positions(classes) or _kind(classes) not in _NUMBERS:
        return positions
    labels = np.array(classes.tolist()) if np.asarray(classes).dtype == object else np.array(classes)
    return _mapped(functools.partial(_take, labels), positions, labels.dtype)


def _take(labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A position of -1 marks a row with nothing to draw, which the caller reports."""
    return labels[positions] if positions.min(initial=0) >= 0 else positions


def _are_positions(classes: Index) -> bool:
    return classes is None or classes.equals(pandas.RangeIndex(len(classes)))


def _kind(classes: Index) -> str:
    return getattr(classes, "categories", classes).inferred_type


def _plain(target: Any) -> Any:
    if hasattr(target, "map_blocks"):
        return target
    values = np.asanyarray(target)
    return np.array(target, object) if values.dtype.kind == "U" else values  # or -100 among text would become text


def _mapped(function: Callable[[np.ndarray], np.ndarray], values: Any, dtype: np.dtype) -> Any:
    """A Dask array stays lazy."""
    if hasattr(values, "map_blocks"):
        return values.map_blocks(function, meta=np.empty((0,) * values.ndim, dtype))
    return function(np.asarray(values))


def _comparable(labels: Index | np.ndarray) -> Index:
    """An index of its own memory, in which True is 1."""
    index = pandas.Index(np.array(labels), tupleize_cols=False).infer_objects()
    return index.astype(np.int64) if index.dtype == bool else index


def _find(name: str, classes: Index, ignored: object, holds_labels: bool, values: np.ndarray) -> np.ndarray:
    """Unless `holds_labels`, numbers may be meant as positions."""
    given = _comparable(values.ravel())
    counts = ~given.isin([] if ignored is None else [ignored])
    if given.dtype.kind in "iuf" and not holds_labels:
        check_unambiguous(name, classes)
        if (given[counts].isin(range(len(classes)))).all():
            return np.where(counts, given, IGNORED).astype(np.int64).reshape(values.shape)
    elif _kind(classes) not in (*_NUMBERS, _MIXED) and ignored in range(len(classes)):
        raise ValueError(f"ignore_index is {ignored}, but {name} holds labels; pass a label, as {classes[ignored]!r}")
    if not classes.is_unique:
        advice = "make them unique, or pass arrays without labels and go by position"
        raise ValueError(
            f"{name} names classes, but the label {_first(classes, classes.duplicated())} repeats; {advice}"
        )
    if ignored == IGNORED and not counts.all() and classes.isin([IGNORED]).any():
        raise ValueError(f"{name} holds {IGNORED}, which both names a class and leaves a row out; relabel that class")
    found = classes.get_indexer(given)
    if (is_unknown := counts & (found < 0)).any():
        advice = f"their labels are {classes[:5].tolist()}{' and more' * (len(classes) > 5)}"
        advice += "" if ignored is None else f", and {ignored!r} leaves a row out"
        raise ValueError(f"{name} holds {_first(given, is_unknown)}, which is none of the classes; {advice}")
    return np.where(counts, found, IGNORED).astype(np.int64).reshape(values.shape)


def check_unambiguous(name: str, classes: Index) -> None:
    """This looks at the classes alone, so that a loop does not fail only at some later batch."""
    for position in np.flatnonzero(classes.isin(range(len(classes)))):
        if isinstance(label := classes[position], numbers.Real) and label != position:
            cause = f"{label} is the label of the class at position {position}, and the position of another"
            advice = (
                "pass a Series or DataArray to name classes that are all numbers, or drop their labels with to_numpy()"
            )
            raise ValueError(f"{name} may hold labels or positions: {cause}; {advice}")


def _first(labels: Index, is_chosen: np.ndarray) -> str:
    return repr(labels[is_chosen][:1].tolist()[0])
