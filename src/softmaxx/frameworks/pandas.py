"""Series and DataFrames. A missing value is NaN."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from softmaxx.frameworks import layouts, shapes
from softmaxx.frameworks.labelled import *  # noqa: F403 (the functions that every framework has)
from softmaxx.frameworks.labelled import Axes, Labelled


class _Table(Labelled):
    @property
    def indexes(self) -> tuple[Any, ...]:
        return tuple(self.whole.axes)

    def relabelled(self, values: Any, axes: Axes, title: Hashable = None, index: Any = None) -> Any:
        indexes = [index if axis is None else self.indexes[axis] for axis in axes]
        if len(indexes) == 1:
            return pd.Series(values, *indexes, name=self.whole.name if self.whole.ndim == 1 else None, copy=False)
        return pd.DataFrame(values, *indexes, copy=False) if indexes else values

    def assign(self, values: Any) -> None:
        if not all(map(pd.api.types.is_float_dtype, _types(self.whole))):
            raise TypeError("out has a column that is not of floats; convert it, or leave out `out`")
        self.whole.iloc[:] = values

    def axis_names(self) -> dict[Hashable, int]:
        standard = {"index": 0, "rows": 0} | ({"columns": 1} if self.whole.ndim == 2 else {})
        return {index.name: axis for axis, index in enumerate(self.indexes) if index.name is not None} | standard


def _types(table: Any) -> set[Any]:
    """`dtypes` takes longer than the softmax of a wide frame."""
    return {block.dtype for block in table._mgr.blocks}


def _number_type(dtype: Any) -> Any:
    dtype = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
    dtype = getattr(dtype, "numpy_dtype", None) or getattr(dtype, "subtype", dtype)  # nullable or Arrow; sparse
    return dtype if isinstance(dtype, np.dtype) and layouts.type_name(dtype) in shapes.REALS else None


def _numbers(name: str, table: Any) -> np.ndarray:
    if any(_number_type(each) is None for each in _types(table)):
        table = table.convert_dtypes()  # numbers that are held as objects
        for label, dtype in [(table.name, table.dtype)] if table.ndim == 1 else table.dtypes.items():
            if _number_type(dtype) is None and len(table):
                mend = 'leave it out, as with select_dtypes("number"), or move it to the index'
                if table.ndim == 1:
                    raise TypeError(
                        f"{name} has dtype {dtype}; pass numbers, or for a target, labels that the classes have"
                    )
                raise TypeError(f"column {label!r} of {name} has dtype {dtype}, not numbers; {mend}")
    types = _types(table)
    common = functools.reduce(np.promote_types, [_number_type(each) or np.dtype(float) for each in types] or [float])
    if all(isinstance(each, np.dtype) for each in types) or not np.any(table.isna()):
        return table.to_numpy(common)
    if name in ("where", "target", "labels", "segment_ids") and common.kind != "f":
        raise ValueError(f"{name} has missing values; say what they stand for with `fillna`")
    return table.to_numpy(common if common.kind == "f" else float, na_value=np.nan)


def take_apart(name: str, table: Any) -> Labelled:
    return _Table(table, _numbers(name, table), None)


def index_along(table: Any, axis: int) -> pd.Index:
    return table.axes[axis]


def entries(table: Any) -> np.ndarray:
    """Of any type, text included."""
    return np.asarray(table)


def with_values(table: Any, values: np.ndarray) -> Any:
    return (pd.Series if table.ndim == 1 else pd.DataFrame)(values, *table.axes, copy=False)
