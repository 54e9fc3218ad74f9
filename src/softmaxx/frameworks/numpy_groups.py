"""Runs an Op on ragged groups along axis 0, each as a row of its own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.core import iteration as rows
from softmaxx.cpu import grouping
from softmaxx.cpu.runtime import threads
from softmaxx.cpu.tiling import rows as calls
from softmaxx.frameworks import Op, Shape, layouts, shapes
from softmaxx.frameworks.numpy_inputs import as_array, float_type, real_array, work_type

NEGATIVE_ID = "segment_ids holds {value} at index {index}; ids must be 0 or more"


def apply_to_groups(op: Op, x: Any, segment_ids: Any, thread_count: int = 0) -> np.ndarray:
    """The op's one result: for each entry, or for each id from 0 to the largest."""
    given = real_array("x", x)
    dtype, ids = float_type(given.dtype), _checked_ids(segment_ids, given.shape)
    values = given if type(given) is np.ndarray else np.ma.filled(given.astype(dtype), -np.inf)
    order, bounds, labels = grouping.group(ids)
    if len(labels) and labels[0] < 0:
        raise ValueError(NEGATIVE_ID.format(value=labels[0], index=ids.argmin()))

    table = values.reshape(len(ids), math.prod(values.shape[1:]))
    table = table if order is None else table.take(order, 0)
    result = np.empty((len(ids) if _writes_entries(op) else len(labels), table.shape[1]), dtype)
    if result.size:
        _bind(op, table.shape, table.strides, table.dtype, len(labels), thread_count or threads.count)(
            table, bounds, result
        )

    if not _writes_entries(op):
        result = _by_id(result, labels, op.results[0].empty or 0)
    elif order is not None:
        in_order, result = result, np.empty_like(result)
        _as_records(result)[order] = _as_records(in_order)
    result = result.reshape(len(result), *values.shape[1:])
    if type(given) is np.ndarray:
        return result
    return np.ma.MaskedArray(result, np.ma.getmaskarray(given).copy() if _writes_entries(op) else False)


def _writes_entries(op: Op) -> bool:
    return op.results[0].extent == "entries"


def _as_records(matrix: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy indexes several times faster."""
    return matrix.view((np.void, matrix[0].nbytes))[:, 0] if matrix.size else matrix


def check_ids(ids: shapes.Input, x_shape: Shape) -> None:
    if ids.dtype not in shapes.INTEGERS and 0 not in ids.shape:
        mend = "pass integers, such as np.unique(labels, return_inverse=True)[1]"
        raise TypeError(f"segment_ids has dtype {ids.dtype}; {mend}")
    if not x_shape or ids.shape != x_shape[:1]:
        raise ValueError(f"segment_ids has shape {ids.shape} and x has {x_shape}; pass one id for each entry of axis 0")


def _checked_ids(segment_ids: Any, shape: Shape) -> np.ndarray:
    ids = as_array("segment_ids", segment_ids)
    check_ids(shapes.Input("segment_ids", ids.shape, layouts.type_name(ids.dtype)), shape)
    if type(ids) is not np.ndarray and np.ma.is_masked(ids):
        raise ValueError("segment_ids has masked entries; give every entry an id, and mask x to drop some")
    return np.asarray(ids)


def _by_id(results: np.ndarray, labels: np.ndarray, empty: float) -> np.ndarray:
    count = int(labels[-1]) + 1 if len(labels) else 0
    if count == len(labels):
        return results
    if count * results.shape[1] > 1 << 27 and count > 1024 * len(labels):
        mend = "number the groups densely with np.unique(segment_ids, return_inverse=True)[1]"
        raise ValueError(
            f"segment_ids reaches {count - 1}, and the result has an entry for every id up to that; {mend}"
        )
    spread = np.full((count, results.shape[1]), empty, results.dtype)
    spread[labels] = results
    return spread


@functools.lru_cache(maxsize=256)
def _bind(op: Op, shape: Shape, strides: Shape, dtype: np.dtype, groups: int, thread_count: int) -> Callable[..., None]:
    (length, width), result_type = shape, float_type(dtype)
    size = result_type.itemsize
    arguments = [
        rows.Argument("x", dtype, (strides[1], 0, strides[0]), False),
        rows.Argument("bounds", np.dtype(np.intp), (0, np.dtype(np.intp).itemsize, 0), True),
        rows.Argument("out", result_type, (size, 0, width * size), False)
        if _writes_entries(op)
        else rows.Argument(op.results[0].name, result_type, (size, width * size, 0), True),
    ]
    layout = rows.ragged((width, groups, length), [argument.strides for argument in arguments])
    return calls.bind(op.kernel, work_type(dtype, result_type), layout, arguments, threads.ThreadConfig(thread_count))
