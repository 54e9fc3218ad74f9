"""DataArrays, around any kind of array that we know."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import xarray as xr

from softmaxx.frameworks.labelled import *  # noqa: F403 (the functions that every framework has)
from softmaxx.frameworks.labelled import Axes, Labelled

xp = xr


class _Cube(Labelled):
    def relabelled(self, values: Any, axes: Axes, title: Hashable = None, index: Any = None) -> Any:
        """Attributes, such as units, describe the input, so they are not kept."""
        dims = self.whole.dims
        kept = [dims[axis] for axis in axes if axis is not None]
        if len(kept) == len(axes):  # what xarray's own reductions use, at a tenth of the constructor's cost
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
    def indexes(self) -> tuple[Any, ...]:
        return tuple(map(self.whole.indexes.get, self.whole.dims))

    def assign(self, values: Any) -> None:
        self.whole[...] = values

    def axis_names(self) -> dict[Hashable, int]:
        return {name: axis for axis, name in enumerate(self.whole.dims)}


def take_apart(name: str, array: Any) -> Labelled:
    if isinstance(array, xr.Dataset):
        raise TypeError(f"{name} is a Dataset; pass one of its variables, or use its `map` method")
    return _Cube(array, array.data, array.dims)


def index_along(array: Any, axis: int) -> Any:
    return array.indexes.get(array.dims[axis])


def entries(array: Any) -> Any:
    """Of any type, text included."""
    return array.data if hasattr(array.data, "ndim") else array.values


def with_values(array: Any, values: Any) -> Any:
    return array.copy(deep=False, data=values)
