"""Fills the kernel cache, by making one call of each common kind."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

import softmaxx as smx
from softmaxx.core.dtypes import numpy_dtype

# Kernels differ by how a short row ends; by whether the rows, or a row's exponentials, fit in the cache; and by axis.
_SHORT = [(rows, length) for length in (17, 18, 20, 24, 32) for rows in (100, 100_000)]
_LONG = [(1000,), (8, 1000), (2000, 1000), (10_000, 1000), (1, 300_000), (5, 300_000), (200, 100_000), (60, 300_000)]
_OUTER = [(100, 10, 100), (100, 10, 5000), (2, 3000, 3000)]
_LISTS = [(rows, length) for length in (1, 2, 4, 8, 200) for rows in (1, 3)]  # of Python floats or integers


def _labels(x: np.ndarray, axis: int) -> np.ndarray:
    return np.zeros(np.delete(x.shape, axis), np.int64)


CALLS: dict[str, Callable[[np.ndarray, int], object]] = {
    "softmax": smx.softmax,
    "log_softmax": smx.log_softmax,
    "logsumexp": smx.logsumexp,
    "cross_entropy": lambda x, axis: smx.cross_entropy(x, _labels(x, axis), axis),
    "cross_entropy_and_grad": lambda x, axis: smx.cross_entropy_and_grad(x, _labels(x, axis), axis),
}


def warm_up(functions: Sequence[str], dtypes: Sequence[str]) -> None:
    arrays = [*itertools.product(dtypes, _SHORT + _LONG + _OUTER), *itertools.product(("float64", "int64"), _LISTS)]
    for name, (dtype, shape) in tqdm([*itertools.product(functions, arrays)], disable=None):
        CALLS[name](np.zeros(shape, numpy_dtype(dtype)), 1 if len(shape) == 3 else -1)
