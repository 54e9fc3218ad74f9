"""The gradient of a large matrix of which a batch touches only a few rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from softmaxx.backends.groups import sort_into_runs
from softmaxx.core import kernels
from softmaxx.core.dtypes import FLOATS, compute_type, dtype_name
from softmaxx.core.layouts import overlaps_itself
from softmaxx.core.types import Shape
from softmaxx.core.validation import check_ids

if TYPE_CHECKING:
    from softmaxx.backends.numpy.backend import NumpyBackend

_SET_ROWS, _ADD_TO_ROWS = kernels.ScatterAdd(accumulates=False), kernels.ScatterAdd(accumulates=True)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseRows:
    """A gradient that is 0 outside `rows`, where it is `values`. It unpacks as that pair.

    Until they are asked for, it holds only their factors, which are several times smaller: `sgd_step` reads those.

    >>> layer = smx.HierarchicalSoftmax([5, 1, 1], dim=2)
    >>> layer.loss_and_grad([[1.0, 2.0]], [0])[1].weight
    SparseRows(rows=array([0]), values=array([[0.5, 1. ]]), shape=(2, 2))
    """

    shape: Shape  # of the whole gradient: [V, D], or [V] for a bias
    _backend: NumpyBackend
    _ids: ndarray  # these three are as in Backend.sparse_gradient
    _scales: ndarray
    _vectors: ndarray

    @functools.cached_property
    def _summed(self) -> tuple[ndarray, ndarray]:
        rows, places = distinct_rows(self._ids)
        values = np.empty((len(rows), self._vectors.shape[1]), self._vectors.dtype)
        sum_rows(self._backend, values, places, self._scales, self._vectors)
        rows.flags.writeable = False
        return rows, values.reshape(len(rows), *self.shape[1:])

    @property
    def rows(self) -> ndarray:
        """Rising, with none repeated."""
        return self._summed[0]

    @property
    def values(self) -> ndarray:
        return self._summed[1]

    def __iter__(self) -> Iterator[ndarray]:
        return iter(self._summed)

    def __repr__(self) -> str:
        return f"SparseRows(rows={self.rows!r}, values={self.values!r}, shape={self.shape})"

    def __getstate__(self) -> dict[str, object]:
        summed = from_pairs(self._backend, self.shape, *self._summed)
        return {name: value for name, value in vars(summed).items() if name != "_backend"}

    def __setstate__(self, state: dict[str, object]) -> None:
        from softmaxx.backends.numpy.backend import BACKEND  # it imports this module

        vars(self).update(state, _backend=BACKEND)

    def to_dense(self) -> ndarray:
        dense = np.zeros(self.shape, self._vectors.dtype)
        add_rows(self._backend, dense, self, 1.0)
        return dense


def distinct_rows(ids: ndarray) -> tuple[ndarray, ndarray]:
    """The rows that the ids name, rising; and each id's place among them. An id of -1 stays -1."""
    order, bounds, rows = sort_into_runs(ids.ravel())
    absent, lengths, places = int(rows.searchsorted(0)), bounds[1:] - bounds[:-1], np.empty(ids.shape, np.int64)
    places.ravel()[... if order is None else order] = np.arange(-absent, len(rows) - absent).repeat(lengths)
    return rows[absent:], places


def from_pairs(backend: NumpyBackend, shape: Shape, rows: ndarray, values: ndarray) -> SparseRows:
    """From row numbers, which may repeat, and a float32 or float64 row of values for each."""
    vectors = values if values.ndim == 2 else values[:, None]
    return SparseRows(shape, backend, rows[None], np.ones((1, len(rows)), values.dtype), vectors)


def sum_rows(backend: NumpyBackend, out: ndarray, ids: ndarray, scales: ndarray, vectors: ndarray) -> None:
    """out[i] = the sum of scales[k, n] * vectors[n] where ids[k, n] is i."""
    backend.run_in_place(_SET_ROWS, out, x=vectors, ids=ids, scales=scales)


def add_rows(backend: NumpyBackend, matrix: object, gradient: object, factor: float) -> None:
    """matrix += factor * gradient, for an array, a SparseRows or a pair of rows and their values."""
    matrix = _writeable(matrix)
    if isinstance(gradient, ndarray | SparseRows) and gradient.shape != matrix.shape:
        raise ValueError(f"gradient has shape {gradient.shape}; it needs that of matrix, {matrix.shape}")
    if not isinstance(gradient, SparseRows):
        pair = (np.arange(len(matrix)), gradient) if isinstance(gradient, ndarray) else gradient
        gradient = from_pairs(backend, matrix.shape, *_checked_pair(backend, matrix, pair))
    # The user may have clipped the values in place. A half type is rounded once a row, or small terms would be lost.
    if "_summed" in vars(gradient) or matrix.itemsize == 2:
        gradient = from_pairs(backend, matrix.shape, *gradient)
    vectors = gradient._vectors.astype(np.float64, copy=False) if matrix.itemsize == 8 else gradient._vectors
    out = matrix if matrix.ndim == 2 else matrix[:, None]
    backend.run_in_place(_ADD_TO_ROWS, out, x=vectors, ids=gradient._ids, scales=gradient._scales, factor=factor)


def _writeable(matrix: object) -> ndarray:
    if not isinstance(matrix, ndarray) or dtype_name(matrix.dtype) not in FLOATS:
        kind = f"has dtype {matrix.dtype}" if isinstance(matrix, ndarray) else f"is a {type(matrix).__name__}"
        raise TypeError(f"matrix {kind}; pass an array of floats, to be changed in place")
    if matrix.ndim not in (1, 2):
        raise ValueError(f"matrix has shape {matrix.shape}; pass one with one or two axes")
    flags = matrix.flags
    if not flags.writeable or (not flags.forc and overlaps_itself(matrix.shape, matrix.strides, matrix.itemsize)):
        raise ValueError("matrix is read-only, or its entries share memory; pass a copy")
    return np.asarray(matrix)


def _checked_pair(backend: NumpyBackend, matrix: ndarray, pair: object) -> tuple[ndarray, ndarray]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        advice = "pass a SparseRows, an array, or a tuple of rows and their values"
        raise TypeError(f"gradient is a {type(pair).__name__}; {advice}")
    rows, values = (backend.as_matrix_operand(*each, matrix) for each in zip(("rows", "values"), pair, strict=True))
    check_ids("rows", rows, len(matrix))
    if values.shape != (wanted := rows.shape + matrix.shape[1:]):
        raise ValueError(f"values has shape {values.shape}; pass a row of matrix for each of rows, in shape {wanted}")
    dtype = compute_type(dtype_name(matrix.dtype), dtype_name(values.dtype))
    values = values.astype(dtype, copy=np.may_share_memory(matrix, values))
    return rows.astype(np.int64).ravel(), values.reshape(rows.size, *matrix.shape[1:])
