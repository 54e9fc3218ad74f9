"""Series and DataFrames. A missing value is NaN."""

import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from softmaxx.backends.labelled.alignment import Axes, Labelled
from softmaxx.backends.labelled.backend import LabelledBackend
from softmaxx.core.dtypes import REALS, dtype_name

Table: TypeAlias = pd.Series | pd.DataFrame


class _Table(Labelled):
    @property
    def indexes(self) -> tuple[pd.Index, ...]:
        return tuple(self.whole.axes)

    def relabelled(self, values: np.ndarray, axes: Axes, title: Hashable = None, index: pd.Index | None = None) -> Any:
        indexes = [index if axis is None else self.indexes[axis] for axis in axes]
        if len(indexes) == 1:
            return pd.Series(values, *indexes, name=self.whole.name if self.whole.ndim == 1 else None, copy=False)
        return pd.DataFrame(values, *indexes, copy=False) if indexes else values

    def assign(self, values: np.ndarray) -> None:
        if not all(map(pd.api.types.is_float_dtype, _types(self.whole))):
            raise TypeError("out has a column that is not of floats; convert it, or leave out `out`")
        self.whole.iloc[:] = values

    def axis_names(self) -> dict[Hashable, int]:
        standard = {"index": 0, "rows": 0} | ({"columns": 1} if self.whole.ndim == 2 else {})
        return {index.name: axis for axis, index in enumerate(self.indexes) if index.name is not None} | standard


def _types(table: Table) -> set[Any]:
    try:  # our only use of pandas' private interface: `dtypes` takes longer than the softmax of a wide frame
        return {block.dtype for block in table._mgr.blocks}
    except AttributeError:
        return {table.dtype} if table.ndim == 1 else set(table.dtypes)


def _number_type(dtype: Any) -> np.dtype | None:
    dtype = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
    dtype = getattr(dtype, "numpy_dtype", None) or getattr(dtype, "subtype", dtype)  # nullable or Arrow; sparse
    return dtype if isinstance(dtype, np.dtype) and dtype_name(dtype) in REALS else None


def _numbers(name: str, table: Table) -> np.ndarray:
    if any(_number_type(each) is None for each in _types(table)):
        table = table.convert_dtypes()  # numbers that are held as objects
        for label, dtype in [(table.name, table.dtype)] if table.ndim == 1 else table.dtypes.items():
            if _number_type(dtype) is None and len(table):
                advice = 'leave it out, as with select_dtypes("number"), or move it to the index'
                if table.ndim == 1:
                    raise TypeError(
                        f"{name} has dtype {dtype}; pass numbers, or for a target, labels that the classes have"
                    )
                raise TypeError(f"column {label!r} of {name} has dtype {dtype}, not numbers; {advice}")
    types = _types(table)
    common = functools.reduce(
        np.promote_types, [_number_type(each) or np.dtype(float) for each in types] or [np.dtype(float)]
    )
    if all(isinstance(each, np.dtype) for each in types) or not np.any(table.isna()):
        return table.to_numpy(common)
    if name in ("where", "target", "labels", "segment_ids") and common.kind != "f":
        raise ValueError(f"{name} has missing values; say what they stand for with `fillna`")
    return table.to_numpy(common if common.kind == "f" else float, na_value=np.nan)


class PandasBackend(LabelledBackend):
    def labels_of(self, name: str, array: Table) -> Labelled:
        return _Table(array, _numbers(name, array), None)

    def classes_of(self, array: Table, axis: int) -> pd.Index:
        return array.axes[axis]

    def entries(self, array: Table) -> np.ndarray:
        return np.asarray(array)

    def with_values(self, array: Table, values: np.ndarray) -> Table:
        return (pd.Series if array.ndim == 1 else pd.DataFrame)(values, *array.axes, copy=False)


BACKEND = PandasBackend()
