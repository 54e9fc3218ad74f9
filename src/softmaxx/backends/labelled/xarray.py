"""DataArrays, around any kind of array that we know."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import xarray as xr
from pandas import Index

from softmaxx.backends.labelled.alignment import Axes, Labelled
from softmaxx.backends.labelled.backend import LabelledBackend


class _DataArray(Labelled):
    def relabelled(self, values: Any, axes: Axes, title: Hashable = None, index: Index | None = None) -> xr.DataArray:
        """Attributes, such as units, describe the input, so they are not kept."""
        dims = self.whole.dims
        kept = [dims[axis] for axis in axes if axis is not None]
        # Our only use of xarray's private interface. It takes a tenth of the constructor's time.
        if len(kept) == len(axes) and hasattr(self.whole, "_replace_maybe_drop_dims"):
            return self.whole._replace_maybe_drop_dims(xr.Variable(kept, values))
        known = self.whole.coords.variables
        coords = self.whole.drop_vars([name for name, each in known.items() if not set(each.dims) <= set(kept)]).coords
        spare = itertools.chain(
            (each for each in dims if each not in kept), (f"dim_{i}" for i in itertools.count(len(dims)))
        )
        title = None if title in kept else title
        names = [title or next(spare) if axis is None else dims[axis] for axis in axes]
        result = xr.DataArray(values, coords, names, self.whole.name)
        return result if index is None else result.assign_coords({names[list(axes).index(None)]: index.to_numpy()})

    @functools.cached_property
    def indexes(self) -> tuple[Index | None, ...]:
        return tuple(map(self.whole.indexes.get, self.whole.dims))

    def assign(self, values: Any) -> None:
        self.whole[...] = values

    def axis_names(self) -> dict[Hashable, int]:
        return {name: axis for axis, name in enumerate(self.whole.dims)}


class XarrayBackend(LabelledBackend):
    def labels_of(self, name: str, array: xr.DataArray) -> Labelled:
        if isinstance(array, xr.Dataset):
            raise TypeError(f"{name} is a Dataset; pass one of its variables, or use its `map` method")
        return _DataArray(array, array.data, array.dims)

    def classes_of(self, array: xr.DataArray, axis: int) -> Index | None:
        return array.indexes.get(array.dims[axis])

    def entries(self, array: xr.DataArray) -> Any:
        return array.data if hasattr(array.data, "ndim") else array.values

    def with_values(self, array: xr.DataArray, values: Any) -> xr.DataArray:
        return array.copy(deep=False, data=values)


BACKEND = XarrayBackend()
