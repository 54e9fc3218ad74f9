"""The gradient of a large matrix of which a batch touches only a few rows."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from softmaxx.core import kernels
from softmaxx.core.iteration import ArrayLayout
from softmaxx.cpu import grouping
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.cpu.tiling import matrices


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
        add_to_rows(self._crew, values, places, self._scales, self._vectors, 1.0)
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
        add_to_rows(crew, table, terms._ids, terms._scales, vectors, factor)


def of_pairs(shape: tuple[int, ...], crew: ThreadConfig, rows: ndarray, values: ndarray) -> SparseRows:
    """From row numbers, which may repeat, and a float32 or float64 row of values for each."""
    vectors = values if values.ndim == 2 else values[:, None]
    return SparseRows(shape, crew, rows[None], np.ones((1, len(rows)), values.dtype), vectors)


_bind = functools.lru_cache(256)(
    lambda kernel, crew, *each: matrices.bind(kernel, [ArrayLayout(*a) for a in each], crew)
)


def _run(kernel, crew, **arrays):
    _bind(kernel, crew, *[(name, each.shape, each.strides, each.dtype) for name, each in arrays.items()])(
        *arrays.values()
    )
    return list(arrays.values())[-1]


def dots(crew, matrix, ids, vectors):
    return _run(kernels.GatherDot(), crew, x=vectors, matrix=matrix, ids=ids, scores=np.empty(ids.shape, vectors.dtype))


def mixtures(crew, matrix, ids, scales):
    out = np.empty((ids.shape[1], matrix.shape[1]), scales.dtype)
    return _run(kernels.GatherSum(), crew, x=scales, matrix=matrix, ids=ids, out=out)


def add_to_rows(crew, matrix, ids, scales, vectors, factor):
    _run(kernels.ScatterAdd(True), crew, x=vectors, ids=ids, scales=scales, factor=np.array(factor), out=matrix)


def walk_tree(job, crew, matrix, children, vectors, picks, seed=0.0):
    ids, logs = np.empty((len(vectors), picks), np.int64), np.empty((len(vectors), picks))
    kernel = kernels.TreeTopK() if job == "best" else kernels.TreeSample()
    _run(kernel, crew, x=vectors, matrix=matrix, children=children, seed=np.array(seed), ids=ids, log_probs=logs)
    return ids, logs


def draw_aliases(crew, buckets, seed, shape):
    ids = np.empty(shape, np.int64)
    table = {"chances": buckets[:, 0], "aliases": buckets[:, 1]}
    _run(kernels.AliasSample(), crew, x=np.array(seed), **table, ids=ids.reshape(1, -1))
    return ids


def squared_distances(crew, points, centers):
    out = np.empty((len(points), len(centers)), points.dtype)
    return _run(kernels.SquaredDistances(), crew, x=points, centers=centers, out=out)
