"""The gradient of a large matrix of which a batch touches only a few rows."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from softmaxx.cpu import grouping, matrices
from softmaxx.cpu.runtime.threads import ThreadConfig


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseRows:
    """A gradient that is 0 outside `rows`, where it is `values`. It unpacks as that pair.

    Until they are asked for, it holds only their factors, which are several times smaller: `sgd_step` reads those.
    """

    shape: tuple[int, ...]  # of the whole gradient: [V, D], or [V] for a bias
    _crew: ThreadConfig
    _ids: ndarray  # these three are as in matrices.add_to_rows
    _scales: ndarray
    _vectors: ndarray

    @functools.cached_property
    def _summed(self) -> tuple[ndarray, ndarray]:
        order, bounds, rows = grouping.group(self._ids.ravel())
        absent = int(np.searchsorted(rows, 0))  # 1 if some ids stand for no row
        places = np.empty(self._ids.shape, np.int64)
        places.ravel()[... if order is None else order] = np.arange(-absent, len(rows) - absent).repeat(np.diff(bounds))
        values = np.zeros((len(rows) - absent, self._vectors.shape[1]), self._vectors.dtype)
        matrices.add_to_rows(self._crew, values, places, self._scales, self._vectors, 1.0)
        rows.flags.writeable = False  # a kernel will follow them
        return rows[absent:], values.reshape(len(values), *self.shape[1:])

    @property
    def rows(self) -> ndarray:
        """Rising, with none repeated."""
        return self._summed[0]

    @property
    def values(self) -> ndarray:
        return self._summed[1]

    @property
    def dtype(self) -> np.dtype:
        return self._vectors.dtype

    def __iter__(self) -> Iterator[ndarray]:
        return iter(self._summed)

    def __repr__(self) -> str:
        return f"SparseRows(rows={self.rows!r}, values={self.values!r}, shape={self.shape})"

    def to_dense(self) -> ndarray:
        dense = np.zeros(self.shape, self.dtype)
        self.add_to(dense, 1.0, self._crew)
        return dense

    def add_to(self, matrix: ndarray, factor: float, crew: ThreadConfig) -> None:
        """Unchecked. A half type is rounded once a row, or small terms would be lost."""
        summed = "_summed" in vars(self) or matrix.itemsize == 2  # the user may have clipped the values in place
        terms = of_pairs(self.shape, crew, *self._summed) if summed else self
        table = matrix if matrix.ndim == 2 else matrix[:, None]
        vectors = terms._vectors.astype(np.float64, copy=False) if matrix.itemsize == 8 else terms._vectors
        matrices.add_to_rows(crew, table, terms._ids, terms._scales, vectors, factor)


def of_pairs(shape: tuple[int, ...], crew: ThreadConfig, rows: ndarray, values: ndarray) -> SparseRows:
    """From row numbers, which may repeat, and a float32 or float64 row of values for each."""
    vectors = values if values.ndim == 2 else values[:, None]
    return SparseRows(shape, crew, rows[None], np.ones((1, len(rows)), values.dtype), vectors)
