"""The way into the kernels on whole matrices. Nothing is checked here.

A `matrix` is [V, D], of any real type and strides. `ids` are [K, N] row numbers of it, where -1 stands for none, and
`scales` go with them. `vectors` are [N, D], of the type to compute in.
"""

import functools
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.cpu.compiler import jit
from softmaxx.cpu.records import PANEL_VECTORS, MatrixVariant, Operand
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.cpu.tiling import rows as calls

_STEPS_PER_THREAD = 1 << 15  # less work than this, counted in matrix entries, does not repay waking a worker
_STEPS_PER_MISS = 32  # what a look at a random place costs


def _run(program: str, variant: MatrixVariant, crew: ThreadConfig, steps: int, *operands: Any) -> None:
    threads = max(1, min(crew.threads, steps // _STEPS_PER_THREAD))
    calls.bind_shares(program, variant, ThreadConfig(threads, crew.team))(*operands)


@functools.cache
def _variant(job: str, compute: np.dtype, dtype: np.dtype, is_adjacent: bool, width: int) -> MatrixVariant:
    operand = Operand("matrix", calls.type_code(dtype), "adjacent" if is_adjacent else "strided", False)
    return MatrixVariant(job, compute.str, operand, width)


def _on_rows(
    program: str, job: str, crew: ThreadConfig, matrix: ndarray, vectors: ndarray, picks: int, *more: Any
) -> None:
    (count, width), vectors = vectors.shape, np.ascontiguousarray(vectors)
    variant = _variant(job, vectors.dtype, matrix.dtype, width == 1 or matrix.strides[1] == matrix.itemsize, width)
    steps = count * picks * (width + _STEPS_PER_MISS)
    _run(program, variant, crew, steps, matrix, *matrix.strides, vectors, count, picks, *more)


def _look_up(
    job: str, crew: ThreadConfig, matrix: ndarray, ids: ndarray, scales: ndarray, vectors: ndarray, factor: float = 1.0
) -> None:
    ids, scales = np.ascontiguousarray(ids, np.int64), np.ascontiguousarray(scales, vectors.dtype)
    _on_rows("lookups", job, crew, matrix, vectors, len(ids), ids, scales, factor)


def dots(crew: ThreadConfig, matrix: ndarray, ids: ndarray, vectors: ndarray) -> ndarray:
    """matrix[ids[k, n]] @ vectors[n], and -inf for no row."""
    products = np.empty(ids.shape, vectors.dtype)
    _look_up("dots", crew, matrix, ids, products, vectors)
    return products


def mixtures(crew: ThreadConfig, matrix: ndarray, ids: ndarray, scales: ndarray) -> ndarray:
    """The sums over k of scales[k, n] * matrix[ids[k, n]]."""
    vectors = np.empty((ids.shape[1], matrix.shape[1]), scales.dtype)
    _look_up("mixtures", crew, matrix, ids, scales, vectors)
    return vectors


def add_to_rows(
    crew: ThreadConfig, matrix: ndarray, ids: ndarray, scales: ndarray, vectors: ndarray, factor: float
) -> None:
    """matrix[ids[k, n]] += factor * scales[k, n] * vectors[n], in an order that threads have no say in."""
    _look_up("additions", crew, matrix, ids, scales, vectors, factor)


def walk_tree(
    job: str, crew: ThreadConfig, matrix: ndarray, children: ndarray, vectors: ndarray, picks: int, seed: float = 0.0
) -> tuple[ndarray, ndarray]:
    """For each vector, its "best" leaves or so many "draws", and their log-probabilities. NaN on the way gives -1."""
    leaves, logs = np.empty((len(vectors), picks), np.int64), np.empty((len(vectors), picks))
    _on_rows("tree_search", job, crew, matrix, vectors, picks, children, len(children), seed, leaves, logs)
    return leaves, logs


def draw_aliases(crew: ThreadConfig, buckets: ndarray, seed: float, shape: tuple[int, ...]) -> ndarray:
    """Each of the `buckets` is two float64: the chance of its own number, and the number to give otherwise."""
    ids = np.empty(shape, np.int64)
    steps = ids.size * _STEPS_PER_MISS
    _run("aliases", MatrixVariant("draws", "<f8"), crew, steps, buckets, len(buckets), seed, ids, ids.size)
    return ids


def squared_distances(crew: ThreadConfig, points: ndarray, centers: ndarray) -> ndarray:
    """[N, D] and [K, D], of one type, give [N, K]."""
    (count, depth), width = centers.shape, PANEL_VECTORS * jit.vector_bytes() // centers.itemsize
    padded = np.concatenate([centers, np.zeros((-count % width, depth), centers.dtype)])
    panels = np.ascontiguousarray(padded.reshape(len(padded) // width, width, depth).swapaxes(1, 2))
    distances = np.empty((len(points), count), points.dtype)
    variant, steps = MatrixVariant("distances", points.dtype.str), distances.size * (depth + 4) // 4
    _run("distances", variant, crew, steps, np.ascontiguousarray(points), len(points), panels, count, depth, distances)
    return distances
