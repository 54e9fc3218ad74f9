"""Runs a Routine on NumPy arrays, and does what else whole matrices need."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.cpu import sparse
from softmaxx.cpu.runtime import threads
from softmaxx.frameworks import Routine, layouts, shapes
from softmaxx.frameworks.numpy_inputs import float_type, real_array, work_type

_USUAL_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int64")))


def as_operand(x: Any, name: str, value: Any) -> ndarray:
    """An input of a Routine, as an array that can go with x."""
    if type(value) is ndarray and value.dtype in _USUAL_TYPES:
        return value
    array = real_array(name, value)
    if type(array) is not ndarray and np.ma.is_masked(array):
        raise ValueError(f"{name} has masked entries; say what they stand for with `{name}.filled(...)`")
    return np.asarray(array)


def cast(array: Any, dtype: str) -> Any:
    return array.astype(dtype, copy=False)


def default_float() -> str:
    """The type of a result for integers."""
    return "float64"


def crew() -> threads.ThreadConfig:
    """The threads for kernels on this kind of array."""
    return threads.ThreadConfig(threads.count)


def factors(*arrays: ndarray | None) -> tuple[list[Any], str]:
    """The arrays in the type that matrix products of them run in, and the name of the result's: the first one's."""
    work, result = _product_types(*[each.dtype for each in arrays if each is not None])
    return [each if each is None else each.astype(work, copy=False) for each in arrays], result


@functools.cache
def _product_types(*types: np.dtype) -> tuple[np.dtype, str]:
    result = float_type(types[0])
    return work_type(result, *(each for each in types if each.kind not in "biu")), layouts.type_name(result)


def linear(x: ndarray, weight: ndarray, bias: ndarray | None) -> ndarray:
    """For two dimensions, and one type."""
    product = x @ weight.T
    if bias is not None:
        product += bias
    return product


def perform(routine: Routine, inputs: Sequence[Any], sparse: bool = False, **settings: Any) -> Any:
    """The routine's result. `sparse` says how autograd should hand over a SparseRows."""
    return routine.forward(crew(), (False,) * len(inputs), *inputs, **settings)[0]


def add_rows(matrix: Any, gradient: Any, factor: float, workers: threads.ThreadConfig | None = None) -> None:
    """matrix += factor * gradient, for an array, a SparseRows or a pair of rows and their values."""
    workers = workers or crew()
    _check_writeable(matrix)
    if isinstance(gradient, ndarray):
        if gradient.shape != matrix.shape:
            raise ValueError(f"gradient has shape {gradient.shape}; it needs that of matrix, {matrix.shape}")
        gradient = np.arange(len(matrix)), gradient
    if not isinstance(gradient, sparse.SparseRows):
        gradient = sparse.of_pairs(matrix.shape, workers, *_checked_pair(matrix, gradient))
    if gradient.shape != matrix.shape:
        raise ValueError(f"gradient has shape {gradient.shape}; it needs that of matrix, {matrix.shape}")
    gradient.add_to(np.asarray(matrix), factor, workers)


def _check_writeable(matrix: Any) -> None:
    if not isinstance(matrix, ndarray) or layouts.type_name(matrix.dtype) not in shapes.FLOATS:
        kind = f"has dtype {matrix.dtype}" if isinstance(matrix, ndarray) else f"is a {type(matrix).__name__}"
        raise TypeError(f"matrix {kind}; pass an array of floats, to be changed in place")
    if matrix.ndim not in (1, 2):
        raise ValueError(f"matrix has shape {matrix.shape}; pass one with one or two axes")
    flags = matrix.flags
    if not flags.writeable or (
        not flags.forc and layouts.overlaps_itself(matrix.shape, matrix.strides, matrix.itemsize)
    ):
        raise ValueError("matrix is read-only, or its entries share memory; pass a copy")


def _checked_pair(matrix: ndarray, pair: Any) -> tuple[ndarray, ndarray]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        mend = "pass a SparseRows, an array, or a tuple of rows and their values"
        raise TypeError(f"gradient is a {type(pair).__name__}; {mend}")
    rows, values = as_operand(matrix, "rows", pair[0]), as_operand(matrix, "values", pair[1])
    shapes.check_ids("rows", rows, len(matrix))
    if values.shape != (wanted := rows.shape + matrix.shape[1:]):
        raise ValueError(f"values has shape {values.shape}; pass a row of matrix for each of rows, in shape {wanted}")
    values = values.astype(work_type(matrix.dtype, values.dtype), copy=np.may_share_memory(matrix, values))
    return rows.ravel(), values.reshape(rows.size, *matrix.shape[1:])
