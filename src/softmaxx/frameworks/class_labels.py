"""Between the labels of an axis of classes and positions along it, which are all that kernels know.

`classes` is that axis's pandas.Index, or None if it has no labels.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.frameworks.assertions import NOTHING_TO_DRAW
from softmaxx.frameworks.dispatch import framework_of

IGNORED = -100
_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean")  # as pandas infers them
_MIXED = "mixed-integer"


def classes_of(x: Any, axis: int) -> Any:
    index_along = getattr(framework_of(type(x)), "index_along", None)
    return index_along(x, axis) if index_along and -x.ndim <= axis < x.ndim else None


def to_positions(name: str, target: Any, classes: Any, ignored: Any = IGNORED) -> tuple[Any, Any]:
    """The target with a position for each class that it names, and the value in it that now leaves a row out."""
    if _are_positions(classes):
        return target, ignored
    framework, kind = framework_of(type(target)), _kind(classes)
    is_labelled = hasattr(framework, "entries")
    values = framework.entries(target) if is_labelled else _plain(target)
    if np.ma.is_masked(values) or (values.dtype.kind in "biuf" and kind not in (*_NUMBERS, _MIXED)):
        return target, ignored
    find = functools.partial(_find, name, _comparable(classes), ignored, is_labelled and kind in _NUMBERS)
    found = _mapped(find, values, np.dtype(np.int64))
    return framework.with_values(target, found) if is_labelled else found, None if ignored is None else IGNORED


def to_ids(positions: Any, classes: Any) -> Any:
    """What `to_positions` reads back as these classes: their labels if those are numbers, and else the positions."""
    if (framework := framework_of(type(positions))).is_deferred(positions):  # later, -1 could be a class's label
        positions = framework.xp.where(framework.asserted(positions >= 0, positions, NOTHING_TO_DRAW), positions, -1)
    if _are_positions(classes) or _kind(classes) not in _NUMBERS:
        return positions
    labels = np.array(classes.tolist()) if np.asarray(classes).dtype == object else np.array(classes)
    return _mapped(functools.partial(_take, labels), positions, labels.dtype)


def _take(labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A position of -1 marks a row with nothing to draw, which the caller reports."""
    return labels[positions] if positions.min(initial=0) >= 0 else positions


def _are_positions(classes: Any) -> bool:
    if classes is None:
        return True
    import pandas

    return classes.equals(pandas.RangeIndex(len(classes)))


def _kind(classes: Any) -> str:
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


def _comparable(labels: Any) -> Any:
    """An index of its own memory, in which True is 1."""
    import pandas

    index = pandas.Index(np.array(labels), tupleize_cols=False).infer_objects()
    return index.astype(np.int64) if index.dtype == bool else index


def _find(name: str, classes: Any, ignored: Any, holds_labels: bool, values: np.ndarray) -> np.ndarray:
    """Unless `holds_labels`, numbers may be meant as positions."""
    given = _comparable(values.ravel())
    counts = ~given.isin([] if ignored is None else [ignored])
    if given.dtype.kind in "iuf" and not holds_labels:
        _check_unambiguous(name, classes)
        if (given[counts].isin(range(len(classes)))).all():
            return np.where(counts, given, IGNORED).astype(np.int64).reshape(values.shape)
    elif _kind(classes) not in (*_NUMBERS, _MIXED) and ignored in range(len(classes)):
        raise ValueError(f"ignore_index is {ignored}, but {name} holds labels; pass a label, as {classes[ignored]!r}")
    if not classes.is_unique:
        mend = "make them unique, or pass arrays without labels and go by position"
        raise ValueError(f"{name} names classes, but the label {_first(classes, classes.duplicated())} repeats; {mend}")
    if ignored == IGNORED and not counts.all() and classes.isin([IGNORED]).any():
        raise ValueError(f"{name} holds {IGNORED}, which both names a class and leaves a row out; relabel that class")
    found = classes.get_indexer(given)
    if (is_unknown := counts & (found < 0)).any():
        mend = f"their labels are {classes[:5].tolist()}{' and more' * (len(classes) > 5)}"
        mend += "" if ignored is None else f", and {ignored!r} leaves a row out"
        raise ValueError(f"{name} holds {_first(given, is_unknown)}, which is none of the classes; {mend}")
    return np.where(counts, found, IGNORED).astype(np.int64).reshape(values.shape)


def _check_unambiguous(name: str, classes: Any) -> None:
    """This looks at the classes alone, so that a loop does not fail only at some later batch."""
    for position in np.flatnonzero(classes.isin(range(len(classes)))):
        if isinstance(label := classes[position], numbers.Real) and label != position:
            cause = f"{label} is the label of the class at position {position}, and the position of another"
            mend = (
                "pass a Series or DataArray to name classes that are all numbers, or drop their labels with to_numpy()"
            )
            raise ValueError(f"{name} may hold labels or positions: {cause}; {mend}")


def _first(labels: Any, is_chosen: np.ndarray) -> str:
    return repr(labels[is_chosen][:1].tolist()[0])
